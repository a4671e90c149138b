//! Starts and stops what a handler does in the background: its runs, and its webhooks.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::runs::Runs;
use crate::webhooks::Outbox;

/// How long the last commits and webhooks get, once runs have had their time to finish.
const GRACE: Duration = Duration::from_secs(5);

/// Dropping this without a shutdown lets the open runs finish, and then stops everything.
pub(super) struct Background {
    pub runs: Arc<Runs>,
    pub outbox: Option<Outbox>,
    _dropped: DropGuard,
}

impl Background {
    pub fn new(runs: Runs, outbox: Option<Outbox>) -> Self {
        let (runs, dropped) = (Arc::new(runs), CancellationToken::new());
        tokio::spawn(stop_once_dropped(dropped.clone(), runs.clone(), outbox.clone()));
        Self { runs, outbox, _dropped: dropped.drop_guard() }
    }

    pub async fn shutdown(&self, drain: Duration) {
        let deadline = self.runs.shutdown.run(drain, GRACE).await;
        // The outbox goes last, so that it can send the endings that the runs have just written.
        if let Some(outbox) = &self.outbox {
            outbox.close(deadline).await;
        }
        // If this takes too long, other replicas notice the silence.
        let _ = timeout_at(deadline, self.runs.has_left()).await;
    }
}

async fn stop_once_dropped(dropped: CancellationToken, runs: Arc<Runs>, outbox: Option<Outbox>) {
    dropped.cancelled().await;
    runs.stop_when_idle().await;
    drop(runs);
    if let Some(outbox) = outbox {
        outbox.close(Instant::now() + GRACE).await;
    }
}
