//! What checkpoints cost a run, and how soon another replica goes on with it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use a2a::StreamResponse;
use a2a_server::{RequestHandler, ServiceParams};
use a2a_sql_store::{ReplicaHandler, SqlTaskStore};
use anyhow::{Context, Result};
use futures::TryStreamExt;
use futures::future::try_join_all;
use serde_json::{from_value, json};
use tokio::runtime::Runtime;
use tokio::sync::watch;

use super::MANY_STREAMS;
use super::agent::{Agent, Client};
use super::server::Variant;
use super::work::Load;
use crate::place::{Kind, Place};
use crate::report::{figure, median, milliseconds, note, turns};

const CHUNKS_PER_CHECKPOINT: usize = 20;
const LEASE: Duration = Duration::from_secs(2);

/// The first replica stops between two checkpoints, so each run must be rewound.
const STOPS_BEFORE_CHUNK: usize = CHUNKS_PER_CHECKPOINT + 5;

async fn server(
    agent: Agent,
    url: String,
    lease: Duration,
) -> Result<(SqlTaskStore, Arc<ReplicaHandler>)> {
    let store = SqlTaskStore::connect(&url).await?;
    let agent = Agent { chunks_per_checkpoint: Some(CHUNKS_PER_CHECKPOINT), ..agent };
    let handler = ReplicaHandler::durable_builder(agent, store.clone()).lease(lease).build();
    Ok((store, Arc::new(handler)))
}

pub async fn all(kind: Kind, rounds: usize) -> Result<()> {
    let loads = [
        ("200 streams of 100", MANY_STREAMS),
        ("50 streams of 1,000", Load { clients: 50, tasks_each: 1, chunks: 1000 }),
        ("one stream of 5,000", Load { clients: 1, tasks_each: 1, chunks: 5000 }),
    ];
    for (name, load) in loads {
        let mut rates = [Vec::new(), Vec::new()];
        for n in turns(rates.len(), rounds) {
            let place = Place::new(kind).await?;
            rates[n].push(match n {
                0 => load.chunks_per_second(Variant::Replica, &place.url).await?,
                _ => with_checkpoints(load, &place.url).await?,
            });
            place.remove().await?;
        }
        let share = figure(median(&rates[1]) / median(&rates[0]));
        note(
            &format!("A checkpoint every 20 chunks, as a share of the rate without: {name}"),
            share,
        );
    }
    for (runs, dies) in [(1, false), (1, true), (1000, false), (1000, true)] {
        let mut times = Vec::new();
        for _ in 0..rounds {
            let place = Place::new(kind).await?;
            times.push(take_over(runs, dies, &place.url).await?);
            place.remove().await?;
        }
        let event = if dies { "death, with a lease of 2 s," } else { "shutdown" };
        note(&format!("From {event} to the next chunk of {runs} (ms)"), figure(median(&times)));
    }
    Ok(())
}

async fn with_checkpoints(load: Load, url: &str) -> Result<f64> {
    let (store, handler) = server(Agent::default(), url.into(), Duration::from_secs(30)).await?;
    let rate = load.rate_on(&(handler as Arc<dyn RequestHandler>), None).await?;
    store.close().await;
    Ok(rate)
}

/// Milliseconds until a subscriber to each run, on the second replica, has a chunk that it made.
/// The first replica has a runtime of its own, and dies by having that stopped.
async fn take_over(runs: usize, dies: bool, url: &str) -> Result<f64> {
    let (_hold, held) = watch::channel(());
    let holding = |before| Agent { hold: Some((before, held.clone())), ..Agent::default() };
    let runtime = Runtime::new()?;
    let (_, first) =
        runtime.spawn(server(holding(STOPS_BEFORE_CHUNK), url.into(), LEASE)).await??;
    let (store, second) = server(holding(CHUNKS_PER_CHECKPOINT + 1), url.into(), LEASE).await?;
    let open = async |first: Arc<ReplicaHandler>| {
        let mut client = Client::send(&*first, 100).await?;
        for _ in 0..STOPS_BEFORE_CHUNK {
            client.chunk().await?;
        }
        anyhow::Ok(client.task_id)
    };
    let mut subscriptions = Vec::new();
    for id in try_join_all((0..runs).map(|_| runtime.spawn(open(first.clone())))).await? {
        let request = from_value(json!({"id": id?}))?;
        let mut events = second.subscribe_to_task(&ServiceParams::new(), request).await?;
        events.try_next().await?;
        subscriptions.push(events);
    }
    // A replica recovers nothing in its first lease period.
    tokio::time::sleep(LEASE * 2).await;
    let (started, mut runtime) = (Instant::now(), Some(runtime));
    if let Some(runtime) = runtime.take_if(|_| dies) {
        runtime.shutdown_background();
    } else {
        tokio::spawn(async move { first.shutdown(Duration::ZERO).await });
    }
    let next_chunk = async |mut events: super::Events| loop {
        // The snapshot of the rewound task may already hold the chunk.
        let parts = match events.try_next().await?.context("a subscription ended")? {
            StreamResponse::ArtifactUpdate(_) => return anyhow::Ok(()),
            StreamResponse::Task(task) => {
                task.artifacts.iter().flatten().map(|it| it.parts.len()).sum()
            }
            _ => 0,
        };
        if parts == CHUNKS_PER_CHECKPOINT + 1 {
            return Ok(());
        }
    };
    let waits = try_join_all(subscriptions.into_iter().map(next_chunk).map(tokio::spawn)).await?;
    let elapsed = milliseconds(started);
    runtime.into_iter().for_each(Runtime::shutdown_background);
    store.close().await;
    waits.into_iter().collect::<Result<()>>().map(|()| elapsed)
}
