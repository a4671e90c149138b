//! Replicas that die, pause or shut down.

use std::time::{Duration, Instant};

use a2a::TaskState;
use a2a_sql_store::ReplicaHandler;

use crate::support::agent::{Replica, Scripted, Settings};
use crate::support::wire::*;
use crate::support::*;

on_both!(
    survivors_fail_a_killed_replicas_task_once,
    a_slow_live_run_is_left_alone,
    a_paused_replica_writes_nothing_after_losing_its_lease,
    a_shutdown_drains_what_it_can_and_fails_the_rest,
    an_answer_outlives_a_kill_before_the_agents_first_event,
    an_answer_outlives_a_shutdown_before_the_agents_first_event,
    a_killed_wait_for_auth_fails_and_a_killed_wait_for_input_goes_on,
    a_scoped_handler_spends_nothing_on_other_owners_expired_leases,
    a_task_left_to_a_worker_is_no_orphan,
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
    webhook.assert_hears_once(db, "TASK_STATE_FAILED").await;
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
    webhook.assert_hears_once(db, "shut down").await;
    assert_eq!(db.rows_in("a2a_tasks WHERE lease_token IS NOT NULL").await, 0);
}

/// Answers a question, and returns once the agent has the answer but has emitted nothing.
async fn answer_a_silent_agent(replica: &Replica) -> String {
    let id = replica.client.send(say("ask")).await.unwrap().id;
    let client = Client::new(&replica.url, None);
    let request = answer(&id, "silent");
    tokio::spawn(async move { client.sdk.send_message(&request).await });
    replica.process.wait_for("silent").await;
    id
}

async fn assert_fails_with_its_answer(replica: &Replica, id: &str, reason: &str) {
    let history = replica.client.get(id).await.unwrap().history.unwrap();
    assert_eq!(Vec::from_iter(history.iter().filter_map(|it| it.text())), ["ask", "silent"]);
    let failed = replica.client.wait_for_state(id, TaskState::Failed).await;
    assert_eq!(failed.history.unwrap(), history);
    assert_mentions(failed.status.message.unwrap().text().unwrap(), reason);
}

async fn an_answer_outlives_a_kill_before_the_agents_first_event(db: &Db) {
    let (doomed, survivor) = Replica::pair(&short_lease(db)).await;
    let id = answer_a_silent_agent(&doomed).await;
    doomed.process.kill().await;
    assert_fails_with_its_answer(&survivor, &id, "stopped responding").await;
}

async fn an_answer_outlives_a_shutdown_before_the_agents_first_event(db: &Db) {
    let mut replica = Replica::start(&Settings::on(db)).await;
    let id = answer_a_silent_agent(&replica).await;
    replica.process.order("shutdown 0").await;
    replica.process.wait_for("shut down").await;
    assert_fails_with_its_answer(&replica, &id, "shut down").await;
}

async fn a_killed_wait_for_auth_fails_and_a_killed_wait_for_input_goes_on(db: &Db) {
    let (doomed, survivor) = Replica::pair(&short_lease(db)).await;
    let (needs_auth, _events) = doomed.client.stream(say("auth hang"), 3).await;
    let (needs_input, _events) = doomed.client.stream(say("input hang"), 3).await;
    doomed.process.kill().await;

    let failed = survivor.client.wait_for_state(&needs_auth, TaskState::Failed).await;
    assert_mentions(failed.status.message.unwrap().text().unwrap(), "stopped responding");
    let leased = "a2a_tasks WHERE lease_token IS NOT NULL";
    eventually("both turns end", async || db.rows_in(leased).await == 0).await;
    let answered = survivor.client.send(answer(&needs_input, "done")).await.unwrap();
    assert_eq!(answered.status.state, TaskState::Completed);
}

async fn a_task_left_to_a_worker_is_no_orphan(db: &Db) {
    let ((doomed, survivor), worker) = (Replica::pair(&short_lease(db)).await, db.store().await);
    let left = doomed.client.send(say("chunks=1 leave")).await.unwrap();
    assert_eq!(left.status.state, TaskState::Working);
    let (_, events) = survivor.client.subscribe(&left.id).await.unwrap();
    // Once this later run has been recovered, the first would have been too.
    let (orphan, _events) = doomed.client.stream_to_first_chunk(say("chunks=1 hang")).await;
    doomed.process.kill().await;
    survivor.client.wait_for_state(&orphan, TaskState::Failed).await;

    worker.modify(&left.id, |task| task.push_chunk("2")).await.unwrap();
    worker.modify(&left.id, |task| task.status = status(TaskState::Completed)).await.unwrap();
    assert_eq!(ending(events).await, Some(TaskState::Completed));
    assert_eq!(survivor.client.get(&left.id).await.unwrap().chunks(), ["1", "2"]);
}

async fn a_scoped_handler_spends_nothing_on_other_owners_expired_leases(db: &Db) {
    const PERIOD: Duration = Duration::from_secs(2);
    let setup = db.store().await;
    put_all(&setup.for_owner("bo").unwrap(), (1..=500).map(|n| working(&n.to_string()))).await;
    setup.for_owner("ann").unwrap().put(working("501")).await.unwrap();
    db.execute(
        "UPDATE a2a_tasks SET lease_token = 1; \
         INSERT INTO a2a_jobs (task_id, agent, state, replica_id, accepted_at, accepted_version, attempt) \
         SELECT id, '', 'running', 7, 0, 1, 1 FROM a2a_tasks",
    )
    .await;

    let (store, started) = (db.store().await, Instant::now());
    let before = store.stats().statements;
    let handler = ReplicaHandler::builder(Scripted, store.for_owner("ann").unwrap());
    let _handler = handler.lease(PERIOD).build();
    let has_failed = async || stored(&setup, "501").await.status.state == TaskState::Failed;
    eventually("its own task is recovered", has_failed).await;
    pause(1000).await;

    // It beats and recovers four times a period, with a few statements each time.
    let statements = u128::from(store.stats().statements - before);
    let rounds = started.elapsed().as_millis() / (PERIOD / 4).as_millis() + 1;
    assert!(statements <= 30 * rounds, "{statements} in {rounds} rounds");
    assert_eq!(setup.status().await.unwrap().expired_leases, 500);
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
