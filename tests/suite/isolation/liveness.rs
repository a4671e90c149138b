//! Telling a dead replica from one that is only busy.

use std::time::Duration;

use a2a::TaskState::*;
use tokio::runtime::{Builder, Runtime};

use crate::resuming::doomed::Doomed;
use crate::resuming::server::*;
use crate::support::*;

on_both!(
    an_agent_that_blocks_its_thread_loses_no_run,
    a_replica_that_stays_blocked_loses_its_runs,
    a_step_of_the_clock_fails_no_healthy_run,
    a_step_of_the_clock_keeps_no_dead_run,
    a_killed_replicas_run_goes_on_without_waiting_for_the_lease,
    a_paused_replica_is_not_taken_for_killed,
);

/// A server whose runtime has one thread, which the test can block.
async fn on_one_thread(db: &Db, lease: Duration) -> (Server, Runtime) {
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let url = db.url.clone();
    let start = async move { Server::with(&Db::at(&url), |it| it.lease(lease).resume(None)).await };
    (runtime.spawn(start).await.unwrap(), runtime)
}

async fn an_agent_that_blocks_its_thread_loses_no_run(db: &Db) {
    let ((mut blocked, runtime), _other) =
        (on_one_thread(db, SHORT_LEASE).await, Server::short_lived(db).await);
    let call = blocked.work("hello").await;
    runtime.spawn(async { std::thread::sleep(3 * SHORT_LEASE) }).await.unwrap();
    call.complete().await;
    assert_eq!(blocked.ending(call.id()).await, Completed);
    runtime.shutdown_background();
}

async fn a_replica_that_stays_blocked_loses_its_runs(db: &Db) {
    let lease = SHORT_LEASE / 5;
    let (mut blocked, runtime) = on_one_thread(db, lease).await;
    let call = blocked.work("hello").await;
    let (_release, released) = std::sync::mpsc::channel::<()>();
    let (is_blocked, has_blocked) = tokio::sync::oneshot::channel();
    let store = blocked.store.clone();
    runtime.spawn(async move {
        // On SQLite, a thread that is blocked inside a write would stop every other replica too.
        while store.stats().connections_in_use > 0 {
            pause(1).await;
        }
        is_blocked.send(()).unwrap();
        released.recv()
    });
    has_blocked.await.unwrap();
    let other = Server::with(db, |it| it.lease(lease)).await;
    assert_eq!(other.failure(call.id()).await.unwrap(), "replica-lost");
    runtime.shutdown_background();
}

const HOUR_MS: i64 = 3_600_000;

/// To the store, a step of the database's clock is a step of the stored times the other way.
async fn step_clock(db: &Db, ms: i64) {
    db.execute(&format!("UPDATE a2a_heartbeats SET expires_ms = expires_ms - ({ms})")).await;
}

async fn a_step_of_the_clock_fails_no_healthy_run(db: &Db) {
    let mut runner = Server::with(db, |it| it.lease(SHORT_LEASE).resume(None)).await;
    let (call, _other) = (runner.work("hello").await, Server::short_lived(db).await);
    // Each step is a chance for the other replica to look before the runner's next beat.
    for step in [[HOUR_MS; 50], [-HOUR_MS; 50]].concat() {
        step_clock(db, step).await;
        pause(60).await;
    }
    call.complete().await;
    assert_eq!(runner.ending(call.id()).await, Completed);
}

async fn a_step_of_the_clock_keeps_no_dead_run(db: &Db) {
    let mut doomed = Server::with(db, |it| it.lease(SHORT_LEASE).resume(None)).await;
    let call = doomed.work("hello").await;
    doomed.crash().await;
    step_clock(db, -HOUR_MS).await;
    assert_eq!(Server::short_lived(db).await.failure(call.id()).await.unwrap(), "replica-lost");
}

/// Every lease here outlasts the test.
async fn a_killed_replicas_run_goes_on_without_waiting_for_the_lease(db: &Db) {
    let mut plain = Server::with(db, |it| it.resume(None)).await;
    let would_fail = plain.work("plain").await;
    let mut doomed = Doomed::start(db).await;
    let id = doomed.does(&["start", "write a", "save one"]).await;
    eventually("both have a heartbeat", async || db.rows_in("a2a_heartbeats").await == 2).await;
    plain.crash().await;
    doomed.process.kill().await;

    let mut restarted = Server::start(db).await;
    let call = restarted.next_call().await;
    assert_eq!(
        (call.id(), call.checkpoint().as_deref(), call.run.attempt()),
        (&*id, Some("one"), 2)
    );
    // A wrong guess would fail this one for good, so it waits for the lease.
    pause(1000).await;
    assert_eq!(restarted.task(would_fail.id()).await.status.state, Working);
}

async fn a_paused_replica_is_not_taken_for_killed(db: &Db) {
    let mut paused = Doomed::start(db).await;
    let id = paused.does(&["start", "write a", "save one"]).await;
    let other = Server::start(db).await;
    eventually("both have a heartbeat", async || db.rows_in("a2a_heartbeats").await == 2).await;
    paused.process.signal("STOP");
    pause(4000).await;
    paused.process.signal("CONT");
    paused.does(&["complete"]).await;
    assert_eq!((other.ending(&id).await, other.is_uncalled()), (Completed, true));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres: run scripts/test"]
async fn an_observer_that_has_reconnected_proves_nothing() {
    let db = &Db::postgres().await;
    let mut runner = Doomed::start(db).await;
    let id = runner.does(&["start", "write a", "save one"]).await;
    let other = Server::start(db).await;
    eventually("both have a heartbeat", async || db.rows_in("a2a_heartbeats").await == 2).await;
    // As after a restart of the server, all locks are gone, and the runner is slow to come back.
    runner.process.signal("STOP");
    assert!(db.terminate_backends("a2a-sql-store").await >= 2);
    pause(5000).await;
    runner.process.signal("CONT");
    runner.does(&["complete"]).await;
    assert_eq!((other.ending(&id).await, other.is_uncalled()), (Completed, true));
}
