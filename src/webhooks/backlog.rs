//! Counts the deliveries that are owed or given up, for the store's `stats` and the metrics.

use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::lookback::pause_after_scan;
use crate::{Error, SqlTaskStore};

pub(super) struct BacklogCounter {
    pub store: SqlTaskStore,
}

impl BacklogCounter {
    pub async fn run(self, stop: CancellationToken) {
        while !stop.is_cancelled() {
            let started = Instant::now();
            match self.store.count_backlog().await {
                Ok(_) => {}
                Err(Error::Closed) => return,
                Err(error) => tracing::warn!(%error, "the webhook backlog could not be counted"),
            }
            stop.run_until_cancelled(sleep(pause_after_scan(started.elapsed()))).await;
        }
    }
}
