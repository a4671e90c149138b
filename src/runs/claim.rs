//! Takes runs from the queue for this replica. One transaction locks the first that nobody else has
//! locked, and makes them ours under new tokens. So replicas neither wait for each other nor collide.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use super::commit::Committer;
use super::driver::DriverKit;
use super::failure::FailureSender;
use super::leases::Lease;
use super::queue::{QueuePlace, RunQueue};
use super::request::RequestInfo;
use super::tied::{TiedRun, TiedRuns};
use crate::Result;
use crate::db::queries::job_search::{self, Due, FoundJob};
use crate::db::queries::runs;
use crate::engine::clock::random_id;
use crate::engine::feed::Watcher;
use crate::model::fate::{Blame, delay_ms};
use crate::model::row::TaskRow;
use crate::model::run::RunRow;
use crate::model::timeline::Cause;
use crate::model::write::Progress;

pub(super) struct ClaimDesk {
    pub kit: Arc<DriverKit>,
    pub queue: Arc<RunQueue>,
    pub tied: Arc<TiedRuns>,
    pub blame: Blame,
    /// Its one permit is held by the suspect that runs here.
    pub suspects: Arc<Semaphore>,
    /// Once this is cancelled, nothing more is claimed.
    pub stop: CancellationToken,
}

/// A run that this replica has taken from the queue.
pub(super) struct ClaimedRun {
    pub lease: Lease,
    pub place: QueuePlace,
    pub suspicion: Option<OwnedSemaphorePermit>,
    pub watcher: Watcher,
    pub run: RunRow,
    /// The task's row after the claim.
    pub stored: TaskRow,
    /// The claim's write, if its commit failed or got no answer. It must be made again, and `stored`
    /// is from before it.
    pub unsettled: Option<Progress>,
    /// What a tied run has kept in memory.
    pub kept: Option<(RequestInfo, FailureSender)>,
}

impl ClaimDesk {
    /// The runs that this replica could take now.
    pub fn due(&self) -> Due<'_> {
        let suspects = self.blame.suspect_from()..self.blame.max_attempts;
        let skipped_crash_counts =
            if self.suspects.available_permits() == 0 { suspects } else { 0..0 };
        let agent_type = self.kit.committer.identity.agent_type.as_deref();
        Due { queue: self.queue.key(), agent_type, skipped_crash_counts }
    }

    /// Claims a run for each place, as far as there are any, in the order of their messages.
    pub async fn claim(&self, mut places: Vec<QueuePlace>) -> Result<Vec<ClaimedRun>> {
        let committer @ Committer { store, .. } = &self.kit.committer;
        let mut session = store.db().transaction().await?;
        let (mut healthy, limit) = (Vec::new(), places.len());
        for FoundJob { id, rows, refused_for_ms } in
            job_search::lock_due(&mut session, &self.due(), limit).await?
        {
            match rows {
                Ok(rows) => healthy.push(rows),
                Err(error) => {
                    tracing::error!(%error, "a queued run is damaged, and is passed over");
                    runs::delay(&mut session, &id, delay_ms(refused_for_ms, random_id() as u64))
                        .await?;
                }
            }
        }
        let claims = healthy.into_iter().filter_map(|(run, row)| self.take(run, row, &mut places));
        let (mut claims, progress): (Vec<_>, Vec<_>) = claims.unzip();
        places.into_iter().for_each(QueuePlace::give_back);
        let writes =
            Vec::from_iter(progress.iter().map(|it| committer.write(Arc::new(it.clone()))));
        let committed = async {
            let locked =
                Vec::from_iter(writes.iter().zip(claims.iter().map(|claim| &claim.stored)));
            let outcomes = store.shared.writer.apply_locked(&mut session, &locked).await?;
            session.commit().await.map(|()| outcomes)
        };
        match store.traced("claim", committed).await {
            Ok(outcomes) => {
                for ((claim, write), outcome) in claims.iter_mut().zip(&writes).zip(outcomes) {
                    store.shared.writer.publish(write, &outcome);
                    outcome.view.into_iter().for_each(|view| claim.stored = view.row);
                }
            }
            Err(error) => {
                tracing::warn!(%error, "queued runs could not be claimed together");
                session.rollback().await;
                claims.iter_mut().zip(progress).for_each(|(claim, it)| claim.unsettled = Some(it));
            }
        }
        Ok(claims)
    }

    /// `None` if the run must stay in the queue.
    fn take(
        &self,
        run: RunRow,
        stored: TaskRow,
        places: &mut Vec<QueuePlace>,
    ) -> Option<(ClaimedRun, Progress)> {
        let DriverKit { rules, leases, committer, .. } = &*self.kit;
        let suspicion = match self.blame.is_suspect(&run) {
            true => Some(self.suspects.clone().try_acquire_owned().ok()?),
            false => None,
        };
        // The lease comes before the check, so a shutdown either stops this claim or waits for it.
        let lease = leases.reserve(&stored.id);
        if self.stop.is_cancelled() || committer.stopping.is_cancelled() {
            return None;
        }
        let place = places.pop()?;
        // A tied run keeps its token, since no other replica could have had it.
        let (lease, kept) = match stored.lease_token.and_then(|token| self.tied.take(token)) {
            Some(TiedRun { lease, info, failure, .. }) => (lease, Some((info, failure))),
            None => (lease, None),
        };
        let watcher = committer.store.shared.feed.watch_hints(&stored.id);
        let agent_type = committer.identity.agent_type.as_deref().map(String::from);
        let run = RunRow { agent_type, ..run.started(committer.identity.id, rules.run_for) };
        let progress = Progress::moving_lease(&stored, lease.token, run.clone(), Cause::Claim);
        Some((
            ClaimedRun { lease, place, suspicion, watcher, run, stored, unsettled: None, kept },
            progress,
        ))
    }
}
