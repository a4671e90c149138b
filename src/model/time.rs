//! Times as the tables hold them. The store's own instants are nanoseconds since 1970.

use std::time::Duration;

use chrono::{DateTime, Datelike, SecondsFormat, Utc};
use time::OffsetDateTime;

use crate::error::{Error, Result};

/// Longer waits are cut to this, so that the time at which they end can be stored.
pub(crate) const CENTURY: Duration = Duration::from_secs(36_525 * 24 * 60 * 60);

/// Sorts before every status time, and after the lack of one.
pub(crate) const START_OF_TIME: &str = "0";

/// Sorts after every status time.
pub(crate) const END_OF_TIME: &str = "~";

pub(crate) fn date_time(nanos: i64) -> DateTime<Utc> {
    DateTime::from_timestamp_nanos(nanos)
}

pub(crate) fn instant(nanos: i64) -> OffsetDateTime {
    OffsetDateTime::UNIX_EPOCH + time::Duration::nanoseconds(nanos)
}

/// A time by the database's clock, which counts milliseconds.
pub(crate) fn instant_ms(millis: i64) -> OffsetDateTime {
    instant(millis.saturating_mul(1_000_000))
}

/// A created, updated or ended time that comes from outside the store.
pub(crate) fn nanos(time: DateTime<Utc>) -> Result<i64> {
    time.timestamp_nanos_opt().ok_or_else(|| {
        Error::Invalid(format!(
            "{time} is outside the years 1678 to 2261, which record times cover"
        ))
    })
}

/// A status time as text of one width, which sorts as the times do. An `i64` of nanoseconds could
/// not span the years 1 to 9999. No time at all sorts first.
pub(crate) fn status_time(time: Option<DateTime<Utc>>) -> String {
    match time {
        Some(time) if time.year() > 9999 => END_OF_TIME.to_owned(),
        Some(time) if time.year() < 1 => START_OF_TIME.to_owned(),
        Some(time) => time.to_rfc3339_opts(SecondsFormat::Nanos, true),
        None => String::new(),
    }
}
