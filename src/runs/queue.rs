//! Applies `max_runs` and the queue's limits: decides whether a new message starts now, waits, or is
//! refused.
//!
//! The queue is in the database. Any replica of its agent may claim a run that can be resumed. Any
//! other run is *tied* to the replica that accepted it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use super::floor::Floor;
use super::identity::Identity;
use super::lines::Admission;
use super::options::RunOptions;
use super::recent_counts::RecentCounts;
use super::shared_lengths::SharedLengths;
use crate::db::queries::queue::{self, QueueKey};
use crate::db::timed_out;
use crate::{Result, SqlTaskStore};

pub(super) struct RunQueue {
    store: SqlTaskStore,
    identity: Arc<Identity>,
    is_tied: bool,
    /// A permit for each run that may start. `None` without `max_runs`.
    room: Option<Arc<Semaphore>>,
    max_queued: usize,
    max_queued_total: usize,
    /// By owner, the tasks that are about to be queued, and that the database cannot count yet.
    entering: Mutex<HashMap<String, HashSet<String>>>,
    /// Of the shared queue. A tied one has none.
    pub floor: Mutex<Floor>,
    lengths: SharedLengths,
    recent_counts: Mutex<RecentCounts>,
    /// Zero while no run is known to be queued. It rises with each run that this replica queues, so
    /// that a search which began before that does not set it back to zero.
    generation: AtomicU64,
    /// Wakes the chore that claims queued runs.
    pub may_claim: Arc<Notify>,
}

/// A run's room, or its place in the queue until the database has it. Dropping it lets the next in.
#[derive(Default)]
pub(super) struct QueuePlace {
    held: Option<(Arc<RunQueue>, PlaceKind)>,
    pub admission: Admission,
}

enum PlaceKind {
    Running { _room: OwnedSemaphorePermit },
    Entering { owner: String, task_id: String },
}

/// The limit that a message has met.
pub(super) struct QueueFull {
    pub limit: usize,
    pub is_owners: bool,
}

impl RunQueue {
    pub fn new(store: SqlTaskStore, identity: Arc<Identity>, options: &RunOptions) -> Arc<Self> {
        Arc::new(Self {
            store,
            identity,
            is_tied: options.resume.is_none(),
            room: options.max_runs.map(|runs| Arc::new(Semaphore::new(runs))),
            max_queued: options.max_queued,
            max_queued_total: options.max_queued_in_all(),
            entering: Mutex::default(),
            floor: Mutex::default(),
            lengths: SharedLengths::default(),
            recent_counts: Mutex::default(),
            generation: AtomicU64::new(0),
            may_claim: Arc::default(),
        })
    }

