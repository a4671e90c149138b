//! The SDK's own handler, which admits every request and serves those that run no agent.
//!
//! Its authorizer, capabilities and input modes are private, so it is asked, once, with stores that
//! stop a send as soon as it has passed. It gives its stores no caller, so the request travels as a
//! task-local.

use std::panic::catch_unwind;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use a2a::{
    A2AError, ListTasksRequest, ListTasksResponse, SendMessageRequest, Task,
    TaskPushNotificationConfig,
};
use a2a_server::task_store::TaskVersion;
use a2a_server::{
    AgentExecutor, DefaultRequestHandler, ExecutorContext, HttpPushSender, HttpPushSenderConfig,
    PushConfigStore, RequestHandler, ServiceParams, TaskStore, User,
};
use async_trait::async_trait;
use futures::{StreamExt, stream};
use parking_lot::Mutex;

use super::relay::{self, Relays};
use super::{Events, Replica};
use crate::SqlTaskStore;
use crate::model::body::to_json;
use crate::model::push::PushEdit;
use crate::model::row::Metadata;
use crate::model::run::CancelRequest;
use crate::model::write::Op;

pub(super) type Configure = dyn FnOnce(DefaultRequestHandler) -> DefaultRequestHandler + Send;

tokio::task_local! {
    static REQUEST: Arc<Request>;
}

pub(super) struct Gate {
    pub sdk: DefaultRequestHandler,
    /// Set if `configure` has installed a push store, which only the SDK's handler can reach.
    pub relays: Option<Arc<Relays>>,
}

pub(super) struct Request {
    /// Scoped to the request's owner.
    pub store: SqlTaskStore,
    pub kind: Kind,
}

pub(super) enum Kind {
    /// A send is stopped at its first read or, if it has a push config, where that would be saved.
    Send {
        continues: bool,
        has_push_config: bool,
        has_passed: AtomicBool,
    },
    /// A send that the SDK goes on with, so that it calls its own webhooks.
    Relayed {
        continues: bool,
        created: Mutex<Option<relay::Created>>,
    },
    Cancel {
        metadata: Option<Metadata>,
        canceled: OnceLock<Canceled>,
    },
    Other,
}

pub(super) struct Canceled {
    /// A run on another replica tells its own agent.
    runs_elsewhere: bool,
    owner: Option<String>,
}

impl Gate {
    pub fn new(
        replica: &Arc<Replica>,
        configure: Vec<Box<Configure>>,
        push: Option<HttpPushSenderConfig>,
    ) -> Self {
        let relays = Arc::<Relays>::default();
        let executor = Executor { replica: replica.clone(), relays: relays.clone() };
        let mut sdk = DefaultRequestHandler::new(executor, Tasks(replica.clone()));
        let configs = Arc::new(());
        let stub = || PushConfigs { replica: replica.clone(), _count: configs.clone() };
        // The only sign that `configure` has installed a push store is that it drops this one. A
        // sender cannot be built without root certificates, and then `configure` cannot build one.
        let mut has_stub = false;
        if push.is_none()
            && !configure.is_empty()
            && let Ok(sender) = catch_unwind(|| HttpPushSender::new(None))
        {
            (sdk, has_stub) = (sdk.with_push_notifications(stub(), sender), true);
        }
        sdk = configure.into_iter().fold(sdk, |sdk, configure| configure(sdk));
        if let Some(config) = &push {
            let sender = HttpPushSender::new(Some(HttpPushSenderConfig { ..*config }));
            sdk = sdk.with_push_notifications(stub(), sender);
        }
        Self { sdk, relays: (has_stub && Arc::strong_count(&configs) == 1).then_some(relays) }
    }

    /// Asks the SDK whether it would run the message.
    pub async fn admit(
        &self,
        store: SqlTaskStore,
        params: &ServiceParams,
        send: SendMessageRequest,
        is_streaming: bool,
    ) -> Result<(), A2AError> {
        let configuration = send.configuration.as_ref();
        let kind = Kind::Send {
            continues: send.message.task_id.is_some(),
            has_push_config: configuration
                .is_some_and(|it| it.task_push_notification_config.is_some()),
            has_passed: false.into(),
        };
        let request = Arc::new(Request { store, kind });
        let answer = match is_streaming {
            true => request.scope(self.sdk.send_streaming_message(params, send)).await.map(drop),
            false => request.scope(self.sdk.send_message(params, send)).await.map(drop),
        };
        match &request.kind {
            Kind::Send { has_passed, .. } if has_passed.load(SeqCst) => Ok(()),
            _ => answer,
        }
    }
}

impl Request {
    fn current() -> Option<Arc<Self>> {
        REQUEST.try_with(Arc::clone).ok()
    }

    pub async fn scope<T>(self: &Arc<Self>, work: impl Future<Output = T>) -> T {
        REQUEST.scope(self.clone(), work).await
    }
}

/// Stops the SDK's handler. The error goes no further than [`Gate::admit`].
fn pass(has_passed: &AtomicBool) -> A2AError {
    has_passed.store(true, SeqCst);
    A2AError::internal("admitted")
}

struct Executor {
    replica: Arc<Replica>,
    relays: Arc<Relays>,
}

impl AgentExecutor for Executor {
    fn execute(&self, context: ExecutorContext) -> Events {
        self.relays.events_for(&context)
    }

