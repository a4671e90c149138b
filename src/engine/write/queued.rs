//! One write while it waits in a lane, and the ticket that its caller waits on.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::Instant;

use crate::db::{Backoff, timed_out};
use crate::error::{DatabaseError, Error, Fault, Result};
use crate::model::mutation::Mutation;
use crate::model::plan::Plan;
use crate::model::write::{Outcome, TaskView, Write};

/// How far a write has come in its current try.
#[derive(Default)]
pub(super) enum Stage {
    /// The task must be locked and read first.
    #[default]
    Unplanned,
    Planned(Box<Plan>),
    Refused(Error),
}

/// Whether a write may share a commit.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Company {
    Batched,
    /// Its last batch failed. Each write of that batch is now tried alone, so only the guilty one fails.
    Alone,
}

pub(super) struct QueuedWrite {
    pub write: Write,
    /// What the cache held when it was queued. If that is still current, the task need not be read.
    pub cached: Option<TaskView>,
    pub stage: Stage,
    /// The last plan that was sent and got no reply. The next try first checks whether it committed.
    pub in_doubt: Option<Box<Plan>>,
    pub company: Company,
    /// From now on it looks whether its task is locked, and does not wait for that.
    pub has_met_lock: bool,
    pub queued_at: Instant,
    pub not_before: Option<Instant>,
    pub backoff: Backoff,
    weight: usize,
    tries: Arc<Mutex<Tries>>,
    reply: oneshot::Sender<Result<Outcome>>,
    _room: OwnedSemaphorePermit,
}

/// What the tries so far have come to. A caller whose time runs out gets its error from this.
#[derive(Default)]
struct Tries {
    maybe_written: bool,
    last_cause: Option<DatabaseError>,
}

/// The caller's end of a [`QueuedWrite`].
pub(super) struct Ticket {
    id: String,
    tries: Arc<Mutex<Tries>>,
    reply: oneshot::Receiver<Result<Outcome>>,
}

impl QueuedWrite {
    pub fn new(
        write: Write,
        cached: Option<TaskView>,
        plan: Option<Plan>,
        weight: usize,
        room: OwnedSemaphorePermit,
    ) -> (Self, Ticket) {
        let (sender, receiver) = oneshot::channel();
        let tries = Arc::<Mutex<Tries>>::default();
        let ticket = Ticket { id: write.id.clone(), tries: tries.clone(), reply: receiver };
        let queued = Self {
            write,
            cached,
            stage: plan.map_or(Stage::Unplanned, |plan| Stage::Planned(Box::new(plan))),
            in_doubt: None,
            company: Company::Batched,
            has_met_lock: false,
            queued_at: Instant::now(),
            not_before: None,
            backoff: Backoff::default(),
            weight,
            tries,
            reply: sender,
            _room: room,
        };
        (queued, ticket)
    }

    pub fn plan(&self) -> Option<&Plan> {
        match &self.stage {
            Stage::Planned(plan) => Some(plan),
            Stage::Unplanned | Stage::Refused(_) => None,
        }
    }

    pub fn mutation(&self) -> Option<&Mutation> {
        self.plan()?.mutation.as_ref()
    }

    pub fn bytes_to_send(&self) -> usize {
        self.mutation().map_or(self.weight, Mutation::len)
    }

    /// False once the caller has stopped waiting.
    pub fn is_wanted(&self) -> bool {
        !self.reply.is_closed()
    }

    /// Call it just before the plan is sent. If the caller has already timed out, and so was told that
    /// nothing was written, the plan is dropped to keep that true.
    pub fn mark_sent(&mut self) {
        let mut tries = self.tries.lock();
        if self.is_wanted() {
            tries.maybe_written = true;
        } else {
            self.stage = Stage::Unplanned;
        }
    }

    pub fn was_sent(&self) -> bool {
        self.tries.lock().maybe_written
    }

    /// Forgets the plan, so that the next try reads the task first.
    pub fn start_over(&mut self, cause: Option<&DatabaseError>) {
        self.stage = Stage::Unplanned;
        let mut tries = self.tries.lock();
        tries.maybe_written = self.in_doubt.is_some();
        if cause.is_some() {
            tries.last_cause = cause.cloned();
        }
    }

    /// Its task is locked. It stays out of the next batches, and later writes to that task stay behind it.
    pub fn step_aside(&mut self) {
        self.start_over(Some(&DatabaseError::new(
            Fault::Locked,
            "another transaction has locked the task",
        )));
        (self.has_met_lock, self.not_before) = (true, Some(self.backoff.next()));
    }

    pub fn finish(self, result: Result<Outcome>) {
        let result = match result {
            Err(Error::Database(cause)) if self.in_doubt.is_some() => {
                Err(Error::OutcomeUnknown { id: self.write.id, cause })
            }
            result => result,
        };
        // A caller that has gone needs no result.
        let _ = self.reply.send(result);
    }
}

impl Ticket {
    pub async fn outcome(mut self, deadline: Instant, timeout: Duration) -> Result<Outcome> {
        if let Ok(result) = tokio::time::timeout_at(deadline, &mut self.reply).await {
            return result.unwrap_or(Err(Error::Closed));
        }
        let mut tries = self.tries.lock();
        self.reply.close();
        if let Ok(result) = self.reply.try_recv() {
            return result;
        }
        let cause = timed_out(timeout, tries.last_cause.take());
        Err(match tries.maybe_written {
            true => Error::OutcomeUnknown { id: self.id, cause },
            false => Error::Unavailable(cause),
        })
    }
}
