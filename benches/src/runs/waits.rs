//! What sleeping runs cost a replica, how promptly they wake, and what a claim costs among many owners.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use a2a_server::{ExecutorContext, RequestHandler};
use a2a_sql_store::{
    DurableAgent, ReplicaHandler, ReplicaHandlerBuilder, RunContext, SqlTaskStore, Step, Steps,
    Submission,
};
use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::process::Command;
use tokio::sync::mpsc;

use super::agent::Agent;
use super::work::Load;
use crate::place::{Kind, Place, megabytes};
use crate::report::{figure, median, note, percentile, turns};

const SLEEPERS: usize = 100_000;
const BURST: usize = 10_000;
const SHORT_TASKS: Load = Load { clients: 64, tasks_each: 100, chunks: 1 };
const WEEK: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// A message that is a time, as JSON, sleeps until then. One that is `null` completes at once. Both report
/// how late they are. Any other is the usual agent's.
struct Sleeper(mpsc::UnboundedSender<Result<Duration>>);

impl DurableAgent for Sleeper {
    fn execute(&self, context: ExecutorContext, run: RunContext) -> Steps {
        let text = context.message.as_ref().and_then(a2a::Message::text).unwrap_or_default();
        let step = match serde_json::from_str::<Option<SystemTime>>(text) {
            Err(_) => return DurableAgent::execute(&Agent::default(), context, run),
            Ok(Some(time)) if run.checkpoint::<bool>().is_ok_and(|it| it.is_none()) => {
                Step::sleep_until(time, &true)
            }
            Ok(time) => {
                let lateness = time.map_or(Ok(Duration::ZERO), |time| time.elapsed());
                let _ = self.0.send(lateness.context("a run was woken early"));
                Step::completed()
            }
        };
        stream::iter([Ok(step)]).boxed()
    }
}

struct Replica {
    store: SqlTaskStore,
    handler: Arc<ReplicaHandler>,
    started: mpsc::UnboundedReceiver<Result<Duration>>,
}

impl Replica {
    async fn start(
        url: &str,
        configure: fn(ReplicaHandlerBuilder) -> ReplicaHandlerBuilder,
    ) -> Result<Self> {
        let (store, (sender, started)) =
            (SqlTaskStore::connect(url).await?, mpsc::unbounded_channel());
        let handler =
            configure(ReplicaHandler::durable_builder(Sleeper(sender), store.clone())).build();
        Ok(Self { store, handler: Arc::new(handler), started })
    }

    async fn short_tasks_per_second(&self) -> Result<f64> {
        SHORT_TASKS.rate_on(&(self.handler.clone() as Arc<dyn RequestHandler>), None).await
    }

