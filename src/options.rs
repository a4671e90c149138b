//! What a store can be told when it is opened. This module depends on no layer.

mod key;
#[cfg(feature = "encryption")]
mod key_ring;
mod retention;

use std::time::Duration;

pub(crate) use self::key::{Key, Series, key_id};
#[cfg(feature = "encryption")]
pub use self::key_ring::KeyRing;
pub use self::retention::Retention;

/// Longer waits are cut to this, so that adding one to the clock cannot overflow.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// What `max_connections` may be, whether an option or a URL gives it.
pub(crate) const POOL_SIZES: std::ops::RangeInclusive<usize> = 1..=10_000;

/// How to open a [`SqlTaskStore`](crate::SqlTaskStore). Every option has a default that suits production.
///
/// ```
/// # #[tokio::main] async fn main() -> a2a_sql_store::Result<()> {
/// use std::time::Duration;
/// use a2a_sql_store::{Retention, SqlTaskStore};
///
/// let store = SqlTaskStore::options()
///     .max_connections(20)
///     .retention(Retention::new().ended_for(Duration::from_secs(3600)))
///     .connect("sqlite::memory:")
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct StoreOptions {
    pub(crate) settings: Settings,
    pub(crate) max_task_bytes: usize,
    pub(crate) cache_bytes: usize,
    pub(crate) write_queue_bytes: usize,
    pub(crate) poll_interval: Option<Duration>,
    pub(crate) retention: Retention,
    pub(crate) timeline: bool,
    pub(crate) encrypt_tasks: bool,
}

/// The options that concern connections, and reading what is stored.
#[derive(Debug, Clone)]
pub(crate) struct Settings {
    pub max_connections: usize,
    pub timeout: Duration,
    pub attempt_timeout: Duration,
    pub connect_timeout: Duration,
    /// Whether the program has set each. A URL may then only agree with it.
    pub has_max_connections: bool,
    pub has_connect_timeout: bool,
    pub schema: Option<String>,
    /// An import's source has no option `schema`, so its URL's parameter of that name stands in.
    pub is_source: bool,
    pub relaxed_durability: bool,
    pub listen: bool,
    pub migrate: bool,
    pub read_only: bool,
    /// The current one is first.
    pub keys: Vec<Key>,
}

impl Settings {
    /// How long a transaction that holds tasks' rows may sit idle on Postgres.
    pub fn idle_in_transaction_ms(&self) -> i64 {
        self.attempt_timeout.as_millis().clamp(1000, 60_000) as i64
    }
}

impl Default for StoreOptions {
    fn default() -> Self {
        Self {
            settings: Settings {
                max_connections: 10,
                timeout: Duration::from_secs(30),
                attempt_timeout: Duration::from_secs(10),
                connect_timeout: Duration::from_secs(5),
                has_max_connections: false,
                has_connect_timeout: false,
                schema: None,
                is_source: false,
                relaxed_durability: false,
                listen: true,
                migrate: true,
                read_only: false,
                keys: Vec::new(),
            },
            max_task_bytes: 64 << 20,
            cache_bytes: 32 << 20,
            write_queue_bytes: 32 << 20,
            poll_interval: None,
            retention: Retention::new(),
            timeline: false,
            encrypt_tasks: false,
        }
    }
}

