//! Finds the runs whose lease has expired because their replica has died, and recovers each.

use std::sync::Arc;

use futures::{StreamExt, stream};
use tokio_util::sync::CancellationToken;

use super::pace::{TASKS_AT_ONCE, TASKS_PER_ROUND, TrustedBeats};
use crate::db::queries::leases;
use crate::model::reason::Reason;
use crate::runs::recovery::Recovery;
use crate::{Result, SqlTaskStore};

pub(in crate::runs) struct Rescuer {
    pub store: SqlTaskStore,
    pub recovery: Arc<Recovery>,
    pub beats: TrustedBeats,
}

impl Rescuer {
    pub async fn run(self, stop: CancellationToken) {
        self.beats.after_each(&stop, "recovery", || self.rescue_all()).await;
    }

    async fn rescue_all(&self) -> Result<()> {
        let (db, owner, mut after_token) = (self.store.db(), self.store.owner(), i64::MIN);
        loop {
            let expired = leases::expired(db, owner, after_token, TASKS_PER_ROUND).await?;
            let Some((_, last_token)) = expired.last() else {
                return Ok(());
            };
            after_token = *last_token;
            // Spawned, so that a round that is cut off still finishes the tasks that it has begun.
            let rescue = |(id, token): (String, i64)| {
                let recovery = self.recovery.clone();
                tokio::spawn(async move {
                    if let Err(error) = recovery.abandon(&id, token, Reason::ReplicaLost).await {
                        tracing::warn!(%error, "a task could not be recovered");
                    }
                })
            };
            stream::iter(expired).map(rescue).buffer_unordered(TASKS_AT_ONCE).count().await;
        }
    }
}
