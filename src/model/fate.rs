//! What becomes of a turn that its run will not finish, and of one that keeps crashing.

use super::reason::Reason;
use super::run::{JobState, RunRow};

/// The bounds of the delay with which a run is put back, when a replica cannot read it.
const SHORTEST_DELAY_MS: i64 = 250;
pub(crate) const LONGEST_DELAY_MS: i64 = 60_000;

/// Its task fails once that has gone on for this long.
const UNREADABLE_FOR_MS: i64 = 24 * 60 * 60 * 1000;

#[derive(Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "it is matched at once, and never stored")]
pub(crate) enum Fate {
    /// No replica holds it, so there is nothing to recover.
    Stay,
    /// It waits, with this row, for any replica of its agent to resume it.
    Requeue(RunRow),
    /// Its agent had asked for input, so the turn ends and the task waits for the answer.
    Close,
    Fail,
}

/// What becomes of a turn that was abandoned for `reason`.
pub(crate) fn fate(run: &RunRow, reason: Reason) -> Fate {
    match run {
        RunRow { replica_id: None, .. } | RunRow { state: JobState::Stopped, .. } => Fate::Stay,
        // The task's state could mislead here: at format 2 it kept the question until an answer's first status.
        RunRow { has_asked: true, .. } => Fate::Close,
        RunRow { is_resumable: true, attempt, crashes, .. } if reason != Reason::AgentError => {
            let (attempt, crashes) = (attempt.saturating_add(1), crashes.saturating_add(1));
            Fate::Requeue(RunRow { attempt, crashes, ..run.clone().queued() })
        }
        _ => Fate::Fail,
    }
}

/// How long a run stays out of the queue after a replica could not read it. The delays double, since
/// each is about as long as all before it.
pub(crate) fn delay_ms(refused_for_ms: Option<i64>, random: u64) -> i64 {
    let longest = refused_for_ms.unwrap_or(0).clamp(SHORTEST_DELAY_MS, LONGEST_DELAY_MS);
    longest - (random % (longest as u64 / 2)) as i64
}

/// The row of a run that this replica cannot read, and that another may.
pub(crate) fn put_back(run: RunRow, random: u64) -> RunRow {
    let delay_ms = Some(delay_ms(run.refused_for_ms, random));
    RunRow { delay_ms, refused_for_ms: run.refused_for_ms.or(Some(0)), ..run.queued() }
}

pub(crate) fn has_been_unreadable_too_long(run: &RunRow) -> bool {
    run.refused_for_ms.is_some_and(|ms| ms >= UNREADABLE_FOR_MS)
}

/// Tells the run that crashes its server from those that only die with it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Blame {
    /// After this many crashes without progress, a run's task fails.
    pub max_attempts: i64,
}

impl Blame {
    /// After this many, a run is a *suspect*, and a replica resumes only one of those at a time.
    /// It is two, or one if `max_attempts` is two, so that a last attempt runs apart from the others'.
    pub fn suspect_from(self) -> i64 {
        (self.max_attempts - 1).clamp(1, 2)
    }

    pub fn is_suspect(self, run: &RunRow) -> bool {
        (self.suspect_from()..self.max_attempts).contains(&run.crashes)
    }

    pub fn is_guilty(self, run: &RunRow) -> bool {
        run.crashes >= self.max_attempts
    }
}
