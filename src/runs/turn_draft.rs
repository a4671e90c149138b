//! A running turn in memory: what its agent has yielded, and what of that must still be committed.
//!
//! This file decides what each step means. It does no I/O: the driver polls the agent, passes each
//! step to [`TurnDraft::take`], and commits what [`TurnDraft::take_progress`] returns.

use std::sync::Arc;
use std::time::Duration;

use a2a::{A2AError, Role, StreamResponse, Task, TaskState, TaskStatus};
use tokio::time::Instant;

use super::failure::RunError;
use super::request::ShortRequest;
use super::sharing::{AgentTransaction, Sharing};
use super::step::{StateJson, Step, StepKind};
use crate::engine::clock::{now, random_id};
use crate::model::body::to_json;
use crate::model::draft::{Draft, Rejection};
use crate::model::event::status_of;
use crate::model::mutation::Content;
use crate::model::reason::{Reason, Trouble, storable_error};
use crate::model::receipt::ReceiptEdit;
use crate::model::row::TaskRow;
use crate::model::run::{CheckpointEdit, JobState, RunEdit, RunRow, Teller};
use crate::model::signal::check_signal_name;
use crate::model::state::is_interrupted;
use crate::model::timeline::Cause;
use crate::model::wait::{RetryPolicy, WakeTime};
use crate::model::write::Progress;
use crate::{Error, Result};

/// The agent is not polled while its uncommitted events take this much memory.
const WINDOW_BYTES: usize = 256 << 10;

/// The settings that bear on a turn.
#[derive(Clone, Copy)]
pub(super) struct TurnRules {
    pub max_task_bytes: usize,
    /// `None` with resuming off, where checkpoints are ignored.
    pub max_checkpoint_bytes: Option<usize>,
    /// `None` with resuming off, where no run can wait.
    pub retry: Option<RetryPolicy>,
    pub run_for: Option<Duration>,
    pub await_input_for: Option<Duration>,
    pub has_receipts: bool,
}

pub(super) struct TurnDraft {
    rules: TurnRules,
    draft: Draft,
    /// The run's row, as the next commit will leave it.
    run: RunRow,
    /// The `has_asked` that was last sent to the database. `None` makes the next commit write the job.
    written_has_asked: Option<bool>,
    /// What becomes of the job, if the turn has been failed.
    failing: Option<RunEdit>,
    last_error: Option<String>,
    /// Whether the turn's message continued a task.
    is_answer: bool,
    output: Output,
    /// A task shows SUBMITTED once its answer is accepted. This is the status from before that, which
    /// comes back if the agent ends its stream without giving one.
    hidden_status: Option<TaskStatus>,
    /// The agent's latest state, until it is committed.
    checkpoint: Option<String>,
    /// Whether the commit in flight holds `checkpoint`.
    is_checkpoint_in_flight: bool,
    /// The state that was last committed.
    saved: Option<Arc<str>>,
    /// Whether the agent's latest step was a checkpoint, so that nothing would repeat if it stopped now.
    is_at_checkpoint: bool,
    /// Set by a question, a checkpoint, a wait or a transaction's commit. The agent is not polled until
    /// that is committed.
    at_barrier: bool,
    /// Whether the agent was shown a signal, which its next checkpoint or the turn's end consumes.
    has_signal: bool,
    run_deadline: Option<Instant>,
    input_deadline: Option<Instant>,
    pub sharing: Sharing,
    /// `None` if the run has no stored request, or a whole one.
    short_request: Option<ShortRequest>,
}

/// What the agent has emitted so far. A2A allows one bare message or a task's events, but not both.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Output {
    Nothing,
    TaskEvents,
    BareMessage,
}

/// What a run does after a step.
#[derive(Debug, PartialEq)]
pub(super) enum AfterStep {
    GoOn,
    /// The next commit puts it to sleep.
    Sleep,
    /// Once all is committed, its task is rewound and its job gets this row.
    Retry(Box<RunRow>),
}

/// Why a step could not be taken.
#[derive(Debug)]
pub(super) enum StepError {
    /// The agent may not wait. Its sender is shown the FAILED task, whose status says why.
    CannotWait(Trouble),
    /// The draft is as it was before the step.
    Refused(RunError),
    /// The draft may hold events of a transaction that will not commit, so it must never be written.
    DraftSpoiled(RunError),
}

