//! Finding the run that kills its server.

use std::time::Duration;

use a2a::TaskState::*;
use a2a_sql_store::ResumeOptions;
use tokio::time::timeout;

use crate::resuming::server::*;
use crate::support::*;

on_both!(only_the_run_that_kills_its_server_fails, only_crashes_without_progress_count);

fn options(max_attempts: u32) -> impl Fn(Builder) -> Builder {
    move |it| it.lease(SHORT_LEASE / 4).resume(ResumeOptions::new().max_attempts(max_attempts))
}

type Builder = a2a_sql_store::ReplicaHandlerBuilder;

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
