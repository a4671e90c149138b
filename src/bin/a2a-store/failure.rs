//! The ways that a command can fail.

use std::io;

use a2a_sql_store::Error;

/// How a command ended.
pub type Outcome = Result<(), Failure>;

pub enum Failure {
    Arguments(clap::Error),
    Usage(String),
    Store(Error),
    NoSuchTask(String),
    /// The work ran, and some of it could not be done.
    Incomplete(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Store(error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Store(error.into())
    }
}
