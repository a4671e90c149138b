//! Plays a case on one handler, and writes down all that can be seen of it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use a2a::*;
use a2a_server::task_store::TaskVersion;
use a2a_server::{
    DefaultRequestHandler, HttpPushSender, InMemoryPushConfigStore, InMemoryTaskStore,
    RequestHandler, ServiceParams, TaskStore,
};
use a2a_sql_store::{REASON_KEY, ReplicaHandler, SqlTaskStore};
use async_trait::async_trait;
use futures::StreamExt;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;

use super::Difference::{self, *};
use super::cases::{Act, Mode, Request, Step, Target};
use super::puppet::{Amends, Cue, Puppet, SCRIPTED_TIME};
use crate::replicas::receiver::{Receiver, local_sender};
use crate::support::*;

#[derive(Clone, Copy)]
pub enum Push {
    Off,
    On,
}

pub struct Side {
    handler: Arc<dyn RequestHandler>,
    puppet: Puppet,
    tasks: Tasks,
    webhook: Receiver,
}

enum Tasks {
    Sdk(Arc<InMemoryTaskStore>),
    Ours(SqlTaskStore),
}

impl Side {
    pub async fn sdk(push: Push) -> Self {
        let (puppet, tasks) = (Puppet::default(), Arc::new(InMemoryTaskStore::new()));
        let mut handler = DefaultRequestHandler::new(puppet.clone(), Shared(tasks.clone()));
        if let Push::On = push {
            let sender = HttpPushSender::new(Some(local_sender()));
            handler = handler.with_push_notifications(InMemoryPushConfigStore::new(), sender);
        }
        let webhook = Receiver::start(None).await;
        Self { handler: Arc::new(handler), puppet, tasks: Tasks::Sdk(tasks), webhook }
    }

    pub async fn ours(push: Push, store: SqlTaskStore) -> Self {
        let puppet = Puppet::default();
        let builder = ReplicaHandler::builder(puppet.clone(), store.clone());
        let handler = match push {
            Push::Off => builder.build(),
            Push::On => builder.push_notifications(local_sender()).build(),
        };
        let webhook = Receiver::start(None).await;
        Self { handler: Arc::new(handler), puppet, tasks: Tasks::Ours(store), webhook }
    }

    /// One line for each thing seen, without the ids and times that differ by chance.
    pub async fn play(&self, case: &[Step], differences: &[Difference]) -> Vec<String> {
        *self.puppet.notes() = Default::default();
        let other_tasks = self.task_count().await;
        let mut play = Play { side: self, differences, open: None, other_tasks, seen: Vec::new() };
        for (n, step) in case.iter().enumerate() {
            play.step(n, step).await;
            play.look().await;
        }
        play.finish_turn().await;
        play.look().await;
        if differences.contains(&AFailureHasAReason) {
            play.seen.iter_mut().for_each(hide_reason);
        }
        let mut ids = Vec::new();
        Vec::from_iter(play.seen.into_iter().map(|it| without_ids(&exactly(&steady(it)), &mut ids)))
    }

    async fn task_count(&self) -> i32 {
        let page =
            self.handler.list_tasks(&Default::default(), from_json(json!({"pageSize": 1}))).await;
        page.unwrap().total_size
    }
}

struct Play<'a> {
    side: &'a Side,
    differences: &'a [Difference],
    /// A turn whose agent has paused.
    open: Option<Turn>,
    /// How many stored tasks do not count as this case's.
    other_tasks: i32,
    seen: Vec<Value>,
}

struct Turn {
    is_new: bool,
    sender: JoinHandle<Value>,
    /// The version that our store had before the message.
    prior_version: u64,
    pauses: mpsc::UnboundedReceiver<(usize, oneshot::Sender<()>)>,
    resume: Option<oneshot::Sender<()>>,
    amends: Option<Amends>,
}

