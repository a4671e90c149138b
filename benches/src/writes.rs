//! Whole lifecycles, and streamed chunks.

use std::sync::Arc;
use std::time::Instant;

use a2a::{Task, TaskState};
use anyhow::{Result, ensure};
use tokio::task::JoinSet;

use crate::contender::{Change, Contender, Durability, Snapshot, Store};
use crate::data;
use crate::place::{Kind, Place};
use crate::report::{self, Better, milliseconds, percentile, turns};

struct Lifecycle {
    id: String,
    steps: Vec<(Snapshot, Change)>,
}

impl Lifecycle {
    fn new(store: &Store) -> Result<Self> {
        let submitted = data::submitted();
        let working = Task { status: data::status(TaskState::Working), ..submitted.clone() };
        let answered = Task { artifacts: Some(vec![data::artifact(850)]), ..working.clone() };
        let completed = Task { status: data::status(TaskState::Completed), ..answered.clone() };
        let steps = vec![
            (store.snapshot(&submitted)?, Change::Created),
            (store.snapshot(&working)?, Change::Status),
            (store.snapshot(&answered)?, Change::FirstArtifact),
            (store.snapshot(&completed)?, Change::Status),
        ];
        Ok(Self { id: submitted.id, steps })
    }

    async fn run(self, store: &Store) -> Result<f64> {
        let started = Instant::now();
        for (snapshot, change) in self.steps {
            store.write(snapshot, change).await?;
        }
        ensure!(store.get(&self.id).await? == 1);
        Ok(milliseconds(started))
    }
}

/// Tasks a second, and the 99th percentile of one task's time.
async fn run_clients(store: &Arc<Store>, clients: usize, each: usize) -> Result<(f64, f64)> {
    // Ids are made in the order in which they will be used, as a server makes them.
    let mut work: Vec<Vec<_>> = (0..clients).map(|_| Vec::new()).collect();
    for n in 0..clients * each {
        work[n % clients].push(Lifecycle::new(store)?);
    }
    let (started, mut running) = (Instant::now(), JoinSet::new());
    for lifecycles in work {
        let store = store.clone();
        running.spawn(async move {
            let mut times = Vec::new();
            for lifecycle in lifecycles {
                times.push(lifecycle.run(&store).await?);
            }
            anyhow::Ok(times)
        });
    }
    let times = running.join_all().await.into_iter().collect::<Result<Vec<_>>>()?.concat();
    Ok((times.len() as f64 / started.elapsed().as_secs_f64(), percentile(&times, 99)))
}

pub async fn lifecycle(kind: Kind, rounds: usize) -> Result<()> {
    let contenders = Contender::all(kind);
    for (label, clients, each) in [("64 clients", 64, 64), ("1 client", 1, 1000)] {
        let mut rates = vec![Vec::new(); contenders.len()];
        let mut tails = rates.clone();
        for n in turns(contenders.len(), rounds) {
            let place = Place::new(kind).await?;
            let store = Arc::new(contenders[n].open(&place, Durability::Full).await?);
            run_clients(&store, clients, each / 8).await?;
            let (rate, tail) = run_clients(&store, clients, each).await?;
            rates[n].push(rate);
            tails[n].push(tail);
            drop(store);
            place.remove().await?;
        }
        report::compare(&format!("Lifecycles, {label} (tasks/s)"), Better::Higher, &rates);
        tails.truncate(Contender::AT_EQUAL_DURABILITY.len());
        report::compare("... their p99 (ms)", Better::Lower, &tails);
    }
    Ok(())
}

/// Creates a task and streams into it. Returns its last snapshot, and the time in the store.
pub async fn stream(store: &Store, task: &Task, chunks: usize) -> Result<(Snapshot, f64)> {
    let mut snapshot = store.snapshot(task)?;
    store.write(snapshot.clone(), Change::Created).await?;
    let mut spent = 0.0;
    for _ in 0..chunks {
        snapshot.push_chunk(data::text(100));
        let (copy, started) = (snapshot.clone(), Instant::now());
        let _borrowed = store.write(copy, Change::Chunk).await?;
        spent += milliseconds(started);
    }
    Ok((snapshot, spent))
}

pub fn streaming_task(messages: usize) -> Task {
    Task {
        status: data::status(TaskState::Working),
        history: Some((0..messages).map(|_| data::message(1000)).collect()),
        artifacts: Some(vec![data::artifact(100)]),
        ..data::submitted()
    }
}

/// Milliseconds, and megabytes written, from the first chunk until the task is completed.
async fn measure_stream(
    kind: Kind,
    contender: Contender,
    messages: usize,
    chunks: usize,
) -> Result<(f64, f64)> {
    let place = Place::new(kind).await?;
    let (store, task) = (contender.open(&place, Durability::Full).await?, streaming_task(messages));
    let before = place.bytes_written().await?;
    let (mut snapshot, spent) = stream(&store, &task, chunks).await?;
    snapshot.complete();
    let started = Instant::now();
    let _borrowed = store.write(snapshot, Change::Status).await?;
    let measured = (spent + milliseconds(started), (place.bytes_written().await? - before) / 1e6);
    ensure!(store.get(&task.id).await? == chunks + 1);
    drop(store);
    place.remove().await?;
    Ok(measured)
}

pub async fn chunks(kind: Kind, rounds: usize) -> Result<()> {
    let contenders = Contender::all(kind);
    let mut times = vec![Vec::new(); contenders.len()];
    let mut sizes = times.clone();
    for n in turns(contenders.len(), rounds) {
        let (time, megabytes) = measure_stream(kind, contenders[n], 1, 2000).await?;
        times[n].push(time);
        sizes[n].push(megabytes);
    }
    report::compare("2,000 chunks of 100 B (ms)", Better::Lower, &times);
    sizes.truncate(Contender::AT_EQUAL_DURABILITY.len());
    report::compare("... written (MB)", Better::Lower, &sizes);

    let mut per_chunk = Vec::new();
    for (messages, chunks) in [(1, 500), (1, 8000), (200, 2000)] {
        let (_, megabytes) = measure_stream(kind, Contender::Ours, messages, chunks).await?;
        per_chunk.push(report::figure(megabytes * 1e6 / chunks as f64));
    }
    let work = "... bytes a chunk: of 500, of 8,000, after 200 KB of history";
    report::note(work, per_chunk.join(", "));
    Ok(())
}
