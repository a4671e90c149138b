//! A task's row stays in step with its content.

use super::*;
use crate::model::row::Stamp;
use crate::model::time::date_time;

#[test]
fn a_new_row_describes_its_task_and_its_write() {
    let mut task = Task { artifacts: Some(Vec::new()), ..with_history(&["one", "two"]) };
    task.status.timestamp = Some(date_time(7));
    let create = write_as(Some("ann"), put(task.clone()));
    let expected = TaskRow {
        id: "t".to_owned(),
        owner: Some("ann".to_owned()),
        context_id: "c".to_owned(),
        state: Working,
        status_time: "1970-01-01T00:00:00.000000007Z".to_owned(),
        version: 1,
        write_id: NEW_WRITE,
        revision: NEW_REVISION,
        created_at: NOW,
        updated_at: NOW,
        size: json_len(&task),
        status_size: json_len(&task.status),
        message_count: Some(2),
        artifact_count: Some(0),
        folded_version: 1,
        listed_version: 1,
        shard: SHARD,
        ..TaskRow::default()
    };
    assert_eq!(view_after(plan_write(&create, None, None)).row, expected);
}

#[test]
fn appending_leaves_the_same_row_as_folding_but_for_what_is_pending() {
    let empty_lists = Task { artifacts: Some(Vec::new()), ..with_history(&[]) };
    let full_lists = Task { artifacts: Some(vec![artifact("a")]), ..with_history(&["1", "2"]) };
    let ops: [(fn() -> Op, _); 3] = [
        (|| set_status(InputRequired), 2),
        (|| add_message("hi"), 2),
        // A list without artifacts does not see this version.
        (|| add_artifact("hi"), 1),
    ];
    for start in [task(Working), empty_lists, full_lists] {
        for (op, listed_version) in ops {
            let view = with_row(stored(start.clone()), |row| row.pending_size = 100);
            let due = with_row(view.clone(), |row| row.pending_size = 1 << 20);
            let folded = view_after(plan(op(), &due));
            assert_eq!(folded.row.size, json_len(content(&folded)));
            let row = folded.row;
            assert_eq!((row.folded_version, row.listed_version, row.pending_size), (2, 2, 0));
            let revision = Stamp::next_revision(Some(view.row.stamp()), true, NEW_REVISION);
            assert_eq!((row.version, row.write_id, row.revision), (2, NEW_WRITE, revision));
            assert_eq!((row.created_at, row.updated_at), (THEN, NOW));

            let appended = mutation(plan(op(), &view));
            let pending_size = 100 + appended.len() as i64 + 64;
            let expected = TaskRow { folded_version: 1, listed_version, pending_size, ..row };
            assert_eq!(appended.after(), Some(&expected));
        }
    }
}

#[test]
fn changes_are_folded_once_they_outweigh_both_the_task_and_16_kib() {
    for (size, most_pending) in [(1_000, 16_384), (50_000, 50_000)] {
        let view = stored(of_size(size));
        let cost = view_after(plan(set_status(Working), &view)).row.pending_size;
        for (pending, expected) in [(most_pending, "append"), (most_pending + 1, "fold")] {
            let view = with_row(view.clone(), |row| row.pending_size = pending - cost);
            assert_eq!(summary(&plan(set_status(Working), &view)), expected, "{pending} pending");
        }
    }
}

#[test]
fn a_task_ends_once() {
    for (from, op, ended_at) in [
        (Working, set_status(InputRequired), None),
        (Working, set_status(Completed), Some(NOW)),
        (Completed, set_status(Completed), Some(THEN)),
        (Completed, put(task(Completed)), Some(THEN)),
    ] {
        assert_eq!(view_after(plan(op, &stored(task(from)))).row.ended_at, ended_at);
    }
}
