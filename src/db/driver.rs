//! The seam between the store and a database.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use sqlx::migrate::Migrator;

use super::sql::Sql;
use crate::error::{DatabaseError, Error, Fault, Result};
use crate::model::mutation::Mutation;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dialect {
    Sqlite,
    Postgres,
}

/// How a store's connections are shared out.
pub(crate) struct PoolSize {
    pub readers: usize,
    /// With none, writes take a reader's connection.
    pub writers: usize,
    /// How many batches may be in flight at once.
    pub lanes: usize,
    /// Whether heartbeats get a connection of their own. Otherwise they take a writer's.
    pub has_reserved: bool,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Arg<'a> {
    Int(i64),
    Text(&'a str),
    Texts(&'a [String]),
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Begin {
    Write,
    Snapshot,
}

/// What a statement runs within.
#[derive(Debug, Clone, Copy)]
#[cfg_attr(not(feature = "postgres"), allow(dead_code))]
pub(crate) struct Bounds {
    pub in_transaction: bool,
    /// How long the client waits for it.
    pub limit: Duration,
    /// How long Postgres waits for a row that someone else has locked.
    pub lock_wait: Duration,
}

/// The [`Bounds::lock_wait`] of any work but a lane's.
pub(super) const USUAL_LOCK_WAIT: Duration = Duration::from_secs(1);

/// Where a database is, without credentials.
#[derive(Clone)]
pub(crate) struct Location {
    /// The host or the socket's folder, and the port.
    pub server: Option<(String, u16)>,
    /// The database's name, or its file.
    pub name: String,
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.server {
            Some((host, port)) => write!(formatter, "{host}:{port}/{}", self.name),
            None => formatter.write_str(&self.name),
        }
    }
}

#[async_trait]
pub(crate) trait Driver: Send + Sync {
    fn dialect(&self) -> Dialect;

    fn location(&self) -> Location;

    /// How many servers [`Self::connect`] may try, each for the connect timeout.
    fn hosts(&self) -> u32 {
        1
    }

    fn pool_size(&self, max_connections: usize) -> PoolSize;

    async fn connect(&self) -> Result<Box<dyn Connection>>;

    /// As [`Self::connect`], but never on loan from the application's pool, if that can be helped.
    async fn connect_apart(&self) -> Result<Box<dyn Connection>>;

    /// Whether the store has only one connection to a server that may have no other for it.
    fn is_down_to_one_connection(&self) -> bool {
        false
    }

    /// The write-ahead log of a SQLite file that the store has opened itself.
    fn log_path(&self) -> Option<&Path> {
        None
    }

    /// Where the replicas of a SQLite file keep their lock files.
    fn lock_folder(&self) -> Option<PathBuf> {
        None
    }

    /// Payloads sent by `queries::log::notify`, until the connection is lost.
    async fn listen(&self) -> Result<BoxStream<'static, String>> {
        Ok(Box::pin(futures::stream::pending()))
    }

    async fn close(&self) {}
}

#[async_trait]
pub(crate) trait Connection: Send {
    async fn fetch(&mut self, sql: Sql<'_>, args: &[Arg<'_>], bounds: Bounds) -> Result<Vec<Row>>;

    async fn begin(&mut self, kind: Begin, bounds: Bounds) -> Result<()>;

    /// Runs SQL that takes no arguments, without preparing it.
    async fn execute(&mut self, sql: &'static str) -> Result<()>;

    /// Applies mutations, which are sorted by id, and returns the ids of the stale ones.
    /// Outside a transaction, it commits them too.
    async fn apply(&mut self, batch: &[&Mutation], bounds: Bounds) -> Result<Vec<String>>;

    /// Inside a transaction, checks what a write needs, and makes its commit as hard as a write's.
    async fn probe(&mut self) -> Result<()>;

    /// Returns once Postgres's synchronous standbys, if it has any, hold all that is committed.
    async fn await_standbys(&mut self) -> Result<()> {
        Ok(())
    }

    /// False only if no other connection has committed since this one last asked.
    async fn may_have_missed_commits(&mut self) -> Result<bool> {
        Ok(true)
    }

    /// Copies SQLite's write-ahead log into the file, and cuts it to nothing.
    async fn empty_log(&mut self) -> Result<()> {
        Ok(())
    }

    /// Makes what room it can on SQLite's full disk. Only a delete may use the reserve.
    async fn free_disk_space(&mut self, _is_for_delete: bool) -> Result<()> {
        Ok(())
    }

    /// Checks and sets whatever belongs to the database as a whole, once it is known to be ours.
    async fn adopt(&mut self) -> Result<()>;

    /// Records migrations up to `baseline` as applied and runs the rest, in one transaction that
    /// excludes other migrators, so that a crash leaves nothing half made. The client waits for `limit`.
    async fn migrate(&mut self, migrator: &Migrator, baseline: i64, limit: Duration) -> Result<()>;

    /// Whether it comes from the application's pool, and goes back there after each use.
    fn is_borrowed(&self) -> bool;

    /// Takes a Postgres advisory lock for the session, or confirms that it still has it. Returns the
    /// session's id, or `None` if a pooler makes such a lock meaningless.
    async fn hold_lock(&mut self, _key: i64) -> Result<Option<i64>> {
        Ok(None)
    }

    async fn release_lock(&mut self, _key: i64) -> Result<()> {
        Ok(())
    }

    async fn close(self: Box<Self>);

    /// Lets go of a connection whose state is unknown.
    fn abandon(self: Box<Self>);
}

/// A connection that is the store's own, or on loan from the application's pool.
pub(super) enum Held<DB: sqlx::Database> {
    Own(DB::Connection),
    Borrowed(sqlx::pool::PoolConnection<DB>),
}

impl<DB: sqlx::Database> Held<DB> {
    pub fn get(&mut self) -> &mut DB::Connection {
        match self {
            Self::Own(connection) => connection,
            Self::Borrowed(connection) => connection,
        }
    }

