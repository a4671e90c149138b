//! What one planned write does to the tables.

use std::sync::Arc;

use serde::Serialize;

use super::delivery::{DeliveryEdit, DeliveryRow};
use super::push::PushRow;
use super::receipt::{Receipt, ReceiptEdit, ReceiptRow};
use super::row::{ChangeRow, Labels, Payload, TaskRow};
use super::run::{JobState, RunEdit};
use super::signal::{SignalEdit, SignalRow};
use super::timeline::TimelineRow;

/// A mutation is *stale*, and does nothing, unless the task's row is still as it was planned against. An
/// insert is stale too if its receipt is taken.
#[expect(clippy::large_enum_variant, reason = "the largest variant is the common one")]
pub(crate) enum Mutation {
    Insert { row: TaskRow, body: Payload, related: Related },
    Update { before: TaskRow, row: TaskRow, content: Content, related: Related },
    Delete { before: TaskRow },
}

/// What an update does to the task's body and change rows.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Content {
    Unchanged,
    Append(Arc<[ChangeRow]>),
    /// Replaces the body, which then holds every change so far.
    Fold {
        body: Arc<Payload>,
        log: Log,
    },
    /// Deletes change rows that are folded and that no subscriber needs.
    Trim {
        through: i64,
    },
}

/// What becomes of the change rows when the body is replaced.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Log {
    /// The task has none.
    Empty,
    Drop {
        through: i64,
    },
    /// They stay for subscribers, and these follow them.
    Extend(Arc<[ChangeRow]>),
}

/// What a write changes beside the task's content. `None` leaves a thing alone.
#[derive(Default)]
pub(crate) struct Related {
    pub labels: Option<Labels>,
    pub push: Option<Vec<PushRow>>,
    pub run: Option<RunEdit>,
    pub deliveries: Option<DeliveryEdit>,
    pub receipt: Option<ReceiptEdit>,
    pub signal: Option<SignalEdit>,
    pub restored: Option<Box<RestoredRows>>,
    /// Whether the task's job and deliveries pass to its agent.
    pub follows_agent: bool,
    /// `Some(None)` removes it.
    pub last_error: Option<Option<String>>,
    /// Entries to add.
    pub timeline: Vec<TimelineRow>,
}

impl Related {
    /// Whichever comes second, a wait or its signal, makes the job due.
    pub fn may_wake_job(&self) -> bool {
        let job = self.run.as_ref().and_then(RunEdit::row);
        matches!(self.signal, Some(SignalEdit::Add { .. }))
            || job.is_some_and(|job| job.state == JobState::Sleeping && job.signal.is_some())
    }

    pub fn new_receipt(&self) -> Option<&Receipt> {
        match &self.receipt {
            Some(ReceiptEdit::Put { receipt, .. }) => Some(receipt),
            _ => None,
        }
    }

    /// The bytes of its large parts.
    fn len(&self) -> usize {
        let signals = match &self.signal {
            Some(SignalEdit::Add { row, .. }) => row.len(),
            Some(SignalEdit::Replace { rows }) => rows.iter().map(SignalRow::len).sum(),
            Some(SignalEdit::Consume) | None => 0,
        };
        self.run.as_ref().map_or(0, RunEdit::len) + signals
    }
}

/// The rows that an import writes whole.
#[derive(Serialize)]
pub(crate) struct RestoredRows {
    pub deliveries: Vec<DeliveryRow>,
    pub receipts: Vec<ReceiptRow>,
}

impl Mutation {
    pub fn id(&self) -> &str {
        match self {
            Self::Insert { row, .. } | Self::Update { row, .. } | Self::Delete { before: row } => {
                &row.id
            }
        }
    }

    pub fn before(&self) -> Option<&TaskRow> {
        match self {
            Self::Insert { .. } => None,
            Self::Update { before, .. } | Self::Delete { before } => Some(before),
        }
    }

    pub fn after(&self) -> Option<&TaskRow> {
        match self {
            Self::Insert { row, .. } | Self::Update { row, .. } => Some(row),
            Self::Delete { .. } => None,
        }
    }

    pub fn related(&self) -> Option<&Related> {
        match self {
            Self::Insert { related, .. } | Self::Update { related, .. } => Some(related),
            Self::Delete { .. } => None,
        }
    }

    pub fn body(&self) -> Option<&Payload> {
        match self {
            Self::Insert { body, .. } => Some(body),
            Self::Update { content: Content::Fold { body, .. }, .. } => Some(body),
            _ => None,
        }
    }

    pub fn changes(&self) -> &[ChangeRow] {
        match self {
            Self::Update {
                content: Content::Append(changes) | Content::Fold { log: Log::Extend(changes), .. },
                ..
            } => changes,
            _ => &[],
        }
    }

    /// The last version whose change row is deleted.
    pub fn trim_through(&self) -> Option<i64> {
        match self {
            Self::Update {
                content:
                    Content::Trim { through } | Content::Fold { log: Log::Drop { through }, .. },
                ..
            } => Some(*through),
            _ => None,
        }
    }

    /// The bytes of JSON that it writes.
    pub fn len(&self) -> usize {
        self.body().map_or(0, Payload::len)
            + self.changes().iter().map(ChangeRow::len).sum::<usize>()
            + self.related().map_or(0, Related::len)
    }
}
