//! What a writer process does. It logs each write before it is sent, and again with its answer.

use std::time::Duration;

use a2a::{Task, TaskState};
use a2a_sql_store::{Error, ImportOptions, Retention, SqlTaskStore, StoreOptions, TaskQuery};
use rand::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::support::child::{Orders, report};
use crate::support::*;

pub const SHARED: [&str; 2] = ["shared-0", "shared-1"];

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub outcome: Outcome,
    pub id: String,
    pub action: Action,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Action {
    /// Writes this version of a stream, which `Cancel` from any process may cut off.
    Stream {
        version: u64,
        is_last: bool,
    },
    Cancel,
    /// Adds a message that no other write adds, by an edit or by compare-and-swap.
    Append {
        token: String,
    },
    /// Imports a task that ended long ago, and prunes it.
    Prune,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Sent,
    /// With the version, or for a cancel the number of chunks.
    Done(u64),
    /// By a rule, as happens between racing writers.
    Refused,
    Unknown,
    Failed(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Writer {
    pub url: String,
    pub seed: u64,
    pub relaxed: bool,
    pub timeout: Option<Duration>,
}

pub async fn prepare(store: &SqlTaskStore) {
    put_all(store, SHARED.map(|id| task(id, TaskState::InputRequired))).await;
}

/// A stream's content follows from its id and how many chunks it has.
pub fn stream_with(id: &str, chunks: u64) -> Task {
    let chunk = |n| format!("chunk {n} of {id} {}", "x".repeat(n as usize * 97 % 3000));
    (1..=chunks).fold(working(id), |task, n| task.with_chunk(&chunk(n)))
}

impl Writer {
    pub fn on(url: &str) -> Self {
        Self { url: url.to_owned(), seed: 0, relaxed: false, timeout: None }
    }

    pub async fn run(self, _until_killed: Orders) {
        let options = SqlTaskStore::options().attempt_timeout(Duration::from_secs(2));
        let options = self.timeout.into_iter().fold(options, StoreOptions::timeout);
        let store = options.relaxed_durability(self.relaxed).connect(&self.url).await.unwrap();
        let clients = (0..4).map(|n| client(&store, self.seed.wrapping_add(n)));
        futures::future::join_all(clients).await;
    }
}

async fn logged(id: &str, action: Action, write: impl Future<Output = Result<u64, Error>>) -> bool {
    let log = |outcome| {
        let entry = Entry { outcome, id: id.to_owned(), action: action.clone() };
        report(serde_json::to_string(&entry).unwrap());
    };
    log(Outcome::Sent);
    let result = write.await;
    log(match &result {
        Ok(number) => Outcome::Done(*number),
        Err(Error::Terminal { .. } | Error::NotCancelable { .. } | Error::Conflict { .. }) => {
            Outcome::Refused
        }
        Err(Error::OutcomeUnknown { .. }) => Outcome::Unknown,
        Err(error) => Outcome::Failed(error.to_string()),
    });
    result.is_ok()
}

async fn client(store: &SqlTaskStore, seed: u64) {
    let mut random = StdRng::seed_from_u64(seed);
    for n in 0.. {
        let (token, shared) = (format!("{seed:x}-{n}"), SHARED.choose(&mut random).unwrap());
        let append = Action::Append { token: token.clone() };
        match random.random_range(0..20) {
            0..10 => stream(store, &format!("stream-{token}"), random.random_range(1..25)).await,
            10..14 => {
                _ = logged(shared, append, store.append_message(shared, message(&token))).await
            }
            14..17 => _ = logged(shared, append, swap_in(store, shared, &token)).await,
            17..19 => cancel_one(store, &mut random).await,
            _ => {
                let id = format!("old-{token}");
                logged(&id, Action::Prune, import_and_prune(store, &id)).await;
            }
        }
    }
}

async fn stream(store: &SqlTaskStore, id: &str, last_version: u64) {
    for version in 1..=last_version {
        let (mut task, is_last) = (stream_with(id, version - 1), version == last_version);
        if is_last {
            task.status.state = TaskState::Completed;
        }
        if !logged(id, Action::Stream { version, is_last }, store.put(task)).await {
            return;
        }
    }
}

async fn swap_in(store: &SqlTaskStore, id: &str, token: &str) -> Result<u64, Error> {
    let mut stored = store.record(id).await?.unwrap().stored;
    stored.task.history.get_or_insert_default().push(message(token));
    store.compare_and_swap(stored.task, stored.version).await
}

async fn cancel_one(store: &SqlTaskStore, random: &mut StdRng) {
    let running = store.summaries(&TaskQuery::new().state(TaskState::Working)).await;
    if let Some(victim) = running.iter().flat_map(|page| &page.items).choose(random) {
        let cancel = async { Ok(store.cancel(&victim.id).await?.chunks().len() as u64) };
        logged(&victim.id, Action::Cancel, cancel).await;
    }
}

async fn import_and_prune(store: &SqlTaskStore, id: &str) -> Result<u64, Error> {
    let then = "2001-01-01T00:00:00Z";
    let record = json!({"task": completed(id), "version": 1, "createdAt": then, "updatedAt": then, "endedAt": then});
    let backup =
        format!(r#"{{"a2aStoreBackup":1}} {record} {{"a2aStoreBackupEnd":{{"tasks":1}}}}"#);
    assert!(store.import(backup.as_bytes(), &ImportOptions::new(), |_| {}).await?.is_clean());
    Ok(store.prune(&Retention::new().ended_for(Duration::from_secs(86_400))).await?.total())
}
