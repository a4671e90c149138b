//! What a run writes and reads. These count commits, statements and bytes, never time.

use std::time::Duration;

use a2a::TaskState::*;
use a2a::*;
use a2a_server::RequestHandler;
use a2a_sql_store::{ReplicaHandler, ResumeOptions, SqlTaskStore, TaskQuery};
use futures::StreamExt;
use serde_json::json;

use super::server::*;
use crate::support::agent::Scripted;
use crate::support::wire::*;
use crate::support::*;

on_both!(
    a_short_task_is_two_commits_and_no_read,
    a_large_message_is_written_once,
    a_run_is_resumed_with_its_message_whatever_it_does_to_the_history,
    a_copy_of_a_message_fails_no_commit,
    a_copy_is_answered_while_no_task_can_be_written,
    a_get_without_history_reads_none,
    a_lost_row_of_chunks_or_a_status_beside_it_is_an_error,
    many_idle_subscribers_hear_of_anothers_commit,
);

fn scripted(store: &SqlTaskStore) -> ReplicaHandler {
    ReplicaHandler::builder(Scripted, store.clone()).resume(ResumeOptions::new()).build()
}

async fn answer_to(handler: &ReplicaHandler, request: SendMessageRequest) -> Task {
    match handler.send_message(&Default::default(), request).await.unwrap() {
        SendMessageResponse::Task(task) => task,
        other => panic!("{other:?}"),
    }
}

fn with_own_id(text: &str) -> SendMessageRequest {
    let mut request = say(text);
    request.message.message_id = new_message_id();
    request
}

async fn a_short_task_is_two_commits_and_no_read(db: &Db) {
    let (store, reader) = (db.store().await, db.store().await);
    let handler = scripted(&store);
    for _ in 0..100 {
        let task = answer_to(&handler, with_own_id("burst=1")).await;
        assert_eq!((&task.status.state, &task), (&Completed, &stored(&reader, &task.id).await));
    }
    // A run that is interrupted between two events may commit the first alone.
    let (commits, rows) = (store.stats().commits, db.rows_in("a2a_task_changes").await);
    assert!(commits < 220 && rows < 140, "{commits} commits, {rows} rows");
    // The chores make a few statements, and on Postgres each commit may be notified.
    let statements = store.stats().statements;
    assert!(statements < 295 || db.is_postgres(), "{statements}");
}

async fn a_large_message_is_written_once(db: &Db) {
    let store = db.store().await;
    let mut request = say("large=30000 large=30000 sleep=20");
    request.message.parts.push(Part::text("x".repeat(1_000_000)));
    let task = answer_to(&scripted(&store), request.clone()).await;
    assert_eq!(
        (&task, &task.history),
        (&stored(&store, &task.id).await, &Some(vec![request.message]))
    );
    assert!((1_000_000..1_200_000).contains(&store.stats().bytes_written), "{:?}", store.stats());
}

async fn a_run_is_resumed_with_its_message_whatever_it_does_to_the_history(db: &Db) {
    let histories: [&[&str]; 4] =
        [&["first", "question", "yes", "more"], &[], &["yes"], &["a", "b", "c"]];
    for kept in histories {
        let mut server = Server::start(db).await;
        let id = server.ask().await;
        // An id does not tell a message from the question before it.
        let mut request = answer(&id, "yes");
        request.message.message_id = message("question").message_id;
        let (call, _events) = server.send(request.clone()).await;
        let mut task = Task { status: status(Working), ..server.task(&id).await };
        let earlier = task.history.take().unwrap();
        let message_for = |text: &&str| {
            earlier.iter().find(|it| it.text() == Some(text)).cloned().unwrap_or(message(text))
        };
        task.history = Some(kept.iter().map(message_for).collect());
        call.step(StreamResponse::Task(task)).await;
        call.save("rewritten").await;
        server.shut_down().await;

        let mut heir = Server::start(db).await;
        let call = heir.next_call().await;
        assert_eq!(
            (call.context.message.as_ref(), history(call.task())),
            (Some(&request.message), kept.to_vec())
        );
        call.complete().await;
        assert_eq!(history(&heir.task(&id).await), kept);
        heir.shut_down().await;
    }
}

