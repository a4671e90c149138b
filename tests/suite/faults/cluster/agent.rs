//! An agent whose output says which turn wrote it, so that a stored task can be checked by itself.
//!
//! A turn is named by its message's id. All of a task's turns append to one artifact. Each chunk also
//! has its run's random mark, so a resumed run never says what the interrupted one said.

use a2a::*;
use a2a_server::ExecutorContext;
use a2a_sql_store::{DurableAgent, RunContext, Step};
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::bookings::Bookings;
use crate::support::child::report;
use crate::support::wire::Events;
use crate::support::*;

/// Starts the report that a turn has begun, or has been resumed.
pub const BEGAN: &str = "began ";

/// What a message asks of the agent. It is the message's text, as JSON.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Script {
    /// At least one. Without a number, the turn goes on until its replica is told to finish it.
    pub chunks: Option<u64>,
    /// The pause after each chunk.
    pub pause_ms: u64,
    /// Whether the turn ends on a question, or completes the task.
    pub asks: bool,
}

impl Script {
    pub const BUSY: Self = Self { chunks: None, pause_ms: 50, asks: false };
    /// After its first chunk, only its replica's heartbeat keeps the turn.
    pub const SILENT: Self = Self { pause_ms: 3_600_000, ..Self::BUSY };
    /// Long enough to be interrupted a few times.
    pub const LONG: Self = Self { chunks: Some(50), pause_ms: 30, asks: false };

    pub fn request(self, turn: &str, task_id: Option<&str>) -> SendMessageRequest {
        let mut request = wire::say(&serde_json::to_string(&self).unwrap());
        request.message.message_id = turn.to_owned();
        request.message.task_id = task_id.map(String::from);
        request
    }
}

/// A chunk's turn, and its number in that turn.
pub fn place_of(chunk: &str) -> (&str, usize) {
    let mut words = chunk.split(' ');
    (words.next().unwrap(), words.next().unwrap().parse().unwrap())
}

/// Whether a checkpoint follows the chunk.
pub fn is_checkpointed(chunk: &str) -> bool {
    place_of(chunk).1 % 6 == 2
}

/// Whether the chunk and its checkpoint commit with a row of the application's.
pub fn is_booked(chunk: &str) -> bool {
    place_of(chunk).1 % 12 == 2
}

/// Whether a `Task` event follows the chunk. It replaces the stored body between two checkpoints.
fn is_restated(chunk: &str) -> bool {
    place_of(chunk).1 % 24 == 10
}

/// A turn's last status has this message, which says how many chunks the turn wrote.
fn closing(turn: &str, chunks: usize) -> Message {
    let message = Message::new(Role::Agent, vec![Part::text(chunks.to_string())]);
    Message { message_id: format!("closes {turn}"), ..message }
}

/// The turn that a message closes, and how many chunks that turn wrote.
pub fn closed_by(message: &Message) -> Option<(&str, usize)> {
    Some((message.message_id.strip_prefix("closes ")?, message.text()?.parse().ok()?))
}

/// A task's turns, oldest first.
pub fn turns(task: &Task) -> Vec<&str> {
    let sent = task.history.iter().flatten().filter(|message| message.role == Role::User);
    sent.map(|message| message.message_id.as_str()).collect()
}

/// How many chunks the turn wrote, if the agent has closed it.
pub fn length_of(task: &Task, turn: &str) -> Option<usize> {
    let messages = task.history.iter().flatten().chain(&task.status.message);
    messages.filter_map(closed_by).find(|(closed, _)| *closed == turn).map(|(_, chunks)| chunks)
}

pub struct Agent {
    pub must_finish: watch::Receiver<bool>,
    pub bookings: Option<Bookings>,
}

