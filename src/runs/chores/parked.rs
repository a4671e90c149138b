//! Looks after this agent's parked runs while they wait: extends their leases, so that a replica of
//! another agent does not take them for abandoned, and counts them for the metrics.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::pace::pause;
use crate::db::queries::{leases, runs};
use crate::engine::metrics;
use crate::runs::queue::PARKED_LEASE_MS;
use crate::{Error, Result, SqlTaskStore};

const COUNT_INTERVAL: Duration = Duration::from_secs(5);
const EXTENSION_INTERVAL: Duration = Duration::from_secs(60 * 60);
const LEASES_PER_COMMIT: usize = 1024;

pub(in crate::runs) struct ParkedKeeper {
    pub store: SqlTaskStore,
    pub agent_name: Arc<str>,
}

impl ParkedKeeper {
    pub async fn run(self, stop: CancellationToken) {
        let mut next_extension = Instant::now();
        while !stop.is_cancelled() {
            match self.round(&mut next_extension).await {
                Ok(()) => {}
                Err(Error::Closed) => return,
                Err(error) => tracing::warn!(%error, "parked runs could not be checked"),
            }
            pause(&stop, COUNT_INTERVAL).await;
        }
    }

    async fn round(&self, next_extension: &mut Instant) -> Result<()> {
        let (db, owner, agent) = (self.store.db(), self.store.owner(), &self.agent_name);
        if Instant::now() >= *next_extension {
            let parked = runs::parked(db, agent, owner, i64::MAX).await?;
            let tokens = Vec::from_iter(parked.into_iter().map(|(_, token)| token));
            for tokens in tokens.chunks(LEASES_PER_COMMIT) {
                let mut transaction = db.transaction().await?;
                leases::renew(&mut transaction, tokens, PARKED_LEASE_MS).await?;
                transaction.commit().await?;
            }
            *next_extension = Instant::now() + EXTENSION_INTERVAL;
        }
        if cfg!(feature = "metrics") {
            metrics::parked(agent, runs::count_parked(db, agent, owner, &[], i64::MAX).await?);
        }
        Ok(())
    }
}
