//! Committing a run's progress, and noticing that its lease is lost.

use std::sync::Arc;

use tokio::time::Instant;

use super::transaction::Commit;
use super::{Replica, Stage};
use crate::db::Backoff;
use crate::db::queries::{content, runs, tasks};
use crate::engine::feed::Watcher;
use crate::engine::mailbox::News;
use crate::model::body::to_json;
use crate::model::delivery::Announce;
use crate::model::log::Segment;
use crate::model::mutation::Content;
use crate::model::row::TaskRow;
use crate::model::run::{CheckpointEdit, RunEdit};
use crate::model::write::Progress;
use crate::model::write::{Op, Outcome, TaskView, Write};
use crate::{ConflictReason, Error, Result};

pub(super) enum Committed {
    Whole(TaskRow, Option<Arc<Segment>>),
    /// The database has lost earlier commits of this run, and has this row.
    Nothing(TaskRow),
}

impl Replica {
    /// Tries for as long as an outage lasts, since nobody recovers a task meanwhile.
    /// [`Error::Conflict`] means that the lease is lost.
    pub(super) async fn commit(&self, stored: TaskRow, progress: Progress) -> Result<Committed> {
        let (mut progress, mut backoff) = (Arc::new(progress), Backoff::default());
        loop {
            match self.commit_once(&stored, &mut progress).await {
                Err(error) if error.is_transient() && !self.has_reached(Stage::Stopping) => {
                    tracing::warn!(%error, "a run could not commit; trying again");
                    tokio::time::sleep_until(backoff.next()).await;
                }
                done => return done,
            }
        }
    }

    async fn commit_once(
        &self,
        stored: &TaskRow,
        progress: &mut Arc<Progress>,
    ) -> Result<Committed> {
        let (store, id) = (&self.store, &stored.id);
        if folds_past_checkpoint(progress) {
            Box::pin(self.keep_checkpoint(id, progress)).await?;
        }
        let view = TaskView { row: stored.clone(), snapshot: None };
        let deadline = Instant::now() + store.db().settings.timeout;
        let submitted =
            store.shared.writer.submit_against(self.advance(progress), Some(view), deadline);
        match store.traced("update", submitted).await {
            Err(Error::Conflict { reason: ConflictReason::Version { .. }, .. }) => {
                let row = tasks::row(store.db(), id).await?;
                let row = row.filter(|row| row.lease_token == stored.lease_token);
                row.map(Committed::Nothing).ok_or_else(|| lease_lost(id))
            }
            outcome => whole(outcome?, progress),
        }
    }

    /// Commits inside the agent's transaction, which cannot be tried again.
    pub(super) async fn commit_with(
        &self,
        commit: Commit,
        progress: Progress,
    ) -> Result<Committed> {
        let progress = Arc::new(progress);
        whole(commit.with(&self.store, &self.advance(&progress)).await?, &progress)
    }

    fn advance(&self, progress: &Arc<Progress>) -> Write {
        let write = self.write(&self.store, &progress.row.id, Op::Advance(progress.clone()));
        match progress.is_only_chunks() || self.outbox.is_none() {
            true => Write { announce: Announce::Nothing, ..write },
            false => write,
        }
    }

    /// The checkpoint is the database's, which after a failover may be older than the run's.
    async fn keep_checkpoint(&self, id: &str, progress: &mut Arc<Progress>) -> Result<()> {
        let db = self.store.db();
        if let Some(version) = runs::unkept_checkpoint(db, id).await?
            && let Some(task) = content::task_at(db, id, version).await?
            && let Some(RunEdit::Update { checkpoint, .. }) = &mut Arc::make_mut(progress).run
        {
            *checkpoint = Some(CheckpointEdit::Keep { checkpoint_task: to_json(&task)? });
        }
        Ok(())
    }

    /// Returns when someone else has ended or deleted the task, even if the agent is silent.
    pub(super) async fn until_lost(&self, mut watcher: Watcher, id: &str, token: i64) -> Error {
        loop {
            match watcher.take() {
                Err(error) => return error,
                Ok(None) => watcher.arrival().await,
                // A hint may be older than the lease, so only the row itself is believed.
                Ok(Some(News::Hint(hint)))
                    if hint.is_none_or(|it| it.lease_token != Some(token)) =>
                {
                    loop {
                        match Box::pin(tasks::row(self.store.db(), id)).await {
                            Ok(Some(row)) if row.lease_token == Some(token) => break,
                            Ok(_) => return lease_lost(id),
                            Err(error) if error.is_transient() => {}
                            Err(error) => return error,
                        }
                    }
                }
                Ok(Some(_)) => {}
            }
        }
    }
}

fn folds_past_checkpoint(progress: &Progress) -> bool {
    matches!(progress.content, Content::Fold { .. })
        && matches!(&progress.run, Some(RunEdit::Update { row, checkpoint: None }) if row.is_resumable)
}

fn whole(outcome: Outcome, progress: &Progress) -> Result<Committed> {
    let view = outcome.view.ok_or_else(|| lease_lost(&progress.row.id))?;
    Ok(Committed::Whole(view.row, progress.segment.clone()))
}

fn lease_lost(id: &str) -> Error {
    Error::conflict(id, ConflictReason::LeaseLost)
}
