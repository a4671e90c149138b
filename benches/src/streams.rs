//! Through request handlers: many streams at once, and one task across two replicas.

use std::sync::Arc;
use std::time::{Duration, Instant};

use a2a::*;
use a2a_server::{
    AgentExecutor, DefaultRequestHandler, ExecutorContext, InMemoryTaskStore, RequestHandler,
    ServiceParams,
};
use a2a_sql_store::{ReplicaHandler, SqlTaskStore};
use anyhow::{Context, Result, ensure};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use serde_json::{from_value, json};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::data;
use crate::place::{Kind, Place};
use crate::report::{self, figure, median, milliseconds, percentile, turns};

const STREAMS: usize = 200;
const CHUNKS: usize = 100;

type Events = BoxStream<'static, Result<StreamResponse, A2AError>>;

#[derive(Clone)]
struct Agent {
    chunks: usize,
    /// With one, it pauses before each chunk, and says when it emits one and when it is stopped.
    clock: Option<mpsc::UnboundedSender<Instant>>,
}

struct SaysWhenStopped(mpsc::UnboundedSender<Instant>);

impl Drop for SaysWhenStopped {
    fn drop(&mut self) {
        let _ = self.0.send(Instant::now());
    }
}

impl AgentExecutor for Agent {
    fn execute(&self, context: ExecutorContext) -> Events {
        let (Self { chunks, clock }, (task_id, context_id)) = (self.clone(), context.task_info());
        let status = move |state| {
            let (task_id, context_id) = context.task_info();
            let (status, metadata) = (data::status(state), None);
            Ok(StreamResponse::StatusUpdate(TaskStatusUpdateEvent {
                task_id,
                context_id,
                status,
                metadata,
            }))
        };
        Box::pin(async_stream::stream! {
            let clock = clock.map(SaysWhenStopped);
            yield status(TaskState::Working);
            for n in 0..chunks {
                tokio::task::yield_now().await;
                if let Some(clock) = &clock {
                    let pause = if n == 0 { 500 } else { rand::random_range(10..30) };
                    tokio::time::sleep(Duration::from_millis(pause)).await;
                    let _ = clock.0.send(Instant::now());
                }
                yield Ok(StreamResponse::ArtifactUpdate(TaskArtifactUpdateEvent {
                    task_id: task_id.clone(),
                    context_id: context_id.clone(),
                    artifact: data::artifact(100),
                    append: Some(n > 0),
                    last_chunk: None,
                    metadata: None,
                }));
            }
            if chunks == 0 {
                std::future::pending::<()>().await;
            }
            yield status(TaskState::Completed);
        })
    }

    fn cancel(&self, _: ExecutorContext) -> Events {
        stream::empty().boxed()
    }
}

async fn send(handler: &dyn RequestHandler) -> Result<Events> {
    let request = from_value(json!({"message": data::message(850)}))?;
    Ok(handler.send_streaming_message(&ServiceParams::new(), request).await?)
}

/// Returns once the task is WORKING.
async fn start(handler: &dyn RequestHandler) -> Result<(String, Events)> {
    let mut events = send(handler).await?;
    loop {
        if let StreamResponse::StatusUpdate(update) =
            events.try_next().await?.context("it ended")?
        {
            return Ok((update.task_id, events));
        }
    }
}

async fn subscribe(handler: &dyn RequestHandler, id: &str) -> Result<Events> {
    Ok(handler.subscribe_to_task(&ServiceParams::new(), from_value(json!({"id": id}))?).await?)
}

async fn chunks_per_second(handler: Arc<dyn RequestHandler>) -> Result<f64> {
    let (started, mut clients) = (Instant::now(), JoinSet::new());
    for _ in 0..STREAMS {
        let handler = handler.clone();
        clients.spawn(async move {
            let events: Vec<_> = send(&*handler).await?.try_collect().await?;
            ensure!(events.len() >= CHUNKS + 2, "a stream was cut short");
            Ok(())
        });
    }
    clients.join_all().await.into_iter().collect::<Result<()>>()?;
    Ok((STREAMS * CHUNKS) as f64 / started.elapsed().as_secs_f64())
}

