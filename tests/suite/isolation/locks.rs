//! Transactions that someone leaves open on Postgres. On SQLite any such writer stops all others.

use std::time::{Duration, Instant};

use a2a::TaskState::*;
use a2a_sql_store::{Retention, StoreOptions};
use futures::future::join_all;
use tokio::time::timeout;

use crate::resuming::server::*;
use crate::support::wire::*;
use crate::support::*;

on_postgres!(
    an_open_delete_holds_up_only_writes_to_its_task,
    a_write_to_a_locked_task_keeps_no_connection_waiting,
    the_queue_goes_past_a_locked_task,
    deadlines_go_past_a_locked_task,
    an_open_insert_that_refers_to_a_queued_task_fails_no_run,
    retention_goes_past_a_locked_task,
    later_writes_to_a_locked_task_do_not_wait_for_it_again,
    a_locked_heartbeat_stops_no_recovery,
    an_erased_owners_counts_go_while_other_transactions_hold_their_shards,
);

fn lock(id: &str) -> String {
    format!("SELECT FROM a2a_tasks WHERE id = '{id}' FOR UPDATE")
}

async fn an_open_delete_holds_up_only_writes_to_its_task(db: &Db) {
    // With one lane, all tasks share their rows of the counts.
    let store = db.store_with(StoreOptions::new().max_connections(4)).await;
    let mut server = Server::on(store, |it| it.owners(|_, _| Ok("ann".to_owned()))).await;
    let old = server.work("old").await;
    old.complete().await;
    server.client.wait_for_state(old.id(), Completed).await;
    let open = db.hold_open(&format!("DELETE FROM a2a_tasks WHERE id = '{}'", old.id())).await;

    let (store, id) = (server.store.clone(), old.id().to_owned());
    let blocked = tokio::spawn(async move { store.append_message(&id, message("late")).await });
    for _ in 0..8 {
        let call = server.work("unrelated").await;
        call.write("a").await;
        call.complete().await;
        server.client.wait_for_state(call.id(), Completed).await;
    }
    assert!(!blocked.is_finished());
    drop(open);
    soon(blocked).await.unwrap().unwrap();
    assert_verifies(&server.store).await;
}

async fn a_write_to_a_locked_task_keeps_no_connection_waiting(db: &Db) {
    let store = db.store_with(StoreOptions::new().max_connections(1).timeout(PATIENCE)).await;
    put_all(&store, ["locked", "free"].map(working)).await;
    let open = db.hold_open(&lock("locked")).await;
    let append = |text| store.append_message("locked", message(text));
    let meanwhile = async {
        eventually("a write meets the lock", async || store.stats().retries > 0).await;
        store.append_message("free", message("free")).await.unwrap();
        let waiting =
            "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
        for _ in 0..20 {
            assert_eq!(db.rows_in(waiting).await, 0);
            pause(50).await;
        }
        drop(open);
    };
    let (appended, ()) = tokio::join!(join_all(["1", "2", "3"].map(append)), meanwhile);
    assert!(appended.iter().all(Result::is_ok), "{appended:?}");
    assert!(history(&stored(&store, "locked").await).ends_with(&["1", "2", "3"]));
}

async fn the_queue_goes_past_a_locked_task(db: &Db) {
    let mut server = Server::with(db, |it| it.max_runs(1)).await;
    let running = server.work("running").await;
    let locked = server.queue(say("locked")).await.unwrap();
    server.queue(say("next")).await.unwrap();
    let open = db.hold_open(&lock(&locked.id)).await;
    running.complete().await;
    let next = server.next_call().await;
    assert_eq!(next.text(), "next");
    next.complete().await;

    // With room to spare, it still looks only a few times a second.
    let (before, started) = (server.store.stats().statements, Instant::now());
    pause(1000).await;
    let statements = (server.store.stats().statements - before) as f64;
    assert!(statements < 100.0 * started.elapsed().as_secs_f64(), "{statements} statements");
    drop(open);
    assert_eq!(server.next_call().await.id(), locked.id);
}

