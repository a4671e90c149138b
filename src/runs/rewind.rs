//! Takes a task back to its run's last checkpoint, after a crash or for a retry.

use std::collections::HashMap;
use std::sync::Arc;

use a2a::{Task, TaskState, TaskStatus};

use super::commit::Committer;
use super::leases::lease_lost;
use crate::db::queries::content;
use crate::db::queries::runs::{self, Saved, SavedTask};
use crate::engine::clock::{now, random_id};
use crate::model::draft::Draft;
use crate::model::row::{FullTask, TaskRow};
use crate::model::run::{CheckpointEdit, JobState, Prior, RunEdit, RunRow, decode};
use crate::model::state::is_interrupted;
use crate::model::timeline::Cause;
use crate::model::turn::submitted;
use crate::model::write::Progress;
use crate::{Error, Result};

/// A run's task and its job, as the database has them.
pub(super) struct SavedRun {
    pub row: TaskRow,
    pub task: Arc<Task>,
    pub saved: Saved,
    pub prior: Option<Prior>,
}

impl SavedRun {
    /// Here and below, [`Error::Conflict`] means that the lease is lost.
    pub async fn read(committer: &Committer, id: &str, token: i64) -> Result<Self> {
        let read = Self::read_all(committer, &[id.to_owned()]).await?.remove(id);
        Self::of(read.ok_or_else(|| lease_lost(id))??, token)
    }

    pub async fn read_all(
        committer: &Committer,
        ids: &[String],
    ) -> Result<HashMap<String, Result<SavedTask>>> {
        committer.store.traced("get", runs::saved(committer.store.db(), ids)).await
    }

    pub fn of((FullTask { row, task }, saved): SavedTask, token: i64) -> Result<Self> {
        let id = &row.id;
        if row.lease_token != Some(token) {
            return Err(lease_lost(id));
        }
        let saved = saved.ok_or_else(|| Error::corrupt(id, "its run's request is gone"))?;
        let prior = saved.stored_request.decode_prior(id)?;
        Ok(Self { row, task: Arc::new(task), saved, prior })
    }

    /// Drops all that came after the checkpoint, and gives the job the row `run`. If that row sleeps, the
    /// task is left WORKING and the lease moves away.
    pub async fn rewind(&mut self, committer: &Committer, run: &RunRow) -> Result<()> {
        let is_retry = run.state == JobState::Sleeping;
        let version = self.saved.stored_request.checkpoint_version;
        let earlier = match version.filter(|version| *version != self.row.version) {
            Some(version) => Some(self.task_at(committer, version).await?),
            None if is_retry => None,
            None => return Ok(()),
        };
        let goes_back = earlier.is_some();
        if let Some(mut task) = earlier {
            if is_retry && task.status.state != TaskState::Working {
                task.status = TaskStatus { state: TaskState::Working, ..submitted(now()) };
            }
            self.task = Arc::new(task);
        }
        let max_task_bytes = committer.store.shared.options.max_task_bytes;
        let mut draft = Draft::new(self.row.clone(), self.task.clone(), max_task_bytes);
        if goes_back {
            // Readers of the log get a snapshot.
            draft.overwrite(&self.row);
        }
        let mut cause = (self.task.status.state != self.row.state).then_some(Cause::Rewind);
        if is_retry {
            draft.show_working(now())?;
            draft.move_lease(random_id());
            cause = Some(Cause::Retry);
        }
        let progress = draft.take_progress(random_id(), now())?;
        let checkpoint =
            CheckpointEdit::Move { checkpoint_version: progress.row.version, checkpoint: None };
        let run =
            Some(RunEdit::Update { row: run.clone(), checkpoint: Some(checkpoint), request: None });
        self.row = committer.commit_or_lose(&self.row, Progress { run, cause, ..progress }).await?;
        Ok(())
    }

    async fn task_at(&self, committer: &Committer, version: i64) -> Result<Task> {
        let id = &self.row.id;
        let task = match &self.saved.checkpoint_task {
            Some(json) => Some(decode::<Task>(id, "checkpoint", json.as_bytes())?),
            None => content::task_at(committer.store.db(), id, version).await?,
        };
        let mut task = task.ok_or_else(|| Error::corrupt(id, "its checkpoint is gone"))?;
        // A checkpoint from format 2 may still show the question that this turn answers. Clients
        // have since seen work begin, and would think that they were being asked again.
        if self.prior.as_ref().is_some_and(|prior| prior.status == task.status)
            && is_interrupted(&task.status.state)
        {
            task.status = submitted(now());
        }
        Ok(task)
    }
}
