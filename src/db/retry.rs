//! How long to wait for a try, and between tries.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::Instant;

use crate::error::{DatabaseError, Fault, Result};
use crate::options::Settings;

/// The failure of a call that used up its time, with the last thing that went wrong.
pub(crate) fn timed_out(limit: Duration, last_cause: Option<DatabaseError>) -> DatabaseError {
    match last_cause {
        Some(cause) => cause.with_context(format_args!("gave up after {limit:?}")),
        None => DatabaseError::new(Fault::Lost, format!("no answer within {limit:?}")),
    }
}

/// For work that opens a database: a lock is worth waiting for, and a dead server is not.
pub(crate) async fn while_busy<T, F: Future<Output = Result<T>>>(
    limit: Duration,
    attempt: impl Fn() -> F,
) -> Result<T> {
    let deadline = Instant::now() + limit;
    let mut backoff = Backoff::default();
    loop {
        match attempt().await {
            Err(error) if matches!(error.fault(), Some(Fault::Busy | Fault::Locked)) => {
                let next = backoff.next();
                if next > deadline {
                    return Err(error);
                }
                tokio::time::sleep_until(next).await;
            }
            done => return done,
        }
    }
}

/// Pauses that double up to a second, with jitter so that replicas do not retry in step.
pub(crate) struct Backoff(ExponentialBackoff);

impl Default for Backoff {
    fn default() -> Self {
        // The jitter adds up to as much again.
        let (shortest, longest) = (Duration::from_millis(1), Duration::from_millis(500));
        let pauses = ExponentialBuilder::new().with_min_delay(shortest).with_max_delay(longest);
        Self(pauses.with_jitter().without_max_times().build())
    }
}

impl Backoff {
    /// When to try next.
    pub fn next(&mut self) -> Instant {
        Instant::now() + self.0.next().unwrap_or_default()
    }
}

/// How long a statement may go unanswered. It doubles once it has run out, so that a statement
/// that is only slow gets through.
pub(crate) struct AttemptTimeout {
    pub(super) limit: Duration,
    longest: Duration,
}

impl AttemptTimeout {
    pub fn new(settings: &Settings) -> Self {
        let limit = settings.attempt_timeout;
        Self { limit, longest: limit.max(settings.timeout) }
    }

    pub fn after_failure(&mut self, started: Instant) {
        if started.elapsed() >= server_limit(self.limit) {
            self.limit = self.longest.min(self.limit * 2);
        }
    }
}

/// The server ends a statement a little before its client gives up, which saves the connection.
pub(super) fn server_limit(limit: Duration) -> Duration {
    limit - limit / 10
}

/// A write id, a revision or a lease token. It comes from the operating system each time, so
/// processes that were restored from one memory image do not draw the same numbers.
pub(crate) fn random_id() -> i64 {
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    (high ^ low) as i64
}
