//! What the feed holds for one watcher until it looks.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::db::queries::tasks::RowMark;
use crate::error::{Error, Result};
use crate::model::log::Segment;

/// A reader that is further behind than this reads rows.
const MAILBOX_BYTES: usize = 1 << 20;

/// Enough of a task's row to tell whether it is worth reading. `None` if the task is gone.
pub(crate) type Hint = Option<RowMark>;

pub(crate) enum News {
    /// A run in this process committed these events, which left the task at this revision.
    Committed(Arc<Segment>, RowMark),
    Hint(Hint),
}

pub(super) struct Mailbox {
    wants_events: bool,
    mail: Mutex<Mail>,
    arrived: Notify,
}

#[derive(Default)]
struct Mail {
    segments: VecDeque<(Arc<Segment>, RowMark)>,
    weight: usize,
    /// The latest hint, and the feed's clock when it was true.
    hint: Option<(Hint, u64)>,
    is_hint_unread: bool,
    is_closed: bool,
}

impl Mailbox {
    pub fn new(wants_events: bool) -> Self {
        Self { wants_events, mail: Mutex::default(), arrived: Notify::new() }
    }

    /// A hint that is older than the last one is dropped, since it would only cause a read.
    pub fn post(&self, hint: Hint, as_of: u64, segment: Option<&Arc<Segment>>) {
        let mut mail = self.mail.lock();
        if mail.hint.is_some_and(|(last, last_as_of)| last == hint || last_as_of > as_of) {
            return;
        }
        if let Some((segment, revision)) = segment.zip(hint)
            && self.wants_events
            && mail.weight < MAILBOX_BYTES
        {
            mail.weight += segment.weight;
            mail.segments.push_back((segment.clone(), revision));
        }
        (mail.hint, mail.is_hint_unread) = (Some((hint, as_of)), true);
        drop(mail);
        self.arrived.notify_one();
    }

    pub fn close(&self) {
        self.mail.lock().is_closed = true;
        self.arrived.notify_one();
    }

    /// Events come before the hint, which is about the last of them or something later.
    pub fn take(&self) -> Result<Option<News>> {
        let mut mail = self.mail.lock();
        if let Some((segment, revision)) = mail.segments.pop_front() {
            mail.weight -= segment.weight;
            return Ok(Some(News::Committed(segment, revision)));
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
