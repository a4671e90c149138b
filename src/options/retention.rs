use std::time::Duration;

/// Which tasks to remove. By default, none. A task with an open turn is never removed.
///
/// Give it to [`StoreOptions::retention`](crate::StoreOptions::retention) to have it kept in the
/// background, or to [`SqlTaskStore::prune`](crate::SqlTaskStore::prune) to apply it once.
///
/// ```
/// use std::time::Duration;
///
/// let hour = Duration::from_secs(3600);
/// let retention = a2a_sql_store::Retention::new().ended_for(hour).idle_for(24 * hour).max_tasks(1000);
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[must_use]
pub struct Retention {
    pub(crate) ended_for: Option<Duration>,
    pub(crate) idle_for: Option<Duration>,
    pub(crate) max_tasks: Option<u64>,
    pub(crate) sweep_interval: Option<Duration>,
}

impl Retention {
    /// Keeps everything.
    pub fn new() -> Self {
        Self::default()
    }

    /// Removes a task this long after the store saw it end, whatever its status time says.
    pub fn ended_for(mut self, age: Duration) -> Self {
        self.ended_for = Some(age);
        self
    }

    /// Removes a task that has not ended and has not been written for this long.
    ///
    /// The SDK leaves a task SUBMITTED for good when the agent answers with a bare message. Only
    /// this removes those.
    pub fn idle_for(mut self, age: Duration) -> Self {
        self.idle_for = Some(age);
        self
    }

    /// Caps the number of tasks, across all processes that set it. At the cap, a create evicts the
    /// task that ended first, or fails with [`Error::Capacity`](crate::Error::Capacity) if all are active.
    pub fn max_tasks(mut self, tasks: u64) -> Self {
        self.max_tasks = Some(tasks);
        self
    }

    /// How often the background sweep runs. Default: a minute, or the shorter age if that is less.
    pub fn sweep_interval(mut self, interval: Duration) -> Self {
        self.sweep_interval = Some(interval);
        self
    }
}
