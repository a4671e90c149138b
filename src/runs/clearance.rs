//! Keeps two different agents that both lack a name from running each other's tasks.
//!
//! A handler without a name records the type of its agent, in its heartbeat and in its jobs. It does no
//! work until a beat has found no other type at work, which is its *clearance*. Beats look one at a
//! time, so of two types that start together, one is cleared.

use std::sync::Arc;
use std::time::Duration;

use a2a::A2AError;
use tokio::sync::watch;

use crate::db::timed_out;
use crate::{Error, Result};

const PROBLEM: &str = "another agent without a name is at work on this database";

const WAYS_OUT: &str = "give each agent a name with `agent_name`; or, if this is the same agent and \
    its type was renamed, call `agent_name(\"\")`, which turns this check off and adopts its runs";

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Finding {
    Unknown,
    /// This is final. Whoever comes later is the newcomer.
    Clear,
    /// This other type has live replicas, or unfinished runs.
    Rival(String),
}

#[derive(Clone)]
pub(crate) struct Clearance {
    finding: watch::Receiver<Finding>,
    own_type: Option<Arc<str>>,
}

impl Clearance {
    /// A handler that has a name records no type, and is cleared from the start.
    pub(super) fn new(own_type: Option<Arc<str>>) -> (watch::Sender<Finding>, Self) {
        let (sender, finding) =
            watch::channel(if own_type.is_some() { Finding::Unknown } else { Finding::Clear });
        (sender, Self { finding, own_type })
    }

    pub(super) fn is_granted(&self) -> bool {
        *self.finding.borrow() == Finding::Clear
    }

    /// Returns `false` if the heartbeat has ended first.
    pub async fn granted(mut self) -> bool {
        self.finding.wait_for(|it| *it == Finding::Clear).await.is_ok()
    }

    /// Waits up to `limit` for the first finding.
    pub async fn check(&self, limit: Duration) -> Result<()> {
        if self.is_granted() {
            return Ok(());
        }
        let mut finding = self.finding.clone();
        let found = tokio::time::timeout(limit, finding.wait_for(|it| *it != Finding::Unknown));
        let unchecked = |_| timed_out(limit, None).with_context("no heartbeat has been committed");
        match &*found.await.map_err(unchecked)?.map_err(|_| Error::Closed)? {
            Finding::Rival(other) => Err(Error::Config(format!(
                "{PROBLEM} (its type is {other}, and this one's is {}); {WAYS_OUT}",
                self.own_type.as_deref().unwrap_or_default(),
            ))),
            _ => Ok(()),
        }
    }

    /// The same for a client, who is not told the types.
    pub async fn admit(&self, limit: Duration) -> Result<(), A2AError> {
        self.check(limit).await.map_err(|error| match error {
            Error::Config(_) => A2AError::internal(format!("{PROBLEM}; {WAYS_OUT}")),
            error => error.into(),
        })
    }
}
