//! Deletes rows that are no longer needed: expired receipts, and events that subscribers have had time
//! to read.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::pace::{rest, upkeep_interval};
use crate::db::queries::receipts;
use crate::{Result, SqlTaskStore};

const RECEIPTS_PER_COMMIT: i64 = 512;

pub(in crate::runs) struct Sweeper {
    pub store: SqlTaskStore,
    pub lease_period: Duration,
    pub has_receipts: bool,
}

impl Sweeper {
    pub async fn run(self, stop: CancellationToken) {
        while rest(&stop, "a sweep", self.round().await).await {}
    }

    async fn round(&self) -> Result<Duration> {
        let mut damage = None;
        // Neither is skipped because the other has failed.
        let (swept, trimmed) =
            (self.delete_receipts().await, self.store.trim_events(&mut damage).await);
        if let Some(error) = damage {
            tracing::warn!(%error, "a damaged task's events could not be trimmed");
        }
        swept.and(trimmed).map(|()| upkeep_interval(self.lease_period))
    }

    async fn delete_receipts(&self) -> Result<()> {
        let mut may_be_more = self.has_receipts;
        while may_be_more {
            let mut transaction = self.store.db().transaction().await?;
            may_be_more = receipts::sweep(&mut transaction, RECEIPTS_PER_COMMIT).await?
                >= RECEIPTS_PER_COMMIT;
            transaction.commit().await?;
        }
        Ok(())
    }
}
