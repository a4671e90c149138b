//! Replicas that die, pause or shut down.

use a2a::TaskState;

use crate::support::agent::{Replica, Settings};
use crate::support::wire::*;
use crate::support::*;

on_both!(
    survivors_fail_a_killed_replicas_task_once,
    a_slow_live_run_is_left_alone,
    a_paused_replica_writes_nothing_after_losing_its_lease,
    a_shutdown_drains_what_it_can_and_fails_the_rest,
);

fn short_lease(db: &Db) -> Settings {
    Settings { lease_ms: 2000, ..Settings::on(db) }
}

async fn survivors_fail_a_killed_replicas_task_once(db: &Db) {
    let doomed = Replica::start(&short_lease(db)).await;
    let (first, _second) = Replica::pair(&short_lease(db)).await;
    let waiting = doomed.client.send(say("ask")).await.unwrap();
    let (id, _own) = doomed.client.stream_to_first_chunk(say("chunks=1 hang")).await;
    let webhook = Webhook::start().await;
    first.client.sdk.create_push_config(&webhook.config(&id)).await.unwrap();
    let (_, events) = first.client.subscribe(&id).await.unwrap();
    doomed.process.kill().await;

    assert_eq!(ending(events).await, Some(TaskState::Failed));
    webhook.assert_hears_once("TASK_STATE_FAILED").await;
    let failed = first.client.get(&id).await.unwrap();
    assert_eq!(failed.chunks(), ["1"]);
    assert_mentions(failed.status.message.unwrap().text().unwrap(), "stopped responding");
    assert_eq!(first.client.get(&waiting.id).await.unwrap(), waiting);
}

async fn a_slow_live_run_is_left_alone(db: &Db) {
    let (runner, _other) = Replica::pair(&short_lease(db)).await;
    let task = runner.client.send(say("sleep=6500")).await.unwrap();
    assert_eq!(task.status.state, TaskState::Completed);
}

async fn a_paused_replica_writes_nothing_after_losing_its_lease(db: &Db) {
    let (paused, other) = Replica::pair(&short_lease(db)).await;
    let store = db.store().await;
    let (id, own) = paused.client.stream_to_first_chunk(say("chunks=1 sleep=2000 chunks=5")).await;
    paused.process.signal("STOP");
    // A process that is paused inside a SQLite write stops every other, so it is let out of one.
    while tokio::time::timeout(PATIENCE / 100, store.health()).await.is_err() {
        paused.process.signal("CONT");
        paused.process.signal("STOP");
    }
    other.client.wait_for_state(&id, TaskState::Failed).await;
    let failed = store.record(&id).await.unwrap().unwrap().stored;

    paused.process.signal("CONT");
    assert_eq!(ending(own).await, Some(TaskState::Failed));
    paused.process.wait_for("stopped").await;
    let after = store.record(&id).await.unwrap().unwrap().stored;
    assert_eq!((after.task, after.version), (failed.task, failed.version));
    assert_eq!(paused.client.send(say("done")).await.unwrap().status.state, TaskState::Completed);
}

async fn a_shutdown_drains_what_it_can_and_fails_the_rest(db: &Db) {
    let mut replica = Replica::start(&Settings::on(db)).await;
    let (stuck, stuck_events) = replica.client.stream_to_first_chunk(say("chunks=1 hang")).await;
    let webhook = Webhook::start().await;
    replica.client.sdk.create_push_config(&webhook.config(&stuck)).await.unwrap();
    let (_, brief_events) = replica.client.stream_to_first_chunk(say("chunks=1 sleep=500")).await;
    replica.process.order("shutdown 3000").await;

    assert_eq!(ending(brief_events).await, Some(TaskState::Completed));
    assert_mentions(replica.client.send(say("late")).await.unwrap_err().message, "shutting down");
    assert_eq!(ending(stuck_events).await, Some(TaskState::Failed));
    replica.process.wait_for("shut down").await;
    webhook.assert_hears_once("shut down").await;
    assert_eq!(db.rows_in("a2a_tasks WHERE lease_token IS NOT NULL").await, 0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres: run scripts/test"]
async fn own_server_an_outage_longer_than_the_lease_fails_no_running_task() {
    let server = OwnServer::new("");
    let (runner, other) = Replica::pair(&short_lease(&server.db)).await;
    let (id, own) = runner.client.stream_to_first_chunk(say("chunks=200 sleep=3000")).await;
    let (snapshot, events) = other.client.subscribe(&id).await.unwrap();
    server.crash();
    pause(3000).await;
    server.restart();

    assert_eq!(ending(own).await, Some(TaskState::Completed));
    assert_eq!(snapshot.chunks().len() + rest(events).await.len(), 200 + 1);
    let expected = Vec::from_iter((1..=200).map(|n| n.to_string()));
    assert_eq!(other.client.get(&id).await.unwrap().chunks(), expected);
}
