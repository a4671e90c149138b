//! Reading one task's log in order: from memory while it keeps up, and from rows when it does not.

use std::collections::VecDeque;
use std::sync::Arc;

use a2a::StreamResponse;

use super::feed::Watcher;
use super::mailbox::News;
use crate::db::Database;
use crate::db::queries::log::{self, StoredEntry};
use crate::db::queries::{content, tasks::RowMark};
use crate::error::{Error, Result};
use crate::model::log::{Entry, Position};
use crate::model::row::{FullTask, TaskRow};

/// Each read takes about this much, going by the size of the events that the last one found.
const BYTES_PER_READ: usize = 256 << 10;
const FIRST_READ: i64 = 32;
const LONGEST_READ: i64 = 512;

/// What a follower does when events that it has not read have expired.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OnGap {
    Snapshot,
    Fail,
}

/// Every method can be dropped at any point, or called again after an error, and loses nothing.
pub(crate) struct Follower {
    db: Arc<Database>,
    watcher: Watcher,
    id: String,
    owner: Option<Arc<str>>,
    created_at: i64,
    on_gap: OnGap,
    /// The position of the last entry in `ready`.
    position: Position,
    /// The task's row at `position`. `None` while the log may go further.
    head: Option<RowMark>,
    ready: VecDeque<Entry>,
    rows_per_read: i64,
}

impl Follower {
    /// Follows from `row`. The `watcher` must be older than the read that gave it.
    pub fn new(
        db: Arc<Database>,
        watcher: Watcher,
        row: &TaskRow,
        owner: Option<Arc<str>>,
        on_gap: OnGap,
    ) -> Self {
        Self {
            db,
            watcher,
            id: row.id.clone(),
            owner,
            created_at: row.created_at,
            on_gap,
            position: row.position(),
            head: Some(RowMark::of(row)),
            ready: VecDeque::new(),
            rows_per_read: FIRST_READ,
        }
    }

    /// Goes back to an earlier position.
    pub fn from(self, position: Position) -> Self {
        Self { position, head: None, ..self }
    }

    /// Passes over the entries that are left, and goes on with a snapshot.
    pub async fn skip_to_snapshot(&mut self) -> Result<()> {
        self.read_snapshot().await?;
        self.ready.drain(..self.ready.len() - 1);
        Ok(())
    }

    /// The version of the last entry that has been read, given or not.
    pub fn version(&self) -> i64 {
        self.position.version
    }

    pub fn task_id(&self) -> &str {
        &self.id
    }

    /// The next entry, or `None` if there is none for now. A snapshot is a `Task` event.
    pub async fn try_next(&mut self) -> Result<Option<Entry>> {
        loop {
            if let Some(entry) = self.ready.pop_front() {
                return Ok(Some(entry));
            }
            if self.head.is_none() {
                Box::pin(self.read()).await?;
                continue;
            }
            match self.watcher.take()? {
                None => return Ok(None),
                Some(News::Hint(hint)) => self.head = self.head.filter(|head| hint == Some(*head)),
                // The hint that follows deals with a segment that does not fit.
                Some(News::Committed(segment, revision)) => {
                    self.ready.extend(segment.entries_after(self.position).into_iter().flatten());
                    if let Some(last) = self.ready.back() {
                        (self.position, self.head) = (last.position, Some(revision));
                    }
                }
            }
        }
    }

    /// Returns when [`Self::try_next`] may have something new.
    pub async fn arrival(&self) {
        self.watcher.arrival().await;
    }

    pub async fn next(&mut self) -> Result<Entry> {
        loop {
            match self.try_next().await? {
                Some(entry) => return Ok(entry),
                None => self.arrival().await,
            }
        }
    }

    /// Whether a turn was open at the last entry. Ask once [`Self::try_next`] has given `None`.
    pub fn is_leased(&self) -> bool {
        self.head.is_none_or(|head| head.lease_token.is_some())
    }

    async fn read(&mut self) -> Result<()> {
        let after = self.position;
        let read = log::entries(&self.db, &self.id, after.version, self.rows_per_read).await?;
        let (row, mut stored) = read.ok_or_else(|| Error::not_found(&self.id))?;
        self.check_identity(&row)?;
        if row.position() == after {
            self.head = Some(RowMark::of(&row));
            return Ok(());
        }
        let own = stored.first().map(|it| it.position).filter(|it| it.version == after.version);
        let was_replaced = row.version <= after.version || own.is_some_and(|own| own != after);
        if was_replaced || row.events_from.is_none_or(|from| from > after.version + 1) {
            return self.read_snapshot().await;
        }
        stored.retain(|entry| entry.position.version > after.version);
        let last = stored.last().map(|entry| entry.position);
        match last.filter(|last| last.version == after.version + stored.len() as i64) {
            Some(last) => {
                self.ready = self.decode(stored)?;
                self.position = last;
                self.head = (last == row.position()).then(|| RowMark::of(&row));
                Ok(())
            }
            None if self.on_gap == OnGap::Snapshot => self.read_snapshot().await,
            None => Err(Error::Lagged { id: self.id.clone() }),
        }
    }

    fn decode(&mut self, stored: Vec<StoredEntry>) -> Result<VecDeque<Entry>> {
        let largest = stored.iter().filter_map(|it| it.event.as_ref()).map(String::len).max();
        self.rows_per_read =
            ((BYTES_PER_READ / largest.unwrap_or(0).max(1)) as i64).clamp(1, LONGEST_READ);
        let decode = |StoredEntry { position, event }| {
            let event = event.as_deref().map(serde_json::from_str).transpose();
            Ok(Entry { position, event: event.map_err(|cause| Error::corrupt(&self.id, cause))? })
        };
        stored.into_iter().map(decode).collect()
    }

    async fn read_snapshot(&mut self) -> Result<()> {
        let read = content::full_task(&self.db, &self.id, None).await?;
        let FullTask { row, task } = read.ok_or_else(|| Error::not_found(&self.id))?;
        self.check_identity(&row)?;
        (self.position, self.head) = (row.position(), Some(RowMark::of(&row)));
        let event = Some(StreamResponse::Task(task));
        self.ready.push_back(Entry { position: self.position, event });
        Ok(())
    }

    /// A task that was deleted and created again is another task, and perhaps another owner's.
    fn check_identity(&self, row: &TaskRow) -> Result<()> {
        match row.created_at == self.created_at && row.is_visible_to(self.owner.as_deref()) {
            true => Ok(()),
            false => Err(Error::not_found(&self.id)),
        }
    }
}
