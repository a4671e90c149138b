//! What large tasks and large crowds cost in memory, disk and processor time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use a2a::*;
use a2a_server::{AgentExecutor, ExecutorContext, RequestHandler, ServiceParams, TaskStore};
use a2a_sql_store::{ReplicaHandler, ResumeOptions, SqlTaskStore, TaskQuery};
use anyhow::{Context, Result, bail, ensure};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{from_value, json};
use tokio::sync::watch;

use super::agent::{Agent, Events, request, status_event};
use super::loads::send_short_tasks;
use super::server::Variant;
use crate::data;
use crate::place::{bytes_written, megabytes};

const MB: usize = 1_000_000;

/// With the highest limit on a task's size.
async fn open(url: &str) -> Result<SqlTaskStore> {
    Ok(SqlTaskStore::options().max_task_bytes(256 << 20).connect(url).await?)
}

/// Makes the peak of resident memory count from now.
fn forget_peak() -> Result<f64> {
    std::fs::write("/proc/self/clear_refs", "5")?;
    megabytes("VmRSS:")
}

/// The memory that eight reads at once add, and their milliseconds.
pub async fn get_without_history(url: &str, history_mb: usize) -> Result<Vec<f64>> {
    let store = open(url).await?;
    let history = Some(Vec::from_iter((0..history_mb).map(|_| data::message(MB))));
    let task = Task { history, status: data::status(TaskState::Completed), ..data::submitted() };
    let get: GetTaskRequest = from_value(json!({"id": task.id, "historyLength": 0}))?;
    store.create(task).await?;
    store.close().await;
    let (handler, params) =
        (ReplicaHandler::new(Agent::default(), open(url).await?), &ServiceParams::new());
    let (before, started) = (forget_peak()?, Instant::now());
    let tasks = try_join_all((0..8).map(|_| handler.get_task(params, get.clone()))).await?;
    ensure!(tasks.iter().all(|it| it.history.iter().all(Vec::is_empty)), "a task has history");
    Ok(vec![megabytes("VmHWM:")? - before, started.elapsed().as_secs_f64() * 1000.0])
}

