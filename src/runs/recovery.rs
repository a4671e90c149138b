//! Deals with a turn that no run will finish: its replica has died or is shutting down, its progress
//! could not be stored, or its deadline has passed. The turn is *parked* for another replica to resume,
//! or *closed* so that its task waits for input, or its task is *failed*. A task that has waited too
//! long for input, and has no open turn, is failed here too.
//!
//! Every write here applies only if the task is still as it was read. So several replicas can try at
//! once, and all but one change nothing.

use std::sync::Arc;
use std::time::Duration;

use super::cancel::Canceler;
use super::identity::Identity;
use super::queue::{PARKED_LEASE_MS, RunQueue};
use super::request::RequestInfo;
use crate::db::queries::{runs, tasks};
use crate::engine::clock::{now, random_id};
use crate::engine::metrics;
use crate::model::delivery::Announce;
use crate::model::draft::Draft;
use crate::model::fate::{Fate, fate};
use crate::model::reason::Reason;
use crate::model::row::{FullTask, TaskRow};
use crate::model::run::{Phase, RunEdit, RunRow};
use crate::model::timeline::Cause;
use crate::model::write::{Op, Outcome, Progress, Write};
use crate::{Error, Result, SqlTaskStore};

pub(super) struct Recovery {
    pub store: SqlTaskStore,
    pub identity: Arc<Identity>,
    pub queue: Arc<RunQueue>,
    pub canceler: Arc<Canceler>,
    /// Whether this replica has resuming on.
    pub resumes: bool,
    pub await_input_for: Option<Duration>,
}

impl Recovery {
    /// Parks, closes or fails the turn that has this lease, as [`fate`] decides.
    pub async fn abandon(&self, id: &str, token: i64, reason: Reason) -> Result<()> {
        let db = self.store.db();
        let Some(row) = tasks::row(db, id).await?.filter(|row| row.lease_token == Some(token))
        else {
            return Ok(());
        };
        // A run's row can be left over from an earlier turn.
        let run = runs::row(db, id).await?.filter(|run| run.belongs_to(&row));
        let agent_name = &*self.identity.agent_name;
        let fate = match fate(&row.state, run.as_ref(), reason, agent_name, self.resumes) {
            Fate::StayParked => return Ok(()),
            Fate::Park(run) => {
                tracing::warn!(
                    task_id = id,
                    ?reason,
                    "a turn was interrupted, and will be resumed"
                );
                return self.park(row, run, reason).await;
            }
            fate => fate,
        };
        let stored = self.read_leased(id, token).await?;
        // If the run has written since we decided, it is alive and its fate may be another.
        match stored.filter(|stored| stored.row.position() == row.position()) {
            Some(stored) if fate == Fate::Close => self.close(stored, run.as_ref(), reason).await,
            Some(stored) => self.fail(stored, run.as_ref(), reason).await.map(drop),
            None => Ok(()),
        }
    }

    /// Leaves the turn in the database for any replica of its agent. The lease gets a new token, so
    /// the replica that held it can write nothing more.
    pub async fn park(&self, stored: TaskRow, run: RunRow, reason: Reason) -> Result<()> {
        let (agent, lease_token) = (run.agent.clone(), Some(random_id()));
        let run = RunRow { phase: Phase::Queued, lease_token, replica_id: None, ..run };
        let progress = Progress {
            cause: Some(Cause::Handler(reason)),
            ..Progress::moving_lease(&stored, run, PARKED_LEASE_MS)
        };
        // Parking makes no event, so subscribers and webhooks are not told.
        let write = self.store.write(&stored.id, advance(progress, reason));
        let write = Write { replica: Some(self.identity.name.clone()), ..write };
        if self.submit("park", write).await?.is_some() {
            count_rescue(reason, &agent, "queued");
        }
        self.queue.note_parked();
        Ok(())
    }

