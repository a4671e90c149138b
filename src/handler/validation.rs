//! The checks of a request that A2A asks for, and that the SDK's handler does not make.

use a2a::{A2AError, SendMessageRequest};

use crate::model::limits::check_sent_message;

pub(super) fn check_send(request: &SendMessageRequest) -> Result<(), A2AError> {
    check_sent_message(&request.message)?;
    check_history_length(request.configuration.as_ref().and_then(|it| it.history_length))
}

pub(super) fn check_history_length(length: Option<i32>) -> Result<(), A2AError> {
    match length {
        Some(..0) => Err(A2AError::invalid_params("historyLength must not be negative")),
        _ => Ok(()),
    }
}
