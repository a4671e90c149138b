use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use a2a::A2AError;
use a2a_server::{
    AgentExecutor, DefaultRequestHandler, HttpPushSender, HttpPushSenderConfig, ServiceParams,
};
use tokio::sync::watch;

use super::executor::LeasedExecutor;
use super::stores::Stores;
use super::{Replica, ReplicaHandler};
use crate::SqlTaskStore;
use crate::options::LONGEST_WAIT;

pub(super) type OwnerOf =
    dyn Fn(&ServiceParams, Option<&str>) -> Result<String, A2AError> + Send + Sync;

type Configure = dyn FnOnce(DefaultRequestHandler) -> DefaultRequestHandler + Send;

/// Builds a [`ReplicaHandler`].
#[must_use]
pub struct ReplicaHandlerBuilder {
    executor: Box<dyn AgentExecutor>,
    store: SqlTaskStore,
    lease_period: Duration,
    owner_of: Option<Box<OwnerOf>>,
    push: Option<HttpPushSenderConfig>,
    configure: Vec<Box<Configure>>,
}

impl ReplicaHandlerBuilder {
    pub(super) fn new(executor: impl AgentExecutor, store: SqlTaskStore) -> Self {
        Self {
            executor: Box::new(executor),
            store,
            lease_period: Duration::from_secs(30),
            owner_of: None,
            push: None,
            configure: Vec::new(),
        }
    }

    /// How long a replica may go unheard before its running tasks are failed. Default: 30 s.
    /// At least 100 ms.
    ///
    /// It does not limit how long an agent runs. Give every replica the same value.
    pub fn lease(mut self, period: Duration) -> Self {
        self.lease_period = period.clamp(Duration::from_millis(100), LONGEST_WAIT);
        self
    }

    /// Scopes every request to an owner, found from its service parameters and tenant. An error
    /// refuses the request.
    ///
    /// Another owner's task, or one without an owner, then looks exactly like a missing one.
    pub fn owners(
        mut self,
        owner_of: impl Fn(&ServiceParams, Option<&str>) -> Result<String, A2AError>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.owner_of = Some(Box::new(owner_of));
        self
    }

    /// Turns on push notifications, with their configs in the store.
    pub fn push_notifications(mut self, sender: HttpPushSenderConfig) -> Self {
        self.push = Some(sender);
        self
    }

    /// Sets any other option of the SDK's handler, such as its capabilities or an authorizer.
    ///
    /// Set push notifications with [`Self::push_notifications`]: a config store given here would
    /// know nothing of owners or of recovery.
    pub fn configure(
        mut self,
        configure: impl FnOnce(DefaultRequestHandler) -> DefaultRequestHandler + Send + 'static,
    ) -> Self {
        self.configure.push(Box::new(configure));
        self
    }

    /// Builds the handler, and starts renewing leases and recovering orphaned tasks.
    ///
    /// # Panics
    ///
    /// Outside a Tokio runtime.
    pub fn build(self) -> ReplicaHandler {
        // The SDK keeps its sender to itself, so recovery needs a second one.
        let sender = |config: &HttpPushSenderConfig| {
            HttpPushSender::new(Some(HttpPushSenderConfig { ..*config }))
        };
        let replica = Arc::new(Replica {
            store: self.store,
            executor: self.executor,
            push_sender: self.push.as_ref().map(sender),
            lease_period: self.lease_period,
            turns: watch::Sender::default(),
            unfinished: watch::Sender::default(),
            draining: false.into(),
        });
        let stores = || Stores(replica.clone());
        let sdk = DefaultRequestHandler::new(LeasedExecutor(replica.clone()), stores());
        let mut sdk = self.configure.into_iter().fold(sdk, |sdk, configure| configure(sdk));
        if let Some(config) = &self.push {
            sdk = sdk.with_push_notifications(stores(), sender(config));
        }
        ReplicaHandler::start(sdk, replica, self.owner_of)
    }
}

impl fmt::Debug for ReplicaHandlerBuilder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("ReplicaHandlerBuilder")
            .field("store", &self.store)
            .field("lease", &self.lease_period)
            .finish_non_exhaustive()
    }
}
