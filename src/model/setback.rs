//! Errors that say nothing against the request, and that a client can act on.

use a2a::A2AError;
use a2a::errordetails::TypedDetail;

use super::reason::REASON_KEY;

/// `docs/replicas.md` says what a client should do about each.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Setback {
    QueueFull,
    ShuttingDown,
    HandedOver,
    StoreUnavailable,
    OutcomeUnknown,
}

impl Setback {
    fn code(self) -> &'static str {
        match self {
            Self::QueueFull => "queue-full",
            Self::ShuttingDown => "shutting-down",
            Self::HandedOver => "handed-over",
            Self::StoreUnavailable => "store-unavailable",
            Self::OutcomeUnknown => "outcome-unknown",
        }
    }

    /// The SDK's transports replace an `ErrorInfo`'s reason with their own and keep its metadata, so
    /// the code goes there too.
    pub fn error(self, text: impl Into<String>, task_id: Option<&str>) -> A2AError {
        let fields =
            [(REASON_KEY, self.code())].into_iter().chain(task_id.map(|id| ("taskId", id)));
        let metadata = fields.map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
        let reason = self.code().to_uppercase().replace('-', "_");
        let info = TypedDetail::error_info(reason, env!("CARGO_PKG_NAME"), Some(metadata));
        A2AError::internal(text).with_details(vec![info])
    }
}

/// For a request that a shutdown has refused or interrupted, and that can be made again.
pub(crate) fn shutting_down(task_id: Option<&str>) -> A2AError {
    Setback::ShuttingDown.error("The server is shutting down; try again", task_id)
}
