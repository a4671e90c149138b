//! Applies `max_runs`: decides whether a new message starts now, waits, or is refused.
//!
//! The queue is in the database. Any replica of its agent may claim a run that can be resumed. Any
//! other run is *tied* to the replica that accepted it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use a2a::A2AError;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::identity::Identity;
use super::options::RunOptions;
use crate::db::queries::job_search::{self, QueueKey};
use crate::model::setback::Setback;
use crate::{Result, SqlTaskStore};

pub(super) struct RunQueue {
    store: SqlTaskStore,
    identity: Arc<Identity>,
    is_tied: bool,
    /// A permit for each run that may start. `None` without `max_runs`.
    room: Option<Arc<Semaphore>>,
    max_queued: usize,
    /// The tasks that are about to be queued, and that the database cannot count yet.
    entering: Mutex<BTreeSet<String>>,
    /// Zero while no run is known to be queued. It rises with each run that this replica queues, so
    /// that a search which began before that does not set it back to zero.
    generation: AtomicU64,
    /// Wakes the chore that claims queued runs.
    pub may_claim: Notify,
}

/// A run's room, or its place in the queue until the database has it. Dropping it lets the next in.
#[derive(Default)]
pub(super) struct QueuePlace(Option<(Arc<RunQueue>, Standing)>);

enum Standing {
    Running { _room: OwnedSemaphorePermit },
    Entering(String),
}

impl RunQueue {
    pub fn new(store: SqlTaskStore, identity: Arc<Identity>, options: &RunOptions) -> Arc<Self> {
        Arc::new(Self {
            store,
            identity,
            is_tied: options.resume.is_none(),
            room: options.max_runs.map(|runs| Arc::new(Semaphore::new(runs))),
            max_queued: options.max_queued,
            entering: Mutex::default(),
            generation: AtomicU64::new(0),
            may_claim: Notify::new(),
        })
    }

    pub fn key(&self) -> QueueKey<'_> {
        let tied_to = self.is_tied.then_some(self.identity.id);
        QueueKey { jobs: self.identity.jobs(&self.store), tied_to }
    }

    /// Finds a new message its place. `None` if the queue is full.
    pub async fn enter(self: &Arc<Self>, task_id: &str) -> Result<Option<QueuePlace>> {
        let is_next =
            self.room.is_none() || !self.is_known_to_hold_any() && self.entering.lock().is_empty();
        if let Some(place) = is_next.then(|| self.try_enter()).flatten() {
            return Ok(Some(place));
        }
        let free_room = self.free_room();
        let most = self.max_queued.max(free_room);
        let place = self.enter_past_limit(task_id);
        let entering = Vec::from_iter(self.entering.lock().iter().take(most + 1).cloned());
        let Some(left) = most.checked_sub(entering.len()) else {
            return Ok(None);
        };
        let queued =
            job_search::count_queued(self.store.db(), self.key(), &entering, left as i64 + 1);
        let in_line = entering.len() + queued.await? as usize;
        // If there is room for everyone in line, this message may start at once and delays nobody.
        // Without that, a steady flow of messages would keep queueing while the replica stood idle.
        let room = (in_line <= free_room).then(|| self.try_enter()).flatten();
        Ok(room.or((in_line <= self.max_queued).then_some(place)))
    }

    /// A place in the queue, however full that is.
    pub fn enter_past_limit(self: &Arc<Self>, task_id: &str) -> QueuePlace {
        self.entering.lock().insert(task_id.to_owned());
        QueuePlace(Some((self.clone(), Standing::Entering(task_id.to_owned()))))
    }

    /// Room to run now, if there is any.
    pub fn try_enter(self: &Arc<Self>) -> Option<QueuePlace> {
        let Some(room) = &self.room else {
            return Some(QueuePlace::default());
        };
        let _room = room.clone().try_acquire_owned().ok()?;
        Some(QueuePlace(Some((self.clone(), Standing::Running { _room }))))
    }

    pub fn free_room(&self) -> usize {
        self.room.as_ref().map_or(usize::MAX, |room| room.available_permits())
    }

    fn is_known_to_hold_any(&self) -> bool {
        self.generation.load(SeqCst) > 0
    }

    pub fn note_queued(&self) {
        self.generation.fetch_add(1, SeqCst);
        self.may_claim.notify_one();
    }

    /// Call this before searching the queue. Afterwards, call the function that it returns with
    /// whether any run is still queued.
    pub fn before_search(&self) -> impl FnOnce(bool) {
        let seen = self.generation.load(SeqCst);
        move |are_left| match are_left {
            true => _ = self.generation.fetch_max(1, SeqCst),
            false => _ = self.generation.compare_exchange(seen, 0, SeqCst, SeqCst),
        }
    }

    /// What to tell a sender when the queue is full.
    pub fn refusal(&self, task_id: Option<&str>) -> A2AError {
        let max = self.max_queued;
        let text =
            format!("The server is busy: its queue of {max} messages is full; try again later");
        Setback::QueueFull.error(text, task_id)
    }
}

impl QueuePlace {
    /// Gives back room that no run has used. That makes no more room than the claimer has just seen, so
    /// it is not woken, or it would spin on a queued run that it cannot lock.
    pub fn give_back(mut self) {
        self.0.take();
    }

    pub fn must_wait(&self) -> bool {
        matches!(self.0, Some((_, Standing::Entering(_))))
    }
}

impl Drop for QueuePlace {
    fn drop(&mut self) {
        match self.0.take() {
            Some((queue, Standing::Running { _room })) => {
                drop(_room);
                if queue.is_known_to_hold_any() {
                    queue.may_claim.notify_one();
                }
            }
            Some((queue, Standing::Entering(id))) => _ = queue.entering.lock().remove(&id),
            None => {}
        }
    }
}
