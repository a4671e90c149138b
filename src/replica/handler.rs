//! The handler that an A2A server is given.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use a2a::{
    A2AError, AgentCard, CancelTaskRequest, DeleteTaskPushNotificationConfigRequest,
    GetExtendedAgentCardRequest, GetTaskPushNotificationConfigRequest, GetTaskRequest,
    ListTaskPushNotificationConfigsRequest, ListTaskPushNotificationConfigsResponse,
    ListTasksRequest, ListTasksResponse, SendMessageRequest, SendMessageResponse, StreamResponse,
    SubscribeToTaskRequest, Task, TaskPushNotificationConfig,
};
use a2a_server::{AgentExecutor, RequestHandler, ServiceParams};
use async_trait::async_trait;

use super::accept::Turn;
use super::agent::Plain;
use super::builder::OwnerOf;
use super::gate::{Gate, Kind, Request};
use super::leases::Lease;
use super::relay::Relay;
use super::reply::Reply;
use super::{
    DurableAgent, Events, Replica, ReplicaHandlerBuilder, ResumeOptions, Stage, shutting_down,
};
use crate::engine::follower::OnGap;
use crate::model::receipt::Receipt;
use crate::options::LONGEST_WAIT;
use crate::{Result, SqlTaskStore};

/// How long a shutdown waits, past its deadline, for the last commits and webhooks.
const LAST_WORK: Duration = Duration::from_secs(5);

/// A request handler that runs an agent durably, on any number of replicas that share a database.
///
/// It answers as the SDK's `DefaultRequestHandler` does. In addition, a message that was accepted is
/// never lost, clients can subscribe and cancel on any replica, and the tasks of a replica that dies
/// are recovered. [The manual](crate::manual::replicas) has the guarantees.
///
/// ```
/// # use a2a::{A2AError, StreamResponse};
/// # use a2a_server::{AgentExecutor, ExecutorContext};
/// # use futures::stream::{BoxStream, StreamExt, empty};
/// # struct MyAgent;
/// # impl AgentExecutor for MyAgent {
/// #     fn execute(&self, _: ExecutorContext) -> BoxStream<'static, Result<StreamResponse, A2AError>> { empty().boxed() }
/// #     fn cancel(&self, _: ExecutorContext) -> BoxStream<'static, Result<StreamResponse, A2AError>> { empty().boxed() }
/// # }
/// # fn user_of(_token: &str) -> Option<String> { None }
/// # #[tokio::main] async fn main() -> a2a_sql_store::Result<()> {
/// use std::{sync::Arc, time::Duration};
/// use a2a_sql_store::{ReplicaHandler, SqlTaskStore};
///
/// let store = SqlTaskStore::connect("sqlite::memory:").await?;
/// let handler = ReplicaHandler::builder(MyAgent, store)
///     .push_notifications(Default::default())
///     .owners(|params, _tenant| {
///         let token = params.get("authorization").and_then(|values| values.first());
///         token.and_then(|token| user_of(token)).ok_or_else(|| A2AError::invalid_request("unknown token"))
///     })
///     .configure(|sdk| sdk.with_default_input_modes(["text/plain".to_owned()]))
///     .build();
/// let handler = Arc::new(handler);
/// let routes = a2a_server::jsonrpc::jsonrpc_router(handler.clone());
/// // Serve the routes, and then:
/// handler.shutdown(Duration::from_secs(20)).await;
/// # Ok(()) }
/// ```
pub struct ReplicaHandler {
    pub(super) gate: Arc<Gate>,
    pub(super) replica: Arc<Replica>,
    pub(super) owner_of: Option<Box<OwnerOf>>,
}

impl ReplicaHandler {
    /// A handler with a 30 s lease, no owners and no push notifications.
    ///
    /// # Panics
    ///
    /// Outside a Tokio runtime.
    pub fn new(executor: impl AgentExecutor, store: SqlTaskStore) -> Self {
        Self::builder(executor, store).build()
    }

    /// Starts a handler with other settings.
    pub fn builder(executor: impl AgentExecutor, store: SqlTaskStore) -> ReplicaHandlerBuilder {
        ReplicaHandlerBuilder::new(Plain(executor), store)
    }

