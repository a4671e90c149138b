use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use a2a::{
    A2AError, AgentCard, CancelTaskRequest, DeleteTaskPushNotificationConfigRequest,
    GetExtendedAgentCardRequest, GetTaskPushNotificationConfigRequest, GetTaskRequest,
    ListTaskPushNotificationConfigsRequest, ListTaskPushNotificationConfigsResponse,
    ListTasksRequest, ListTasksResponse, SendMessageRequest, SendMessageResponse,
    SubscribeToTaskRequest, Task, TaskPushNotificationConfig,
};
use a2a_server::{AgentExecutor, DefaultRequestHandler, RequestHandler, ServiceParams};
use async_trait::async_trait;
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};

use super::builder::OwnerOf;
use super::exchange::{Exchange, with_true_ending};
use super::executor::Events;
use super::request::{Kind, Request, Sending};
use super::{Replica, ReplicaHandlerBuilder, upkeep};
use crate::options::LONGEST_WAIT;
use crate::{SqlTaskStore, TaskQuery};

const SHUT_DOWN: &str = "The server that was running this task shut down.";

/// How long a shutdown waits, past its deadline, for the webhooks of the tasks that it failed.
const LAST_WEBHOOKS: Duration = Duration::from_secs(5);

/// The SDK's request handler, made correct across replicas and owners that share one database.
///
/// Clients can subscribe and cancel on any replica, one turn of a task runs at a time, and the
/// tasks of a replica that dies are marked FAILED. `docs/replicas.md` has the guarantees.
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
    sdk: DefaultRequestHandler,
    replica: Arc<Replica>,
    owner_of: Option<Box<OwnerOf>>,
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
        ReplicaHandlerBuilder::new(executor, store)
    }

    pub(super) fn start(
        sdk: DefaultRequestHandler,
        replica: Arc<Replica>,
        owner_of: Option<Box<OwnerOf>>,
    ) -> Self {
        upkeep::start(&replica);
        Self { sdk, replica, owner_of }
    }

    /// Refuses new messages, gives running turns `drain` to finish, and fails the rest as recovery
    /// would. Other requests are still served, and the store stays open.
    pub async fn shutdown(&self, drain: Duration) {
        let replica = &self.replica;
        replica.draining.store(true, SeqCst);
        let mut unfinished = replica.unfinished.subscribe();
        let _ =
            tokio::time::timeout(drain.min(LONGEST_WAIT), unfinished.wait_for(|work| *work == 0))
                .await;
        let turns = replica.all_turns();
        join_all(turns.iter().map(|turn| async {
            let mut settled = turn.settled.lock().await;
            match replica.abandon(&turn.task_id, turn.lease, SHUT_DOWN, false).await {
                Ok(outcome) => *settled |= outcome.changed,
                Err(error) => {
                    // Leaving the lease to expire hands the task to recovery.
                    *settled = true;
                    tracing::warn!(%error, "a running task could not be failed at shutdown");
                }
            }
            turn.lose();
        }))
        .await;
        let _ = tokio::time::timeout(LAST_WEBHOOKS, unfinished.wait_for(|work| *work == 0)).await;
    }

    fn request(
        &self,
        params: &ServiceParams,
        tenant: &Option<String>,
        kind: Kind,
    ) -> Result<Arc<Request>, A2AError> {
        let store = match &self.owner_of {
            Some(owner_of) => {
                self.replica.store.for_owner(&owner_of(params, tenant.as_deref())?)?
            }
            None => self.replica.store.clone(),
        };
        Ok(Arc::new(Request { store, kind }))
    }

    fn exchange(
        &self,
        params: &ServiceParams,
        message: &SendMessageRequest,
    ) -> Result<Exchange, A2AError> {
        self.request(params, &message.tenant, Kind::Send(Sending::new(params, message)))
            .map(Exchange)
    }
}

/// Runs one of the SDK's methods within the scope of its request's owner.
macro_rules! scoped {
    ($handler:ident . $method:ident ($params:ident, $request:ident)) => {
        $handler
            .request($params, &$request.tenant, Kind::Other)?
            .scope($handler.sdk.$method($params, $request))
            .await
    };
}

#[async_trait]
impl RequestHandler for ReplicaHandler {
    async fn send_message(
        &self,
        params: &ServiceParams,
        request: SendMessageRequest,
    ) -> Result<SendMessageResponse, A2AError> {
        let history_length = request.configuration.as_ref().and_then(|it| it.history_length);
        let exchange = self.exchange(params, &request)?;
        let response = exchange.0.scope(self.sdk.send_message(params, request)).await;
        let Some(turn) = exchange.turn() else {
            return response;
        };
        match response {
            Ok(SendMessageResponse::Task(task)) if task.status.state.is_terminal() => {
                Ok(SendMessageResponse::Task(task))
            }
            Ok(SendMessageResponse::Task(_)) | Err(_) if turn.is_lost() => {
                let shape = TaskQuery::new().sdk_history_length(history_length);
                Ok(SendMessageResponse::Task(shape.trim(exchange.stored_ending(turn).await?)))
            }
            Ok(response) => {
                if turn.has_ended() {
                    turn.finished_soon().await;
                }
                Ok(response)
            }
            Err(error) => Err(exchange.refused(error).await),
        }
    }

    async fn send_streaming_message(
        &self,
        params: &ServiceParams,
        request: SendMessageRequest,
    ) -> Result<Events, A2AError> {
        let exchange = self.exchange(params, &request)?;
        let events = match exchange.0.scope(self.sdk.send_streaming_message(params, request)).await
        {
            Ok(events) => events,
            Err(error) => return Err(exchange.refused(error).await),
        };
        let Some(turn) = exchange.turn().cloned() else {
            return Ok(events);
        };
        turn.start();
        Ok(with_true_ending(events, exchange, turn))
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
        let scope =
            self.request(params, &request.tenant, Kind::Cancel { calls_executor: true.into() })?;
        scope.scope(self.sdk.cancel_task(params, request)).await
    }

    async fn subscribe_to_task(
        &self,
        params: &ServiceParams,
        request: SubscribeToTaskRequest,
    ) -> Result<Events, A2AError> {
        let (scope, id) = (self.request(params, &request.tenant, Kind::Other)?, request.id.clone());
        // The SDK admits the subscriber, but its stream knows only of this process.
        drop(scope.scope(self.sdk.subscribe_to_task(params, request)).await?);
        Ok(scope.store.watch(&id).await?.err_into().boxed())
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
