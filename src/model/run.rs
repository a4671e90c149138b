//! A run's row, which is called its *job*, and the edits that a write can make to it.

use std::time::Duration;

use a2a::{Message, Task, TaskStatus};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::body::to_json;
use super::limits::Inspection;
use super::push::PushRow;
use super::reason::Reason;
use super::receipt::Receipt;
use super::row::{Metadata, TaskRow};
use super::state::is_interrupted;
use crate::error::{Error, Result};

/// Where a run stands. `docs/replicas.md` has the diagram.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum JobState {
    /// It waits for room: on any replica of its agent or, if it cannot be resumed, on its own.
    Queued,
    #[default]
    Running,
    /// It waits for a time or a signal, and no replica holds it.
    Sleeping,
    /// The turn is over, and its task waits for an answer.
    AwaitingInput,
    /// Its task has ended without the agent, which has yet to be told.
    Stopped,
}

impl JobState {
    /// As it is stored.
    pub fn name(self) -> &'static str {
        match self {
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Sleeping => "sleeping",
            Self::AwaitingInput => "awaiting-input",
            Self::Stopped => "stopped",
        }
    }

    pub fn is_open(self) -> bool {
        matches!(self, Self::Queued | Self::Running | Self::Sleeping)
    }
}

/// The replica of a run whose real one is unknown. It has no heartbeat, so such a run is recovered.
pub(crate) const NO_REPLICA: i64 = 0;

/// The small columns of a row of `a2a_jobs`. Its task is leased while it is queued, running or sleeping.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct RunRow {
    pub agent: String,
    /// The type of an agent that has no name. Without one, any replica of its agent may take it.
    pub agent_type: Option<String>,
    pub state: JobState,
    pub replica_id: Option<i64>,
    /// When the turn's message was stored, and in which version. The planner sets both.
    pub accepted_at: i64,
    pub accepted_version: i64,
    /// One more than the crashes so far. Zero for a task that was submitted from code and has not started,
    /// which even a replica that does not resume may claim.
    pub attempt: i64,
    /// The crashes since it last saved a different checkpoint.
    pub crashes: i64,
    /// The retries since it last slept, waited or saved a different checkpoint.
    pub retries: i64,
    /// The agent's latest status asks for input. If its replica dies now, nothing is lost.
    pub has_asked: bool,
    /// Counted from the read or the write. An update never moves a deadline that is set.
    pub deadline_in_ms: Option<i64>,
    /// When a queued or sleeping run is due, on the database's clock.
    pub run_at_ms: Option<i64>,
    /// The same, counted from the write. It is not read back.
    pub delay_ms: Option<i64>,
    /// The signal that it sleeps for. After that, the signal that its agent is shown, until it is consumed.
    pub signal: Option<String>,
    /// The error that it sleeps to try again after.
    pub last_error: Option<String>,
    /// It is a client's message that waits to start, and answers no question. The queue's limits count only
    /// these. Any update clears it, and it is not read back.
    pub is_new_message: bool,
    /// See `line.rs`.
    pub holds_context: bool,
    pub seat: Option<i64>,
    /// How long replicas have been unable to read it. An update never moves the start of that time.
    pub refused_for_ms: Option<i64>,
    pub is_resumable: bool,
}

/// What a replica needs in order to start a turn from the queue, as JSON.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct StoredRequest {
    pub request: String,
    /// The key that `headers` is sealed with.
    pub key_id: Option<String>,
    pub headers: Option<String>,
    /// The [`Prior`] of a message that continues a task. The planner sets it, and the version.
    pub prior: Option<String>,
    /// `None` if the run cannot be resumed.
    pub checkpoint_version: Option<i64>,
}

impl StoredRequest {
    pub fn decode_prior(&self, task_id: &str) -> Result<Option<Prior>> {
        self.prior.as_ref().map(|json| decode(task_id, "status", json.as_bytes())).transpose()
    }
}

/// A job with all its columns, as a backup or a move carries it. The texts are JSON.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct WholeJob {
    pub row: RunRow,
    /// On the database's clock.
    pub deadline_ms: Option<i64>,
    pub checkpoint_version: Option<i64>,
    pub request: Option<String>,
    pub key_id: Option<String>,
    pub headers: Option<String>,
    pub prior: Option<String>,
    pub checkpoint: Option<String>,
    pub previous_checkpoint: Option<String>,
    /// The task at the checkpoint, unless that is the task as it is now.
    pub checkpoint_task: Option<String>,
    pub cancel: Option<String>,
}