pub async fn throughput(kind: Kind, rounds: usize) -> Result<()> {
    let mut rates = vec![Vec::new(); 3];
    for n in turns(rates.len(), rounds) {
        let (place, agent) = (Place::new(kind).await?, Agent { chunks: CHUNKS, clock: None });
        let store = SqlTaskStore::connect(&place.url).await?;
        let handler: Arc<dyn RequestHandler> = match n {
            0 => Arc::new(DefaultRequestHandler::new(agent, InMemoryTaskStore::new())),
            1 => Arc::new(DefaultRequestHandler::new(agent, store.clone())),
            _ => Arc::new(ReplicaHandler::new(agent, store.clone())),
        };
        rates[n].push(chunks_per_second(handler).await?);
        store.close().await;
        place.remove().await?;
    }
    let [memory, plain, replica] = [0, 1, 2].map(|n| median(&rates[n]));
    let share = |rate, of: f64, name| format!("{} ({} of {name})", figure(rate), figure(rate / of));
    report::note(
        "200 streams through the SDK's handler (chunks/s)",
        share(plain, memory, "in-memory"),
    );
    report::note("... through `ReplicaHandler`", share(replica, plain, "that"));
    Ok(())
}

pub async fn replicas(kind: Kind) -> Result<()> {
    let place = Place::new(kind).await?;
    let (near, far) =
        (SqlTaskStore::connect(&place.url).await?, SqlTaskStore::connect(&place.url).await?);
    let (clock, mut ticks) = mpsc::unbounded_channel();
    let agent = |chunks| Agent { chunks, clock: Some(clock.clone()) };
    let remote = ReplicaHandler::new(agent(0), far.clone());
    let spread =
        |times: &[f64]| format!("{}, {}", figure(median(times)), figure(percentile(times, 99)));

    let silent = ReplicaHandler::new(agent(0), near.clone());
    let mut times = Vec::new();
    for _ in 0..300 {
        let (id, _own) = start(&silent).await?;
        tokio::time::sleep(Duration::from_millis(rand::random_range(0..50))).await;
        let asked = Instant::now();
        remote.cancel_task(&ServiceParams::new(), from_value(json!({"id": id}))?).await?;
        times.push((ticks.recv().await.context("no tick")? - asked).as_secs_f64() * 1000.0);
    }
    report::note("Remote cancel to stopped agent (ms): median, p99", spread(&times));

    let streaming = ReplicaHandler::new(agent(500), near.clone());
    let (id, _own) = start(&streaming).await?;
    let (mut events, mut times) = (subscribe(&remote, &id).await?, Vec::new());
    while let Some(event) = events.try_next().await? {
        if matches!(event, StreamResponse::ArtifactUpdate(_)) {
            times.push(milliseconds(ticks.recv().await.context("no tick")?));
        }
    }
    ensure!(times.len() == 500, "the subscriber missed chunks");
    report::note("Emitted chunk to remote subscriber (ms): median, p99", spread(&times));

    let (mut subscribers, mut costs) = (JoinSet::new(), Vec::new());
    for count in [10, 1000] {
        while subscribers.len() < count {
            let task = Task { status: data::status(TaskState::InputRequired), ..data::submitted() };
            near.put(task.clone()).await?;
            subscribers.spawn(subscribe(&remote, &task.id).await?.count());
        }
        let before = far.stats().statements;
        tokio::time::sleep(Duration::from_secs(5)).await;
        let stats = far.stats();
        let rate = (stats.statements - before) as f64 / 5.0;
        costs.push(format!("{} on {}", figure(rate), stats.connections_open));
    }
    report::note(
        "10, then 1,000 idle subscribers: queries/s on pooled connections",
        costs.join(", "),
    );
    tokio::join!(near.close(), far.close());
    place.remove().await
}
