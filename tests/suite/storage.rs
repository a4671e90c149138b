//! What writes cost, and how they share commits. These count bytes and commits, never time.

use a2a::Task;
use a2a_server::TaskStore;
use a2a_sql_store::{Error, SqlTaskStore, StoreOptions};
use futures::future::join_all;
use sqlx::Executor;

use crate::support::*;

on_both!(
    bytes_written_grow_linearly_whatever_the_history,
    changes_fold_when_they_outweigh_the_task_and_when_it_ends,
    waiting_writes_share_a_commit,
    a_write_that_the_database_refuses_fails_alone,
    a_full_queue_makes_writers_wait,
    one_large_write_leaves_room_in_the_queue,
    the_cache_keeps_to_its_size,
);

async fn stream(store: &SqlTaskStore, mut task: Task, chunks: usize) -> u64 {
    store.create(task.clone()).await.unwrap();
    let before = store.stats().bytes_written;
    for n in 0..chunks {
        task.push_chunk(&format!("{n:0100}"));
        store.update(task.clone()).await.unwrap();
    }
    assert_eq!(stored(store, &task.id).await, task);
    (store.stats().bytes_written - before) / chunks as u64
}

async fn bytes_written_grow_linearly_whatever_the_history(db: &Db) {
    let store = db.store().await;
    let turn = "x".repeat(1000);
    for (task, chunks) in [
        (working("short"), 50),
        (working("long"), 1000),
        (working("talkative").with_history(&[turn.as_str(); 200]), 200),
    ] {
        // Rewriting the long task for each chunk would take 56,000.
        let bytes_per_chunk = stream(&store, task, chunks).await;
        assert!((100..500).contains(&bytes_per_chunk), "{bytes_per_chunk}");
    }
    let before = store.stats().bytes_written;
    let other = db.store().await;
    for store in [&store, &other] {
        store.append_message("talkative", message("m")).await.unwrap();
        store.append_artifact("talkative", artifact("a", Vec::new())).await.unwrap();
        store.set_status("talkative", status(a2a::TaskState::InputRequired)).await.unwrap();
    }
    assert!(store.stats().bytes_written - before + other.stats().bytes_written < 500);
}

async fn changes_fold_when_they_outweigh_the_task_and_when_it_ends(db: &Db) {
    let store = db.store().await;
    store.create(working("t")).await.unwrap();
    for n in 0..300 {
        store.update(working("t").with_chunk(&format!("{n:01000}"))).await.unwrap();
    }
    store.update(working("t").with_chunk("last")).await.unwrap();
    assert!((1..20).contains(&db.rows_in("a2a_task_changes").await));
    store.cancel("t").await.unwrap();
    assert_eq!(db.rows_in("a2a_task_changes").await, 0);
    assert_eq!(stored(&store, "t").await.chunks(), ["last"]);
}

/// Runs `work` while another connection keeps the store from writing, until `release` holds.
async fn while_blocked<T>(db: &Db, work: impl Future<Output = T>, release: impl Fn() -> bool) -> T {
    let mut blocker = db.connection().await;
    blocker.execute(db.pick("BEGIN IMMEDIATE", "BEGIN; LOCK a2a_tasks")).await.unwrap();
    let unblock = async {
        eventually("the writes queue up", async || release()).await;
        blocker.execute("ROLLBACK").await.unwrap();
    };
    tokio::join!(work, unblock).0
}

async fn waiting_writes_share_a_commit(db: &Db) {
    let store = db.store().await;
    let writes = put_all(&store, (0..100).map(|n| working(&n.to_string())));
    while_blocked(db, writes, || store.stats().queued_bytes >= 100 * 2048).await;
    let stats = store.stats();
    assert_eq!(stats.writes, 100);
    assert!(stats.largest_batch > 10, "{stats:?}");
}

async fn a_write_that_the_database_refuses_fails_alone(db: &Db) {
    let store = db.store().await;
    db.execute(db.pick(
        "CREATE TRIGGER unlucky BEFORE INSERT ON a2a_task_bodies WHEN NEW.task_id = '13' \
         BEGIN SELECT RAISE(ABORT, 'unlucky'); END",
        "ALTER TABLE a2a_task_bodies ADD CONSTRAINT unlucky CHECK (task_id <> '13')",
    ))
    .await;
    let results = join_all((0..40).map(|n| store.put(working(&n.to_string())))).await;
    for (n, result) in results.into_iter().enumerate() {
        match result {
            Err(error @ Error::Database(_)) if n == 13 => assert_mentions(error, "unlucky"),
            result => assert_eq!(result.unwrap(), 1),
        }
    }
    assert_eq!(db.rows_in("a2a_tasks").await, 39);
    assert_verifies(&store).await;
}

async fn a_full_queue_makes_writers_wait(db: &Db) {
    let store = db.store_with(StoreOptions::new().write_queue_bytes(16 << 10)).await;
    let small = (0..100).map(|n| working(&n.to_string()));
    let larger_than_the_queue = working("large").with_chunk(&"x".repeat(100_000));
    let writes = put_all(&store, small.chain([larger_than_the_queue]));
    while_blocked(db, writes, || store.stats().queued_bytes == 16 << 10).await;
    assert!(store.stats().largest_batch <= 8);
    assert_eq!(db.rows_in("a2a_tasks").await, 101);
}

async fn one_large_write_leaves_room_in_the_queue(db: &Db) {
    let store = db.store_with(StoreOptions::new().write_queue_bytes(16 << 10)).await;
    let writes = put_all(&store, [working("large").with_chunk(&"x".repeat(100_000)), working("t")]);
    while_blocked(db, writes, || store.stats().queued_bytes == 10 << 10).await;
    assert_eq!(db.rows_in("a2a_tasks").await, 2);
}

async fn the_cache_keeps_to_its_size(db: &Db) {
    let store = db.store_with(StoreOptions::new().cache_bytes(20_000)).await;
    for chunks in ["a", "b"] {
        put_all(&store, (0..50).map(|n| working(&n.to_string()).with_chunk(&chunks.repeat(999))))
            .await;
        assert!((1..=20_000).contains(&store.stats().cached_bytes));
    }
    assert!(all_tasks(&store).await.iter().all(|task| task.chunks() == ["b".repeat(999)]));
}
