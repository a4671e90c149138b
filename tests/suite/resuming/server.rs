//! A replica in the test's own process, with a puppet for its agent.

use std::sync::Arc;
use std::time::Duration;

use a2a::*;
use a2a_server::{ExecutorContext, HttpPushSenderConfig};
use a2a_sql_store::{REASON_KEY, ReplicaHandler, ReplicaHandlerBuilder, RunContext, SqlTaskStore};
use serde_json::json;
use tokio::sync::mpsc;

use super::puppet::{Call, Puppet};
use crate::support::wire::*;
use crate::support::*;

pub const SHORT_LEASE: Duration = Duration::from_secs(2);

pub struct Server {
    pub handler: Arc<ReplicaHandler>,
    pub store: SqlTaskStore,
    pub client: Client,
    calls: mpsc::UnboundedReceiver<Call>,
    cancels: mpsc::UnboundedReceiver<(ExecutorContext, RunContext)>,
}

pub fn with_webhooks(builder: ReplicaHandlerBuilder) -> ReplicaHandlerBuilder {
    builder.push_notifications(HttpPushSenderConfig { validate_urls: false, ..Default::default() })
}

impl Server {
    /// Its lease outlasts the test, so nothing that happens to its runs is due to an expiry.
    pub async fn start(db: &Db) -> Self {
        Self::with(db, |it| it).await
    }

    /// One that soon recovers the runs of others, and whose own are soon recovered.
    pub async fn short_lived(db: &Db) -> Self {
        Self::with(db, |it| it.lease(SHORT_LEASE)).await
    }

    pub async fn with(
        db: &Db,
        configure: impl FnOnce(ReplicaHandlerBuilder) -> ReplicaHandlerBuilder,
    ) -> Self {
        Self::on(db.store().await, configure).await
    }

    pub async fn on(
        store: SqlTaskStore,
        configure: impl FnOnce(ReplicaHandlerBuilder) -> ReplicaHandlerBuilder,
    ) -> Self {
        let (calls, cancels) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let puppet = Puppet { calls: calls.0, cancels: cancels.0 };
        let builder = ReplicaHandler::durable_builder(puppet, store.clone()).lease(60 * PATIENCE);
        let handler = Arc::new(configure(with_webhooks(builder)).build());
        let url = serve(a2a_server::jsonrpc::jsonrpc_router(handler.clone())).await;
        let client = Client::new(&url, None);
        Self { handler, store, client, calls: calls.1, cancels: cancels.1 }
    }

    pub async fn next_call(&mut self) -> Call {
        soon(self.calls.recv()).await.unwrap()
    }

    pub async fn next_cancel(&mut self) -> ExecutorContext {
        soon(self.cancels.recv()).await.unwrap().0
    }

    /// Waits for the agent to be told that this task has ended.
    pub async fn assert_told(&mut self, id: &str, checkpoint: Option<&str>) -> ExecutorContext {
        let (context, run) = soon(self.cancels.recv()).await.unwrap();
        let saved: Option<String> = run.checkpoint().unwrap();
        assert_eq!((&*context.task_id, saved.as_deref()), (id, checkpoint));
        context
    }

    pub fn is_uncalled(&self) -> bool {
        self.calls.is_empty() && self.cancels.is_empty()
    }

    /// Streams a message. Returns the agent's call, which has yielded nothing, and the sender's events.
    pub async fn send(&mut self, request: SendMessageRequest) -> (Call, Events) {
        let events = a2a_server::RequestHandler::send_streaming_message(
            &*self.handler,
            &Default::default(),
            request,
        )
        .await;
        let events = events.unwrap();
        (self.next_call().await, events)
    }

    /// Starts a task, and leaves its agent WORKING.
    pub async fn work(&mut self, text: &str) -> Call {
        let (call, _) = self.send(say(text)).await;
        call.status(TaskState::Working).await;
        call
    }

    /// Runs a turn that ends with a question, and returns the task's id.
    pub async fn ask(&mut self) -> String {
        let (call, events) = self.send(say("first")).await;
        call.status(TaskState::InputRequired).await;
        let id = call.id().to_owned();
        drop(call);
        assert_eq!(ending(events).await, Some(TaskState::InputRequired));
        id
    }

    /// Sends a message that has to wait for room.
    pub async fn queue(&self, request: SendMessageRequest) -> Result<Task, A2AError> {
        let configuration = from_json(json!({"returnImmediately": true}));
        self.client.send(SendMessageRequest { configuration, ..request }).await
    }

    pub async fn task(&self, id: &str) -> Task {
        stored(&self.store, id).await
    }

    pub async fn shut_down(&self) {
        soon(self.handler.shutdown(Duration::ZERO)).await;
    }

    /// To the database this is a crash: the replica writes nothing more.
    pub async fn crash(self) {
        self.store.close().await;
    }

    /// Waits for the task to end, and returns its state.
    pub async fn ending(&self, id: &str) -> TaskState {
        eventually("it ends", async || self.task(id).await.status.state.is_terminal()).await;
        self.task(id).await.status.state
    }

    /// Waits for the task to fail, and returns its reason.
    pub async fn failure(&self, id: &str) -> Option<String> {
        reason(&self.client.wait_for_state(id, TaskState::Failed).await.status)
    }
}

pub fn reason(status: &TaskStatus) -> Option<String> {
    let message = status.message.as_ref().unwrap();
    assert!(message.text().is_some_and(|text| !text.is_empty()));
    Some(message.metadata.as_ref()?.get(REASON_KEY)?.as_str()?.to_owned())
}

pub fn history(task: &Task) -> Vec<&str> {
    task.history.iter().flatten().filter_map(Message::text).collect()
}
