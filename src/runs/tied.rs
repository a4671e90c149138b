//! The queued runs that cannot be resumed. Their headers are never stored, so each is tied to the
//! replica that accepted it, which keeps them here. The message itself waits in the database.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::cancel::LostRun;
use super::context::{RunContext, RunMemory};
use super::driver::DriverKit;
use super::failure::FailureSender;
use super::leases::{Lease, until_lost};
use super::request::RequestInfo;
use crate::engine::feed::Watcher;
use crate::engine::metrics::{self, RunGauge};
use crate::model::reason::Reason;
use crate::model::row::TaskRow;
use crate::model::run::JobState;

pub(super) struct TiedRuns {
    pub kit: Arc<DriverKit>,
    /// By the token of each run's lease.
    pub waiting: Mutex<HashMap<i64, TiedRun>>,
}

pub(super) struct TiedRun {
    pub lease: Lease,
    /// Without the request's metadata, which is stored.
    pub info: RequestInfo,
    pub failure: FailureSender,
    _gauge: RunGauge,
    _stop_watching: DropGuard,
}

impl TiedRuns {
    /// Call it before the commit that queues the run, since a claim may follow at once. The token that
    /// it returns is for [`Self::watch`].
    pub fn add(
        &self,
        lease: Lease,
        info: RequestInfo,
        failure: FailureSender,
    ) -> CancellationToken {
        let taken = CancellationToken::new();
        let _gauge = metrics::run(&self.kit.committer.identity.agent_name, JobState::Queued);
        let (info, _stop_watching) =
            (RequestInfo { metadata: None, ..info }, taken.clone().drop_guard());
        self.waiting
            .lock()
            .insert(lease.token, TiedRun { lease, info, failure, _gauge, _stop_watching });
        taken
    }

    pub fn has(&self, token: i64) -> bool {
        self.waiting.lock().contains_key(&token)
    }

    pub fn take(&self, token: i64) -> Option<TiedRun> {
        self.waiting.lock().remove(&token)
    }

    /// Until the run is taken, deals with a cancel of its task, a delete or a shutdown.
    pub fn watch(
        self: &Arc<Self>,
        row: TaskRow,
        token: i64,
        watcher: Watcher,
        taken: CancellationToken,
    ) {
        let this = self.clone();
        tokio::spawn(async move {
            let DriverKit { committer, recovery, canceler, .. } = &*this.kit;
            let is_lost = tokio::select! {
                () = taken.cancelled() => return,
                _ = until_lost(committer.store.db(), watcher, &row.id, token) => true,
                () = committer.stopping.cancelled() => false,
            };
            let Some(TiedRun { lease, info, .. }) = this.take(token) else {
                return;
            };
            let run = RunContext::new(
                &committer.store,
                &committer.identity,
                &row,
                RunMemory::default(),
                None,
            );
            let ended = match is_lost {
                true => Box::pin(canceler.after_loss(LostRun { row, info, run })).await,
                false => Box::pin(recovery.abandon(&lease.task_id, token, Reason::Shutdown)).await,
            };
            if let Err(error) = ended {
                tracing::warn!(%error, "a queued run could not be closed, and is left to recovery");
            }
        });
    }
}
