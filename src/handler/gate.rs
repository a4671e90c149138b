//! Asks the SDK's own handler whether a request may pass.
//!
//! Users set an authorizer, capabilities and input modes on that handler, through `configure`. It
//! keeps them private, so the only way to apply them is to call it. We give it stand-in stores that
//! return a marker error. It makes its checks before it uses a store, so a call that ends with the
//! marker has passed them all, and has done nothing else.

use std::panic::catch_unwind;
use std::sync::Arc;

use a2a::*;
use a2a_server::task_store::TaskVersion;
use a2a_server::{
    AgentExecutor, DefaultRequestHandler, ExecutorContext, HttpPushSender, PushConfigStore,
    RequestHandler, ServiceParams, TaskStore,
};
use async_trait::async_trait;
use futures::{StreamExt, stream};

use crate::runs::Events;
use crate::{Error, SqlTaskStore};

pub(super) type Configure = dyn FnOnce(DefaultRequestHandler) -> DefaultRequestHandler + Send;

/// The code of the marker error. JSON-RPC and A2A use none near it.
const PASSED: i32 = i32::MIN;

const USERS_PUSH_STORE: &str = "a push store was installed through `configure`, and would lose \
    webhooks at every deploy; remove it, and call `push_notifications` on the handler's builder";

tokio::task_local! {
    /// Set during a send that has a push config. The SDK checks its push capability only after it has
    /// read the task, so the stand-in must not stop that read. This is the store to read from, or
    /// `None` for a new task. A task-local is the only way in, since the SDK gives a store no context.
    static READ_FROM: Option<SqlTaskStore>;
}

pub(super) struct Gate {
    sdk: DefaultRequestHandler,
    has_users_push_store: bool,
    is_configured: bool,
}

