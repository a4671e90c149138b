use std::fmt;

use a2a::TaskState;
use a2a_server::task_store::TaskVersion;

/// Postgres's SQLSTATE.
const TOO_MANY_CONNECTIONS: &str = "53300";

/// A `Result` whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Everything that can go wrong in the store.
///
/// No variant holds a password or a push credential. Converting to [`a2a::A2AError`] gives a
/// client the right A2A code and nothing about the database, and logs the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No such task, or it belongs to another owner.
    #[error("task {id:?} was not found")]
    #[non_exhaustive]
    NotFound {
        /// The task's id.
        id: String,
    },

    /// A task with this id is already stored.
    #[error("task {id:?} already exists")]
    #[non_exhaustive]
    AlreadyExists {
        /// The task's id.
        id: String,
    },

    /// The task has ended, and a terminal state never becomes another state.
    #[error("task {id:?} is in terminal state {state:?} and cannot transition to {requested:?}")]
    #[non_exhaustive]
    Terminal {
        /// The task's id.
        id: String,
        /// The state it ended in.
        state: TaskState,
        /// The state that was asked for.
        requested: TaskState,
    },

    /// The task had already ended when a cancel reached it.
    #[error("task {id:?} cannot be canceled: it has ended as {state:?}")]
    #[non_exhaustive]
    NotCancelable {
        /// The task's id.
        id: String,
        /// The state it ended in.
        state: TaskState,
    },

    /// The task had already ended when a signal reached it.
    #[error("task {id:?} takes no signal: it has ended as {state:?}")]
    #[non_exhaustive]
    Ended {
        /// The task's id.
        id: String,
        /// The state it ended in.
        state: TaskState,
    },

    /// Too many signals or submitted tasks are waiting. Nothing was written, and there will be room once
    /// runs have taken some.
    #[error("{reason}")]
    #[non_exhaustive]
    Full {
        /// Which limit was met.
        reason: String,
    },

    /// Another writer got there first. Nothing was written.
    #[error("conflict on task {id:?}: {reason}")]
    #[non_exhaustive]
    Conflict {
        /// The task's id.
        id: String,
        /// What the write ran into.
        reason: ConflictReason,
    },

    /// The store is at [`Retention::max_tasks`](crate::Retention::max_tasks) with tasks that have not ended.
    #[error(
        "the store is at its cap of {max_tasks} tasks and all are active; raise the cap, or set \
         an idle age (`Retention::idle_for`) so that abandoned tasks expire"
    )]
    #[non_exhaustive]
    Capacity {
        /// The cap.
        max_tasks: u64,
    },

    /// The input breaks a limit or is malformed. Nothing was written.
    #[error("{0}")]
    Invalid(String),

    /// The connection string or an option is wrong.
    #[error("{0}")]
    Config(String),

    /// The database has no schema, or one that this version cannot use.
    #[error("{0}")]
    Schema(String),

    /// A task, a push config or a stored header is encrypted, and its key is missing or wrong. Nothing was
    /// written.
    #[error("{0}")]
    Key(String),

    /// What is stored for a task cannot be read.
    #[error("task {id:?} is damaged: {reason}")]
    #[non_exhaustive]
    Corrupt {
        /// The task's id.
        id: String,
        /// What is wrong with it.
        reason: String,
    },

    /// A watcher fell so far behind that events it had not seen are gone.
    #[error("the subscription to task {id:?} fell behind; subscribe again")]
    #[non_exhaustive]
    Lagged {
        /// The task's id.
        id: String,
    },

    /// The database could not be reached in time, or stayed out of disk or memory. Nothing was
    /// written, so a retry is safe.
    #[error("the database is unavailable: {0}")]
    Unavailable(DatabaseError),

    /// A write was sent and its answer was lost. Read the task before repeating the write.
    #[error("a write to task {id:?} may or may not have been committed: {cause}")]
    #[non_exhaustive]
    OutcomeUnknown {
        /// The task's id.
        id: String,
        /// Why there is no answer.
        cause: DatabaseError,
    },

    /// The database refused, for a reason that a retry will not cure, such as a missing right.
    #[error("the database failed: {0}")]
    Database(DatabaseError),

    /// Reading an import or writing an export failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),

    /// The store has been closed, or the runtime that opened it has shut down.
    #[error("the store is closed")]
    Closed,
}

