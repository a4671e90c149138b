//! Decides which other replicas are dead, from what this one has seen. It does no I/O.
//!
//! No clock but our own monotonic one is trusted. A replica is dead in one of two ways:
//!
//! - Its heartbeat has stood still for a lease period in which our own kept committing. During an
//!   outage of the database ours stops too, so an outage condemns nobody.
//! - Its lock has been free for a moment. That is quick, but only a guess, since it may have lost no
//!   more than its connection.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::db::queries::heartbeats::HeartbeatRow;
use crate::db::queries::job_search::DeadReplica;

/// A live replica that loses its lock takes it again within this time. With a short lease it checks
/// more often, so half a period is enough.
fn lock_grace(lease_period: Duration) -> Duration {
    (lease_period / 2).min(Duration::from_secs(2))
}

/// A series of our own beats that all committed, with no long gap between two.
#[derive(Debug, Clone, Copy)]
struct Streak {
    first: Instant,
    last: Instant,
}

/// How this replica's own heartbeat is doing.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Pulse {
    streak: Option<Streak>,
    /// The session that holds our lock now, and the first that ever did.
    session: Option<i64>,
    first_session: Option<i64>,
}

impl Pulse {
    pub fn note_beat(&mut self, now: Instant, period: Duration) {
        let unbroken = self.streak.filter(|streak| now - streak.last <= period * 3 / 4);
        self.streak = Some(Streak { first: unbroken.map_or(now, |it| it.first), last: now });
    }

    pub fn note_failed_beat(&mut self) {
        (self.streak, self.session) = (None, None);
    }

    pub fn note_session(&mut self, session: Option<i64>) {
        (self.session, self.first_session) = (session, self.first_session.or(session));
    }

    /// For how long after `since` the database is known to have taken our beats.
    fn time_since(&self, since: Instant) -> Duration {
        self.streak
            .map_or(Duration::ZERO, |it| it.last.saturating_duration_since(it.first.max(since)))
    }
}

/// One look at the database.
pub(super) struct Look<'a> {
    /// From before the look.
    pub pulse: Pulse,
    pub heartbeats: &'a [HeartbeatRow],
    /// The replicas that have a heartbeat or hold jobs.
    pub holders: &'a [i64],
    pub free_locks: &'a [i64],
    /// From after the look.
    pub now: Instant,
}

pub(super) struct Peers {
    own_id: i64,
    period: Duration,
    seen: HashMap<i64, Observation>,
    /// Since when no replica of our agent has been seen alive with resuming on.
    unresumed_since: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Observation {
    beat: Option<i64>,
    /// When that beat was first seen.
    since: Instant,
    /// Our own session when its lock was last seen held.
    held_in: Option<i64>,
    /// Our own session, and since when its lock has been free in that.
    free: Option<(i64, Instant)>,
}

impl Peers {
    pub fn new(own_id: i64, period: Duration) -> Self {
        Self { own_id, period, seen: HashMap::new(), unresumed_since: None }
    }

    /// Returns the replicas that are dead.
    pub fn judge(&mut self, look: &Look<'_>, own_agent: &str) -> Vec<DeadReplica> {
        let mut rows: HashMap<_, _> = look.holders.iter().map(|id| (*id, None)).collect();
        rows.extend(look.heartbeats.iter().map(|row| (row.id, Some(row))));
        rows.remove(&self.own_id);
        self.seen.retain(|id, _| rows.contains_key(id));
        let dead =
            Vec::from_iter(rows.iter().filter_map(|(id, row)| self.judge_one(*id, *row, look)));

        let is_dead = |id| dead.iter().any(|dead| dead.id == id);
        let resumes =
            |row: &HeartbeatRow| row.resumes && row.agent == own_agent && !is_dead(row.id);
        let is_resumed = look.heartbeats.iter().any(resumes);
        self.unresumed_since = self.unresumed_since.or(Some(look.now)).filter(|_| !is_resumed);
        dead
    }

    /// Whether our agent has had no resuming replica for longer than a restart would explain.
    pub fn has_nobody_to_resume(&self, pulse: &Pulse) -> bool {
        self.unresumed_since.is_some_and(|since| pulse.time_since(since) >= 2 * self.period)
    }

