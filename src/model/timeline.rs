//! The entries of a task's timeline.

use serde::Serialize;

/// A task keeps this many of its latest entries. `a2a_apply_v2` has the same number.
pub(crate) const MAX_ENTRIES: i64 = 1000;

/// What made an entry. Its name is stored, and is the code of the endings that a handler writes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Cause {
    Message,
    Agent,
    AgentError,
    Cancel,
    Edit,
    Import,
    Claim,
    ReplicaLost,
    Shutdown,
    TooManyAttempts,
    RunDeadline,
    InputDeadline,
    StoreFailed,
    WebhookFailed,
}

impl Cause {
    pub fn name(self) -> &'static str {
        match self {
            Self::Message => "message",
            Self::Agent => "agent",
            Self::AgentError => "agent-error",
            Self::Cancel => "cancel",
            Self::Edit => "edit",
            Self::Import => "import",
            Self::Claim => "claim",
            Self::ReplicaLost => "replica-lost",
            Self::Shutdown => "shutdown",
            Self::TooManyAttempts => "too-many-attempts",
            Self::RunDeadline => "run-deadline",
            Self::InputDeadline => "input-deadline",
            Self::StoreFailed => "store-failed",
            Self::WebhookFailed => "webhook-failed",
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
