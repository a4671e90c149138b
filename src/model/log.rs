//! A task's versions, seen as a log of events.

use a2a::StreamResponse;

use super::packed::PackedEvents;
use super::row::TaskRow;
use crate::error::{Error, Result};

/// A place in a task's log. A failover can use a version again, so it names the write too.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Position {
    pub version: i64,
    pub write_id: i64,
}

impl TaskRow {
    pub fn position(&self) -> Position {
        Position { version: self.version, write_id: self.write_id }
    }
}

/// One version of a task. The versions that open and close a turn have no event.
#[derive(Debug, Clone)]
pub(crate) struct Entry {
    pub position: Position,
    pub event: Option<StreamResponse>,
}

/// The versions that one change row stands for.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Span {
    pub first: i64,
    pub last: Position,
}

impl Span {
    pub fn versions(self) -> i64 {
        self.last.version - self.first + 1
    }
}

/// What a reader of the log needs of a change row.
pub(crate) struct LogRow {
    pub span: Span,
    pub is_shared: bool,
    /// As JSON.
    pub events: Option<String>,
}

impl LogRow {
    pub fn entries(self, task: &TaskRow) -> Result<impl Iterator<Item = Entry>> {
        let damaged = |cause| Error::undecodable(&task.id, "its events do not decode", &cause);
        let (Span { first, last }, json) = (self.span, self.events.as_deref().unwrap_or("null"));
        let events = match self.is_shared {
            true => serde_json::from_str::<PackedEvents>(json)
                .map_err(damaged)?
                .unpack(self.span.versions(), &task.id, &task.context_id)
                .ok_or_else(|| Error::corrupt(&task.id, "its events do not fit their versions"))?,
            false => vec![serde_json::from_str(json).map_err(damaged)?],
        };
        let positions = (first..).map(move |version| Position { version, ..last });
        Ok(positions.zip(events).map(|(position, event)| Entry { position, event }))
    }
}

/// The versions that one write of a run made, which readers in its process get from memory.
pub(crate) struct Segment {
    /// The position that the first event follows.
    pub after: Position,
    pub write_id: i64,
    pub events: Vec<Option<StreamResponse>>,
    /// About how much memory the events take.
    pub weight: usize,
}

impl Segment {
    /// The entries that follow `position`, or `None` if the segment does not go on from there.
    pub fn entries_after(&self, position: Position) -> Option<impl Iterator<Item = Entry>> {
        let (write_id, first) = (self.write_id, self.after.version + 1);
        (position == self.after || position.write_id == write_id).then(|| {
            let numbered = (first..).zip(&self.events);
            numbered.filter(move |(version, _)| *version > position.version).map(
                move |(version, event)| Entry {
                    position: Position { version, write_id },
                    event: event.clone(),
                },
            )
        })
    }
}
