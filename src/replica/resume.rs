//! Moving a turn between replicas: what is stored for it, parking it, and claiming it.

use std::sync::Arc;

use a2a::{Message, Task};
use a2a_server::ServiceParams;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::accept::{Caller, Turn, shown_at_start};
use super::commit::Committed;
use super::leases::Lease;
use super::queue::Place;
use super::reason::Reason;
use super::reply::Reporter;
use super::run::Start;
use super::{Replica, Stage};
use crate::db::queries::content;
use crate::db::queries::runs::{self, Resumable};
use crate::engine::clock::{now, random_id};
use crate::model::body::to_json;
use crate::model::draft::Draft;
use crate::model::limits::Inspection;
use crate::model::row::Metadata;
use crate::model::row::{FullTask, TaskRow};
use crate::model::run::{CheckpointEdit, Phase, Prior, RunEdit, RunRow, StoredRequest};
use crate::model::state::is_interrupted;
use crate::model::timeline::Cause;
use crate::model::turn::submitted;
use crate::model::write::Progress;
use crate::model::write::{Op, Write};
use crate::{Error, Result};

/// A parked run that no replica of its agent has seen for this long may be failed by any other.
pub(super) const PARKED_MS: i64 = 24 * 60 * 60 * 1000;

const MAX_HEADER_BYTES: usize = 64 << 10;

/// How a [`ReplicaHandler`](crate::ReplicaHandler) resumes runs.
///
/// ```
/// let options = a2a_sql_store::ResumeOptions::new().max_attempts(3).header("traceparent");
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct ResumeOptions {
    max_attempts: u32,
    pub(super) max_checkpoint_bytes: usize,
    headers: Vec<String>,
}

impl Default for ResumeOptions {
    fn default() -> Self {
        Self { max_attempts: 5, max_checkpoint_bytes: 4 << 20, headers: Vec::new() }
    }
}

impl ResumeOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// After this many crashes in one turn, its task fails. Default: 5. At least 1.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.max_attempts = attempts.max(1);
        self
    }

    /// The largest state that an agent may save, as JSON. Default: 4 MiB. At most 64 MiB.
    pub fn max_checkpoint_bytes(mut self, bytes: usize) -> Self {
        self.max_checkpoint_bytes = bytes.min(64 << 20);
        self
    }

    /// Adds a header, in any letter case, to those that are stored until the turn ends. A run that
    /// was queued or resumed gets no others. Default: none.
    ///
    /// They are encrypted if the store has keys, and may take 64 KiB in all.
    pub fn header(mut self, name: impl Into<String>) -> Self {
        self.headers.push(name.into());
        self
    }
}

/// What is stored of a request besides its headers. Later versions must still read it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RequestJson {
    message: Message,
    metadata: Option<Metadata>,
    tenant: Option<String>,
    is_streaming: bool,
}

impl Replica {
    /// `None` with resuming off.
    pub(super) fn handover(&self, turn: &Turn) -> Result<Option<StoredRequest>> {
        let Some(options) = &self.resume else {
            return Ok(None);
        };
        let Caller { mut params, tenant, metadata } = turn.caller.clone();
        let mut inspection = Inspection::default();
        inspection.task_metadata(metadata.as_ref())?;
        inspection.history(std::slice::from_ref(&turn.message))?;
        params.retain(|name, _| options.headers.iter().any(|it| it.eq_ignore_ascii_case(name)));
        let (message, is_streaming) = (turn.message.clone(), turn.is_streaming);
        let request = to_json(&RequestJson { message, metadata, tenant, is_streaming })?;
        let (headers, shared) = (to_json(&params)?, &self.store.shared);
        if request.len() > shared.options.max_task_bytes {
            return Err(Error::Invalid("the request is larger than a task may be".to_owned()));
        } else if headers.len() > MAX_HEADER_BYTES {
            return Err(Error::Invalid("the headers to store are larger than 64 KiB".to_owned()));
        }
        let sealed =
            (!params.is_empty()).then(|| shared.vault.seal_headers(&turn.task_id, headers));
        let (key_id, headers) = sealed.transpose()?.unzip();
        Ok(Some(StoredRequest {
            request,
            key_id: key_id.flatten(),
            headers,
            ..StoredRequest::default()
        }))
    }

    /// Leaves the turn for any replica of its agent. The new token fences the old holder.
    pub(super) async fn park(&self, stored: TaskRow, run: RunRow, reason: Reason) -> Result<()> {
        let agent = run.agent.clone();
        let run = RunRow {
            phase: Phase::Queued,
            lease_token: Some(random_id()),
            replica_id: None,
            ..run
        };
        let progress = Progress {
            only_if_expired: reason == Reason::ReplicaLost,
            cause: Some(reason.cause()),
            ..Progress::moving_lease(&stored, run, PARKED_MS)
        };
        let write = self.store.write(&stored.id, Op::Advance(Arc::new(progress)));
        let write = Write { replica: Some(self.name.clone()), ..write };
        match self.store.submit("park", write).await {
            Ok(_) => reason.count_recovery(&agent, "queued"),
            // Its replica has come back, or someone else has dealt with it.
            Err(Error::Conflict { .. }) => {}
            Err(error) => return Err(error),
        }
        self.queue.note_parked();
        Ok(())
    }

