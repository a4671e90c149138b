//! A signal is a named JSON value that is sent to a task, and kept until its run consumes it.

use serde::Serialize;
use serde_json::Value;

use super::body::{hash, to_json};
use super::limits::check_nonempty_key;
use super::readback;
use super::row::TaskRow;
use crate::error::{Error, Result};

const MAX_PAYLOAD_BYTES: usize = 1 << 20;

/// How many signals a task may hold that no run has consumed, and how large they may be in all.
const MAX_PENDING: i64 = 1000;
const MAX_PENDING_BYTES: i64 = 16 << 20;

/// A task remembers the keys of this many of its latest signals.
const KEYS_KEPT: i64 = 10_000;

/// About the most that one task's signals can take, with their names and keys.
pub(crate) const MAX_SIGNALS_BYTES: usize =
    (MAX_PENDING_BYTES + (MAX_PENDING + KEYS_KEPT) * 4096) as usize;

/// A row of `a2a_signals`, without its task. It has no `Debug`, since it holds users' text.
#[derive(Clone, PartialEq, Serialize)]
pub(crate) struct SignalRow {
    /// Its place in the order in which its task's signals came.
    pub position: i64,
    pub name: String,
    /// A hash of its name and its sender's key.
    pub key: String,
    pub write_id: i64,
    /// As JSON. `None` once it is consumed.
    pub payload: Option<String>,
}

/// What a task's signals add up to.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct SignalTally {
    /// The write that sent one with the key that was asked about.
    pub sent_by: Option<i64>,
    pub last_position: i64,
    pub pending: i64,
    pub pending_bytes: i64,
}

#[derive(Clone, PartialEq, Serialize)]
#[serde(tag = "edit", rename_all = "snake_case")]
pub(crate) enum SignalEdit {
    Add {
        #[serde(flatten)]
        row: SignalRow,
        /// Consumed signals up to this position are deleted.
        forget_through: i64,
    },
    /// Consumes the first signal with the name that the job has before this write, if it has one.
    Consume,
    /// An import's signals take the place of all that the task has.
    Replace { rows: Vec<SignalRow> },
}

pub(crate) fn check_signal_name(name: &str) -> Result<()> {
    check_nonempty_key("signal's name", name)
}

pub(crate) fn payload_json(payload: &impl Serialize) -> Result<String> {
    let json = to_json(payload)?;
    let flaw = match (json.len(), readback::check(payload)) {
        (_, Err(flaw)) => flaw.to_string(),
        // A `RawValue` is written as it is, so only reading it shows what is inside.
        (..=MAX_PAYLOAD_BYTES, _) if serde_json::from_str::<Value>(&json).is_ok() => {
            return Ok(json);
        }
        (..=MAX_PAYLOAD_BYTES, _) => {
            "could not be read back: it is nested too deeply, or a number is out of range"
                .to_owned()
        }
        (length, _) => format!("is {length} bytes of JSON; the limit is {MAX_PAYLOAD_BYTES}"),
    };
    Err(Error::Invalid(format!("the signal's payload {flaw}")))
}

impl SignalRow {
    /// Without a `key`, the write's id stands in. So a write whose reply was lost can be repeated.
    pub fn new(
        name: &str,
        payload: &impl Serialize,
        key: Option<&str>,
        write_id: i64,
    ) -> Result<Self> {
        check_signal_name(name)?;
        key.map_or(Ok(()), |key| check_nonempty_key("signal's key", key))?;
        let payload = payload_json(payload)?;
        let key = key.map_or_else(|| hash(&write_id), |key| hash(&(name, key)))?;
        Ok(Self { position: 0, name: name.to_owned(), key, write_id, payload: Some(payload) })
    }

    pub fn len(&self) -> usize {
        self.name.len() + self.key.len() + self.payload.as_ref().map_or(0, String::len)
    }

    /// The edit that adds it to a task which has no signal with its key.
    pub(super) fn add_to(&self, task: &TaskRow, tally: SignalTally) -> Result<SignalEdit> {
        if task.state.is_terminal() {
            return Err(Error::Ended { id: task.id.clone(), state: task.state.clone() });
        }
        let bytes = tally.pending_bytes + self.payload.as_ref().map_or(0, String::len) as i64;
        if tally.pending >= MAX_PENDING || bytes > MAX_PENDING_BYTES {
            let reason = format!(
                "task {:?} holds too many signals that its run has not consumed; the limit is \
                 {MAX_PENDING}, or {} MiB in all",
                task.id,
                MAX_PENDING_BYTES >> 20,
            );
            return Err(Error::Full { reason });
        }
        let position = tally.last_position + 1;
        let row = Self { position, ..self.clone() };
        Ok(SignalEdit::Add { row, forget_through: position - KEYS_KEPT })
    }
}