impl Play<'_> {
    async fn step(&mut self, n: usize, step: &Step) {
        let (handler, params) = (&self.side.handler, ServiceParams::default());
        match step {
            Step::Send(request) => self.send(n, request).await,
            Step::Cancel { target, has_metadata, script } => {
                self.cancel(*target, *has_metadata, script).await
            }
            Step::Get { target, history_length } => {
                let request = json!({"id": self.id(*target), "historyLength": history_length});
                let task = handler.get_task(&params, from_json(request)).await;
                self.seen.push(json!({"got": shown(task)}));
            }
            Step::Subscribe(target) => {
                let request = from_json(json!({"id": self.id(*target)}));
                let first = async {
                    handler.subscribe_to_task(&params, request).await?.next().await.unwrap()
                };
                self.seen.push(json!({"subscribed": shown(soon(first).await)}));
            }
            Step::Resume => self.resume().await,
        }
    }

    fn id(&self, target: Target) -> String {
        let current = self.side.puppet.notes().task_id.clone();
        current.filter(|_| target == Target::Current).unwrap_or_else(|| "unknown".to_owned())
    }

    async fn look(&mut self) {
        let Side { handler, puppet, .. } = self.side;
        let request = from_json(json!({"id": self.id(Target::Current)}));
        let task = handler.get_task(&Default::default(), request).await;
        let task_count = self.side.task_count().await - self.other_tasks;
        self.seen.extend([
            json!({"agent": std::mem::take(&mut puppet.notes().seen)}),
            json!({"stored": shown(task), "taskCount": task_count}),
        ]);
    }

    async fn send(&mut self, n: usize, request: &Request) {
        if request.target == Target::New {
            self.finish_turn().await;
        }
        let amends = match &self.side.tasks {
            Tasks::Ours(_) => None,
            Tasks::Sdk(tasks) => Some(Amends {
                tasks: tasks.clone(),
                differences: self.differences.to_vec(),
                is_canceled: Arc::default(),
                reply: Arc::default(),
            }),
        };
        let ((replied, has_replied), (pause, pauses)) =
            (watch::channel(false), mpsc::unbounded_channel());
        let (script, mode) = (request.script.clone(), request.mode);
        let cue = Cue { script, mode, has_replied, pauses: pause, amends: amends.clone() };
        self.side.puppet.notes().cue = Some(cue);

        let (handler, puppet) = (self.side.handler.clone(), self.side.puppet.clone());
        let (params, send) = (params(request.has_extras), self.message(n, request));
        let is_new = request.target == Target::New;
        let prior_version = self.our_version(request.target).await.unwrap_or(0);
        let hides_opening = amends.is_none() && self.differences.contains(&AStreamOpensWithTheTask);
        let sender = tokio::spawn(async move {
            let reply = match mode {
                Mode::Streaming => match handler.send_streaming_message(&params, send).await {
                    Ok(events) => {
                        let mut events: Vec<_> = events.map(shown).collect().await;
                        // The agent's own tasks have metadata, and it begins no answer with one.
                        let first = events.first().and_then(|event| event.get("task"));
                        if hides_opening
                            && first.is_some_and(|it| !is_new || it.get("metadata").is_none())
                        {
                            events.remove(0);
                        }
                        json!({"events": events})
                    }
                    Err(error) => shown(Err::<(), _>(error)),
                },
                _ => shown(handler.send_message(&params, send).await),
            };
            // The cue is still there if the message was refused.
            puppet.notes().cue = None;
            replied.send_replace(true);
            reply
        });
        self.follow(Turn { is_new, prior_version, sender, pauses, resume: None, amends }).await;
    }

    async fn our_version(&self, target: Target) -> Option<u64> {
        let Tasks::Ours(store) = &self.side.tasks else {
            return None;
        };
        store.record(&self.id(target)).await.unwrap().map(|record| record.stored.version)
    }

    fn message(&self, n: usize, request: &Request) -> SendMessageRequest {
        let message = Message {
            role: request.role.clone(),
            task_id: (request.target != Target::New).then(|| self.id(request.target)),
            context_id: request.context_id.map(String::from),
            ..message(&format!("message {n}"))
        };
        let configuration = SendMessageConfiguration {
            accepted_output_modes: None,
            task_push_notification_config: request
                .has_push_config
                .then(|| self.side.webhook.config("")),
            history_length: request.history_length,
            return_immediately: None,
        };
        SendMessageRequest {
            message,
            configuration: Some(configuration),
            metadata: request.has_extras.then(|| from_json(json!({"step": n}))),
            tenant: request.has_extras.then(|| "tenant".to_owned()),
        }
    }

    /// Waits until the agent pauses, or until the turn is over and its sender has its reply.
    async fn follow(&mut self, mut turn: Turn) {
        if let Some((events, resume)) = soon(turn.pauses.recv()).await {
            // Ours polls the agent before its events are committed.
            let version = turn.prior_version + 1 + events as u64;
            let is_stored =
                async || self.our_version(Target::Current).await.is_none_or(|it| it == version);
            eventually("the events before a pause are stored", is_stored).await;
            let other = self.open.replace(Turn { resume: Some(resume), ..turn });
            return assert!(other.is_none(), "two turns run at once");
        }
        let reply = soon(turn.sender).await.unwrap();
        if let Some(amends) = turn.amends {
            amends.store_reply().await;
        }
        match &self.side.tasks {
            Tasks::Ours(store) if self.open.is_none() => {
                let is_over = async || store.status().await.unwrap().live_leases == 0;
                eventually("the turn ends", is_over).await;
            }
            Tasks::Sdk(_) if self.differences.contains(&ARefusedPushConfigLeavesNoTask) => {
                let is_refused = reply["error"] == error_code::PUSH_NOTIFICATION_NOT_SUPPORTED;
                self.other_tasks += i32::from(is_refused && turn.is_new);
            }
            _ => {}
        }
        self.seen.push(json!({"reply": reply}));
    }

    async fn resume(&mut self) {
        if let Some(mut turn) = self.open.take() {
            turn.resume = None;
            self.follow(turn).await;
        }
    }

    async fn finish_turn(&mut self) {
        while self.open.is_some() {
            self.resume().await;
        }
    }

    async fn cancel(&mut self, target: Target, has_extras: bool, script: &[Act]) {
        let open = self.open.take_if(|_| target == Target::Current);
        let is_silent = open.is_some() && self.differences.contains(&ACancelEndsStreamsAtOnce);
        self.side.puppet.notes().cancel_script =
            if is_silent { Vec::new() } else { script.to_vec() };
        let request = CancelTaskRequest {
            id: self.id(target),
            metadata: has_extras.then(|| from_json(json!({"why": "too slow"}))),
            tenant: has_extras.then(|| "tenant".to_owned()),
        };
        let canceled = soon(self.side.handler.cancel_task(&params(has_extras), request)).await;
        self.seen.push(json!({"canceled": shown(canceled)}));
        if let Some(mut turn) = open {
            // Ours must stop an agent that stays paused.
            if let Some(amends) = &turn.amends {
                amends.is_canceled.store(true, SeqCst);
                turn.resume = None;
            }
            self.follow(turn).await;
        }
    }
}

