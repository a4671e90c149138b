//! Finding the run that kills its server.

use std::time::Duration;

use a2a::TaskState::*;
use a2a_sql_store::{ReplicaHandlerBuilder, ResumeOptions};
use tokio::time::timeout;

use crate::resuming::server::*;
use crate::support::*;

on_both!(
    only_the_run_that_kills_its_server_fails,
    only_crashes_without_progress_count,
    a_quiet_suspect_keeps_the_others_waiting_only_for_a_while,
    a_free_lock_is_not_enough_to_fail_a_run
);

fn options(max_attempts: u32) -> impl Fn(ReplicaHandlerBuilder) -> ReplicaHandlerBuilder {
    move |it| it.lease(SHORT_LEASE / 4).resume(ResumeOptions::new().max_attempts(max_attempts))
}

async fn only_the_run_that_kills_its_server_fails(db: &Db) {
    let mut server = Server::with(db, options(5)).await;
    let mut calls = Vec::new();
    for n in 0..11 {
        calls.push(server.work(if n == 2 { "poison" } else { "healthy" }).await);
    }
    let ids = Vec::from_iter(calls.iter().map(|call| call.id().to_owned()));
    let open = "a2a_tasks WHERE ended_at IS NULL";
    soon(async {
        while db.rows_in(open).await > 0 {
            // The runs that start together die together, or else complete.
            while let Ok(call) = timeout(Duration::from_millis(300), server.next_call()).await {
                calls.push(call);
            }
            if calls.iter().any(|call| call.text() == "poison") {
                server.crash().await;
                server = Server::with(db, options(5)).await;
            }
            for call in calls.drain(..) {
                call.complete().await;
            }
        }
        let mut states = Vec::new();
        for id in &ids {
            states.push(server.task(id).await.status.state);
        }
        assert_eq!(states.remove(2), Failed);
        assert_eq!(states, vec![Completed; 10]);
        assert_eq!(server.failure(&ids[2]).await.unwrap(), "too-many-attempts");
    })
    .await;
}

async fn only_crashes_without_progress_count(db: &Db) {
    let mut server = Server::with(db, options(2)).await;
    let mut call = server.work("hello").await;
    for (attempt, state) in (2..).zip(["one", "two", "three"]) {
        call.save(state).await;
        server.crash().await;
        server = Server::with(db, options(2)).await;
        call = server.next_call().await;
        assert_eq!(call.run.attempt(), attempt);
    }
    call.save("three").await;
    server.crash().await;
    let last = Server::with(db, options(2)).await;
    assert_eq!(last.failure(call.id()).await.unwrap(), "too-many-attempts");
}

async fn a_quiet_suspect_keeps_the_others_waiting_only_for_a_while(db: &Db) {
    let mut old = Server::start(db).await;
    let _calls = [old.work("first").await, old.work("second").await];
    old.shut_down().await;
    db.execute("UPDATE a2a_jobs SET crashes = 2").await;

    let mut server = Server::with(db, options(5)).await;
    let first = server.next_call().await;
    pause(2500).await;
    assert!(server.is_uncalled());
    assert_eq!((server.next_call().await.text(), first.is_stopped()), ("second", false));
}

async fn a_free_lock_is_not_enough_to_fail_a_run(db: &Db) {
    let start = || Server::with(db, |it| it.resume(ResumeOptions::new().max_attempts(2)));
    let mut doomed = start().await;
    let (at_last_attempt, other) = (doomed.work("last").await, doomed.work("other").await);
    let id = at_last_attempt.id();
    db.execute(&format!("UPDATE a2a_jobs SET crashes = 1 WHERE task_id = '{id}'")).await;
    eventually("it has a heartbeat", async || db.rows_in("a2a_heartbeats").await == 1).await;
    doomed.crash().await;

    let mut heir = start().await;
    let resumed = heir.next_call().await;
    assert_eq!(resumed.id(), other.id());
    pause(1000).await;
    assert_eq!(heir.task(id).await.status.state, Working);
}
