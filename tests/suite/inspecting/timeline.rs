//! The timeline.

use std::time::Duration;

use a2a::TaskState::{self, *};
use a2a_server::{RequestHandler, ServiceParams};
use a2a_sql_store::*;
use serde_json::json;

use super::{LEASE, replica, start};
use crate::support::wire::{answer, say};
use crate::support::*;

on_both!(
    a_conversation_is_recorded_with_its_causes_and_replicas,
    a_crash_and_a_deploy_are_recorded,
    each_ending_has_its_cause,
    direct_writes_are_recorded_only_with_the_option,
    a_task_keeps_its_last_thousand_entries,
);

async fn story(store: &SqlTaskStore, id: &str) -> Vec<(TaskState, String)> {
    let entries = store.timeline(id).await.unwrap();
    assert!(entries.is_sorted_by_key(|entry| entry.at), "{entries:?}");
    let told = |TimelineEntry { state, cause, replica, .. }| match replica {
        Some(replica) => (state, format!("{cause} on {replica}")),
        None => (state, cause),
    };
    entries.into_iter().map(told).collect()
}

fn told<const N: usize>(entries: [(TaskState, &str); N]) -> [(TaskState, String); N] {
    entries.map(|(state, cause)| (state, cause.to_owned()))
}

async fn until_told(store: &SqlTaskStore, id: &str, entries: usize) {
    eventually("it is recorded", async || store.timeline(id).await.unwrap().len() >= entries).await;
}

async fn a_conversation_is_recorded_with_its_causes_and_replicas(db: &Db) {
    let ((a, store), (b, _)) = (replica(db, "a", |it| it).await, replica(db, "b", |it| it).await);
    let id = start(&a, "chunks=3 ask").await;
    until_told(&store, &id, 3).await;
    eventually("the turn ends", async || store.record(&id).await.unwrap().unwrap().run.is_none())
        .await;
    b.send_message(&ServiceParams::new(), answer(&id, "burst=50")).await.unwrap();
    let expected = told([
        (Submitted, "message on a"),
        (Working, "agent on a"),
        (InputRequired, "agent on a"),
        (Submitted, "message on b"),
        (Working, "agent on b"),
        (Completed, "agent on b"),
    ]);
    assert_eq!(story(&store, &id).await, expected);
    assert_eq!(store.for_owner("bo").unwrap().timeline(&id).await.unwrap(), []);
    assert_eq!(store.timeline("\0").await.unwrap(), []);
    assert_verifies(&store).await;
}

async fn a_crash_and_a_deploy_are_recorded(db: &Db) {
    let resuming = |it: ReplicaHandlerBuilder| it.resume(ResumeOptions::new()).lease(LEASE);
    let (a, its_store) = replica(db, "a", resuming).await;
    let id = start(&a, "hang").await;
    its_store.close().await;
    let (b, store) = replica(db, "b", resuming).await;
    until_told(&store, &id, 6).await;
    b.shutdown(Duration::ZERO).await;
    let expected = told([
        (Submitted, "message on a"),
        (Working, "agent on a"),
        (Working, "replica-lost on b"),
        (Working, "claim on b"),
        (Submitted, "rewind on b"),
        (Working, "agent on b"),
        (Working, "shutdown on b"),
    ]);
    assert_eq!(story(&store, &id).await, expected);
}

async fn each_ending_has_its_cause(db: &Db) {
    let soon = Duration::from_millis(50);
    let (patient, store) = replica(db, "a", |it| it).await;
    let (hasty, _) = replica(db, "b", |it| it.run_for(soon)).await;
    let (curt, _) = replica(db, "c", |it| it.await_input_for(soon)).await;
    let params = ServiceParams::new();
    let (canceled, stopped) = (start(&patient, "hang").await, start(&patient, "hang").await);
    patient.cancel_task(&params, from_json(json!({"id": canceled}))).await.unwrap();
    let panicked = start(&patient, "panic").await;
    patient.send_message(&params, say("reply")).await.unwrap();
    patient.shutdown(Duration::from_secs(1)).await;
    for (id, state, cause) in [
        (canceled, Canceled, "cancel on a"),
        (stopped, Failed, "shutdown on a"),
        (panicked, Failed, "agent-panic on a"),
        (start(&hasty, "hang").await, Failed, "run-deadline on b"),
        (start(&curt, "input hang").await, Failed, "input-deadline on c"),
    ] {
        eventually(cause, async || stored(&store, &id).await.status.state == state).await;
        assert_eq!(story(&store, &id).await.pop(), Some((state, cause.to_owned())));
    }
}

async fn direct_writes_are_recorded_only_with_the_option(db: &Db) {
    let (plain, store) =
        (db.store().await, db.store_with(StoreOptions::new().timeline(true)).await);
    plain.put(working("plain")).await.unwrap();
    plain.cancel("plain").await.unwrap();
    assert_eq!(db.rows_in("a2a_timeline").await, 0);

    store.put(task("t", Submitted)).await.unwrap();
    store.set_status("t", status(Working)).await.unwrap();
    store.set_status("t", status(Working)).await.unwrap();
    store.append_message("t", message("more")).await.unwrap();
    store.put(task("t", Submitted)).await.unwrap();
    plain.cancel("t").await.unwrap();
    let expected = told([
        (Submitted, "edit"),
        (Working, "edit"),
        (Submitted, "edit"),
        (Canceled, "unrecorded"),
    ]);
    assert_eq!(story(&store, "t").await, expected);

    let backup = export(&store, ExportFormat::Backup).await;
    store.delete("t").await.unwrap();
    assert_eq!(db.rows_in("a2a_timeline").await, 0);
    let restored = store.import(backup.as_bytes(), &ImportOptions::new(), |_| {}).await;
    assert_eq!(restored.unwrap().created, 1);
    let carried = [&expected[..3], &told([(Canceled, "import")])].concat();
    assert_eq!(story(&store, "t").await, carried);
}

async fn a_task_keeps_its_last_thousand_entries(db: &Db) {
    let store = db.store_with(StoreOptions::new().timeline(true)).await;
    store.put(working("t")).await.unwrap();
    db.execute(
        "WITH RECURSIVE numbers (n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM numbers WHERE n < 999) \
         INSERT INTO a2a_timeline SELECT 't', n, n, 'working', 'cause-' || n, NULL FROM numbers",
    )
    .await;
    for (state, first) in [(InputRequired, "edit"), (Working, "cause-2"), (Failed, "cause-3")] {
        store.set_status("t", status(state.clone())).await.unwrap();
        let entries = store.timeline("t").await.unwrap();
        assert_eq!((entries.len(), &*entries[0].cause, &entries[999].state), (1000, first, &state));
    }
}
