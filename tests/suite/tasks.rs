//! The SDK's `create`, `update`, `get` and `begin_cancel`.

use a2a::error_code::*;
use a2a::{Part, Task, TaskState};
use a2a_server::TaskStore;
use serde_json::json;

use crate::support::*;

on_both!(
    versions_start_at_one_and_rise_by_one,
    missing_and_duplicate_tasks_get_the_sdks_codes,
    a_terminal_state_never_becomes_another,
    update_stores_any_snapshot,
    cancel_returns_the_task_as_committed,
    awkward_values_read_back_exactly,
    finished_tasks_are_plain_json_in_the_view,
    a_database_failure_tells_a_client_nothing_and_is_not_a_missing_task,
);

async fn versions_start_at_one_and_rise_by_one(db: &Db) {
    let (first, second) = (db.store().await, db.store().await);
    assert_eq!(first.create(working("t")).await.unwrap(), 1);
    assert_eq!(first.update(working("t")).await.unwrap(), 2);
    assert_eq!(second.update(working("t")).await.unwrap(), 3);
    assert_eq!(first.update(completed("t")).await.unwrap(), 4);
    assert_eq!(second.update(completed("t")).await.unwrap(), 5);
}

async fn missing_and_duplicate_tasks_get_the_sdks_codes(db: &Db) {
    let store = db.store().await;
    assert_eq!(store.get("t").await.unwrap(), None);
    assert_eq!(code(store.update(working("t")).await), TASK_NOT_FOUND);
    assert_eq!(code(store.begin_cancel("t").await), TASK_NOT_FOUND);
    store.create(working("t")).await.unwrap();
    assert_eq!(code(store.create(completed("t")).await), INTERNAL_ERROR);
    assert_eq!(stored(&store, "t").await, working("t"));
}

async fn a_terminal_state_never_becomes_another(db: &Db) {
    let (stale, other) = (db.store().await, db.store().await);
    for ending in arbitrary::STATES.into_iter().filter(TaskState::is_terminal) {
        let id = format!("{ending:?}");
        stale.create(working(&id)).await.unwrap();
        other.update(task(&id, ending.clone())).await.unwrap();
        for state in arbitrary::STATES.into_iter().filter(|state| *state != ending) {
            assert_eq!(code(stale.update(task(&id, state)).await), INVALID_REQUEST);
        }
        assert_eq!(code(stale.begin_cancel(&id).await), TASK_NOT_CANCELABLE);
        assert_eq!(stale.update(task(&id, ending).with_chunk("late")).await.unwrap(), 3);
    }
}

async fn update_stores_any_snapshot(db: &Db) {
    let store = db.store().await;
    let text = |id, text: &str| artifact(id, vec![Part::text(text)]);
    let with_artifacts = |list| Task { artifacts: Some(list), ..working("t") };
    let zero = |zero: f64| with_artifacts(vec![artifact("a", vec![Part::data(json!(zero))])]);
    store.create(working("t")).await.unwrap();
    for snapshot in [
        working("t").with_history(&[]),
        working("t").with_history(&["a", "b", "c"]),
        working("t").with_history(&["a", "edited", "c"]),
        working("t").with_history(&["c", "a", "edited"]),
        working("t").with_history(&["c"]),
        with_artifacts(vec![]),
        with_artifacts(vec![text("same", "1"), text("same", "2")]),
        with_artifacts(vec![text("same", "2"), text("other", "1")]),
        with_artifacts(vec![text("other", "1")]),
        zero(0.0),
        zero(-0.0),
        working("t").with_metadata(json!({})),
        working("t").in_context("moved"),
    ] {
        store.update(snapshot.clone()).await.unwrap();
        assert_eq!(exactly(&stored(&store, "t").await), exactly(&snapshot));
    }
    assert_verifies(&store).await;
}

async fn cancel_returns_the_task_as_committed(db: &Db) {
    let (canceler, writer) = (db.store().await, db.store().await);
    canceler.create(working("t")).await.unwrap();
    writer.update(working("t").with_chunk("acknowledged")).await.unwrap();
    let canceled = canceler.begin_cancel("t").await.unwrap();
    assert_eq!(canceled.status.state, TaskState::Canceled);
    assert!(canceled.status.timestamp.is_some());
    assert_eq!(canceled.chunks(), ["acknowledged"]);
    assert_eq!(stored(&writer, "t").await, canceled);
}

async fn awkward_values_read_back_exactly(db: &Db) {
    let store = db.store().await;
    let text = "\0 '; DROP TABLE a2a_tasks; -- \\u0000 \u{2028} \u{10ffff} {\"a\",NULL}";
    let floats = [-0.0, 1e18, 0.1 + 0.2, f64::MAX, f64::MIN_POSITIVE, 5e-324];
    let data = json!({text: [u64::MAX, i64::MIN, floats, null, {}, []]});
    let parts = vec![Part::text(text), Part::data(data.clone()), Part::raw((0..=255).collect())];
    for (id, at) in [
        ("", "0001-01-01T00:00:00.000000001Z"),
        ("NULL", "2016-12-31T23:59:60.5Z"),
        (&text[1..], "9999-12-31T23:59:59.999999999Z"),
    ] {
        let mut whole =
            working(id).in_context(id).with_metadata(data.clone()).with_history(&[text]);
        whole.artifacts = Some(vec![artifact(text, parts.clone())]);
        whole.status.timestamp = Some(time(at));

        store.create(working(id).in_context(id)).await.unwrap();
        for state in [TaskState::Working, TaskState::Completed] {
            whole.status.state = state;
            store.update(whole.clone()).await.unwrap();
            assert_eq!(exactly(&stored(&store, id).await), exactly(&whole));
        }
    }
    assert_eq!(all_tasks(&store).await.len(), 3);
    assert_verifies(&store).await;
}

async fn finished_tasks_are_plain_json_in_the_view(db: &Db) {
    let store = db.store().await;
    let ended = completed("t\"").with_history(&[]).with_metadata(json!({"k": "\0"}));
    put_all(&store, [working("open"), ended]).await;
    store.append_message("t\"", message("one")).await.unwrap();
    store.append_message("t\"", message("two")).await.unwrap();
    store.append_artifact("t\"", artifact("a", vec![Part::text("late")])).await.unwrap();
    store.set_status("t\"", completed("").at(7).status).await.unwrap();

    let rows = db.texts("SELECT CAST(task AS TEXT) FROM a2a_finished_tasks").await;
    let tasks: Vec<Task> = rows.iter().map(|row| serde_json::from_str(row).unwrap()).collect();
    assert_eq!(tasks, [stored(&store, "t\"").await]);
}

async fn a_database_failure_tells_a_client_nothing_and_is_not_a_missing_task(db: &Db) {
    let store = db.store().await;
    store.create(working("t")).await.unwrap();
    db.execute("ALTER TABLE a2a_tasks RENAME TO elsewhere").await;
    for error in [
        store.get("t").await.unwrap_err(),
        store.update(working("t")).await.unwrap_err(),
        store.begin_cancel("t").await.unwrap_err(),
        store.list(&from_json(json!({}))).await.unwrap_err(),
    ] {
        assert_eq!((error.code, error.message.as_str()), (INTERNAL_ERROR, "Internal error"));
    }
    assert_mentions(store.record("t").await.unwrap_err(), "a2a_tasks");
}
