//! A delivery's states, its retries, and what each write asks of it.

use super::*;
use crate::model::delivery::{Announce, ClaimReport, DeliveryRow, Next, StoredDelivery};
use crate::model::log::Position;
use crate::model::push::PushEdit;

const NOW_MS: i64 = 100_000_000;
const DAY_MS: i64 = 86_400_000;
const HEAD: Position = Position { version: 5, write_id: 55 };
const BEHIND: Position = Position { version: 3, write_id: 33 };

/// A delivery of a task between turns, which has been owed since the time 10.
fn delivery(due_ms: Option<i64>, claim: Option<i64>, tries: i64) -> StoredDelivery {
    let tried = (tries > 0).then_some(NOW_MS - 4000);
    let row = DeliveryRow {
        due_ms,
        claim,
        tries,
        owed_since_ms: Some(10),
        first_try_ms: tried,
        last_try_ms: tried,
        ..DeliveryRow::default()
    };
    StoredDelivery { row, head: HEAD, is_running: false, has_ended: false, now_ms: NOW_MS }
}

fn claimed(tries: i64) -> StoredDelivery {
    delivery(Some(NOW_MS + 1), Some(TOKEN), tries)
}

fn report(sent: Position) -> ClaimReport {
    ClaimReport { sent, origin: 7, ..ClaimReport::new(&DeliveryRow::default()) }
}

fn retry(give_up_after_ms: i64, random: u64) -> Next {
    Next::Retry { give_up_after_ms, random, pause_ms: 0 }
}

fn yielded(pause_ms: i64) -> Next {
    Next::Yield { pause_ms }
}

/// The state, and how long from now it lasts.
fn state(stored: &StoredDelivery) -> String {
    match stored.row.due_ms.map(|due| due - NOW_MS) {
        None if stored.row.is_given_up() => "given up".to_owned(),
        None => "idle".to_owned(),
        Some(_) if stored.is_due() => "due".to_owned(),
        Some(wait) if stored.is_claimed() => format!("claimed {wait}"),
        Some(wait) => format!("waiting {wait}"),
    }
}

#[test]
fn a_claim_counts_until_it_expires_and_a_wake_makes_any_state_due() {
    for (mut stored, expected, tries_after_wake) in [
        (delivery(None, None, 0), "idle", 0),
        (delivery(None, None, 3), "given up", 0),
        (delivery(Some(NOW_MS + 1), None, 3), "waiting 1", 3),
        (delivery(Some(NOW_MS + 1), Some(TOKEN), 0), "claimed 1", 0),
        (delivery(Some(NOW_MS), Some(TOKEN), 3), "due", 3),
    ] {
        assert_eq!(state(&stored), expected);
        assert_eq!(stored.is_claimed(), expected.starts_with("claimed"), "{expected}");
        stored.wake();
        let DeliveryRow { claim, tries, owed_since_ms, .. } = stored.row;
        assert_eq!((state(&stored).as_str(), claim), ("due", None), "{expected}");
        assert_eq!((tries, owed_since_ms), (tries_after_wake, Some(10)), "{expected}");
        stored.claim(TOKEN, 500);
        assert_eq!(state(&stored), "claimed 500");
    }
}

#[test]
fn what_follows_a_claim_depends_on_the_cursor_and_the_task() {
    // A failover has used the head's version again.
    let replaced = Position { write_id: 56, ..HEAD };
    let (rest, renew) = (Next::Rest { pause_ms: 9 }, Next::Renew { period_ms: 8 });
    #[rustfmt::skip]
    let table = [
        //                        between turns  in a turn    ended
        (rest,             HEAD,     ["idle",      "waiting 9", "gone"]),
        (rest,             BEHIND,   ["waiting 9"; 3]),
        (rest,             replaced, ["waiting 9"; 3]),
        (renew,            HEAD,     ["claimed 8"; 3]),
        (yielded(0),       BEHIND,   ["due"; 3]),
        (yielded(5),       BEHIND,   ["waiting 5"; 3]),
        (Next::Finish,     BEHIND,   ["gone"; 3]),
        (retry(DAY_MS, 0), BEHIND,   ["waiting 1000"; 3]),
        (retry(0, 0),      BEHIND,   ["given up"; 3]),
        (Next::GiveUp,     BEHIND,   ["given up"; 3]),
        (Next::Forget,     BEHIND,   ["gone"; 3]),
    ];
    for (next, sent, expected) in table {
        let after =
            [(false, false), (true, false), (false, true)].map(|(is_running, has_ended)| {
                let mut stored = StoredDelivery { is_running, has_ended, ..claimed(0) };
                let is_kept = stored.save(report(sent), next);
                assert_eq!((stored.row.sent(), stored.row.origin), (sent, 7));
                if is_kept { state(&stored) } else { "gone".to_owned() }
            });
        assert_eq!(after, expected, "{next:?} at {sent:?}");
    }
}

