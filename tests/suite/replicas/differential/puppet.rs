//! An agent that follows the script it is handed, in step with the test, and notes what it is given.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use a2a::*;
use a2a_server::{AgentExecutor, ExecutorContext, InMemoryTaskStore, TaskStore};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot, watch};

use super::Difference::{self, *};
use super::cases::{Act, Mode};
use crate::support::wire::{Events, state_of};
use crate::support::*;

/// The only time that a script sets. Any other was read from the clock.
pub const SCRIPTED_TIME: &str = "2001-02-03T04:05:06.123456789Z";

/// What the agent needs for one turn.
pub struct Cue {
    pub script: Vec<Act>,
    pub mode: Mode,
    pub has_replied: watch::Receiver<bool>,
    /// Each pause sends the count of events before it, and a way to end it. The channel closes when the
    /// agent's stream is dropped.
    pub pauses: mpsc::UnboundedSender<(usize, oneshot::Sender<()>)>,
    pub amends: Option<Amends>,
}

/// Makes the SDK's side of one turn do what ours does.
#[derive(Clone)]
pub struct Amends {
    pub tasks: Arc<InMemoryTaskStore>,
    pub differences: Vec<Difference>,
    pub is_canceled: Arc<AtomicBool>,
    pub reply: Arc<Mutex<Option<(String, Message)>>>,
}

#[derive(Default)]
pub struct Notes {
    pub cue: Option<Cue>,
    pub cancel_script: Vec<Act>,
    pub task_id: Option<String>,
    pub seen: Vec<Value>,
}

#[derive(Clone, Default)]
pub struct Puppet(Arc<Mutex<Notes>>);

impl Puppet {
    pub fn notes(&self) -> std::sync::MutexGuard<'_, Notes> {
        self.0.lock().unwrap()
    }

    fn note(&self, call: &str, context: &ExecutorContext) {
        self.notes().seen.push(json!({call: {
            "message": context.message,
            "taskId": context.task_id,
            "storedTask": context.stored_task,
            "contextId": context.context_id,
            "metadata": context.metadata,
            "user": context.user.as_ref().map(|user| &user.name),
            "params": context.service_params,
            "tenant": context.tenant,
        }}));
    }
}

impl AgentExecutor for Puppet {
    fn execute(&self, context: ExecutorContext) -> Events {
        self.note("execute", &context);
        self.notes().task_id = Some(context.task_id.clone());
        let Cue { script, mode, mut has_replied, pauses, amends } =
            self.notes().cue.take().unwrap();
        let (puppet, is_alive) = (self.clone(), pauses.clone());
        let events = async_stream::stream! {
            let amends = |difference| amends.as_ref().filter(|it| it.differences.contains(&difference));
            if let Some(amends) = amends(AnAnswerIsStoredAtOnce) {
                amends.store_answer(&context).await;
            }
            let mut is_first = true;
            for (n, act) in script.iter().enumerate() {
                let item = match act {
                    Act::Pause => {
                        let (resume, resumed) = oneshot::channel();
                        let events = script[..n].iter().filter(|act| **act != Act::Pause).count();
                        pauses.send((events, resume)).unwrap();
                        let _ = resumed.await;
                        if amends(ACancelDropsTheAgent).is_some_and(|it| it.is_canceled.load(SeqCst)) {
                            return;
                        }
                        puppet.notes().seen.push(json!({"resumed": n}));
                        continue;
                    }
                    Act::Stray if amends(AnEventForAnotherTaskIsRefused).is_some() => {
                        Err(A2AError::invalid_agent_response())
                    }
                    act => perform(act, n, &context),
                };
                let ends_reply = match (&item, mode) {
                    (Ok(StreamResponse::Message(reply)), _) => {
                        if let Some(amends) = amends(ABareReplyIsStored).filter(|_| is_first) {
                            amends.accept_reply(&context, reply).await;
                        }
                        true
                    }
                    (Ok(event), Mode::Blocking) => state_of(event) == Some(TaskState::AuthRequired),
                    _ => false,
                };
                is_first = false;
                yield item;
                // An early reply reads the store, so it would race with the next event.
                if ends_reply {
                    let _ = has_replied.wait_for(|it| *it).await;
                }
                puppet.notes().seen.push(json!({"polledAfter": n}));
            }
        };
        events.inspect(move |_| _ = &is_alive).boxed()
    }

