//! An agent whose chunks say which they are and when they left, and a client that checks them.

use std::ops::Range;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use a2a::*;
use a2a_server::{AgentExecutor, ExecutorContext, RequestHandler, ServiceParams};
use a2a_sql_store::{DurableAgent, RunContext, Step};
use anyhow::{Context, Result, bail, ensure};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use serde_json::{from_value, json};
use tokio::sync::watch;

use crate::data;

const CHUNK_BYTES: usize = 100;

/// A token is a chunk with nothing but its number and its time.
const TOKEN_BYTES: usize = 14;

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

pub type Events = BoxStream<'static, Result<StreamResponse, A2AError>>;

/// Emits WORKING, as many chunks as the request asks for, and COMPLETED.
#[derive(Clone, Default)]
pub struct Agent {
    /// Milliseconds before each chunk. Without it, the agent only yields to the runtime.
    pub pause: Option<Range<u64>>,
    /// Before the chunk with this number, it waits for the sender to be dropped.
    pub hold: Option<(usize, watch::Receiver<()>)>,
    /// It emits tokens, one in each such period. As with a model, they pile up while it is not polled.
    pub token_period: Option<Duration>,
    pub chunks_per_checkpoint: Option<usize>,
}

impl Agent {
    fn events_from(&self, first_chunk: usize, context: ExecutorContext) -> Events {
        let (Self { pause, mut hold, token_period, .. }, ids) = (self.clone(), context.task_info());
        let asked = context.metadata.and_then(|metadata| metadata.get("chunks")?.as_u64());
        let chunks = asked.unwrap_or_default() as usize;
        LazyLock::force(&EPOCH);
        Box::pin(async_stream::stream! {
            yield Ok(status_event(ids.clone(), TaskState::Working));
            let mut due = None;
            for n in first_chunk..chunks {
                if let Some((_, mut held)) = hold.take_if(|(before, _)| *before == n) {
                    let _ = held.changed().await;
                }
                if let Some(period) = token_period {
                    let due = due.get_or_insert_with(|| Instant::now() + period.mul_f64(rand::random()));
                    *due += period;
                    tokio::time::sleep_until((*due).into()).await;
                    yield Ok(chunk(ids.clone(), n, *due, TOKEN_BYTES));
                    continue;
                }
                // The SDK fails a client that is 32 events behind, so the client must get its turn.
                tokio::task::yield_now().await;
                if let Some(pause) = pause.clone() {
                    tokio::time::sleep(Duration::from_millis(rand::random_range(pause))).await;
                }
                yield Ok(chunk(ids.clone(), n, Instant::now(), CHUNK_BYTES));
            }
            yield Ok(status_event(ids, TaskState::Completed));
        })
    }
}

impl AgentExecutor for Agent {
    fn execute(&self, context: ExecutorContext) -> Events {
        self.events_from(0, context)
    }

    fn cancel(&self, _: ExecutorContext) -> Events {
        stream::empty().boxed()
    }
}

impl DurableAgent for Agent {
    fn execute(
        &self,
        context: ExecutorContext,
        run: RunContext,
    ) -> BoxStream<'static, Result<Step, A2AError>> {
        let agent = self.clone();
        Box::pin(async_stream::try_stream! {
            let mut sent: usize = run.checkpoint()?.unwrap_or(0);
            let mut events = agent.events_from(sent, context);
            while let Some(event) = events.try_next().await? {
                let is_chunk = matches!(event, StreamResponse::ArtifactUpdate(_));
                sent += usize::from(is_chunk);
                yield event.into();
                if is_chunk && agent.chunks_per_checkpoint.is_some_and(|it| sent.is_multiple_of(it)) {
                    yield Step::checkpoint(&sent);
                }
            }
        })
    }
}

pub fn status_event((task_id, context_id): (String, String), state: TaskState) -> StreamResponse {
    let (status, metadata) = (data::status(state), None);
    StreamResponse::StatusUpdate(TaskStatusUpdateEvent { task_id, context_id, status, metadata })
}

fn chunk(
    (task_id, context_id): (String, String),
    n: usize,
    at: Instant,
    bytes: usize,
) -> StreamResponse {
    let mut text = format!("{n} {} ", at.duration_since(*EPOCH).as_micros());
    text += &data::text(bytes - text.len());
    StreamResponse::ArtifactUpdate(TaskArtifactUpdateEvent {
        task_id,
        context_id,
        artifact: data::artifact_of(text),
        append: Some(n > 0),
        last_chunk: None,
        metadata: None,
    })
}