impl DurableAgent for Agent {
    fn execute(
        &self,
        context: ExecutorContext,
        run: RunContext,
    ) -> BoxStream<'static, Result<Step, A2AError>> {
        let message = context.message.clone().unwrap();
        let script: Script = serde_json::from_str(message.text().unwrap()).unwrap();
        let (turn, mut must_finish) = (message.message_id.clone(), self.must_finish.clone());
        let (bookings, mark) = (self.bookings.clone(), rand::random::<u32>());
        let mut sent: usize = run.checkpoint().unwrap().unwrap_or(0);
        let shown = context.stored_task.as_ref().map(Task::chunks).unwrap_or_default();
        let mut said = Vec::from_iter(shown.iter().copied().map(Part::text));
        let own = shown.iter().filter(|chunk| place_of(chunk).0 == turn).count();
        assert_eq!(own, sent, "{turn} was not shown its task as it was at the checkpoint");
        let is_answer = shown.len() > own;
        report(format_args!("{BEGAN}{turn}"));
        Box::pin(async_stream::stream! {
            if sent == 0 {
                yield Ok(status_event(&context, status(TaskState::Working)).into());
            }
            while script.chunks != Some(sent as u64) {
                sent += 1;
                let chunk = format!("{turn} {sent} {mark:x}");
                let event = |text: &str| chunk_event(&context, text, is_answer || sent > 1);
                if let Some(bookings) = bookings.as_ref().filter(|_| is_booked(&chunk)) {
                    if rand::random_bool(0.2) {
                        let mistake = format!("{turn} 0 rolled back");
                        let _booking = bookings.book(&run, &mistake).await;
                        yield Ok(event(&mistake).into());
                    }
                    let commit = bookings.book(&run, &chunk).await;
                    yield Ok(event(&chunk).into());
                    yield Ok(commit(sent));
                } else {
                    yield Ok(event(&chunk).into());
                    if is_checkpointed(&chunk) {
                        yield Ok(Step::checkpoint(&sent));
                    }
                }
                said.push(Part::text(&chunk));
                if message.task_id.is_none() && is_restated(&chunk) {
                    yield Ok(restatement(&context, &message, &said).into());
                }
                if script.pause_ms > 0 && script.chunks != Some(sent as u64) {
                    tokio::select! {
                        () = pause(script.pause_ms) => {}
                        _ = must_finish.wait_for(|must| *must), if script.chunks.is_none() => break,
                    }
                }
            }
            let state = if script.asks { TaskState::InputRequired } else { TaskState::Completed };
            let message = Some(closing(&turn, sent));
            yield Ok(status_event(&context, TaskStatus { message, ..status(state) }).into());
        })
    }

    fn cancel(&self, context: ExecutorContext) -> Events {
        stream::iter([Ok(status_event(&context, status(TaskState::Canceled)))]).boxed()
    }
}

fn status_event(context: &ExecutorContext, status: TaskStatus) -> StreamResponse {
    let ((task_id, context_id), metadata) = (context.task_info(), None);
    StreamResponse::StatusUpdate(TaskStatusUpdateEvent { task_id, context_id, status, metadata })
}

/// A new task as it stands, but for a note on its message, which no change row can express.
fn restatement(context: &ExecutorContext, message: &Message, said: &[Part]) -> StreamResponse {
    let (id, context_id) = context.task_info();
    let metadata = from_json(serde_json::json!({"restated": said.len().to_string()}));
    StreamResponse::Task(Task {
        id,
        context_id,
        status: status(TaskState::Working),
        artifacts: Some(vec![artifact("stream", said.to_vec())]),
        history: Some(vec![Message { metadata, ..message.clone() }]),
        metadata: None,
    })
}

fn chunk_event(context: &ExecutorContext, text: &str, append: bool) -> StreamResponse {
    let (task_id, context_id) = context.task_info();
    StreamResponse::ArtifactUpdate(TaskArtifactUpdateEvent {
        task_id,
        context_id,
        artifact: artifact("stream", vec![Part::text(text)]),
        append: Some(append),
        last_chunk: None,
        metadata: None,
    })
}
