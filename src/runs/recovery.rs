//! Deals with a turn that no run will finish: its replica has died or is shutting down, its progress
//! could not be stored, or its deadline has passed. The turn is *requeued* for another replica to resume,
//! or *closed* so that its task waits for input, or its task is *failed*. A task that has waited too
//! long for input, and has no open turn, is failed here too.
//!
//! Every write here applies only if the task is still as it was read. So several replicas can try at
//! once, and all but one change nothing.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use super::cancel::Canceler;
use super::identity::Identity;
use super::queue::RunQueue;
use super::request::RequestInfo;
use crate::db::queries::{runs, tasks};
use crate::engine::clock::{now, random_id};
use crate::engine::metrics;
use crate::model::delivery::Announce;
use crate::model::draft::Draft;
use crate::model::fate::{self, Fate, fate};
use crate::model::reason::{Reason, Trouble};
use crate::model::row::{FullTask, TaskRow};
use crate::model::run::{CheckpointEdit, NO_REPLICA, RunEdit, RunRow};
use crate::model::timeline::Cause;
use crate::model::write::{Op, Outcome, Progress, Write};
use crate::{Error, Result, SqlTaskStore};

pub(super) struct Recovery {
    pub store: SqlTaskStore,
    pub identity: Arc<Identity>,
    pub queue: Arc<RunQueue>,
    pub canceler: Arc<Canceler>,
    pub await_input_for: Option<Duration>,
}

impl Recovery {
    /// Requeues, closes or fails the turn that has this lease.
    pub async fn abandon(&self, id: &str, token: i64, trouble: impl Into<Trouble>) -> Result<()> {
        let db = self.store.db();
        let row = tasks::row(db, id).await?.filter(|row| row.lease_token == Some(token));
        let Some(row) = row else {
            return Ok(());
        };
        match runs::row(db, id).await? {
            Some(run) => self.recover(&row, run, trouble).await,
            None => Ok(()),
        }
    }

    /// As [`Self::abandon`], for rows that have been read. [`fate`] decides.
    pub async fn recover(
        &self,
        row: &TaskRow,
        run: RunRow,
        trouble: impl Into<Trouble>,
    ) -> Result<()> {
        let trouble @ Trouble { reason, .. } = trouble.into();
        match fate(&run, reason) {
            Fate::Stay => Ok(()),
            Fate::Requeue(run) => {
                let (task_id, error) = (&row.id, trouble.error);
                tracing::warn!(
                    task_id,
                    ?reason,
                    error,
                    "a turn was interrupted, and will be resumed"
                );
                self.requeue(row, run, reason).await
            }
            Fate::Close => self.close(row, &run, reason).await,
            // A turn from format 1 has no agent, so this replica's sends its webhooks.
            Fate::Fail if run.replica_id == Some(NO_REPLICA) && run.agent.is_empty() => {
                self.fail(row, &self.identity.agent_name, trouble).await
            }
            Fate::Fail => self.fail(row, &run.agent, trouble).await,
        }
    }

    /// Gives the job the row `queued`. The lease gets a new token, so the replica that held it can write
    /// nothing more.
    pub async fn requeue(&self, stored: &TaskRow, queued: RunRow, reason: Reason) -> Result<()> {
        let (agent, is_due) = (queued.agent.clone(), queued.delay_ms.is_none());
        let is_unstarted = queued.attempt == 0;
        let mut progress =
            Progress::moving_lease(stored, random_id(), queued, Cause::Handler(reason));
        // A replica without resuming has dropped the checkpoint of the submitted task that it claimed.
        if is_unstarted && let Some(RunEdit::Update { checkpoint, .. }) = &mut progress.run {
            *checkpoint =
                Some(CheckpointEdit::Move { checkpoint_version: stored.version, checkpoint: None });
        }
        // This makes no event, so subscribers and webhooks are not told.
        let write = self.store.write(&stored.id, Op::Advance(progress.into()));
        let write = Write { replica: Some(self.identity.name.clone()), ..write };
        if self.apply("requeue", write).await?.is_some() {
            count_rescue(reason, &agent, "queued");
        }
        if is_due {
            self.queue.note_queued();
        }
        Ok(())
    }