impl StoreOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many connections the store may use. Default: 10.
    ///
    /// Listening for other replicas takes one more, as does each export or verify while it runs.
    /// On SQLite, or below 4, so do heartbeats. Where the server has fewer to give, the store
    /// shares those that it gets.
    pub fn max_connections(mut self, connections: u32) -> Self {
        self.settings.max_connections = connections as usize;
        self.settings.has_max_connections = true;
        self
    }

    /// How long one call may take, retries through an outage included. Default: 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout.min(LONGEST_WAIT);
        self
    }

    /// How long a statement may go unanswered before it is retried. Postgres ends it too.
    /// Each such retry gets twice as long. Default: 10 s.
    pub fn attempt_timeout(mut self, timeout: Duration) -> Self {
        self.settings.attempt_timeout = timeout.min(LONGEST_WAIT);
        self
    }

    /// How long opening one connection may take. Default: 5 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.settings.connect_timeout = timeout.min(LONGEST_WAIT);
        self.settings.has_connect_timeout = true;
        self
    }

    /// The largest task to accept, as compact JSON. Default: 64 MiB. At most 256 MiB.
    ///
    /// The status that fails or cancels a task may take it 64 KiB further.
    pub fn max_task_bytes(mut self, bytes: usize) -> Self {
        self.max_task_bytes = bytes;
        self
    }

    /// Memory for the last snapshot of each running task. Default: 32 MiB.
    ///
    /// An update whose previous snapshot is here writes only what changed; any other writes the
    /// whole task. Make it larger than all the tasks that one process streams at a time.
    pub fn cache_bytes(mut self, bytes: usize) -> Self {
        self.cache_bytes = bytes;
        self
    }

    /// Memory for writes that await their commit. Past it, writers wait. Default: 32 MiB.
    pub fn write_queue_bytes(mut self, bytes: usize) -> Self {
        self.write_queue_bytes = bytes;
        self
    }

    /// How often watched tasks are checked for other processes' writes, in one query.
    /// Default: 50 ms on SQLite, and 250 ms on Postgres, where it only backs up notifications, for each
    /// 2,000 tasks that are watched.
    pub fn poll_interval(mut self, interval: Duration) -> Self {
        self.poll_interval = Some(interval.clamp(Duration::from_millis(1), LONGEST_WAIT));
        self
    }

    /// Whether to `LISTEN` on Postgres for other processes' writes. Default: on.
    ///
    /// Turn it off behind a pooler in transaction mode, where it cannot work, or to save its
    /// connection. Subscribers then hear of those writes at the next [poll](Self::poll_interval).
    pub fn listen(mut self, listen: bool) -> Self {
        self.settings.listen = listen;
        self
    }

    /// The Postgres schema, set as the connections' `search_path` and created by the migration if
    /// it is missing. Opening fails if a pooler drops the setting. SQLite refuses it.
    pub fn schema(mut self, schema: impl Into<String>) -> Self {
        self.settings.schema = Some(schema.into());
        self
    }

    /// Acknowledges writes before they reach the disk. Default: off.
    ///
    /// A power cut, or a crash of the Postgres server, may then lose the last writes. It cannot
    /// damage the database.
    pub fn relaxed_durability(mut self, relaxed: bool) -> Self {
        self.settings.relaxed_durability = relaxed;
        self
    }

    /// Whether opening may create the database and bring its schema up to date. Default: on.
    ///
    /// With this off, a database that is missing or has an older format is refused.
    pub fn migrate(mut self, migrate: bool) -> Self {
        self.settings.migrate = migrate;
        self
    }

    /// Removes old tasks in the background, and caps their number. Default: keeps everything.
    pub fn retention(mut self, retention: Retention) -> Self {
        self.retention = retention;
        self
    }

    /// Records each change of a task's state, with its time, its cause and the replica, for
    /// [`timeline`](crate::SqlTaskStore::timeline). Default: off.
    ///
    /// It adds one row to each such commit. Turn it on in every process that writes tasks.
    pub fn timeline(mut self, keep: bool) -> Self {
        self.timeline = keep;
        self
    }

    /// Encrypts push configs and stored headers with the ring's current key, and reads with any of its keys.
    /// A task that is encrypted stays so. No other is, without [`Self::encrypt_tasks`].
    #[cfg(feature = "encryption")]
    pub fn keys(mut self, keys: KeyRing) -> Self {
        self.settings.keys = keys.keys;
        self
    }

    /// [Encrypts all task text](crate::manual::encryption) that this store writes. Default: off.
    ///
    /// Opening fails without [`Self::keys`].
    #[cfg(feature = "encryption")]
    pub fn encrypt_tasks(mut self, encrypt: bool) -> Self {
        self.encrypt_tasks = encrypt;
        self
    }

    /// These limits, for a database that must be left exactly as it is.
    pub(crate) fn for_reading(&self) -> Self {
        let mut options = self.clone().migrate(false).retention(Retention::new());
        options.settings.read_only = true;
        options
    }
}
