//! Limits the webhook requests in flight, so that no slow host can hold up another.
//!
//! A request needs a *slot*. Half of the slots are kept for each host's first request, and the other
//! half are for any request. So a few hosts that hang can never use up them all.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use weak_table::WeakValueHashMap;

use super::options::WebhookOptions;

/// How many deliveries may wait for a slot, in all.
const MOST_WAITING: usize = 8192;

/// One host's waiting deliveries may take at most a sixteenth of the places that are still free, so
/// some are always left for another host.
const HOST_SHARE: usize = 16;

pub(super) struct Slots {
    /// The slots that are kept for first requests. Each host may hold one.
    first: Semaphore,
    /// The slots that any request may use.
    further: Semaphore,
    per_host: usize,
    hosts: Mutex<WeakValueHashMap<i64, Weak<Host>>>,
    /// How many deliveries wait for a slot.
    waiting: AtomicUsize,
}

/// One scheme, host name and port.
pub(super) struct Host {
    pub hash: i64,
    /// Held by the request that has, or waits for, one of the slots for first requests.
    first: Semaphore,
    /// Applies `max_in_flight_per_host`.
    all: Semaphore,
    waiting: AtomicUsize,
}

/// The right to have one request open: a permit under the host's own limit, the host's permit for a
/// first request if this is one, and a permit under the limit for all hosts.
pub(super) type Slot<'a> = [Option<SemaphorePermit<'a>>; 3];

/// Counts a delivery as waiting until it is dropped.
struct Waiting<'a>([&'a AtomicUsize; 2]);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|count| _ = count.fetch_sub(1, Relaxed));
    }
}

impl Slots {
    pub fn new(options: &WebhookOptions) -> Self {
        Self {
            first: Semaphore::new(options.max_in_flight.div_ceil(2)),
            further: Semaphore::new(options.max_in_flight / 2),
            per_host: options.max_in_flight_per_host,
            hosts: Mutex::default(),
            waiting: AtomicUsize::new(0),
        }
    }

    pub fn host(&self, hash: i64) -> Arc<Host> {
        let (first, all) = (Semaphore::new(1), Semaphore::new(self.per_host));
        let new = || Arc::new(Host { hash, first, all, waiting: AtomicUsize::new(0) });
        self.hosts.lock().entry(hash).or_insert_with(new)
    }

    /// Whether so many deliveries wait for this host that no other should join them.
    pub fn is_full(&self, host: &Host) -> bool {
        host.waiting.load(Relaxed) > self.share()
    }

    /// The hosts that have enough deliveries waiting, so that a search need not find more for them.
    pub fn busy_hosts(&self) -> Vec<i64> {
        let enough = (self.share() / 2).min(self.per_host * 2);
        let hosts = self.hosts.lock();
        let busy = hosts.values().filter(|it| it.waiting.load(Relaxed) > enough);
        busy.map(|host| host.hash).collect()
    }

    fn share(&self) -> usize {
        MOST_WAITING.saturating_sub(self.waiting.load(Relaxed)) / HOST_SHARE
    }

    /// Waits for whichever kind of slot is free first.
    pub async fn acquire<'a>(&'a self, host: &'a Host) -> Slot<'a> {
        let waiting = Waiting([&self.waiting, &host.waiting]);
        waiting.0.iter().for_each(|count| _ = count.fetch_add(1, Relaxed));
        let own = host.all.acquire().await.ok();
        let first = async { (host.first.acquire().await.ok(), self.first.acquire().await.ok()) };
        tokio::select! {
            biased;
            (of_host, of_all) = first => [own, of_host, of_all],
            further = self.further.acquire() => [own, None, further.ok()],
        }
    }
}
