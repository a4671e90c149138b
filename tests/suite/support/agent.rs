//! An agent that does what its message says, and a replica process that serves it.

use std::sync::Arc;
use std::time::Duration;

use a2a::*;
use a2a_server::{AgentExecutor, ExecutorContext, HttpPushSenderConfig};
use a2a_sql_store::{ReplicaHandler, SqlTaskStore};
use futures::stream::{self, BoxStream, StreamExt};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::child::{self, Child, Orders, report};
use super::wire::{self, Client};
use super::{Db, artifact, from_json, pause, status};

type Events = BoxStream<'static, Result<StreamResponse, A2AError>>;

/// After WORKING, it takes each word of the message as a step, and then completes.
///
/// `chunks=N`, `burst=N` (chunks without a pause), `tokens=N` (a burst that can be merged), `large=BYTES`
/// (one chunk), `sleep=MS`, `gate` (until [`open_gate`]), `hang`, `ask`, `panic`, `stray` (an event for
/// another task) and `orphan` (a chunk for an artifact that does not exist).
/// `auth` and `input` announce AUTH_REQUIRED and INPUT_REQUIRED and go on, and `leave` ends the stream.
/// The message `reply` gets a bare message and nothing else, and `silent` never gets an event.
pub struct Scripted;

struct ReportsDrop(String);

impl Drop for ReportsDrop {
    fn drop(&mut self) {
        report(format_args!("stopped {}", self.0));
    }
}

impl AgentExecutor for Scripted {
    fn execute(&self, context: ExecutorContext) -> Events {
        let (id, context_id) = context.task_info();
        let script = context.message.as_ref().and_then(Message::text).unwrap().to_owned();
        if let Some(user) = &context.user {
            report(format_args!("runs {id} for {}", user.name));
        }
        if script == "silent" {
            report(format_args!("silent {id}"));
            return stream::pending().boxed();
        }
        if script == "reply" {
            let reply = Message::new(Role::Agent, vec![Part::text("a reply")]);
            return stream::iter([Ok(StreamResponse::Message(reply))]).boxed();
        }
        Box::pin(async_stream::stream! {
            let _guard = ReportsDrop(id.clone());
            let mut sent = 0;
            yield Ok(status_event(&id, &context_id, TaskState::Working));
            for step in script.split(' ') {
                let (verb, amount) = step.split_once('=').unwrap_or((step, "0"));
                let amount: u64 = amount.parse().unwrap();
                match verb {
                    "chunks" | "burst" => for n in 1..=amount {
                        sent += 1;
                        yield Ok(chunk_event(&id, &context_id, sent, n == amount));
                        if verb == "chunks" {
                            pause(5).await;
                        }
                    },
                    "tokens" => for _ in 0..amount {
                        sent += 1;
                        yield Ok(token_event(&id, &context_id, sent, 0));
                    },
                    "large" => {
                        sent += 1;
                        yield Ok(token_event(&id, &context_id, sent, amount as usize));
                    }
                    "gate" => while std::fs::remove_file(gate_of(&id)).is_err() {
                        pause(10).await;
                    },
                    "sleep" => pause(amount).await,
                    "hang" => std::future::pending().await,
                    "panic" => panic!("the script says so"),
                    "stray" => yield Ok(status_event("victim", &context_id, TaskState::Failed)),
                    "orphan" => yield Ok(chunk_event(&id, &context_id, 2, false)),
                    "auth" => yield Ok(status_event(&id, &context_id, TaskState::AuthRequired)),
                    "input" => yield Ok(status_event(&id, &context_id, TaskState::InputRequired)),
                    "leave" => return,
                    "ask" => {
                        yield Ok(status_event(&id, &context_id, TaskState::InputRequired));
                        return;
                    }
                    _ => {}
                }
            }
            yield Ok(status_event(&id, &context_id, TaskState::Completed));
        })
    }

    fn cancel(&self, context: ExecutorContext) -> Events {
        let (id, context_id) = context.task_info();
        let caller = context.service_params.get("authorization").map(|values| values.concat());
        let user = context.user.as_ref().map(|user| &user.name);
        report(format_args!("told {id} {}", json!({"metadata": context.metadata, "user": user})));
        report(format_args!("canceled {id} as {}", caller.unwrap_or_default()));
        stream::iter([Ok(status_event(&id, &context_id, TaskState::Canceled))]).boxed()
    }
}