impl TurnDraft {
    /// `prior_status` is the status that the turn's message found. It is `None` for a new task.
    /// `saved` is the checkpoint that the turn goes on from.
    pub fn new(
        rules: TurnRules,
        stored: TaskRow,
        task: Arc<Task>,
        run: RunRow,
        prior_status: Option<TaskStatus>,
        saved: Option<Arc<str>>,
        short_request: Option<ShortRequest>,
    ) -> Self {
        // A resumed turn may already have asked a question of its own, before its checkpoint.
        let has_asked =
            is_interrupted(&task.status.state) && prior_status.as_ref() != Some(&task.status);
        let input_wait = rules.await_input_for.filter(|_| has_asked);
        Self {
            rules,
            written_has_asked: Some(run.has_asked),
            failing: None,
            last_error: None,
            output: Output::Nothing,
            is_answer: prior_status.is_some(),
            hidden_status: prior_status.filter(|prior| {
                // A retry from the turn's start shows WORKING, though the agent has given no status.
                let is_at_start =
                    stored.state == TaskState::Submitted || run.retries > 0 && saved.is_none();
                is_at_start && prior.state != TaskState::Submitted
            }),
            checkpoint: None,
            is_checkpoint_in_flight: false,
            saved,
            is_at_checkpoint: false,
            at_barrier: false,
            has_signal: run.signal.is_some(),
            run_deadline: run.deadline_in_ms.map(after_ms),
            input_deadline: input_wait.map(|wait| Instant::now() + wait),
            sharing: Sharing::None,
            short_request,
            draft: Draft::new(stored, task, rules.max_task_bytes),
            run,
        }
    }

    pub fn run(&self) -> &RunRow {
        &self.run
    }

    pub fn version(&self) -> i64 {
        self.draft.version()
    }

    /// False once the turn has ended in memory, even if that is not committed yet.
    pub fn is_open(&self) -> bool {
        self.draft.is_leased()
    }

    pub fn has_bare_message(&self) -> bool {
        self.output == Output::BareMessage
    }

    pub fn may_poll_agent(&self) -> bool {
        self.is_open()
            && !self.at_barrier
            && !matches!(self.sharing, Sharing::Wanted(_))
            && self.draft.unsaved_weight() < WINDOW_BYTES
    }

    /// Whether all that is unsaved is chunks, which nothing is waiting for.
    pub fn may_linger(&self) -> bool {
        self.may_poll_agent() && self.draft.has_only_chunks_unsaved()
    }

    pub fn next_deadline(&self) -> Option<(Instant, Reason)> {
        let run = self.run_deadline.map(|at| (at, Reason::RunDeadline));
        let input = self.input_deadline.map(|at| (at, Reason::InputDeadline));
        run.into_iter().chain(input).min_by_key(|(at, _)| *at)
    }

    pub fn saved(&self) -> Option<Arc<str>> {
        self.saved.clone()
    }

    /// Whether another replica could go on from here and repeat nothing. Ask it when all is committed.
    pub fn is_at_checkpoint(&self) -> bool {
        self.is_at_checkpoint
    }

    pub fn take(&mut self, Step(step): Step) -> Result<AfterStep, StepError> {
        let taken = match step {
            StepKind::Event(event) => self.take_event(event),
            StepKind::OwnEvent(event) => {
                let event = self.addressed(event);
                self.take_event(event)
            }
            // The transaction's commit will bring a later state.
            StepKind::Checkpoint(_) if self.sharing.held_events().is_some() => Ok(()),
            StepKind::Checkpoint(state) => self.set_checkpoint(state),
            StepKind::Commit(transaction, state) => {
                self.take_transaction(transaction, state).map_err(StepError::DraftSpoiled)?;
                Ok(())
            }
            StepKind::Sleep { until, signal, state } => return self.sleep(until, signal, state),
            StepKind::Retry { delay, error } => return self.retry(delay, &error),
        };
        taken.map(|()| AfterStep::GoOn).map_err(StepError::Refused)
    }

