//! SQLite: one writing connection and a pool of readers, on a write-ahead log.

mod apply;
mod file;
mod reserve;
pub(super) mod statements;

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use sqlx::migrate::Migrator;
use sqlx::sqlite::{SqliteConnectOptions, SqliteConnection, SqlitePool, SqliteSynchronous};
use sqlx::{ConnectOptions, Connection as _};
use tokio::sync::Mutex;
use tokio::time::Instant;

use self::reserve::{BYTES_TO_OPEN, Reserve};
use super::driver::{Bounds, Connection, Held, Location, PoolSize, classify};
use super::log_limit::MAX_LOG_BYTES;
use super::sql::Sql;
use super::{Apply, Arg, Begin, Dialect, Driver, Fetch, Row, Settings, warn_of_setup};
use crate::error::{DatabaseError, Error, Fault, Result};
use crate::model::mutation::Mutation;

/// SQLite's own waits grow to 100 ms, so a busy process would keep the write lock from the others.
/// We keep them short and ask again.
const BUSY_TIMEOUT: Duration = Duration::from_millis(3);
const LOCK_WAIT: Duration = Duration::from_secs(1);

/// How long a checkpoint keeps the store's writes waiting, so that short reads can end.
const CHECKPOINT_WAIT: Duration = Duration::from_millis(50);

