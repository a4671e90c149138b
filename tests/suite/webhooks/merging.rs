//! Chunks that wait for a receiver go as one event, and a receiver that drops copies by version still
//! ends up with exactly the stored task.

use std::time::Duration;

use super::receiver::Behaviour::*;
use super::receiver::*;
use super::*;
use crate::support::agent::{Replica, Settings, open_gate};

on_both!(
    chunks_that_wait_go_as_one_event_and_an_idle_receiver_gets_each,
    a_retry_repeats_its_payload_though_more_chunks_have_come,
    a_shutdown_leaves_the_bounds_of_the_payload_that_it_cuts,
    a_takeover_sends_a_snapshot_where_chunks_may_have_been_merged,
    chunks_that_are_refused_together_are_sent_one_by_one,
    a_snapshot_that_is_refused_gives_way_to_the_events,
);

/// The summaries of what the receiver has accepted, with a bar between two payloads.
fn payloads(hook: &Receiver) -> String {
    Vec::from_iter(hook.payloads().iter().map(|it| summary(&it.event))).join("|")
}

async fn until_chunks(store: &SqlTaskStore, id: &str, chunks: usize) {
    eventually("the chunks are stored", async || stored(store, id).await.chunks().len() == chunks)
        .await;
}

/// Starts a task whose receiver behaves in this way from its first chunks on, which are merged.
async fn with_first_chunks(
    db: &Db,
    client: &Client,
    then: &str,
    behaviour: Behaviour,
) -> (Receiver, String) {
    let hook = Receiver::start(Holding);
    let (id, _events) = client.stream(hook.with(&format!("tokens=2 gate {then}")), 1).await;
    until_chunks(&db.store().await, &id, 2).await;
    hook.until_requests(1).await;
    hook.set(behaviour);
    eventually("the chunks are sent", async || {
        hook.offered().iter().any(|it| summary(&it.event) == "1 2")
    })
    .await;
    (hook, id)
}

async fn chunks_that_wait_go_as_one_event_and_an_idle_receiver_gets_each(db: &Db) {
    let (server, hook) = (Server::start(db).await, Receiver::start(Holding));
    let script = "tokens=5 auth tokens=2 gate tokens=1 gate tokens=1 gate";
    let (id, _events) = server.client.stream(hook.with(script), 1).await;
    until_chunks(&server.store, &id, 7).await;
    hook.set(Up);
    for last in ["7", "8", "9"] {
        hook.until(last).await;
        open_gate(&id).await;
    }
    until_all_delivered(db).await;
    assert_eq!(payloads(&hook), "working|1 2 3 4 5|authrequired|6 7|8|9|completed");
}

async fn a_retry_repeats_its_payload_though_more_chunks_have_come(db: &Db) {
    let server = Server::start(db).await;
    let (hook, id) =
        with_first_chunks(db, &server.client, "tokens=2", LosingAnswersAt("1 2")).await;
    open_gate(&id).await;
    until_chunks(&server.store, &id, 4).await;
    hook.until_requests(hook.requests() + 2).await;
    hook.set(Up);
    until_all_delivered(db).await;
    assert_eq!(hook.assembled(), [1, 2, 3, 4]);

    let offered = hook.offered();
    let [_working, first, retries @ .., next, _completed] = &offered[..] else {
        panic!("{offered:?}")
    };
    let id_of = |it: &Payload| it.headers["webhook-id"].clone();
    assert!(retries.iter().all(|it| it.body == first.body && id_of(it) == id_of(first)));
    assert_eq!((summary(&next.event).as_str(), id_of(next) == id_of(first)), ("3 4", false));
}

async fn a_shutdown_leaves_the_bounds_of_the_payload_that_it_cuts(db: &Db) {
    let first = Server::start(db).await;
    let (hook, id) = with_first_chunks(db, &first.client, "tokens=2", HangingAt("1 2")).await;
    open_gate(&id).await;
    until_chunks(&first.store, &id, 4).await;
    first.stop().await;
    hook.set(Up);
    let _next = Server::start(db).await;
    until_all_delivered(db).await;
    assert_eq!(hook.heard_without_copies(), whole_run(4));
    assert_mentions(payloads(&hook), "|1 2|3 4|");
}

/// Kills a replica that has the chunks 1 and 2 in flight, while 3 and 4 wait and the task asks for input.
async fn killed_with_chunks_in_flight(db: &Db) -> (Receiver, String) {
    let doomed = Replica::start(&Settings { lease_ms: 4000, ..Settings::on(db) }).await;
    let (hook, id) =
        with_first_chunks(db, &doomed.client, "tokens=1 large=500 ask", HangingAt("1 2")).await;
    open_gate(&id).await;
    eventually("the turn ends", async || {
        db.rows_in("a2a_tasks WHERE lease_token IS NULL").await == 1
    })
    .await;
    doomed.process.kill().await;
    (hook, id)
}

async fn a_takeover_sends_a_snapshot_where_chunks_may_have_been_merged(db: &Db) {
    let (hook, id) = killed_with_chunks_in_flight(db).await;
    hook.set(LosingAnswersAt("snapshot-inputrequired"));
    let server = Server::built(db, |it| it.lease(Duration::from_secs(4))).await;
    hook.until("snapshot-inputrequired").await;
    // The receiver may have that snapshot, so only another can follow it.
    server.store.cancel(&id).await.unwrap();
    until_all_delivered(db).await;
    assert_eq!(hook.heard_without_copies(), "working snapshot-inputrequired snapshot-canceled");
    assert_eq!(hook.assembled(), [1, 2, 3, 4]);
}

async fn chunks_that_are_refused_together_are_sent_one_by_one(db: &Db) {
    let (server, hook) = (Server::start(db).await, Receiver::start(Holding));
    server.client.send(hook.with("large=500 large=500 large=500")).await.unwrap();
    hook.set(RefusingOver(413, 1000));
    until_all_delivered(db).await;
    assert_eq!((hook.assembled(), hook.requests()), (vec![1, 2, 3], 5 + 1));
}

async fn a_snapshot_that_is_refused_gives_way_to_the_events(db: &Db) {
    let (hook, _) = killed_with_chunks_in_flight(db).await;
    hook.set(RefusingOver(413, 1000));
    let _server = Server::start(db).await;
    hook.until("inputrequired").await;
    assert_eq!(hook.assembled(), [1, 2, 3, 4]);
    assert!(hook.offered().iter().any(|it| summary(&it.event) == "snapshot-inputrequired"));
}
