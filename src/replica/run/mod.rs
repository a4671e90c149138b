//! The run driver: it polls the agent, applies each step to a draft, and commits.
//!
//! One commit is in flight at a time. After an artifact chunk the agent is polled again at once, and
//! the chunks that wait share the next commit. A status or a checkpoint is a barrier: the agent is
//! not polled until it is committed.

mod steps;

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use a2a::{A2AError, StreamResponse, Task, TaskState, TaskStatus};
use a2a_server::ExecutorContext;
use futures::future::{BoxFuture, OptionFuture};
use futures::{FutureExt, StreamExt, stream};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use self::steps::Answer;
use super::accept::Caller;
use super::agent::{RunContext, Steps};
use super::commit::Committed;
use super::leases::Lease;
use super::queue::Place;
use super::reason::Reason;
use super::relay::Relay;
use super::reply::Reporter;
use super::transaction::{Begin, Begins, Sharing};
use super::{Replica, Stage};
use crate::engine::clock::{now, random_id};
use crate::engine::feed::Watcher;
use crate::engine::metrics::{self, RunGauge};
use crate::model::body::to_json;
use crate::model::draft::Draft;
use crate::model::log::Segment;
use crate::model::mutation::Content;
use crate::model::receipt::ReceiptEdit;
use crate::model::row::TaskRow;
use crate::model::run::{CheckpointEdit, Phase, RunEdit, RunRow};
use crate::model::state::is_interrupted;
use crate::model::write::Progress;
use crate::{ConflictReason, Error, Result};

/// All that a run starts from, once its lease is committed.
pub(super) struct Start {
    pub lease: Lease,
    pub place: Place,
    pub row: RunRow,
    pub stored: TaskRow,
    pub task: Arc<Task>,
    /// It must be older than the commit of the lease.
    pub watcher: Watcher,
    /// An error in place of the context fails the task, as the agent's own would.
    pub context: Result<ExecutorContext, A2AError>,
    pub checkpoint: Option<String>,
    /// The status that the message found. `None` if it made the task.
    pub prior_status: Option<TaskStatus>,
    pub caller: Caller,
    pub reporter: Reporter,
    pub relay: Option<Relay>,
}

pub(super) struct Run {
    lease: Lease,
    /// The lease that the commit in flight moves the task to.
    next_lease: Option<Lease>,
    place: Place,
    _counted: RunGauge,
    caller: Caller,
    agent: Steps,
    answer: Answer,
    /// The status that SUBMITTED stands in for, until the agent gives one.
    hidden_status: Option<TaskStatus>,
    begins: mpsc::UnboundedReceiver<Begin>,
    sharing: Sharing,
    draft: Draft,
    /// The agent's latest state, until it is committed.
    checkpoint: Option<String>,
    /// The run's row as it is to be, and the phase that was last sealed.
    row: RunRow,
    sealed_phase: Option<Phase>,
    /// The task's row as last committed.
    stored: TaskRow,
    /// Set while the agent must wait for its last step to be committed and delivered.
    at_barrier: bool,
    run_deadline: Option<Instant>,
    input_deadline: Option<Instant>,
    reporter: Reporter,
    relay: Option<Arc<Relay>>,
}

/// How a run leaves its loop, other than by committing its turn's end.
enum Exit {
    /// A deadline's ending is committed, and the agent has yet to be told.
    TimedOut,
    HandOver,
    /// The lease is someone else's, or the task has ended or is gone.
    Lost,
    /// The draft is ahead of the database for good, so the ending must start from the latter.
    Abandon(Reason, A2AError),
}

impl From<Error> for Exit {
    fn from(error: Error) -> Self {
        match error {
            Error::Conflict { reason: ConflictReason::LeaseLost, .. } => Self::Lost,
            error => Self::Abandon(Reason::StoreFailed, error.into()),
        }
    }
}

