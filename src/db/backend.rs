//! The databases whose transactions an application can share with the store.

use super::Apply;
use crate::error::Error;

/// `sqlx::Sqlite` or `sqlx::Postgres`. No other type can implement it.
pub trait Backend: Sealed {}

pub trait Sealed: sqlx::Database {
    /// Starts a transaction that can write, and that other writes to its task do not fail.
    #[doc(hidden)]
    const BEGIN: &str;

    #[doc(hidden)]
    fn lend(connection: &mut Self::Connection) -> Lent<'_>;

    #[doc(hidden)]
    fn failed(error: sqlx::Error) -> Error;
}

/// The application's connection, while the store writes on it.
#[expect(missing_debug_implementations, reason = "no user can name it")]
pub struct Lent<'a>(pub(crate) &'a mut dyn Apply);

macro_rules! backend {
    ($feature:literal, $database:ty, $driver:ident, $begin:literal) => {
        #[cfg(feature = $feature)]
        impl Backend for $database {}

        #[cfg(feature = $feature)]
        impl Sealed for $database {
            const BEGIN: &str = $begin;

            fn lend(connection: &mut Self::Connection) -> Lent<'_> {
                Lent(connection)
            }

            fn failed(error: sqlx::Error) -> Error {
                super::$driver::failed(error)
            }
        }
    };
}

backend!("sqlite", sqlx::Sqlite, sqlite, "BEGIN IMMEDIATE");
backend!("postgres", sqlx::Postgres, postgres, "BEGIN ISOLATION LEVEL READ COMMITTED");
