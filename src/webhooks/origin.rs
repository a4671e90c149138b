//! What a replica remembers of one origin: a scheme, a host name and a port.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;

/// A pause is kept in the database, where every replica sees it and an operator can lift it. Memory holds
/// it only until it has surely been saved.
const PAUSE_IN_MEMORY: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum OriginStanding {
    /// It has neither answered nor timed out.
    Untried,
    Answers,
    /// It has timed out, and not answered since.
    Hangs,
}

pub(super) struct OriginState {
    pub hash: i64,
    pub standing: watch::Sender<OriginStanding>,
    /// Only one of its requests at a time counts as its first.
    pub first: Arc<Semaphore>,
    /// Applies `max_in_flight_per_host`.
    pub all: Arc<Semaphore>,
    /// How many of its deliveries wait for a slot.
    pub waiting: AtomicUsize,
    answers: AtomicU64,
    paused_until: Mutex<Instant>,
}

impl OriginState {
    pub fn new(hash: i64, most_requests: usize) -> Self {
        Self {
            hash,
            standing: watch::Sender::new(OriginStanding::Untried),
            first: Arc::new(Semaphore::new(1)),
            all: Arc::new(Semaphore::new(most_requests)),
            waiting: AtomicUsize::new(0),
            answers: AtomicU64::new(0),
            paused_until: Mutex::new(Instant::now()),
        }
    }

    /// How many requests it has answered.
    pub fn answers(&self) -> u64 {
        self.answers.load(Relaxed)
    }

    pub fn note_answer(&self) {
        self.answers.fetch_add(1, Relaxed);
        self.set_standing(OriginStanding::Answers);
    }

    /// An origin that has answered others meanwhile does not hang: only one of its URLs does.
    pub fn note_timeout(&self, answers_before: u64) {
        if self.answers() == answers_before {
            self.set_standing(OriginStanding::Hangs);
        }
    }

    fn set_standing(&self, new: OriginStanding) {
        self.standing.send_if_modified(|standing| std::mem::replace(standing, new) != new);
    }

    pub fn pause(&self, time: Duration) {
        let mut until = self.paused_until.lock();
        *until = (Instant::now() + time.min(PAUSE_IN_MEMORY)).max(*until);
    }

    /// What is left of the pause, or zero.
    pub fn pause_left(&self) -> Duration {
        self.paused_until.lock().saturating_duration_since(Instant::now())
    }
}
