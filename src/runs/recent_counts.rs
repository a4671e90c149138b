//! Remembers a long queue's length for a moment, so that a flood of messages does not count it for each.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

/// A shorter queue is cheap enough to count each time.
const LONG: usize = 2000;
const KEPT_FOR: Duration = Duration::from_millis(250);

/// By owner, where `None` stands for all of them.
#[derive(Default)]
pub(super) struct RecentCounts(HashMap<Option<String>, (usize, Instant)>);

impl RecentCounts {
    /// The length with one more message. `None` tells the caller to count, and others use the old length
    /// meanwhile.
    pub fn with_one_more(
        &mut self,
        owner: Option<&str>,
        limit: usize,
        now: Instant,
    ) -> Option<usize> {
        let (length, counted_at) = self.0.get_mut(&owner.map(String::from))?;
        if now - *counted_at >= KEPT_FOR {
            *counted_at = now;
            return None;
        }
        *length = (*length).min(limit) + 1;
        Some(*length)
    }

    pub fn note(&mut self, owner: Option<&str>, length: usize, now: Instant) {
        let owner = owner.map(String::from);
        self.0.retain(|whose, (_, counted_at)| *whose != owner && now - *counted_at < 4 * KEPT_FOR);
        if length >= LONG {
            self.0.insert(owner, (length, now));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_queue_is_remembered_and_one_caller_counts_it_again() {
        let (mut counts, start) = (RecentCounts::default(), Instant::now());
        counts.note(Some("short"), LONG - 1, start);
        counts.note(None, LONG, start);
        assert_eq!(counts.with_one_more(Some("short"), LONG, start), None);
        let lengths = [0, 100, 200, 250, 251].map(|ms| {
            counts
                .with_one_more(None, LONG + 1, start + Duration::from_millis(ms))
                .map(|it| it - LONG)
        });
        assert_eq!(lengths, [Some(1), Some(2), Some(2), None, Some(2)]);
        counts.note(None, 0, start + KEPT_FOR);
        assert_eq!(counts.with_one_more(None, LONG, start + KEPT_FOR), None);
    }
}
