//! Calls the agent's `cancel` for the stopped jobs that no run or request here will take: those whose
//! task was queued or awaited input when it ended, and those of dead replicas.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::errands::Errands;
use super::pace::{SLOW_INTERVAL, TASKS_PER_ROUND, pause_after, rest};
use crate::db::queries::job_search;
use crate::runs::cancel::Canceler;
use crate::runs::identity::Identity;
use crate::runs::leases::Leases;
use crate::runs::request::RequestInfo;
use crate::{Result, SqlTaskStore};

pub(in crate::runs) struct Notifier {
    pub store: SqlTaskStore,
    pub identity: Arc<Identity>,
    pub leases: Arc<Leases>,
    pub canceler: Arc<Canceler>,
    pub errands: Errands,
}

impl Notifier {
    pub async fn run(self, stop: CancellationToken) {
        while rest(&stop, "the search for stopped runs", self.round().await).await {}
    }

    async fn round(&self) -> Result<Duration> {
        let (jobs, except) = (self.identity.jobs(&self.store), self.errands.held_back());
        let stopped =
            job_search::stopped(self.store.db(), jobs, self.identity.id, &except, TASKS_PER_ROUND);
        let mut stopped = stopped.await?;
        // A run or a request has headers to give the agent, so it goes first.
        stopped.retain(|id| !self.leases.holds_any(id) && !self.canceler.is_in_hand(id));
        let tell = |id: String| {
            let canceler = self.canceler.clone();
            (id.clone(), async move { canceler.tell(&id, RequestInfo::default()).await })
        };
        let found = self.errands.run(stopped.into_iter().map(tell).collect()).await;
        Ok(pause_after(found, SLOW_INTERVAL))
    }
}
