//! The row of an open turn, and the edits that a write can make to it.

use std::time::Duration;

use a2a::{Message, TaskStatus};
use serde::{Deserialize, Serialize};

use super::push::PushRow;
use super::receipt::Receipt;
use super::row::TaskRow;
use super::state::is_interrupted;

/// Where a turn stands.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    /// The turn waits for room: on its replica or, if it has none, on any. It is then *parked*.
    Queued,
    #[default]
    Running,
    /// The agent's latest status asks for input. If its replica dies now, nothing is lost.
    Asked,
    /// The turn is over, and its task waits for input until a deadline.
    Waiting,
}

/// The small columns of a row of `a2a_runs`. It counts only while its task's row has the same lease
/// token or, for a wait, the same status. A cancel or an edit can change the task and leave this row.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub(crate) struct RunRow {
    pub agent: String,
    pub phase: Phase,
    pub lease_token: Option<i64>,
    pub replica_id: Option<i64>,
    /// When the turn's message was stored, and in which version. The planner sets both.
    pub accepted_at: i64,
    pub accepted_version: i64,
    /// One more than the crashes so far.
    pub attempt: i64,
    /// Counted from the read or the write. An update never moves a deadline that is set.
    pub deadline_in_ms: Option<i64>,
    /// The time of the status that a wait began with.
    pub status_time: Option<String>,
    #[serde(skip)]
    pub is_resumable: bool,
}

/// What another replica needs in order to run a turn, as JSON.
#[derive(Clone, Default, PartialEq, Serialize)]
pub(crate) struct StoredRequest {
    pub request: String,
    /// The key that `headers` is sealed with.
    pub key_id: Option<String>,
    pub headers: Option<String>,
    /// The [`Prior`] of a message that continues a task. The planner sets it, and the version.
    pub prior: Option<String>,
    pub checkpoint_version: i64,
}

/// What accepting an answer may hide of the task as it was, which its agent is shown.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Prior {
    pub status: TaskStatus,
    pub message_count: Option<i64>,
}

#[derive(Clone, PartialEq, Serialize)]
#[serde(untagged)]
pub(crate) enum CheckpointEdit {
    /// The task is at its checkpoint in this version. Without a state, the last one stays.
    Move { checkpoint_version: i64, checkpoint: Option<String> },
    /// The body is about to be folded past the checkpoint, so the task as it was there is kept.
    Keep { checkpoint_task: String },
}

#[derive(Clone, PartialEq, Serialize)]
#[serde(tag = "edit", rename_all = "snake_case")]
pub(crate) enum RunEdit {
    Put {
        #[serde(flatten)]
        row: RunRow,
        #[serde(flatten)]
        stored_request: Option<StoredRequest>,
    },
    Update {
        #[serde(flatten)]
        row: RunRow,
        #[serde(flatten)]
        checkpoint: Option<CheckpointEdit>,
    },
    /// Leaves only a cancel's metadata, as JSON, for whoever tells the agent.
    Cancel {
        metadata: Option<String>,
    },
    Delete,
}

impl RunEdit {
    /// About how many bytes of JSON it writes.
    pub fn len(&self) -> usize {
        let len = |text: &Option<String>| text.as_ref().map_or(0, String::len);
        match self {
            Self::Put { stored_request: Some(it), .. } => {
                it.request.len() + len(&it.headers) + len(&it.prior)
            }
            Self::Update { checkpoint: Some(edit), .. } => match edit {
                CheckpointEdit::Move { checkpoint, .. } => len(checkpoint),
                CheckpointEdit::Keep { checkpoint_task } => checkpoint_task.len(),
            },
            Self::Cancel { metadata } => len(metadata),
            Self::Put { .. } | Self::Update { .. } | Self::Delete => 0,
        }
    }
}

impl RunRow {
    pub fn is_parked(&self) -> bool {
        self.phase == Phase::Queued && self.replica_id.is_none()
    }

    /// The row once its agent starts on this replica. The deadline counts from the turn's first start.
    pub fn started(self, replica_id: i64, token: i64, run_for: Option<Duration>) -> Self {
        Self {
            phase: Phase::Running,
            lease_token: Some(token),
            replica_id: Some(replica_id),
            deadline_in_ms: self.deadline_in_ms.or(run_for.map(|time| time.as_millis() as i64)),
            ..self
        }
    }

    pub fn belongs_to(&self, task: &TaskRow) -> bool {
        self.lease_token == task.lease_token
            && (self.phase != Phase::Waiting
                || is_interrupted(&task.state)
                    && self.status_time.as_ref() == Some(&task.status_time))
    }

    /// What becomes of the row when its turn leaves the task as `task`.
    pub fn closed(&self, task: &TaskRow, input_deadline_in_ms: Option<i64>) -> RunEdit {
        let Some(left) = input_deadline_in_ms.filter(|_| is_interrupted(&task.state)) else {
            return RunEdit::Delete;
        };
        let row = Self {
            phase: Phase::Waiting,
            lease_token: None,
            replica_id: None,
            deadline_in_ms: Some(left),
            status_time: Some(task.status_time.clone()),
            ..self.clone()
        };
        RunEdit::Put { row, stored_request: None }
    }
}

/// Stores a client's message and opens its turn, in one commit.
pub(crate) struct Accept {
    pub message: Message,
    /// The context of a new task. `None` if the message continues a task.
    pub new_context: Option<String>,
    pub run: RunRow,
    pub stored_request: Option<StoredRequest>,
    pub lease_ms: i64,
    pub push: Option<PushRow>,
    pub receipt: Option<Receipt>,
}

/// What comes with a cancel.
#[derive(Default)]
pub(crate) struct CancelRequest {
    /// Takes the place of the status's message.
    pub reason: Option<Box<Message>>,
    /// What a client sent for the agent, as JSON.
    pub metadata: Option<String>,
    /// The leases of the runs whose agent the caller itself tells of the cancel.
    pub own_tokens: Vec<i64>,
}

impl From<Message> for CancelRequest {
    fn from(reason: Message) -> Self {
        Self { reason: Some(reason.into()), ..Self::default() }
    }
}
