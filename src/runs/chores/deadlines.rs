//! Fails this agent's tasks that are past a deadline and have no driver to notice: parked runs, and
//! tasks that wait for input after their turn has ended. A running turn watches its own deadlines.

use std::sync::Arc;

use futures::{StreamExt, stream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::pace::{PAUSE_AFTER_ERROR, SEARCH_INTERVAL, TASKS_AT_ONCE, TASKS_PER_ROUND, pause};
use crate::db::queries::runs;
use crate::model::reason::Reason;
use crate::model::run::{Phase, RunRow};
use crate::runs::recovery::Recovery;
use crate::{Error, Result, SqlTaskStore};

pub(in crate::runs) struct Deadlines {
    pub store: SqlTaskStore,
    pub agent_name: Arc<str>,
    pub recovery: Arc<Recovery>,
    pub work: TaskTracker,
}

impl Deadlines {
    pub async fn run(self, stop: CancellationToken) {
        let this = Arc::new(self);
        while !stop.is_cancelled() {
            match this.fail_overdue().await {
                Ok(true) => {}
                Ok(false) => pause(&stop, SEARCH_INTERVAL).await,
                Err(Error::Closed) => return,
                Err(error) => {
                    tracing::warn!(%error, "deadlines could not be checked");
                    pause(&stop, PAUSE_AFTER_ERROR).await;
                }
            }
        }
    }

    /// Returns whether to look again at once.
    async fn fail_overdue(self: &Arc<Self>) -> Result<bool> {
        let (db, owner) = (self.store.db(), self.store.owner());
        let overdue = runs::overdue(db, &self.agent_name, owner, TASKS_PER_ROUND).await?;
        // Tracked, so that a shutdown does not come between failing a task and telling its agent.
        let fail = |(id, run): (String, RunRow)| {
            let this = self.clone();
            self.work.spawn(async move {
                let failed = this.fail_one(&id, run).await;
                failed
                    .inspect_err(|error| tracing::warn!(%error, "a deadline could not be enforced"))
            })
        };
        let ended = stream::iter(overdue).map(fail).buffer_unordered(TASKS_AT_ONCE);
        let gone = ended.filter(|ended| std::future::ready(matches!(ended, Ok(Ok(true))))).count();
        Ok(gone.await as i64 > TASKS_PER_ROUND / 2)
    }

    /// Returns whether the run's row is gone.
    async fn fail_one(&self, id: &str, run: RunRow) -> Result<bool> {
        let stored = self.store.read(id).await?.filter(|stored| run.belongs_to(&stored.row));
        let awaits_input = run.phase == Phase::Waiting;
        match stored {
            Some(stored) => {
                let reason = if awaits_input { Reason::InputDeadline } else { Reason::RunDeadline };
                self.recovery.fail(stored, Some(&run), reason).await
            }
            // An edit has given the task another status, so it no longer waits for this input.
            None if awaits_input => {
                let mut transaction = self.store.db().transaction().await?;
                runs::forget_wait(&mut transaction, id, &run).await?;
                transaction.commit().await.map(|()| true)
            }
            // The parked run was canceled. The sweeper deletes its row, and tells the agent.
            None => Ok(false),
        }
    }
}
