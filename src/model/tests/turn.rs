//! Opening a turn, carrying it on, and canceling it.

use super::*;
use crate::model::delivery::Announce;
use crate::model::reason::Reason;
use crate::model::run::{Accept, CancelRequest, JobState, RunEdit, RunRow, Teller};
use crate::model::time::date_time;
use crate::model::timeline::Cause;
use crate::model::write::Progress;

fn run_row() -> RunRow {
    RunRow { agent: "agent".to_owned(), ..RunRow::default() }
}

/// Accepts `message` into a new task in `new_context`, or without one into the stored task.
fn accept(message: Message, new_context: Option<&str>, push: Option<PushRow>) -> Op {
    let new_context = new_context.map(String::from);
    Op::Accept(
        Accept {
            message,
            new_context,
            run: run_row(),
            lease_token: TOKEN,
            push: Vec::from_iter(push),
            receipt: None,
            stored_request: None,
        }
        .into(),
    )
}

fn answer() -> Op {
    accept(message("hi"), None, None)
}

/// The write of a run that has given `view` one status.
fn progress(view: &TaskView, state: TaskState) -> Progress {
    let mut draft = draft_of(view);
    draft.apply(status_event(state), NOW).unwrap();
    draft.take_progress(NEW_WRITE, NOW).unwrap()
}

fn advance(progress: Progress) -> Op {
    Op::Advance(progress.into())
}

#[test]
fn a_turn_opens_only_on_a_new_task_or_an_idle_one() {
    let asking = || stored(task(InputRequired));
    let (ended, leased) = (stored(task(Completed)), running(task(Working)));
    let views = [None, Some(asking()), Some(unread(asking())), Some(ended), Some(leased)];

    let in_context = |id: &str| Message { context_id: Some(id.to_owned()), ..message("hi") };
    let (exists, missing) = ("already_exists", "not_found");
    #[rustfmt::skip]
    let table = [
        //                                  absent    idle          unread        ended      leased
        (message("hi"),   Some("c"), false, ["insert", exists,       exists,       exists,    exists]),
        (message("hi"),   Some("c"), true,  ["insert", exists,       exists,       exists,    exists]),
        (message("hi"),   None,      false, [missing,  "append",     "needs_task", "nothing", "nothing"]),
        (message("hi"),   None,      true,  [missing,  "needs_push", "needs_push", "nothing", "nothing"]),
        (in_context("c"), None,      false, [missing,  "append",     "needs_task", "nothing", "nothing"]),
        (in_context("x"), None,      false, [missing,  "invalid",    "invalid",    "nothing", "invalid"]),
    ];
    for (case, (message, new_context, has_push, expected)) in table.into_iter().enumerate() {
        let write = write(accept(message, new_context, has_push.then(|| config("a", "1"))));
        let planned =
            views.each_ref().map(|view| summary(&plan_write(&write, view.as_ref(), None)));
        assert_eq!(planned, expected, "case {case}");
    }
}

#[test]
fn a_first_message_makes_a_submitted_task() {
    let after = view_after(plan_write(&write(accept(message("hi"), Some("c"), None)), None, None));
    let status = TaskStatus { timestamp: Some(date_time(NOW)), ..status(Submitted) };
    assert_eq!(content(&after), &Task { status, ..with_history(&["hi"]) });
}

#[test]
fn the_lease_the_run_and_the_push_config_commit_with_the_message() {
    let (old, new) = (config("old", "1"), config("new", "2"));
    let asking = stored(task(InputRequired));
    for (case, (view, push, expected)) in [
        (None, None, None),
        (None, Some(new.clone()), Some(vec![new.clone()])),
        (Some(&asking), None, None),
        (Some(&asking), Some(new.clone()), Some(vec![old.clone(), new.clone()])),
    ]
    .into_iter()
    .enumerate()
    {
        let write = write(accept(message("hi"), view.is_none().then_some("c"), push));
        let plan = plan_write(&write, view, Some(std::slice::from_ref(&old))).ok().unwrap();
        let sent = plan.mutation.unwrap();
        let (row, related) = (sent.after().unwrap(), sent.related().unwrap());
        assert_eq!(row.lease_token, Some(TOKEN));
        assert_eq!(plan.outcome.row(), Some(row));
        let run = RunRow { accepted_at: NOW, accepted_version: row.version, ..run_row() };
        assert!(
            related.run == Some(RunEdit::Put { row: run, stored_request: None }),
            "case {case}"
        );
        assert!(related.push == expected, "case {case}");
    }
}

