//! A webhook receiver on loopback, which misbehaves on request.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use a2a::{SendMessageRequest, StreamResponse, TaskPushNotificationConfig, TaskState};
use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use serde_json::json;
use tokio::net::TcpSocket;
use tokio::sync::watch;

use crate::support::wire::say;
use crate::support::*;

#[derive(Clone, PartialEq)]
pub enum Behaviour {
    Up,
    /// Answers 503.
    Down,
    /// Answers 503 to every third request.
    Flapping,
    /// Takes this many milliseconds.
    Slow(u64),
    /// Answers once it is given another behaviour.
    Holding,
    /// Never answers the payload with this summary.
    HangingAt(&'static str),
    /// Answers this status.
    Answering(u16),
    /// Answers this status to a body that is longer than so many bytes.
    RefusingOver(u16, usize),
    /// Answers this status with this `Location`, except at the path `/moved`.
    Redirecting(u16, String),
    /// Answers this status with this `Retry-After`.
    Throttling(u16, String),
    /// Accepts the payload, and answers 200 with a body that never ends.
    Endless,
    /// Accepts the payload with this summary, and answers 503 all the same.
    LosingAnswersAt(&'static str),
}

/// A request that the receiver has got.
#[derive(Clone, Debug)]
pub struct Payload {
    pub event: StreamResponse,
    pub headers: HeaderMap,
    pub uri: Uri,
    pub body: String,
}

impl Payload {
    pub fn version(&self) -> u64 {
        let json = json!(self.event);
        let inner = json.as_object().unwrap().values().next().unwrap();
        inner["metadata"]["a2a-sql-store/version"].as_u64().expect("a version")
    }
}

/// A state's name, the texts of a chunk's parts, `reply`, or `snapshot` and a state's name.
pub fn summary(event: &StreamResponse) -> String {
    let name = |state: &TaskState| format!("{state:?}").to_lowercase();
    match event {
        StreamResponse::Task(task) => format!("snapshot-{}", name(&task.status.state)),
        StreamResponse::StatusUpdate(update) => name(&update.status.state),
        StreamResponse::ArtifactUpdate(it) => {
            Vec::from_iter(it.artifact.parts.iter().map(|part| part.as_text().unwrap())).join(" ")
        }
        StreamResponse::Message(_) => "reply".to_owned(),
    }
}

/// The summaries of a whole run with this many chunks.
pub fn whole_run(chunks: u64) -> String {
    format!("working {}completed", String::from_iter((1..=chunks).map(|n| format!("{n} "))))
}

struct Shared {
    behaviour: watch::Sender<Behaviour>,
    accepted: Mutex<Vec<Payload>>,
    requests: Mutex<Vec<Payload>>,
}

pub struct Receiver {
    pub url: String,
    shared: Arc<Shared>,
    socket: Option<TcpSocket>,
}

impl Receiver {
    pub fn start(behaviour: Behaviour) -> Self {
        let mut receiver = Self::refusing();
        receiver.set(behaviour);
        receiver.listen();
        receiver
    }

    /// It holds its port, but refuses connections until [`Self::listen`].
    pub fn refusing() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let url = format!("http://{}/secret-path", socket.local_addr().unwrap());
        let (accepted, requests) = Default::default();
        let shared = Shared { behaviour: watch::Sender::new(Behaviour::Up), accepted, requests };
        Self { url, shared: Arc::new(shared), socket: Some(socket) }
    }

    pub fn listen(&mut self) {
        let listener = self.socket.take().unwrap().listen(1024).unwrap();
        let routes = Router::new().fallback(receive).with_state(self.shared.clone());
        tokio::spawn(axum::serve(listener, routes).into_future());
    }

    pub fn set(&self, behaviour: Behaviour) {
        self.shared.behaviour.send_replace(behaviour);
    }

    /// It has no id.
    pub fn config(&self, task_id: &str) -> TaskPushNotificationConfig {
        TaskPushNotificationConfig { url: self.url.clone(), id: None, ..push_config(task_id, "") }
    }

    /// `request`, with this receiver's config inline.
    pub fn on(&self, request: SendMessageRequest) -> SendMessageRequest {
        let configuration = from_json(json!({"taskPushNotificationConfig": self.config("")}));
        SendMessageRequest { configuration, ..request }
    }

    pub fn with(&self, script: &str) -> SendMessageRequest {
        self.on(say(script))
    }

    /// How many requests have begun, accepted or not.
    pub fn requests(&self) -> usize {
        self.shared.requests.lock().unwrap().len()
    }

    /// Those requests.
    pub fn offered(&self) -> Vec<Payload> {
        self.shared.requests.lock().unwrap().clone()
    }

    pub async fn until_requests(&self, count: usize) {
        eventually(&format!("{count} requests"), async || self.requests() >= count).await;
    }

    pub fn payloads(&self) -> Vec<Payload> {
        self.shared.accepted.lock().unwrap().clone()
    }

    /// The summaries of all that it has accepted.
    pub fn heard(&self) -> String {
        Vec::from_iter(self.payloads().iter().map(|it| summary(&it.event))).join(" ")
    }

    /// What it keeps, if it drops each payload whose version is not above the last, as the manual says.
    pub fn payloads_without_copies(&self) -> Vec<Payload> {
        let (mut payloads, mut last) = (self.payloads(), 0);
        payloads.retain(|it| {
            let is_new = it.version() > last;
            last = last.max(it.version());
            is_new
        });
        payloads
    }

    pub fn heard_without_copies(&self) -> String {
        Vec::from_iter(self.payloads_without_copies().iter().map(|it| summary(&it.event))).join(" ")
    }

    /// The chunks that it holds, if it also lets each snapshot replace what came before.
    pub fn assembled(&self) -> Vec<u64> {
        let mut chunks = Vec::new();
        for Payload { event, .. } in self.payloads_without_copies() {
            match &event {
                StreamResponse::Task(task) => {
                    chunks = Vec::from_iter(task.chunks().into_iter().map(String::from))
                }
                StreamResponse::ArtifactUpdate(_) => {
                    chunks.extend(summary(&event).split(' ').map(String::from))
                }
                _ => {}
            }
        }
        chunks.iter().map(|it| it.parse().unwrap()).collect()
    }

    /// Returns all that it has heard by then.
    pub async fn until(&self, last: &str) -> String {
        eventually(last, async || self.heard().ends_with(last)).await;
        self.heard()
    }
}

async fn receive(
    State(shared): State<Arc<Shared>>,
    uri: Uri,
    headers: HeaderMap,
    body: String,
) -> Response {
    let payload = Payload { event: serde_json::from_str(&body).unwrap(), headers, uri, body };
    // A test that sees this request counted can no longer change how it is treated.
    let mut changes = shared.behaviour.subscribe();
    let mut behaviour = changes.borrow().clone();
    let number = {
        let mut requests = shared.requests.lock().unwrap();
        requests.push(payload.clone());
        requests.len()
    };
    if behaviour == Behaviour::Holding {
        behaviour = changes.wait_for(|it| *it != Behaviour::Holding).await.unwrap().clone();
    }
    let status = |code| StatusCode::from_u16(code).unwrap();
    let answer = match behaviour {
        Behaviour::Down => return status(503).into_response(),
        Behaviour::Flapping if number % 3 == 0 => return status(503).into_response(),
        Behaviour::Answering(code) => return status(code).into_response(),
        Behaviour::RefusingOver(code, bytes) if payload.body.len() > bytes => {
            return status(code).into_response();
        }
        Behaviour::Redirecting(code, url) if payload.uri.path() != "/moved" => {
            return (status(code), [(header::LOCATION, url)]).into_response();
        }
        Behaviour::Throttling(code, until) => {
            return (status(code), [(header::RETRY_AFTER, until)]).into_response();
        }
        Behaviour::HangingAt(at) if at == summary(&payload.event) => std::future::pending().await,
        Behaviour::Slow(milliseconds) => {
            pause(milliseconds).await;
            status(200).into_response()
        }
        Behaviour::Endless => {
            let chunks = futures::stream::repeat(Ok::<_, Infallible>(&[0; 4096][..]));
            Body::from_stream(chunks).into_response()
        }
        Behaviour::LosingAnswersAt(at) if at == summary(&payload.event) => {
            status(503).into_response()
        }
        _ => status(200).into_response(),
    };
    shared.accepted.lock().unwrap().push(payload);
    answer
}
