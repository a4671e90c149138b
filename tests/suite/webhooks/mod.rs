//! Webhooks from the outbox, to real receivers on loopback.

mod answers;
mod backlog;
mod configs;
mod endings;
mod fail_on_error;
mod hanging;
mod locks;
mod merging;
mod options;
pub mod receiver;
mod receivers;
pub mod signing;
mod watch_from;

use std::sync::Arc;

use a2a_server::HttpPushSenderConfig;
use a2a_sql_store::{
    Delivery, DeliveryState, ReplicaHandler, ReplicaHandlerBuilder, SqlTaskStore, WebhookOptions,
};

use crate::support::agent::Scripted;
use crate::support::wire::{Client, serve};
use crate::support::*;

/// A replica in this process, with a store of its own.
pub struct Server {
    pub store: SqlTaskStore,
    pub handler: Arc<ReplicaHandler>,
    pub url: String,
    pub client: Client,
}

impl Server {
    pub async fn start(db: &Db) -> Self {
        Self::with(db, WebhookOptions::new()).await
    }

    pub async fn with(db: &Db, options: WebhookOptions) -> Self {
        Self::built(db, |builder| builder.webhooks(options)).await
    }

    pub async fn built(
        db: &Db,
        build: impl FnOnce(ReplicaHandlerBuilder) -> ReplicaHandlerBuilder,
    ) -> Self {
        let store = db.store().await;
        let builder = ReplicaHandler::builder(Scripted, store.clone());
        Self::serving(build(builder.push_notifications(unguarded())), store).await
    }

    pub async fn serving(builder: ReplicaHandlerBuilder, store: SqlTaskStore) -> Self {
        let handler = Arc::new(builder.build());
        let url = serve(a2a_server::jsonrpc::jsonrpc_router(handler.clone())).await;
        Self { client: Client::new(&url, None), store, handler, url }
    }

    /// From then on no replica is up, unless the test has another.
    pub async fn stop(&self) {
        self.handler.shutdown(std::time::Duration::ZERO).await;
    }
}

pub fn unguarded() -> HttpPushSenderConfig {
    HttpPushSenderConfig { validate_urls: false, timeout: 2 * PATIENCE, ..Default::default() }
}

/// The bearer token is the owner's name.
pub fn with_owners(builder: ReplicaHandlerBuilder) -> ReplicaHandlerBuilder {
    builder.owners(|params, _| Ok(params["authorization"][0].replace("Bearer ", "")))
}

/// Once no delivery is left, nothing more can be sent, so a receiver has heard all that it will.
pub async fn until_all_delivered(db: &Db) {
    eventually("no delivery is left", async || db.rows_in("a2a_outbox").await == 0).await;
}

/// The task's only delivery, once `holds` is true of it.
pub async fn delivery_when(
    store: &SqlTaskStore,
    id: &str,
    holds: impl Fn(&Delivery) -> bool,
) -> Delivery {
    soon(async {
        loop {
            match store.deliveries(id).await.unwrap().pop().filter(&holds) {
                Some(delivery) => return delivery,
                None => pause(20).await,
            }
        }
    })
    .await
}

pub async fn given_up(store: &SqlTaskStore, id: &str) -> Delivery {
    delivery_when(store, id, |it| it.state == DeliveryState::GivenUp).await
}

/// Waits until the delivery has caught up, and no replica holds it.
pub async fn until_idle(db: &Db) {
    let busy = "SELECT count(due_ms) FROM a2a_outbox";
    eventually("the deliveries are idle", async || db.number(busy).await == 0).await;
}

/// Does to the ended tasks' events what a minute would.
async fn expire_events(db: &Db) {
    let store = db.store().await;
    eventually("the events are gone", async || {
        db.execute("UPDATE a2a_tasks SET trim_since = 1 WHERE trim_since IS NOT NULL").await;
        store.prune(&a2a_sql_store::Retention::new()).await.unwrap();
        db.rows_in("a2a_task_changes").await == 0
    })
    .await;
}