/// Checks that `part` is chunk `n`, and returns when it left the agent.
fn emitted_at(part: &Part, n: usize) -> Result<Instant> {
    let text = part.as_text().filter(|text| [CHUNK_BYTES, TOKEN_BYTES].contains(&text.len()));
    let mut words = text.context("a chunk was damaged")?.split(' ').map(str::parse::<u64>);
    ensure!(words.next() == Some(Ok(n as u64)), "another chunk came in place of {n}");
    Ok(*EPOCH + Duration::from_micros(words.next().context("a chunk has no time")??))
}

/// A question of 100 bytes, which asks for an answer of `chunks`.
pub fn request(chunks: usize) -> SendMessageRequest {
    SendMessageRequest {
        message: data::message(100),
        configuration: None,
        metadata: Some([("chunks".to_owned(), chunks.into())].into()),
        tenant: None,
    }
}

/// Reads one task's events, and fails on any that is missing, repeated or out of order.
pub struct Client {
    pub task_id: String,
    events: Events,
    chunks_read: usize,
}

impl Client {
    pub async fn send(handler: &dyn RequestHandler, chunks: usize) -> Result<Self> {
        Self::send_with(handler, chunks, None).await
    }

    pub async fn send_with(
        handler: &dyn RequestHandler,
        chunks: usize,
        webhook: Option<&str>,
    ) -> Result<Self> {
        let push =
            webhook.map(|url| from_value(json!({"taskPushNotificationConfig": {"url": url}})));
        let request = SendMessageRequest { configuration: push.transpose()?, ..request(chunks) };
        Self::once_working(handler.send_streaming_message(&ServiceParams::new(), request).await?)
            .await
    }

    pub async fn subscribe(handler: &dyn RequestHandler, id: &str) -> Result<Self> {
        let request = from_value(json!({"id": id}))?;
        Self::once_working(handler.subscribe_to_task(&ServiceParams::new(), request).await?).await
    }

    pub async fn once_working(mut events: Events) -> Result<Self> {
        let mut first = events.try_next().await?;
        // A sender's stream may open with the task as it was accepted.
        if matches!(&first, Some(StreamResponse::Task(it)) if it.status.state == TaskState::Submitted)
        {
            first = events.try_next().await?;
        }
        let (task_id, status) = match first {
            Some(StreamResponse::StatusUpdate(update)) => (update.task_id, update.status),
            Some(StreamResponse::Task(task)) => (task.id, task.status),
            other => bail!("a stream began with {other:?}"),
        };
        ensure!(status.state == TaskState::Working, "a stream began in {:?}", status.state);
        Ok(Self { task_id, events, chunks_read: 0 })
    }

    /// Reads the next chunk, and returns when it left the agent.
    pub async fn chunk(&mut self) -> Result<Instant> {
        let (event, n) = (self.events.try_next().await?, self.chunks_read);
        let Some(StreamResponse::ArtifactUpdate(update)) = event else {
            bail!("{event:?} came in place of chunk {n}");
        };
        let [part] = &update.artifact.parts[..] else { bail!("chunk {n} is not one part") };
        ensure!(update.task_id == self.task_id, "chunk {n} is another task's");
        self.chunks_read += 1;
        emitted_at(part, n)
    }

    /// Reads the rest of an answer of `chunks`, to the stream's end. Returns the task's id.
    pub async fn finish(mut self, chunks: usize) -> Result<String> {
        while self.chunks_read < chunks {
            self.chunk().await?;
        }
        match &self.events.try_collect::<Vec<_>>().await?[..] {
            [StreamResponse::StatusUpdate(last)] if last.status.state == TaskState::Completed => {
                Ok(self.task_id)
            }
            other => bail!("a stream ended with {other:?}"),
        }
    }
}

pub async fn check_stored(handler: &dyn RequestHandler, id: &str, chunks: usize) -> Result<()> {
    let task = handler.get_task(&ServiceParams::new(), from_value(json!({"id": id}))?).await?;
    check_answer(task, chunks)
}

/// Sends without streaming, and waits for an answer of one chunk.
pub async fn short_task(handler: &dyn RequestHandler) -> Result<()> {
    match handler.send_message(&ServiceParams::new(), request(1)).await? {
        SendMessageResponse::Task(task) => check_answer(task, 1),
        other => bail!("a send was answered with {other:?}"),
    }
}

fn check_answer(task: Task, chunks: usize) -> Result<()> {
    let parts: Vec<_> = task.artifacts.into_iter().flatten().flat_map(|it| it.parts).collect();
    ensure!(task.status.state == TaskState::Completed && parts.len() == chunks, "a task is short");
    parts.iter().enumerate().try_for_each(|(n, part)| emitted_at(part, n).map(drop))
}
