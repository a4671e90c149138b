//! Holds the change feed's news for one watcher until it looks: the latest hint, and the events that
//! runs in this process have committed.

use std::collections::VecDeque;
use std::sync::Arc;

use a2a::Task;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::db::queries::tasks::RowMark;
use crate::error::{Error, Result};
use crate::model::log::Segment;

/// Past this size, a mailbox takes no more events. Its watcher reads them from the database instead.
const MAILBOX_BYTES: usize = 1 << 20;

/// Enough of a task's row to tell whether it has changed. `None` if the task is gone.
pub(crate) type Hint = Option<RowMark>;

pub(crate) enum News {
    /// A run in this process committed these events, which left the task's row and perhaps the task like this.
    Committed(Arc<Segment>, RowMark, Option<Arc<Task>>),
    Hint(Hint),
}

/// What a watcher gets. Each includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Wants {
    Hints,
    /// Those that runs in this process commit.
    Events,
    /// The whole task, if such a commit ends the turn. It is not counted, so the watcher must be prompt.
    Task,
}

/// What a run in this process has committed.
#[derive(Clone, Copy)]
pub(super) struct RunCommit<'a> {
    pub segment: &'a Arc<Segment>,
    pub task: Option<&'a Arc<Task>>,
}

pub(super) struct Mailbox {
    wants: Wants,
    mail: Mutex<Mail>,
    arrived: Notify,
}

#[derive(Default)]
struct Mail {
    segments: VecDeque<(Arc<Segment>, RowMark, Option<Arc<Task>>)>,
    weight: usize,
    /// The latest hint, and the feed's count of commits when it was true.
    hint: Option<(Hint, u64)>,
    is_hint_unread: bool,
    is_closed: bool,
}

impl Mailbox {
    pub fn new(wants: Wants) -> Self {
        Self { wants, mail: Mutex::default(), arrived: Notify::new() }
    }

    /// Drops a hint that repeats the last one or is older, since it would only cause a needless read.
    /// Returns false for one that is older, and may yet be true.
    pub fn post(&self, hint: Hint, as_of: u64, commit: Option<RunCommit<'_>>) -> bool {
        let mut mail = self.mail.lock();
        match mail.hint {
            Some((last, _)) if last == hint => return true,
            Some((_, last_as_of)) if last_as_of > as_of => return false,
            _ => {}
        }
        if let Some((RunCommit { segment, task }, mark)) = commit.zip(hint)
            && self.wants >= Wants::Events
            && mail.weight < MAILBOX_BYTES
        {
            mail.weight += segment.weight;
            let task = task.filter(|_| self.wants == Wants::Task).cloned();
            mail.segments.push_back((segment.clone(), mark, task));
        }
        (mail.hint, mail.is_hint_unread) = (Some((hint, as_of)), true);
        drop(mail);
        self.arrived.notify_one();
        true
    }

    pub fn close(&self) {
        self.mail.lock().is_closed = true;
        self.arrived.notify_one();
    }

    /// Gives the events first. The hint comes last, since it is at least as new as they are.
    pub fn take(&self) -> Result<Option<News>> {
        let mut mail = self.mail.lock();
        if let Some((segment, mark, task)) = mail.segments.pop_front() {
            mail.weight -= segment.weight;
            return Ok(Some(News::Committed(segment, mark, task)));
        }
        if mail.is_closed {
            return Err(Error::Closed);
        }
        let is_unread = std::mem::take(&mut mail.is_hint_unread);
        Ok(mail.hint.filter(|_| is_unread).map(|(hint, _)| News::Hint(hint)))
    }

    /// Returns when there may be news.
    pub async fn arrival(&self) {
        self.arrived.notified().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::log::Position;

    /// Posts each revision, as of a count of commits and with events of some weight. Returns what the
    /// watcher then finds.
    fn news(wants_events: bool, posts: &[(i64, u64, Option<usize>)]) -> String {
        let mailbox = Mailbox::new(if wants_events { Wants::Events } else { Wants::Hints });
        for &(revision, as_of, weight) in posts {
            let after = Position { version: 0, write_id: 0 };
            let segment = |weight| Arc::new(Segment { after, write_id: 0, events: vec![], weight });
            let hint = Some(RowMark { revision, lease_token: None });
            let segment = weight.map(segment);
            mailbox.post(
                hint,
                as_of,
                segment.as_ref().map(|segment| RunCommit { segment, task: None }),
            );
        }
        let found = std::iter::from_fn(|| mailbox.take().unwrap()).map(|news| match news {
            News::Committed(_, mark, _) => format!("events {}", mark.revision),
            News::Hint(hint) => format!("hint {}", hint.unwrap().revision),
        });
        Vec::from_iter(found).join(", ")
    }

    #[test]
    fn a_watcher_gets_the_events_that_fit_and_then_the_newest_hint() {
        let (small, full) = (Some(1), Some(MAILBOX_BYTES));
        let table: [(bool, &[_], &str); 6] = [
            (true, &[(1, 1, small), (2, 2, small)], "events 1, events 2, hint 2"),
            (false, &[(1, 1, small), (2, 2, small)], "hint 2"),
            (true, &[(1, 1, full), (2, 2, small)], "events 1, hint 2"),
            (true, &[(1, 1, small), (1, 2, small)], "events 1, hint 1"),
            // A poll that began before a commit reports after it.
            (true, &[(2, 2, small), (1, 1, None)], "events 2, hint 2"),
            (true, &[(2, 2, small), (3, 2, None)], "events 2, hint 3"),
        ];
        for (wants_events, posts, expected) in table {
            assert_eq!(news(wants_events, posts), expected);
        }
    }
}