    fn judge_one(
        &mut self,
        id: i64,
        row: Option<&HeartbeatRow>,
        look: &Look<'_>,
    ) -> Option<DeadReplica> {
        let Look { pulse, now, .. } = *look;
        let beat = row.map(|row| row.beat);
        let seen = self.seen.entry(id).or_insert(Observation {
            beat,
            since: now,
            held_in: None,
            free: None,
        });
        if seen.beat != beat {
            (seen.beat, seen.since, seen.free) = (beat, now, None);
        }
        // If our own lock is free, the database has dropped its sessions and we have yet to notice.
        let session = pulse.session.filter(|_| !look.free_locks.contains(&self.own_id));
        let (has_lock, is_free) =
            (row.is_some_and(|row| row.has_lock), look.free_locks.contains(&id));
        if has_lock && !is_free {
            seen.held_in = session;
        }
        // Whatever made us reconnect may have cost the other replica its session too. So a free lock
        // counts only in our first session, or in a later one in which we have seen it held.
        let witness = session.filter(|_| session == pulse.first_session || session == seen.held_in);
        seen.free = witness.filter(|_| has_lock && is_free).map(|session| {
            seen.free.filter(|(earlier, _)| *earlier == session).unwrap_or((session, now))
        });

        let its_period = Duration::from_millis(row.map_or(0, |row| row.period_ms.max(0) as u64));
        let period = self.period.max(its_period);
        let is_silent = pulse.time_since(seen.since) >= period;
        let is_unlocked = seen.free.is_some_and(|(_, since)| now - since >= lock_grace(period));
        (is_silent || is_unlocked).then_some(DeadReplica { id, beat, is_guess: !is_silent })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: Duration = Duration::from_secs(4);

    /// Each character is one second, at which we beat and then look at replica 2. Returns a verdict
    /// for each second: `.` for alive, `g` for a guess and `D` for dead.
    ///
    /// `own` is our session's number, `x` for a beat that failed, `-` for one that was not made, or
    /// `!` while our own lock is free. `other` is `b` for a new beat, `=` for none, `f` for none with
    /// its lock free, or `?` for no heartbeat.
    fn verdicts(own: &str, other: &str, period: Duration, its_period: Duration) -> String {
        let (start, mut peers, mut pulse) =
            (Instant::now(), Peers::new(1, period), Pulse::default());
        let period_ms = its_period.as_millis() as i64;
        let mut row = HeartbeatRow { id: 2, has_lock: true, period_ms, ..HeartbeatRow::default() };
        let seconds = (0..).map(|second| start + Duration::from_secs(second));
        let verdicts = own.chars().zip(other.chars()).zip(seconds).map(|((own, other), now)| {
            match own.to_digit(10) {
                Some(session) => {
                    pulse.note_beat(now, period);
                    pulse.note_session(Some(session.into()));
                }
                None if own == 'x' => pulse.note_failed_beat(),
                None => {}
            }
            row.beat += i64::from(other == 'b');
            let heartbeats = Vec::from_iter((other != '?').then(|| row.clone()));
            let free = Vec::from_iter(
                [(own == '!').then_some(1), (other == 'f').then_some(2)].into_iter().flatten(),
            );
            let look =
                Look { pulse, heartbeats: &heartbeats, holders: &[1, 2], free_locks: &free, now };
            match peers.judge(&look, "")[..] {
                [] => '.',
                [DeadReplica { id: 2, is_guess: true, .. }] => 'g',
                [DeadReplica { id: 2, is_guess: false, .. }] => 'D',
                _ => '!',
            }
        });
        verdicts.collect()
    }

    #[test]
    fn a_replica_is_dead_once_it_is_silent_while_we_beat_or_its_lock_stays_free() {
        for (own, other, expected) in [
            ("11111111", "b==b==b=", "........"),
            ("11111111", "b=======", "....DDDD"),
            ("11111111", "????????", "....DDDD"),
            ("11111111", "b====b==", "....D..."),
            // An outage, and a pause of our own.
            ("11x111111", "b========", ".......DD"),
            ("1---11111", "b========", "........D"),
            ("11111111", "bfffffff", "...gDDDD"),
            ("1111", "ffff", "..gg"),
            ("1111", "ff=f", "...."),
            // A restart of the database frees all locks.
            ("1!!!", "bfff", "...."),
            ("1x2222", "bfffff", "......"),
            ("1x2222", "bfbfff", ".....g"),
        ] {
            assert_eq!(verdicts(own, other, PERIOD, PERIOD), expected, "{own} {other}");
        }
        assert_eq!(verdicts("11111111", "b=======", PERIOD, PERIOD * 3 / 2), "......DD");
        assert_eq!(verdicts("11111111", "b=======", PERIOD, PERIOD / 4), "....DDDD");
        // A lock must stay free for half the longer period, but never for over two seconds.
        assert_eq!(verdicts("111", "fff", PERIOD / 2, PERIOD / 2), ".gD");
        assert_eq!(verdicts("111", "fff", PERIOD / 2, PERIOD), "..g");
        assert_eq!(verdicts("111", "fff", PERIOD * 9, PERIOD * 9), "..g");
    }
}
