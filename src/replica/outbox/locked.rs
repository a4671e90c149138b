//! The deliveries that could not be looked at, since other transactions had locked their rows.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

/// A lock that has stood for longer is an application's, and may stand for minutes.
const LONGEST_BRIEF_LOCK: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Locked {
    /// Since when each task's rows have been locked at every try.
    since: HashMap<String, Instant>,
    rows: usize,
}

impl Locked {
    /// Takes the task of each row that the try at `now` found locked.
    pub fn note(&mut self, task_ids: Vec<String>, now: Instant) {
        self.rows = task_ids.len();
        let dated = |id| {
            let since = self.since.get(&id).copied().unwrap_or(now);
            (id, since)
        };
        self.since = task_ids.into_iter().map(dated).collect();
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn task_ids(&self) -> impl Iterator<Item = &String> {
        self.since.keys()
    }

    /// Whether one is likely to be released in a moment.
    pub fn has_brief(&self, now: Instant) -> bool {
        self.since.values().any(|since| now - *since < LONGEST_BRIEF_LOCK)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_lock_is_brief_from_when_it_is_first_met() {
        let (mut locked, start) = (Locked::default(), Instant::now());
        let tries: [(&[&str], u64, bool); 6] = [
            (&["a"], 0, true),
            (&["a", "a"], 499, true),
            (&["a"], 500, false),
            (&["a", "b"], 900, true),
            (&["b"], 1400, false),
            (&["a", "b"], 1401, true),
        ];
        for (ids, ms, has_brief) in tries {
            let now = start + Duration::from_millis(ms);
            locked.note(ids.iter().map(|id| id.to_string()).collect(), now);
            assert_eq!(
                (locked.has_brief(now), locked.rows()),
                (has_brief, ids.len()),
                "at {ms} ms"
            );
        }
    }
}
