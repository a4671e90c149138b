//! Reads one task's log in order, for a sender, a subscriber or a webhook.
//!
//! The log has an entry for each version of the task. A follower takes entries from the change feed
//! when they follow on from its position, and otherwise from the database. Where the entries that it
//! needs are not there, it gives a *snapshot*: the whole task, which replaces all that came before.

use std::collections::VecDeque;
use std::sync::Arc;

use a2a::{StreamResponse, Task};

use super::feed::Watcher;
use super::mailbox::News;
use crate::db::Database;
use crate::db::queries::log;
use crate::db::queries::{content, tasks::RowMark};
use crate::error::{Error, Result};
use crate::model::log::{Entry, LogRow, Position, Span};
use crate::model::row::{FullTask, TaskRow};
use crate::model::scope::Scope;

/// A read asks for as many versions as should come to this size, judging by the last read's largest.
const BYTES_PER_READ: usize = 256 << 10;
const FIRST_READ: i64 = 32;
const LONGEST_READ: i64 = 512;

/// What a follower does when events that it has not read have expired.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OnGap {
    Snapshot,
    Fail,
}

/// No entry is lost if a call is dropped half way, or is made again after an error.
pub(crate) struct Follower {
    db: Arc<Database>,
    watcher: Watcher,
    id: String,
    scope: Scope,
    created_at: i64,
    on_gap: OnGap,
    /// The position of the last entry that has been read. It may still be waiting in `ready`.
    position: Position,
    /// The task's row when `position` was the end of its log. `None` if there may be more to read.
    head: Option<RowMark>,
    ready: VecDeque<Entry>,
    /// The task at a position, where the change feed has given it.
    task: Option<(Position, Arc<Task>)>,
    versions_per_read: i64,
}

impl Follower {
    /// Follows the log from `row` on. The `watcher` must have been made before `row` was read.
    pub fn new(
        db: Arc<Database>,
        watcher: Watcher,
        row: &TaskRow,
        scope: Scope,
        on_gap: OnGap,
    ) -> Self {
        Self {
            db,
            watcher,
            id: row.id.clone(),
            scope,
            created_at: row.created_at,
            on_gap,
            position: row.position(),
            head: Some(RowMark::of(row)),
            ready: VecDeque::new(),
            task: None,
            versions_per_read: FIRST_READ,
        }
    }

    /// Goes back to an earlier position.
    pub fn from(self, position: Position) -> Self {
        Self { position, head: None, ..self }
    }

    /// Drops the entries that have not been given yet, and gives the whole task in their place.
    pub async fn skip_to_snapshot(&mut self) -> Result<(Task, Position)> {
        let task = self.read_snapshot().await?;
        self.ready.clear();
        Ok((task, self.position))
    }

    /// The version of the last entry that has been read, whether or not it has been given.
    pub fn version(&self) -> i64 {
        self.position.version
    }

