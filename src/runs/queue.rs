//! Applies `max_runs`: decides whether a new message starts now, waits, or is refused.
//!
//! A run that can be resumed waits *parked* in the database, where any replica of its agent can claim
//! it. Any other run waits in this replica's memory, on a semaphore.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

use a2a::A2AError;
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::options::RunOptions;
use crate::SqlTaskStore;
use crate::db::queries::runs;

/// The lease of a parked run, which its agent's replicas extend. Once none has for this long, a
/// replica of any other agent may fail the run.
pub(super) const PARKED_LEASE_MS: i64 = 24 * 60 * 60 * 1000;

pub(super) struct RunQueue {
    store: SqlTaskStore,
    agent_name: Arc<str>,
    /// A permit for each run that may start. `None` without `max_runs`.
    room: Option<Arc<Semaphore>>,
    max_queued: usize,
    waiting_here: AtomicUsize,
    /// The tasks that are about to be parked, and that the database cannot count yet.
    parking: Mutex<BTreeSet<String>>,
    /// Zero while no run is known to be parked. It rises with each run that this replica parks, so
    /// that a search which began before that does not set it back to zero.
    park_generation: AtomicU64,
    /// Wakes the chore that claims parked runs.
    pub may_claim: Notify,
}

/// A run's room, or its place in the line for room. Dropping it lets the next run in.
#[derive(Default)]
pub(super) struct QueuePlace(Option<(Arc<RunQueue>, Standing)>);

enum Standing {
    Running { _room: OwnedSemaphorePermit },
    Waiting(BoxFuture<'static, Option<OwnedSemaphorePermit>>),
    Parking(String),
}

impl RunQueue {
    pub fn new(store: SqlTaskStore, agent_name: Arc<str>, options: &RunOptions) -> Arc<Self> {
        Arc::new(Self {
            store,
            agent_name,
            room: options.max_runs.map(|runs| Arc::new(Semaphore::new(runs))),
            max_queued: options.max_queued,
            waiting_here: AtomicUsize::new(0),
            parking: Mutex::default(),
            park_generation: AtomicU64::new(0),
            may_claim: Notify::new(),
        })
    }

    /// Finds a new message its place, or refuses it because the queue is full.
    pub async fn enter(
        self: &Arc<Self>,
        task_id: &str,
        may_park: bool,
    ) -> Result<QueuePlace, A2AError> {
        let Some(room) = self.room.clone() else {
            return Ok(QueuePlace::default());
        };
        let is_next = self.park_generation.load(SeqCst) == 0 && self.parking.lock().is_empty();
        match (is_next || !may_park).then(|| self.try_enter()).flatten() {
            Some(place) => Ok(place),
            None if may_park => self.wait_in_database(task_id).await,
            None => self.wait_here(room),
        }
    }

    fn wait_here(self: &Arc<Self>, room: Arc<Semaphore>) -> Result<QueuePlace, A2AError> {
        let ahead = self.waiting_here.fetch_add(1, SeqCst);
        let permit = tokio::task::unconstrained(room.acquire_owned()).map(Result::ok).boxed();
        let mut place = QueuePlace(Some((self.clone(), Standing::Waiting(permit))));
        // The semaphore serves in the order of first polls, so this poll takes the place in line.
        let has_room = place.until_room().now_or_never().is_some();
        if has_room || ahead < self.max_queued { Ok(place) } else { Err(self.full()) }
    }

    async fn wait_in_database(self: &Arc<Self>, task_id: &str) -> Result<QueuePlace, A2AError> {
        let free_room = self.free_room();
        let most = self.max_queued.max(free_room);
        let parking = {
            let mut parking = self.parking.lock();
            parking.insert(task_id.to_owned());
            Vec::from_iter(parking.iter().take(most + 1).cloned())
        };
        let place = QueuePlace(Some((self.clone(), Standing::Parking(task_id.to_owned()))));
        let left = most.checked_sub(parking.len()).ok_or_else(|| self.full())?;
        let (db, owner) = (self.store.db(), self.store.owner());
        let parked = runs::count_parked(db, &self.agent_name, owner, &parking, left as i64 + 1);
        let in_line = parking.len() + parked.await? as usize;
        // If there is room for everyone in line, this message may start at once and delays nobody.
        // Without that, a steady flow of messages would keep parking while the replica stood idle.
        match (in_line <= free_room).then(|| self.try_enter()).flatten() {
            Some(room) => Ok(room),
            None if in_line <= self.max_queued => Ok(place),
            None => Err(self.full()),
        }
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

    pub fn note_parked(&self) {
        self.park_generation.fetch_add(1, SeqCst);
        self.may_claim.notify_one();
    }

    /// Call this before searching for parked runs. Afterwards, call the function that it returns
    /// with whether any are still parked.
    pub fn before_search(&self) -> impl FnOnce(bool) {
        let seen = self.park_generation.load(SeqCst);
        move |are_left| match are_left {
            true => _ = self.park_generation.fetch_max(1, SeqCst),
            false => _ = self.park_generation.compare_exchange(seen, 0, SeqCst, SeqCst),
        }
    }

    fn full(&self) -> A2AError {
        let max = self.max_queued;
        A2AError::internal(format!(
            "The server is busy: its queue of {max} messages is full; try again later"
        ))
    }
}

impl QueuePlace {
    pub fn is_waiting(&self) -> bool {
        matches!(self.0, Some((_, Standing::Waiting(_))))
    }

    pub fn is_parking(&self) -> bool {
        matches!(self.0, Some((_, Standing::Parking(_))))
    }

    pub async fn until_room(&mut self) {
        if let Some((queue, standing)) = &mut self.0
            && let Standing::Waiting(permit) = standing
            && let Some(_room) = permit.await
        {
            queue.waiting_here.fetch_sub(1, SeqCst);
            *standing = Standing::Running { _room };
        }
    }
}

impl Drop for QueuePlace {
    fn drop(&mut self) {
        match self.0.take() {
            Some((queue, Standing::Running { _room })) => {
                drop(_room);
                if queue.park_generation.load(SeqCst) > 0 {
                    queue.may_claim.notify_one();
                }
            }
            Some((queue, Standing::Waiting(_))) => _ = queue.waiting_here.fetch_sub(1, SeqCst),
            Some((queue, Standing::Parking(id))) => _ = queue.parking.lock().remove(&id),
            None => {}
        }
    }
}
