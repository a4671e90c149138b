//! A second agent on every replica, whose runs sleep, retry and wait for signals while the faults go on.
//!
//! Its tasks are submitted in pairs that share a context, and each is sent numbered signals. Every step
//! leaves a chunk, so the stored task shows whether one was lost, doubled, early or out of order.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use a2a::{Task, TaskState};
use a2a_server::ExecutorContext;
use a2a_sql_store::{
    DurableAgent, ReplicaHandler, ResumeOptions, RunContext, SqlTaskStore, Step, Steps, Submission,
    TaskQuery, transient,
};
use rand::prelude::*;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::support::*;

const AGENT: &str = "waiter";
const SIGNALS: u32 = 3;
const SENDERS: usize = 5;

#[derive(Serialize, Deserialize)]
enum Stage {
    Sleeping { until_us: u128, next: u32 },
    Waiting { next: u32 },
}

struct Waiter;

fn now_us() -> u128 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_micros()
}

impl DurableAgent for Waiter {
    fn execute(&self, _: ExecutorContext, run: RunContext) -> Steps {
        let sleep = |next| {
            let time = Duration::from_millis(rand::random_range(0..600));
            Step::sleep(time, &Stage::Sleeping { until_us: now_us() + time.as_micros(), next })
        };
        Box::pin(async_stream::try_stream! {
            let last = match run.checkpoint()? {
                None => {
                    yield Step::chunk("times", now_us().to_string());
                    sleep(1)
                }
                // A failure, unlike a chunk, cannot be taken back.
                Some(Stage::Sleeping { until_us, .. }) if now_us() < until_us => {
                    Step::status(TaskState::Failed, "It was woken early.")
                }
                Some(Stage::Sleeping { next, .. }) => {
                    yield Step::chunk("steps", "woke");
                    Step::wait_for("go", None, &Stage::Waiting { next })
                }
                Some(Stage::Waiting { next }) => {
                    let number = run.signal::<u32>()?;
                    yield Step::chunk("steps", format!("got {number:?}"));
                    // Kills should find runs that have been shown a signal, and have not consumed it.
                    pause(rand::random_range(0..200)).await;
                    if rand::random_bool(0.3) {
                        Err(transient("it is flaky"))?;
                    }
                    yield Step::chunk("times", now_us().to_string());
                    if next < SIGNALS { sleep(next + 1) } else { Step::completed() }
                }
            };
            yield last;
        })
    }
}

pub fn handler(store: SqlTaskStore, lease: Duration) -> ReplicaHandler {
    let delay = Duration::from_millis(100);
    let resume = ResumeOptions::new()
        .max_attempts(u32::MAX)
        .max_retries(u32::MAX)
        .retry_delays(delay, delay);
    let builder = ReplicaHandler::durable_builder(Waiter, store).agent_name(AGENT).resume(resume);
    builder.lease(lease).one_run_per_context().max_runs_per_owner(2).build()
}

/// Those who submit and signal. Each repeats a call, with its key, until it is acknowledged.
pub struct Senders {
    store: SqlTaskStore,
    must_stop: watch::Sender<bool>,
    pairs: JoinSet<Vec<[String; 2]>>,
}

async fn insist<T, F: Future<Output = a2a_sql_store::Result<T>>>(call: impl Fn() -> F) -> T {
    loop {
        match call().await {
            Ok(value) => return value,
            Err(error) => assert!(error.is_transient(), "{error}"),
        }
        pause(100).await;
    }
}

async fn send_pairs(
    store: SqlTaskStore,
    mut random: StdRng,
    must_stop: watch::Receiver<bool>,
) -> Vec<[String; 2]> {
    let mut pairs = Vec::new();
    while !*must_stop.borrow() {
        let (context_id, mut pair) =
            (uuid::Uuid::new_v4().to_string(), [String::new(), String::new()]);
        for (n, id) in pair.iter_mut().enumerate() {
            let submission = Submission::text("wait")
                .agent(AGENT)
                .context(&context_id)
                .key(format!("{context_id} {n}"));
            *id = insist(|| store.submit(submission.clone())).await.id;
        }
        for (id, number) in pair.iter().flat_map(|id| (1..=SIGNALS).map(move |number| (id, number)))
        {
            pause(random.random_range(0..1500)).await;
            let key = number.to_string();
            for _ in 0..random.random_range(1..=2) {
                insist(|| store.signal_once(id, "go", &number, &key)).await;
            }
        }
        // Without this a backlog would grow, and every signal would come long before its wait.
        while insist(|| store.record(&pair[1])).await.unwrap().ended_at.is_none() {
            pause(100).await;
        }
        pairs.push(pair);
    }
    pairs
}

