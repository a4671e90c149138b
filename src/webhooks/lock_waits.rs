//! Decides when to try again the deliveries that another transaction had locked.
//!
//! A run's commit holds such a lock for a moment, and an application's transaction may hold one for
//! minutes. So each wait is as long as the lock has lasted so far.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

const SHORTEST_WAIT: Duration = Duration::from_millis(10);

/// A lock that has lasted this long is left to the dispatcher's regular searches.
const LONGEST_BRIEF_LOCK: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct LockWaits {
    /// Since when each task's rows have been locked at every try.
    since: HashMap<String, Instant>,
    /// When to try again, if any lock is still brief.
    pub next_try: Option<Instant>,
}

impl LockWaits {
    /// Notes the tasks that the try at `now` found locked, and forgets all others.
    pub fn note(&mut self, task_ids: Vec<String>, now: Instant) {
        let dated = |id| {
            let since = self.since.get(&id).copied().unwrap_or(now);
            (id, since)
        };
        self.since = task_ids.into_iter().map(dated).collect();
        let youngest = self.since.values().map(|since| now - *since).min();
        self.next_try = youngest
            .filter(|age| *age < LONGEST_BRIEF_LOCK)
            .map(|age| now + age.max(SHORTEST_WAIT));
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
    fn each_wait_is_as_long_as_the_youngest_lock_has_lasted() {
        let (mut locked, start) = (LockWaits::default(), Instant::now());
        let at = |ms| start + Duration::from_millis(ms);
        let tries: [(&[&str], u64, &[&str], _); 7] = [
            (&["a"], 0, &["a"], Some(10)),
            (&["a", "a"], 40, &["a"], Some(80)),
            (&["a"], 250, &[], None),
            (&["a", "b"], 900, &["b"], Some(910)),
            (&["b"], 1400, &[], None),
            (&["a", "b"], 1401, &["a"], Some(1411)),
            (&[], 1411, &[], None),
        ];
        for (ids, ms, brief, next_try) in tries {
            locked.note(ids.iter().map(|id| id.to_string()).collect(), at(ms));
            assert_eq!(Vec::from_iter(locked.brief(at(ms))), brief, "at {ms} ms");
            assert_eq!(locked.next_try, next_try.map(at), "at {ms} ms");
        }
    }
}
