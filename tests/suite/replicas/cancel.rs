//! Canceling on any replica.

use a2a::TaskState;
use serde_json::{Value, json};

use crate::support::agent::{Replica, Settings};
use crate::support::wire::*;
use crate::support::*;

on_both!(
    a_cancel_anywhere_stops_the_agent_where_it_runs,
    a_blocking_send_returns_the_canceled_task,
    a_silent_webhook_does_not_hold_up_a_cancel,
    a_waiting_task_is_canceled_where_the_request_arrives,
    a_task_deleted_under_its_agent_stays_deleted,
    the_executor_gets_a_cancels_metadata_from_any_replica,
    a_survivor_tells_the_executor_once_of_a_dead_replicas_cancel,
    the_executor_learns_the_owner_when_it_runs_and_when_it_cancels,
);

async fn a_cancel_anywhere_stops_the_agent_where_it_runs(db: &Db) {
    let (runner, other) = Replica::pair(&Settings::on(db)).await;
    let caller = Client::new(&runner.url, Some("the-caller"));
    for (script, canceler) in [
        ("chunks=1 hang", &other),
        ("chunks=99999", &other),
        ("chunks=1 hang", &runner),
        ("chunks=99999", &runner),
    ] {
        let (id, own) = caller.stream_to_first_chunk(say(script)).await;
        let webhook = Webhook::start().await;
        other.client.sdk.create_push_config(&webhook.config(&id)).await.unwrap();
        let (_, near) = runner.client.subscribe(&id).await.unwrap();
        let (_, far) = other.client.subscribe(&id).await.unwrap();

        let canceled = canceler.client.cancel(&id).await.unwrap();
        for events in [own, near, far] {
            assert_eq!(ending(events).await, Some(TaskState::Canceled), "{script}");
        }
        runner.process.wait_for(&format!("stopped {id}")).await;
        let called = format!("canceled {id} as ");
        let as_whom = runner.process.wait_for(&called).await;
        assert_eq!(as_whom, if canceler.url == other.url { "Bearer the-caller" } else { "" });
        webhook.assert_hears_once(db, "TASK_STATE_CANCELED").await;
        assert_eq!(runner.process.reports(&called).len(), 1);
        assert_eq!(other.process.reports(&called).len(), 0);
        assert_eq!(other.client.get(&id).await.unwrap().chunks(), canceled.chunks());
    }
    assert_eq!(db.store().await.status().await.unwrap().live_leases, 0);
}

async fn a_blocking_send_returns_the_canceled_task(db: &Db) {
    let (runner, store) = (Replica::start(&Settings::on(db)).await, db.store().await);
    let cancel = async {
        let has_chunk = async || all_tasks(&store).await.iter().any(|it| it.chunks() == ["1"]);
        eventually("it runs", has_chunk).await;
        store.cancel(&all_tasks(&store).await[0].id).await.unwrap()
    };
    let (sent, canceled) = tokio::join!(runner.client.send(say("chunks=1 hang")), cancel);
    assert_eq!(sent.unwrap(), canceled);
    runner.process.wait_for("canceled").await;
}

async fn a_silent_webhook_does_not_hold_up_a_cancel(db: &Db) {
    let (runner, store) = (Replica::start(&Settings::on(db)).await, db.store().await);
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let id = runner.client.send(say("ask")).await.unwrap().id;
    let url = format!("http://{}", silent.local_addr().unwrap());
    let config = a2a::TaskPushNotificationConfig { url, ..push_config(&id, "hook") };
    runner.client.sdk.create_push_config(&config).await.unwrap();
    let cancel = async {
        let _call = silent.accept().await.unwrap();
        store.cancel(&id).await.unwrap();
        runner.process.wait_for("canceled").await;
    };
    let (sent, ()) = tokio::join!(runner.client.send(answer(&id, "hang")), cancel);
    assert_eq!(sent.unwrap().status.state, TaskState::Canceled);
}

