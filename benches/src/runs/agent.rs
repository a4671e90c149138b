//! An agent whose chunks say which they are and when they left, and a client that checks them.

use std::ops::Range;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use a2a::*;
use a2a_server::{AgentExecutor, ExecutorContext, RequestHandler, ServiceParams};
use anyhow::{Context, Result, bail, ensure};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use serde_json::{from_value, json};
use tokio::sync::watch;

use crate::data;

const CHUNK_BYTES: usize = 100;

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

pub type Events = BoxStream<'static, Result<StreamResponse, A2AError>>;

/// Emits WORKING, as many chunks as the request asks for, and COMPLETED.
#[derive(Clone, Default)]
pub struct Agent {
    /// Milliseconds before each chunk. Without it, the agent only yields to the runtime.
    pub pause: Option<Range<u64>>,
    /// Before the chunk with this number, it waits for the sender to be dropped.
    pub hold: Option<(usize, watch::Receiver<()>)>,
}

impl Agent {
    pub fn events_from(&self, first_chunk: usize, context: ExecutorContext) -> Events {
        let (Self { pause, mut hold }, ids) = (self.clone(), context.task_info());
        let asked = context.metadata.and_then(|metadata| metadata.get("chunks")?.as_u64());
        let chunks = asked.unwrap_or_default() as usize;
        Box::pin(async_stream::stream! {
            yield Ok(status_event(ids.clone(), TaskState::Working));
            for n in first_chunk..chunks {
                // The SDK fails a client that is 32 events behind, so the client must get its turn.
                tokio::task::yield_now().await;
                if let Some((_, mut held)) = hold.take_if(|(before, _)| *before == n) {
                    let _ = held.changed().await;
                }
                if let Some(pause) = pause.clone() {
                    tokio::time::sleep(Duration::from_millis(rand::random_range(pause))).await;
                }
                yield Ok(chunk(ids.clone(), n));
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

pub fn status_event((task_id, context_id): (String, String), state: TaskState) -> StreamResponse {
    let (status, metadata) = (data::status(state), None);
    StreamResponse::StatusUpdate(TaskStatusUpdateEvent { task_id, context_id, status, metadata })
}

fn chunk((task_id, context_id): (String, String), n: usize) -> StreamResponse {
    let mut text = format!("{n} {} ", EPOCH.elapsed().as_micros());
    text += &data::text(CHUNK_BYTES - text.len());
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
    let text = part.as_text().filter(|text| text.len() == CHUNK_BYTES);
    let mut words = text.context("a chunk was damaged")?.split(' ').map(str::parse::<u64>);
    ensure!(words.next() == Some(Ok(n as u64)), "another chunk came in place of {n}");
    Ok(*EPOCH + Duration::from_micros(words.next().context("a chunk has no time")??))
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
        let request = SendMessageRequest {
            message: data::message(850),
            configuration: push.transpose()?,
            metadata: Some([("chunks".to_owned(), chunks.into())].into()),
            tenant: None,
        };
        Self::once_working(handler.send_streaming_message(&ServiceParams::new(), request).await?)
            .await
    }

    pub async fn subscribe(handler: &dyn RequestHandler, id: &str) -> Result<Self> {
        let request = from_value(json!({"id": id}))?;
        Self::once_working(handler.subscribe_to_task(&ServiceParams::new(), request).await?).await
    }

    async fn once_working(mut events: Events) -> Result<Self> {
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
    let parts: Vec<_> = task.artifacts.into_iter().flatten().flat_map(|it| it.parts).collect();
    ensure!(task.status.state == TaskState::Completed && parts.len() == chunks, "a task is short");
    parts.iter().enumerate().try_for_each(|(n, part)| emitted_at(part, n).map(drop))
}
