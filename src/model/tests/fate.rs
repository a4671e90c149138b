use super::*;
use crate::model::fate::{Fate, fate, refusal_to_resume};
use crate::model::reason::Reason::{self, *};
use crate::model::run::{Phase, RunRow};

fn run(agent: &str, phase: Phase, replica_id: Option<i64>, is_resumable: bool) -> RunRow {
    RunRow {
        agent: agent.to_owned(),
        phase,
        replica_id,
        is_resumable,
        attempt: 1,
        ..RunRow::default()
    }
}

#[test]
fn an_abandoned_turn_is_parked_closed_or_failed() {
    let held = |agent, phase| Some(run(agent, phase, Some(1), true));
    let parked = |agent| Some(run(agent, Phase::Queued, None, true));
    let plain = |phase| Some(run("own", phase, Some(1), false));
    let table: [(TaskState, Option<RunRow>, Reason, bool, &str); 14] = [
        (Working, None, ReplicaLost, true, "fail"),
        (InputRequired, None, ReplicaLost, true, "close"),
        (Working, plain(Phase::Running), ReplicaLost, true, "fail"),
        (InputRequired, plain(Phase::Running), ReplicaLost, true, "fail"),
        (InputRequired, plain(Phase::Asked), ReplicaLost, true, "close"),
        (InputRequired, held("own", Phase::Asked), ReplicaLost, true, "close"),
        (Working, held("own", Phase::Running), ReplicaLost, true, "park at attempt 2"),
        (Submitted, held("own", Phase::Queued), ReplicaLost, true, "park at attempt 1"),
        (Working, held("own", Phase::Running), AgentError, true, "fail"),
        (Working, held("own", Phase::Running), ReplicaLost, false, "fail"),
        (Working, held("other", Phase::Running), ReplicaLost, false, "park at attempt 2"),
        (Working, parked("own"), ReplicaLost, true, "stay"),
        (Working, parked("own"), ReplicaLost, false, "fail"),
        (Working, parked("other"), ReplicaLost, true, "fail"),
    ];
    for (case, (state, run, reason, resumes, expected)) in table.into_iter().enumerate() {
        let decided = match fate(&state, run.as_ref(), reason, "own", resumes) {
            Fate::StayParked => "stay".to_owned(),
            Fate::Park(run) => format!("park at attempt {}", run.attempt),
            Fate::Close => "close".to_owned(),
            Fate::Fail => "fail".to_owned(),
        };
        assert_eq!(decided, expected, "case {case}");
    }
}

#[test]
fn a_parked_run_may_be_claimed_until_its_deadline_and_its_last_attempt() {
    for (attempt, deadline_in_ms, expected) in [
        (3, None, None),
        (3, Some(1), None),
        (4, None, Some(TooManyAttempts)),
        (1, Some(0), Some(RunDeadline)),
        (4, Some(-5), Some(RunDeadline)),
    ] {
        let run = RunRow { attempt, deadline_in_ms, ..RunRow::default() };
        assert_eq!(refusal_to_resume(&run, 3), expected, "{run:?}");
    }
}
