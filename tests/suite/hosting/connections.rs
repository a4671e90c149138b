//! A server that has few connections to give.

use std::time::Duration;

use a2a::{Task, TaskState};
use a2a_server::{RequestHandler, TaskStore};
use a2a_sql_store::{ReplicaHandler, StoreOptions};
use futures::StreamExt;
use futures::future::join_all;

use super::*;
use crate::support::agent::{Replica, Scripted, Settings};
use crate::support::proxy::{Mishap, Proxy};
use crate::support::wire::{answer, ending, say};

on_postgres!(
    two_default_servers_serve_everyone_on_eight_connections,
    a_replica_runs_turns_and_keeps_its_heartbeat_on_one_connection,
    a_heartbeat_shares_the_last_connection,
    a_busy_store_leaves_connections_for_the_next_and_gives_back_idle_ones,
    a_crowded_store_stops_listening,
    a_full_server_is_not_taken_for_a_pooler,
    without_listening_a_watcher_hears_of_writes_by_polling,
);

const LISTENER: &str = "query LIKE 'LISTEN%'";

async fn limited_to(db: &Db, connections: u32) -> Role<'_> {
    db.store().await.put(working("t")).await.unwrap();
    let role = Role::granted(db, READ_AND_WRITE).await;
    role.alter(&format!("CONNECTION LIMIT {connections}")).await;
    role
}

/// Has a store want all its connections at once, until it holds `expected`.
async fn rush(db: &Db, read: impl AsyncFn() -> Task, expected: i64) {
    let lock = db.hold_open("LOCK a2a_tasks").await;
    let reads = join_all((0..32).map(|_| read()));
    let release = async {
        let is_full = async || backends(db, "wait_event_type = 'Lock'").await >= expected;
        eventually("the store has its connections", is_full).await;
        // Gives it time to take more than it should.
        pause(500).await;
        drop(lock);
    };
    soon(async { tokio::join!(reads, release) }).await;
}

async fn two_default_servers_serve_everyone_on_eight_connections(db: &Db) {
    let role = limited_to(db, 8).await;
    let a = Replica::start(&Settings::on(&role.db)).await;
    // The first server has been busy before the second starts.
    rush(db, async || a.client.get("t").await.unwrap(), 2).await;
    let b = Replica::start(&Settings::on(&role.db)).await;
    let converse = async |n: usize| {
        let (first, second) = if n.is_multiple_of(2) { (&a, &b) } else { (&b, &a) };
        let (id, events) = first.client.stream(say("chunks=20 ask"), 1).await;
        assert_eq!(ending(events).await, Some(TaskState::InputRequired));
        assert_eq!(second.client.get(&id).await.unwrap().chunks().len(), 20);
        second.client.send(answer(&id, "done")).await.unwrap().status.state
    };
    assert_eq!(join_all((0..32).map(converse)).await, vec![TaskState::Completed; 32]);
}

async fn a_replica_runs_turns_and_keeps_its_heartbeat_on_one_connection(db: &Db) {
    let role = limited_to(db, 1).await;
    let store = role.db.store().await;
    let handler = ReplicaHandler::builder(Scripted, store).lease(Duration::from_secs(8)).build();
    let params = Default::default();
    let turns = (0..16).map(|_| handler.send_message(&params, say("chunks=20")));
    assert!(soon(join_all(turns)).await.iter().all(Result::is_ok));
    assert_eq!(db.rows_in("a2a_tasks WHERE state = 'completed'").await, 16);

    let expiry =
        async || db.number("SELECT coalesce(max(expires_ms), 0) FROM a2a_heartbeats").await;
    let before = expiry().await;
    eventually("the heartbeat goes on", async || expiry().await > before).await;
    handler.shutdown(PATIENCE).await;
}

async fn a_heartbeat_shares_the_last_connection(db: &Db) {
    let role = limited_to(db, 2).await;
    let store = role.db.store_with(StoreOptions::new().listen(false).timeout(PATIENCE / 4)).await;
    let handler = ReplicaHandler::new(Scripted, store);
    eventually("it has a lock", async || {
        db.rows_in("a2a_heartbeats WHERE has_lock = 1").await == 1
    })
    .await;
    // As when the heartbeat is the first to connect after a restart.
    role.alter("CONNECTION LIMIT 1").await;
    db.execute(&format!(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usesysid = '{}'::regrole \
         AND pid NOT IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory')",
        role.name,
    ))
    .await;
    eventually("only one is left", async || role.backends().await == 1).await;
    soon(handler.send_message(&Default::default(), say("done"))).await.unwrap();
    eventually("it says so", async || db.rows_in("a2a_heartbeats WHERE has_lock = 0").await == 1)
        .await;
    handler.shutdown(PATIENCE).await;
}

async fn a_busy_store_leaves_connections_for_the_next_and_gives_back_idle_ones(db: &Db) {
    let role = limited_to(db, 6).await;
    let first = role.db.store().await;
    rush(db, async || stored(&first, "t").await, 3).await;
    assert!(first.stats().connections_open <= 3);
    role.db.store().await.close().await;

    // On a server with room, this would take a minute.
    let started = std::time::Instant::now();
    eventually("only one stays open", async || role.backends().await == 1).await;
    assert!(started.elapsed() < PATIENCE * 3 / 4);
    assert_eq!(stored(&first, "t").await, working("t"));
}

async fn a_crowded_store_stops_listening(db: &Db) {
    let role = limited_to(db, 6).await;
    let store = role.db.store().await;
    let _events = store.watch("t").await.unwrap();
    eventually("the store listens", async || backends(db, LISTENER).await == 1).await;
    rush(db, async || stored(&store, "t").await, 2).await;
    eventually("the listener is gone, though notifications keep coming", async || {
        db.execute("NOTIFY a2a_tasks").await;
        backends(db, LISTENER).await == 0
    })
    .await;
}

async fn a_full_server_is_not_taken_for_a_pooler(db: &Db) {
    let role = Role::new(db).await;
    role.alter("CONNECTION LIMIT 0").await;
    // A connection that got in without its options would be in the wrong schema.
    let proxy = Proxy::start(&role.db.url).await;
    proxy.plan(Mishap::CutRequest, "a2a-sql-store\0\0");
    let options = StoreOptions::new().schema("agents").timeout(Duration::from_secs(1));
    let error = options.connect(&proxy.url).await.unwrap_err();
    assert!(!proxy.has_struck(), "a startup message had no options after the application's name");
    assert!(error.is_transient(), "{error:?}");
}

async fn without_listening_a_watcher_hears_of_writes_by_polling(db: &Db) {
    let (store, other) = (db.store_with(StoreOptions::new().listen(false)).await, db.store().await);
    other.create(working("t")).await.unwrap();
    let mut events = store.watch("t").await.unwrap();
    soon(events.next()).await.unwrap().unwrap();
    for text in ["one", "two", "three"] {
        other.append_message("t", message(text)).await.unwrap();
        soon(events.next()).await.unwrap().unwrap();
        assert_eq!(backends(db, LISTENER).await, 0);
    }
}
