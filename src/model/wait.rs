//! What a run can wait for, and when a retry comes.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::run::{JobState, RunRow};
use super::time::CENTURY;

/// The start of the year 2260, since 1970. A backup could not hold a much later time.
const LATEST: Duration = Duration::from_secs(9_151_488_000);

/// What a run waits for.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wait {
    /// The end of a [sleep](crate::Step::sleep), or the time at which it was
    /// [submitted to start](crate::Submission::at).
    Time,
    /// Its [next try](crate::Step::retry_after), after this error.
    Retry(String),
    /// The [signal](crate::Step::wait_for) with this name.
    Signal(String),
    /// The earlier runs [of its context](crate::ReplicaHandlerBuilder::one_run_per_context).
    Context,
    /// The end of one of [its owner's runs](crate::ReplicaHandlerBuilder::max_runs_per_owner).
    Owner,
}

impl Wait {
    /// That of a sleeping job, from its columns.
    pub(crate) fn of_sleeper(signal: Option<String>, last_error: Option<String>) -> Self {
        // A retry keeps the signal that its checkpoint waited for, so the error decides.
        last_error.map(Self::Retry).or(signal.map(Self::Signal)).unwrap_or(Self::Time)
    }
}

/// When a wait ends by itself, on the database's clock.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum WakeTime {
    After(Duration),
    At(SystemTime),
    Never,
}

impl WakeTime {
    /// The row of a run that waits until then. Times are rounded up, so that it never wakes early.
    pub fn put_to_sleep(self, run: RunRow) -> RunRow {
        let ms = |time: Duration, longest| time.min(longest).as_millis() as i64 + 1;
        let (delay_ms, run_at_ms) = match self {
            Self::After(delay) => (Some(ms(delay, CENTURY) + 1), None),
            Self::At(time) => {
                (None, Some(ms(time.duration_since(UNIX_EPOCH).unwrap_or_default(), LATEST)))
            }
            Self::Never => (None, None),
        };
        RunRow { state: JobState::Sleeping, delay_ms, run_at_ms, ..run.queued() }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct RetryPolicy {
    pub max_retries: u32,
    pub first_delay: Duration,
    pub longest_delay: Duration,
}

impl RetryPolicy {
    /// The delay after a run's `retries` so far. It doubles each time, and up to half of it is left out
    /// at random, so that runs which failed together do not come back together.
    pub fn delay(self, retries: i64, random: u64) -> Duration {
        let doubled = self.first_delay.saturating_mul(1 << retries.clamp(0, 31));
        doubled.min(self.longest_delay).min(CENTURY).mul_f64(1.0 - (random % 500) as f64 / 1000.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_retry_waits_twice_as_long_as_the_last_and_up_to_half_less() {
        let (first_delay, longest_delay) = (Duration::from_secs(1), Duration::from_secs(300));
        let policy = RetryPolicy { max_retries: 10, first_delay, longest_delay };
        let table =
            [(0, 0, 1000), (0, 499, 501), (3, 0, 8000), (9, 0, 300_000), (99, 250, 225_000)];
        for (retries, random, ms) in table {
            assert_eq!(policy.delay(retries, random).as_millis(), ms, "{retries}, {random}");
        }
    }

    #[test]
    fn no_time_is_too_early_or_too_late_to_store() {
        let times = |time: WakeTime| {
            let run = time.put_to_sleep(RunRow::default());
            (run.delay_ms, run.run_at_ms)
        };
        let century = CENTURY.as_millis() as i64;
        assert_eq!(times(WakeTime::After(Duration::from_micros(1500))), (Some(3), None));
        assert_eq!(times(WakeTime::After(Duration::MAX)), (Some(century + 2), None));
        assert_eq!(times(WakeTime::At(UNIX_EPOCH - CENTURY)), (None, Some(1)));
        assert_eq!(
            times(WakeTime::At(UNIX_EPOCH + 9 * CENTURY)),
            (None, Some(LATEST.as_millis() as i64 + 1))
        );
        assert_eq!(times(WakeTime::Never), (None, None));
    }
}
