//! Claims one parked run for this replica, and takes its task back to the last checkpoint.

use std::sync::Arc;

use a2a::Task;
use tokio_util::sync::CancellationToken;

use super::commit::{Committed, Committer};
use super::driver::{DriverKit, RunStart};
use super::queue::QueuePlace;
use super::request::{SendRequest, decode, shown_at_start};
use crate::db::queries::content;
use crate::db::queries::runs::{self, Resumable};
use crate::engine::clock::{now, random_id};
use crate::model::draft::Draft;
use crate::model::fate::refusal_to_resume;
use crate::model::reason::Reason;
use crate::model::row::{FullTask, TaskRow};
use crate::model::run::{CheckpointEdit, Prior, RunEdit, RunRow};
use crate::model::state::is_interrupted;
use crate::model::timeline::Cause;
use crate::model::turn::submitted;
use crate::model::write::Progress;
use crate::{Error, Result};

pub(super) struct Resumer {
    pub kit: Arc<DriverKit>,
    pub max_attempts: u32,
    pub draining: CancellationToken,
}

impl Resumer {
    /// Claims the parked run that has this token. Returns `None` if another replica was first, or if
    /// the run cannot go on and its task has now been failed.
    pub async fn claim(&self, id: &str, token: i64, place: QueuePlace) -> Result<Option<RunStart>> {
        match self.try_claim(id, token, place).await {
            Err(Error::Conflict { .. }) => Ok(None),
            // Trying again would not help, and the run would block the head of the queue.
            Err(error @ (Error::Key(_) | Error::Corrupt { .. } | Error::Invalid(_))) => {
                tracing::error!(%error, "a run cannot be resumed");
                self.kit.recovery.fail_parked(id, token, Reason::StoreFailed).await.map(|()| None)
            }
            claimed => claimed,
        }
    }

    async fn try_claim(&self, id: &str, token: i64, place: QueuePlace) -> Result<Option<RunStart>> {
        let DriverKit { rules, leases, committer, recovery, .. } = &*self.kit;
        let Committer { store, identity, .. } = committer;
        // The lease comes before the check, so a shutdown either stops this claim or waits for it.
        let lease = leases.reserve(id);
        if self.draining.is_cancelled() {
            return Ok(None);
        }
        let watcher = store.shared.feed.watch_hints(id);
        let (stored, parked) = tokio::try_join!(
            recovery.read_leased(id, token),
            runs::resumable(store.db(), id, token)
        )?;
        let Some((FullTask { row: stored, task }, parked)) = stored.zip(parked) else {
            return Ok(None);
        };
        if let Some(reason) = refusal_to_resume(&parked.row, self.max_attempts) {
            return recovery.fail_parked(id, token, reason).await.map(|()| None);
        }
        let SendRequest { message, info, is_streaming } =
            SendRequest::from_stored(store, id, &parked.stored_request)?;
        let prior = parked.stored_request.prior.as_ref();
        let prior = prior.map(|json| decode::<Prior>(id, "status", json.as_bytes())).transpose()?;
        let run = parked.row.clone().started(identity.id, lease.token, rules.run_for);
        let (task, progress) = if parked.stored_request.checkpoint_version == stored.version {
            (Arc::new(task), Progress::moving_lease(&stored, run.clone(), rules.lease_ms))
        } else if let Some(task) = self.task_at_checkpoint(id, &parked, prior.as_ref()).await? {
            self.rewind(&stored, task, &run)?
        } else if recovery.read_leased(id, token).await?.is_some() {
            return Err(Error::corrupt(id, "its checkpoint is gone"));
        } else {
            // Another replica has claimed the run meanwhile, and has rewritten the task.
            return Ok(None);
        };
        let progress = Progress { cause: Some(Cause::Claim), ..progress };
        let Committed::Yes(stored) = committer.commit(stored, progress).await? else {
            return Ok(None);
        };
        Ok(Some(RunStart {
            lease,
            place,
            watcher,
            run,
            stored,
            shown_task: match parked.checkpoint {
                Some(_) => Some(Task::clone(&task)),
                None => shown_at_start(&task, prior.as_ref(), is_streaming),
            },
            task,
            prior_status: prior.map(|prior| prior.status),
            message,
            info,
            checkpoint: parked.checkpoint,
            failure: None,
        }))
    }

    async fn task_at_checkpoint(
        &self,
        id: &str,
        parked: &Resumable,
        prior: Option<&Prior>,
    ) -> Result<Option<Task>> {
        let (db, version) =
            (self.kit.committer.store.db(), parked.stored_request.checkpoint_version);
        let mut task = match &parked.checkpoint_task {
            Some(json) => Some(decode::<Task>(id, "checkpoint", json.as_bytes())?),
            None => content::task_at(db, id, version).await?,
        };
        // At the checkpoint, the task may still show the question that this turn answers. Clients
        // have since seen work begin, and would think that they were being asked again.
        if let Some(task) = &mut task
            && prior.is_some_and(|prior| prior.status == task.status)
            && is_interrupted(&task.status.state)
        {
            task.status = submitted(now());
        }
        Ok(task)
    }

    /// The write that replaces the stored task with `task`, as a new version, and so drops all that
    /// came after the checkpoint. Readers of the log get a snapshot.
    fn rewind(&self, stored: &TaskRow, task: Task, run: &RunRow) -> Result<(Arc<Task>, Progress)> {
        let (task, rules) = (Arc::new(task), &self.kit.rules);
        let row = TaskRow { lease_token: run.lease_token, ..stored.clone() };
        let mut draft = Draft::new(row, task.clone(), rules.max_task_bytes);
        draft.overwrite(stored);
        let progress = draft.take_progress(random_id(), now())?;
        let checkpoint =
            CheckpointEdit::Move { checkpoint_version: progress.row.version, checkpoint: None };
        let run = Some(RunEdit::Update { row: run.clone(), checkpoint: Some(checkpoint) });
        Ok((task, Progress { run, lease_ms: rules.lease_ms, ..progress }))
    }
}