    /// Starts a handler for an agent that checkpoints, with [resuming](ReplicaHandlerBuilder::resume) on.
    pub fn durable_builder(agent: impl DurableAgent, store: SqlTaskStore) -> ReplicaHandlerBuilder {
        ReplicaHandlerBuilder::new(agent, store).resume(ResumeOptions::new())
    }

    /// Refuses new messages, and gives running turns `drain` to finish. The rest are handed over to
    /// other replicas if they can be resumed, and fail if not. Then it ends every open stream with an error, so that the HTTP server can stop.
    ///
    /// Other requests are still served, and the store stays open.
    pub async fn shutdown(&self, drain: Duration) {
        let replica = &self.replica;
        let enter = |stage: Stage| replica.stage.send_modify(|now| *now = stage.max(*now));
        enter(Stage::Draining);
        let _ = tokio::time::timeout(drain.min(LONGEST_WAIT), replica.work.closed()).await;
        enter(Stage::Stopping);
        let deadline = tokio::time::Instant::now() + LAST_WORK;
        let _ = tokio::time::timeout_at(deadline, replica.work.closed()).await;
        enter(Stage::Stopped);
        if let Some(outbox) = &replica.outbox {
            outbox.close(deadline).await;
        }
        // A heartbeat that stays behind expires.
        let _ = tokio::time::timeout_at(deadline, replica.forget_replicas()).await;
    }

    /// Whether [`Self::shutdown`] has been called. A readiness probe should fail from then on.
    pub fn is_draining(&self) -> bool {
        self.replica.has_reached(Stage::Draining)
    }

    /// [`SqlTaskStore::health`], and whether the database has the tables that runs need.
    ///
    /// # Errors
    ///
    /// Whatever stands in the way.
    pub async fn health(&self) -> Result<()> {
        self.replica.store.health().await
    }

    /// The store, as the request's owner sees it.
    async fn scoped(
        &self,
        params: &ServiceParams,
        tenant: &Option<String>,
    ) -> Result<SqlTaskStore, A2AError> {
        let store = &self.replica.store;
        match &self.owner_of {
            Some(owner_of) => Ok(store.for_owner(&owner_of(params, tenant.as_deref()).await?)?),
            None => Ok(store.clone()),
        }
    }

    async fn send(
        &self,
        params: &ServiceParams,
        request: SendMessageRequest,
        is_streaming: bool,
    ) -> Result<Reply, A2AError> {
        let store = self.scoped(params, &request.tenant).await?;
        let Some(candidate) = self.replica.candidate(&store, &request).await? else {
            return self.start_turn(store, params, request, is_streaming, None).await;
        };
        let original = match candidate.original().await? {
            Some(original) => original,
            None => {
                let (store, receipt) = (store.clone(), Some(candidate.receipt.clone()));
                match self.start_turn(store, params, request.clone(), is_streaming, receipt).await {
                    Ok(reply) => return Ok(reply),
                    // A copy on another replica may have come first.
                    Err(error) => candidate.original().await?.ok_or(error)?,
                }
            }
        };
        // A copy is admitted like any request, but saves no push config.
        let request = SendMessageRequest { configuration: None, ..request };
        self.gate.admit(store, params, request, is_streaming).await?;
        candidate.reply(&self.replica, original, is_streaming).await
    }

    async fn start_turn(
        &self,
        store: SqlTaskStore,
        params: &ServiceParams,
        request: SendMessageRequest,
        is_streaming: bool,
        receipt: Option<Receipt>,
    ) -> Result<Reply, A2AError> {
        let mut turn = Turn::new(store.clone(), params, request.clone(), is_streaming, receipt);
        let relay = match self.gate.relays.clone() {
            Some(relays) => Some(
                Relay::open(self.gate.clone(), relays, params.clone(), request, &mut turn).await?,
            ),
            None => self.gate.admit(store, params, request, is_streaming).await.map(|()| None)?,
        };
        let lease = Lease::new(&self.replica, &turn.task_id);
        turn.start(lease, relay).await
    }
}

/// Runs one of the SDK's methods within the scope of its request's owner.
macro_rules! scoped {
    ($handler:ident . $method:ident ($params:ident, $request:ident)) => {{
        let store = $handler.scoped($params, &$request.tenant).await?;
        let scope = Arc::new(Request { store, kind: Kind::Other });
        scope.scope($handler.gate.sdk.$method($params, $request)).await
    }};
}