impl Start {
    pub fn spawn(self) {
        let replica = self.lease.replica.clone();
        let (requests, begins) = mpsc::unbounded_channel();
        let run = RunContext {
            attempt: self.row.attempt as u32,
            checkpoint: self.checkpoint.map(Arc::from),
            begins: Begins {
                db: replica.store.db().clone(),
                lease_ms: replica.lease_ms(),
                requests,
            },
        };
        let max_task_bytes = replica.store.shared.options.max_task_bytes;
        // A checkpoint may have been taken while the agent waited for its client.
        let status = &self.task.status;
        let is_waiting =
            is_interrupted(&status.state) && self.prior_status.as_ref() != Some(status);
        let wait = replica.limits.await_input_for.filter(|_| is_waiting);
        let context = self.context;
        let steps = stream::once(async move {
            match context {
                Ok(context) => replica.agent.execute(context, run),
                Err(error) => stream::iter([Err(error)]).boxed(),
            }
        });
        let agent = AssertUnwindSafe(steps.flatten())
            .catch_unwind()
            .map(|step| step.unwrap_or_else(|_| Err(A2AError::internal("the agent panicked"))));
        let run = Run {
            _counted: metrics::run(&self.lease.replica.agent_name, self.row.phase),
            lease: self.lease,
            next_lease: None,
            place: self.place,
            caller: self.caller,
            agent: agent.boxed(),
            answer: Answer::Unknown { is_new_task: self.prior_status.is_none() },
            hidden_status: self.prior_status.filter(|prior| {
                self.stored.state == TaskState::Submitted && prior.state != TaskState::Submitted
            }),
            begins,
            sharing: Sharing::None,
            draft: Draft::new(self.stored.clone(), self.task, max_task_bytes),
            checkpoint: None,
            sealed_phase: Some(self.row.phase),
            run_deadline: self.row.deadline_in_ms.map(after_ms),
            input_deadline: wait.map(|wait| Instant::now() + wait),
            row: self.row,
            stored: self.stored,
            at_barrier: false,
            reporter: self.reporter,
            relay: self.relay.map(Arc::new),
        };
        tokio::spawn(Box::new(run).drive(self.watcher));
    }
}

fn after_ms(wait_ms: i64) -> Instant {
    Instant::now() + Duration::from_millis(wait_ms.max(0) as u64)
}

impl Run {
    async fn drive(mut self: Box<Self>, watcher: Watcher) {
        let exit = self.pump(watcher).await.err();
        // The task's next message waits for every lease on it, so one is held until the SDK is done.
        let hold = || Lease::new(&self.lease.replica, &self.lease.task_id);
        let relay = self.relay.take().map(|relay| (relay, hold()));
        if let Err(error) = Box::pin(self.finish(exit)).await {
            tracing::warn!(%error, "a run could not be closed, and is left to recovery");
        }
        if let Some((relay, _lease)) = relay
            && let Some(relay) = Arc::into_inner(relay)
        {
            relay.close().await;
        }
    }

    async fn finish(mut self: Box<Self>, exit: Option<Exit>) -> Result<()> {
        // The SDK polls an agent on after its message, so the code that follows it runs.
        let polls_on = exit.is_none()
            && self.answer == Answer::Message
            && self.stored.state == TaskState::Completed;
        if !polls_on {
            self.stop_agent();
        }
        let Self { lease, next_lease, caller, mut agent, mut reporter, stored, row, .. } = *self;
        // An agent that is polled on must be refused a transaction, or it would wait for good.
        drop(self.begins);
        let (replica, id) = (&lease.replica, &lease.task_id);
        if let Some(Exit::Abandon(reason, error)) = &exit
            && !(row.is_resumable && *reason == Reason::StoreFailed)
        {
            reporter.fail(stored.version + 1, error.clone());
        } else {
            drop(reporter);
        }
        match exit {
            None => {
                tokio::select! { _ = agent.next() => {}, () = replica.reaches(Stage::Stopping) => {} }
                Ok(())
            }
            Some(Exit::TimedOut) => replica.tell_of_deadline(id, caller).await,
            Some(Exit::HandOver) => replica.park(stored, row, Reason::Shutdown).await,
            Some(Exit::Lost) => replica.close_lost_run(id, lease.token, caller).await,
            Some(Exit::Abandon(reason, _)) => {
                // A commit whose reply was lost may have moved the task to the next lease.
                for lease in [&lease].into_iter().chain(&next_lease) {
                    replica.abandon(id, lease.token, reason).await?;
                }
                Ok(())
            }
        }
    }

