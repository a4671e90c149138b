//! What an agent yields: an event, a checkpoint, a wait, or the commit of its transaction.

use std::fmt;
use std::time::{Duration, SystemTime};

use a2a::{
    A2AError, Artifact, Message, Part, Role, StreamResponse, TaskArtifactUpdateEvent, TaskState,
    TaskStatus,
};
use futures::stream::BoxStream;
use serde::Serialize;

use super::sharing::AgentTransaction;
use crate::Wait;
use crate::model::event::status_update;
use crate::model::readback::{self, Unfit};
use crate::model::wait::WakeTime;

/// What a [`DurableAgent`](crate::DurableAgent) returns.
pub type Steps = BoxStream<'static, Result<Step, A2AError>>;

/// What a [`DurableAgent`](crate::DurableAgent) yields: an event, a [checkpoint](Self::checkpoint), a
/// [wait](crate::manual::waiting) or a [commit](crate::RunTransaction::commit).
///
/// The usual events have constructors here. Any other is `event.into()`.
#[must_use = "a step does nothing until it is yielded"]
pub struct Step(pub(super) StepKind);

/// An agent's state, as JSON.
pub(super) type StateJson = Result<String, Unfit>;

pub(super) fn state_json(state: &impl Serialize) -> StateJson {
    // serde's message is left out, since it could quote the state to a client.
    let json = serde_json::to_string(state).map_err(|_| Unfit::NotJson)?;
    readback::check(state).map(|()| json)
}

pub(super) enum StepKind {
    Event(StreamResponse),
    /// An event from a constructor. The run gives it the task's ids, and decides whether a chunk appends.
    OwnEvent(StreamResponse),
    Checkpoint(StateJson),
    Commit(Box<dyn AgentTransaction>, StateJson),
    Sleep {
        until: WakeTime,
        signal: Option<String>,
        state: StateJson,
    },
    /// Without a delay, the policy gives one.
    Retry {
        delay: Option<Duration>,
        error: String,
    },
}

/// Events.
impl Step {
    /// The status WORKING.
    pub fn working() -> Self {
        Self::own_status(TaskState::Working, None)
    }

    /// Adds `text` to the artifact with this id, and starts that artifact if the task has none.
    pub fn chunk(artifact_id: impl Into<String>, text: impl Into<String>) -> Self {
        Self::own_chunk(artifact_id.into(), text.into(), false)
    }

    /// As [`Self::chunk`], and tells clients that the artifact is complete.
    pub fn last_chunk(artifact_id: impl Into<String>, text: impl Into<String>) -> Self {
        Self::own_chunk(artifact_id.into(), text.into(), true)
    }

    /// The status INPUT_REQUIRED, with this question. End the stream after it. The answer starts a new
    /// turn, which can [read this one's checkpoint](crate::RunContext::previous_checkpoint).
    pub fn question(text: impl Into<String>) -> Self {
        Self::status(TaskState::InputRequired, text)
    }

    /// The status COMPLETED.
    pub fn completed() -> Self {
        Self::own_status(TaskState::Completed, None)
    }

    /// Any status, with `text` as the agent's message.
    pub fn status(state: TaskState, text: impl Into<String>) -> Self {
        Self::own_status(state, Some(Message::new(Role::Agent, vec![Part::text(text)])))
    }

    fn own_status(state: TaskState, message: Option<Message>) -> Self {
        Self(StepKind::OwnEvent(status_update(
            "",
            "",
            &TaskStatus { state, message, timestamp: None },
        )))
    }

    fn own_chunk(artifact_id: String, text: String, is_last: bool) -> Self {
        let artifact = Artifact {
            artifact_id,
            name: None,
            description: None,
            parts: vec![Part::text(text)],
            metadata: None,
            extensions: None,
        };
        Self(StepKind::OwnEvent(StreamResponse::ArtifactUpdate(TaskArtifactUpdateEvent {
            task_id: String::new(),
            context_id: String::new(),
            artifact,
            append: None,
            last_chunk: Some(is_last),
            metadata: None,
        })))
    }
}