/// A file, so that it works for an agent in another process.
fn gate_of(task_id: &str) -> std::path::PathBuf {
    std::env::temp_dir().join(format!("a2a-test-gate-{task_id}"))
}

/// Lets the task's agent past its next `gate`.
pub async fn open_gate(task_id: &str) {
    std::fs::write(gate_of(task_id), "").unwrap();
    super::eventually("the agent passes its gate", async || !gate_of(task_id).exists()).await;
}

pub fn status_event(id: &str, context_id: &str, state: TaskState) -> StreamResponse {
    let (task_id, context_id) = (id.to_owned(), context_id.to_owned());
    let (status, metadata) = (status(state), None);
    StreamResponse::StatusUpdate(TaskStatusUpdateEvent { task_id, context_id, status, metadata })
}

pub fn chunk_event(id: &str, context_id: &str, n: u64, is_last: bool) -> StreamResponse {
    StreamResponse::ArtifactUpdate(TaskArtifactUpdateEvent {
        task_id: id.to_owned(),
        context_id: context_id.to_owned(),
        artifact: artifact("stream", vec![Part::text(n.to_string())]),
        append: (n > 1).then_some(true),
        last_chunk: is_last.then_some(true),
        metadata: from_json(json!({"chunk": n.to_string()})),
    })
}

/// Its text is `n`, after as many zeros as fill `width`.
fn token_event(id: &str, context_id: &str, n: u64, width: usize) -> StreamResponse {
    let text = "0".repeat(width.saturating_sub(n.to_string().len())) + &n.to_string();
    StreamResponse::ArtifactUpdate(TaskArtifactUpdateEvent {
        task_id: id.to_owned(),
        context_id: context_id.to_owned(),
        artifact: artifact("stream", vec![Part::text(text)]),
        append: Some(n > 1),
        last_chunk: None,
        metadata: from_json(json!({"the": 1, "same": 2, "for": 3, "every": 4, "token": 5})),
    })
}

#[derive(Serialize, Deserialize, Clone)]
pub struct Settings {
    pub url: String,
    pub lease_ms: u64,
    pub poll_ms: Option<u64>,
    /// The bearer token is the owner's name.
    pub owners: bool,
}

impl Settings {
    pub fn on(db: &Db) -> Self {
        Self { url: db.url.clone(), lease_ms: 30_000, poll_ms: None, owners: false }
    }
}

/// The order `shutdown MS` drains the handler and ends the process.
pub(super) async fn serve(settings: Settings, mut orders: Orders) {
    let poll = settings.poll_ms.map(Duration::from_millis);
    let options = poll.into_iter().fold(SqlTaskStore::options(), |it, poll| it.poll_interval(poll));
    let mut handler =
        ReplicaHandler::builder(Scripted, options.connect(&settings.url).await.unwrap())
            .lease(Duration::from_millis(settings.lease_ms))
            .push_notifications(HttpPushSenderConfig {
                validate_urls: false,
                ..Default::default()
            });
    if settings.owners {
        handler = handler.owners(|params, _| {
            let token = params.get("authorization").and_then(|it| it[0].strip_prefix("Bearer "));
            token.map(String::from).ok_or_else(|| A2AError::invalid_request("who are you?"))
        });
    }
    let handler = Arc::new(handler.build());
    let url = wire::serve(a2a_server::jsonrpc::jsonrpc_router(handler.clone())).await;
    report(format_args!("listening {url}"));
    let order = orders.recv().await.unwrap();
    let drain_ms = order.strip_prefix("shutdown ").unwrap().parse().unwrap();
    handler.shutdown(Duration::from_millis(drain_ms)).await;
    report("shut down");
    orders.recv().await;
}

pub struct Replica {
    pub process: Child,
    pub url: String,
    pub client: Client,
}

impl Replica {
    pub async fn start(settings: &Settings) -> Self {
        let process = Child::start(child::Role::Replica(settings.clone()));
        let url = process.wait_for("listening ").await;
        Self { client: Client::new(&url, None), process, url }
    }

    pub async fn pair(settings: &Settings) -> (Self, Self) {
        tokio::join!(Self::start(settings), Self::start(settings))
    }
}