#[test]
fn the_agents_question_joins_the_history_once_before_its_answer() {
    let named = |id: &str| Message { message_id: id.to_owned(), ..message("text") };
    for (history, question, expected) in [
        (&["first"][..], None, &["first", "m"][..]),
        (&[], Some("question"), &["question", "m"]),
        (&["first"], Some("question"), &["first", "question", "m"]),
        (&["first", "question"], Some("question"), &["first", "question", "m"]),
    ] {
        let mut asking = task(InputRequired);
        asking.history = Some(history.iter().copied().map(named).collect());
        asking.status.message = question.map(named);
        let after = view_after(plan(answer(), &stored(asking)));
        let ids = content(&after).history.iter().flatten().map(|it| it.message_id.as_str());
        assert_eq!(Vec::from_iter(ids), expected);
    }
}

#[test]
fn an_answer_makes_a_version_without_an_event() {
    let view = with_row(stored(task(InputRequired)), |row| row.events_from = Some(2));
    // A large answer is no reason for readers to skip to a snapshot.
    let sent = mutation(plan(accept(message(&"x".repeat(10_000)), None, None), &view));
    let [change] = sent.changes() else { panic!("{:?}", sent.changes()) };
    assert_eq!((change.version, &change.event), (2, &None));
    assert_eq!(sent.after().unwrap().events_from, Some(2));
}

#[test]
fn a_run_advances_only_from_its_own_position_and_lease() {
    let view = running(task(Submitted));
    let changed = |change: fn(&mut TaskRow)| Some(with_row(view.clone(), change));
    let committed = view_after(plan(advance(progress(&view, Working)), &view));
    let moved = |actual| Err(ConflictReason::Version { expected: 1, actual });
    for (case, (found, expected)) in [
        (changed(|_| {}), Ok("append")),
        (changed(|row| row.revision += 1), Ok("append")),
        // An earlier try has committed this very write.
        (Some(committed.clone()), Ok("nothing")),
        (Some(with_row(committed, |row| row.write_id = 7)), moved(2)),
        (changed(|row| row.version = 5), moved(5)),
        (changed(|row| row.write_id = 7), moved(1)),
        (changed(|row| row.lease_token = None), Err(ConflictReason::LeaseLost)),
        (changed(|row| row.lease_token = Some(TOKEN + 1)), Err(ConflictReason::LeaseLost)),
        (None, Err(ConflictReason::LeaseLost)),
    ]
    .into_iter()
    .enumerate()
    {
        let write = write(advance(progress(&view, Working)));
        let planned = match plan_write(&write, found.as_ref(), None) {
            Err(PlanError::Refused(Error::Conflict { reason, .. })) => Err(reason),
            other => Ok(summary(&other)),
        };
        assert_eq!(planned, expected, "case {case}");
    }
}

#[test]
fn progress_carries_the_labels_and_the_run() {
    let view = running(task(Submitted));
    let mut progress = progress(&view, Working);
    progress.labels = Some([("k".to_owned(), "v".to_owned())].into());
    progress.run = Some(RunEdit::Delete);
    let (labels, content) = (progress.labels.clone(), progress.content.clone());
    let row = TaskRow { revision: NEW_REVISION, ..progress.row.clone() };

    let sent = mutation(plan(advance(progress), &view));
    assert_eq!((sent.before(), sent.after()), (Some(&view.row), Some(&row)));
    assert_eq!(Content::Append(sent.changes().into()), content);
    let related = sent.related().unwrap();
    assert_eq!(related.labels, labels);
    assert!(related.run == Some(RunEdit::Delete));
}

