//! The change feed, which wakes the code that waits for a task to change.
//!
//! A *watcher* of a task gets *hints*: word that the task's row may have changed. They come from this
//! process's own commits, from Postgres's notifications, and from one query that polls all watched
//! tasks. A hint holds no content, so the watcher then reads the database. That makes a repeated hint
//! harmless, and a lost one only a delay until the next poll.
//!
//! A commit by a run in this process also passes on its events, so watchers need not read them.

use std::collections::{BTreeMap, HashSet};
use std::hash::Hasher;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Once, OnceLock};
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::{Notify, broadcast, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::clock::random_id;
use super::mailbox::{Hint, Mailbox, News, RunCommit, Wants};
use crate::db::queries::log;
use crate::db::queries::tasks::{self, RowMark};
use crate::db::{Backoff, Database, Dialect};
use crate::error::Result;
use crate::model::row::TaskRow;

/// A Postgres notification holds 8,000 bytes, which is enough for this many hashes of task ids.
const HASHES_PER_NOTIFICATION: usize = 400;

/// Each notification takes a lock that the whole Postgres server shares. So a busy process waits this
/// long between two, and names many tasks in each.
const NOTIFICATION_GAP: Duration = Duration::from_millis(5);

/// The default interval is for this many watched tasks. It grows with more, so that polling takes a bounded
/// share of the time.
const TASKS_PER_INTERVAL: usize = 2000;

/// SQLite can tell that nobody else has committed, and the tasks are then polled only this often.
const QUIET_INTERVAL: Duration = Duration::from_secs(10);
const FEW_TASKS: usize = 100;

/// An outbox that is this far behind misses alerts. Its next search then finds those deliveries.
const WAITING_ALERTS: usize = 4096;

/// Says that a commit in this process may have made a task's webhook deliveries due.
#[derive(Clone)]
pub(crate) struct DeliveryAlert {
    /// The agent whose replicas send them.
    pub agent: Arc<str>,
    pub task_id: String,
    /// For the one outbox that takes it.
    pub head_start: Arc<Mutex<Option<HeadStart>>>,
}

/// A watcher made at the commit that registered a webhook. Claiming its delivery takes a while, and the
/// events of that time would otherwise have to be read back from the database.
pub(crate) struct HeadStart {
    pub watcher: Watcher,
    /// The task as that commit left it.
    pub row: TaskRow,
}

/// The hash of a task's id, and the id. The hash comes first, since a notification gives only that.
type WatchKey = (u64, String);

pub(crate) struct Feed {
    db: Arc<Database>,
    /// `None` for the default.
    poll_interval: Option<Duration>,
    /// A random name that starts each of this store's notifications, so that it can skip its own.
    name: String,
    watched: Mutex<BTreeMap<WatchKey, Vec<Arc<Mailbox>>>>,
    /// Counts this process's commits. A poll notes the count when it starts, so that its result is
    /// dropped if a commit has given a newer hint meanwhile.
    commits: AtomicU64,
    /// The revisions that this process is committing now. A poll can see one before its commit has
    /// returned, and its hint would send watchers to the database for events that are about to come.
    committing: Mutex<HashSet<i64>>,
    /// The hashes that the next notification will hold.
    to_notify: Mutex<HashSet<u64>>,
    has_news: Notify,
    /// Made when the first outbox listens.
    alerts: OnceLock<broadcast::Sender<DeliveryAlert>>,
    /// Changes when code in this process has submitted a task, sent a signal or begun a wait, so that a
    /// handler beside it need not wait for its next search.
    pub new_work: watch::Sender<()>,
    following: Once,
    notifying: Once,
    stop: CancellationToken,
}

/// Receives the news of one task, until it is dropped.
pub(crate) struct Watcher {
    feed: Arc<Feed>,
    key: WatchKey,
    mailbox: Arc<Mailbox>,
}

/// While it lives, polls give no hint of its revisions.
pub(crate) struct Committing {
    feed: Arc<Feed>,
    revisions: Vec<i64>,
}

impl Feed {
    /// Its background tasks start only when they are first needed.
    pub fn new(db: Arc<Database>, poll_interval: Option<Duration>) -> Arc<Self> {
        Arc::new(Self {
            db,
            poll_interval,
            name: format!("{:x}", random_id()),
            watched: Mutex::default(),
            commits: AtomicU64::new(0),
            committing: Mutex::default(),
            to_notify: Mutex::default(),
            has_news: Notify::new(),
            alerts: OnceLock::new(),
            new_work: watch::Sender::new(()),
            following: Once::new(),
            notifying: Once::new(),
            stop: CancellationToken::new(),
        })
    }

    /// Tells the watcher that the task may have changed. Call it before reading the task, so that no
    /// change falls between the two.
    pub fn watch_hints(self: &Arc<Self>, id: &str) -> Watcher {
        self.watch(id, Wants::Hints)
    }

    /// As [`Self::watch_hints`], and also passes on the events that this process commits.
    pub fn watch_events(self: &Arc<Self>, id: &str) -> Watcher {
        self.watch(id, Wants::Events)
    }

    pub fn watch(self: &Arc<Self>, id: &str, wants: Wants) -> Watcher {
        self.following.call_once(|| {
            self.spawn(self.clone().poll());
            if self.db.settings.listen {
                self.spawn(self.clone().listen());
            }
        });
        let (key, mailbox) = ((hash(id), id.to_owned()), Arc::new(Mailbox::new(wants)));
        self.watched.lock().entry(key.clone()).or_default().push(mailbox.clone());
        Watcher { feed: self.clone(), key, mailbox }
    }

    /// Call it before a commit, and keep the result until [`Self::changed`] has reported that commit.
    pub fn committing(self: &Arc<Self>, revisions: Vec<i64>) -> Committing {
        self.committing.lock().extend(&revisions);
        Committing { feed: self.clone(), revisions }
    }

    /// Reports a commit of this process. `row` is `None` after a delete. Other processes are notified
    /// only of tasks that a handler runs, so the plain store never pays for notifications.
    pub(super) fn changed(
        self: &Arc<Self>,
        id: &str,
        row: Option<&TaskRow>,
        commit: Option<RunCommit<'_>>,
    ) {
        self.publish(id, row.map(RowMark::of), self.commits.fetch_add(1, Relaxed) + 1, commit);
        let keeps_events = row.is_some_and(|row| row.events_from.is_some());
        if keeps_events && self.db.dialect() == Dialect::Postgres {
            self.notifying.call_once(|| self.spawn(self.clone().notify()));
            self.to_notify.lock().insert(hash(id));
            self.has_news.notify_one();
        }
    }

    pub fn delivery_alerts(&self) -> broadcast::Receiver<DeliveryAlert> {
        self.alerts.get_or_init(|| broadcast::Sender::new(WAITING_ALERTS)).subscribe()
    }

    /// With `watch_from`, the alert has a head start from that row.
    pub fn alert_outbox(
        self: &Arc<Self>,
        agent: &Arc<str>,
        task_id: &str,
        watch_from: Option<&TaskRow>,
    ) {
        if let Some(alerts) = self.alerts.get() {
            let head_start = watch_from
                .map(|row| HeadStart { watcher: self.watch_events(task_id), row: row.clone() });
            let (agent, task_id, head_start) =
                (agent.clone(), task_id.to_owned(), Arc::new(head_start.into()));
            let _ = alerts.send(DeliveryAlert { agent, task_id, head_start });
        }
    }

    pub fn watched_tasks(&self) -> usize {
        self.watched.lock().len()
    }

    pub fn stop(&self) {
        self.stop.cancel();
        let watched = std::mem::take(&mut *self.watched.lock());
        watched.values().flatten().for_each(|mailbox| mailbox.close());
    }

    fn spawn(&self, worker: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(worker));
    }

    /// Returns false if a mailbox took the hint for an old one.
    fn publish(&self, id: &str, hint: Hint, as_of: u64, commit: Option<RunCommit<'_>>) -> bool {
        let watched = self.watched.lock();
        let mailboxes =
            (!watched.is_empty()).then(|| watched.get(&(hash(id), id.to_owned()))).flatten();
        mailboxes.into_iter().flatten().filter(|mailbox| !mailbox.post(hint, as_of, commit)).count()
            == 0
    }

    /// Reads these tasks' rows, and gives their watchers a hint. Returns the tasks whose hint was held back.
    async fn refresh(&self, mut ids: Vec<String>) -> Vec<String> {
        if ids.is_empty() {
            return ids;
        }
        let as_of = self.commits.load(Relaxed);
        match tasks::revisions(&self.db, &ids).await {
            Ok(revisions) => ids.retain(|id| {
                let hint = revisions.get(id).copied();
                hint.is_some_and(|it| self.committing.lock().contains(&it.revision))
                    || !self.publish(id, hint, as_of, None)
            }),
            Err(error) => tracing::warn!(%error, "could not check the watched tasks"),
        }
        ids
    }

    async fn poll(self: Arc<Self>) {
        let default = Duration::from_millis(self.db.dialect().pick(50, 250));
        let (mut intervals, mut ids, mut next_full_poll) = (1, Vec::new(), Instant::now());
        loop {
            tokio::time::sleep(self.poll_interval.unwrap_or(default * intervals)).await;
            if !self.is_quiet().await || Instant::now() >= next_full_poll {
                ids = self.watched.lock().keys().map(|(_, id)| id.clone()).collect();
                next_full_poll = Instant::now() + QUIET_INTERVAL;
            }
            intervals = ids.len().div_ceil(TASKS_PER_INTERVAL).max(1) as u32;
            ids = self.refresh(ids).await;
        }
    }

    /// Asking takes the writing connection, which a few tasks are not worth.
    async fn is_quiet(&self) -> bool {
        self.watched.lock().len() > FEW_TASKS && !self.db.may_have_other_commits().await
    }

    async fn listen(self: Arc<Self>) {
        let mut backoff = Backoff::default();
        loop {
            // While the server is short of connections, we give up this one and rely on polling.
            while self.db.is_crowded() {
                tokio::time::sleep(Duration::from_secs(5)).await;
            }
            let listening =
                tokio::time::timeout(self.db.settings.connect_timeout, self.db.driver.listen());
            match listening.await {
                Ok(Ok(payloads)) => {
                    let mut bursts = payloads.ready_chunks(256);
                    while let Some(burst) = bursts.next().await
                        && !self.db.is_crowded()
                    {
                        backoff = Backoff::default();
                        self.refresh(self.watched_among(&burst)).await;
                    }
                }
                Ok(Err(error)) => tracing::debug!(%error, "cannot listen; polling only"),
                Err(_) => tracing::debug!("cannot listen in time; polling only"),
            }
            tokio::time::sleep_until(backoff.next()).await;
        }
    }

    /// The watched tasks that other processes name in these notifications.
    fn watched_among(&self, payloads: &[String]) -> Vec<String> {
        let from_others = payloads.iter().filter(|payload| !payload.starts_with(&self.name));
        let hashes: HashSet<_> = from_others
            .flat_map(|payload| payload.split(' ').skip(1))
            .filter_map(|hex| u64::from_str_radix(hex, 16).ok())
            .collect();
        let watched = self.watched.lock();
        let keys = hashes.into_iter().flat_map(|hash| {
            let from = watched.range((hash, String::new())..).map(|(key, _)| key);
            from.take_while(move |(other, _)| *other == hash)
        });
        keys.map(|(_, id)| id.clone()).collect()
    }

    /// Notifies other processes of this one's commits. A `NOTIFY` inside a commit would hold its lock
    /// while the disk syncs, so it is sent afterwards. It holds hashes, since any role can listen.
    async fn notify(self: Arc<Self>) {
        loop {
            self.has_news.notified().await;
            let hashes: Vec<_> =
                self.to_notify.lock().drain().map(|it| format!("{it:x}")).collect();
            for hashes in hashes.chunks(HASHES_PER_NOTIFICATION) {
                let payload = format!("{} {}", self.name, hashes.join(" "));
                if let Err(error) = log::notify(&self.db, &payload).await {
                    tracing::debug!(%error, "could not notify; other replicas will poll");
                }
            }
            tokio::time::sleep(NOTIFICATION_GAP).await;
        }
    }
}

impl Drop for Committing {
    fn drop(&mut self) {
        let mut committing = self.feed.committing.lock();
        self.revisions.iter().for_each(|revision| _ = committing.remove(revision));
    }
}

impl Watcher {
    pub fn take(&mut self) -> Result<Option<News>> {
        self.mailbox.take()
    }

    /// Returns when [`Self::take`] may have something new.
    pub async fn arrival(&self) {
        self.mailbox.arrival().await;
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let mut watched = self.feed.watched.lock();
        if let Some(mailboxes) = watched.get_mut(&self.key) {
            mailboxes.retain(|mailbox| !Arc::ptr_eq(mailbox, &self.mailbox));
            if mailboxes.is_empty() {
                watched.remove(&self.key);
            }
        }
    }
}

/// The hash is FNV-1a, which stays the same across processes and releases.
pub(crate) fn hash(id: &str) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(id.as_bytes());
    hasher.finish()
}
