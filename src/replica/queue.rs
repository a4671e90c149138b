//! The cap on runs, and the messages that wait for room.
//!
//! A resumable run waits *parked* in the database, for any replica of its agent. Any other waits
//! on the replica that accepted it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

use a2a::A2AError;
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::Replica;
use crate::db::queries::runs;

pub(super) struct Queue {
    /// `None` without a cap.
    room: Option<Arc<Semaphore>>,
    max_queued: usize,
    waiting_here: AtomicUsize,
    /// The tasks whose parking commit is on its way.
    parking: Mutex<BTreeSet<String>>,
    /// Zero if no run was parked when the database was last asked, and none has been since.
    parked_hint: AtomicU64,
    /// Wakes the scheduler.
    pub changed: Notify,
}

/// A run's room, or its place in the line for it. Dropping it lets the next one in.
#[derive(Default)]
pub(super) struct Place(Option<(Arc<Queue>, State)>);

enum State {
    Running { _room: OwnedSemaphorePermit },
    Waiting(BoxFuture<'static, Option<OwnedSemaphorePermit>>),
    Parking(String),
}

impl Queue {
    pub fn new(max_runs: Option<usize>, max_queued: usize) -> Arc<Self> {
        let room = max_runs.map(|runs| Arc::new(Semaphore::new(runs)));
        let (waiting_here, parking, parked_hint, changed) = Default::default();
        Arc::new(Self { room, max_queued, waiting_here, parking, parked_hint, changed })
    }

    /// Room to run now, if there is any.
    pub fn try_enter(self: &Arc<Self>) -> Option<Place> {
        let Some(room) = &self.room else {
            return Some(Place::default());
        };
        let _room = room.clone().try_acquire_owned().ok()?;
        Some(Place(Some((self.clone(), State::Running { _room }))))
    }

    pub fn free_room(&self) -> usize {
        self.room.as_ref().map_or(usize::MAX, |room| room.available_permits())
    }

    pub fn note_parked(&self) {
        self.parked_hint.fetch_add(1, SeqCst);
        self.changed.notify_one();
    }

    /// Call it before asking the database. The answer is whether parked runs are left.
    pub fn before_search(&self) -> impl FnOnce(bool) {
        let seen = self.parked_hint.load(SeqCst);
        move |are_left| match are_left {
            true => _ = self.parked_hint.fetch_max(1, SeqCst),
            false => _ = self.parked_hint.compare_exchange(seen, 0, SeqCst, SeqCst),
        }
    }

    fn is_full(&self) -> A2AError {
        let max = self.max_queued;
        A2AError::internal(format!(
            "The server is busy: its queue of {max} messages is full; try again later"
        ))
    }
}

impl Replica {
    /// Finds a message its place, or refuses it because the queue is full.
    pub(super) async fn enter(&self, task_id: &str, may_park: bool) -> Result<Place, A2AError> {
        let queue = &self.queue;
        let Some(room) = queue.room.clone() else {
            return Ok(Place::default());
        };
        let is_next = queue.parked_hint.load(SeqCst) == 0 && queue.parking.lock().is_empty();
        if let Some(place) = (is_next || !may_park).then(|| queue.try_enter()).flatten() {
            return Ok(place);
        }
        if !may_park {
            let ahead = queue.waiting_here.fetch_add(1, SeqCst);
            let turn = tokio::task::unconstrained(room.acquire_owned()).map(Result::ok).boxed();
            let mut place = Place(Some((queue.clone(), State::Waiting(turn))));
            // The first poll takes the place in line.
            let has_room = place.until_room().now_or_never().is_some();
            return if has_room || ahead < queue.max_queued {
                Ok(place)
            } else {
                Err(queue.is_full())
            };
        }
        let free_room = queue.free_room();
        let most = queue.max_queued.max(free_room);
        let on_their_way = {
            let mut parking = queue.parking.lock();
            parking.insert(task_id.to_owned());
            Vec::from_iter(parking.iter().take(most + 1).cloned())
        };
        let place = Place(Some((queue.clone(), State::Parking(task_id.to_owned()))));
        let left = most.checked_sub(on_their_way.len()).ok_or_else(|| queue.is_full())?;
        let (db, owner) = (self.store.db(), self.store.owner());
        let parked =
            runs::count_parked(db, &self.agent_name, owner, &on_their_way, left as i64 + 1);
        let in_line = on_their_way.len() + parked.await? as usize;
        // With room for all who are ahead, it takes no one's turn. Otherwise a steady flow of
        // messages would go on parking behind each other while the replica stood idle.
        match (in_line <= free_room).then(|| queue.try_enter()).flatten() {
            Some(room) => Ok(room),
            None if in_line <= queue.max_queued => Ok(place),
            None => Err(queue.is_full()),
        }
    }
}

impl Place {
    pub fn is_waiting(&self) -> bool {
        matches!(self.0, Some((_, State::Waiting(_))))
    }

    pub fn is_parking(&self) -> bool {
        matches!(self.0, Some((_, State::Parking(_))))
    }

    pub async fn until_room(&mut self) {
        if let Some((queue, state)) = &mut self.0
            && let State::Waiting(turn) = state
            && let Some(_room) = turn.await
        {
            queue.waiting_here.fetch_sub(1, SeqCst);
            *state = State::Running { _room };
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        match self.0.take() {
            Some((queue, State::Running { _room })) => {
                drop(_room);
                if queue.parked_hint.load(SeqCst) > 0 {
                    queue.changed.notify_one();
                }
            }
            Some((queue, State::Waiting(_))) => _ = queue.waiting_here.fetch_sub(1, SeqCst),
            Some((queue, State::Parking(id))) => _ = queue.parking.lock().remove(&id),
            None => {}
        }
    }
}
