//! What the store refuses, because it could not give it back.

use a2a::{Artifact, Message, Part, PartContent, StreamResponse, Task, TaskState, TaskStatus};
use chrono::{Datelike, Timelike};
use serde_json::Value;

use super::row::Metadata;
use super::row::TaskRow;
use crate::error::{Error, Result};

/// The longest id, owner, or indexed metadata key or value. Three must fit one Postgres index entry.
pub const MAX_KEY_BYTES: usize = 512;

/// The longest name of an agent or a replica.
pub(crate) const MAX_NAME_CHARS: usize = 256;

/// The largest that `max_task_bytes` may be. A task and its changes must fit one database value.
pub(crate) const TASK_BYTES_CEILING: usize = 256 << 20;

/// The largest checkpoint that any setting allows.
pub(crate) const MAX_CHECKPOINT_BYTES: usize = 64 << 20;

/// How far the status that fails or cancels a task may take it past the limit.
const LAST_STATUS_BYTES: i64 = 64 << 10;

/// The SDK sends responses through protobuf, which nests this deep. The levels below count from a
/// list response, the deepest that holds a task.
const PROTOBUF_LEVELS: usize = 100;
const TASK_LEVEL: usize = 1;

pub(crate) fn is_key(text: &str) -> bool {
    text.len() <= MAX_KEY_BYTES && !text.contains('\0')
}

pub(crate) fn check_key(what: &str, text: &str) -> Result<()> {
    if is_key(text) {
        return Ok(());
    }
    Err(Error::Invalid(match text.len() {
        ..=MAX_KEY_BYTES => format!("the {what} holds a NUL character"),
        length => format!("the {what} is {length} bytes long; the limit is {MAX_KEY_BYTES}"),
    }))
}

pub(crate) fn check_owner(owner: &str) -> Result<()> {
    check_nonempty_key("owner", owner)
}

/// An empty key is most likely an unset variable, which unrelated calls would then share.
pub(crate) fn check_nonempty_key(what: &str, key: &str) -> Result<()> {
    match key {
        "" => Err(Error::Invalid(format!("the {what} is empty"))),
        _ => check_key(what, key),
    }
}

/// What A2A asks of any message that a client sends.
pub(crate) fn check_sent_message(message: &Message) -> Result<()> {
    let lacking = match message {
        Message { message_id, .. } if message_id.is_empty() => "messageId",
        Message { parts, .. } if parts.is_empty() => "parts",
        _ => return Ok(()),
    };
    Err(Error::Invalid(format!("the message has no {lacking}")))
}

pub(crate) fn check_agent(name: &str) -> Result<()> {
    match name.contains('\0') || name.chars().nth(MAX_NAME_CHARS).is_some() {
        true => Err(Error::Invalid(format!(
            "an agent's name has at most {MAX_NAME_CHARS} characters, and no NUL"
        ))),
        false => Ok(()),
    }
}

/// A task that is full, or above a limit since lowered, can still be failed or canceled.
pub(crate) fn check_size(
    before: Option<&TaskRow>,
    after: &TaskRow,
    max_bytes: usize,
) -> Result<()> {
    let max_bytes = max_bytes as i64;
    let content = |row: &TaskRow| row.size - row.status_size;
    let open_size = before.filter(|row| row.ended_at.is_none()).map_or(0, |row| row.size);
    let is_last_status = matches!(after.state, TaskState::Failed | TaskState::Canceled)
        && content(after) <= max_bytes.max(before.map_or(0, content))
        && after.size <= max_bytes.max(open_size) + LAST_STATUS_BYTES;
    if is_last_status { Ok(()) } else { check_task_bytes(after.size, max_bytes) }
}

pub(super) fn check_task_bytes(size: i64, max_bytes: i64) -> Result<()> {
    if size <= max_bytes {
        return Ok(());
    }
    Err(Error::Invalid(format!("the task would be {size} bytes of JSON; the limit is {max_bytes}")))
}

/// A walk over parts of a task that checks them, and estimates the memory that they take.
#[derive(Default)]
pub(crate) struct Inspection {
    pub weight: usize,
}

impl Inspection {
    /// The first node of a map, whatever it holds.
    const MAP_BYTES: usize = 640;
    const ALLOCATION_BYTES: usize = 32;

    pub fn task(&mut self, task: &Task) -> Result<()> {
        check_key("task id", &task.id)?;
        check_key("context id", &task.context_id)?;
        self.weight += size_of::<Task>();
        self.status(&task.status)?;
        self.task_metadata(task.metadata.as_ref())?;
        self.history(task.history.as_deref().unwrap_or_default())?;
        task.artifacts.iter().flatten().try_for_each(|artifact| self.artifact(artifact))
    }

