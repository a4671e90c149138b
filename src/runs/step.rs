//! What an agent yields: an event, a checkpoint, or the commit of its transaction.

use std::fmt;

use a2a::{A2AError, StreamResponse};
use futures::stream::BoxStream;
use serde::Serialize;

use super::sharing::AgentTransaction;
use crate::model::body::to_json;

pub(super) type Steps = BoxStream<'static, Result<Step, A2AError>>;

/// What a [`DurableAgent`](crate::DurableAgent) yields: an event (`event.into()`), a [checkpoint](Self::checkpoint), or
/// a [commit](crate::RunTransaction::commit).
#[must_use = "a step does nothing until it is yielded"]
pub struct Step(pub(super) StepKind);

#[expect(clippy::large_enum_variant, reason = "the largest variant is the common one")]
pub(super) enum StepKind {
    Event(StreamResponse),
    /// The agent's state, as JSON.
    Checkpoint(crate::Result<String>),
    Commit(Box<dyn AgentTransaction>, crate::Result<String>),
}

impl Step {
    /// Saves `state` with every event so far. The agent is not polled again until that is
    /// committed, and is given `state` if its turn is resumed.
    ///
    /// No client sees it. A state that is [too large](crate::ResumeOptions::max_checkpoint_bytes),
    /// or cannot be written as JSON, fails the task. With resuming off, the step does nothing.
    pub fn checkpoint(state: &impl Serialize) -> Self {
        Self(StepKind::Checkpoint(to_json(state)))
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
            StepKind::Event(event) => formatter.debug_tuple("Event").field(event).finish(),
            StepKind::Checkpoint(_) => formatter.write_str("Checkpoint"),
            StepKind::Commit(..) => formatter.write_str("Commit"),
        }
    }
}