    fn addressed(&mut self, mut event: StreamResponse) -> StreamResponse {
        let task_id = self.draft.task().id.clone();
        match &mut event {
            StreamResponse::StatusUpdate(update) => update.task_id = task_id,
            StreamResponse::ArtifactUpdate(update) => {
                let id = &update.artifact.artifact_id;
                let exists = self.draft.has_artifact(id)
                    || self.sharing.held_events().is_some_and(|held| held.has_artifact(id));
                (update.task_id, update.append) = (task_id, Some(exists));
            }
            StreamResponse::Task(_) | StreamResponse::Message(_) => {}
        }
        event
    }

    fn take_event(&mut self, event: StreamResponse) -> Result<(), RunError> {
        match self.sharing.held_events() {
            Some(held) => {
                Ok(held.push(event, self.rules.max_task_bytes).map_err(Rejection::from)?)
            }
            None => self.apply(event),
        }
    }

    fn sleep(
        &mut self,
        until: WakeTime,
        signal: Option<String>,
        state: StateJson,
    ) -> Result<AfterStep, StepError> {
        self.check_may_wait(None)?;
        if self.sharing.held_events().is_some() {
            return Err(refused(Error::Invalid(
                "the agent cannot wait inside its transaction".to_owned(),
            )));
        }
        signal.as_deref().map_or(Ok(()), check_signal_name).map_err(refused)?;
        self.set_checkpoint(state).map_err(StepError::Refused)?;
        self.draft.show_working(now()).map_err(refused)?;
        self.run =
            until.put_to_sleep(RunRow { signal, crashes: 0, retries: 0, ..self.run.clone() });
        // No replica has the new token, so this one can write nothing more.
        self.move_lease(random_id());
        Ok(AfterStep::Sleep)
    }

    fn retry(&self, delay: Option<Duration>, error: &str) -> Result<AfterStep, StepError> {
        let (policy, retries) = (self.check_may_wait(Some(error))?, self.run.retries);
        if retries >= policy.max_retries.into() {
            return Err(StepError::CannotWait(Trouble::new(Reason::TooManyRetries, error)));
        }
        let delay = delay.unwrap_or_else(|| policy.delay(retries, random_id() as u64));
        let run = RunRow {
            retries: retries + 1,
            last_error: Some(storable_error(error)),
            ..self.run.clone()
        };
        Ok(AfterStep::Retry(WakeTime::After(delay).put_to_sleep(run).into()))
    }

    /// A wait leaves the task WORKING, so it would take back a question that a client may be answering.
    fn check_may_wait(&self, error: Option<&str>) -> Result<RetryPolicy, StepError> {
        let Some(policy) = self.rules.retry else {
            let error = error.map(storable_error);
            return Err(StepError::CannotWait(Trouble { reason: Reason::ResumingOff, error }));
        };
        if is_interrupted(&self.draft.task().status.state) {
            let why = "the agent cannot wait or retry after it has asked; end the turn, or emit WORKING first";
            let text = error.map_or(why.to_owned(), |error| format!("{why} ({error})"));
            let for_sender = A2AError::internal(why);
            return Err(StepError::Refused(RunError {
                trouble: Trouble::new(Reason::AgentError, &text),
                for_sender,
            }));
        }
        Ok(policy)
    }

    fn apply(&mut self, mut event: StreamResponse) -> Result<(), RunError> {
        let mut is_echo = false;
        if let StreamResponse::Task(task) = &mut event
            && self.is_answer
        {
            // Many agents emit the task that they were shown, which has the old question as its status.
            is_echo = self.hidden_status.as_ref() == Some(&task.status);
            if is_echo {
                task.status = self.draft.task().status.clone();
            }
            keep_answer(task, self.draft.task());
        }
        let state = status_of(&event).map(|status| status.state.clone());
        let is_message = matches!(event, StreamResponse::Message(_));
        match (self.output, event) {
            (Output::BareMessage, _) | (Output::TaskEvents, StreamResponse::Message(_)) => {
                return Err(Rejection::InvalidResponse(
                    "a bare message must be the only event of its turn",
                )
                .into());
            }
            // The client gets only the message and never hears of the task, so it is completed here.
            (Output::Nothing, StreamResponse::Message(reply)) if !self.is_answer => {
                self.draft.complete_with(reply, now())?;
            }
            // The client may answer again at once, so the same commit shows that it is still asked.
            (_, reply @ StreamResponse::Message(_)) => {
                self.draft.apply(reply, now())?;
                self.restore_hidden_status().map_err(Rejection::from)?;
            }
            (_, event @ StreamResponse::Task(_)) => {
                let before = self.draft.task().clone();
                self.draft.apply(event, now())?;
                self.short_request
                    .iter_mut()
                    .for_each(|it| it.note_replaced(&before, self.draft.task()));
            }
            (_, event) => self.draft.apply(event, now())?,
        }
        self.output = if is_message { Output::BareMessage } else { Output::TaskEvents };
        self.at_barrier = state.as_ref().is_some_and(is_interrupted);
        if let Some(state) = state.filter(|_| !is_echo) {
            self.hidden_status = None;
            self.run.has_asked = state == TaskState::InputRequired;
            let wait = self.rules.await_input_for.filter(|_| is_interrupted(&state));
            self.input_deadline =
                wait.map(|wait| self.input_deadline.unwrap_or(Instant::now() + wait));
        }
        Ok(())
    }

