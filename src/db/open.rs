//! Picks the driver that a connection string asks for.

use std::sync::Arc;

use super::url::{check_schema, dialect};
use super::{Dialect, Driver, Settings};
use crate::error::Result;

/// A URL may hold limits, which go into `settings`.
pub(crate) async fn driver(url: &str, settings: &mut Settings) -> Result<Arc<dyn Driver>> {
    let dialect = dialect(url)?;
    check_schema(dialect, settings.schema.as_deref())?;
    match dialect {
        #[cfg(feature = "sqlite")]
        Dialect::Sqlite => Ok(Arc::new(super::sqlite::Sqlite::open(url, settings).await?)),
        #[cfg(not(feature = "sqlite"))]
        Dialect::Sqlite => Err(disabled("sqlite")),
        #[cfg(feature = "postgres")]
        Dialect::Postgres => {
            Ok(Arc::new(super::postgres::Postgres::open(super::url::trimmed(url), settings)?))
        }
        #[cfg(not(feature = "postgres"))]
        Dialect::Postgres => Err(disabled("postgres")),
    }
}

#[cfg(not(all(feature = "sqlite", feature = "postgres")))]
fn disabled(feature: &str) -> crate::error::Error {
    crate::error::Error::Config(format!(
        "this URL needs a2a-sql-store's `{feature}` feature, which is off"
    ))
}