    fn cancel(&self, context: ExecutorContext) -> Events {
        match Request::current().as_deref().map(|request| &request.kind) {
            Some(Kind::Cancel { canceled, .. })
                if let Some(Canceled { runs_elsewhere: false, owner }) = canceled.get() =>
            {
                let user = owner.as_ref().map(User::authenticated);
                self.replica.agent.cancel(ExecutorContext { user, ..context })
            }
            _ => stream::empty().boxed(),
        }
    }
}

/// Outside a request, the SDK is following a relay, whose events are already stored.
struct Tasks(Arc<Replica>);

impl Tasks {
    fn scoped(&self) -> SqlTaskStore {
        Request::current().map_or_else(|| self.0.store.clone(), |request| request.store.clone())
    }
}

#[async_trait]
impl TaskStore for Tasks {
    async fn create(&self, task: Task) -> Result<TaskVersion, A2AError> {
        let created = match Request::current().as_deref().map(|request| &request.kind) {
            Some(Kind::Send { .. }) => None,
            Some(Kind::Relayed { created, .. }) => created.lock().take(),
            // The SDK is trying to bring back a task that was deleted.
            _ => return Err(A2AError::task_not_found(&task.id)),
        };
        if let Some(created) = created {
            created.until_accepted(task).await?;
        }
        Ok(1)
    }

    async fn update(&self, task: Task) -> Result<TaskVersion, A2AError> {
        let Some(request) = Request::current() else {
            return Ok(0);
        };
        request.store.update(task).await
    }

    async fn get(&self, task_id: &str) -> Result<Option<Task>, A2AError> {
        match Request::current().as_deref().map(|request| &request.kind) {
            Some(Kind::Send { has_push_config: false, has_passed, .. }) => {
                return Err(pass(has_passed));
            }
            // The SDK has just made this id up.
            Some(Kind::Send { continues: false, .. }) => return Ok(None),
            Some(Kind::Relayed { continues: true, .. }) => {
                relay::until_free(&self.0, task_id).await
            }
            _ => {}
        }
        Ok(self.scoped().peek(task_id).await?)
    }

    async fn list(&self, request: &ListTasksRequest) -> Result<ListTasksResponse, A2AError> {
        self.scoped().list(request).await
    }

    async fn begin_cancel(&self, task_id: &str) -> Result<Task, A2AError> {
        let request = Request::current();
        let Some(Request { store, kind: Kind::Cancel { metadata, canceled } }) = request.as_deref()
        else {
            return self.scoped().begin_cancel(task_id).await;
        };
        let own_tokens = self.0.tokens_for(task_id);
        let metadata = metadata.as_ref().map(to_json).transpose()?;
        let cancel =
            Op::Cancel(CancelRequest { reason: None, metadata, own_tokens: own_tokens.clone() });
        let outcome = store.submit("cancel", self.0.write(store, task_id, cancel)).await?;
        self.0.poke(task_id);
        store.note_returned(&outcome);
        canceled.get_or_init(|| Canceled {
            runs_elsewhere: outcome.previous_lease.is_some_and(|it| !own_tokens.contains(&it)),
            owner: outcome.row().and_then(|row| row.owner.clone()),
        });
        Ok(outcome.into_task(task_id)?)
    }
}

struct PushConfigs {
    replica: Arc<Replica>,
    _count: Arc<()>,
}

impl PushConfigs {
    fn scoped(&self) -> Result<SqlTaskStore, A2AError> {
        let request = Request::current().filter(|_| self.replica.outbox.is_some());
        Ok(request.ok_or_else(A2AError::push_notification_not_supported)?.store.clone())
    }
}

#[async_trait]
impl PushConfigStore for PushConfigs {
    async fn save(
        &self,
        mut config: TaskPushNotificationConfig,
    ) -> Result<TaskPushNotificationConfig, A2AError> {
        let store = self.scoped()?;
        if let Some(Kind::Send { has_passed, .. }) = Request::current().as_ref().map(|it| &it.kind)
        {
            return Err(pass(has_passed));
        }
        let row = store.push_configs().row_to_deliver(&mut config, false).await?;
        let write = self.replica.write(&store, &config.task_id, Op::Push(PushEdit::Save(row)));
        store.submit("save_push_config", write).await?;
        self.replica.poke(&config.task_id);
        Ok(config)
    }

    async fn get(
        &self,
        task_id: &str,
        config_id: &str,
    ) -> Result<TaskPushNotificationConfig, A2AError> {
        self.scoped()?.push_configs().get(task_id, config_id).await
    }

    async fn list(&self, task_id: &str) -> Result<Vec<TaskPushNotificationConfig>, A2AError> {
        // The outbox announces a cancel, so the SDK is shown no webhook to call.
        if Request::current().is_some_and(|it| matches!(it.kind, Kind::Cancel { .. })) {
            return Ok(Vec::new());
        }
        self.scoped()?.push_configs().list(task_id).await
    }

    async fn delete(&self, task_id: &str, config_id: &str) -> Result<(), A2AError> {
        self.scoped()?.push_configs().delete(task_id, config_id).await
    }

    async fn delete_all(&self, task_id: &str) -> Result<(), A2AError> {
        self.scoped()?.push_configs().delete_all(task_id).await
    }
}