impl Senders {
    pub fn start(store: &SqlTaskStore, random: &mut StdRng) -> Self {
        let (must_stop, mut pairs) = (watch::Sender::new(false), JoinSet::new());
        for _ in 0..SENDERS {
            let owned = store.for_owner("ann").unwrap();
            pairs.spawn(send_pairs(owned, StdRng::from_rng(random), must_stop.subscribe()));
        }
        Self { store: store.clone(), must_stop, pairs }
    }

    /// Lets the tasks end, checks them and deletes them. Returns what it checked, in words.
    pub async fn finish(self, db: &Db) -> String {
        self.must_stop.send_replace(true);
        let jobs = format!("a2a_jobs WHERE agent = '{AGENT}'");
        let (mut all_ended, mut open) = (std::pin::pin!(self.pairs.join_all()), i64::MAX);
        // They take turns on two seats, which on a busy machine is slow. Only a standstill is a fault.
        let pairs = loop {
            if let Ok(pairs) = tokio::time::timeout(PATIENCE, &mut all_ended).await {
                break pairs.concat();
            }
            let before = std::mem::replace(&mut open, db.rows_in(&jobs).await);
            assert!(open < before, "{open} waiters stand still");
        };
        eventually("no waiter is left", async || db.rows_in(&jobs).await == 0).await;
        for [first, second] in &pairs {
            let pair = [stored(&self.store, first).await, stored(&self.store, second).await];
            assert_eq!(findings(&pair), [""; 0], "{pair:#?}");
        }
        assert_eq!(
            db.rows_in("a2a_signals WHERE payload IS NOT NULL").await,
            0,
            "a signal is left"
        );
        let tasks = self.store.erase(&TaskQuery::new().agent(AGENT), |_| {}).await.unwrap();
        assert_eq!(tasks as usize, 2 * pairs.len(), "a task was submitted twice");
        format!(
            "{tasks} waiting tasks, with {0} sleeps and {0} signals",
            tasks * u64::from(SIGNALS)
        )
    }
}

fn texts<'a>(task: &'a Task, artifact_id: &str) -> Vec<&'a str> {
    let artifacts = task.artifacts.iter().flatten().filter(|it| it.artifact_id == artifact_id);
    artifacts.flat_map(|it| &it.parts).filter_map(a2a::Part::as_text).collect()
}

fn findings(pair: &[Task; 2]) -> Vec<&'static str> {
    let steps =
        Vec::from_iter((1..=SIGNALS).flat_map(|n| ["woke".to_owned(), format!("got Some({n})")]));
    let times =
        pair.iter().flat_map(|task| texts(task, "times")).map(|time| time.parse::<u128>().unwrap());
    let checks = [
        (
            pair.iter().all(|task| task.status.state == TaskState::Completed),
            "a task did not complete",
        ),
        (
            pair.iter().all(|task| texts(task, "steps") == steps),
            "a sleep or a signal was lost or doubled",
        ),
        (times.is_sorted(), "the runs of a context overlapped, or ran out of order"),
    ];
    checks.into_iter().filter(|(holds, _)| !holds).map(|(_, finding)| finding).collect()
}

#[test]
fn each_broken_promise_is_found() {
    let task = |state, steps: &str, times: &str| {
        let parts = |texts: &str| texts.split(',').map(a2a::Part::text).collect();
        let artifacts =
            Some(vec![artifact("steps", parts(steps)), artifact("times", parts(times))]);
        Task { artifacts, ..task("id", state) }
    };
    let (steps, done) =
        ("woke,got Some(1),woke,got Some(2),woke,got Some(3)", TaskState::Completed);
    for (second, expected) in [
        (task(done.clone(), steps, "3,4"), 0),
        (task(TaskState::Failed, steps, "3,4"), 1),
        (task(done.clone(), &steps.replace('2', "1"), "3,4"), 1),
        (task(done.clone(), steps, "1,4"), 1),
    ] {
        assert_eq!(findings(&[task(done.clone(), steps, "1,2"), second]).len(), expected);
    }
}
