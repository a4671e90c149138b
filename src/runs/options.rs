//! The settings that decide how many runs start, how long they may take, and how they resume and retry.

use std::time::Duration;

use crate::model::fate::Blame;
use crate::model::limits::MAX_CHECKPOINT_BYTES;
use crate::model::line::LineLimits;
use crate::model::wait::RetryPolicy;

/// These change what a message means, and hold no secret. The last is A2A 0.3's spelling.
const PROTOCOL_HEADERS: [&str; 3] = ["a2a-extensions", "a2a-version", "x-a2a-extensions"];

/// What the handler's builder collects for runs. Its methods explain each field.
#[derive(Clone)]
pub(crate) struct RunOptions {
    pub resume: Option<ResumeOptions>,
    pub max_runs: Option<usize>,
    pub max_queued: usize,
    /// `None` until it is chosen. See [`Self::max_queued_in_all`].
    pub max_queued_total: Option<usize>,
    pub lines: LineLimits,
    pub run_for: Option<Duration>,
    pub await_input_for: Option<Duration>,
    /// `None` until it is chosen. See [`Self::keep_receipts_for`].
    pub deduplicate_for: Option<Option<Duration>>,
}

impl RunOptions {
    pub const DEDUPLICATE_FOR: Duration = Duration::from_secs(24 * 60 * 60);

    pub fn max_queued_in_all(&self) -> usize {
        self.max_queued_total.unwrap_or(self.max_queued.max(100_000))
    }

    /// `None` if repeated messages are not looked for. With resuming they are by default, since each
    /// deploy gives senders an error, and their retries would run beside the turns that go on.
    pub fn keep_receipts_for(&self) -> Option<Duration> {
        self.deduplicate_for.unwrap_or(self.resume.as_ref().map(|_| Self::DEDUPLICATE_FOR))
    }
}

impl Default for RunOptions {
    fn default() -> Self {
        Self {
            resume: None,
            max_runs: None,
            max_queued: 1000,
            max_queued_total: None,
            lines: LineLimits::default(),
            run_for: None,
            await_input_for: None,
            deduplicate_for: None,
        }
    }
}

/// How a [`ReplicaHandler`](crate::ReplicaHandler) resumes runs.
///
/// ```
/// let options = a2a_sql_store::ResumeOptions::new().max_attempts(3).header("traceparent");
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct ResumeOptions {
    pub(super) max_attempts: u32,
    pub(super) max_checkpoint_bytes: usize,
    pub(super) headers: Vec<String>,
    pub(super) retry: RetryPolicy,
}

impl Default for ResumeOptions {
    fn default() -> Self {
        Self {
            max_attempts: 5,
            max_checkpoint_bytes: 4 << 20,
            headers: PROTOCOL_HEADERS.map(String::from).into(),
            retry: RetryPolicy {
                max_retries: 10,
                first_delay: Duration::from_secs(1),
                longest_delay: Duration::from_secs(300),
            },
        }
    }
}

impl ResumeOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// After this many crashes without a new checkpoint between them, a turn's task fails. Default: 5.
    /// At least 1.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.max_attempts = attempts.max(1);
        self
    }

    /// How often a run may be [retried](crate::manual::waiting#retries) without a new checkpoint. At the
    /// next such error its task fails. Default: 10.
    pub fn max_retries(mut self, retries: u32) -> Self {
        self.retry.max_retries = retries;
        self
    }

    /// The delay after a [`transient`](crate::transient) error. It starts at `first` and doubles up to
    /// `longest`, and up to half of it is left out at random. Default: from 1 s to 5 minutes.
    pub fn retry_delays(mut self, first: Duration, longest: Duration) -> Self {
        (self.retry.first_delay, self.retry.longest_delay) = (first, longest);
        self
    }

    /// The largest state that an agent may save, as JSON. Default: 4 MiB. At most 64 MiB.
    pub fn max_checkpoint_bytes(mut self, bytes: usize) -> Self {
        self.max_checkpoint_bytes = bytes.min(MAX_CHECKPOINT_BYTES);
        self
    }

    /// Adds a header, in any letter case, to those that are stored until the turn ends. A run that
    /// was queued or resumed gets no others. Default: `A2A-Extensions`, `X-A2A-Extensions` and
    /// `A2A-Version`, which are always stored.
    ///
    /// They are encrypted if the store has keys, and may take 64 KiB in all.
    pub fn header(mut self, name: impl Into<String>) -> Self {
        self.headers.push(name.into());
        self
    }

    pub(super) fn blame(&self) -> Blame {
        Blame { max_attempts: self.max_attempts.into() }
    }
}
