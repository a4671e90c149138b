//! Where a search of the queue starts.
//!
//! While any Postgres session holds an old snapshot, the queue's indexes keep an entry for every run that has
//! left, and a search from the start reads them all. Once that is slow, a replica publishes a *floor* in its
//! heartbeat: the round that it has just served. Every writer puts new runs at or above the highest floor, so
//! searches can start there. One from the start still follows now and then, for a run whose commit took long.

use std::time::Duration;

use tokio::time::Instant;

use crate::db::queries::queue::Peek;

/// On the server's clock. A search of a healthy queue takes a twentieth of this.
const SLOW: Duration = Duration::from_millis(2);

/// So many in a row are no chance.
const SLOW_SEARCHES: u32 = 3;

/// The floor rises this often. Searches start from the one before, which commits under way may have used.
const RISE_INTERVAL: Duration = Duration::from_millis(250);

/// Searches from the start take one part in this many of the time, and are this far apart at most.
const SHARE: u32 = 20;
const LONGEST_GAP: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Floor {
    slow_searches: u32,
    /// `None` while the queue is healthy.
    raised: Option<Raised>,
}

struct Raised {
    start: i64,
    published: i64,
    /// The round after the last that was found.
    served: i64,
    next_rise: Instant,
    next_full_search: Instant,
}

impl Floor {
    /// No run is known to be below this round. It is zero in a healthy queue.
    pub fn lowest_round(&self) -> i64 {
        self.raised.as_ref().map_or(0, |raised| raised.start)
    }

    pub fn start_of_search(&self, now: Instant) -> i64 {
        self.raised.as_ref().filter(|it| now < it.next_full_search).map_or(0, |it| it.start)
    }

    /// `peek` is what a search from the round `start` has found. Returns a new floor to publish.
    pub fn note(&mut self, start: i64, peek: &Peek, now: Instant) -> Option<i64> {
        if start == 0 {
            self.note_full_search(peek.took, now);
        }
        let raised = self.raised.as_mut()?;
        let (first, published) = (peek.rounds.map_or(i64::MAX, |it| it.0.max(0)), raised.published);
        raised.start = raised.start.min(first);
        raised.served = peek.rounds.map_or(raised.served, |(_, last)| last + 1);
        if now >= raised.next_rise {
            (raised.start, raised.next_rise) = (published.min(first), now + RISE_INTERVAL);
            raised.published = published.max(peek.floor).max(raised.served);
        }
        (raised.published > published).then_some(raised.published)
    }

    fn note_full_search(&mut self, took: Duration, now: Instant) {
        self.slow_searches = if took < SLOW { 0 } else { self.slow_searches.saturating_add(1) };
        let next_full_search = now + (took * SHARE).min(LONGEST_GAP);
        let new = Raised { start: 0, published: 0, served: 0, next_rise: now, next_full_search };
        let raised = Raised { next_full_search, ..self.raised.take().unwrap_or(new) };
        self.raised = (self.slow_searches >= SLOW_SEARCHES).then_some(raised);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_floor_rises_only_while_searches_are_slow_and_hides_no_run_that_was_seen() {
        let (mut floor, began) = (Floor::default(), Instant::now());
        // When a search is made, where it must start, how long it takes, the rounds and the highest floor that
        // it finds, and what is then published.
        let table = [
            (0, 0, 50, Some((0, 4)), 0, None),
            (1, 0, 50, Some((0, 4)), 0, None),
            (2, 0, 1, Some((0, 4)), 0, None),
            (200, 0, 50, Some((0, 4)), 0, None),
            (400, 0, 50, Some((0, 4)), 0, None),
            (600, 0, 50, Some((0, 9)), 0, Some(10)),
            (850, 0, 50, Some((10, 19)), 10, Some(20)),
            (900, 10, 0, Some((20, 99)), 20, None),
            // The queue has emptied, and a burst has started again from the floor.
            (1100, 10, 0, Some((20, 29)), 20, Some(30)),
            (1350, 20, 0, None, 70, Some(70)),
            (1600, 30, 0, None, 70, None),
            (1700, 70, 0, None, 70, None),
            // A run whose commit took long is below the floor.
            (1850, 0, 50, Some((6, 6)), 70, None),
            (1900, 6, 0, None, 70, None),
            (2900, 0, 1, None, 70, None),
            (2901, 0, 1, None, 70, None),
        ];
        for (ms, start, took_ms, rounds, highest, published) in table {
            let (now, took) = (began + Duration::from_millis(ms), Duration::from_millis(took_ms));
            assert_eq!(floor.start_of_search(now), start, "at {ms}");
            let peek = Peek { rounds, took, floor: highest, ..Peek::default() };
            assert_eq!(floor.note(start, &peek, now), published, "at {ms}");
        }
    }
}
