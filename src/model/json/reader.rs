//! One reader for A2A 1.0 and 0.3 JSON, whose pieces also read the layouts that are close to those.
//!
//! The SDK's own is too strict for other SDKs, which omit defaults or write nulls, and too lax for
//! an import: it drops a part's field of the wrong type in silence.

use a2a::{
    Artifact, AuthenticationInfo, Message, Part, PartContent, Role, Task,
    TaskPushNotificationConfig, TaskState, TaskStatus,
};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use chrono::{DateTime, Utc};
use serde_json::Value;

use super::fields::{Fields, Json, Read, expected, flaw, list, string};
use super::{made_up, timestamp};
use crate::model::row::Metadata;
use crate::model::state::state_named;

/// The metadata key that marks a 0.3 data part whose value is wrapped in an object.
pub(super) const WRAPPED_DATA: &str = "data_part_compat";

pub(crate) fn metadata(json: Json<'_>) -> Read<Metadata> {
    match json.value {
        Value::Object(fields) => Ok(fields.into_iter().collect()),
        other => Err(expected("an object", &other)),
    }
}

pub(crate) fn time(Json { value, notes }: Json<'_>) -> Read<DateTime<Utc>> {
    if value.is_number() {
        return Err(flaw(
            "a number could be seconds or milliseconds; write it as 2026-03-01T09:00:00Z",
        ));
    }
    let text = string(Json::new(value, notes))?;
    let (time, has_zone) = timestamp::parse(&text).map_err(flaw)?;
    if !has_zone {
        notes.add("a time has no zone, and was read as UTC");
    }
    Ok(time)
}

pub(crate) fn task(json: Json<'_>) -> Read<Task> {
    task_from(&mut Fields::of(json)?)
}

pub(crate) fn task_from(fields: &mut Fields<'_>) -> Read<Task> {
    if fields.optional("kind", string)?.is_some_and(|kind| kind != "task") {
        return Err(flaw("its kind is not \"task\""));
    }
    let id = fields.required("id", string)?;
    let status = fields.optional("status", |json| status_of(&id, json))?.ok_or_else(|| {
        let reason = match fields.has("state") {
            true => "is missing, and a state is not one",
            false => "is missing; a record with neither a status nor a state is not a task",
        };
        flaw(reason).within("status")
    })?;
    if status.state == TaskState::Unspecified && fields.has("state") {
        return Err(flaw("is beside the status, and belongs in it").within("state"));
    }
    // In A2A 0.1 nothing else tells a status update from a task.
    if fields.has("final") {
        return Err(flaw("it has \"final\", so it is a status update and not a task"));
    }
    Ok(Task {
        id,
        context_id: fields.or_default("contextId", string)?,
        status,
        artifacts: fields.optional("artifacts", list(artifact))?,
        history: fields.optional("history", list(message))?,
        metadata: fields.optional("metadata", metadata)?,
    })
}

#[cfg(feature = "adk")]
pub(crate) fn status(json: Json<'_>) -> Read<TaskStatus> {
    status_of("", json)
}

fn status_of(task_id: &str, json: Json<'_>) -> Read<TaskStatus> {
    let mut fields = Fields::of(json)?;
    let message_or_text = |json: Json<'_>| match json.value {
        Value::String(text) if text.is_empty() => Ok(None),
        Value::String(text) => {
            json.notes.add("a status message is plain text, and became an agent's message");
            Ok(Some(made_up::status_message(task_id, text)))
        }
        _ => message(json).map(Some),
    };
    let blank_or_time = |json: Json<'_>| (json.value != "").then(|| time(json)).transpose();
    Ok(TaskStatus {
        message: fields.or_default("message", message_or_text)?,
        timestamp: fields.or_default("timestamp", blank_or_time)?,
        state: fields.content("state", state)?,
    })
}

pub(crate) fn state(json: Json<'_>) -> Read<TaskState> {
    let written = string(json)?;
    match written
        .trim()
        .to_ascii_lowercase()
        .trim_start_matches("task_state_")
        .replace('_', "-")
        .as_str()
    {
        "" | "unknown" => Ok(TaskState::Unspecified),
        "cancelled" => Ok(TaskState::Canceled),
        name => state_named(name).ok_or_else(|| flaw(format!("{written:.40} is not a task state"))),
    }
}

fn role(json: Json<'_>) -> Read<Role> {
    let written = string(json)?;
    match written.trim().to_ascii_lowercase().trim_start_matches("role_") {
        "user" => Ok(Role::User),
        "agent" => Ok(Role::Agent),
        "unspecified" | "" => Ok(Role::Unspecified),
        _ => Err(flaw(format!("{written:.40} is not a role"))),
    }
}

fn id(fields: &mut Fields<'_>, name: &str) -> Read<String> {
    fields.notes.lacks_ids |= !fields.has(name);
    fields.or_default(name, string)
}

pub(crate) fn message(json: Json<'_>) -> Read<Message> {
    let mut fields = Fields::of(json)?;
    if fields.has("content") && !fields.has("parts") {
        return Err(flaw(
            "has \"content\" and no \"parts\", as in 0.3's REST and gRPC bindings; use its JSON-RPC form",
        ));
    }
    fields.take_if_equal("kind", "message");
    Ok(Message {
        message_id: id(&mut fields, "messageId")?,
        context_id: fields.optional("contextId", string)?,
        task_id: fields.optional("taskId", string)?,
        role: fields.or_default("role", role)?,
        metadata: fields.optional("metadata", metadata)?,
        extensions: fields.optional("extensions", list(string))?,
        reference_task_ids: fields.optional("referenceTaskIds", list(string))?,
        parts: fields.content("parts", list(part))?,
    })
}

