//! Sends one task's webhooks from the calling process, for an operator who has no handler.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use a2a_server::HttpPushSenderConfig;
use tokio::time::{Instant, timeout_at};

use super::claims::{Claims, key};
use super::courier::{Courier, SentBy};
use super::options::WebhookOptions;
use crate::db::Backoff;
use crate::model::delivery::StoredDelivery;
use crate::{Delivery, Result, SqlTaskStore};

/// Delivering without a handler.
impl SqlTaskStore {
    /// Sends now what the task's receivers are owed, even if it was given up or is not yet due.
    /// Returns the deliveries that are still behind afterwards, which replicas go on trying.
    ///
    /// Give it the replicas' options, or it may send artifacts that they would not, and sign nothing.
    ///
    /// Each delivery is tried once. None is given up, and no payload is skipped. One that a replica is
    /// sending is waited for, up to the store's [timeout](crate::StoreOptions::timeout). A receiver
    /// that has answered 410, or asked for a pause, is not called.
    ///
    /// # Errors
    ///
    /// Only [the common ones](Self#errors). A receiver that fails is not an error.
    pub async fn deliver(
        &self,
        task_id: &str,
        sender: &HttpPushSenderConfig,
        options: WebhookOptions,
    ) -> Result<Vec<Delivery>> {
        let sent_by = SentBy::Operator { copies_replicas: false };
        let courier = || Arc::new(Courier::new(self.clone(), sender, options, sent_by));
        Ok(deliver_with(self, courier, task_id).await?.into_iter().map(Delivery::new).collect())
    }
}

/// Returns the deliveries that are still behind afterwards. The courier is made only if there are any to
/// send, since its HTTP client reads every root certificate.
pub(super) async fn deliver_with(
    store: &SqlTaskStore,
    courier: impl FnOnce() -> Arc<Courier>,
    task_id: &str,
) -> Result<Vec<StoredDelivery>> {
    let Some(version) = store.stored_deliveries(task_id).await?.pop().map(|it| it.head.version)
    else {
        return Ok(Vec::new());
    };
    try_each_once(Claims::new(courier()), task_id, version).await?;
    let mut left = store.stored_deliveries(task_id).await?;
    left.retain(|it| lacks(it, version));
    Ok(left)
}

fn lacks(delivery: &StoredDelivery, version: i64) -> bool {
    delivery.is_behind() && delivery.row.sent_version < version
}

/// Claims and sends each of the task's deliveries that is behind `version`, and that this courier may send.
async fn try_each_once(mut claims: Claims, task_id: &str, version: i64) -> Result<()> {
    let (store, wanted) = (claims.courier.store.clone(), BTreeSet::from([task_id.to_owned()]));
    let (deadline, mut backoff) =
        (Instant::now() + store.db().settings.timeout, Backoff::default());
    let courier = claims.courier.clone();
    let is_behind = |it: &StoredDelivery| {
        let may_send = it.row.trouble.gone_url.is_none() && courier.status_only(&it.row).is_some();
        may_send && lacks(it, version)
    };
    let mut tried = HashSet::new();
    loop {
        claims.exchange(&wanted, |it| is_behind(it) && tried.insert(key(&it.row))).await?;
        if claims.len() == 0 {
            // One that is behind and not tried is held by a replica, which may yet give it back.
            let stored = store.stored_deliveries(task_id).await?;
            let is_untried = |it: &StoredDelivery| is_behind(it) && !tried.contains(&key(&it.row));
            if !stored.iter().any(is_untried) || Instant::now() >= deadline {
                return Ok(());
            }
        }
        let _ = timeout_at(backoff.next().min(claims.next_renewal), claims.until_one_stops()).await;
    }
}