    fn set_checkpoint(&mut self, state: StateJson) -> Result<(), RunError> {
        let Some(limit) = self.rules.max_checkpoint_bytes else {
            return Ok(());
        };
        let reason = match state {
            Ok(state) if state.len() <= limit => {
                if (self.run.crashes > 0 || self.run.retries > 0)
                    && !self.saved.as_ref().is_some_and(|it| is_same(it, &state))
                {
                    (self.run.crashes, self.run.retries) = (0, 0);
                }
                self.run.signal = None;
                (self.checkpoint, self.at_barrier, self.is_at_checkpoint) =
                    (Some(state), true, true);
                return Ok(());
            }
            Ok(state) => format!("is {} bytes, over the limit of {limit}", state.len()),
            Err(flaw) => flaw.to_string(),
        };
        Err(Rejection::Refused(Error::Invalid(format!("the agent's checkpoint {reason}"))).into())
    }

    fn take_transaction(
        &mut self,
        transaction: Box<dyn AgentTransaction>,
        state: StateJson,
    ) -> Result<(), RunError> {
        for event in self.sharing.finish(transaction)? {
            if self.is_open() {
                self.apply(event)?;
            }
        }
        self.at_barrier = true;
        self.set_checkpoint(state)
    }

    /// Ends the turn and leaves the task in its state, as when the agent's stream ends.
    pub fn close(&mut self) -> Result<()> {
        self.restore_hidden_status()?;
        self.draft.release(now())
    }

    fn restore_hidden_status(&mut self) -> Result<()> {
        let Some(TaskStatus { state, message, .. }) = self.hidden_status.take() else {
            return Ok(());
        };
        self.run.has_asked = state == TaskState::InputRequired;
        self.draft.set_status(state, message, now())
    }

    pub fn fail(&mut self, Trouble { reason, error }: Trouble, teller: Teller) -> Result<()> {
        self.last_error = error;
        self.failing = Some(RunEdit::failing(reason, teller));
        self.draft.fail(reason, a2a::new_message_id(), now())
    }

    /// Makes the next commit give the lease a new token.
    pub fn move_lease(&mut self, token: i64) {
        self.draft.move_lease(token);
        self.written_has_asked = None;
    }

    /// Makes the next commit write the whole task over `stored`, which lacks earlier commits.
    pub fn overwrite(&mut self, stored: &TaskRow) {
        self.draft.overwrite(stored);
        self.short_request.iter_mut().for_each(ShortRequest::note_lost_commits);
        self.written_has_asked = None;
    }

    /// Whether the next commit consumes the signal that the agent was shown.
    pub fn is_consuming_signal(&self) -> bool {
        self.has_signal && (self.checkpoint.is_some() || !self.is_open())
    }

    pub fn needs_commit(&self) -> bool {
        let has_run_changed =
            self.checkpoint.is_some() || self.written_has_asked != Some(self.run.has_asked);
        self.draft.has_unsaved()
            || self.is_open() && has_run_changed
            || matches!(self.sharing, Sharing::Committing(_))
    }

