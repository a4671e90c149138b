//! Bounding the requests in flight, so that no host can hold up another.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use weak_table::WeakValueHashMap;

use super::WebhookOptions;

/// How many senders may wait for a slot, in all.
const MOST_WAITING: usize = 8192;

/// A host's senders may take this part of the room that is left, so some is always left.
const HOST_SHARE: usize = 16;

pub(super) struct Slots {
    /// Each host may hold one of these.
    first: Semaphore,
    further: Semaphore,
    per_host: usize,
    hosts: Mutex<WeakValueHashMap<i64, Weak<Host>>>,
    waiting: AtomicUsize,
}

pub(super) struct Host {
    pub hash: i64,
    first: Semaphore,
    all: Semaphore,
    waiting: AtomicUsize,
}

/// The right to have one request open.
pub(super) type Slot<'a> = [Option<SemaphorePermit<'a>>; 3];

/// Counts a sender as waiting until it is dropped.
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

    /// Whether too many wait for this host to add another.
    pub fn is_full(&self, host: &Host) -> bool {
        host.waiting.load(Relaxed) > self.share()
    }

    /// The hosts that have enough waiting to keep them busy.
    pub fn busy_hosts(&self) -> Vec<i64> {
        let enough = (self.share() / 2).min(self.per_host * 2);
        let hosts = self.hosts.lock();
        let busy = hosts.values().filter(|it| it.waiting.load(Relaxed) > enough);
        busy.map(|host| host.hash).collect()
    }

    fn share(&self) -> usize {
        MOST_WAITING.saturating_sub(self.waiting.load(Relaxed)) / HOST_SHARE
    }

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