    /// Takes a parked turn. `None` if another replica was first, or the turn has now been failed.
    pub(super) async fn claim(
        self: &Arc<Self>,
        id: &str,
        token: i64,
        place: Place,
    ) -> Result<Option<Start>> {
        match self.try_claim(id, token, place).await {
            Err(Error::Conflict { .. }) => Ok(None),
            // No later try would do better, and this run would keep its place at the queue's head.
            Err(error @ (Error::Key(_) | Error::Corrupt { .. } | Error::Invalid(_))) => {
                tracing::error!(%error, "a run cannot be resumed");
                self.fail_parked(id, token, Reason::StoreFailed).await.map(|()| None)
            }
            claimed => claimed,
        }
    }

    async fn try_claim(
        self: &Arc<Self>,
        id: &str,
        token: i64,
        place: Place,
    ) -> Result<Option<Start>> {
        let (store, lease) = (&self.store, Lease::new(self, id));
        let (Some(options), false) = (&self.resume, self.has_reached(Stage::Draining)) else {
            return Ok(None);
        };
        let watcher = store.shared.feed.watch_hints(id);
        let (stored, run) =
            tokio::try_join!(store.read(id), runs::resumable(store.db(), id, token))?;
        let stored = stored.filter(|stored| stored.row.lease_token == Some(token));
        let Some((FullTask { row: stored, task }, run)) = stored.zip(run) else {
            return Ok(None);
        };
        if run.row.is_overdue() {
            return self.fail_parked(id, token, Reason::RunDeadline).await.map(|()| None);
        } else if run.row.attempt > i64::from(options.max_attempts) {
            return self.fail_parked(id, token, Reason::TooManyAttempts).await.map(|()| None);
        }
        let RequestJson { message, metadata, tenant, is_streaming } =
            decode(id, "request", run.stored_request.request.as_bytes())?;
        let prior = run
            .stored_request
            .prior
            .as_ref()
            .map(|it| decode::<Prior>(id, "status", it.as_bytes()));
        let (prior, params) = (prior.transpose()?, self.headers(id, &run.stored_request)?);
        let row = self.started(run.row.clone(), lease.token);
        let (task, progress) = match run.stored_request.checkpoint_version == stored.version {
            true => (Arc::new(task), Progress::moving_lease(&stored, row.clone(), self.lease_ms())),
            false => match self.task_at_checkpoint(id, &run, prior.as_ref()).await? {
                Some(task) => self.rewind(&stored, task, &row)?,
                None if store
                    .read(id)
                    .await?
                    .is_none_or(|it| it.row.lease_token != Some(token)) =>
                {
                    return Ok(None);
                }
                None => return Err(Error::corrupt(id, "its checkpoint is gone")),
            },
        };
        let progress = Progress { cause: Some(Cause::Claim), ..progress };
        let Committed::Whole(stored, _) = self.commit(stored, progress).await? else {
            return Ok(None);
        };
        self.poke(id);
        let shown = match run.checkpoint {
            Some(_) => Some(Task::clone(&task)),
            None => shown_at_start(&task, prior.as_ref(), is_streaming),
        };
        let caller = Caller { params, tenant, metadata };
        Ok(Some(Start {
            context: Ok(caller.clone().context(&stored, Some(message), shown)),
            reporter: Reporter::new(stored.version, self.strict_outbox().is_some()).0,
            checkpoint: run.checkpoint,
            prior_status: prior.map(|prior| prior.status),
            relay: None,
            lease,
            place,
            row,
            stored,
            task,
            watcher,
            caller,
        }))
    }

    fn headers(&self, id: &str, handover: &StoredRequest) -> Result<ServiceParams> {
        let Some(sealed) = &handover.headers else {
            return Ok(ServiceParams::default());
        };
        let json = self.store.shared.vault.open_headers(id, handover.key_id.as_deref(), sealed)?;
        decode(id, "headers", &json)
    }

    async fn task_at_checkpoint(
        &self,
        id: &str,
        run: &Resumable,
        prior: Option<&Prior>,
    ) -> Result<Option<Task>> {
        let mut task = match &run.checkpoint_task {
            Some(json) => Some(decode::<Task>(id, "checkpoint", json.as_bytes())?),
            None => {
                content::task_at(self.store.db(), id, run.stored_request.checkpoint_version).await?
            }
        };
        // Clients have seen the answer taken up, and must not be shown its question again.
        if let Some(task) = &mut task
            && prior.is_some_and(|prior| prior.status == task.status)
            && is_interrupted(&task.status.state)
        {
            task.status = submitted(now());
        }
        Ok(task)
    }

    /// Drops all that came after the checkpoint, as a new version. Readers get a snapshot.
    fn rewind(&self, stored: &TaskRow, task: Task, run: &RunRow) -> Result<(Arc<Task>, Progress)> {
        let (task, max_bytes) = (Arc::new(task), self.store.shared.options.max_task_bytes);
        let row = TaskRow { lease_token: run.lease_token, ..stored.clone() };
        let mut draft = Draft::new(row, task.clone(), max_bytes);
        draft.overwrite(stored);
        let progress = draft.take_progress(random_id(), now())?;
        let checkpoint =
            CheckpointEdit::Move { checkpoint_version: progress.row.version, checkpoint: None };
        let run = Some(RunEdit::Update { row: run.clone(), checkpoint: Some(checkpoint) });
        Ok((task, Progress { run, lease_ms: self.lease_ms(), ..progress }))
    }
}

/// serde's message could quote a credential.
fn decode<T: DeserializeOwned>(id: &str, what: &str, json: &[u8]) -> Result<T> {
    let damaged = |_| Error::corrupt(id, format_args!("its run's {what} does not decode"));
    serde_json::from_slice(json).map_err(damaged)
}
