//! Limits the webhook requests in flight, so that no origin that hangs can hold up another.
//!
//! A request needs a *slot*. Half of the slots are *shared* by all, and origins that hang get only those,
//! with one request each. The other half are *quick*: they are for each other origin's first request, and
//! half of them may be lent for more requests to origins that answer.
//!
//! An origin is known to hang only after the timeout, which is long. So when a delivery finds no slot,
//! the most overdue request in a quick slot is cut short, and its origin counts as one that hangs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::{Instant, timeout};

use super::failure::{FailureKind, RequestFailure};
use super::options::WebhookOptions;
use super::origin::{OriginStanding, OriginState};

/// How many deliveries may wait for a slot, in all.
const MOST_WAITING: usize = 8192;

/// One origin's waiting deliveries may take at most a sixteenth of the places that are still free, so
/// some are always left for another origin.
const ORIGIN_SHARE: usize = 16;

const REMEMBERED_ORIGINS: usize = 32_768;

/// When a request is overdue, if its origin has never answered, and if it has.
const UNTRIED_IS_OVERDUE: Duration = Duration::from_secs(1);
const ANSWERING_IS_OVERDUE: Duration = Duration::from_secs(5);
const LOOK_FOR_OVERDUE: Duration = Duration::from_millis(50);

pub(super) struct Slots {
    shared: Arc<Semaphore>,
    quick: Arc<Semaphore>,
    /// Limits how many quick slots are lent.
    lent: Arc<Semaphore>,
    /// Those that wait for a quick slot: for untried origins, and for those that answer. With a line
    /// each, a flood of new origins does not stand in front of the others.
    lines: [tokio::sync::Mutex<()>; 2],
    /// The requests in quick slots, by when they are overdue. Dropping a sender cuts its request.
    cuttable: Mutex<BTreeMap<CutKey, oneshot::Sender<()>>>,
    requests: AtomicU64,
    per_origin: usize,
    origins: Mutex<LruCache<i64, Arc<OriginState>>>,
    /// How many deliveries wait for a slot.
    waiting: AtomicUsize,
}

/// When a request is overdue, and its number.
type CutKey = (Instant, u64);

/// The right to have one request open.
pub(super) struct Slot {
    pub origin: Arc<OriginState>,
    pub taken_at: Instant,
    is_quick: bool,
    _permits: [Permit; 3],
}

/// These semaphores are never closed, so `None` only stands for a permit that is not needed.
type Permit = Option<OwnedSemaphorePermit>;

async fn permit(semaphore: &Arc<Semaphore>) -> Permit {
    semaphore.clone().acquire_owned().await.ok()
}

