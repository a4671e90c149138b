//! How often the chores look for work, and how much of it they take at once.

use std::time::Duration;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::Result;

pub(super) const SEARCH_INTERVAL: Duration = Duration::from_millis(250);
pub(super) const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);

/// How many tasks one query of a chore returns.
pub(super) const TASKS_PER_ROUND: i64 = 128;

/// How many of them it works on together. Each is in memory, whole.
pub(super) const TASKS_AT_ONCE: usize = 32;

/// Sleeps, but no longer than until the chore is stopped.
pub(super) async fn pause(stop: &CancellationToken, time: Duration) {
    stop.run_until_cancelled(tokio::time::sleep(time)).await;
}

/// Wakes a chore that takes silent replicas for dead, each time the heartbeat says that this is safe.
pub(in crate::runs) struct TrustedBeats {
    pub beats: watch::Receiver<()>,
    pub lease_period: Duration,
}

impl TrustedBeats {
    /// Runs `round` after each such beat. A round is cut off after half a lease period. Otherwise it
    /// could wait out an outage, and then find that every live replica looks dead.
    pub(super) async fn after_each<F: Future<Output = Result<()>>>(
        &self,
        stop: &CancellationToken,
        chore: &str,
        round: impl Fn() -> F,
    ) {
        let mut beats = self.beats.clone();
        while let Some(Ok(())) = stop.run_until_cancelled(beats.changed()).await {
            match tokio::time::timeout(self.lease_period / 2, round()).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => tracing::warn!(%error, "{chore} failed, and will be tried again"),
                // A beat that came during this round may be from before the outage.
                Err(_) => beats.mark_unchanged(),
            }
        }
    }
}
