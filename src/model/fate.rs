//! What becomes of a turn that its run will not finish, and whether a parked one may go on.

use a2a::TaskState;

use super::reason::Reason;
use super::run::{Phase, RunRow};
use super::state::is_interrupted;

#[derive(Debug, PartialEq)]
pub(crate) enum Fate {
    /// It is parked already, and this replica's own claimer will start it.
    StayParked,
    /// It waits, with this row, for any replica of its agent to resume it.
    Park(RunRow),
    /// Its agent had asked for input, so the turn ends and the task waits for the answer.
    Close,
    Fail,
}

/// What a replica of `own_agent` does with a turn that was abandoned for `reason`. `resumes` says
/// whether that replica has resuming on. `run` is `None` for a turn from format 1, which has no row.
pub(crate) fn fate(
    state: &TaskState,
    run: Option<&RunRow>,
    reason: Reason,
    own_agent: &str,
    resumes: bool,
) -> Fate {
    let Some(run) = run else {
        return if is_interrupted(state) { Fate::Close } else { Fate::Fail };
    };
    // The task's state would mislead here: it shows INPUT_REQUIRED until an answer's first status.
    if run.phase == Phase::Asked {
        return Fate::Close;
    }
    // Another agent's run is parked whatever our own setting is, since its replicas may resume it.
    let is_own = run.agent == own_agent;
    let can_resume = run.is_resumable && reason != Reason::AgentError && (resumes || !is_own);
    match (can_resume, run.is_parked()) {
        (true, false) => {
            let attempt = run.attempt + i64::from(run.phase == Phase::Running);
            Fate::Park(RunRow { attempt, ..run.clone() })
        }
        (true, true) if is_own => Fate::StayParked,
        // A parked run's lease expires only when its agent has had no replica for a day.
        _ => Fate::Fail,
    }
}

/// Why a parked run must fail when a replica comes to claim it. `None` if it may go on.
pub(crate) fn refusal_to_resume(run: &RunRow, max_attempts: u32) -> Option<Reason> {
    if run.deadline_in_ms.is_some_and(|left| left <= 0) {
        return Some(Reason::RunDeadline);
    }
    (run.attempt > i64::from(max_attempts)).then_some(Reason::TooManyAttempts)
}