#[test]
fn tries_are_counted_from_the_last_success() {
    let (then, now) = (Some(NOW_MS - 4000), Some(NOW_MS));
    for (has_succeeded, next, expected) in [
        (false, retry(DAY_MS, 0), (3, then, now)),
        (false, Next::GiveUp, (3, then, now)),
        (false, yielded(0), (2, then, then)),
        (false, Next::Rest { pause_ms: 0 }, (0, None, None)),
        (true, retry(DAY_MS, 0), (1, now, now)),
        (true, Next::Renew { period_ms: 1 }, (0, None, None)),
    ] {
        let mut stored = claimed(2);
        stored.save(ClaimReport { has_succeeded, ..report(BEHIND) }, next);
        let DeliveryRow { tries, first_try_ms, last_try_ms, .. } = stored.row;
        assert_eq!((tries, first_try_ms, last_try_ms), expected, "{next:?}");
    }
}

#[test]
fn a_delivery_is_owed_since_it_last_caught_up() {
    for (before, sent, has_caught_up, expected) in [
        (Some(10), BEHIND, false, Some(10)),
        (Some(10), BEHIND, true, Some(NOW_MS)),
        (None, BEHIND, false, Some(NOW_MS)),
        (Some(10), HEAD, false, None),
    ] {
        let mut stored = claimed(0);
        stored.row.owed_since_ms = before;
        stored.save(ClaimReport { has_caught_up, ..report(sent) }, Next::Renew { period_ms: 1 });
        assert_eq!(stored.row.owed_since_ms, expected);
    }
}

#[test]
fn retries_back_off_with_jitter_up_to_a_cap_and_stop_in_time() {
    for (failing_ms, random, expected) in [
        (0, 0, "waiting 1000"),
        (0, 332, "waiting 668"),
        (0, 333, "waiting 1000"),
        (2000, 0, "waiting 1000"),
        (6000, 0, "waiting 3000"),
        (6000, 999, "waiting 2001"),
        (-6000, 0, "waiting 1000"),
        (DAY_MS - 1, 0, "waiting 300000"),
        (DAY_MS - 1, u64::MAX, "waiting 248385"),
        (DAY_MS, 0, "given up"),
    ] {
        let mut stored = claimed(1);
        stored.row.first_try_ms = Some(NOW_MS - failing_ms);
        stored.save(report(BEHIND), retry(DAY_MS, random));
        assert_eq!(state(&stored), expected, "after {failing_ms} ms");
    }
}

#[test]
fn a_write_adds_wakes_and_prunes_only_where_there_can_be_deliveries() {
    let logged = |state| with_row(stored(task(state)), |row| row.events_from = Some(2));
    let views = [stored(task(Working)), logged(Working), logged(Completed)];
    let edit: fn() -> Op = || add_artifact("text");
    let save: fn() -> Op = || Op::Push(PushEdit::Save(config("b", "2")));
    let register = || Announce::Register("agent".into());
    #[rustfmt::skip]
    let table = [
        //                        keeps no events  keeps events      ended
        (edit, Announce::Nothing, ["",             "",               ""]),
        (edit, Announce::Wake,    ["",             "wake",           "wake"]),
        (edit, register(),        ["add wake",     "add wake",       "wake"]),
        (save, Announce::Wake,    ["",             "prune",          "prune"]),
        (save, register(),        ["add wake",     "prune add wake", "prune wake"]),
    ];
    for (case, (op, announce, expected)) in table.into_iter().enumerate() {
        let write = Write { announce, ..write(op()) };
        let asked = views.each_ref().map(|view| {
            let sent = mutation(plan_write(&write, Some(view), Some(&[])));
            let Some(edit) = &sent.related().unwrap().deliveries else {
                return String::new();
            };
            // A new delivery starts with the write that adds it, and needs the events from there.
            assert_eq!((edit.version, edit.write_id), (1, OLD_WRITE));
            assert!(sent.after().unwrap().events_from.is_some());
            let steps = [(edit.prune, "prune"), (edit.agent.is_some(), "add"), (edit.wake, "wake")];
            Vec::from_iter(steps.into_iter().filter_map(|(is_on, name)| is_on.then_some(name)))
                .join(" ")
        });
        assert_eq!(asked, expected, "case {case}");
    }
}

#[test]
fn a_replica_may_claim_what_is_due_for_its_own_agent() {
    for (agent, claim, due_ms, may_claim) in [
        ("own", None, Some(100), true),
        ("own", Some(1), Some(100), true),
        ("own", Some(1), Some(101), false),
        ("own", None, Some(101), false),
        ("own", None, None, false),
        ("other", None, Some(100), false),
    ] {
        let row = DeliveryRow { agent: agent.to_owned(), claim, due_ms, ..DeliveryRow::default() };
        let head = Position { version: 1, write_id: 1 };
        let stored = StoredDelivery { row, head, is_running: false, has_ended: false, now_ms: 100 };
        assert_eq!(stored.may_be_claimed_by("own"), may_claim, "{:?}", stored.row);
    }
}