#[test]
fn progress_takes_the_state_of_trimming_from_the_database() {
    let (none, due) = ((None, None), (Some(1), Some(THEN)));
    for (state, diverged, drafted, found, expected) in [
        (Working, false, due, none, none),
        (Working, false, none, due, due),
        (Completed, false, due, none, (Some(2), Some(NOW))),
        (Completed, false, none, due, due),
        (Working, true, due, due, none),
    ] {
        let view = |trim| {
            with_row(running(task(Working)), |row| (row.trim_version, row.trim_since) = trim)
        };
        let (mut draft, found) = (draft_of(&view(drafted)), view(found));
        draft.apply(status_event(state), NOW).unwrap();
        if diverged {
            draft.overwrite(&found.row);
        }
        let row =
            view_after(plan(advance(draft.take_progress(NEW_WRITE, NOW).unwrap()), &found)).row;
        assert_eq!((row.trim_version, row.trim_since), expected);
    }
}

#[test]
fn a_cancel_leaves_the_job_to_whoever_must_tell_the_agent() {
    let (metadata, teller) =
        (Some("{}".to_owned()), Some(Teller { agent: "a".into(), replica_id: 1 }));
    let stop = Some(RunEdit::stopping(metadata.clone(), teller.clone()));
    let table = [
        (stored(task(Working)), None),
        (running(task(Working)), stop.clone()),
        (stored(task(InputRequired)), stop),
    ];
    for (case, (view, expected)) in table.into_iter().enumerate() {
        let (metadata, teller) = (metadata.clone(), teller.clone());
        let sent =
            mutation(plan(Op::Cancel(CancelRequest { reason: None, metadata, teller }), &view));
        assert!(sent.related().unwrap().run == expected, "case {case}");
    }
}

#[test]
fn a_turn_leaves_its_job_only_where_its_task_is_interrupted() {
    for (state, waits) in
        [(InputRequired, true), (AuthRequired, true), (Working, false), (Completed, false)]
    {
        match RunEdit::awaiting(&stored(task(state)).row, Some(5)) {
            RunEdit::Close { state, deadline_in_ms, .. } if waits => {
                assert_eq!((state, deadline_in_ms), (JobState::AwaitingInput, Some(5)));
            }
            edit => assert!(!waits && edit == RunEdit::Delete),
        }
    }
}

#[test]
fn only_a_new_status_ends_a_wait_for_input() {
    let asks_again = TaskStatus { timestamp: Some(date_time(NOW)), ..status(InputRequired) };
    for (case, (state, edit, ends_wait)) in [
        (InputRequired, Edit::Status(status(Working)), true),
        (InputRequired, Edit::Status(asks_again), true),
        (InputRequired, Edit::Message(message("note")), false),
        (Submitted, Edit::Status(status(Working)), false),
    ]
    .into_iter()
    .enumerate()
    {
        let sent = mutation(plan(Op::Edit(edit.into()), &stored(task(state))));
        assert!(sent.related().unwrap().run == ends_wait.then_some(RunEdit::Delete), "case {case}");
    }
}

#[test]
fn a_failure_from_outside_ends_any_task_that_is_open() {
    let fail = || Op::Fail { reason: Reason::WebhookFailed, message_id: "m".to_owned() };
    assert_eq!(summary(&plan_write(&write(fail()), None, None)), "nothing");
    assert_eq!(summary(&plan(fail(), &stored(task(Completed)))), "nothing");
    for view in [running(task(Working)), stored(task(InputRequired))] {
        let sent = mutation(plan(fail(), &view));
        let row = sent.after().unwrap();
        assert_eq!((&row.state, row.lease_token), (&Failed, None));
        assert!(sent.related().unwrap().run == Some(RunEdit::Delete));
    }
}

#[test]
fn the_outbox_is_alerted_unless_there_is_no_config_or_it_follows_the_log_already() {
    let status = || progress(&running(task(Working)), Working);
    let table = [
        (accept(message("hi"), Some("c"), None), false, false),
        (accept(message("hi"), Some("c"), Some(config("a", "1"))), false, true),
        (answer(), true, true),
        (advance(status()), true, false),
        (advance(Progress { cause: Some(Cause::Claim), ..status() }), true, true),
        (Op::Cancel(CancelRequest::default()), true, true),
    ];
    for (case, (op, existed, is_alerted)) in table.into_iter().enumerate() {
        let plain = write(op);
        assert_eq!(plain.agent_to_alert(existed), None, "case {case}");
        let by_replica = Write { announce: Announce::Register("agent".into()), ..plain };
        assert_eq!(by_replica.agent_to_alert(existed).is_some(), is_alerted, "case {case}");
    }
}
