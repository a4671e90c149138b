//! The handlers that are compared.

use std::sync::Arc;

use a2a_server::{DefaultRequestHandler, InMemoryTaskStore, RequestHandler};
use a2a_sql_store::{ReplicaHandler, ReplicaHandlerBuilder, SqlTaskStore};
use anyhow::Result;
use clap::ValueEnum;

use super::agent::Agent;

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Variant {
    /// `ReplicaHandler` with resuming on and its defaults, which sync every commit.
    Replica,
    /// The same with `encrypt_tasks`.
    #[cfg(feature = "encryption")]
    Encrypted,
    /// The SDK's `DefaultRequestHandler` with `InMemoryTaskStore`.
    InMemory,
    /// The SDK's `DefaultRequestHandler` with `SqlTaskStore`.
    PlainStore,
}

pub struct Server {
    pub handler: Arc<dyn RequestHandler>,
    pub store: Option<SqlTaskStore>,
}

impl Variant {
    /// Whether a second server on the same URL can stream the first one's runs.
    pub fn has_replicas(self) -> bool {
        self == Self::Replica
    }

    pub async fn start(self, agent: Agent, url: &str) -> Result<Server> {
        Ok(match self {
            Self::Replica => Server::replica(agent, url, |it| it).await?,
            #[cfg(feature = "encryption")]
            Self::Encrypted => {
                let keys = a2a_sql_store::KeyRing::new("2027", [7; 32])?;
                let store =
                    SqlTaskStore::options().keys(keys).encrypt_tasks(true).connect(url).await?;
                Server::on_store(agent, store, |it| it)
            }
            Self::PlainStore => {
                let store = SqlTaskStore::connect(url).await?;
                let handler = Arc::new(DefaultRequestHandler::new(agent, store.clone()));
                Server { handler, store: Some(store) }
            }
            Self::InMemory => {
                let handler = Arc::new(DefaultRequestHandler::new(agent, InMemoryTaskStore::new()));
                Server { handler, store: None }
            }
        })
    }
}

impl Server {
    pub async fn replica(
        agent: Agent,
        url: &str,
        configure: impl FnOnce(ReplicaHandlerBuilder) -> ReplicaHandlerBuilder,
    ) -> Result<Self> {
        Ok(Self::on_store(agent, SqlTaskStore::connect(url).await?, configure))
    }

    fn on_store(
        agent: Agent,
        store: SqlTaskStore,
        configure: impl FnOnce(ReplicaHandlerBuilder) -> ReplicaHandlerBuilder,
    ) -> Self {
        let handler = configure(ReplicaHandler::durable_builder(agent, store.clone())).build();
        Self { handler: Arc::new(handler), store: Some(store) }
    }

    pub async fn stop(self) {
        if let Some(store) = self.store {
            store.close().await;
        }
    }
}
