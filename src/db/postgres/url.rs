//! Postgres URLs, read so that no part of a password can reach an error or a log.

use sqlx::ConnectOptions;
use sqlx::postgres::PgConnectOptions;
use url::Url;

use crate::error::{Error, Result};

/// sqlx logs any other parameter with its value, which may be a secret such as `sslpassword`.
const KNOWN_PARAMETERS: &[&str] = &[
    "application_name",
    "dbname",
    "host",
    "hostaddr",
    "options",
    "password",
    "port",
    "ssl-ca",
    "ssl-cert",
    "ssl-key",
    "ssl-mode",
    "ssl-root-cert",
    "sslcert",
    "sslkey",
    "sslmode",
    "sslrootcert",
    "statement-cache-capacity",
    "user",
];

pub(super) fn parse(text: &str) -> Result<PgConnectOptions> {
    let invalid = |cause: &dyn std::fmt::Display| {
        Error::Config(format!(
            "the Postgres URL is not valid: {cause}; write postgres://USER:PASSWORD@HOST:PORT/NAME, \
             and percent-encode any of @ / ? # % in the password"
        ))
    };
    let mut url = Url::parse(text).map_err(|cause| invalid(&cause))?;
    // Each of these means that a password was cut short, and its pieces taken for other parts.
    let stray_at = url.path().contains('@') || url.query_pairs().any(|(key, _)| key.contains('@'));
    if stray_at || url.fragment().is_some() {
        return Err(invalid(&"it has a stray @ or #"));
    }
    let (known, ignored): (Vec<_>, Vec<_>) =
        url.query_pairs().into_owned().map(ssl_as_sslmode).partition(|(key, _)| {
            KNOWN_PARAMETERS.contains(&key.as_str()) || key.starts_with("options[")
        });
    for (parameter, _) in ignored {
        tracing::warn!(?parameter, "ignoring an unknown parameter of the Postgres URL");
    }
    url.query_pairs_mut().clear().extend_pairs(known);
    PgConnectOptions::from_url(&url).map_err(|cause| invalid(&cause))
}

/// asyncpg and JDBC say `ssl`. Ignoring it would connect with less safety than was asked for.
fn ssl_as_sslmode((key, value): (String, String)) -> (String, String) {
    if key != "ssl" {
        return (key, value);
    }
    let mode = match value.to_ascii_lowercase().as_str() {
        "true" => "require".to_owned(),
        "false" => "disable".to_owned(),
        _ => value,
    };
    ("sslmode".to_owned(), mode)
}
