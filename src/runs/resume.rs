//! Makes a claimed run ready to start: reads what it has saved, and takes its task back to the last
//! checkpoint.

use std::sync::Arc;

use a2a::Task;

use super::claim::ClaimedRun;
use super::commit::Committed;
use super::driver::{DriverKit, RunStart};
use super::leases::lease_lost;
use super::request::{SendRequest, shown_at_start};
use crate::db::Backoff;
use crate::db::queries::content;
use crate::db::queries::runs::{self, Saved};
use crate::engine::clock::{now, random_id};
use crate::model::draft::Draft;
use crate::model::fate::Blame;
use crate::model::reason::Reason;
use crate::model::row::{FullTask, TaskRow};
use crate::model::run::{CheckpointEdit, Prior, RunEdit, RunRow, decode};
use crate::model::state::is_interrupted;
use crate::model::timeline::Cause;
use crate::model::turn::submitted;
use crate::model::write::Progress;
use crate::{Error, Result};

pub(super) struct Resumer {
    pub kit: Arc<DriverKit>,
    pub blame: Blame,
}

/// What a run's agent is given.
struct Beginning {
    request: SendRequest,
    task: Arc<Task>,
    prior: Option<Prior>,
    checkpoint: Option<String>,
}

impl Resumer {
    /// `None` if the run cannot go on here. It has then been failed, put back, or lost to a cancel.
    pub async fn prepare(&self, mut claim: ClaimedRun) -> Result<Option<RunStart>> {
        let DriverKit { committer, recovery, .. } = &*self.kit;
        if let Some(progress) = claim.unsettled.take() {
            match self.commit(&claim.stored, progress).await {
                Err(Error::Conflict { .. }) => return Ok(None),
                stored => claim.stored = stored?,
            }
        }
        if self.blame.is_guilty(&claim.run) {
            let reason = Reason::TooManyAttempts;
            return match recovery.fail(&claim.stored, &claim.run.agent, reason).await {
                Err(damage @ Error::Corrupt { .. }) => {
                    recovery.put_back(&claim.stored, claim.run, &damage).await
                }
                failed => failed,
            }
            .map(|()| None);
        } else if !claim.run.is_resumable && claim.kept.is_none() {
            // The commit that queued it got no answer, so its headers were not kept.
            return recovery
                .recover(&claim.stored, claim.run, Reason::StoreFailed)
                .await
                .map(|()| None);
        }
        let mut backoff = Backoff::default();
        let Beginning { request, task, prior, checkpoint } = loop {
            match self.begin(&mut claim).await {
                Ok(beginning) => break beginning,
                Err(Error::Conflict { .. }) => return Ok(None),
                Err(error) if !error.is_transient() => {
                    return recovery
                        .put_back(&claim.stored, claim.run, &error)
                        .await
                        .map(|()| None);
                }
                Err(error) if committer.stopping.is_cancelled() => return Err(error),
                Err(_) => tokio::time::sleep_until(backoff.next()).await,
            }
        };
        let SendRequest { message, mut info, is_streaming } = request;
        let ClaimedRun { lease, place, suspicion, watcher, run, stored, kept, .. } = claim;
        let failure = kept.map(|(kept, failure)| {
            info.params = kept.params;
            failure
        });
        Ok(Some(RunStart {
            lease,
            place,
            suspicion,
            watcher,
            run,
            stored,
            shown_task: match checkpoint {
                Some(_) => Some(Task::clone(&task)),
                None => shown_at_start(&task, prior.as_ref(), is_streaming),
            },
            task,
            prior_status: prior.map(|prior| prior.status),
            message,
            info,
            checkpoint,
            failure,
        }))
    }

    /// [`Error::Conflict`] means that the lease is lost.
    async fn begin(&self, claim: &mut ClaimedRun) -> Result<Beginning> {
        let (store, id, token) =
            (&self.kit.committer.store, &claim.lease.task_id, claim.lease.token);
        let (stored, saved) = tokio::try_join!(store.read(id), runs::saved(store.db(), id))?;
        let stored = stored.filter(|stored| stored.row.lease_token == Some(token));
        let FullTask { row, task } = stored.ok_or_else(|| lease_lost(id))?;
        claim.stored = row;
        // If a cancel has just taken these rows, the write that reports the damage is refused.
        let saved = saved.ok_or_else(|| Error::corrupt(id, "its run's request is gone"))?;
        let request = SendRequest::from_stored(store, id, &saved.stored_request)?;
        let prior = saved.stored_request.prior.as_ref();
        let prior = prior.map(|json| decode::<Prior>(id, "status", json.as_bytes())).transpose()?;
        let checkpoint_version = saved.stored_request.checkpoint_version;
        let task = match checkpoint_version.filter(|version| *version != claim.stored.version) {
            None => Arc::new(task),
            Some(version) => {
                let task = self.task_at_checkpoint(id, &saved, version, prior.as_ref()).await?;
                let task = task.ok_or_else(|| Error::corrupt(id, "its checkpoint is gone"))?;
                let (task, progress) = self.rewind(&claim.stored, task, &claim.run)?;
                claim.stored = self.commit(&claim.stored, progress).await?;
                task
            }
        };
        Ok(Beginning { request, task, prior, checkpoint: saved.checkpoint })
    }

    async fn commit(&self, stored: &TaskRow, progress: Progress) -> Result<TaskRow> {
        match self.kit.committer.commit(stored.clone(), progress).await? {
            Committed::Yes(row) => Ok(row),
            Committed::EarlierCommitsLost(row) => Err(lease_lost(&row.id)),
        }
    }

    async fn task_at_checkpoint(
        &self,
        id: &str,
        saved: &Saved,
        version: i64,
        prior: Option<&Prior>,
    ) -> Result<Option<Task>> {
        let db = self.kit.committer.store.db();
        let mut task = match &saved.checkpoint_task {
            Some(json) => Some(decode::<Task>(id, "checkpoint", json.as_bytes())?),
            None => content::task_at(db, id, version).await?,
        };
        // A checkpoint from format 2 may still show the question that this turn answers. Clients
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
        let cause = (task.status.state != stored.state).then_some(Cause::Rewind);
        let mut draft = Draft::new(stored.clone(), task.clone(), rules.max_task_bytes);
        draft.overwrite(stored);
        let progress = draft.take_progress(random_id(), now())?;
        let checkpoint =
            CheckpointEdit::Move { checkpoint_version: progress.row.version, checkpoint: None };
        let run = Some(RunEdit::Update { row: run.clone(), checkpoint: Some(checkpoint) });
        Ok((task, Progress { run, cause, ..progress }))
    }
}
