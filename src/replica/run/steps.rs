//! Taking the agent's steps into the draft.

use std::task::Poll;
use std::time::Duration;

use a2a::{A2AError, StreamResponse, TaskState};
use futures::StreamExt;
use tokio::time::Instant;

use super::{Exit, Run};
use crate::engine::clock::now;
use crate::model::draft::Rejection;
use crate::model::event::status_of;
use crate::model::run::Phase;
use crate::model::state::is_interrupted;
use crate::replica::agent::{Step, StepKind};
use crate::replica::reason::Reason;
use crate::replica::transaction::{Commit, Sharing};
use crate::{Error, Result};

/// The agent is not polled while its uncommitted events take this much memory.
const WINDOW_BYTES: usize = 256 << 10;

/// An agent that never waits is still interrupted this often, so that its chunks go out.
const TIME_SLICE: Duration = Duration::from_millis(2);

/// How often a run with no commit in flight yields to the runtime for its agent's next chunk.
const MOST_YIELDS: usize = 32;

/// What kind of answer the agent is giving. A message is valid only as the first and only event.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Answer {
    Unknown { is_new_task: bool },
    Task,
    Message,
}

type Polled = Option<Result<Step, A2AError>>;

impl Run {
    pub(super) fn may_poll(&self) -> bool {
        self.draft.is_leased()
            && !self.at_barrier
            && self.row.phase != Phase::Queued
            && !matches!(self.sharing, Sharing::Wanted(_))
            && self.draft.unsaved_weight() < WINDOW_BYTES
    }

    /// Takes `step`, and whatever else the agent has ready.
    pub(super) async fn gather(&mut self, mut step: Polled, is_idle: bool) -> Result<(), Exit> {
        let (mut started, mut yields) = (Instant::now(), if is_idle { 0 } else { MOST_YIELDS });
        loop {
            self.take(step)?;
            if !self.may_poll() {
                return Ok(());
            }
            if started.elapsed() >= TIME_SLICE {
                // The commit is started before the agent is polled again, and needs a turn to run.
                tokio::task::yield_now().await;
                return Ok(());
            }
            let mut next = futures::poll!(self.agent.next());
            // An agent that has only yielded would otherwise spend a commit on its first chunk.
            if next.is_pending() && yields < MOST_YIELDS {
                let yielded = Instant::now();
                tokio::task::yield_now().await;
                (started, yields) = (started + yielded.elapsed(), yields + 1);
                next = futures::poll!(self.agent.next());
            }
            match next {
                Poll::Ready(next) => step = next,
                Poll::Pending => return Ok(()),
            }
        }
    }

    fn take(&mut self, step: Polled) -> Result<(), Exit> {
        let Some(step) = step else {
            self.stop_agent();
            // A turn without a status leaves the task as it would have, had it not been queued.
            if let Some(status) = self.hidden_status.take() {
                self.draft.set_status(status.state, status.message, now())?;
            }
            return Ok(self.draft.release(now())?);
        };
        let max_bytes = self.lease.replica.store.shared.options.max_task_bytes;
        let taken = match (step.map(|step| step.0), self.sharing.open()) {
            (Ok(StepKind::Event(event)), None) => self.apply(event),
            (Ok(StepKind::Event(event)), Some(open)) => {
                open.hold(event, max_bytes).map_err(Into::into)
            }
            (Ok(StepKind::Checkpoint(state)), None) => self.save(state),
            // The commit brings a later state.
            (Ok(StepKind::Checkpoint(_)), Some(_)) => Ok(()),
            (Ok(StepKind::Commit(commit, state)), _) => {
                return self.commit(commit, state).map_err(|error| {
                    tracing::error!(%error, "a run failed");
                    Exit::Abandon(Reason::AgentError, error)
                });
            }
            (Err(error), _) => Err(error),
        };
        Ok(taken.or_else(|error| self.fail(self.draft.version() + 1, error))?)
    }

    fn commit(&mut self, commit: Commit, state: Result<String>) -> Result<(), A2AError> {
        for event in self.sharing.close(commit)? {
            if self.draft.is_leased() {
                self.apply(event)?;
            }
        }
        self.at_barrier = true;
        self.save(state)
    }

    fn save(&mut self, state: Result<String>) -> Result<(), A2AError> {
        let Some(options) = self.lease.replica.resume.as_ref() else {
            return Ok(());
        };
        // serde's message could quote the state.
        let unwritable =
            |_| Error::Invalid("the agent's checkpoint cannot be written as JSON".into());
        let (state, limit) = (state.map_err(unwritable)?, options.max_checkpoint_bytes);
        if state.len() > limit {
            let reason = format!(
                "the agent's checkpoint is {} bytes, over the limit of {limit}",
                state.len()
            );
            return Err(Error::Invalid(reason).into());
        }
        (self.checkpoint, self.at_barrier) = (Some(state), true);
        Ok(())
    }

    fn apply(&mut self, event: StreamResponse) -> Result<(), A2AError> {
        let state = status_of(&event).map(|status| status.state.clone());
        let is_message = matches!(event, StreamResponse::Message(_));
        let applied = match (self.answer, event) {
            (Answer::Message, _) | (Answer::Task, StreamResponse::Message(_)) => {
                Err(Rejection::InvalidResponse)
            }
            // The client never hears of this task, so nothing else would end it.
            (Answer::Unknown { is_new_task: true }, StreamResponse::Message(reply)) => {
                self.draft.complete_with(reply, now())
            }
            (_, event) => self.draft.apply(event, now()),
        };
        applied.map_err(|rejection| match rejection {
            Rejection::InvalidResponse => A2AError::invalid_agent_response(),
            Rejection::Refused(error) => error.into(),
        })?;
        self.answer = if is_message { Answer::Message } else { Answer::Task };
        self.at_barrier = state.is_some() || self.reporter.holds_events();
        if let Some(state) = state {
            self.hidden_status = None;
            let is_asking = state == TaskState::InputRequired;
            self.row.phase = if is_asking { Phase::Asked } else { Phase::Running };
            let wait = self.lease.replica.limits.await_input_for.filter(|_| is_interrupted(&state));
            self.input_deadline =
                wait.map(|wait| self.input_deadline.unwrap_or(Instant::now() + wait));
        }
        Ok(())
    }
}