impl Error {
    /// Whether the fault lies in reaching the database, and so may pass by itself.
    ///
    /// A call on tasks has already been retried, as far as its
    /// [timeout](crate::StoreOptions::timeout) allows and a retry is safe.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unavailable(_) | Self::OutcomeUnknown { .. })
    }

    /// Whether one task cannot be read, because it is damaged or its key is missing.
    pub(crate) fn is_unreadable(&self) -> bool {
        matches!(self, Self::Corrupt { .. } | Self::Key(_))
    }

    /// A short, stable name for logs and metrics.
    pub(crate) fn label(&self) -> &'static str {
        match self {
            Self::NotFound { .. } => "not_found",
            Self::AlreadyExists { .. } => "already_exists",
            Self::Terminal { .. } => "terminal",
            Self::NotCancelable { .. } => "not_cancelable",
            Self::Ended { .. } => "ended",
            Self::Full { .. } => "full",
            Self::Conflict { .. } => "conflict",
            Self::Capacity { .. } => "capacity",
            Self::Invalid(_) => "invalid",
            Self::Config(_) => "config",
            Self::Schema(_) => "schema",
            Self::Key(_) => "key",
            Self::Corrupt { .. } => "corrupt",
            Self::Lagged { .. } => "lagged",
            Self::Unavailable(_) => "unavailable",
            Self::OutcomeUnknown { .. } => "outcome_unknown",
            Self::Database(_) => "database",
            Self::Io(_) => "io",
            Self::Closed => "closed",
        }
    }

    pub(crate) fn not_found(id: &str) -> Self {
        Self::NotFound { id: id.to_owned() }
    }

    pub(crate) fn conflict(id: &str, reason: ConflictReason) -> Self {
        let id = id.to_owned();
        Self::Conflict { id, reason }
    }

    pub(crate) fn corrupt(id: &str, reason: impl fmt::Display) -> Self {
        let (id, reason) = (id.to_owned(), reason.to_string());
        Self::Corrupt { id, reason }
    }

    /// serde's own message for a value of the wrong shape quotes it, and a task's text may be in no log.
    pub(crate) fn undecodable(
        id: &str,
        failure: impl fmt::Display,
        cause: &serde_json::Error,
    ) -> Self {
        match cause.is_data() {
            true => Self::corrupt(
                id,
                format_args!("{failure}: an unexpected value near byte {}", cause.column()),
            ),
            false => Self::corrupt(id, format_args!("{failure}: {cause}")),
        }
    }

    /// The database's own failure, if that is what this is.
    pub(crate) fn cause(&self) -> Option<&DatabaseError> {
        match self {
            Self::Unavailable(cause) | Self::Database(cause) => Some(cause),
            _ => None,
        }
    }

    pub(crate) fn out_of_connections() -> Self {
        let cause = DatabaseError::new(Fault::Busy, "the server has no connection to spare");
        cause.with_code(Some(TOO_MANY_CONNECTIONS.to_owned())).into()
    }

    pub(crate) fn is_out_of_connections(&self) -> bool {
        self.cause().and_then(DatabaseError::code) == Some(TOO_MANY_CONNECTIONS)
    }

    /// Whether a key was taken, as the database or the planner found.
    pub(crate) fn is_duplicate_key(&self) -> bool {
        matches!(self, Self::AlreadyExists { .. })
            || matches!(self.cause().and_then(DatabaseError::code), Some("23505" | "1555" | "2067"))
    }

    pub(crate) fn fault(&self) -> Option<Fault> {
        self.cause().map(|cause| cause.fault)
    }
}

/// Why a write was refused with [`Error::Conflict`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConflictReason {
    /// The task has changed since it was read.
    #[error("it was read at version {expected} and has changed; it is now at version {actual}")]
    #[non_exhaustive]
    Version {
        /// The version that the writer had read.
        expected: TaskVersion,
        /// The stored version.
        actual: TaskVersion,
    },
    /// A running turn holds the task, and its next snapshot would erase the write.
    #[error("it is leased to a running turn")]
    Leased,
    /// The writer is a turn that no longer holds the task.
    #[error("this turn has lost its lease")]
    LeaseLost,
}

/// What the database or the connection to it reported.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct DatabaseError {
    // Only the message is kept: a driver's error can quote the row that failed.
    message: String,
    code: Option<String>,
    fault: Fault,
}

impl DatabaseError {
    /// The SQLSTATE from Postgres, or the extended result code from SQLite.
    pub fn code(&self) -> Option<&str> {
        self.code.as_deref()
    }

    pub(crate) fn new(fault: Fault, message: impl Into<String>) -> Self {
        Self { message: message.into(), code: None, fault }
    }

    pub(crate) fn with_code(self, code: Option<String>) -> Self {
        Self { code, ..self }
    }

    pub(crate) fn with_context(self, context: impl fmt::Display) -> Self {
        let message = format!("{context}: {}", self.message);
        Self { message, ..self }
    }
}

impl From<DatabaseError> for Error {
    fn from(cause: DatabaseError) -> Self {
        match cause.fault {
            Fault::Refused => Self::Database(cause),
            _ => Self::Unavailable(cause),
        }
    }
}

/// What a failure means for the work that met it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The connection is gone, and whatever was sent on it may have committed.
    Lost,
    /// The server takes no writes. After a failover, a new connection may reach one that does.
    #[cfg_attr(not(feature = "postgres"), allow(dead_code))]
    Standby,
    /// The whole database is taken for now.
    Busy,
    /// Some row is taken for now.
    #[cfg_attr(not(feature = "postgres"), allow(dead_code))]
    Locked,
    /// The database is out of disk or memory for now, though a smaller write may still fit.
    Exhausted,
    /// A retry would fail in the same way.
    Refused,
}