    /// Returns `Ok` once the turn's end is committed.
    async fn pump(&mut self, watcher: Watcher) -> Result<(), Exit> {
        let (replica, id) = (self.lease.replica.clone(), self.lease.task_id.clone());
        let mut lost = pin!(Some(replica.until_lost(watcher, &id, self.lease.token)));
        let mut stopping = pin!(replica.reaches(Stage::Stopping));
        let mut commit: Option<BoxFuture<'_, Result<Committed>>> = None;
        let mut delivery: Option<BoxFuture<'_, Result<i64, (i64, A2AError)>>> = None;
        // What to leave with, once all that is in the draft is committed.
        let mut exit = None;
        let mut has_sealed_checkpoint = false;
        loop {
            if commit.is_none() && delivery.is_none() {
                if self.has_unsealed() {
                    has_sealed_checkpoint = self.checkpoint.is_some();
                    commit = Some(self.start_commit(&replica)?);
                } else if exit.is_some() || !self.draft.is_leased() {
                    return exit.map_or(Ok(()), Err);
                } else {
                    self.at_barrier = false;
                    self.sharing.grant();
                }
            }
            let is_open = self.draft.is_leased() && self.next_lease.is_none() && exit.is_none();
            if !is_open {
                // A read that is no longer polled could hold the connection that the commit needs.
                lost.set(None);
            }
            let (may_poll, deadline) = (is_open && self.may_poll(), self.next_deadline());
            tokio::select! {
                biased;
                Some(committed) = OptionFuture::from(commit.as_mut()) => {
                    commit = None;
                    match committed? {
                        Committed::Whole(row, segment) => {
                            self.checkpoint.take_if(|_| has_sealed_checkpoint);
                            self.stored = row;
                            delivery = segment.and_then(|it| self.deliver(&replica, it));
                        }
                        Committed::Nothing(row) => self.overwrite(row),
                    }
                    if let Some(lease) = self.next_lease.take() {
                        let watcher = replica.store.shared.feed.watch_hints(&id);
                        lost.set(Some(replica.until_lost(watcher, &id, lease.token)));
                        self.lease = lease;
                    }
                }
                Some(delivered) = OptionFuture::from(delivery.as_mut()) => {
                    delivery = None;
                    match delivered {
                        Ok(version) => self.reporter.clear(version),
                        Err((version, error)) => self.fail(version, error)?,
                    }
                }
                Some(error) = OptionFuture::from(lost.as_mut().as_pin_mut()) => return Err(error.into()),
                () = &mut stopping, if is_open => {
                    delivery = None;
                    exit = self.stop()?;
                }
                Some(()) = OptionFuture::from(deadline.map(|(at, _)| sleep_until(at))), if is_open => {
                    delivery = None;
                    self.end(deadline.map_or(Reason::RunDeadline, |(_, reason)| reason))?;
                    exit = Some(Exit::TimedOut);
                }
                () = self.place.until_room(), if is_open && self.row.phase == Phase::Queued => {
                    self.row = replica.started(self.row.clone(), self.lease.token);
                    self._counted = metrics::run(&replica.agent_name, self.row.phase);
                    self.run_deadline = self.row.deadline_in_ms.map(after_ms);
                    self.at_barrier = true;
                }
                Some(begin) = self.begins.recv(), if is_open => self.sharing.request(begin),
                step = self.agent.next(), if may_poll => self.gather(step, commit.is_none()).await?,
            }
        }
    }

    fn next_deadline(&self) -> Option<(Instant, Reason)> {
        let run = self.run_deadline.map(|at| (at, Reason::RunDeadline));
        let input = self.input_deadline.map(|at| (at, Reason::InputDeadline));
        run.into_iter().chain(input).min_by_key(|(at, _)| *at)
    }

    /// On SQLite, a transaction that the agent has open would block the commit of its ending.
    fn stop_agent(&mut self) {
        (self.agent, self.sharing) = (stream::empty().boxed(), Sharing::None);
    }

    fn end(&mut self, reason: Reason) -> Result<()> {
        self.stop_agent();
        reason.fail(&mut self.draft)
    }

    /// The sender gets the error, in place of `version`.
    fn fail(&mut self, version: i64, error: A2AError) -> Result<()> {
        tracing::error!(%error, "a run failed");
        self.reporter.fail(version, error);
        if self.draft.is_leased() { self.end(Reason::AgentError) } else { Ok(()) }
    }

    fn stop(&mut self) -> Result<Option<Exit>> {
        self.stop_agent();
        match self.row.phase {
            Phase::Asked => self.draft.release(now())?,
            _ if self.row.is_resumable => return Ok(Some(Exit::HandOver)),
            _ => self.end(Reason::Shutdown)?,
        }
        Ok(None)
    }