/// Runs a function when it is dropped, since any request or wait can be dropped half way.
struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl Slots {
    pub fn new(options: &WebhookOptions) -> Self {
        let (all, semaphore) = (options.max_in_flight, |size| Arc::new(Semaphore::new(size)));
        Self {
            shared: semaphore(all.div_ceil(2)),
            quick: semaphore(all / 2),
            lent: semaphore(all / 4),
            lines: Default::default(),
            cuttable: Mutex::default(),
            requests: AtomicU64::new(0),
            per_origin: options.max_in_flight_per_host,
            origins: Mutex::new(LruCache::new(REMEMBERED_ORIGINS)),
            waiting: AtomicUsize::new(0),
        }
    }

    pub fn origin(&self, hash: i64) -> Arc<OriginState> {
        let mut origins = self.origins.lock();
        origins.get(&hash).cloned().unwrap_or_else(|| {
            let origin = Arc::new(OriginState::new(hash, self.per_origin));
            origins.insert(hash, origin.clone());
            origin
        })
    }

    /// Whether so many deliveries wait for this origin that no other should join them.
    pub fn is_full(&self, origin: &OriginState) -> bool {
        origin.waiting.load(Relaxed) > self.share()
    }

    /// The origins for which a search need find nothing: enough deliveries wait, or they are paused.
    pub fn busy_origins(&self) -> Vec<i64> {
        let enough = (self.share() / 2).min(self.per_origin * 2);
        let is_busy =
            |it: &OriginState| it.waiting.load(Relaxed) > enough || !it.pause_left().is_zero();
        self.origins.lock().iter().filter(|(_, it)| is_busy(it)).map(|(hash, _)| *hash).collect()
    }

    fn share(&self) -> usize {
        MOST_WAITING.saturating_sub(self.waiting.load(Relaxed)) / ORIGIN_SHARE
    }

    /// Waits for whichever kind of slot the origin may have, and is free first.
    pub async fn acquire(&self, origin: &Arc<OriginState>) -> Slot {
        let counts = [&self.waiting, &origin.waiting];
        counts.iter().for_each(|count| _ = count.fetch_add(1, Relaxed));
        let _waiting = OnDrop(|| counts.iter().for_each(|count| _ = count.fetch_sub(1, Relaxed)));
        let (of_origin, mut standings) = (permit(&origin.all).await, origin.standing.subscribe());
        let (is_quick, (right, slot)) = loop {
            let standing = *standings.borrow_and_update();
            let (hangs, answers) =
                (standing == OriginStanding::Hangs, standing == OriginStanding::Answers);
            let quick = async |right| (permit(right).await, self.quick_permit(answers).await);
            let only_shared = async { (permit(&origin.first).await, permit(&self.shared).await) };
            tokio::select! {
                biased;
                _ = standings.changed() => {}
                permits = only_shared, if hangs => break (false, permits),
                permits = quick(&origin.first), if !hangs => break (true, permits),
                slot = permit(&self.shared), if !hangs => break (false, (None, slot)),
                permits = quick(&self.lent), if answers => break (true, permits),
            }
        };
        Slot {
            origin: origin.clone(),
            taken_at: Instant::now(),
            is_quick,
            _permits: [of_origin, right, slot],
        }
    }

    async fn quick_permit(&self, answers: bool) -> Permit {
        let _head = self.lines[usize::from(answers)].lock().await;
        loop {
            if self.quick.available_permits() + self.shared.available_permits() == 0 {
                let mut cuttable = self.cuttable.lock();
                drop(
                    cuttable
                        .first_entry()
                        .filter(|it| it.key().0 <= Instant::now())
                        .map(|it| it.remove()),
                );
            }
            if let Ok(permit) = timeout(LOOK_FOR_OVERDUE, permit(&self.quick)).await {
                return permit;
            }
        }
    }

    /// Runs a request in its slot, and notes what its end says about the origin.
    pub async fn run(
        &self,
        slot: &Slot,
        request: impl Future<Output = Result<(), RequestFailure>>,
    ) -> Result<(), RequestFailure> {
        let (origin, answers_before) = (&slot.origin, slot.origin.answers());
        let patience = if answers_before == 0 { UNTRIED_IS_OVERDUE } else { ANSWERING_IS_OVERDUE };
        let (key, (keep, cut)) =
            ((Instant::now() + patience, self.requests.fetch_add(1, Relaxed)), oneshot::channel());
        if slot.is_quick {
            self.cuttable.lock().insert(key, keep);
        }
        let _forget = OnDrop(|| drop(self.cuttable.lock().remove(&key)));
        let result = tokio::select! {
            biased;
            result = request => result,
            _ = cut, if slot.is_quick => {
                Err(RequestFailure::new(FailureKind::Cut, "no answer yet when another origin needed the slot"))
            }
        };
        match result.as_ref().map_err(|failure| (failure.kind, failure.status)) {
            Ok(()) | Err((_, Some(_))) => origin.note_answer(),
            Err((FailureKind::TimedOut | FailureKind::Cut, _)) => {
                origin.note_timeout(answers_before)
            }
            Err(_) => {}
        }
        if let Err(RequestFailure { kind: FailureKind::Throttled(time), .. }) = result {
            origin.pause(time);
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    fn slots(max_in_flight: usize) -> Arc<Slots> {
        Arc::new(Slots::new(&WebhookOptions::new().max_in_flight(max_in_flight)))
    }

    /// Makes one request, which takes this long and times out after 30 s. Returns how long it waited.
    async fn call(slots: &Slots, origin: i64, takes: Duration) -> Duration {
        let started = Instant::now();
        let slot = slots.acquire(&slots.origin(origin)).await;
        let timed_out = |_| RequestFailure::new(FailureKind::TimedOut, "");
        let _ = slots
            .run(&slot, async { timeout(30 * SECOND, sleep(takes)).await.map_err(timed_out) })
            .await;
        slot.taken_at - started
    }

    const SECOND: Duration = Duration::from_secs(1);

    /// Deliveries to these origins, which hang and are tried again a second after each failure.
    async fn hang(slots: &Arc<Slots>, origins: impl Iterator<Item = i64>) {
        for (origin, slots) in origins.map(|origin| (origin, slots.clone())) {
            tokio::spawn(async move {
                loop {
                    call(&slots, origin, 60 * SECOND).await;
                    sleep(SECOND).await;
                }
            });
        }
        sleep(Duration::from_millis(1)).await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_new_origin_waits_a_second_beside_300_that_hang_and_later_not_at_all() {
        let slots = slots(256);
        hang(&slots, 1..=300).await;
        let waited = call(&slots, 0, Duration::ZERO).await;
        assert!(waited > SECOND / 2 && waited < SECOND + 2 * LOOK_FOR_OVERDUE, "{waited:?}");
        for origin in 1000..1100 {
            sleep(SECOND).await;
            assert_eq!(call(&slots, origin, Duration::ZERO).await, Duration::ZERO);
        }
        assert_eq!((slots.shared.available_permits(), slots.quick.available_permits()), (0, 128));

        // An origin that answers can still have many requests open.
        let calls = (0..32).map(|_| call(&slots, 0, SECOND));
        assert_eq!(futures::future::join_all(calls).await, [Duration::ZERO; 32]);
    }

    #[tokio::test(start_paused = true)]
    async fn an_origin_that_answers_does_not_wait_behind_thousands_of_new_ones() {
        let slots = slots(256);
        call(&slots, 0, Duration::ZERO).await;
        hang(&slots, 1..=5000).await;
        assert!(call(&slots, 0, Duration::ZERO).await < SECOND + 2 * LOOK_FOR_OVERDUE);
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_request_is_cut_only_if_another_has_no_slot() {
        for (max_in_flight, has_answered, others, takes) in
            [(2, false, 1, 8), (2, false, 2, 1), (2, true, 2, 5), (1, false, 2, 8)]
        {
            let slots = slots(max_in_flight);
            if has_answered {
                call(&slots, 0, Duration::ZERO).await;
            }
            let started = Instant::now();
            let slow = async { (call(&slots, 0, 8 * SECOND).await, started.elapsed()).1 };
            let (took, ()) = tokio::join!(biased; slow, hang(&slots, 1..=others));
            assert_eq!(took.as_secs(), takes, "{max_in_flight} slots, {others} others");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn one_url_that_hangs_does_not_slow_an_origin_that_answers_others() {
        let slots = slots(256);
        tokio::join!(call(&slots, 0, 60 * SECOND), call(&slots, 0, SECOND));
        assert_eq!(*slots.origin(0).standing.borrow(), OriginStanding::Answers);
        call(&slots, 0, 60 * SECOND).await;
        let waits = tokio::join!(biased; call(&slots, 0, SECOND), call(&slots, 0, SECOND), call(&slots, 0, SECOND));
        assert_eq!(waits, (Duration::ZERO, SECOND, SECOND));
    }
}
