use crate::model::fate::*;
use crate::model::reason::Reason::*;
use crate::model::run::JobState::*;
use crate::model::run::RunRow;

#[test]
fn an_abandoned_turn_is_requeued_closed_or_failed() {
    let run = |state, replica_id, is_resumable, has_asked| RunRow {
        state,
        replica_id,
        is_resumable,
        has_asked,
        attempt: 3,
        crashes: 1,
        refused_for_ms: Some(5),
        ..RunRow::default()
    };
    let again =
        RunRow { attempt: 4, crashes: 2, refused_for_ms: None, ..run(Queued, None, true, false) };
    let table = [
        (run(Running, Some(1), true, false), ReplicaLost, Fate::Requeue(again.clone())),
        (run(Running, Some(1), true, false), StoreFailed, Fate::Requeue(again)),
        (run(Running, Some(1), true, false), AgentError, Fate::Fail),
        (run(Running, Some(1), false, false), ReplicaLost, Fate::Fail),
        (run(Queued, Some(1), false, false), ReplicaLost, Fate::Fail),
        (run(Running, Some(1), true, true), ReplicaLost, Fate::Close),
        (run(Running, Some(1), false, true), ReplicaLost, Fate::Close),
        (run(Queued, None, true, false), ReplicaLost, Fate::Stay),
        (run(Stopped, Some(1), true, false), ReplicaLost, Fate::Stay),
    ];
    for (case, (run, reason, expected)) in table.into_iter().enumerate() {
        assert_eq!(fate(&run, reason), expected, "case {case}");
    }
}

#[test]
fn a_run_is_put_back_for_longer_each_time_and_given_up_after_a_day() {
    const DAY_MS: i64 = 86_400_000;
    for (refused_for_ms, longest, is_given_up) in [
        (None, 250, false),
        (Some(-DAY_MS), 250, false),
        (Some(4000), 4000, false),
        (Some(DAY_MS - 1), 60_000, false),
        (Some(DAY_MS), 60_000, true),
    ] {
        let run = RunRow { refused_for_ms, replica_id: Some(1), ..RunRow::default() };
        assert_eq!(has_been_unreadable_too_long(&run), is_given_up);
        let back = put_back(run.clone(), 0);
        assert_eq!((back.state, back.replica_id, back.delay_ms), (Queued, None, Some(longest)));
        assert!(back.refused_for_ms.is_some());
        assert!((longest / 2..longest).contains(&put_back(run, u64::MAX).delay_ms.unwrap()));
    }
}

#[test]
fn a_run_is_a_suspect_from_its_second_crash_or_at_its_last_attempt() {
    for (max_attempts, expected) in [(1, ".GGGGG"), (2, ".sGGGG"), (3, "..sGGG"), (5, "..sssG")] {
        let blame = Blame { max_attempts };
        let verdicts = (0..6).map(|crashes| RunRow { crashes, ..RunRow::default() }).map(|run| {
            match (blame.is_suspect(&run), blame.is_guilty(&run)) {
                (false, false) => '.',
                (true, false) => 's',
                (false, true) => 'G',
                (true, true) => '?',
            }
        });
        assert_eq!(String::from_iter(verdicts), expected);
    }
}
