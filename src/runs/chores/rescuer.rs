//! Recovers the runs that nobody would finish: those of dead replicas, this replica's own that have no
//! driver, and resumable ones once no replica of their agent resumes.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::errands::Errands;
use super::pace::{TASKS_PER_ROUND, pause_after, rest, upkeep_interval, watch_interval};
use crate::db::queries::heartbeats::{self, RollCall};
use crate::db::queries::job_search::{self, DeadReplica, FoundJob};
use crate::db::queries::queue::{self, Due, QueueKey};
use crate::db::queries::runs;
use crate::model::fate::Blame;
use crate::model::reason::Reason;
use crate::model::run::JobState;
use crate::runs::clearance::Clearance;
use crate::runs::identity::Identity;
use crate::runs::leases::Leases;
use crate::runs::peers::{Look, Peers, Pulse};
use crate::runs::recovery::Recovery;
use crate::{Result, SqlTaskStore};

pub(in crate::runs) struct Rescuer {
    pub store: SqlTaskStore,
    pub identity: Arc<Identity>,
    /// `None` with resuming off.
    pub blame: Option<Blame>,
    pub recovery: Arc<Recovery>,
    pub leases: Arc<Leases>,
    pub pulse: watch::Receiver<Pulse>,
    pub clearance: Clearance,
    pub errands: Errands,
}

impl Rescuer {
    pub async fn run(self, stop: CancellationToken) {
        let mut peers = Peers::new(self.identity.id, self.identity.lease_period);
        let mut next_upkeep = Instant::now();
        while rest(&stop, "recovery", self.round(&mut peers, &mut next_upkeep).await).await {}
    }

    async fn round(&self, peers: &mut Peers, next_upkeep: &mut Instant) -> Result<Duration> {
        let (db, pulse, period) =
            (self.store.db(), *self.pulse.borrow(), self.identity.lease_period);
        let RollCall { heartbeats, holders, is_lock_free } = db.roll_call().await?;
        let free_locks = &Vec::from_iter(is_lock_free.into_iter().filter(|it| it.1).map(|it| it.0));
        let (heartbeats, holders, now) = (&heartbeats, &holders, Instant::now());
        let look = Look { pulse, heartbeats, holders, free_locks, now };

        let mut found = 0;
        for dead in peers.judge(&look, &self.identity.agent_name) {
            match self.rescue(dead).await? {
                0 => self.forget(dead).await?,
                jobs => found = found.max(jobs),
            }
        }
        if now >= *next_upkeep {
            self.recover_own().await?;
            if self.blame.is_none()
                && self.clearance.is_granted()
                && peers.has_nobody_to_resume(&pulse)
            {
                found = found.max(self.fail_unresumed().await?);
            }
            *next_upkeep = now + pause_after(found, upkeep_interval(period));
        }
        Ok(pause_after(found, watch_interval(period)))
    }

    /// Returns how many jobs it found.
    async fn rescue(&self, dead: DeadReplica) -> Result<usize> {
        let (db, jobs) = (self.store.db(), self.identity.jobs(&self.store));
        // One more crash would fail a run at its last attempt, so that is not done on a guess.
        let guess_below = self.blame.map_or(0, |blame| blame.max_attempts - 1);
        let except = self.errands.held_back();
        let jobs = job_search::held(db, jobs, dead, guess_below, &except, TASKS_PER_ROUND).await?;
        let rescue = |FoundJob { id, rows, .. }| {
            let (recovery, db) = (self.recovery.clone(), db.clone());
            (id, async move {
                let (run, row) = rows?;
                if run.state != JobState::Stopped {
                    return recovery.recover(&row, run, Reason::ReplicaLost).await;
                }
                let mut transaction = db.transaction().await?;
                runs::release(&mut transaction, &row.id).await?;
                transaction.commit().await
            })
        };
        Ok(self.errands.run(jobs.into_iter().map(rescue).collect()).await)
    }

    /// A dead replica is listed until its runs are recovered, so that operators see its name on them.
    async fn forget(&self, dead: DeadReplica) -> Result<()> {
        let mut transaction = self.store.db().transaction().await?;
        let is_gone =
            heartbeats::forget(&mut transaction, dead.id, dead.beat.unwrap_or(-1)).await?;
        transaction.commit().await?;
        if is_gone {
            self.store.db().remove_lock_file(dead.id);
        }
        Ok(())
    }

    /// A run is left without a driver when the commit that opens or closes it gets no answer, or when a
    /// failover undoes its ending. Our heartbeat would protect it for ever.
    async fn recover_own(&self) -> Result<()> {
        let mut own = job_search::own(self.store.db(), self.identity.id).await?;
        let except = self.errands.held_back();
        own.retain(|(id, token)| !self.leases.holds(id, *token) && !except.contains(id));
        let recover = |(id, token): (String, i64)| {
            let recovery = self.recovery.clone();
            (id.clone(), async move { recovery.abandon(&id, token, Reason::StoreFailed).await })
        };
        self.errands.run(own.into_iter().map(recover).collect()).await;
        Ok(())
    }

    /// Returns how many jobs it found.
    async fn fail_unresumed(&self) -> Result<usize> {
        let queue = QueueKey { jobs: self.identity.jobs(&self.store), tied_to: None };
        let agent_type = self.identity.agent_type.as_deref();
        // A task that was submitted and has not started needs no resuming.
        let due =
            Due { queue, agent_type, skipped_crash_counts: 0..0, attempts: 1..=i64::MAX, floor: 0 };
        let except = self.errands.held_back();
        let limit = TASKS_PER_ROUND as usize + except.len();
        let mut jobs = queue::lock_due(self.store.db(), &due, limit).await?;
        jobs.retain(|job| !except.contains(&job.id));
        let fail = |FoundJob { id, rows, .. }| {
            let recovery = self.recovery.clone();
            (id, async move {
                let (run, row) = rows?;
                recovery.fail(&row, &run.agent, Reason::NotResumed).await
            })
        };
        Ok(self.errands.run(jobs.into_iter().map(fail).collect()).await)
    }
}