    /// The queue that this replica's messages wait in.
    pub fn key(&self) -> QueueKey<'_> {
        let tied_to = self.is_tied.then_some(self.identity.id);
        QueueKey { jobs: self.identity.jobs(&self.store), tied_to }
    }

    /// Finds a new message its place. Without an `admission` it must wait, whatever room there is.
    /// `owner` is empty if it has none.
    pub async fn enter(
        self: &Arc<Self>,
        task_id: &str,
        owner: &str,
        mut admission: Option<Admission>,
    ) -> Result<Result<QueuePlace, QueueFull>> {
        let mut start = || {
            let mut place = admission.as_ref().and_then(|_| self.try_enter())?;
            place.admission = admission.take()?;
            Some(place)
        };
        let is_next =
            self.room.is_none() || !self.is_known_to_hold_any() && self.entering.lock().is_empty();
        if let Some(place) = is_next.then(&mut start).flatten() {
            return Ok(Ok(place));
        }
        let free_room = self.room.as_ref().map_or(0, |room| room.available_permits());
        let place = self.enter_past_limit(task_id, owner);
        let (entering, own_entering) = self.count_entering(owner);
        let floor = if self.is_tied { 0 } else { self.floor.lock().lowest_round() };
        // Under an old snapshot the counts are slow to read too, so a queue that is far from full is taken on trust.
        let limit = self.max_queued.min(self.max_queued_total);
        if floor > 0 && self.lengths.count_one_more().is_some_and(|total| entering + total <= limit)
        {
            return Ok(Ok(place));
        }
        let look = queue::lengths(self.store.db(), self.key(), owner, free_room, floor);
        // The timeout also covers the wait for another message's look.
        let timeout = self.store.db().settings.timeout;
        let lengths = tokio::time::timeout(timeout, self.lengths.get(owner, free_room, look)).await;
        let lengths = lengths.unwrap_or_else(|_| Err(timed_out(timeout, None).into()))?;
        // If there is room for everyone in line, this message may start at once and delays nobody.
        // Without that, a steady flow of messages would keep queueing while the replica stood idle.
        if let Some(place) = (entering + lengths.ready <= free_room).then(start).flatten() {
            return Ok(Ok(place));
        }
        // The counts of SUBMITTED tasks are free, and never too low. So only a queue that may be full is read.
        for (whose, at_most, limit) in [
            (Some(owner), own_entering + lengths.submitted_by_owner, self.max_queued),
            (None, entering + lengths.submitted, self.max_queued_total),
        ] {
            if at_most > limit && self.is_longer_than(limit, whose).await? {
                return Ok(Err(QueueFull { limit, is_owners: whose.is_some() }));
            }
        }
        Ok(Ok(place))
    }

    /// How many messages are entering, and how many of them are this owner's.
    fn count_entering(&self, owner: &str) -> (usize, usize) {
        let entering = self.entering.lock();
        (entering.values().map(HashSet::len).sum(), entering.get(owner).map_or(0, HashSet::len))
    }

    /// Counts all queued messages, or one owner's, with those that are entering.
    async fn is_longer_than(&self, limit: usize, owner: Option<&str>) -> Result<bool> {
        if let Some(length) = self.recent_counts.lock().with_one_more(owner, limit, Instant::now())
        {
            return Ok(length > limit);
        }
        let entering = {
            let entering = self.entering.lock();
            let counted = entering.iter().filter(|(whose, _)| owner.is_none_or(|it| it == *whose));
            Vec::from_iter(counted.flat_map(|(_, ids)| ids).take(limit + 1).cloned())
        };
        let Some(left) = limit.checked_sub(entering.len()) else {
            return Ok(true);
        };
        let queued =
            queue::count_messages(self.store.db(), self.key(), owner, &entering, left + 1).await?;
        self.recent_counts.lock().note(owner, entering.len() + queued, Instant::now());
        Ok(queued > left)
    }

    /// A place in the queue, however full that is.
    pub fn enter_past_limit(self: &Arc<Self>, task_id: &str, owner: &str) -> QueuePlace {
        let (owner, task_id) = (owner.to_owned(), task_id.to_owned());
        self.entering.lock().entry(owner.clone()).or_default().insert(task_id.clone());
        self.place(PlaceKind::Entering { owner, task_id })
    }

    /// Room to run now, if there is any.
    pub fn try_enter(self: &Arc<Self>) -> Option<QueuePlace> {
        let Some(room) = &self.room else {
            return Some(QueuePlace::default());
        };
        Some(self.place(PlaceKind::Running { _room: room.clone().try_acquire_owned().ok()? }))
    }

    fn place(self: &Arc<Self>, kind: PlaceKind) -> QueuePlace {
        QueuePlace { held: Some((self.clone(), kind)), admission: Admission::default() }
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
}

impl QueuePlace {
    /// Gives back room that no run has used. That makes no more room than the claimer has just seen, so
    /// it is not woken, or it would spin on a queued run that it cannot lock.
    pub fn give_back(mut self) {
        self.held.take();
    }

    pub fn must_wait(&self) -> bool {
        matches!(self.held, Some((_, PlaceKind::Entering { .. })))
    }
}

impl Drop for QueuePlace {
    fn drop(&mut self) {
        match self.held.take() {
            Some((queue, PlaceKind::Running { _room })) => {
                drop(_room);
                if queue.is_known_to_hold_any() {
                    queue.may_claim.notify_one();
                }
            }
            Some((queue, PlaceKind::Entering { owner, task_id })) => {
                let mut entering = queue.entering.lock();
                if entering
                    .get_mut(&owner)
                    .is_some_and(|ids| ids.remove(&task_id) && ids.is_empty())
                {
                    entering.remove(&owner);
                }
            }
            None => {}
        }
    }
}
