//! Sends one task's webhooks from the calling process, for an operator who has no handler.

use std::collections::{BTreeSet, HashSet};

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
    /// Each delivery is tried once, and none is given up. One that a replica is sending is waited
    /// for, up to the store's [timeout](crate::StoreOptions::timeout).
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
        let Some(version) = self.stored_deliveries(task_id).await?.pop().map(|it| it.head.version)
        else {
            return Ok(Vec::new());
        };
        let claims = Claims::new(Courier::new(self.clone(), sender, options, SentBy::Operator));
        try_each_once(claims, task_id, version).await?;
        let mut left = self.deliveries(task_id).await?;
        left.retain(|delivery| delivery.sent_version < version as u64);
        Ok(left)
    }
}

/// Claims and sends each of the task's deliveries that is behind `version`.
async fn try_each_once(mut claims: Claims, task_id: &str, version: i64) -> Result<()> {
    let (store, wanted) = (claims.courier.store.clone(), BTreeSet::from([task_id.to_owned()]));
    let (deadline, mut backoff) =
        (Instant::now() + store.db().settings.timeout, Backoff::default());
    let is_behind = |it: &StoredDelivery| it.row.sent_version < version;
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
