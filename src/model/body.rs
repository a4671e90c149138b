//! A whole task as stored text.

use a2a::Task;
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::limits::{self, Inspection};
use super::row::{Labels, Metadata, Payload};
use crate::error::{Error, Result};

/// A whole task, checked and encoded.
pub(crate) struct Body {
    pub payload: Payload,
    /// The length of the task as compact A2A JSON.
    pub size: i64,
    /// About how much memory the task takes.
    pub weight: usize,
}

impl Body {
    pub fn encode(task: &Task) -> Result<Self> {
        let mut inspection = Inspection::default();
        inspection.task(task)?;
        let payload = payload_with(task, task.history.as_ref().map(to_json).transpose()?)?;
        let key = |name, text: &Option<String>| text.as_ref().map_or(0, |_| key_size(name));
        let size = r#"{"id":,"contextId":,"status":}"#.len() as i64
            + json_size(&task.id)?
            + json_size(&task.context_id)?
            + key("metadata", &payload.metadata)
            + key("history", &payload.history)
            + key("artifacts", &payload.artifacts)
            + payload.len() as i64;
        Ok(Self { payload, size, weight: inspection.weight })
    }
}

/// The body of a task that has been checked, and whose history is stored already.
pub(super) fn body_keeping_history(task: &Task) -> Result<Payload> {
    payload_with(task, Some(Payload::UNCHANGED.to_owned()))
}

fn payload_with(task: &Task, history: Option<String>) -> Result<Payload> {
    Ok(Payload {
        status: Some(to_json(&task.status)?),
        metadata: task.metadata.as_ref().map(to_json).transpose()?,
        history,
        artifacts: task.artifacts.as_ref().map(to_json).transpose()?,
        artifact_edits: None,
    })
}

pub(crate) fn labels(metadata: Option<&Metadata>) -> Labels {
    let strings =
        metadata.into_iter().flatten().filter_map(|(key, value)| Some((key, value.as_str()?)));
    strings
        .filter(|(key, value)| limits::is_key(key) && limits::is_key(value))
        .map(|(key, value)| (key.clone(), value.to_owned()))
        .collect()
}

/// SHA-256 of the value's JSON, in hex.
pub(crate) fn hash(value: &impl Serialize) -> Result<String> {
    Ok(hex::encode(Sha256::digest(to_json(value)?)))
}

pub(crate) fn to_json<T: Serialize + ?Sized>(value: &T) -> Result<String> {
    serde_json::to_string(value).map_err(not_json)
}

pub(super) fn not_json(cause: serde_json::Error) -> Error {
    Error::Invalid(format!("it cannot be written as JSON: {cause}"))
}

pub(crate) fn json_size<T: Serialize + ?Sized>(value: &T) -> Result<i64> {
    let mut counter = ByteCounter(0);
    serde_json::to_writer(&mut counter, value).map_err(not_json)?;
    Ok(counter.0 as i64)
}

/// Measures JSON without keeping it.
struct ByteCounter(usize);

impl std::io::Write for ByteCounter {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// The length of `,"name":`.
pub(super) fn key_size(name: &str) -> i64 {
    name.len() as i64 + 4
}
