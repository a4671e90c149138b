//! Who this replica is, as the database and other replicas see it.

use std::sync::Arc;
use std::time::Duration;

use crate::SqlTaskStore;
use crate::db::queries::job_search::Jobs;
use crate::model::delivery::Announce;
use crate::model::run::Teller;
use crate::model::write::{Op, Write};

pub(crate) struct Identity {
    /// Random, so a restarted process is a new replica.
    pub id: i64,
    /// The name that operators see.
    pub name: Arc<str>,
    pub agent_name: Arc<str>,
    /// The agent's Rust type, if it was given no name. See `clearance.rs`.
    pub agent_type: Option<Arc<str>>,
    /// How long this replica may go unheard before others recover its runs.
    pub lease_period: Duration,
    pub has_webhooks: bool,
}

impl Identity {
    pub fn lease_ms(&self) -> i64 {
        self.lease_period.as_millis() as i64
    }

    /// This replica, as one that can tell its agent of an ending.
    pub fn teller(&self) -> Teller {
        Teller { agent: self.agent_name.to_string(), replica_id: self.id }
    }

    /// This agent's jobs, as far as `store` may see them.
    pub fn jobs<'a>(&'a self, store: &'a SqlTaskStore) -> Jobs<'a> {
        Jobs { owner: store.owner(), agent: &self.agent_name }
    }

    /// A write made by this replica. Its event is kept for subscribers and webhooks.
    pub fn write(&self, store: &SqlTaskStore, id: &str, op: Op) -> Write {
        let announce = match self.has_webhooks {
            true => Announce::Register(self.agent_name.clone()),
            false => Announce::Wake,
        };
        let replica = Some(self.name.clone());
        Write { keep_events: true, announce, replica, ..store.write(id, op) }
    }
}