    /// Returns once each has run here, and sleeps.
    async fn put_to_sleep(&self, runs: usize, until: impl Fn(usize) -> SystemTime) -> Result<()> {
        submit(&self.store, runs, 1, |n| Some(until(n))).await?;
        while self.store.status().await?.sleepers.for_time < runs as u64 {
            ensure!(self.started.is_empty(), "a run woke before all were asleep");
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        Ok(())
    }

    /// How late each of the next runs starts, in milliseconds.
    async fn lateness(&mut self, runs: usize) -> Result<Vec<f64>> {
        let mut all = Vec::new();
        for _ in 0..runs {
            all.push(
                self.started.recv().await.context("the agent is gone")??.as_secs_f64() * 1000.0,
            );
        }
        Ok(all)
    }

    async fn stop(self) {
        self.handler.shutdown(Duration::from_secs(60)).await;
        self.store.close().await;
    }
}

async fn submit(
    store: &SqlTaskStore,
    tasks: usize,
    owners: usize,
    until: impl Fn(usize) -> Option<SystemTime>,
) -> Result<()> {
    let until = &until;
    let submit = |n| async move {
        let submission = Submission::text(serde_json::to_string(&until(n))?);
        store.for_owner(&format!("owner-{}", n % owners))?.submit(submission).await?;
        Ok(())
    };
    stream::iter(0..tasks).map(submit).buffer_unordered(64).try_collect().await
}

pub async fn all(kind: Kind, rounds: usize) -> Result<()> {
    sleepers(kind, rounds).await?;
    waking(kind).await?;
    claims(kind, rounds, "", |it| it.max_runs(64)).await?;
    claims(kind, rounds, ", with both limits on", |it| {
        it.max_runs(64).max_runs_per_owner(8).one_run_per_context()
    })
    .await
}

/// Prints how many megabytes the sleepers add to a replica that has been at work. It has a process of its own.
pub async fn fill_with_sleepers(url: &str) -> Result<()> {
    let replica = Replica::start(url, |it| it.max_runs(256)).await?;
    replica.short_tasks_per_second().await?;
    let before = megabytes("VmRSS:")?;
    replica.put_to_sleep(SLEEPERS, |_| SystemTime::now() + WEEK).await?;
    println!("{}", megabytes("VmRSS:")? - before);
    replica.stop().await;
    Ok(())
}

async fn sleepers(kind: Kind, rounds: usize) -> Result<()> {
    let places = [Place::new(kind).await?, Place::new(kind).await?];
    let filled = Command::new(std::env::current_exe()?)
        .args(["--sleepers", &places[1].url])
        .output()
        .await?;
    ensure!(filled.status.success(), "{}", String::from_utf8_lossy(&filled.stderr));
    note(
        "Memory that 100,000 sleepers add (MB)",
        figure(String::from_utf8(filled.stdout)?.trim().parse()?),
    );

    // Both databases then have the short tasks of one warm-up.
    let replica = Replica::start(&places[0].url, |it| it).await?;
    replica.short_tasks_per_second().await?;
    replica.stop().await;
    let mut rates = [Vec::new(), Vec::new()];
    for n in turns(rates.len(), rounds) {
        places[n].settle().await?;
        let replica = Replica::start(&places[n].url, |it| it).await?;
        rates[n].push(replica.short_tasks_per_second().await?);
        replica.stop().await;
    }
    let [without, with] = rates.map(|rates| median(&rates));
    note("Short tasks beside them, as a share of the rate without", figure(with / without));
    for place in places {
        place.remove().await?;
    }
    Ok(())
}

async fn waking(kind: Kind) -> Result<()> {
    for (label, runs, gap) in [
        ("One of 300 that fall due apart", 300, 17),
        ("One of 10,000 that fall due together", BURST, 0),
    ] {
        let place = Place::new(kind).await?;
        let mut replica = Replica::start(&place.url, |it| it).await?;
        let first = SystemTime::now() + Duration::from_millis(3000 + 2 * runs as u64);
        replica.put_to_sleep(runs, |n| first + Duration::from_millis(gap * n as u64)).await?;
        let lateness = replica.lateness(runs).await?;
        let [middle, last] = [50, 100].map(|percent| figure(percentile(&lateness, percent)));
        note(&format!("{label} starts late by: median, longest (ms)"), format!("{middle}, {last}"));
        replica.stop().await;
        place.remove().await?;
    }
    Ok(())
}

/// The same queue is drained with its runs spread over few owners, and over many.
async fn claims(
    kind: Kind,
    rounds: usize,
    label: &str,
    configure: fn(ReplicaHandlerBuilder) -> ReplicaHandlerBuilder,
) -> Result<()> {
    let mut rates = [Vec::new(), Vec::new()];
    for n in turns(rates.len(), rounds) {
        let place = Place::new(kind).await?;
        let store = SqlTaskStore::connect(&place.url).await?;
        submit(&store, BURST, [10, BURST][n], |_| None).await?;
        store.close().await;
        let (mut replica, started) = (Replica::start(&place.url, configure).await?, Instant::now());
        replica.lateness(BURST).await?;
        rates[n].push(BURST as f64 / started.elapsed().as_secs_f64());
        replica.stop().await;
        place.remove().await?;
    }
    let [few, many] = rates.map(|rates| figure(median(&rates)));
    note(
        &format!("A queue of 10,000 is drained, from 10 owners and from 10,000{label} (runs/s)"),
        format!("{few}, {many}"),
    );
    Ok(())
}