    /// After a failover that lost commits, the lease still stands, so the draft is written back.
    fn overwrite(&mut self, stored: TaskRow) {
        tracing::warn!(
            task_id = stored.id,
            "the database lost commits of a run; writing them back"
        );
        self.draft.overwrite(&stored);
        (self.stored, self.sealed_phase) = (stored, None);
    }

    fn has_unsealed(&self) -> bool {
        let is_row_due = self.checkpoint.is_some() || self.sealed_phase != Some(self.row.phase);
        self.draft.has_unsaved()
            || self.draft.is_leased() && is_row_due
            || matches!(self.sharing, Sharing::Committing(_))
    }

    fn start_commit<'a>(
        &mut self,
        replica: &'a Replica,
    ) -> Result<BoxFuture<'a, Result<Committed>>> {
        let Some(commit) = self.sharing.take_commit() else {
            return Ok(replica.commit(self.stored.clone(), self.seal()?).boxed());
        };
        // The application's commit changes the token. So a failover that loses the commit takes
        // the lease with it, and the run cannot write its draft back without the application's rows.
        if self.draft.is_leased() {
            let lease = Lease::new(&self.lease.replica, &self.lease.task_id);
            self.draft.move_lease(lease.token);
            (self.row.lease_token, self.sealed_phase) = (Some(lease.token), None);
            self.next_lease = Some(lease);
        }
        Ok(replica.commit_with(commit, self.seal()?).boxed())
    }

    fn seal(&mut self) -> Result<Progress> {
        let (replica, is_open) = (&self.lease.replica, self.draft.is_leased());
        let progress = match self.row.is_resumable && is_open && self.checkpoint.is_none() {
            true => self.draft.take_progress_between_checkpoints(random_id(), now())?,
            false => self.draft.take_progress(random_id(), now())?,
        };
        let checkpoint = self.checkpoint.clone().map(|state| CheckpointEdit::Move {
            checkpoint_version: progress.row.version,
            checkpoint: Some(state),
        });
        let is_row_due = self.sealed_phase.replace(self.row.phase) != Some(self.row.phase)
            || checkpoint.is_some()
            || self.row.is_resumable && matches!(progress.content, Content::Fold { .. });
        let run = match is_open {
            true => is_row_due.then(|| RunEdit::Update { row: self.row.clone(), checkpoint }),
            false => {
                // The client's next message may come before this run has gone, so its room is freed
                // now. Its agent goes first, or more would be alive than the cap allows.
                if self.answer != Answer::Message {
                    self.agent = stream::empty().boxed();
                }
                self.place = Place::default();
                let left = self.input_deadline.map(|at| at - Instant::now());
                let left = left.or(replica.limits.await_input_for);
                Some(self.row.closed(&progress.row, left.map(|left| left.as_millis() as i64)))
            }
        };
        let mut events = progress.segment.iter().flat_map(|it| &it.events).flatten();
        let reply_id = events.find_map(|event| match event {
            StreamResponse::Message(reply) if replica.copies.is_some() => {
                Some(to_json(&reply.message_id))
            }
            _ => None,
        });
        let version = self.row.accepted_version;
        let receipt =
            reply_id.transpose()?.map(|reply_id| ReceiptEdit::Reply { version, reply_id });
        Ok(Progress { run, lease_ms: replica.lease_ms(), receipt, ..progress })
    }

    /// Calls the webhooks that the run must wait for, if there are any.
    fn deliver<'a>(
        &self,
        replica: &'a Replica,
        segment: Arc<Segment>,
    ) -> Option<BoxFuture<'a, Result<i64, (i64, A2AError)>>> {
        if !self.reporter.holds_events() {
            return None;
        }
        let (relay, id) = (self.relay.clone(), self.lease.task_id.clone());
        let deliver = async move {
            let mut version = segment.after.version;
            for event in &segment.events {
                version += 1;
                let called = match (event, &relay, replica.strict_outbox()) {
                    (Some(event), Some(relay), _) => relay.call(event).await,
                    (Some(_), None, Some(outbox)) => outbox.deliver(&id).await,
                    _ => Ok(()),
                };
                called.map_err(|error| (version, error))?;
            }
            Ok(version)
        };
        Some(deliver.boxed())
    }
}
