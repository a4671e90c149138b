//! How often the chores look for work, and how much of it they take at once.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::{Error, Result};

pub(super) const SEARCH_INTERVAL: Duration = Duration::from_millis(250);
/// For searches that seldom find anything.
pub(super) const SLOW_INTERVAL: Duration = Duration::from_secs(1);
pub(super) const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);

/// How many tasks one query of a chore returns.
pub(super) const TASKS_PER_ROUND: i64 = 128;

/// How many of them it works on together. Each is in memory, whole.
pub(super) const TASKS_AT_ONCE: usize = 32;

/// A chore waits this long for its work on one task, which then goes on beside it.
pub(super) const PATIENCE: Duration = Duration::from_secs(1);

/// How often replicas look at each other's locks, and check their own.
pub(super) fn watch_interval(lease_period: Duration) -> Duration {
    (lease_period / 4).min(Duration::from_millis(500))
}

/// How often work is done that is in no hurry.
pub(super) fn upkeep_interval(lease_period: Duration) -> Duration {
    (lease_period / 4).min(Duration::from_secs(5))
}

/// Call it with the result of each round, which is how long to pause. Returns whether to go on.
pub(super) async fn rest(stop: &CancellationToken, chore: &str, round: Result<Duration>) -> bool {
    let pause = match round {
        Ok(pause) => pause,
        Err(Error::Closed) => return false,
        Err(error) => {
            tracing::warn!(%error, "{chore} failed, and will be tried again");
            PAUSE_AFTER_ERROR
        }
    };
    stop.run_until_cancelled(tokio::time::sleep(pause)).await.is_some()
}

/// The pause after a round that found this many tasks.
pub(super) fn pause_after(found: usize, interval: Duration) -> Duration {
    if found as i64 >= TASKS_PER_ROUND { Duration::ZERO } else { interval }
}
