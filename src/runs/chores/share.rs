//! Without `max_runs`, the first replica to look would claim the whole queue after a deploy. So each
//! takes its share, and what the others leave a moment later.

use std::time::Duration;

use tokio::time::Instant;

/// Replicas that start together do not know of each other at first. So a new one works up to its share
/// over this time.
const RAMP: Duration = Duration::from_secs(2);

/// Others that have not taken their share in this time are full or dead.
const GRACE: Duration = Duration::from_secs(1);

pub(in crate::runs) struct Share {
    started: Instant,
    /// Since when runs have been left in the queue for others.
    leaving_since: Option<Instant>,
}

/// The runs of one agent.
pub(super) struct Spread {
    pub queued: u64,
    pub here: u64,
    /// On each of the other replicas that resume.
    pub elsewhere: Vec<u64>,
}

impl Share {
    pub fn new(started: Instant) -> Self {
        Self { started, leaving_since: None }
    }

    pub(super) fn note_empty_queue(&mut self) {
        self.leaving_since = None;
    }

    /// How many more runs this replica may claim now.
    pub(super) fn allowance(&mut self, spread: &Spread, now: Instant) -> u64 {
        let total = spread.queued + spread.here + spread.elsewhere.iter().sum::<u64>();
        let is_overdue = self.leaving_since.is_some_and(|since| now - since >= GRACE);
        let fair =
            if is_overdue { total } else { total.div_ceil(spread.elsewhere.len() as u64 + 1) };
        let ramped = (total as f64 * (now - self.started).div_duration_f64(RAMP)).ceil() as u64;
        if fair <= ramped && fair < spread.here + spread.queued {
            self.leaving_since.get_or_insert(now);
        }
        fair.min(ramped.max(1)).saturating_sub(spread.here).min(spread.queued)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_works_up_to_its_share_and_then_takes_what_others_leave() {
        let start = Instant::now();
        let mut share = Share::new(start);
        let table: [(u64, u64, u64, &[u64], u64); 7] = [
            (0, 60, 0, &[], 1),
            (250, 59, 1, &[0, 0], 7),
            (1000, 30, 8, &[11, 11], 12),
            (1999, 9, 20, &[20, 11], 0),
            (2000, 9, 20, &[20, 11], 9),
            (9000, 30, 0, &[], 30),
            (9000, 0, 30, &[], 0),
        ];
        for (ms, queued, here, elsewhere, expected) in table {
            let spread = Spread { queued, here, elsewhere: elsewhere.to_vec() };
            assert_eq!(
                share.allowance(&spread, start + Duration::from_millis(ms)),
                expected,
                "{ms}"
            );
        }
        share.note_empty_queue();
        let spread = Spread { queued: 10, here: 30, elsewhere: vec![0] };
        assert_eq!(share.allowance(&spread, start + 5 * RAMP), 0);
    }
}