fn params(has_header: bool) -> ServiceParams {
    has_header.then(|| ("x-header".to_owned(), vec!["value".to_owned()])).into_iter().collect()
}

fn shown(result: Result<impl Serialize, A2AError>) -> Value {
    match result {
        Ok(value) => json!(value),
        Err(error) => {
            // The store's own errors put a task's id in quotes.
            let (message, details) =
                (error.message.replace('"', ""), format!("{:?}", error.details));
            json!({"error": error.code, "message": message, "details": details})
        }
    }
}

fn hide_reason(value: &mut Value) {
    if value["metadata"][REASON_KEY] == "agent-error" {
        value["parts"][0]["text"] = json!("Internal error");
        value.as_object_mut().unwrap().remove("metadata");
    }
    match value {
        Value::Object(fields) => fields.values_mut().for_each(hide_reason),
        Value::Array(items) => items.iter_mut().for_each(hide_reason),
        _ => {}
    }
}

/// Drops the times that were read from the clock.
fn steady(value: Value) -> Value {
    let field = |(key, value): (String, Value)| match value.as_str() {
        Some(text) if key == "timestamp" && time(text) != time(SCRIPTED_TIME) => {
            (key, json!("now"))
        }
        _ => (key, steady(value)),
    };
    match value {
        Value::Object(fields) => fields.into_iter().map(field).collect(),
        Value::Array(items) => items.into_iter().map(steady).collect(),
        other => other,
    }
}

/// Numbers each UUID by its first appearance, so that equal ids stay equal.
fn without_ids(line: &str, ids: &mut Vec<String>) -> String {
    let is_in_word = |it: char| it.is_ascii_alphanumeric() || it == '-';
    for word in line.split(|it| !is_in_word(it)) {
        if uuid::Uuid::try_parse(word).is_ok() && !ids.iter().any(|id| id == word) {
            ids.push(word.to_owned());
        }
    }
    ids.iter()
        .enumerate()
        .fold(line.to_owned(), |line, (n, id)| line.replace(id, &format!("id {n}")))
}

/// Lets the test reach the store that the SDK's handler owns.
struct Shared(Arc<InMemoryTaskStore>);

#[async_trait]
impl TaskStore for Shared {
    async fn create(&self, task: Task) -> Result<TaskVersion, A2AError> {
        self.0.create(task).await
    }

    async fn update(&self, task: Task) -> Result<TaskVersion, A2AError> {
        self.0.update(task).await
    }

    async fn get(&self, task_id: &str) -> Result<Option<Task>, A2AError> {
        self.0.get(task_id).await
    }

    async fn list(&self, request: &ListTasksRequest) -> Result<ListTasksResponse, A2AError> {
        self.0.list(request).await
    }

    async fn begin_cancel(&self, task_id: &str) -> Result<Task, A2AError> {
        self.0.begin_cancel(task_id).await
    }
}
