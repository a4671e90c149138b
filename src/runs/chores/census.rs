//! Counts this agent's queued runs that any replica may take, for the metrics.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::pace::rest;
use crate::db::queries::queue;
use crate::engine::metrics;
use crate::runs::queue::RunQueue;
use crate::{Result, SqlTaskStore};

const INTERVAL: Duration = Duration::from_secs(5);

pub(in crate::runs) struct Census {
    pub store: SqlTaskStore,
    pub queue: Arc<RunQueue>,
}

impl Census {
    pub async fn run(self, stop: CancellationToken) {
        while rest(&stop, "counting the queue", self.round().await).await {}
    }

    async fn round(&self) -> Result<Duration> {
        let key = self.queue.key();
        metrics::queued(key.jobs.agent, queue::count(self.store.db(), key, i64::MAX).await?);
        Ok(INTERVAL)
    }
}
