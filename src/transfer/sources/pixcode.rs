//! pixcode's tasks, which have a state in place of a status, and times in Unix milliseconds.

use std::ops::Range;

use a2a::{Artifact, Task, TaskStatus};
use chrono::DateTime;
use serde_json::Value;

use crate::model::json::fields::{Fields, Json, Read, carries_data, flaw, list, string};
use crate::model::json::{made_up, reader};
use crate::model::row::Metadata;
use crate::model::time;
use crate::model::write::Provenance;
use crate::transfer::backup::Record;

/// As seconds these are the years 2001 to 2286, and as milliseconds they are early 1970.
const PROBABLY_SECONDS: Range<f64> = 1e9..1e10;

pub(super) fn recognises(task: &Fields<'_>) -> bool {
    task.has("id") && task.has("state") && !task.has("status")
}

pub(super) fn read(fields: &mut Fields<'_>) -> Read<Record> {
    let lists = ["history", "artifacts"].map(|name| fields.get(name));
    let has_lists = lists.iter().all(Option::is_some);
    let has_content = lists.into_iter().flatten().any(carries_data);
    // A name in snake case is a column's.
    let has_times =
        fields.get("updatedAt").is_some_and(Value::is_number) && !fields.has("updated_at");

    fields.take_if_equal("kind", "task");
    let id = fields.required("id", string)?;
    let written_created_at = fields.get("createdAt").cloned();
    let created_at = fields.optional("createdAt", nanos)?;
    let updated_at = fields.optional("updatedAt", nanos)?;
    let error = fields.take("error").filter(carries_data);
    let text = error.as_ref().and_then(|error| error.get("message").unwrap_or(error).as_str());
    let status = TaskStatus {
        state: fields.required("state", reader::state)?,
        message: text.map(|text| made_up::status_message(&id, text.to_owned())),
        timestamp: updated_at.map(time::date_time),
    };
    let mut task = Task {
        id,
        context_id: fields.or_default("contextId", string)?,
        status,
        artifacts: fields.optional("artifacts", list(artifact))?,
        history: fields.optional("history", list(reader::message))?,
        metadata: fields.optional("metadata", reader::metadata)?,
    };
    // A table's row has an id and a state too, and holds its task in a column of its own.
    match fields.unknown() {
        Some(name) if !(has_content || (has_lists && has_times)) => {
            return Err(flaw(format!(
                "this is not a task: it has a state but no status, history or artifacts, and an \
                 unknown field {name:?}; if it is a table's row, import the column that holds the task"
            )));
        }
        None if !(has_content || has_lists) => {
            return Err(flaw(
                "this is not a task: it has a state but no status, history or artifacts",
            ));
        }
        _ => {}
    }
    keep(&mut task.metadata, "error", error);
    keep(&mut task.metadata, "createdAt", written_created_at);
    made_up::context(&mut task, fields.notes);
    made_up::ids(&mut task, fields.notes);
    let provenance =
        Provenance { created_at, updated_at, ended_at: updated_at, ..Provenance::partial() };
    Ok(Record { provenance: Some(provenance), ..Record::plain(task) })
}

fn artifact(json: Json<'_>) -> Read<Artifact> {
    let mut fields = Fields::of(json)?;
    let kind = fields.take("type").filter(carries_data);
    let mut artifact = reader::artifact_from(&mut fields)?;
    keep(&mut artifact.metadata, "type", kind);
    Ok(artifact)
}

/// Puts what A2A has no field for in the metadata, under a key that is still free.
fn keep(metadata: &mut Option<Metadata>, name: &str, value: Option<Value>) {
    let Some(value) = value else { return };
    let (metadata, mut key) = (metadata.get_or_insert_default(), name.to_owned());
    while metadata.contains_key(&key) {
        key.insert_str(0, "pixcode.");
    }
    metadata.insert(key, value);
}

fn nanos(json: Json<'_>) -> Read<i64> {
    let time = match json.value.as_f64() {
        Some(number) if PROBABLY_SECONDS.contains(&number) => {
            return Err(flaw("looks like seconds, and pixcode counts milliseconds"));
        }
        Some(number) if number < PROBABLY_SECONDS.start => {
            return Err(flaw("is too small to be a time in Unix milliseconds"));
        }
        Some(millis) => DateTime::from_timestamp_millis(millis as i64),
        None => Some(reader::time(json)?),
    };
    time.and_then(|time| time::nanos(time).ok()).ok_or_else(|| flaw("is out of range"))
}