pub(crate) fn artifact(json: Json<'_>) -> Read<Artifact> {
    artifact_from(&mut Fields::of(json)?)
}

pub(crate) fn artifact_from(fields: &mut Fields<'_>) -> Read<Artifact> {
    Ok(Artifact {
        artifact_id: id(fields, "artifactId")?,
        name: fields.optional("name", string)?,
        description: fields.optional("description", string)?,
        metadata: fields.optional("metadata", metadata)?,
        extensions: fields.optional("extensions", list(string))?,
        parts: fields.content("parts", list(part))?,
    })
}

fn part(json: Json<'_>) -> Read<Part> {
    let mut fields = Fields::of(json)?;
    let kind = fields.optional("kind", string)?;
    let metadata = fields.optional("metadata", metadata)?;
    let part = match fields.optional("file", |json| file(&mut Fields::of(json)?, "bytes"))? {
        Some(file) => Part { metadata, ..file },
        // pixcode puts a file's fields in the part itself.
        None if kind.as_deref() == Some("file")
            && (fields.has("bytesBase64") || fields.has("uri")) =>
        {
            Part { metadata, ..file(&mut fields, "bytesBase64")? }
        }
        None => {
            let part = Part {
                content: content(&mut fields)?,
                filename: fields.optional("filename", string)?,
                media_type: fields.optional("mediaType", string)?,
                metadata,
            };
            if kind.is_some() { with_data_unwrapped(part) } else { part }
        }
    };
    let actual_kind = match part.content {
        PartContent::Text(_) => "text",
        PartContent::Data(_) => "data",
        PartContent::Raw(_) | PartContent::Url(_) => "file",
    };
    if kind.is_some_and(|kind| kind != actual_kind) {
        fields.notes.leave_out("kind");
    }
    // This is A2A 0.1's word for the kind.
    fields.take_if_equal("type", actual_kind);
    Ok(part)
}

fn content(fields: &mut Fields<'_>) -> Read<PartContent> {
    let others = [
        fields.optional("text", string)?.map(PartContent::Text),
        fields.optional("raw", bytes)?.map(PartContent::Raw),
        fields.optional("url", string)?.map(PartContent::Url),
    ];
    // Null is a value that data can have, but beside other content it only means "unset".
    let data =
        fields.take("data").filter(|data| !data.is_null() || others.iter().all(Option::is_none));
    let mut present = others.into_iter().flatten().chain(data.map(PartContent::Data));
    let only = present.next().filter(|_| present.next().is_none());
    only.ok_or_else(|| flaw("needs exactly one of text, raw, url, data or file"))
}

/// Undoes what 0.3 does to data that is not an object.
fn with_data_unwrapped(mut part: Part) -> Part {
    if let Some(flags) = &mut part.metadata
        && flags.get(WRAPPED_DATA) == Some(&Value::Bool(true))
        && let PartContent::Data(Value::Object(wrapper)) = &mut part.content
        && wrapper.len() == 1
        && let Some(data) = wrapper.remove("value")
    {
        flags.remove(WRAPPED_DATA);
        part.content = PartContent::Data(data);
        part.metadata.take_if(|rest| rest.is_empty());
    }
    part
}

fn file(fields: &mut Fields<'_>, bytes_name: &str) -> Read<Part> {
    let content = match (fields.optional(bytes_name, bytes)?, fields.optional("uri", string)?) {
        (Some(bytes), None) => PartContent::Raw(bytes),
        (None, Some(uri)) => PartContent::Url(uri),
        _ => return Err(flaw(format!("needs exactly one of {bytes_name} or uri"))),
    };
    Ok(Part {
        content,
        filename: fields.optional("name", string)?,
        media_type: fields.optional("mimeType", string)?,
        metadata: None,
    })
}

fn bytes(json: Json<'_>) -> Read<Vec<u8>> {
    let mut text = string(json)?;
    text.retain(|c| !c.is_ascii_whitespace());
    let text = text.trim_end_matches('=');
    let decoded = STANDARD_NO_PAD.decode(text).or_else(|_| URL_SAFE_NO_PAD.decode(text));
    decoded.map_err(|_| flaw("is not base64"))
}

pub(crate) fn push_config(json: Json<'_>) -> Read<TaskPushNotificationConfig> {
    push_config_from(&mut Fields::of(json)?)
}

pub(crate) fn push_config_from(fields: &mut Fields<'_>) -> Read<TaskPushNotificationConfig> {
    Ok(TaskPushNotificationConfig {
        url: fields.required("url", string)?,
        id: fields.optional("id", string)?,
        task_id: fields.or_default("taskId", string)?,
        token: fields.optional("token", string)?,
        authentication: fields.optional("authentication", authentication)?,
        tenant: fields.optional("tenant", string)?,
    })
}

/// 0.3 lists schemes where 1.0 has one.
fn authentication(json: Json<'_>) -> Read<AuthenticationInfo> {
    let mut fields = Fields::of(json)?;
    let listed = fields.or_default("schemes", list(string))?;
    let mut schemes = fields.optional("scheme", string)?.into_iter().chain(listed);
    let scheme = schemes.next().unwrap_or_default();
    if schemes.any(|other| other != scheme) {
        fields.notes.add("a push config has several schemes, and only the first was kept");
    }
    Ok(AuthenticationInfo { scheme, credentials: fields.optional("credentials", string)? })
}
