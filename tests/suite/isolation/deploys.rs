//! Replicas that come and go on purpose.

use std::time::Duration;

use a2a::TaskState::*;
use futures::future::{join, join_all};

use crate::resuming::server::*;
use crate::support::*;

on_both!(
    a_deploy_hands_each_run_over_at_a_checkpoint,
    replicas_that_start_together_share_the_runs,
    runs_end_with_a_reason_once_no_replica_resumes,
);

async fn a_deploy_hands_each_run_over_at_a_checkpoint(db: &Db) {
    let (mut old, mut calls) = (Server::start(db).await, Vec::new());
    for _ in 0..20 {
        calls.push(old.work("hello").await);
    }
    // Each returns how many times it has called its tool.
    let agents = calls.iter().map(async |call| {
        let mut tool_calls = 0;
        while !call.is_stopped() {
            tool_calls += 1;
            pause(100).await;
            call.save(&tool_calls.to_string()).await;
        }
        (call.id(), tool_calls.to_string())
    });
    let drain = old.handler.shutdown(Duration::from_secs(8));
    let ((), tool_calls) = soon(join(drain, join_all(agents))).await;

    let mut new = Server::start(db).await;
    for _ in 0..20 {
        let call = new.next_call().await;
        assert!(
            tool_calls.contains(&(call.id(), call.checkpoint().unwrap())),
            "a call is repeated"
        );
    }
}

async fn replicas_that_start_together_share_the_runs(db: &Db) {
    let (mut old, mut calls) = (Server::start(db).await, Vec::new());
    for _ in 0..30 {
        calls.push(old.work("hello").await);
    }
    old.shut_down().await;
    let (stores, mut servers) = (join_all([(); 3].map(|()| db.store())).await, Vec::new());
    for store in stores {
        servers.push(Server::on(store, |it| it).await);
        pause(100).await;
    }
    let running = async || {
        Vec::from_iter(old.store.status().await.unwrap().replicas.iter().map(|it| it.running))
    };
    eventually("all are resumed", async || running().await.iter().sum::<u64>() == 30).await;
    let running = running().await;
    assert!(running.len() == 3 && running.iter().all(|runs| *runs >= 3), "{running:?}");
}

async fn runs_end_with_a_reason_once_no_replica_resumes(db: &Db) {
    let lease = SHORT_LEASE / 2;
    let mut full = Server::with(db, |it| it.max_runs(1)).await;
    let mut stranger = Server::with(db, |it| it.agent_name("clerk")).await;
    let (running, form) = (full.work("running").await, stranger.work("form").await);
    let queued = full.queue(wire::say("queued")).await.unwrap();
    stranger.shut_down().await;

    let mut plain = Server::with(db, |it| it.lease(lease).resume(None)).await;
    tokio::time::sleep(4 * lease).await;
    assert_eq!(plain.task(&queued.id).await.status.state, Submitted);
    full.shut_down().await;
    for id in [running.id(), &queued.id] {
        assert_eq!(plain.failure(id).await.unwrap(), "not-resumed");
        plain.next_cancel().await;
    }
    assert_eq!(plain.task(form.id()).await.status.state, Working);
}
