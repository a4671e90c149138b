//! Executes an agent in a unit test, with no handler and no clock.

use std::fmt;
use std::sync::Arc;

use a2a::{Message, Part, Role};
use serde::Serialize;

use super::agent::DurableAgent;
use super::context::{RunContext, RunMemory};
use super::request::RequestInfo;
use super::step::{Step, StepKind, Steps};
use crate::model::row::TaskRow;
use crate::model::signal::payload_json;
use crate::{Error, Result, SqlTaskStore};

/// One task's run, for [an agent's unit tests](crate::manual::waiting#testing-an-agent).
///
/// It keeps what a real run keeps between executions of its agent, and stores nothing. The agent gets no
/// `stored_task`, and cannot [begin](RunContext::begin) a transaction.
#[derive(Clone)]
pub struct TestRun {
    store: SqlTaskStore,
    task: TaskRow,
    message: Message,
    memory: RunMemory,
    /// The signal that its last step waits for.
    awaited: Option<String>,
}

impl TestRun {
    /// The run of a new task, whose message is `text`. Its owner is the [store's](SqlTaskStore::for_owner).
    pub fn new(store: SqlTaskStore, text: impl Into<String>) -> Self {
        let (id, context_id) = (a2a::new_task_id(), a2a::new_context_id());
        let owner = store.owner().map(String::from);
        let task = TaskRow { id, context_id, owner, ..TaskRow::default() };
        Self { store, task, message: from_user(text), memory: RunMemory::default(), awaited: None }
    }

    /// Its task's id, which stays the same.
    pub fn task_id(&self) -> &str {
        &self.task.id
    }

    /// Executes the agent as a handler would now.
    pub fn execute(&self, agent: &impl DurableAgent) -> Steps {
        let context =
            RequestInfo::default().into_context(&self.task, Some(self.message.clone()), None);
        agent.execute(context, RunContext::without_run(self.store.clone(), self.memory.clone()))
    }

    /// Takes a step that the agent has yielded. A wait is then over, as if its time had come.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if its state [would not read back](Step::checkpoint), which fails a real task.
    pub fn record(&mut self, step: &Step) -> Result<()> {
        let memory = &mut self.memory;
        match &step.0 {
            StepKind::Checkpoint(state)
            | StepKind::Commit(_, state)
            | StepKind::Sleep { state, .. } => {
                let refused = |flaw| Error::Invalid(format!("the agent's checkpoint {flaw}"));
                let state = Some(Arc::from(state.as_deref().map_err(refused)?));
                if state != memory.checkpoint || step.as_wait().is_some() {
                    memory.retries = 0;
                }
                (memory.checkpoint, memory.signal) = (state, None);
            }
            StepKind::Retry { .. } => memory.retries += 1,
            StepKind::Event(_) | StepKind::OwnEvent(_) => {}
        }
        self.awaited = match &step.0 {
            StepKind::Sleep { signal, .. } => signal.clone(),
            _ => None,
        };
        Ok(())
    }

    /// Ends the last step's wait with a signal, and not by its time limit.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless that step waits for this name, and a store would take the payload.
    pub fn signal(&mut self, name: &str, payload: &impl Serialize) -> Result<()> {
        let payload = payload_json(payload)?;
        if self.awaited.take_if(|awaited| awaited == name).is_none() {
            return Err(Error::Invalid(format!("the run does not wait for the signal {name:?}")));
        }
        self.memory.signal = Some(payload.into());
        Ok(())
    }

    /// Opens the next turn, with `text` as the answer to this one's question.
    pub fn answer(&mut self, text: impl Into<String>) {
        let RunMemory { checkpoint, previous_checkpoint, .. } = std::mem::take(&mut self.memory);
        self.memory.previous_checkpoint = checkpoint.or(previous_checkpoint);
        (self.message, self.awaited) = (self.task.addressed(from_user(text)), None);
    }
}

fn from_user(text: impl Into<String>) -> Message {
    Message::new(Role::User, vec![Part::text(text)])
}

impl fmt::Debug for TestRun {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("TestRun").field("task_id", &self.task.id).finish_non_exhaustive()
    }
}
