//! Writes a run's progress to the database, and keeps trying through an outage.

use std::sync::Arc;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::identity::Identity;
use super::leases::lease_lost;
use super::sharing::AgentTransaction;
use crate::db::Backoff;
use crate::db::queries::{content, runs, tasks};
use crate::model::body::to_json;
use crate::model::delivery::Announce;
use crate::model::mutation::Content;
use crate::model::row::TaskRow;
use crate::model::run::{CheckpointEdit, RunEdit};
use crate::model::timeline::Cause;
use crate::model::write::{Op, Outcome, Progress, TaskView, Write};
use crate::{ConflictReason, Error, Result, SqlTaskStore};

pub(super) struct Committer {
    pub store: SqlTaskStore,
    pub identity: Arc<Identity>,
    /// Once a shutdown stops the runs, a commit is not tried again.
    pub stopping: CancellationToken,
}

/// How a commit ended while the run still held its lease. Each has the task's row as it is now.
pub(super) enum Committed {
    Yes(TaskRow),
    /// Nothing was written, because a failover has lost commits that this one builds on.
    EarlierCommitsLost(TaskRow),
}

impl Committer {
    /// `stored` is the task's row after the run's last commit. [`Error::Conflict`] means that the
    /// lease is lost.
    ///
    /// Trying for long is safe. If another replica recovers the task meanwhile, the write is refused.
    pub async fn commit(&self, stored: TaskRow, progress: Progress) -> Result<Committed> {
        let (mut progress, mut backoff) = (Arc::new(progress), Backoff::default());
        loop {
            match self.try_commit(&stored, &mut progress).await {
                Err(error) if error.is_transient() && !self.stopping.is_cancelled() => {
                    tracing::warn!(%error, "a run could not commit; trying again");
                    tokio::time::sleep_until(backoff.next()).await;
                }
                done => return done,
            }
        }
    }

    /// As [`Self::commit`], for a write that has nothing in memory to write back after a failover.
    pub async fn commit_or_lose(&self, stored: &TaskRow, progress: Progress) -> Result<TaskRow> {
        match self.commit(stored.clone(), progress).await? {
            Committed::Yes(row) => Ok(row),
            Committed::EarlierCommitsLost(row) => Err(lease_lost(&row.id)),
        }
    }

    /// Commits inside the agent's transaction. There is one try, since a failure loses the agent's SQL.
    pub async fn commit_in(
        &self,
        transaction: Box<dyn AgentTransaction>,
        progress: Progress,
    ) -> Result<Committed> {
        let write = self.write(Arc::new(progress));
        committed(&write.id, transaction.commit_with(&self.store, &write).await?)
    }

    async fn try_commit(
        &self,
        stored: &TaskRow,
        progress: &mut Arc<Progress>,
    ) -> Result<Committed> {
        let (store, id) = (&self.store, &stored.id);
        if folds_past_checkpoint(progress) {
            Box::pin(self.copy_checkpoint_task(id, progress)).await?;
        }
        let view = TaskView { row: stored.clone(), snapshot: None };
        let deadline = Instant::now() + store.db().settings.timeout;
        let submitted =
            store.shared.writer.submit_against(self.write(progress.clone()), Some(view), deadline);
        match store.traced("update", submitted).await {
            Err(Error::Conflict { reason: ConflictReason::Version { .. }, .. }) => {
                let row = tasks::row(store.db(), id).await?;
                let row = row.filter(|row| row.lease_token == stored.lease_token);
                row.map(Committed::EarlierCommitsLost).ok_or_else(|| lease_lost(id))
            }
            outcome => committed(id, outcome?),
        }
    }

    pub fn write(&self, progress: Arc<Progress>) -> Write {
        // The message or the claim that started the run made the task's deliveries due, and the outbox
        // follows the log from then on. So chunks, which are most commits, need not touch those rows.
        let leaves_deliveries = progress.is_only_chunks()
            || !self.identity.has_webhooks && progress.cause != Some(Cause::Claim);
        let write =
            self.identity.write(&self.store, &progress.row.id, Op::Advance(progress.clone()));
        if leaves_deliveries { Write { announce: Announce::Nothing, ..write } } else { write }
    }

    /// Adds a copy of the task at its checkpoint to `progress`, to be stored in the run's row.
    /// The checkpoint is read from the database, since a failover may have lost the run's latest.
    async fn copy_checkpoint_task(&self, id: &str, progress: &mut Arc<Progress>) -> Result<()> {
        let db = self.store.db();
        if let Some(version) = runs::unkept_checkpoint(db, id).await?
            && let Some(task) = content::task_at(db, id, version).await?
            && let Some(RunEdit::Update { checkpoint, .. }) = &mut Arc::make_mut(progress).run
        {
            *checkpoint = Some(CheckpointEdit::Keep { checkpoint_task: to_json(&task)? });
        }
        Ok(())
    }
}

/// Whether the write replaces the task's body with one from after the checkpoint. The task at the
/// checkpoint can then no longer be rebuilt from the body and the change rows.
fn folds_past_checkpoint(progress: &Progress) -> bool {
    matches!(progress.content, Content::Fold { .. })
        && matches!(&progress.run, Some(RunEdit::Update { row, checkpoint: None, .. }) if row.is_resumable)
}

fn committed(id: &str, outcome: Outcome) -> Result<Committed> {
    outcome.view.map(|view| Committed::Yes(view.row)).ok_or_else(|| lease_lost(id))
}