    /// Gives up a run that this replica cannot read, in the hope that another can.
    pub async fn put_back(
        &self,
        stored: &TaskRow,
        run: RunRow,
        cause: &(dyn Display + Sync),
    ) -> Result<()> {
        tracing::error!(task_id = stored.id, %cause, "a run cannot go on at this replica");
        let because = |reason| Trouble::new(reason, &cause.to_string());
        if !run.is_resumable {
            return self.fail(stored, &run.agent, because(Reason::StoreFailed)).await;
        }
        if fate::has_been_unreadable_too_long(&run) {
            match self.fail(stored, &run.agent, because(Reason::Unreadable)).await {
                // A task that cannot be read cannot be failed either.
                Err(error) if error.is_unreadable() => {}
                failed => return failed,
            }
        }
        self.requeue(stored, fate::put_back(run, random_id() as u64), Reason::Unreadable).await
    }

    /// Puts back a resumable run whose key this replica lacks. That never fails its task, since the key may come.
    pub async fn leave_for_key(&self, stored: &TaskRow, run: RunRow, cause: &Error) -> Result<()> {
        tracing::error!(task_id = stored.id, %cause, "a run is left for a replica that has its key");
        self.requeue(stored, fate::put_back(run, random_id() as u64), Reason::Unreadable).await
    }

    /// Fails a task of this agent, unless it has changed since `row` was read.
    pub async fn fail(
        &self,
        row: &TaskRow,
        agent: &str,
        trouble: impl Into<Trouble>,
    ) -> Result<()> {
        let Trouble { reason, error } = trouble.into();
        let Some(mut draft) = self.draft(row).await? else {
            return Ok(());
        };
        draft.fail(reason, a2a::new_message_id(), now())?;
        let run = Some(RunEdit::failing(reason, self.identity.teller()));
        let progress =
            Progress { run, last_error: error.clone(), ..draft.take_progress(random_id(), now())? };
        if self.end_turn(progress, agent, reason).await? {
            tracing::warn!(task_id = row.id, reason = reason.code(), error, "failed a task");
            if reason.is_told_to_agent() {
                self.canceler.tell(&row.id, RequestInfo::default()).await?;
            }
        }
        Ok(())
    }

    /// Ends the turn, and leaves its task waiting for the client's answer.
    async fn close(&self, row: &TaskRow, run: &RunRow, reason: Reason) -> Result<()> {
        let Some(mut draft) = self.draft(row).await? else {
            return Ok(());
        };
        draft.release(now())?;
        let progress = draft.take_progress(random_id(), now())?;
        // This replica's deadline is not applied to another agent's task.
        let wait = self.await_input_for.filter(|_| run.agent == *self.identity.agent_name);
        let edit = RunEdit::awaiting(&progress.row, wait.map(|wait| wait.as_millis() as i64));
        self.end_turn(Progress { run: Some(edit), ..progress }, &run.agent, reason).await.map(drop)
    }

    /// Returns whether it was committed.
    async fn end_turn(&self, progress: Progress, agent: &str, reason: Reason) -> Result<bool> {
        let (id, has_failed) = (progress.row.id.clone(), progress.row.ended_at.is_some());
        let mut write = self.identity.write(&self.store, &id, Op::Advance(progress.into()));
        // The write names the agent whose replicas send the task's webhooks. That must be the task's own
        // agent, which may not be ours.
        if let Announce::Register(named) = &mut write.announce {
            *named = agent.into();
        }
        let is_committed = self.apply("recover", write).await?.is_some();
        if is_committed {
            count_rescue(reason, agent, if has_failed { "failed" } else { "released" });
        }
        Ok(is_committed)
    }

    /// `None` if the turn's own replica has come back, or another has recovered the turn first.
    async fn apply(&self, operation: &'static str, write: Write) -> Result<Option<Outcome>> {
        match self.store.apply(operation, write).await {
            Err(Error::Conflict { .. }) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// `None` if the task has a new version or lease since `row` was read, and so perhaps another fate.
    async fn draft(&self, row: &TaskRow) -> Result<Option<Draft>> {
        let mark = |row: &TaskRow| (row.position(), row.lease_token);
        let stored =
            self.store.read(&row.id).await?.filter(|stored| mark(&stored.row) == mark(row));
        let max_bytes = self.store.shared.options.max_task_bytes;
        Ok(stored.map(|FullTask { row, task }| Draft::new(row, Arc::new(task), max_bytes)))
    }
}

/// A rescue is the recovery of a dead replica's turn, and the metric counts only those.
fn count_rescue(reason: Reason, agent: &str, outcome: &'static str) {
    if reason == Reason::ReplicaLost {
        metrics::recovered(agent, outcome);
    }
}
