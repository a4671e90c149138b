//! Many replicas and many owners, by wrapping the SDK's handler, its stores and the user's executor.
//!
//! ```text
//! handler   resolves the owner, and runs the SDK's method inside a `Request`
//! exchange  ends a response as the task really ended, and frees the lease if no run starts
//! stores    give the SDK that owner's view, and take the lease as a message reads its task
//! executor  hands each event to the write that it causes, and stops when the lease is lost
//! turn      one run of the agent, from taking its lease to giving it back
//! upkeep    renews leases and recovers tasks whose replica has died
//! ```

mod builder;
mod exchange;
mod executor;
mod handler;
mod request;
mod stores;
mod turn;
mod upkeep;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use a2a_server::{AgentExecutor, HttpPushSender};
use tokio::sync::watch;

pub use self::builder::ReplicaHandlerBuilder;
pub use self::handler::ReplicaHandler;
use self::turn::Turn;
use crate::SqlTaskStore;

/// What the wrappers of one handler share.
struct Replica {
    store: SqlTaskStore,
    executor: Box<dyn AgentExecutor>,
    push_sender: Option<HttpPushSender>,
    lease_period: Duration,
    /// The turns that hold a lease here, by task id.
    turns: watch::Sender<HashMap<String, Arc<Turn>>>,
    /// What a shutdown waits for: turns, from before they take their lease, and recovery's webhooks.
    unfinished: watch::Sender<usize>,
    draining: AtomicBool,
}

impl Replica {
    fn turn(&self, task_id: &str) -> Option<Arc<Turn>> {
        self.turns.borrow().get(task_id).cloned()
    }

    fn all_turns(&self) -> Vec<Arc<Turn>> {
        self.turns.borrow().values().cloned().collect()
    }
}
