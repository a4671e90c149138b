//! Fails this agent's tasks that are past a deadline and have no driver to notice: queued and
//! sleeping runs, and tasks that await input. A running turn watches its own deadlines.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::errands::Errands;
use super::pace::{SEARCH_INTERVAL, SLOW_INTERVAL, TASKS_PER_ROUND, pause_after, rest};
use crate::db::queries::job_search::{self, FoundJob};
use crate::model::reason::{Reason, Trouble};
use crate::model::run::JobState;
use crate::runs::identity::Identity;
use crate::runs::recovery::Recovery;
use crate::{Result, SqlTaskStore};

pub(in crate::runs) struct Deadlines {
    pub store: SqlTaskStore,
    pub identity: Arc<Identity>,
    pub recovery: Arc<Recovery>,
    pub errands: Errands,
    /// Whether this replica sets any. If not, only those of other settings can fall due.
    pub sets_deadlines: bool,
}

impl Deadlines {
    pub async fn run(self, stop: CancellationToken) {
        while rest(&stop, "the check of deadlines", self.round().await).await {}
    }

    async fn round(&self) -> Result<Duration> {
        let (jobs, except) = (self.identity.jobs(&self.store), self.errands.held_back());
        let overdue = job_search::overdue(self.store.db(), jobs, &except, TASKS_PER_ROUND).await?;
        let fail = |FoundJob { id, rows, .. }| {
            let recovery = self.recovery.clone();
            (id, async move {
                let (run, row) = rows?;
                let awaits_input = run.state == JobState::AwaitingInput;
                let reason = if awaits_input { Reason::InputDeadline } else { Reason::RunDeadline };
                recovery.fail(&row, &run.agent, Trouble { reason, error: run.last_error }).await
            })
        };
        let found = self.errands.run(overdue.into_iter().map(fail).collect()).await;
        Ok(pause_after(found, if self.sets_deadlines { SEARCH_INTERVAL } else { SLOW_INTERVAL }))
    }
}