    fn cancel(&self, context: ExecutorContext) -> Events {
        self.note("cancel", &context);
        let script = std::mem::take(&mut self.notes().cancel_script);
        stream::iter(script).enumerate().map(move |(n, act)| perform(&act, n, &context)).boxed()
    }
}

impl Amends {
    async fn edit(&self, id: &str, edit: impl FnOnce(&mut Task)) {
        let mut task = self.tasks.get(id).await.unwrap().unwrap();
        edit(&mut task);
        self.tasks.update(task).await.unwrap();
    }

    async fn store_answer(&self, context: &ExecutorContext) {
        let Some(answer) = context.message.clone().filter(|it| it.task_id.is_some()) else {
            return;
        };
        self.edit(&context.task_id, |task| {
            let question = task.status.message.clone();
            let question = question.filter(|it| !task.message_ids().contains(&&*it.message_id));
            task.history.get_or_insert_default().extend(question.into_iter().chain([answer]));
        })
        .await;
    }

    async fn accept_reply(&self, context: &ExecutorContext, reply: &Message) {
        *self.reply.lock().unwrap() = Some((context.task_id.clone(), reply.clone()));
        if context.message.as_ref().is_some_and(|it| it.task_id.is_none()) {
            self.edit(&context.task_id, |task| task.status.state = TaskState::Completed).await;
        }
    }

    /// Call it after the turn, since the SDK's copy of the task lacks the reply.
    pub async fn store_reply(&self) {
        let reply = self.reply.lock().unwrap().take();
        if let Some((id, reply)) = reply {
            self.edit(&id, |task| task.history.get_or_insert_default().push(reply)).await;
        }
    }
}

/// `n` tells one act's text from another's.
fn perform(act: &Act, n: usize, context: &ExecutorContext) -> Result<StreamResponse, A2AError> {
    let (task_id, context_id) = context.task_info();
    let metadata = |key: Option<u8>| key.map(|key| [(format!("key {key}"), json!(n))].into());
    let from_agent = |id: &str| Message {
        role: Role::Agent,
        task_id: Some(task_id.clone()),
        context_id: Some(context_id.clone()),
        ..message(id)
    };
    let numbered =
        |id: u8, parts| artifact(&id.to_string(), vec![Part::text(n.to_string()); parts]);
    Ok(match act.clone() {
        Act::Status { state, message_id, has_time } => {
            let status = TaskStatus {
                state,
                message: message_id.map(|id| from_agent(&format!("question {id}"))),
                timestamp: has_time.then(|| time(SCRIPTED_TIME)),
            };
            let metadata = metadata(message_id);
            StreamResponse::StatusUpdate(TaskStatusUpdateEvent {
                task_id,
                context_id,
                status,
                metadata,
            })
        }
        Act::Chunk { artifact_id, append, parts, metadata_key } => {
            StreamResponse::ArtifactUpdate(TaskArtifactUpdateEvent {
                task_id,
                context_id,
                artifact: Artifact {
                    name: Some(format!("name {n}")),
                    metadata: metadata(metadata_key),
                    ..numbered(artifact_id, parts)
                },
                append,
                last_chunk: (parts == 2).then_some(true),
                metadata: metadata(metadata_key),
            })
        }
        Act::Task { state, is_blank, artifact_ids, metadata_key } => {
            // Only the SDK would lose an answer that the given history lacks.
            let has_message = |task: &Task| {
                task.history.as_ref().and_then(|it| it.last()) == context.message.as_ref()
            };
            let given = context.stored_task.clone().filter(|it| !is_blank && has_message(it));
            let mut task = given.unwrap_or_else(|| working(&task_id).in_context(&context_id));
            (task.status, task.metadata) = (status(state), metadata(metadata_key));
            // What is absent would be erased by the SDK, and kept by ours.
            task.metadata.get_or_insert_default();
            task.history.get_or_insert_default();
            task.artifacts.get_or_insert_default();
            for id in artifact_ids {
                task.artifacts.get_or_insert_default().push(numbered(id, 1));
            }
            StreamResponse::Task(task)
        }
        Act::Reply => StreamResponse::Message(from_agent("reply")),
        Act::Stray => StreamResponse::StatusUpdate(TaskStatusUpdateEvent {
            task_id: "another".to_owned(),
            context_id,
            status: status(TaskState::Working),
            metadata: None,
        }),
        Act::Fail if n.is_multiple_of(2) => return Err(A2AError::internal("a secret")),
        Act::Fail => return Err(A2AError::content_type_not_supported()),
        Act::Pause => unreachable!("a pause is not an event"),
    })
}