/// A commit that fails is split, which would slow every write that shared it.
async fn a_copy_of_a_message_fails_no_commit(db: &Db) {
    let (store, request) = (db.store().await, with_own_id("burst=1"));
    let handler = scripted(&store);
    let original = answer_to(&handler, request.clone()).await;
    let send = |n| answer_to(&handler, if n % 2 == 0 { request.clone() } else { with_own_id("") });
    let answers = futures::future::join_all((0..40).map(send)).await;
    assert!(answers.iter().step_by(2).all(|task| *task == original));
    assert_eq!((store.stats().retries, db.rows_in("a2a_tasks").await), (0, 21));
}

async fn a_copy_is_answered_while_no_task_can_be_written(db: &Db) {
    let (handler, request) = (scripted(&db.store().await), with_own_id("burst=1"));
    let original = answer_to(&handler, request.clone()).await;
    let _lock =
        db.hold_open(db.pick("DELETE FROM a2a_signals", "LOCK a2a_tasks IN SHARE MODE")).await;
    let copy = tokio::time::timeout(Duration::from_secs(20), answer_to(&handler, request));
    assert_eq!(copy.await.unwrap(), original);
}

async fn a_get_without_history_reads_none(db: &Db) {
    let handler = scripted(&db.store().await);
    let task = answer_to(&handler, say("burst=1")).await;
    db.execute("UPDATE a2a_task_bodies SET history = '?'").await;
    let get = async |length: u32| {
        let request = from_json(json!({"id": task.id, "historyLength": length}));
        handler.get_task(&Default::default(), request).await
    };
    assert!(get(1).await.is_err());
    assert_eq!(get(0).await.unwrap(), Task { history: Some(Vec::new()), ..task.clone() });
}

async fn a_lost_row_of_chunks_or_a_status_beside_it_is_an_error(db: &Db) {
    let store = db.store().await;
    let task = answer_to(&scripted(&store), say("tokens=2 ask")).await;
    db.execute("UPDATE a2a_task_changes SET event = 'null' WHERE artifact_edits IS NOT NULL").await;
    assert!(matches!(store.record(&task.id).await, Err(a2a_sql_store::Error::Corrupt { .. })));
    for lost in ["artifact_edits IS NOT NULL", "version = 2"] {
        let store = db.store().await;
        let task = answer_to(&scripted(&store), say("tokens=3 ask")).await;
        let light = TaskQuery::new().context(&task.context_id).include_artifacts(false);
        assert_eq!(
            store.page(&light).await.unwrap().items,
            [Task { artifacts: None, ..task.clone() }]
        );
        assert_eq!(stored(&store, &task.id).await.chunks(), ["1", "2", "3"]);
        db.execute(&format!("DELETE FROM a2a_task_changes WHERE {lost}")).await;
        assert_mentions(store.page(&light).await.unwrap_err(), "pending changes");
        assert_mentions(store.record(&task.id).await.unwrap_err(), "pending changes");
    }
}

async fn many_idle_subscribers_hear_of_anothers_commit(db: &Db) {
    let (store, other) = (db.store().await, db.store().await);
    let mut watches = Vec::new();
    for n in 0..200 {
        store.put(working(&n.to_string())).await.unwrap();
        watches.push(store.watch(&n.to_string()).await.unwrap());
    }
    for n in [3, 150] {
        pause(200).await;
        soon(watches[n].next()).await.unwrap().unwrap();
        other.cancel(&n.to_string()).await.unwrap();
        // The poll that is made whatever SQLite says would come later than this.
        let heard = tokio::time::timeout(Duration::from_secs(8), watches[n].next()).await;
        assert!(heard.unwrap().unwrap().is_ok());
    }
}

#[tokio::test]
async fn sqlites_log_keeps_to_its_size_under_reads_that_always_overlap() {
    let db = Db::sqlite();
    let store = db.store().await;
    let read = async {
        let mut readers = [db.connection().await, db.connection().await];
        for n in 0.. {
            let begin = "BEGIN; SELECT count(*) FROM a2a_format";
            sqlx::raw_sql(begin).execute(&mut readers[n % 2]).await.unwrap();
            if n > 0 {
                sqlx::raw_sql("COMMIT").execute(&mut readers[(n + 1) % 2]).await.unwrap();
            }
            pause(60).await;
        }
    };
    let write = async {
        let mut largest = 0;
        for n in 0..100 {
            store.put(completed(&n.to_string()).with_chunk(&"x".repeat(1 << 20))).await.unwrap();
            largest = largest.max(db.path("tasks.db-wal").metadata().unwrap().len() >> 20);
        }
        largest
    };
    tokio::select! {
        () = read => unreachable!(),
        mebibytes = write => assert!(mebibytes < 67, "{mebibytes} MiB"),
    }
}
