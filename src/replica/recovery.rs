//! Recovering the turns of replicas that have died.

use std::sync::{Arc, Weak};

use futures::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::accept::Caller;
use super::reason::Reason;
use super::{Replica, Stage};
use crate::db::queries::{leases, runs, tasks};
use crate::engine::clock::{now, random_id};
use crate::model::delivery::Announce;
use crate::model::draft::Draft;
use crate::model::row::FullTask;
use crate::model::run::{Phase, RunEdit, RunRow};
use crate::model::state::is_interrupted;
use crate::model::write::Op;
use crate::model::write::Progress;
use crate::{Error, Result};

pub(super) const TASKS_PER_ROUND: i64 = 128;

/// Each holds its task in memory.
pub(super) const RECOVERIES_AT_ONCE: usize = 32;

/// It ends when the handler and its last run are gone.
pub(super) async fn keep_recovering(replica: Weak<Replica>, mut may_recover: mpsc::Receiver<()>) {
    while may_recover.recv().await.is_some()
        && let Some(replica) = replica.upgrade().filter(|it| !it.has_reached(Stage::Draining))
    {
        // A round that meets an outage must not outlast it, and then find every lease expired.
        let deadline = Instant::now() + replica.lease_period / 2;
        let round = async {
            replica.recover_expired().await?;
            replica.sweep_orphaned_runs().await?;
            replica.forget_replicas().await?;
            replica.sweep_receipts().await?;
            while replica.store.trim_events().await? {}
            Ok::<_, Error>(())
        };
        match tokio::time::timeout_at(deadline, round).await {
            Ok(Err(error)) => tracing::warn!(%error, "recovery failed, and will be tried again"),
            Ok(Ok(())) => {}
            Err(_) => while may_recover.try_recv().is_ok() {},
        }
    }
}

impl Replica {
    async fn recover_expired(self: &Arc<Self>) -> Result<()> {
        let (db, owner, mut after) = (self.store.db(), self.store.owner(), i64::MIN);
        loop {
            let expired = leases::expired(db, owner, after, TASKS_PER_ROUND).await?;
            let Some((_, last)) = expired.last() else {
                return Ok(());
            };
            after = *last;
            // Spawned, so that a round that runs out of time still finishes those that it began.
            let recover = |(id, token): (String, i64)| {
                let replica = self.clone();
                tokio::spawn(async move {
                    if let Err(error) = replica.abandon(&id, token, Reason::ReplicaLost).await {
                        tracing::warn!(%error, "a task could not be recovered");
                    }
                })
            };
            stream::iter(expired).map(recover).buffer_unordered(RECOVERIES_AT_ONCE).count().await;
        }
    }

    /// Deals with a turn whose run will not finish it. The turn is parked if it can be resumed, and
    /// closed if its agent had asked for input. Otherwise its task fails.
    pub(super) async fn abandon(
        self: &Arc<Self>,
        id: &str,
        token: i64,
        reason: Reason,
    ) -> Result<()> {
        let db = self.store.db();
        let Some(row) = tasks::row(db, id).await?.filter(|row| row.lease_token == Some(token))
        else {
            return Ok(());
        };
        let run = runs::row(db, id).await?.filter(|run| run.belongs_to(&row));
        // An answer leaves the status alone, so the state decides only for a run without a row.
        let has_asked =
            run.as_ref().map_or(is_interrupted(&row.state), |run| run.phase == Phase::Asked);
        let is_own = run.as_ref().is_some_and(|run| run.agent == *self.agent_name);
        let may_resume =
            !has_asked && reason != Reason::AgentError && (self.resume.is_some() || !is_own);
        match run.clone().filter(|run| run.is_resumable && may_resume) {
            // The scheduler will claim it.
            Some(run) if run.is_parked() && is_own => return Ok(()),
            Some(run) if !run.is_parked() => {
                tracing::warn!(
                    task_id = id,
                    ?reason,
                    "a turn was interrupted, and will be resumed"
                );
                let attempt = run.attempt + i64::from(run.phase == Phase::Running);
                return self.park(row, RunRow { attempt, ..run }, reason).await;
            }
            _ => {}
        }
        let stored = self.store.read(id).await?.filter(|it| it.row.position() == row.position());
        let Some(stored) = stored.filter(|it| it.row.lease_token == Some(token)) else {
            return Ok(());
        };
        if !has_asked {
            return self.fail(stored, run.as_ref(), reason).await.map(drop);
        }
        let mut draft = self.draft(stored);
        draft.release(now())?;
        let progress = draft.take_progress(random_id(), now())?;
        let wait_ms =
            self.limits.await_input_for.filter(|_| is_own).map(|wait| wait.as_millis() as i64);
        let edit = run.as_ref().map_or(RunEdit::Delete, |run| run.closed(&progress.row, wait_ms));
        self.close_turn(Progress { run: Some(edit), ..progress }, run.as_ref(), reason)
            .await
            .map(drop)
    }

    /// Fails the task unless it has changed since it was read, and says whether it did.
    pub(super) async fn fail(
        self: &Arc<Self>,
        stored: FullTask,
        run: Option<&RunRow>,
        reason: Reason,
    ) -> Result<bool> {
        let (id, mut draft) = (stored.row.id.clone(), self.draft(stored));
        reason.fail(&mut draft)?;
        let progress =
            Progress { run: Some(RunEdit::Delete), ..draft.take_progress(random_id(), now())? };
        let has_failed = self.close_turn(progress, run, reason).await?;
        if has_failed {
            tracing::warn!(task_id = id, ?reason, "failed a task");
            if matches!(reason, Reason::RunDeadline | Reason::InputDeadline) {
                self.tell_of_deadline(&id, Caller::default()).await?;
            }
        }
        Ok(has_failed)
    }

    fn draft(&self, FullTask { row, task }: FullTask) -> Draft {
        Draft::new(row, Arc::new(task), self.store.shared.options.max_task_bytes)
    }

    async fn close_turn(
        &self,
        progress: Progress,
        run: Option<&RunRow>,
        reason: Reason,
    ) -> Result<bool> {
        let id = progress.row.id.clone();
        let progress = Progress { only_if_expired: reason == Reason::ReplicaLost, ..progress };
        let mut write = self.write(&self.store, &id, Op::Advance(Arc::new(progress)));
        if let (Announce::Register(agent), Some(run)) = (&mut write.announce, run) {
            *agent = run.agent.as_str().into();
        }
        match self.store.submit("recover", write).await {
            // Its replica has come back, or someone else has dealt with it.
            Err(Error::Conflict { .. }) => Ok(false),
            closed => {
                let has_failed = closed?.row().is_some_and(|row| row.ended_at.is_some());
                let agent = run.map_or("", |run| &run.agent);
                reason.count_recovery(agent, if has_failed { "failed" } else { "released" });
                self.poke(&id);
                Ok(true)
            }
        }
    }
}
