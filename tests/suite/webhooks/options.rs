//! `status_only`, and the bounds on requests in flight.

use std::time::Duration;

use futures::future::join_all;

use super::receiver::Behaviour::*;
use super::receiver::*;
use super::*;
use crate::support::wire::*;

on_both!(
    status_only_sends_no_artifact_and_no_snapshot,
    one_host_gets_no_more_requests_than_its_bound,
    a_long_overdue_delivery_is_found_while_another_host_is_busy,
    one_host_cannot_take_all_slots_and_a_new_one_finds_room,
    a_sender_reads_no_event_until_it_has_a_slot,
);

/// Runs `count` tasks, and waits until a sender holds each one's delivery.
async fn run_tasks(db: &Db, server: &Server, hook: &Receiver, count: usize) {
    for task in join_all((0..count).map(|_| server.client.send(hook.with("done")))).await {
        task.unwrap();
    }
    let unclaimed = "SELECT count(*) - count(claim) FROM a2a_outbox";
    eventually("all are claimed", async || db.number(unclaimed).await == 0).await;
}

async fn status_only_sends_no_artifact_and_no_snapshot(db: &Db) {
    let server = Server::with(db, WebhookOptions::new().status_only(true)).await;
    let (hook, late) = (Receiver::start(Up), Receiver::start(Down));
    let id = server.client.send(hook.with("burst=20 ask")).await.unwrap().id;
    server.client.sdk.send_message(&answer(&id, "reply")).await.unwrap();
    server.client.send(answer(&id, "burst=20")).await.unwrap();
    until_all_delivered(db).await;
    assert_eq!(hook.heard(), "working inputrequired reply inputrequired working completed");

    server.client.send(late.with("burst=3")).await.unwrap();
    expire_events(db).await;
    late.until_requests(late.requests() + 1).await;
    late.set(Up);
    until_all_delivered(db).await;
    assert_eq!(late.heard(), "completed");
}

async fn one_host_gets_no_more_requests_than_its_bound(db: &Db) {
    let server = Server::with(db, WebhookOptions::new().max_in_flight_per_host(3)).await;
    let (full, other) = (Receiver::start(Holding), Receiver::start(Up));
    run_tasks(db, &server, &full, 10).await;
    full.until_requests(3).await;
    server.client.send(other.with("done")).await.unwrap();
    other.until("completed").await;
    assert_eq!(full.requests(), 3);

    full.set(Up);
    until_all_delivered(db).await;
    assert_eq!(full.requests(), 20);
}

/// An application's long transaction commits a delivery that has been due since it was written.
async fn a_long_overdue_delivery_is_found_while_another_host_is_busy(db: &Db) {
    let options = WebhookOptions::new().max_in_flight_per_host(1).retry_for(Duration::ZERO);
    let server = Server::with(db, options).await;
    let (busy, late) = (Receiver::start(Holding), Receiver::start(Down));
    run_tasks(db, &server, &busy, 10).await;
    let id = server.client.send(late.with("done")).await.unwrap().id;
    given_up(&server.store, &id).await;
    late.set(Up);
    // By now a search has passed over the busy host.
    pause(1000).await;
    db.execute(&format!("UPDATE a2a_outbox SET due_ms = 1 WHERE task_id = '{id}'")).await;
    assert_eq!(late.until("completed").await, whole_run(0));
}

async fn one_host_cannot_take_all_slots_and_a_new_one_finds_room(db: &Db) {
    let server = Server::with(db, WebhookOptions::new().max_in_flight(4)).await;
    let (greedy, healthy) = (Receiver::start(Holding), Receiver::start(Up));
    run_tasks(db, &server, &greedy, 8).await;
    greedy.until_requests(3).await;
    server.client.send(healthy.with("done")).await.unwrap();
    healthy.until("completed").await;
    assert_eq!(greedy.requests(), 3);
    greedy.set(Up);
    until_all_delivered(db).await;
    assert_eq!(greedy.requests(), 16);
}

/// After an outage each delivery is a whole task, and thousands may wait for a slot.
async fn a_sender_reads_no_event_until_it_has_a_slot(db: &Db) {
    let (first, hook) = (Server::start(db).await, Receiver::start(Down));
    for _ in 0..6 {
        first.client.send(hook.with("done")).await.unwrap();
    }
    first.stop().await;
    first.store.retry_deliveries(None).await.unwrap();
    let requests = hook.requests();
    hook.set(Holding);

    let server = Server::with(db, WebhookOptions::new().max_in_flight_per_host(1)).await;
    run_tasks(db, &server, &hook, 0).await;
    hook.until_requests(requests + 1).await;
    assert_eq!(server.store.stats().watched_tasks, 1);
    hook.set(Up);
    until_all_delivered(db).await;
    assert_eq!(hook.payloads().len(), 12);
}
