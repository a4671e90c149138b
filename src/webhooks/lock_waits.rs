//! Remembers how long each task's deliveries have been locked by another transaction.
//!
//! A run's commit holds such a lock for a moment, so the dispatcher tries again soon. An application's
//! transaction may hold one for minutes, and trying that often would only load the database.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

/// A lock that has lasted longer than this is taken to be an application's.
const LONGEST_BRIEF_LOCK: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct LockWaits {
    /// Since when each task's rows have been locked at every try.
    since: HashMap<String, Instant>,
}

impl LockWaits {
    /// Notes the tasks that the try at `now` found locked, and forgets all others.
    pub fn note(&mut self, task_ids: Vec<String>, now: Instant) {
        let dated = |id| {
            let since = self.since.get(&id).copied().unwrap_or(now);
            (id, since)
        };
        self.since = task_ids.into_iter().map(dated).collect();
    }

    /// The tasks whose locks are likely to be released in a moment.
    pub fn brief(&self, now: Instant) -> impl Iterator<Item = &String> {
        self.since.iter().filter(move |(_, at)| now - **at < LONGEST_BRIEF_LOCK).map(|(id, _)| id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_lock_is_brief_from_when_it_is_first_met() {
        let (mut locked, start) = (LockWaits::default(), Instant::now());
        let tries: [(&[&str], u64, &[&str]); 6] = [
            (&["a"], 0, &["a"]),
            (&["a", "a"], 499, &["a"]),
            (&["a"], 500, &[]),
            (&["a", "b"], 900, &["b"]),
            (&["b"], 1400, &[]),
            (&["a", "b"], 1401, &["a"]),
        ];
        for (ids, ms, brief) in tries {
            let now = start + Duration::from_millis(ms);
            locked.note(ids.iter().map(|id| id.to_string()).collect(), now);
            assert_eq!(Vec::from_iter(locked.brief(now)), brief, "at {ms} ms");
        }
    }
}