async fn deadlines_go_past_a_locked_task(db: &Db) {
    let store = db.store_with(StoreOptions::new().timeout(10 * PATIENCE)).await;
    let mut server = Server::on(store, |it| it.await_input_for(10 * PATIENCE)).await;
    let locked = server.ask().await;
    let open = db.hold_open(&lock(&locked)).await;
    // The second comes due only once the locked one has been met.
    for _ in 0..2 {
        let other = server.ask().await;
        db.execute("UPDATE a2a_jobs SET deadline_ms = 0").await;
        assert_eq!(server.failure(&other).await.unwrap(), "input-deadline");
    }
    drop(open);
    assert_eq!(server.failure(&locked).await.unwrap(), "input-deadline");
}

async fn an_open_insert_that_refers_to_a_queued_task_fails_no_run(db: &Db) {
    let mut server = Server::with(db, |it| it.lease(SHORT_LEASE).resume(None).max_runs(1)).await;
    db.execute("CREATE TABLE notes (task_id text REFERENCES a2a_tasks)").await;
    let running = server.work("running").await;
    let queued = server.queue(say("queued")).await.unwrap();
    let open = db.hold_open(&format!("INSERT INTO notes VALUES ('{}')", queued.id)).await;
    tokio::time::sleep(3 * SHORT_LEASE).await;
    drop(open);
    tokio::time::sleep(SHORT_LEASE / 2).await;
    assert_eq!(server.task(&queued.id).await.status.state, Submitted);

    let _open = db.hold_open(&format!("INSERT INTO notes VALUES ('{}')", queued.id)).await;
    running.complete().await;
    server.next_call().await.complete().await;
    server.client.wait_for_state(&queued.id, Completed).await;
}

async fn retention_goes_past_a_locked_task(db: &Db) {
    let store = db.store().await;
    put_all(&store, ["locked", "free"].map(completed)).await;
    let _open = db.hold_open(&lock("locked")).await;
    let pruned = store.prune(&Retention::new().ended_for(Duration::ZERO)).await.unwrap();
    assert_eq!((pruned.ended, ids(&all_tasks(&store).await)), (1, vec!["locked"]));
}

async fn later_writes_to_a_locked_task_do_not_wait_for_it_again(db: &Db) {
    let store = db.store().await;
    store.put(working("locked")).await.unwrap();
    let _open = db.hold_open(&lock("locked")).await;
    let append =
        || timeout(Duration::from_millis(300), store.append_message("locked", message("m")));
    eventually("a write meets the lock", async || {
        append().await.is_err() && store.stats().retries > 0
    })
    .await;
    append().await.unwrap_err();
    let before = store.stats().retries;
    for _ in 0..3 {
        append().await.unwrap_err();
    }
    assert_eq!(store.stats().retries, before);
}

async fn a_locked_heartbeat_stops_no_recovery(db: &Db) {
    let mut old = Server::start(db).await;
    let call = old.work("hello").await;
    old.shut_down().await;
    db.execute(
        "INSERT INTO a2a_heartbeats (id, name, agent, expires_ms) VALUES (1, 'dead', '', 0)",
    )
    .await;
    let _open = db.hold_open("SELECT FROM a2a_heartbeats WHERE id = 1 FOR UPDATE").await;
    let plain = Server::with(db, |it| it.lease(SHORT_LEASE / 2).resume(None)).await;
    assert_eq!(plain.failure(call.id()).await.unwrap(), "not-resumed");
}

async fn an_erased_owners_counts_go_while_other_transactions_hold_their_shards(db: &Db) {
    let ann = db.store().await.for_owner("ann").unwrap();
    put_all(&ann, ["a", "b", "c"].map(completed)).await;
    let _open = db
        .hold_open("SELECT pg_advisory_xact_lock(1630691701, n) FROM generate_series(0, 31) n")
        .await;
    assert_eq!(ann.erase(&a2a_sql_store::TaskQuery::new(), |_| {}).await.unwrap(), 3);
    assert_eq!(db.rows_in("a2a_task_counts WHERE owner = 'ann'").await, 0);
    assert_verifies(&db.store().await).await;
}