impl WholeJob {
    pub fn len(&self) -> usize {
        let texts = [
            &self.request,
            &self.headers,
            &self.prior,
            &self.checkpoint,
            &self.previous_checkpoint,
            &self.checkpoint_task,
            &self.cancel,
        ];
        texts.into_iter().flatten().map(String::len).sum()
    }
}

/// The stored form of a request, without its headers. Later versions must still read it.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RequestJson {
    /// Left out while the task's history has it, so that a large one is stored once. See [`message_index`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<Message>,
    /// That message's, so that an edited history is noticed.
    pub message_id: Option<String>,
    pub metadata: Option<Metadata>,
    pub tenant: Option<String>,
    pub is_streaming: bool,
}

impl RequestJson {
    /// Takes its own message, or else copies the history's.
    pub fn take_message(&mut self, task: &Task, prior: Option<&Prior>) -> Result<Message> {
        let history = task.history.as_deref().unwrap_or_default();
        let listed = history.get(message_index(history, prior));
        let listed = listed.filter(|it| Some(&it.message_id) == self.message_id.as_ref());
        let message = self.message.take().or_else(|| listed.cloned());
        message.ok_or_else(|| Error::corrupt(&task.id, "its run's message is gone"))
    }

    pub fn encode(&self, max_bytes: usize) -> Result<String> {
        Inspection::default().task_metadata(self.metadata.as_ref())?;
        match to_json(self)? {
            json if json.len() <= max_bytes => Ok(json),
            _ => Err(Error::Invalid("the request is larger than a task may be".to_owned())),
        }
    }
}

/// Decodes a part of a stored run. The error leaves out serde's message, which could quote a
/// credential.
pub(crate) fn decode<T: DeserializeOwned>(task_id: &str, what: &str, json: &[u8]) -> Result<T> {
    let damaged = |_| Error::corrupt(task_id, format_args!("its run's {what} does not decode"));
    serde_json::from_slice(json).map_err(damaged)
}

/// What accepting an answer may hide of the task as it was, which its agent is shown.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Prior {
    pub status: TaskStatus,
    pub message_count: Option<i64>,
}

/// The message of `status`, unless `history` has it. An answer puts it there, before itself.
pub(super) fn unlisted_question<'a>(
    status: &'a TaskStatus,
    history: &[Message],
) -> Option<&'a Message> {
    let question = status.message.as_ref()?;
    history.iter().all(|seen| seen.message_id != question.message_id).then_some(question)
}

/// Where in `history` a turn's message was put. `prior` is `None` if that message made the task.
pub(crate) fn message_index(history: &[Message], prior: Option<&Prior>) -> usize {
    let Some(Prior { status, message_count }) = prior else {
        return 0;
    };
    let count = message_count.unwrap_or(0) as usize;
    count
        + usize::from(unlisted_question(status, history.get(..count).unwrap_or_default()).is_some())
}

#[derive(Clone, PartialEq)]
pub(crate) enum CheckpointEdit {
    /// The task is at its checkpoint in this version. Without a state, the last one stays.
    Move { checkpoint_version: i64, checkpoint: Option<String> },
    /// The body is about to be folded past the checkpoint, so the task as it was there is kept.
    Keep { checkpoint_task: String },
}

#[derive(Clone, PartialEq)]
pub(crate) enum RunEdit {
    /// Opens a turn. The last checkpoint of the job that it replaces becomes its previous one.
    Put {
        row: RunRow,
        stored_request: Option<StoredRequest>,
    },
    Update {
        row: RunRow,
        checkpoint: Option<CheckpointEdit>,
        /// Replaces the stored one.
        request: Option<String>,
    },
    Restore(Box<WholeJob>),
    /// Ends the turn and keeps only its checkpoint. See [`Self::awaiting`] and [`Self::stopping`].
    Close {
        state: JobState,
        deadline_in_ms: Option<i64>,
        cancel: Option<String>,
        teller: Option<Teller>,
    },
    Delete,
}

/// A replica that offers to tell its agent of an ending. It gets the job if no other holds it.
#[derive(Clone, PartialEq)]
pub(crate) struct Teller {
    pub agent: String,
    pub replica_id: i64,
}

