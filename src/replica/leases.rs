//! This replica's heartbeat, and the leases that it renews.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use super::{Replica, Stage};
use crate::db::queries::leases::{self, HeartbeatRow};
use crate::engine::clock::random_id;
use crate::{Error, Result};

const RENEWALS_PER_PERIOD: u32 = 4;

/// A lease that is renewed, and that a shutdown waits for, until this is dropped.
pub(super) struct Lease {
    pub replica: Arc<Replica>,
    pub task_id: String,
    pub token: i64,
    _work: watch::Receiver<()>,
}

impl Lease {
    /// Call it before the write that takes the lease, whose reply may come late.
    pub fn new(replica: &Arc<Replica>, task_id: &str) -> Self {
        let (task_id, token) = (task_id.to_owned(), random_id());
        replica.leases.lock().insert((task_id.clone(), token));
        Self { replica: replica.clone(), task_id, token, _work: replica.work.subscribe() }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.replica.leases.lock().remove(&(std::mem::take(&mut self.task_id), self.token));
    }
}

impl Replica {
    pub(super) fn tokens_for(&self, task_id: &str) -> Vec<i64> {
        let key = |token| (task_id.to_owned(), token);
        self.leases.lock().range(key(i64::MIN)..=key(i64::MAX)).map(|(_, token)| *token).collect()
    }

    /// The heartbeat makes it a real commit even with no lease to renew, so that its success shows
    /// that other replicas could have renewed too.
    async fn renew(&self) -> Result<()> {
        let db = self.store.db();
        let mut transaction = db.reserved_transaction().await?;
        let heartbeat = HeartbeatRow {
            replica_id: self.id,
            name: &self.name,
            agent: &self.agent_name,
            period_ms: self.lease_ms(),
            relaxed_durability: db.settings.relaxed_durability,
        };
        leases::heartbeat(&mut transaction, &heartbeat).await?;
        let tokens = Vec::from_iter(self.leases.lock().iter().map(|(_, token)| *token));
        leases::renew(&mut transaction, &tokens, self.lease_ms()).await?;
        transaction.commit().await
    }

    /// Removes the heartbeats that have expired, and this replica's own if it has shut down. A dead
    /// replica's stays for one more period, so that its runs have its name until they are recovered.
    pub(super) async fn forget_replicas(&self) -> Result<()> {
        let mut transaction = self.store.db().transaction().await?;
        let leaving = self.has_reached(Stage::Stopped).then_some(self.id);
        leases::forget_replicas(&mut transaction, leaving, self.lease_ms()).await?;
        transaction.commit().await
    }
}

/// After an outage every lease looks expired. So a replica may recover others' tasks only once its
/// own renewals have committed for a whole period, in which theirs could have too.
pub(super) async fn keep_renewing(replica: Weak<Replica>, may_recover: mpsc::Sender<()>) {
    let mut contact: Option<(Instant, Instant)> = None;
    while let Some(replica) = replica.upgrade().filter(|it| !it.has_reached(Stage::Stopped)) {
        let (period, started) = (replica.lease_period, Instant::now());
        let mut pause = period / RENEWALS_PER_PERIOD;
        let limit = (period / 2).max(Duration::from_secs(1));
        let unbroken = contact.take();
        match tokio::time::timeout(limit, replica.renew()).await {
            Ok(Ok(())) => {
                let now = Instant::now();
                let unbroken = unbroken.filter(|(_, last)| now - *last <= period * 3 / 4);
                let since = unbroken.map_or(now, |(since, _)| since);
                contact = Some((since, now));
                if now - since >= period {
                    let _ = may_recover.try_send(());
                }
            }
            Ok(Err(Error::Closed)) => return,
            Ok(Err(error)) => tracing::warn!(%error, "leases could not be renewed"),
            Err(_) => {
                tracing::warn!("leases could not be renewed in time");
                replica.store.db().discard_idle();
            }
        }
        drop(replica);
        if contact.is_none() {
            pause = pause.min(Duration::from_secs(1));
        }
        tokio::time::sleep_until(started + pause).await;
    }
}
