//! The stores that are compared, behind one set of calls. Each has ten connections.

use std::sync::atomic::{AtomicBool, Ordering};

use a2a::{Part, Task, TaskState};
use a2a_protocol_server::store::{self as peer, ArtifactDelta};
use a2a_protocol_types as peer_types;
use a2a_sql_store::SqlTaskStore;
use anyhow::{Context, Result, bail};
use serde_json::json;
use sqlx::postgres::PgConnectOptions;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{PgPool, SqlitePool};

use crate::naive::{self, Naive};
use crate::place::{Kind, Place};

/// A comparison of two releases sets this, since it has no use for the other stores.
pub static OURS_ALONE: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    Ours,
    Peer,
    Naive,
    /// On SQLite, the peer as it comes: `synchronous=NORMAL`.
    PeerDefault,
}

/// Only loading a database before it is read may go unsynced.
#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    Full,
    Loading,
}

pub enum Store {
    Sdk(Box<dyn a2a_server::TaskStore>),
    Peer(Box<dyn peer::TaskStore>),
}

/// A task in the store's own types, made before the clock starts.
#[derive(Clone)]
pub enum Snapshot {
    Sdk(Task),
    Peer(peer_types::Task),
}

/// What has changed. Only the peer is told, as its own handler tells it.
#[derive(Clone, Copy)]
pub enum Change {
    Created,
    Status,
    FirstArtifact,
    Chunk,
}

#[derive(Clone, Default)]
pub struct Listing {
    pub context: Option<String>,
    pub state: Option<TaskState>,
    pub token: Option<String>,
    pub size: u32,
}

pub struct Listed {
    pub tasks: usize,
    pub total: usize,
    pub token: String,
}

impl Contender {
    pub const AT_EQUAL_DURABILITY: [Self; 3] = [Self::Ours, Self::Peer, Self::Naive];

    pub fn all(kind: Kind) -> Vec<Self> {
        let extra = (kind == Kind::Sqlite).then_some(Self::PeerDefault);
        let all = Self::AT_EQUAL_DURABILITY.into_iter().chain(extra);
        all.filter(|it| *it == Self::Ours || !OURS_ALONE.load(Ordering::Relaxed)).collect()
    }

    pub async fn open(self, place: &Place, durability: Durability) -> Result<Store> {
        let (url, is_full) = (place.url.as_str(), durability == Durability::Full);
        let sqlite = async || -> Result<_> {
            let options = url.parse::<SqliteConnectOptions>()?.create_if_missing(true);
            let options = options.busy_timeout(std::time::Duration::from_secs(60));
            let options = options.pragma("synchronous", if is_full { "FULL" } else { "OFF" });
            Ok(SqlitePool::connect_with(options.pragma("journal_mode", "WAL")).await?)
        };
        let postgres = async || -> Result<_> {
            let setting = [("synchronous_commit", if is_full { "on" } else { "off" })];
            Ok(PgPool::connect_with(url.parse::<PgConnectOptions>()?.options(setting)).await?)
        };
        Ok(match (self, place.kind) {
            (Self::Ours, _) => Store::Sdk(Box::new(SqlTaskStore::connect(url).await?)),
            (Self::PeerDefault, _) => Store::Peer(Box::new(peer::SqliteTaskStore::new(url).await?)),
            (Self::Peer, Kind::Sqlite) => {
                Store::Peer(Box::new(peer::SqliteTaskStore::from_pool(sqlite().await?).await?))
            }
            (Self::Peer, Kind::Postgres) => {
                Store::Peer(Box::new(peer::PostgresTaskStore::from_pool(postgres().await?).await?))
            }
            (Self::Naive, Kind::Sqlite) => {
                let pool = sqlite().await?;
                sqlx::raw_sql(naive::SCHEMA).execute(&pool).await?;
                Store::Sdk(Box::new(Naive(pool)))
            }
            (Self::Naive, Kind::Postgres) => {
                let pool = postgres().await?;
                sqlx::raw_sql(naive::SCHEMA).execute(&pool).await?;
                Store::Sdk(Box::new(Naive(pool)))
            }
        })
    }
}

impl Snapshot {
    pub fn push_chunk(&mut self, text: String) {
        match self {
            Self::Sdk(task) => task.artifacts.as_mut().unwrap()[0].parts.push(Part::text(text)),
            Self::Peer(task) => {
                task.artifacts.as_mut().unwrap()[0].parts.push(peer_types::Part::text(text));
            }
        }
    }

    pub fn complete(&mut self) {
        match self {
            Self::Sdk(task) => task.status.state = TaskState::Completed,
            Self::Peer(task) => task.status.state = peer_types::TaskState::Completed,
        }
    }
}

impl Store {
    pub fn snapshot(&self, task: &Task) -> Result<Snapshot> {
        Ok(match self {
            Self::Sdk(_) => Snapshot::Sdk(task.clone()),
            Self::Peer(_) => Snapshot::Peer(serde_json::from_value(json!(task))?),
        })
    }

    /// The peer only borrows its snapshot, so it gets it back to drop after the clock stops.
    pub async fn write(&self, snapshot: Snapshot, change: Change) -> Result<Option<Snapshot>> {
        let (store, task) = match (self, snapshot) {
            (Self::Sdk(store), Snapshot::Sdk(task)) => {
                match change {
                    Change::Created => store.create(task).await?,
                    _ => store.update(task).await?,
                };
                return Ok(None);
            }
            (Self::Peer(store), Snapshot::Peer(task)) => (store, task),
            _ => bail!("the snapshot is another store's"),
        };
        let (pushed, appended) = (
            ArtifactDelta::Pushed { index: 0 },
            ArtifactDelta::AppendedParts { index: 0, count: 1 },
        );
        match change {
            Change::Created => store.save(&task).await?,
            Change::Status => store.save_status_delta(&task).await?,
            Change::FirstArtifact => store.save_artifact_delta(&task, pushed).await?,
            Change::Chunk => store.save_artifact_delta(&task, appended).await?,
        }
        Ok(Some(Snapshot::Peer(task)))
    }

    /// How many parts the task's artifact has.
    pub async fn get(&self, id: &str) -> Result<usize> {
        let parts = match self {
            Self::Sdk(store) => {
                store.get(id).await?.and_then(|it| Some(it.artifacts?[0].parts.len()))
            }
            Self::Peer(store) => {
                store.get(&id.into()).await?.and_then(|it| Some(it.artifacts?[0].parts.len()))
            }
        };
        parts.context("the task or its artifact is missing")
    }

    pub async fn list(&self, listing: &Listing) -> Result<Listed> {
        let request = json!({
            "contextId": listing.context, "status": listing.state,
            "pageToken": listing.token, "pageSize": listing.size,
        });
        Ok(match self {
            Self::Sdk(store) => {
                let page = store.list(&serde_json::from_value(request)?).await?;
                let (tasks, total) = (page.tasks.len(), page.total_size as usize);
                Listed { tasks, total, token: page.next_page_token }
            }
            Self::Peer(store) => {
                let page = store.list(&serde_json::from_value(request)?).await?;
                let (tasks, total) = (page.tasks.len(), page.total_size as usize);
                Listed { tasks, total, token: page.next_page_token }
            }
        })
    }
}
