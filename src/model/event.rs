//! What an event says about its task.

use a2a::{StreamResponse, TaskStatus, TaskStatusUpdateEvent};

use super::body::{not_json, to_json};
use crate::error::Result;

/// The key in a webhook payload's `metadata` that holds the task's version, as a number.
///
/// A delivery can be repeated. [The manual](crate::manual::webhooks) says how a receiver drops a copy.
pub const VERSION_KEY: &str = "a2a-sql-store/version";

/// A webhook's body. Equal events give the same bytes, though their maps may iterate in any order.
pub(crate) fn webhook_body(event: &StreamResponse, version: i64) -> Result<String> {
    let mut json = serde_json::to_value(event).map_err(not_json)?;
    // The event is the only field of its wrapper.
    for inner in json.as_object_mut().into_iter().flat_map(|wrapper| wrapper.values_mut()) {
        inner["metadata"][VERSION_KEY] = version.into();
    }
    json.sort_all_objects();
    to_json(&json)
}

/// A terminal state ends a stream, and so does a bare message, which is a whole answer.
pub(crate) fn is_last_event(event: &StreamResponse) -> bool {
    matches!(event, StreamResponse::Message(_))
        || status_of(event).is_some_and(|status| status.state.is_terminal())
}

pub(crate) fn status_of(event: &StreamResponse) -> Option<&TaskStatus> {
    match event {
        StreamResponse::Task(task) => Some(&task.status),
        StreamResponse::StatusUpdate(update) => Some(&update.status),
        StreamResponse::ArtifactUpdate(_) | StreamResponse::Message(_) => None,
    }
}

pub(crate) fn status_update(
    task_id: &str,
    context_id: &str,
    status: &TaskStatus,
) -> StreamResponse {
    StreamResponse::StatusUpdate(TaskStatusUpdateEvent {
        task_id: task_id.to_owned(),
        context_id: context_id.to_owned(),
        status: status.clone(),
        metadata: None,
    })
}
