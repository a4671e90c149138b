//! Tasks to and from A2A 0.3 JSON, so that servers on the older protocol can use the store.
//!
//! ```
//! # fn main() -> a2a_sql_store::Result<()> {
//! use a2a_sql_store::v03;
//! use serde_json::json;
//!
//! let old = json!({
//!     "kind": "task", "id": "t1", "contextId": "c1",
//!     "status": {"state": "input-required", "timestamp": "2026-03-01T09:00:00Z"},
//! });
//! let task = v03::from_json(old.clone())?;
//! assert_eq!(task.status.state, a2a::TaskState::InputRequired);
//! assert_eq!(v03::to_json(&task), old);
//! # Ok(()) }
//! ```
//!
//! # What 0.3 cannot express
//!
//! | In 1.0 | In 0.3 |
//! |---|---|
//! | A file name or media type on a text or data part | Dropped |
//! | A message without a role | `agent` |
//! | An unspecified state | `unknown`, which converts back |
//! | Data that is not an object | `{"value": ...}` with `data_part_compat` in the part's metadata, as the Python SDK writes it, which converts back |
//!
//! The other way, a timestamp becomes UTC and loses its spelling.

use a2a::{Artifact, Message, Part, PartContent, Role, Task, TaskState, TaskStatus};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use chrono::SecondsFormat;
use serde_json::{Value, json};

use super::fields::{Json, Notes};
use super::reader::{self, WRAPPED_DATA};
use crate::error::Result;
use crate::model::state::state_name;

/// Reads a 0.3 task. Explicit nulls are absent fields, and a timestamp without a zone is UTC.
/// It reads 1.0 JSON too. Fields that A2A does not have are left out.
///
/// # Errors
///
/// [`Error::Invalid`](crate::Error::Invalid), naming the field that is wrong.
pub fn from_json(mut task: Value) -> Result<Task> {
    // Protobuf's JSON leaves out an empty status, but an id alone does not make a task.
    let has = |name: &str| !task[name].is_null();
    if (has("contextId") || has("context_id")) && !has("status") && !has("state") {
        task["status"] = json!({});
    }
    Ok(reader::task(Json::new(task, &mut Notes::default()))?)
}

/// Writes a task as 0.3 JSON.
pub fn to_json(task: &Task) -> Value {
    without_nulls(json!({
        "kind": "task",
        "id": task.id,
        "contextId": task.context_id,
        "status": status(&task.status),
        "artifacts": task.artifacts.as_deref().map(|artifacts| each(artifacts, artifact)),
        "history": task.history.as_deref().map(|history| each(history, message)),
        "metadata": task.metadata,
    }))
}

fn status(status: &TaskStatus) -> Value {
    without_nulls(json!({
        "state": if status.state == TaskState::Unspecified { "unknown" } else { state_name(&status.state) },
        "message": status.message.as_ref().map(message),
        "timestamp": status.timestamp.map(|time| time.to_rfc3339_opts(SecondsFormat::AutoSi, true)),
    }))
}

fn message(message: &Message) -> Value {
    without_nulls(json!({
        "kind": "message",
        "messageId": message.message_id,
        "contextId": message.context_id,
        "taskId": message.task_id,
        "role": if message.role == Role::User { "user" } else { "agent" },
        "parts": each(&message.parts, part),
        "metadata": message.metadata,
        "extensions": message.extensions,
        "referenceTaskIds": message.reference_task_ids,
    }))
}

fn artifact(artifact: &Artifact) -> Value {
    without_nulls(json!({
        "artifactId": artifact.artifact_id,
        "name": artifact.name,
        "description": artifact.description,
        "parts": each(&artifact.parts, part),
        "metadata": artifact.metadata,
        "extensions": artifact.extensions,
    }))
}

fn part(part: &Part) -> Value {
    let mut metadata = part.metadata.clone();
    let file = |key: &str, content: &str| {
        without_nulls(json!({key: content, "name": part.filename, "mimeType": part.media_type}))
    };
    let (kind, content) = match &part.content {
        PartContent::Text(text) => ("text", json!(text)),
        PartContent::Raw(bytes) => ("file", file("bytes", &BASE64.encode(bytes))),
        PartContent::Url(url) => ("file", file("uri", url)),
        PartContent::Data(data) if data.is_object() => ("data", data.clone()),
        PartContent::Data(data) => {
            metadata.get_or_insert_default().insert(WRAPPED_DATA.to_owned(), true.into());
            ("data", json!({"value": data}))
        }
    };
    without_nulls(json!({"kind": kind, kind: content, "metadata": metadata}))
}

fn each<T>(items: &[T], convert: fn(&T) -> Value) -> Value {
    items.iter().map(convert).collect()
}

/// Only at the top: nulls inside data and metadata are the user's.
fn without_nulls(mut object: Value) -> Value {
    if let Value::Object(fields) = &mut object {
        fields.retain(|_, value| !value.is_null());
    }
    object
}
