//! What kind of database a connection string names. No message here repeats the string: it may hold a password.

use super::Dialect;
use crate::error::{Error, Result};

pub(crate) fn dialect(url: &str) -> Result<Dialect> {
    const EXPECTED: &str = "a database URL starts with sqlite:, postgres:// or postgresql://";
    match trimmed(url).split_once(':') {
        Some(("sqlite", _)) => Ok(Dialect::Sqlite),
        Some(("postgres" | "postgresql", rest)) if rest.starts_with("//") => Ok(Dialect::Postgres),
        Some((scheme, rest)) if rest.starts_with("//") && is_scheme(scheme) => Err(Error::Config(
            format!("{scheme}:// is not a database that this store supports; {EXPECTED}"),
        )),
        _ => Err(Error::Config(format!("not a database URL; {EXPECTED}"))),
    }
}

/// A URL that is read from a secret file comes with its newline, and perhaps a byte order mark.
pub(crate) fn trimmed(url: &str) -> &str {
    url.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

/// SQLite has no schemas, and a setting is never ignored.
pub(crate) fn check_schema(dialect: Dialect, schema: Option<&str>) -> Result<()> {
    match (dialect, schema) {
        (Dialect::Sqlite, Some(_)) => Err(Error::Config(
            "the option `schema` is for Postgres; on SQLite, give the store a file of its own"
                .into(),
        )),
        _ => Ok(()),
    }
}

fn is_scheme(text: &str) -> bool {
    text.len() < 32 && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '+')
}