/// The process's memory while messages of 1 MB wait, without resuming. Their senders wait too.
pub async fn queued_messages(url: &str, messages: usize) -> Result<Vec<f64>> {
    let (_hold, held) = watch::channel(());
    let agent = Agent { hold: Some((0, held)), ..Agent::default() };
    let store = open(url).await?;
    let handler = Arc::new(
        ReplicaHandler::builder(agent, store.clone()).max_runs(1).max_queued(messages).build(),
    );
    for sent in 1..=messages as u64 {
        let (handler, message) = (handler.clone(), data::message(MB));
        tokio::spawn(async move {
            answer(&handler, SendMessageRequest { message, ..request(1) }).await
        });
        while store.count(&TaskQuery::new()).await? < sent {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
    Ok(vec![megabytes("VmRSS:")?])
}

/// The megabytes that a short task writes, if its message has a file.
pub async fn file_in_message(url: &str, file_mb: usize) -> Result<Vec<f64>> {
    let handler = ReplicaHandler::durable_builder(Agent::default(), open(url).await?).build();
    let mut file = vec![0; file_mb * MB];
    rand::fill(&mut file[..]);
    let message = Message::new(Role::User, vec![Part::raw(file)]);
    let before = bytes_written(url).await?;
    let task = answer(&handler, SendMessageRequest { message, ..request(1) }).await?;
    ensure!(task.history.is_some_and(|it| it.len() == 1), "the message is gone");
    Ok(vec![(bytes_written(url).await? - before) / 1e6])
}

/// Answers with one text of this many bytes.
struct LargeAnswer(usize);

impl AgentExecutor for LargeAnswer {
    fn execute(&self, context: ExecutorContext) -> Events {
        let (task_id, context_id) = context.task_info();
        let ending = status_event(context.task_info(), TaskState::Completed);
        let (artifact, append, last_chunk, metadata) = (data::artifact(self.0), None, None, None);
        let chunk =
            TaskArtifactUpdateEvent { task_id, context_id, artifact, append, last_chunk, metadata };
        stream::iter([Ok(StreamResponse::ArtifactUpdate(chunk)), Ok(ending)]).boxed()
    }

    fn cancel(&self, _: ExecutorContext) -> Events {
        stream::empty().boxed()
    }
}

/// The process's peak memory, and the megabytes written, from the send to its answer.
pub async fn large_artifact(url: &str, artifact_mb: usize) -> Result<Vec<f64>> {
    let builder = ReplicaHandler::builder(LargeAnswer(artifact_mb * MB), open(url).await?);
    let (handler, before) =
        (builder.resume(ResumeOptions::new()).build(), bytes_written(url).await?);
    let artifacts = answer(&handler, request(1)).await?.artifacts.context("no artifact")?;
    ensure!(artifacts[0].parts[0].as_text().map(str::len) == Some(artifact_mb * MB), "it is short");
    Ok(vec![megabytes("VmHWM:")?, (bytes_written(url).await? - before) / 1e6])
}

async fn answer(handler: &ReplicaHandler, request: SendMessageRequest) -> Result<Task> {
    match handler.send_message(&ServiceParams::new(), request).await? {
        SendMessageResponse::Task(task) if task.status.state == TaskState::Completed => Ok(task),
        _ => bail!("a task was not completed"),
    }
}

/// The largest that SQLite's log gets, in megabytes, under short tasks and two readers. Each read takes
/// 100 ms, and starts half way through the other's.
pub async fn log_under_reads(url: &str, seconds: u64) -> Result<Vec<f64>> {
    let server = Variant::Replica.start(Agent::default(), url).await?;
    let pool = sqlx::SqlitePool::connect(url).await?;
    let read = async |first_wait| -> Result<()> {
        tokio::time::sleep(Duration::from_millis(first_wait)).await;
        loop {
            let mut transaction = pool.begin().await?;
            sqlx::query("SELECT format FROM a2a_format").execute(&mut *transaction).await?;
            tokio::time::sleep(Duration::from_millis(100)).await;
            transaction.commit().await?;
        }
    };
    let write = async {
        let (log, started) = (format!("{}-wal", url.trim_start_matches("sqlite:")), Instant::now());
        let (mut largest, mut tasks) = (0, 0);
        while started.elapsed().as_secs() < seconds {
            send_short_tasks(&server.handler, 64, 1).await?;
            (largest, tasks) = (largest.max(std::fs::metadata(&log)?.len()), tasks + 64);
        }
        Ok(vec![largest as f64 / 1e6, f64::from(tasks) / seconds as f64])
    };
    tokio::select! {
        Err(error) = async { tokio::try_join!(read(0), read(50)) } => Err(error),
        figures = write => figures,
    }
}

/// The share of one core that the process uses, in percent. Each subscriber has a task of its own.
pub async fn idle_subscribers(url: &str, subscribers: usize) -> Result<Vec<f64>> {
    const IDLE: Duration = Duration::from_secs(20);
    let store = open(url).await?;
    let handler =
        Arc::new(ReplicaHandler::durable_builder(Agent::default(), store.clone()).build());
    let subscribe = async |_| {
        let task = Task { history: None, ..data::submitted() };
        let request = from_value(json!({"id": task.id}))?;
        store.create(task).await?;
        let events = handler.subscribe_to_task(&ServiceParams::new(), request).await?;
        anyhow::Ok(tokio::spawn(events.count()))
    };
    let readers: Vec<_> =
        stream::iter(0..subscribers).map(subscribe).buffer_unordered(64).try_collect().await?;
    tokio::time::sleep(Duration::from_secs(2)).await;
    let before = processor_seconds()?;
    tokio::time::sleep(IDLE).await;
    ensure!(!readers.iter().any(|reader| reader.is_finished()), "a subscription has ended");
    Ok(vec![(processor_seconds()? - before) * 100.0 / IDLE.as_secs_f64()])
}

fn processor_seconds() -> Result<f64> {
    let stat = std::fs::read_to_string("/proc/self/stat")?;
    let hundredths = stat.split_whitespace().skip(13).take(2).map(str::parse::<f64>);
    Ok(hundredths.sum::<Result<f64, _>>()? / 100.0)
}
