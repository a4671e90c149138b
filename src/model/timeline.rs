//! The entries of a task's timeline.

use serde::Serialize;

use super::reason::Reason;

/// A task keeps this many of its latest entries. `a2a_apply_v3` has the same number.
pub(crate) const MAX_ENTRIES: i64 = 1000;

/// What made an entry. Its name is stored.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Cause {
    Message,
    Agent,
    Cancel,
    Edit,
    Import,
    Claim,
    Rewind,
    Sleep,
    WaitForSignal,
    Retry,
    /// The handler failed the task, or put its turn back in the queue.
    Handler(Reason),
}

impl Cause {
    pub fn name(self) -> &'static str {
        match self {
            Self::Message => "message",
            Self::Agent => "agent",
            Self::Cancel => "cancel",
            Self::Edit => "edit",
            Self::Import => "import",
            Self::Claim => "claim",
            Self::Rewind => "rewind",
            Self::Sleep => "sleep",
            Self::WaitForSignal => "wait",
            Self::Retry => "retry",
            Self::Handler(reason) => reason.code(),
        }
    }
}

/// A row of `a2a_timeline`, without its key.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub(crate) struct TimelineRow {
    pub at: i64,
    pub state: String,
    pub cause: String,
    pub replica: Option<String>,
}