impl RunEdit {
    /// What becomes of the job when its turn leaves the task as `task`.
    pub fn awaiting(task: &TaskRow, deadline_in_ms: Option<i64>) -> Self {
        if !is_interrupted(&task.state) {
            return Self::Delete;
        }
        Self::Close { state: JobState::AwaitingInput, deadline_in_ms, cancel: None, teller: None }
    }

    /// Leaves the job for whoever tells the agent. `cancel` is a client's metadata, as JSON.
    pub fn stopping(cancel: Option<String>, teller: Option<Teller>) -> Self {
        Self::Close { state: JobState::Stopped, deadline_in_ms: None, cancel, teller }
    }

    /// What becomes of the job when a replica fails its task.
    pub fn failing(reason: Reason, teller: Teller) -> Self {
        if reason.is_told_to_agent() { Self::stopping(None, Some(teller)) } else { Self::Delete }
    }

    /// The row that it gives the job, unless it ends the turn.
    pub fn row(&self) -> Option<&RunRow> {
        match self {
            Self::Put { row, .. } | Self::Update { row, .. } => Some(row),
            Self::Restore(job) => Some(&job.row),
            Self::Close { .. } | Self::Delete => None,
        }
    }

    /// The request that it stores, as JSON.
    pub fn request(&self) -> Option<&str> {
        match self {
            Self::Put { stored_request, .. } => stored_request.as_ref().map(|it| &*it.request),
            Self::Update { request, .. } => request.as_deref(),
            Self::Restore(job) => job.request.as_deref(),
            _ => None,
        }
    }

    /// About how many bytes of JSON it writes.
    pub fn len(&self) -> usize {
        let len = |text: &Option<String>| text.as_ref().map_or(0, String::len);
        match self {
            Self::Put { stored_request: Some(it), .. } => {
                it.request.len() + len(&it.headers) + len(&it.prior)
            }
            Self::Update { checkpoint, request, .. } => {
                len(request)
                    + checkpoint.as_ref().map_or(0, |edit| match edit {
                        CheckpointEdit::Move { checkpoint, .. } => len(checkpoint),
                        CheckpointEdit::Keep { checkpoint_task } => checkpoint_task.len(),
                    })
            }
            Self::Restore(job) => job.len(),
            Self::Close { cancel, .. } => len(cancel),
            Self::Put { .. } | Self::Delete => 0,
        }
    }
}

impl RunRow {
    /// The row once its agent starts on this replica. The deadline counts from the turn's first start.
    pub fn started(self, replica_id: i64, run_for: Option<Duration>) -> Self {
        Self {
            state: JobState::Running,
            replica_id: Some(replica_id),
            attempt: self.attempt.max(1),
            run_at_ms: None,
            last_error: None,
            deadline_in_ms: self.deadline_in_ms.or(run_for.map(|time| time.as_millis() as i64)),
            ..self
        }
    }

    /// Every write keeps a job and its task in step, so only damage can fail this.
    pub fn check_against(&self, task: &TaskRow) -> Result<()> {
        let agrees = match self.state {
            JobState::Queued | JobState::Running | JobState::Sleeping => task.lease_token.is_some(),
            JobState::AwaitingInput => task.lease_token.is_none() && is_interrupted(&task.state),
            JobState::Stopped => task.lease_token.is_none(),
        };
        match agrees {
            true => Ok(()),
            false => Err(Error::corrupt(&task.id, "its run's state disagrees with its own")),
        }
    }

    /// The row of a resumable run once it is back in the queue.
    pub fn queued(self) -> Self {
        let (replica_id, seat, run_at_ms, refused_for_ms) = (None, None, None, None);
        Self { state: JobState::Queued, replica_id, seat, run_at_ms, refused_for_ms, ..self }
    }
}

/// Stores a message and opens its turn, in one commit.
pub(crate) struct Accept {
    pub message: Message,
    /// The context of a new task. `None` if the message continues a task.
    pub new_context: Option<String>,
    pub run: RunRow,
    pub lease_token: i64,
    pub stored_request: Option<StoredRequest>,
    pub push: Vec<PushRow>,
    pub receipt: Option<Receipt>,
}

/// What comes with a cancel.
#[derive(Default)]
pub(crate) struct CancelRequest {
    /// Takes the place of the status's message.
    pub reason: Option<Box<Message>>,
    /// What a client sent for the agent, as JSON.
    pub metadata: Option<String>,
    pub teller: Option<Teller>,
}

impl From<Message> for CancelRequest {
    fn from(reason: Message) -> Self {
        Self { reason: Some(reason.into()), ..Self::default() }
    }
}
