//! The current time, and random ids. The code in `model/` takes both as arguments, so that its tests
//! can choose them.

use std::time::Duration;

pub(crate) use crate::db::random_id;

/// Nanoseconds since 1970.
pub(crate) fn now() -> i64 {
    time::OffsetDateTime::now_utc().unix_timestamp_nanos().try_into().unwrap_or(i64::MAX)
}

/// The time this long before now, in nanoseconds since 1970.
pub(crate) fn ago(age: Duration) -> i64 {
    now().saturating_sub(age.as_nanos().try_into().unwrap_or(i64::MAX))
}