    /// All that is new since the last call, as one write.
    pub fn take_progress(&mut self) -> Result<Progress> {
        let is_open = self.is_open();
        let progress = match self.run.is_resumable && is_open && self.checkpoint.is_none() {
            true => self.draft.take_progress_between_checkpoints(random_id(), now())?,
            false => self.draft.take_progress(random_id(), now())?,
        };
        let checkpoint = self.checkpoint.clone().map(|state| CheckpointEdit::Move {
            checkpoint_version: progress.row.version,
            checkpoint: Some(state),
        });
        self.is_checkpoint_in_flight = checkpoint.is_some();
        let consumes_signal = self.is_consuming_signal();
        let cause = match &self.run {
            RunRow { state: JobState::Sleeping, signal: Some(_), .. } => Some(Cause::WaitForSignal),
            RunRow { state: JobState::Sleeping, .. } => Some(Cause::Sleep),
            _ => progress.cause,
        };
        let is_outdated =
            self.written_has_asked.replace(self.run.has_asked) != Some(self.run.has_asked);
        // A fold must first copy the task at the checkpoint into the job.
        let folds = self.run.is_resumable && matches!(progress.content, Content::Fold { .. });
        let run = if is_open {
            let request =
                self.short_request.as_mut().map_or(Ok(None), ShortRequest::take_unsaved)?;
            let has_run_changed = is_outdated || checkpoint.is_some() || request.is_some() || folds;
            has_run_changed.then(|| RunEdit::Update { row: self.run.clone(), checkpoint, request })
        } else {
            let left = self.input_deadline.map(|at| at - Instant::now());
            let left = left.or(self.rules.await_input_for);
            let left_ms = left.map(|left| left.as_millis() as i64);
            Some(self.failing.clone().unwrap_or_else(|| RunEdit::awaiting(&progress.row, left_ms)))
        };
        let receipt = self.note_of_bare_message(&progress)?;
        Ok(Progress {
            run,
            receipt,
            consumes_signal,
            cause,
            last_error: self.last_error.clone(),
            ..progress
        })
    }

    /// A client that repeats its message must get the same bare reply, so the receipt names it.
    fn note_of_bare_message(&self, progress: &Progress) -> Result<Option<ReceiptEdit>> {
        let mut events = progress.segment.iter().flat_map(|it| &it.events).flatten();
        let reply_id = events.find_map(|event| match event {
            StreamResponse::Message(reply) if self.rules.has_receipts => {
                Some(to_json(&reply.message_id))
            }
            _ => None,
        });
        let version = self.run.accepted_version;
        Ok(reply_id.transpose()?.map(|reply_id| ReceiptEdit::Reply { version, reply_id }))
    }

    /// Call it when the write from [`Self::take_progress`] has been committed.
    pub fn note_committed(&mut self) {
        if let Some(state) = self.checkpoint.take_if(|_| self.is_checkpoint_in_flight) {
            (self.saved, self.has_signal) = (Some(state.into()), false);
        }
    }

    /// Call it when nothing is left to commit. The agent may go on, or begin its transaction.
    pub fn let_agent_go_on(&mut self) {
        (self.at_barrier, self.is_at_checkpoint) = (false, false);
        self.sharing.grant();
    }
}

fn refused(error: Error) -> StepError {
    StepError::Refused(Rejection::Refused(error).into())
}

/// A streaming answer's agent is shown the history without that answer. If it emits that history, or adds
/// to it, the stored one stays and gains only what was added.
fn keep_answer(emitted: &mut Task, stored: &Task) {
    let (Some(shown), Some(stored)) = (&mut emitted.history, &stored.history) else {
        return;
    };
    let answer = stored.iter().rfind(|message| message.role == Role::User);
    if answer.is_some_and(|answer| shown.first() == stored.first() && !shown.contains(answer)) {
        let common = shown.iter().zip(stored).take_while(|(shown, stored)| shown == stored).count();
        let added = shown.drain(common..).filter(|message| !stored[common..].contains(message));
        *shown = stored.iter().cloned().chain(added).collect();
    }
}

/// A map's keys may come in another order each time that it is written.
fn is_same(state: &str, other: &str) -> bool {
    let parse = |json| serde_json::from_str::<serde_json::Value>(json).ok();
    state == other || parse(state).is_some_and(|state| Some(state) == parse(other))
}

fn after_ms(wait_ms: i64) -> Instant {
    Instant::now() + Duration::from_millis(wait_ms.max(0) as u64)
}

#[cfg(test)]
mod tests;
