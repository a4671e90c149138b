//! Decides how far back in time a search for due deliveries must look.
//!
//! A search skips the deliveries of origins that are busy, but the database still reads their rows, and
//! an origin that hangs can have very many. So while the same origins stay busy, a search reads only the
//! rows that have come due since the last one. A full search follows every so often.

use std::time::Duration;

use tokio::time::Instant;

/// A row's due time is set before its commit, so a search looks back this much further. A row whose
/// commit took even longer is found by the next full search.
const COMMIT_MARGIN: Duration = Duration::from_secs(1);

/// A search that found every due delivery, apart from those of the busy origins.
pub(super) struct LastSearch {
    pub at: Instant,
    pub busy_origins: Vec<i64>,
}

impl LastSearch {
    /// How far back the search at `now` must look. `None` means that it must be a full one.
    pub fn lookback(&self, now: Instant, busy_origins: &[i64]) -> Option<Duration> {
        let stay_busy = self.busy_origins.iter().all(|origin| busy_origins.contains(origin));
        (stay_busy && !self.busy_origins.is_empty()).then(|| now - self.at + COMMIT_MARGIN)
    }
}

/// How long to wait before repeating a query that reads the whole backlog, and took this long.
/// It keeps such queries to about a fiftieth of the time.
pub(super) fn pause_after_scan(took: Duration) -> Duration {
    (took * 50).clamp(Duration::from_secs(1), Duration::from_secs(30))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_is_full_unless_the_origins_that_were_skipped_stay_busy() {
        let (at, since) = (Instant::now(), Duration::from_secs(3));
        let short = Some(since + COMMIT_MARGIN);
        let cases: [(&[i64], &[i64], _); 5] = [
            (&[], &[], None),
            (&[], &[1], None),
            (&[1], &[1], short),
            (&[1], &[2, 1], short),
            (&[1, 2], &[1], None),
        ];
        for (then, now, lookback) in cases {
            let searched = LastSearch { at, busy_origins: then.to_vec() };
            assert_eq!(searched.lookback(at + since, now), lookback, "{then:?}, then {now:?}");
        }
    }
}