/// Every request except a send and a request for the extended card.
pub(super) enum Method<'a> {
    GetTask(&'a GetTaskRequest),
    ListTasks(&'a ListTasksRequest),
    CancelTask(&'a CancelTaskRequest),
    Subscribe(&'a SubscribeToTaskRequest),
    CreatePushConfig(&'a TaskPushNotificationConfig),
    GetPushConfig(&'a GetTaskPushNotificationConfigRequest),
    ListPushConfigs(&'a ListTaskPushNotificationConfigsRequest),
    DeletePushConfig(&'a DeleteTaskPushNotificationConfigRequest),
}

impl Gate {
    pub fn new(configure: Vec<Box<Configure>>, has_webhooks: bool) -> Self {
        let mut sdk = DefaultRequestHandler::new(NoAgent, NoTasks);
        // If `configure` installs a push store, the SDK drops ours, and with it this `Arc`.
        let installed = Arc::new(());
        let mut was_installed = None;
        // The SDK wants an HTTP client with a push store. Building one panics on a machine without
        // root certificates. `configure` cannot build one there either, so there is nothing to detect.
        if (has_webhooks || !configure.is_empty())
            && let Ok(unused) = catch_unwind(|| HttpPushSender::new(None))
        {
            was_installed = Some(Arc::downgrade(&installed));
            let configs = NoPushConfigs { has_webhooks, _installed: installed };
            sdk = sdk.with_push_notifications(configs, unused);
        }
        let is_configured = !configure.is_empty();
        sdk = configure.into_iter().fold(sdk, |sdk, configure| configure(sdk));
        let has_users_push_store = was_installed.is_some_and(|ours| ours.strong_count() == 0);
        if has_users_push_store {
            tracing::error!("{USERS_PUSH_STORE}");
        }
        Self { sdk, has_users_push_store, is_configured }
    }

    /// Fails if `configure` has done something that this handler cannot honour.
    pub fn check_setup(&self) -> crate::Result<()> {
        match self.has_users_push_store {
            true => Err(Error::Config(USERS_PUSH_STORE.to_owned())),
            false => Ok(()),
        }
    }

    /// The same check, for a request that would otherwise reach that push store, or need it.
    fn refuse_bad_setup(&self) -> Result<(), A2AError> {
        self.check_setup().map_err(|_| A2AError::internal(USERS_PUSH_STORE))
    }

    /// `store` is scoped to the sender.
    pub async fn admit_send(
        &self,
        store: &SqlTaskStore,
        params: &ServiceParams,
        request: SendMessageRequest,
        is_streaming: bool,
    ) -> Result<(), A2AError> {
        self.refuse_bad_setup()?;
        let configuration = request.configuration.as_ref();
        let has_push_config =
            configuration.is_some_and(|it| it.task_push_notification_config.is_some());
        let continues_task = request.message.task_id.is_some();
        let ask = async {
            match is_streaming {
                true => verdict(self.sdk.send_streaming_message(params, request).await),
                false => verdict(self.sdk.send_message(params, request).await),
            }
        };
        match has_push_config {
            true => READ_FROM.scope(continues_task.then(|| store.clone()), ask).await,
            false => ask.await,
        }
    }

    pub async fn admit(&self, params: &ServiceParams, method: Method<'_>) -> Result<(), A2AError> {
        use Method::*;
        if let CreatePushConfig(_) | GetPushConfig(_) | ListPushConfigs(_) | DeletePushConfig(_) =
            method
        {
            self.refuse_bad_setup()?;
        }
        let sdk = &self.sdk;
        match method {
            GetTask(it) => verdict(sdk.get_task(params, it.clone()).await),
            ListTasks(it) => verdict(sdk.list_tasks(params, it.clone()).await),
            CancelTask(it) => verdict(sdk.cancel_task(params, it.clone()).await),
            Subscribe(it) => verdict(sdk.subscribe_to_task(params, it.clone()).await),
            CreatePushConfig(it) => verdict(sdk.create_push_config(params, it.clone()).await),
            GetPushConfig(it) => verdict(sdk.get_push_config(params, it.clone()).await),
            ListPushConfigs(it) => verdict(sdk.list_push_configs(params, it.clone()).await),
            DeletePushConfig(it) => verdict(sdk.delete_push_config(params, it.clone()).await),
        }
    }

    /// The card is one more thing that only the SDK's handler has, so it gives the whole answer.
    pub async fn extended_card(
        &self,
        params: &ServiceParams,
        request: GetExtendedAgentCardRequest,
    ) -> Result<AgentCard, A2AError> {
        // Only `configure` can declare the capability, and A2A names this error for one that is absent.
        if !self.is_configured {
            return Err(A2AError::unsupported_operation("this agent has no extended card"));
        }
        self.sdk.get_extended_agent_card(params, request).await
    }
}

fn verdict<T>(answer: Result<T, A2AError>) -> Result<(), A2AError> {
    match answer {
        Err(error) if error.code == PASSED => Ok(()),
        Err(refusal) => Err(refusal),
        // Only a handler that `configure` has put in place of ours could get this far.
        Ok(_) => Err(A2AError::internal("`configure` must return the handler that it is given")),
    }
}

fn passed<T>() -> Result<T, A2AError> {
    Err(A2AError::new(PASSED, ""))
}

/// Never called, since the stand-in stores stop every request first.
struct NoAgent;

impl AgentExecutor for NoAgent {
    fn execute(&self, _: ExecutorContext) -> Events {
        stream::empty().boxed()
    }

    fn cancel(&self, _: ExecutorContext) -> Events {
        stream::empty().boxed()
    }
}

struct NoTasks;

#[async_trait]
impl TaskStore for NoTasks {
    async fn get(&self, task_id: &str) -> Result<Option<Task>, A2AError> {
        match READ_FROM.try_with(Clone::clone) {
            Ok(Some(store)) => Ok(Some(store.peek(task_id).await?)),
            Ok(None) => Ok(None),
            Err(_not_set) => passed(),
        }
    }

    /// Only a send with a push config gets this far, and it is stopped when the config is saved.
    async fn create(&self, _: Task) -> Result<TaskVersion, A2AError> {
        Ok(1)
    }

    async fn update(&self, _: Task) -> Result<TaskVersion, A2AError> {
        passed()
    }

    async fn list(&self, _: &ListTasksRequest) -> Result<ListTasksResponse, A2AError> {
        passed()
    }

    async fn begin_cancel(&self, _: &str) -> Result<Task, A2AError> {
        passed()
    }
}

struct NoPushConfigs {
    has_webhooks: bool,
    _installed: Arc<()>,
}

impl NoPushConfigs {
    fn stop<T>(&self) -> Result<T, A2AError> {
        if self.has_webhooks { passed() } else { Err(A2AError::push_notification_not_supported()) }
    }
}

#[async_trait]
impl PushConfigStore for NoPushConfigs {
    async fn save(
        &self,
        _: TaskPushNotificationConfig,
    ) -> Result<TaskPushNotificationConfig, A2AError> {
        self.stop()
    }

    async fn get(&self, _: &str, _: &str) -> Result<TaskPushNotificationConfig, A2AError> {
        self.stop()
    }

    async fn list(&self, _: &str) -> Result<Vec<TaskPushNotificationConfig>, A2AError> {
        self.stop()
    }

    async fn delete(&self, _: &str, _: &str) -> Result<(), A2AError> {
        self.stop()
    }

    async fn delete_all(&self, _: &str) -> Result<(), A2AError> {
        self.stop()
    }
}