    /// The task at the last entry that has been read, if that is known without reading it.
    pub fn take_task(&mut self) -> Option<Task> {
        let (position, task) = self.task.take()?;
        (position == self.position).then(|| Arc::unwrap_or_clone(task))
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
                // Events that do not follow on from our position are skipped. The hint that comes
                // after them then makes us read the database.
                Some(News::Committed(segment, mark, task)) => {
                    self.ready.extend(segment.entries_after(self.position).into_iter().flatten());
                    if let Some(last) = self.ready.back() {
                        (self.position, self.head) = (last.position, Some(mark));
                        self.task = task.map(|task| (self.position, task));
                    } else if segment.after == self.position {
                        self.head = Some(mark);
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

    /// Whether a turn was open at the last entry. The answer holds only once [`Self::try_next`] has
    /// given `None`.
    pub fn is_leased(&self) -> bool {
        self.head.is_none_or(|head| head.lease_token.is_some())
    }

    /// The lease's token at the last entry. It is known only once [`Self::try_next`] has given `None`.
    pub fn lease_token(&self) -> Option<i64> {
        self.head?.lease_token
    }

    async fn read(&mut self) -> Result<()> {
        let after = self.position;
        let read = log::entries(&self.db, &self.id, after.version, self.versions_per_read).await?;
        let (row, mut stored) = read.ok_or_else(|| Error::not_found(&self.id))?;
        self.check_identity(&row)?;
        let spans = Vec::from_iter(stored.iter().map(|row| row.span));
        match continuity(after, &row, &spans) {
            Continuity::UpToDate => self.head = Some(RowMark::of(&row)),
            Continuity::GoesOnTo(last) => {
                stored.retain(|row| row.span.last.version > after.version);
                self.ready = self.decode(&row, stored)?;
                self.position = last;
                self.head = (last == row.position()).then(|| RowMark::of(&row));
            }
            Continuity::Expired if self.on_gap == OnGap::Fail => {
                return Err(Error::Lagged { id: self.id.clone() });
            }
            Continuity::Expired | Continuity::NeedsSnapshot => {
                let event = Some(StreamResponse::Task(self.read_snapshot().await?));
                self.ready.push_back(Entry { position: self.position, event });
            }
        }
        Ok(())
    }

    fn decode(&mut self, task: &TaskRow, stored: Vec<LogRow>) -> Result<VecDeque<Entry>> {
        let (mut entries, mut largest) = (VecDeque::new(), 1);
        for row in stored {
            let bytes = row.events.as_ref().map_or(0, String::len);
            largest = largest.max(bytes / row.span.versions().max(1) as usize);
            entries.extend(
                row.entries(task)?.filter(|it| it.position.version > self.position.version),
            );
        }
        self.versions_per_read = ((BYTES_PER_READ / largest) as i64).clamp(1, LONGEST_READ);
        Ok(entries)
    }

    async fn read_snapshot(&mut self) -> Result<Task> {
        let read = content::full_task(&self.db, &self.id, &Scope::ALL).await?;
        let FullTask { row, task } = read.ok_or_else(|| Error::not_found(&self.id))?;
        self.check_identity(&row)?;
        (self.position, self.head) = (row.position(), Some(RowMark::of(&row)));
        Ok(task)
    }

    /// A task that was deleted and created again is another task. One without an agent may have got another.
    fn check_identity(&self, row: &TaskRow) -> Result<()> {
        match row.created_at == self.created_at && row.is_visible_to(&self.scope) {
            true => Ok(()),
            false => Err(Error::not_found(&self.id)),
        }
    }
}

/// How the log in the database relates to a follower's position.
#[derive(Debug, PartialEq)]
enum Continuity {
    UpToDate,
    /// The entries that were read follow on without a gap, up to this position.
    GoesOnTo(Position),
    /// No entries lead from the position to the task. Either a failover or a restore has replaced that
    /// part of its history, or its writer kept no events.
    NeedsSnapshot,
    /// The entries that follow the position have been deleted for their age.
    Expired,
}

/// `read` holds the rows that were read, from the version of `after` on.
fn continuity(after: Position, row: &TaskRow, read: &[Span]) -> Continuity {
    if row.position() == after {
        return Continuity::UpToDate;
    }
    let own = read.first().filter(|span| span.first <= after.version);
    let was_replaced =
        row.version <= after.version || own.is_some_and(|own| own.last.write_id != after.write_id);
    if was_replaced || row.events_from.is_none_or(|from| from > after.version + 1) {
        return Continuity::NeedsSnapshot;
    }
    let follow = |at: Position, span: &Span| (span.first <= at.version + 1).then_some(span.last);
    let last = read.iter().try_fold(after, follow).filter(|last| *last != after);
    last.map_or(Continuity::Expired, Continuity::GoesOnTo)
}

#[cfg(test)]
mod tests {
    use super::Continuity::*;
    use super::*;
    use crate::model::tests::{stored, task};

    #[test]
    fn a_follower_goes_on_only_where_the_log_continues_its_own() {
        let at = |version| Position { version, write_id: version * 10 };
        let other = |version| Position { version, write_id: -1 };
        // The follower is at version 3. Each case has the task's position, the first version that
        // kept its event, and the entries that were read.
        let table: [(Position, Option<i64>, &[Position], Continuity); 10] = [
            (at(3), None, &[], UpToDate),
            (at(5), Some(1), &[at(3), at(4), at(5)], GoesOnTo(at(5))),
            (at(9), Some(4), &[at(4), at(5)], GoesOnTo(at(5))),
            (at(6), Some(1), &[at(5), at(6)], Expired),
            (at(6), Some(1), &[], Expired),
            (at(5), Some(1), &[other(3), at(4), at(5)], NeedsSnapshot),
            (other(3), Some(1), &[], NeedsSnapshot),
            (at(2), Some(1), &[], NeedsSnapshot),
            (at(5), None, &[at(4), at(5)], NeedsSnapshot),
            (at(5), Some(5), &[at(4), at(5)], NeedsSnapshot),
        ];
        for (case, (Position { version, write_id }, events_from, read, expected)) in
            table.into_iter().enumerate()
        {
            let row = stored(task(a2a::TaskState::Working)).row;
            let row = TaskRow { version, write_id, events_from, ..row };
            let read = Vec::from_iter(read.iter().map(|&last| Span { first: last.version, last }));
            assert_eq!(continuity(at(3), &row, &read), expected, "case {case}");
        }
        // It is in the middle of a shared row, or just before one.
        let row = stored(task(a2a::TaskState::Working)).row;
        let row = TaskRow { version: 9, events_from: Some(1), ..row };
        let own = Position { version: 6, ..at(3) };
        for (first, last, expected) in [
            (2, own, GoesOnTo(own)),
            (2, other(6), NeedsSnapshot),
            (4, at(6), GoesOnTo(at(6))),
            (5, at(6), Expired),
        ] {
            assert_eq!(continuity(at(3), &row, &[Span { first, last }]), expected);
        }
    }
}
