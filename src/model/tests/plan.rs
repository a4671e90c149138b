//! Which writes may go ahead, and what their callers are told.

use super::*;
use crate::model::push::PushEdit;
use crate::model::state::STATES;
use crate::model::time::date_time;

#[test]
fn each_op_meets_each_kind_of_task() {
    let owned_by = |owner: &str, state| {
        with_row(stored(task(state)), |row| row.owner = Some(owner.to_owned()))
    };
    let leased = with_row(owned_by("ann", Working), |row| row.lease_token = Some(9));
    let (open, ended) = (owned_by("ann", Working), owned_by("ann", Completed));
    let views = [None, Some(owned_by("bob", Working)), Some(open), Some(ended), Some(leased)];

    let working = || Arc::new(task(Working));
    let restore = |replace| Op::Restore(Restore { replace, ..restoring(task(Working)) }.into());
    let (exists, missing) = ("already_exists", "not_found");
    #[rustfmt::skip]
    let table = [
        //                                     absent     foreign    open       ended       leased
        (Op::Create(working()),               ["insert",  exists,    exists,    exists,     exists]),
        (Op::Put(working()),                  ["insert",  exists,    "append",  "terminal", "leased"]),
        (Op::Update(working(), None),         [missing,   missing,   "append",  "terminal", "leased"]),
        (Op::Modify(working(), Expect::Any),  [missing,   missing,   "append",  "terminal", "leased"]),
        (restore(false),                      ["insert",  exists,    exists,    exists,     exists]),
        (restore(true),                       ["insert",  exists,    "fold",    "fold",     "leased"]),
        (set_status(InputRequired),           [missing,   missing,   "append",  "terminal", "leased"]),
        (add_message("hi"),                   [missing,   missing,   "append",  "append",   "leased"]),
        (add_artifact("hi"),                  [missing,   missing,   "append",  "append",   "leased"]),
        (Op::Cancel(Default::default()),                          [missing,   missing,   "fold",    "not_cancelable", "fold"]),
        (Op::Delete,                          ["nothing", "nothing", "delete",  "delete",   "delete"]),
        (Op::Expire { revision: OLD_REVISION }, ["nothing", "nothing", "delete", "delete",  "nothing"]),
        (Op::Push(PushEdit::Clear),           [missing,   missing,   "touch",   "touch",    "touch"]),
        (Op::Trim { kept_before: NOW },       ["nothing"; 5]),
    ];
    for (case, (op, expected)) in table.into_iter().enumerate() {
        let write = write_as(Some("ann"), op);
        let planned = views
            .each_ref()
            .map(|view| summary(&plan_write(&write, view.as_ref(), Some(&[config("a", "1")]))));
        assert_eq!(planned, expected, "case {case}");
    }
}

#[test]
fn a_write_without_an_owner_sees_every_task_and_one_with_an_owner_only_its_own() {
    for (writer, owner, expected) in
        [(None, Some("ann"), "delete"), (None, None, "delete"), (Some("ann"), None, "nothing")]
    {
        let view = with_row(stored(task(Working)), |row| row.owner = owner.map(String::from));
        let write = write_as(writer, Op::Delete);
        let plan = plan_write(&write, Some(&view), None);
        assert_eq!(summary(&plan), expected, "{writer:?} on a task of {owner:?}");
        let outcome = plan.ok().unwrap().outcome;
        assert_eq!((outcome.existed, outcome.row()), (expected == "delete", None));
    }
}

#[test]
fn a_terminal_state_never_becomes_another_state() {
    for (from, _) in STATES {
        for (to, _) in STATES {
            let has_ended = matches!(from, Completed | Failed | Canceled | Rejected);
            for op in [put(task(to.clone())), set_status(to.clone())] {
                let refused = summary(&plan(op, &stored(task(from.clone())))) == "terminal";
                assert_eq!(refused, has_ended && from != to, "{from:?} to {to:?}");
            }
        }
    }
}

#[test]
fn an_update_conflicts_unless_it_read_the_latest_write() {
    let view = with_row(stored(task(Working)), |row| row.version = 5);
    let conflict = |expected| Some(ConflictReason::Version { expected, actual: 5 });
    for (expect, expected) in [
        (Expect::Any, None),
        (Expect::Version(5), None),
        (Expect::Version(4), conflict(4)),
        (Expect::Version(6), conflict(6)),
        (Expect::Write { version: 5, write_id: OLD_WRITE }, None),
        // The task was deleted and has since reached the same version again.
        (Expect::Write { version: 5, write_id: 7 }, conflict(5)),
    ] {
        let reason = match plan(Op::Modify(task(Working).into(), expect), &view) {
            Ok(_) => None,
            Err(PlanError::Refused(Error::Conflict { reason, .. })) => Some(reason),
            other => panic!("{}", summary(&other)),
        };
        assert_eq!(reason, expected);
    }
}

#[test]
fn a_task_written_since_it_was_chosen_does_not_expire() {
    assert_eq!(summary(&plan(Op::Expire { revision: 7 }, &stored(task(Completed)))), "nothing");
}

#[test]
fn the_planner_asks_only_for_what_it_needs() {
    let view = unread(stored(task(Working)));
    for (op, expected) in [
        (set_status(InputRequired), "append"),
        (add_message("hi"), "append"),
        (add_artifact("hi"), "append"),
        (put(task(Working)), "fold"),
        (Op::Delete, "delete"),
        (set_status(Completed), "needs_task"),
        (Op::Cancel(Default::default()), "needs_task"),
        (Op::Push(PushEdit::Clear), "needs_push"),
    ] {
        assert_eq!(summary(&plan(op, &view)), expected);
    }
}

#[test]
fn a_cancel_keeps_the_status_message_and_ends_the_lease() {
    let mut asking = task(InputRequired);
    asking.status.message = Some(message("which one?"));
    let view = with_row(stored(asking.clone()), |row| row.lease_token = Some(9));
    let after = view_after(plan(Op::Cancel(Default::default()), &view));
    let canceled = TaskStatus { state: Canceled, timestamp: Some(date_time(NOW)), ..asking.status };
    assert_eq!(content(&after).status, canceled);
    assert_eq!((after.row.ended_at, after.row.lease_token), (Some(NOW), None));
}

#[test]
fn the_outcome_says_what_was_there_and_what_is() {
    let view = stored(task(Working));
    for (op, view, existed, changed, version) in [
        (put(task(Working)), None, false, true, 1),
        (put(task(Working)), Some(&view), true, true, 2),
        (Op::Delete, Some(&view), true, true, 0),
        (Op::Delete, None, false, false, 0),
        (Op::Expire { revision: 7 }, Some(&view), true, false, 1),
    ] {
        let outcome = plan_write(&write(op), view, None).ok().unwrap().outcome;
        let told = (outcome.existed, outcome.changed, outcome.version());
        assert_eq!(told, (existed, changed, version));
    }
}

#[test]
fn a_plan_weighs_what_it_sends_and_the_task_that_it_holds() {
    let view = stored(of_size(10_000));
    let mut longer = content(&view).clone();
    longer.artifacts = Some(vec![artifact(&"x".repeat(20_000))]);
    for (op, text_bytes) in [
        (Op::Delete, 0),
        (add_message(&"x".repeat(10_000)), 10_000),
        (set_status(Completed), 10_000 + 10_000),
        (put(longer), 20_000 + 30_000),
    ] {
        let weight = plan(op, &view).ok().unwrap().weight();
        assert!((text_bytes..text_bytes + 3_000).contains(&weight), "{weight} for {text_bytes}");
    }
}
