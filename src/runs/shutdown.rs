//! The four stages of a graceful shutdown, and the work that it waits for.

use std::time::Duration;

use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// Each token is cancelled when its stage begins.
pub(crate) struct Shutdown {
    /// Stage 1: new messages are refused, and runs may finish.
    pub draining: CancellationToken,
    /// Stage 2: a resumable run is handed over at its next checkpoint, where nothing is repeated.
    pub(super) handing_over: CancellationToken,
    /// Stage 3: the runs that are left hand over or fail.
    pub stopping: CancellationToken,
    /// Stage 4: the clients' streams that are left end.
    pub stopped: CancellationToken,
    /// Tracks every run, and every call of the agent's `cancel`.
    pub(super) work: TaskTracker,
}

impl Shutdown {
    pub(super) fn new() -> Self {
        let work = TaskTracker::new();
        // A closed tracker still takes work. Closing only lets `wait` return whenever there is none.
        work.close();
        let (draining, handing_over, stopping, stopped) = Default::default();
        Self { draining, handing_over, stopping, stopped, work }
    }

    /// Gives runs `drain` to finish, and the rest `grace` to stop. Returns the instant at which
    /// that grace ends, so that the caller can use what is left of it.
    pub async fn run(&self, drain: Duration, grace: Duration) -> Instant {
        self.draining.cancel();
        let _ = timeout(drain / 2, self.work.wait()).await;
        self.handing_over.cancel();
        let _ = timeout(drain / 2, self.work.wait()).await;
        self.stopping.cancel();
        let deadline = Instant::now() + grace;
        let _ = timeout_at(deadline, self.work.wait()).await;
        self.stopped.cancel();
        deadline
    }
}