    pub fn is_borrowed(&self) -> bool {
        matches!(self, Self::Borrowed(_))
    }

    pub fn into_own(self) -> Self {
        match self {
            Self::Borrowed(connection) => Self::Own(connection.detach()),
            own => own,
        }
    }

    pub async fn close(self) {
        if let Self::Own(connection) = self
            && let Err(error) = sqlx::Connection::close(connection).await
        {
            tracing::debug!(%error, "a connection did not close cleanly");
        }
    }
}

pub(super) trait Columns: Send + Sync {
    fn int(&self, index: usize) -> Result<Option<i64>, sqlx::Error>;
    fn text(&self, index: usize) -> Result<Option<&str>, sqlx::Error>;
}

impl<R> Columns for R
where
    R: sqlx::Row,
    usize: sqlx::ColumnIndex<R>,
    for<'r> i64: sqlx::Decode<'r, R::Database> + sqlx::Type<R::Database>,
    for<'r> &'r str: sqlx::Decode<'r, R::Database> + sqlx::Type<R::Database>,
{
    fn int(&self, index: usize) -> Result<Option<i64>, sqlx::Error> {
        self.try_get(index)
    }

    fn text(&self, index: usize) -> Result<Option<&str>, sqlx::Error> {
        self.try_get(index)
    }
}

/// A row from either database. Every column we read is a 64-bit integer or text.
pub(crate) struct Row(Box<dyn Columns>);

impl Row {
    pub(super) fn new(columns: impl Columns + 'static) -> Self {
        Self(Box::new(columns))
    }

    pub(super) fn optional_int(&self, index: usize) -> Result<Option<i64>> {
        self.0.int(index).map_err(unreadable)
    }

    pub(super) fn optional_text(&self, index: usize) -> Result<Option<&str>> {
        self.0.text(index).map_err(unreadable)
    }

    pub(super) fn int(&self, index: usize) -> Result<i64> {
        self.optional_int(index)?.ok_or_else(|| null_column(index))
    }

    pub(super) fn text(&self, index: usize) -> Result<&str> {
        self.optional_text(index)?.ok_or_else(|| null_column(index))
    }

    pub(super) fn optional_string(&self, index: usize) -> Result<Option<String>> {
        Ok(self.optional_text(index)?.map(String::from))
    }

    pub(super) fn string(&self, index: usize) -> Result<String> {
        self.text(index).map(String::from)
    }

    /// The answer to a statement that returns one count, or zero if it returned nothing.
    pub(super) fn count(rows: &[Self]) -> Result<u64> {
        let count = rows.first().map(|row| row.optional_int(0)).transpose()?;
        Ok(count.flatten().unwrap_or(0).max(0) as u64)
    }
}

fn null_column(index: usize) -> Error {
    unreadable(format_args!("column {index} is null"))
}

fn unreadable(cause: impl fmt::Display) -> Error {
    DatabaseError::new(Fault::Refused, cause.to_string()).into()
}

/// Sorts a driver's error, given what the database's own codes mean.
pub(super) fn classify(error: &sqlx::Error, fault_of_code: impl FnOnce(&str) -> Fault) -> Error {
    let (fault, message) = match error {
        sqlx::Error::Database(reported) => {
            let code = reported.code().map(String::from);
            let fault = code.as_deref().map_or(Fault::Refused, fault_of_code);
            return DatabaseError::new(fault, reported.message()).with_code(code).into();
        }
        sqlx::Error::PoolClosed => return Error::Closed,
        sqlx::Error::PoolTimedOut => (Fault::Busy, error.to_string()),
        sqlx::Error::Io(_)
        | sqlx::Error::Tls(_)
        | sqlx::Error::Protocol(_)
        | sqlx::Error::WorkerCrashed => (Fault::Lost, error.to_string()),
        _ => (Fault::Refused, error.to_string()),
    };
    DatabaseError::new(fault, message).into()
}