    pub fn event(&mut self, event: &StreamResponse) -> Result<()> {
        match event {
            StreamResponse::Task(task) => self.task(task),
            StreamResponse::Message(message) => self.message(message, TASK_LEVEL),
            StreamResponse::StatusUpdate(update) => {
                self.status(&update.status)?;
                self.task_metadata(update.metadata.as_ref())
            }
            StreamResponse::ArtifactUpdate(update) => {
                self.artifact(&update.artifact)?;
                self.task_metadata(update.metadata.as_ref())
            }
        }
    }

    pub fn status(&mut self, status: &TaskStatus) -> Result<()> {
        if let Some(time) = status.timestamp {
            let misplaced_leap = time.nanosecond() >= 1_000_000_000 && time.second() != 59;
            if !(1..=9999).contains(&time.year()) || misplaced_leap {
                let reason = format!("the status time {time} is not a time in the years 1 to 9999");
                return Err(Error::Invalid(reason));
            }
        }
        status.message.iter().try_for_each(|message| self.message(message, TASK_LEVEL + 2))
    }

    pub fn task_metadata(&mut self, metadata: Option<&Metadata>) -> Result<()> {
        self.metadata(metadata, TASK_LEVEL)
    }

    pub fn history(&mut self, messages: &[Message]) -> Result<()> {
        messages.iter().try_for_each(|message| self.message(message, TASK_LEVEL + 1))
    }

    pub fn artifact(&mut self, artifact: &Artifact) -> Result<()> {
        self.weight += size_of::<Artifact>();
        self.texts(
            [&artifact.artifact_id].into_iter().chain(&artifact.name).chain(&artifact.description),
        );
        self.texts(artifact.extensions.iter().flatten());
        self.metadata(artifact.metadata.as_ref(), TASK_LEVEL + 1)?;
        self.artifact_parts(&artifact.parts)
    }

    pub fn artifact_parts(&mut self, parts: &[Part]) -> Result<()> {
        self.parts(parts, TASK_LEVEL + 2)
    }

    fn message(&mut self, message: &Message, level: usize) -> Result<()> {
        self.weight += size_of::<Message>();
        self.texts(
            [&message.message_id].into_iter().chain(&message.task_id).chain(&message.context_id),
        );
        self.texts(message.extensions.iter().chain(&message.reference_task_ids).flatten());
        self.metadata(message.metadata.as_ref(), level)?;
        self.parts(&message.parts, level + 1)
    }

    fn parts(&mut self, parts: &[Part], level: usize) -> Result<()> {
        parts.iter().try_for_each(|part| {
            self.weight += size_of::<Part>() + Self::ALLOCATION_BYTES;
            match &part.content {
                PartContent::Text(text) | PartContent::Url(text) => self.weight += text.len(),
                PartContent::Raw(bytes) => self.weight += bytes.len(),
                PartContent::Data(data) => self.value(data, level + 1)?,
            }
            self.texts(part.filename.iter().chain(&part.media_type));
            self.metadata(part.metadata.as_ref(), level)
        })
    }

    fn metadata(&mut self, metadata: Option<&Metadata>, holder_level: usize) -> Result<()> {
        metadata.map_or(Ok(()), |metadata| self.object(metadata, holder_level + 1))
    }

    /// An object costs three levels (struct, entry, value) and an array two (list, value).
    fn value(&mut self, value: &Value, level: usize) -> Result<()> {
        check_level(level)?;
        self.weight += size_of::<Value>() + Self::ALLOCATION_BYTES;
        match value {
            Value::Object(fields) => self.object(fields, level + 1),
            Value::Array(items) => {
                check_level(level + 1)?;
                items.iter().try_for_each(|item| self.value(item, level + 2))
            }
            Value::String(text) => {
                self.weight += text.len();
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn texts<'a>(&mut self, texts: impl IntoIterator<Item = &'a String>) {
        let weights = texts.into_iter().map(|text| text.len() + Self::ALLOCATION_BYTES);
        self.weight += weights.sum::<usize>();
    }

    fn object<'a>(
        &mut self,
        fields: impl IntoIterator<Item = (&'a String, &'a Value)>,
        level: usize,
    ) -> Result<()> {
        check_level(level)?;
        self.weight += Self::MAP_BYTES;
        fields.into_iter().try_for_each(|(key, value)| {
            // serde_json reads an object with such a key back as some other value.
            if key.starts_with("$serde_json::private::") {
                let reason = "JSON keys that start with $serde_json::private:: are reserved";
                return Err(Error::Invalid(reason.to_owned()));
            }
            self.weight += size_of::<String>();
            self.texts([key]);
            self.value(value, level + 2)
        })
    }
}

fn check_level(level: usize) -> Result<()> {
    if level <= PROTOBUF_LEVELS {
        return Ok(());
    }
    Err(Error::Invalid(
        "a data part or metadata value is nested too deep for an A2A response, which holds about \
         30 levels of objects or 46 of arrays"
            .to_owned(),
    ))
}
