//! The tasks whose pokes or renewals met another transaction's lock.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

/// A lock that has stood for longer is an application's, and may stand for minutes.
const LONGEST_BRIEF_LOCK: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Locked {
    /// Since when each task's rows have been locked at every try.
    since: HashMap<String, Instant>,
}

impl Locked {
    /// Takes the tasks that the try at `now` found locked.
    pub fn note(&mut self, task_ids: Vec<String>, now: Instant) {
        let dated = |id| {
            let since = self.since.get(&id).copied().unwrap_or(now);
            (id, since)
        };
        self.since = task_ids.into_iter().map(dated).collect();
    }

    /// Those that are likely to be released in a moment.
    pub fn briefly(&self, now: Instant) -> impl Iterator<Item = &String> {
        self.since.iter().filter(move |(_, at)| now - **at < LONGEST_BRIEF_LOCK).map(|(id, _)| id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_lock_is_brief_from_when_it_is_first_met() {
        let (mut locked, start) = (Locked::default(), Instant::now());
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
            assert_eq!(Vec::from_iter(locked.briefly(now)), brief, "at {ms} ms");
        }
    }
}