    /// Fails the task unless it has changed since it was read. Returns whether it did.
    pub async fn fail(
        &self,
        stored: FullTask,
        run: Option<&RunRow>,
        reason: Reason,
    ) -> Result<bool> {
        let (id, mut draft) = (stored.row.id.clone(), self.draft(stored));
        draft.fail(reason, a2a::new_message_id(), now())?;
        let progress = draft.take_progress(random_id(), now())?;
        let progress = Progress { run: Some(RunEdit::Delete), ..progress };
        let has_failed = self.end_turn(progress, run, reason).await?;
        if has_failed {
            tracing::warn!(task_id = id, ?reason, "failed a task");
            if matches!(reason, Reason::RunDeadline | Reason::InputDeadline) {
                self.canceler.tell_of_deadline(&id, RequestInfo::default()).await?;
            }
        }
        Ok(has_failed)
    }

    /// Fails the task if its parked run still has this token.
    pub async fn fail_parked(&self, id: &str, token: i64, reason: Reason) -> Result<()> {
        match self.read_leased(id, token).await? {
            Some(stored) => self.fail(stored, None, reason).await.map(drop),
            None => Ok(()),
        }
    }

    /// The task, if its lease still has this token.
    pub async fn read_leased(&self, id: &str, token: i64) -> Result<Option<FullTask>> {
        Ok(self.store.read(id).await?.filter(|stored| stored.row.lease_token == Some(token)))
    }

    /// Ends the turn, and leaves its task waiting for the client's answer.
    async fn close(&self, stored: FullTask, run: Option<&RunRow>, reason: Reason) -> Result<()> {
        let mut draft = self.draft(stored);
        draft.release(now())?;
        let progress = draft.take_progress(random_id(), now())?;
        let edit = run.map_or(RunEdit::Delete, |run| {
            // This replica's deadline is not applied to another agent's task.
            let wait = self.await_input_for.filter(|_| run.agent == *self.identity.agent_name);
            run.closed(&progress.row, wait.map(|wait| wait.as_millis() as i64))
        });
        self.end_turn(Progress { run: Some(edit), ..progress }, run, reason).await.map(drop)
    }

    /// Returns whether it was committed.
    async fn end_turn(
        &self,
        progress: Progress,
        run: Option<&RunRow>,
        reason: Reason,
    ) -> Result<bool> {
        let (id, has_failed) = (progress.row.id.clone(), progress.row.ended_at.is_some());
        let mut write = self.identity.write(&self.store, &id, advance(progress, reason));
        // The write names the agent whose replicas send the task's webhooks. That must be the task's own
        // agent, which may not be ours.
        if let (Announce::Register(agent), Some(run)) = (&mut write.announce, run) {
            *agent = run.agent.as_str().into();
        }
        let is_committed = self.submit("recover", write).await?.is_some();
        if is_committed {
            let agent = run.map_or("", |run| &run.agent);
            count_rescue(reason, agent, if has_failed { "failed" } else { "released" });
        }
        Ok(is_committed)
    }

    /// `None` if the turn's own replica has come back, or another has recovered the turn first.
    async fn submit(&self, operation: &'static str, write: Write) -> Result<Option<Outcome>> {
        match self.store.submit(operation, write).await {
            Err(Error::Conflict { .. }) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    fn draft(&self, FullTask { row, task }: FullTask) -> Draft {
        Draft::new(row, Arc::new(task), self.store.shared.options.max_task_bytes)
    }
}

/// A replica that seemed dead may renew its lease at any moment, so the write checks again.
fn advance(progress: Progress, reason: Reason) -> Op {
    let only_if_expired = reason == Reason::ReplicaLost;
    Op::Advance(Arc::new(Progress { only_if_expired, ..progress }))
}

/// A rescue is the recovery of a dead replica's turn, and the metric counts only those.
fn count_rescue(reason: Reason, agent: &str, outcome: &'static str) {
    if reason == Reason::ReplicaLost {
        metrics::recovered(agent, outcome);
    }
}