#[async_trait]
impl RequestHandler for ReplicaHandler {
    async fn send_message(
        &self,
        params: &ServiceParams,
        request: SendMessageRequest,
    ) -> Result<SendMessageResponse, A2AError> {
        let configuration = request.configuration.clone();
        self.send(params, request, false).await?.into_response(configuration.as_ref()).await
    }

    async fn send_streaming_message(
        &self,
        params: &ServiceParams,
        request: SendMessageRequest,
    ) -> Result<Events, A2AError> {
        let history_length = request.configuration.as_ref().and_then(|it| it.history_length);
        Ok(self.send(params, request, true).await?.into_stream(history_length))
    }

    async fn get_task(
        &self,
        params: &ServiceParams,
        request: GetTaskRequest,
    ) -> Result<Task, A2AError> {
        scoped!(self.get_task(params, request))
    }

    async fn list_tasks(
        &self,
        params: &ServiceParams,
        request: ListTasksRequest,
    ) -> Result<ListTasksResponse, A2AError> {
        scoped!(self.list_tasks(params, request))
    }

    async fn cancel_task(
        &self,
        params: &ServiceParams,
        request: CancelTaskRequest,
    ) -> Result<Task, A2AError> {
        let kind =
            Kind::Cancel { metadata: request.metadata.clone(), canceled: Default::default() };
        let scope = Arc::new(Request { store: self.scoped(params, &request.tenant).await?, kind });
        let (gate, replica, params) = (self.gate.clone(), self.replica.clone(), params.clone());
        let work = replica.work.subscribe();
        // Spawned, so that a client that hangs up cannot part the commit from telling the agent.
        let canceled = tokio::spawn(async move {
            let _work = work;
            let task = scope.scope(gate.sdk.cancel_task(&params, request)).await?;
            if let Some(outbox) = replica.strict_outbox()
                && matches!(&scope.kind, Kind::Cancel { canceled, .. } if canceled.get().is_some())
            {
                outbox.deliver(&task.id).await?;
            }
            Ok(task)
        });
        canceled.await.unwrap_or_else(|error| match error.is_panic() {
            true => Err(A2AError::internal("the agent panicked")),
            false => Err(shutting_down()),
        })
    }

    async fn subscribe_to_task(
        &self,
        params: &ServiceParams,
        request: SubscribeToTaskRequest,
    ) -> Result<Events, A2AError> {
        let (store, id) = (self.scoped(params, &request.tenant).await?, request.id.clone());
        let scope = Arc::new(Request { store: store.clone(), kind: Kind::Other });
        // The SDK admits the subscriber, but its stream knows only of this process.
        drop(scope.scope(self.gate.sdk.subscribe_to_task(params, request)).await?);
        let (task, follower) = store.snapshot_and_follower(&id, OnGap::Fail).await?;
        let snapshot = Some(StreamResponse::Task(task));
        Ok(Reply::to_subscriber(&self.replica, store, follower, snapshot).into_stream(None))
    }

    async fn create_push_config(
        &self,
        params: &ServiceParams,
        request: TaskPushNotificationConfig,
    ) -> Result<TaskPushNotificationConfig, A2AError> {
        scoped!(self.create_push_config(params, request))
    }

    async fn get_push_config(
        &self,
        params: &ServiceParams,
        request: GetTaskPushNotificationConfigRequest,
    ) -> Result<TaskPushNotificationConfig, A2AError> {
        scoped!(self.get_push_config(params, request))
    }

    async fn list_push_configs(
        &self,
        params: &ServiceParams,
        request: ListTaskPushNotificationConfigsRequest,
    ) -> Result<ListTaskPushNotificationConfigsResponse, A2AError> {
        scoped!(self.list_push_configs(params, request))
    }

    async fn delete_push_config(
        &self,
        params: &ServiceParams,
        request: DeleteTaskPushNotificationConfigRequest,
    ) -> Result<(), A2AError> {
        scoped!(self.delete_push_config(params, request))
    }

    async fn get_extended_agent_card(
        &self,
        params: &ServiceParams,
        request: GetExtendedAgentCardRequest,
    ) -> Result<AgentCard, A2AError> {
        scoped!(self.get_extended_agent_card(params, request))
    }
}

impl fmt::Debug for ReplicaHandler {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("ReplicaHandler")
            .field("store", &self.replica.store)
            .field("lease", &self.replica.lease_period)
            .finish_non_exhaustive()
    }
}