/// Repeats `$work` while another connection holds a lock.
macro_rules! retry_while_busy {
    ($work:expr) => {
        retry_while_busy!($work, LOCK_WAIT)
    };
    ($work:expr, $limit:expr) => {{
        let started = Instant::now();
        loop {
            match $work {
                Err(error) if error.fault() == Some(Fault::Busy) && started.elapsed() < $limit => {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
                done => break done,
            }
        }
    }};
}

pub(crate) enum Sqlite {
    File {
        options: SqliteConnectOptions,
        reserve: Arc<Reserve>,
        log: PathBuf,
    },
    /// The database lives as long as one connection does, so one is held and never used.
    Memory(SqliteConnectOptions, Mutex<Option<SqliteConnection>>),
    Pool(SqlitePool),
}

impl Sqlite {
    pub async fn open(url: &str, settings: &mut Settings) -> Result<Self> {
        let (trailing, url) = (&url[url.trim_end().len()..], super::url::trimmed(url));
        let options = SqliteConnectOptions::from_str(url)
            .map_err(|error| Error::Config(format!("the SQLite URL is not valid: {error}")))?;
        let path = options.get_filename().to_owned();
        if path.as_os_str().is_empty() {
            let advice = "write sqlite:tasks.db for a file, or sqlite::memory:";
            return Err(Error::Config(format!("the SQLite URL names no file; {advice}")));
        }
        let synchronous = match settings.relaxed_durability {
            true => SqliteSynchronous::Normal,
            false => SqliteSynchronous::Full,
        };
        let options = options
            .synchronous(synchronous)
            // On macOS a plain fsync leaves the data in the drive's cache.
            .pragma("fullfsync", "ON")
            .pragma("journal_size_limit", MAX_LOG_BYTES.to_string())
            // Always on, since each rewrite of a task frees pages that hold its text.
            .pragma("secure_delete", "ON")
            .pragma("temp_store", "MEMORY")
            .busy_timeout(BUSY_TIMEOUT)
            .row_buffer_size(256)
            .disable_statement_logging();
        if url.contains(":memory:") || url.contains("mode=memory") {
            let anchor = options.connect().await.map_err(failed)?;
            return Ok(Self::Memory(options, Mutex::new(Some(anchor))));
        }
        // SQLite reads a name that starts with `file:` as a URI.
        let in_uri =
            ["file://localhost", "file:"].iter().find_map(|it| path.to_str()?.strip_prefix(it));
        let path = in_uri.map_or(&*path, Path::new).to_owned();
        file::check_has_no_lookalike(&path, trailing)?;
        let query = url.split_once('?').map_or("", |(_, query)| query);
        let has = |name: &str, value: &str| {
            url::form_urlencoded::parse(query.as_bytes())
                .any(|given| given == (name.into(), value.into()))
        };
        let is_immutable = has("immutable", "true") || has("immutable", "1");
        let is_read_only = is_immutable || settings.read_only || has("mode", "ro");
        let may_create = settings.migrate && !is_read_only && !has("mode", "rw");
        if is_immutable {
            file::check_has_no_log(&path)?;
        } else if may_create {
            file::create_for_owner(&path);
        }
        if settings.migrate && !is_read_only {
            file::restrict_if_empty(&path);
        }
        let options = options.filename(&path);
        if !settings.migrate && matches!(path.try_exists(), Ok(false)) {
            return Err(Error::Schema(format!(
                "there is no database at {path:?}, and migration is off; check the path, or create \
                 one with `a2a-store migrate`"
            )));
        }
        // Nothing is written to such a file, so the journal that it has will do.
        settings.read_only = is_read_only;
        let options = options.read_only(is_read_only).create_if_missing(may_create);
        let path = path.canonicalize().unwrap_or(path);
        let (reserve, log) = (Arc::new(Reserve::beside(&path)), file::with_suffix(&path, "-wal"));
        Ok(Self::File { options, reserve, log })
    }

    async fn open_connection(&self) -> Result<Held<sqlx::Sqlite>> {
        // Opening reads the schema, which a connection that is closing locks for its checkpoint.
        retry_while_busy!(match self {
            Self::File { options, .. } | Self::Memory(options, _) => {
                options.connect().await.map(Held::Own).map_err(failed)
            }
            Self::Pool(pool) => pool.acquire().await.map(Held::Borrowed).map_err(failed),
        })
    }
}

#[async_trait]
impl Driver for Sqlite {
    fn dialect(&self) -> Dialect {
        Dialect::Sqlite
    }

    fn location(&self) -> Location {
        let name = match self {
            Self::File { options, .. } => options.get_filename().display().to_string(),
            Self::Memory(..) => ":memory:".to_owned(),
            Self::Pool(pool) => pool.connect_options().get_filename().display().to_string(),
        };
        Location { server: None, name }
    }

    fn pool_size(&self, max_connections: usize) -> PoolSize {
        // In memory there is no log, so a reader and the writer would only block each other.
        let size = if matches!(self, Self::Memory(..)) { 1 } else { max_connections };
        let writers = usize::from(size > 1);
        let has_reserved = !matches!(self, Self::Memory(..));
        PoolSize { readers: size - writers, writers, lanes: 1, has_reserved }
    }

    async fn connect(&self) -> Result<Box<dyn Connection>> {
        let reserve =
            if let Self::File { reserve, .. } = self { Some(reserve.clone()) } else { None };
        let held = match self.open_connection().await {
            Err(error)
                if error.fault() == Some(Fault::Exhausted)
                    && reserve.as_ref().is_some_and(|it| it.release(BYTES_TO_OPEN)) =>
            {
                self.open_connection().await?
            }
            opened => opened?,
        };
        Ok(Box::new(FileConnection { held, reserve, data_version: None }))
    }

    async fn connect_apart(&self) -> Result<Box<dyn Connection>> {
        let Self::Pool(_) = self else {
            return self.connect().await;
        };
        let mut held = self.open_connection().await?;
        // A database in memory may exist only in this connection.
        if super::queries::catalog::identity(held.get()).await?.is_some_and(|file| !file.is_empty())
        {
            held = held.into_own();
        }
        Ok(Box::new(FileConnection { held, reserve: None, data_version: None }))
    }

    fn log_path(&self) -> Option<&Path> {
        if let Self::File { log, .. } = self { Some(log) } else { None }
    }

    fn lock_folder(&self) -> Option<PathBuf> {
        // Every process must find the same folder, however it spells the file's name.
        let file = Path::new(&self.location().name).canonicalize().ok();
        file.filter(|_| !matches!(self, Self::Memory(..)))
            .map(|it| file::with_suffix(&it, "-replicas"))
    }

    async fn close(&self) {
        match self {
            Self::File { reserve, .. } => reserve.close(),
            Self::Memory(_, anchor) => drop(anchor.lock().await.take()),
            Self::Pool(_) => {}
        }
    }
}

struct FileConnection {
    held: Held<sqlx::Sqlite>,
    reserve: Option<Arc<Reserve>>,
    /// As it was last read. A commit by any other connection changes it.
    data_version: Option<i64>,
}

#[async_trait]
impl Connection for FileConnection {
    async fn fetch(&mut self, sql: Sql<'_>, args: &[Arg<'_>], _: Bounds) -> Result<Vec<Row>> {
        Fetch::fetch(self.held.get(), sql, args).await
    }

    async fn begin(&mut self, kind: Begin, _: Bounds) -> Result<()> {
        match kind {
            Begin::Write => retry_while_busy!(self.execute("BEGIN IMMEDIATE").await),
            Begin::Snapshot => self.execute("BEGIN").await,
        }
    }

    async fn execute(&mut self, sql: &'static str) -> Result<()> {
        sqlx::query(sql).execute(self.held.get()).await.map(drop).map_err(failed)
    }

    async fn apply(&mut self, batch: &[&Mutation], bounds: Bounds) -> Result<Vec<String>> {
        self.reserve.iter().for_each(|reserve| reserve.keep_filled());
        if self.held.is_borrowed() {
            zero_freed_pages(self.held.get()).await?;
        }
        if bounds.in_transaction {
            return apply::apply(self.held.get(), batch, false).await.map_err(failed);
        }
        retry_while_busy!({
            let applied = apply::apply(self.held.get(), batch, true).await.map_err(failed);
            if applied.is_err() {
                // This fails where SQLite has rolled back already, or never began.
                let _ = self.execute("ROLLBACK").await;
            }
            applied
        })
    }

    async fn probe(&mut self) -> Result<()> {
        // The row goes again, but its page is written, so the commit needs room on the disk.
        self.execute(
            "INSERT INTO a2a_task_counts VALUES ('', 'probe', -1, 0); \
             DELETE FROM a2a_task_counts WHERE owner = '' AND state = 'probe'",
        )
        .await
    }

    async fn may_have_missed_commits(&mut self) -> Result<bool> {
        let version = sqlx::query_scalar("PRAGMA data_version").fetch_one(self.held.get()).await;
        let version = version.map_err(failed)?;
        Ok(self.data_version.replace(version) != Some(version))
    }

    async fn empty_log(&mut self) -> Result<()> {
        let reader = "a long read, such as an export, holds an older snapshot";
        let checkpoint = || sqlx::query_scalar("PRAGMA wal_checkpoint(TRUNCATE)");
        retry_while_busy!(
            match checkpoint().fetch_one(self.held.get()).await.map_err(failed) {
                Ok(true) => Err(DatabaseError::new(Fault::Busy, reader).into()),
                is_blocked => is_blocked.map(drop),
            },
            CHECKPOINT_WAIT
        )
    }

    async fn free_disk_space(&mut self, is_for_delete: bool) -> Result<()> {
        if let Some(reserve) = self.reserve.as_ref().filter(|_| is_for_delete) {
            reserve.release(u64::MAX);
        }
        // The next write then starts at the log's beginning, in space that the log already has.
        self.execute("PRAGMA wal_checkpoint(RESTART)").await
    }

    async fn adopt(&mut self) -> Result<()> {
        let version =
            sqlx::query_scalar("SELECT sqlite_version()").fetch_one(self.held.get()).await;
        if let Some(version) =
            version.ok().filter(|version: &String| file::has_wal_reset_bug(version))
        {
            warn_of_setup(format_args!(
                "SQLite {version} has a rare fault that can damage a database with several \
                 writers; update libsqlite3-sys, or the system's SQLite, to 3.51.3 or later"
            ));
        }
        if self.held.is_borrowed() {
            return Ok(());
        }
        // SQLite does not fail this request. It answers with the journal that it will use.
        let ask = || sqlx::query_scalar::<_, String>("PRAGMA journal_mode = WAL");
        match retry_while_busy!(ask().fetch_one(self.held.get()).await.map_err(failed))?.as_str() {
            "wal" | "memory" => Ok(()),
            journal => Err(Error::Config(format!(
                "SQLite cannot keep a write-ahead log here, and stays at journal_mode={journal}; \
                 put the file on a local disk, and leave out any `vfs`"
            ))),
        }
    }

    async fn migrate(&mut self, migrator: &Migrator, baseline: i64, _: Duration) -> Result<()> {
        let mut transaction =
            self.held.get().begin_with("BEGIN IMMEDIATE").await.map_err(failed)?;
        super::migrate::run(migrator, baseline, &mut *transaction, failed).await?;
        transaction.commit().await.map_err(failed)
    }

    fn is_borrowed(&self) -> bool {
        self.held.is_borrowed()
    }

    async fn close(self: Box<Self>) {
        self.held.close().await;
    }

    fn abandon(mut self: Box<Self>) {
        // The application's database may be in memory, and die with this connection.
        if let (Held::Borrowed(_), Ok(runtime)) =
            (&self.held, tokio::runtime::Handle::try_current())
        {
            runtime.spawn(async move { self.execute("ROLLBACK").await });
        }
    }
}

