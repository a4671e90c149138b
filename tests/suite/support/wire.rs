//! The official client, and servers on loopback for it to talk to.

use std::sync::{Arc, Mutex};

use a2a::*;
use a2a_client::auth::AuthInterceptor;
use a2a_client::jsonrpc::JsonRpcTransport;
use a2a_client::{A2AClient, default_reqwest_client};
use axum::Router;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use serde_json::{Value, json};

use super::{Db, eventually, from_json, soon};

pub type Events = BoxStream<'static, Result<StreamResponse, A2AError>>;

/// Returns its URL.
pub async fn serve(routes: Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, routes).into_future());
    url
}

pub struct Client {
    pub sdk: A2AClient<JsonRpcTransport>,
}

impl Client {
    pub fn new(url: &str, token: Option<&str>) -> Self {
        let transport = JsonRpcTransport::new(default_reqwest_client(None).unwrap(), url.into());
        let bearer = token.map(|token| Arc::new(AuthInterceptor::bearer(token)) as _);
        Self { sdk: A2AClient::new(transport).with_interceptors(Vec::from_iter(bearer)) }
    }

    pub async fn send(&self, request: SendMessageRequest) -> Result<Task, A2AError> {
        match soon(self.sdk.send_message(&request)).await? {
            SendMessageResponse::Task(task) => Ok(task),
            SendMessageResponse::Message(message) => panic!("expected a task: {message:?}"),
        }
    }

    /// The task's id and its events, once `skip` of them have come.
    pub async fn stream(&self, request: SendMessageRequest, skip: usize) -> (String, Events) {
        let mut events = self.sdk.send_streaming_message(&request).await.unwrap();
        let mut id = None;
        for _ in 0..skip {
            id = Some(match next(&mut events).await {
                StreamResponse::Task(task) => task.id,
                StreamResponse::StatusUpdate(update) => update.task_id,
                StreamResponse::ArtifactUpdate(update) => update.task_id,
                StreamResponse::Message(message) => panic!("expected a task: {message:?}"),
            });
        }
        (id.unwrap(), events)
    }

    /// The task's id and its later events, once its first chunk has come.
    pub async fn stream_to_first_chunk(&self, request: SendMessageRequest) -> (String, Events) {
        let (id, mut events) = self.stream(request, 1).await;
        while !matches!(next(&mut events).await, StreamResponse::ArtifactUpdate(_)) {}
        (id, events)
    }

    /// The snapshot, and the events after it.
    pub async fn subscribe(&self, id: &str) -> Result<(Task, Events), A2AError> {
        let mut events = self.sdk.subscribe_to_task(&from_json(json!({"id": id}))).await?;
        match soon(events.next()).await.unwrap()? {
            StreamResponse::Task(task) => Ok((task, events)),
            other => panic!("expected a snapshot: {other:?}"),
        }
    }

    pub async fn get(&self, id: &str) -> Result<Task, A2AError> {
        self.sdk.get_task(&from_json(json!({"id": id}))).await
    }

    pub async fn cancel(&self, id: &str) -> Result<Task, A2AError> {
        self.sdk.cancel_task(&from_json(json!({"id": id}))).await
    }

    pub async fn list(&self, request: Value) -> Result<ListTasksResponse, A2AError> {
        self.sdk.list_tasks(&from_json(request)).await
    }

    pub async fn wait_for_state(&self, id: &str, state: TaskState) -> Task {
        let what = format!("{id} is {state:?}");
        eventually(&what, async || self.get(id).await.unwrap().status.state == state).await;
        self.get(id).await.unwrap()
    }
}

pub fn say(text: &str) -> SendMessageRequest {
    let message = Message::new(Role::User, vec![Part::text(text)]);
    SendMessageRequest { message, configuration: None, metadata: None, tenant: None }
}

pub fn answer(task_id: &str, text: &str) -> SendMessageRequest {
    let mut request = say(text);
    request.message.task_id = Some(task_id.to_owned());
    request
}

pub async fn next(events: &mut Events) -> StreamResponse {
    soon(events.next()).await.expect("the stream ended").unwrap()
}

pub async fn rest(events: Events) -> Vec<StreamResponse> {
    soon(events.try_collect()).await.unwrap()
}

pub fn state_of(event: &StreamResponse) -> Option<TaskState> {
    match event {
        StreamResponse::Task(task) => Some(task.status.state.clone()),
        StreamResponse::StatusUpdate(update) => Some(update.status.state.clone()),
        _ => None,
    }
}

/// The state that a stream ends on.
pub async fn ending(events: Events) -> Option<TaskState> {
    rest(events).await.last().and_then(state_of)
}

pub struct Webhook {
    url: String,
    bodies: Arc<Mutex<Vec<String>>>,
}

impl Webhook {
    pub async fn start() -> Self {
        let bodies = Arc::<Mutex<Vec<_>>>::default();
        let sink = bodies.clone();
        let receive = move |body: String| async move { sink.lock().unwrap().push(body) };
        Self { url: serve(Router::new().fallback(receive)).await, bodies }
    }

    pub fn config(&self, task_id: &str) -> TaskPushNotificationConfig {
        TaskPushNotificationConfig { url: self.url.clone(), ..super::push_config(task_id, "hook") }
    }

    fn times_heard(&self, text: &str) -> usize {
        self.bodies.lock().unwrap().iter().filter(|body| body.contains(text)).count()
    }

    pub async fn assert_hears_once(&self, db: &Db, text: &str) {
        eventually(text, async || self.times_heard(text) > 0).await;
        let first: Value = self.bodies.lock().unwrap()[0].parse().unwrap();
        let event = first.as_object().unwrap().values().next().unwrap();
        let id = event.get("taskId").unwrap_or(&event["id"]).as_str().unwrap();
        // Once the task's delivery is gone, nothing more can be sent.
        let delivery = format!("a2a_outbox WHERE task_id = '{id}'");
        eventually("the delivery ends", async || db.rows_in(&delivery).await == 0).await;
        assert_eq!(self.times_heard(text), 1, "{text}");
    }
}
