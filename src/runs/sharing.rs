//! The run's side of a transaction that its agent has begun.
//!
//! The agent asks for a *grant*, and gets it once its earlier events are committed. Events that it
//! yields from then on are held here, apart from the draft, so that a rollback can drop them. When it
//! yields the commit, the run writes those events inside the agent's transaction.

use std::sync::{Arc, Weak};

use a2a::{A2AError, StreamResponse};
use futures::future::BoxFuture;
use tokio::sync::oneshot;

use crate::model::limits::Inspection;
use crate::model::write::{Outcome, Write};
use crate::{Error, Result, SqlTaskStore};

/// The run's permission to have one transaction open. The transaction owns it, so the run can tell
/// that the agent has rolled back when the grant has been dropped.
pub(super) type Grant = Arc<()>;

/// An agent's request to begin a transaction.
pub(super) type GrantRequest = oneshot::Sender<Grant>;

/// An agent's transaction on either database, which the agent has given to its run to commit.
pub(super) trait AgentTransaction: Send {
    fn grant(&self) -> &Grant;

    /// Adds the run's `write` and commits. If the run has lost its lease, the write is refused and
    /// the agent's SQL is rolled back with it.
    fn commit_with<'a>(
        self: Box<Self>,
        store: &'a SqlTaskStore,
        write: &'a Write,
    ) -> BoxFuture<'a, Result<Outcome>>;
}

#[derive(Default)]
pub(super) enum Sharing {
    #[default]
    None,
    /// The agent has asked to begin, and waits until its earlier events are committed.
    Wanted(GrantRequest),
    Open(HeldEvents),
    /// The agent has yielded the commit. The run's next write goes into this transaction.
    Committing(Box<dyn AgentTransaction>),
}

/// The events that an agent has yielded while its transaction is open.
pub(super) struct HeldEvents {
    grant: Weak<()>,
    events: Vec<StreamResponse>,
    inspection: Inspection,
}

impl Sharing {
    /// A second request, while a transaction is under way, is dropped. That refuses it.
    pub fn request(&mut self, request: GrantRequest) {
        if self.held_events().is_none() && matches!(self, Self::None) {
            *self = Self::Wanted(request);
        }
    }

    /// Lets an agent that has asked go ahead.
    pub fn grant(&mut self) {
        *self = match std::mem::take(self) {
            Self::Wanted(request) => {
                let grant = Grant::default();
                let (events, inspection) = Default::default();
                let held = HeldEvents { grant: Arc::downgrade(&grant), events, inspection };
                let _ = request.send(grant);
                Self::Open(held)
            }
            other => other,
        };
    }

    /// `None` unless a transaction is open. If the agent has dropped it, its events are dropped here.
    pub fn held_events(&mut self) -> Option<&mut HeldEvents> {
        if matches!(self, Self::Open(held) if held.grant.strong_count() == 0) {
            *self = Self::None;
        }
        match self {
            Self::Open(held) => Some(held),
            _ => None,
        }
    }

    /// Takes the transaction that the agent has yielded, and returns the events that go with it.
    pub fn finish(
        &mut self,
        transaction: Box<dyn AgentTransaction>,
    ) -> Result<Vec<StreamResponse>, A2AError> {
        match std::mem::take(self) {
            Self::Open(held) if held.grant.as_ptr() == Arc::as_ptr(transaction.grant()) => {
                *self = Self::Committing(transaction);
                Ok(held.events)
            }
            _ => Err(A2AError::internal("the agent committed another run's transaction")),
        }
    }

    pub fn take_transaction(&mut self) -> Option<Box<dyn AgentTransaction>> {
        match std::mem::take(self) {
            Self::Committing(transaction) => return Some(transaction),
            other => *self = other,
        }
        None
    }
}

impl HeldEvents {
    pub fn has_artifact(&self, id: &str) -> bool {
        let is_chunk = |event: &StreamResponse| matches!(event, StreamResponse::ArtifactUpdate(it) if it.artifact.artifact_id == id);
        self.events.iter().rev().any(is_chunk)
    }

    pub fn push(&mut self, event: StreamResponse, max_bytes: usize) -> Result<()> {
        self.inspection.event(&event)?;
        self.events.push(event);
        if self.inspection.weight + size_of_val(self.events.as_slice()) > max_bytes {
            let reason = "a transaction's events are larger than a task may be";
            return Err(Error::Invalid(reason.to_owned()));
        }
        Ok(())
    }
}