#[async_trait]
impl Fetch for SqliteConnection {
    fn dialect(&self) -> Dialect {
        Dialect::Sqlite
    }

    async fn fetch(&mut self, sql: Sql<'_>, args: &[Arg<'_>]) -> Result<Vec<Row>> {
        let query = || {
            args.iter().fold(sqlx::query(sql.text(Dialect::Sqlite)), |query, arg| match *arg {
                Arg::Int(value) => query.bind(value),
                Arg::Text(value) => query.bind(value),
                Arg::Texts(values) => query.bind(serde_json::Value::from(values).to_string()),
            })
        };
        let mut rows = retry_while_busy!(query().fetch_all(&mut *self).await.map_err(failed));
        // SQLite passes on a stale schema's error if it meets a lock while checking for a newer one.
        if rows.as_ref().is_err_and(|error| error.to_string().contains("no such table")) {
            let reload = || sqlx::query("SELECT count(*) FROM sqlite_schema");
            retry_while_busy!(reload().execute(&mut *self).await.map_err(failed))?;
            rows = retry_while_busy!(query().fetch_all(&mut *self).await.map_err(failed));
        }
        Ok(rows?.into_iter().map(Row::new).collect())
    }
}

#[async_trait]
impl Apply for SqliteConnection {
    async fn apply(&mut self, batch: &[&Mutation]) -> Result<Vec<String>> {
        zero_freed_pages(self).await?;
        apply::apply(self, batch, false).await.map_err(failed)
    }
}

/// For the application's connections. The store's own are opened with it.
async fn zero_freed_pages(connection: &mut SqliteConnection) -> Result<()> {
    sqlx::query("PRAGMA secure_delete = ON").execute(connection).await.map(drop).map_err(failed)
}

pub(super) fn failed(error: sqlx::Error) -> Error {
    classify(&error, |code| {
        const BUSY: i32 = 5;
        const LOCKED: i32 = 6;
        const NO_MEMORY: i32 = 7;
        const FULL: i32 = 13;
        const PROTOCOL: i32 = 15;
        // A quota fails a write with the first, and a full disk the log's index with the second.
        const IOERR_WRITE: i32 = 778;
        const IOERR_SHMSIZE: i32 = 4874;
        match code.parse::<i32>().map(|extended| (extended & 0xff, extended)) {
            Ok((BUSY | LOCKED | PROTOCOL, _)) => Fault::Busy,
            Ok((NO_MEMORY | FULL, _) | (_, IOERR_WRITE | IOERR_SHMSIZE)) => Fault::Exhausted,
            _ => Fault::Refused,
        }
    })
}