/// Checkpoints and waits. A wait drops the agent's stream, so **no code after its `yield` runs**. Later the
/// agent is executed again, on any replica, and finds its place from
/// [`RunContext::checkpoint`](crate::RunContext::checkpoint).
impl Step {
    /// Saves `state` with every event so far. The agent is not polled again until that is
    /// committed, and is given `state` if its turn is resumed.
    ///
    /// No client sees it. A state that is [too large](crate::ResumeOptions::max_checkpoint_bytes),
    /// holds NaN or infinity, or nests over 127 deep fails the task, as does one that cannot be written as
    /// JSON. To check that, `state` is serialized twice. The inside of a `RawValue` is not checked.
    ///
    /// With resuming off, the step does nothing.
    pub fn checkpoint(state: &impl Serialize) -> Self {
        Self(StepKind::Checkpoint(state_json(state)))
    }

    /// Saves `state` as a checkpoint, and executes the agent again after `time`.
    pub fn sleep(time: Duration, state: &impl Serialize) -> Self {
        Self(StepKind::Sleep {
            until: WakeTime::After(time),
            signal: None,
            state: state_json(state),
        })
    }

    /// As [`Self::sleep`], until a time on the database's clock. It takes `chrono`'s and `time`'s too.
    pub fn sleep_until(time: impl Into<SystemTime>, state: &impl Serialize) -> Self {
        Self(StepKind::Sleep {
            until: WakeTime::At(time.into()),
            signal: None,
            state: state_json(state),
        })
    }

    /// Saves `state` as a checkpoint, and executes the agent again once its task has a
    /// [signal](crate::SqlTaskStore::signal) with this name, or `time_limit` has passed.
    /// [`RunContext::signal`](crate::RunContext::signal) then says which.
    pub fn wait_for(
        signal: impl Into<String>,
        time_limit: impl Into<Option<Duration>>,
        state: &impl Serialize,
    ) -> Self {
        let until = time_limit.into().map_or(WakeTime::Never, WakeTime::After);
        Self(StepKind::Sleep { until, signal: Some(signal.into()), state: state_json(state) })
    }

    /// Takes the task back to its last checkpoint, and executes the agent again after `delay`. Only
    /// operators see `error`. Past [`max_retries`](crate::ResumeOptions::max_retries) the task fails.
    ///
    /// To leave the delay to the policy, yield an error that is [`transient`](crate::transient).
    pub fn retry_after(delay: Duration, error: impl fmt::Display) -> Self {
        Self(StepKind::Retry { delay: Some(delay), error: error.to_string() })
    }
}

/// For [an agent's unit tests](crate::manual::waiting#testing-an-agent).
impl Step {
    /// The event that it is. One from a constructor has no task id yet.
    pub fn as_event(&self) -> Option<&StreamResponse> {
        match &self.0 {
            StepKind::Event(event) | StepKind::OwnEvent(event) => Some(event),
            _ => None,
        }
    }

    /// What it waits for. `None` if it is no wait.
    pub fn as_wait(&self) -> Option<Wait> {
        match &self.0 {
            StepKind::Sleep { signal, .. } => Some(signal.clone().map_or(Wait::Time, Wait::Signal)),
            StepKind::Retry { error, .. } => Some(Wait::Retry(error.clone())),
            _ => None,
        }
    }

    /// How long from now it waits, at most. `None` if it is no wait, or has no time limit.
    pub fn delay(&self) -> Option<Duration> {
        match self.0 {
            StepKind::Sleep { until: WakeTime::After(delay), .. } => Some(delay),
            StepKind::Sleep { until: WakeTime::At(time), .. } => {
                Some(time.duration_since(SystemTime::now()).unwrap_or_default())
            }
            StepKind::Retry { delay, .. } => delay,
            _ => None,
        }
    }
}

impl From<StreamResponse> for Step {
    fn from(event: StreamResponse) -> Self {
        Self(StepKind::Event(event))
    }
}

impl fmt::Debug for Step {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            StepKind::Event(event) | StepKind::OwnEvent(event) => {
                formatter.debug_tuple("Event").field(event).finish()
            }
            StepKind::Checkpoint(_) => formatter.write_str("Checkpoint"),
            StepKind::Commit(..) => formatter.write_str("Commit"),
            StepKind::Sleep { until, signal, .. } => formatter
                .debug_struct("Wait")
                .field("signal", signal)
                .field("until", until)
                .finish(),
            StepKind::Retry { delay, .. } => formatter.debug_tuple("Retry").field(delay).finish(),
        }
    }
}