async fn a_waiting_task_is_canceled_where_the_request_arrives(db: &Db) {
    let (first, second) = Replica::pair(&Settings::on(db)).await;
    let store = db.store().await;
    let id = first.client.send(say("ask")).await.unwrap().id;
    eventually("the turn ends", async || store.status().await.unwrap().live_leases == 0).await;
    let (_, events) = first.client.subscribe(&id).await.unwrap();
    second.client.cancel(&id).await.unwrap();
    assert_eq!(ending(events).await, Some(TaskState::Canceled));
    second.process.wait_for("canceled").await;
    assert_eq!(first.process.reports("canceled").len(), 0);
}

async fn a_task_deleted_under_its_agent_stays_deleted(db: &Db) {
    let (runner, store) = (Replica::start(&Settings::on(db)).await, db.store().await);
    let (id, _events) = runner.client.stream_to_first_chunk(say("chunks=99999")).await;
    assert!(store.delete(&id).await.unwrap());
    runner.process.wait_for("stopped").await;
    pause(100).await;
    db.assert_no_task_rows().await;
}

async fn cancel_with_metadata(client: &Client, id: &str) {
    let request = from_json(json!({"id": id, "metadata": {"why": "too slow"}}));
    assert_eq!(client.sdk.cancel_task(&request).await.unwrap().status.state, TaskState::Canceled);
}

/// The metadata and the user of each call of the executor's `cancel`.
fn told(replicas: &[&Replica], id: &str) -> Vec<Value> {
    let reports = replicas.iter().flat_map(|it| it.process.reports(&format!("told {id} ")));
    reports.map(|report| serde_json::from_str(&report).unwrap()).collect()
}

async fn the_executor_gets_a_cancels_metadata_from_any_replica(db: &Db) {
    let (runner, other) = Replica::pair(&Settings::on(db)).await;
    for canceler in [&runner, &other] {
        let (id, _events) = runner.client.stream_to_first_chunk(say("chunks=1 hang")).await;
        cancel_with_metadata(&canceler.client, &id).await;
        runner.process.wait_for(&format!("canceled {id}")).await;
        let expected = json!({"metadata": {"why": "too slow"}, "user": null});
        assert_eq!(told(&[&runner, &other], &id), [expected]);
    }
}

async fn a_survivor_tells_the_executor_once_of_a_dead_replicas_cancel(db: &Db) {
    let settings = Settings { lease_ms: 2000, ..Settings::on(db) };
    let doomed = Replica::start(&settings).await;
    let (id, _own) = doomed.client.stream_to_first_chunk(say("chunks=1 hang")).await;
    eventually("it has a heartbeat", async || db.rows_in("a2a_heartbeats").await == 1).await;
    doomed.process.kill().await;
    // Its lease ends only after the cancel, however long the survivors take to start.
    db.execute("UPDATE a2a_heartbeats SET period_ms = 3600000").await;
    let (first, second) = Replica::pair(&settings).await;
    cancel_with_metadata(&first.client, &id).await;

    eventually("the executor is told", async || !told(&[&first, &second], &id).is_empty()).await;
    // Both survivors look for such runs again meanwhile.
    pause(1500).await;
    let expected = json!({"metadata": {"why": "too slow"}, "user": null});
    assert_eq!(told(&[&first, &second], &id), [expected]);
    assert_eq!(second.client.get(&id).await.unwrap().status.state, TaskState::Canceled);
}

async fn the_executor_learns_the_owner_when_it_runs_and_when_it_cancels(db: &Db) {
    let (runner, other) = Replica::pair(&Settings { owners: true, ..Settings::on(db) }).await;
    let [near, far] = [&runner, &other].map(|it| Client::new(&it.url, Some("ann")));
    let (first, _events) = near.stream_to_first_chunk(say("chunks=1 hang")).await;
    let (second, _events) = near.stream_to_first_chunk(say("chunks=1 hang")).await;
    let waiting = near.send(say("ask")).await.unwrap().id;
    for (id, canceler) in [(first, &near), (second, &far), (waiting, &far)] {
        assert_eq!(runner.process.wait_for(&format!("runs {id} for ")).await, "ann");
        canceler.cancel(&id).await.unwrap();
        eventually("it is told", async || !told(&[&runner, &other], &id).is_empty()).await;
        assert_eq!(told(&[&runner, &other], &id), [json!({"metadata": null, "user": "ann"})]);
    }
}
