//! A handler that is dropped without a shutdown.

use a2a::TaskState::{Completed, Working};
use a2a_server::RequestHandler;
use a2a_sql_store::ReplicaHandler;
use tokio::sync::mpsc;

use super::puppet::{Call, Puppet};
use super::server::*;
use crate::support::wire::*;
use crate::support::*;

on_both!(its_runs_keep_their_leases_until_they_finish_and_then_nothing_is_left);

/// The channel of the agent's calls closes once nothing holds the agent.
async fn handler(db: &Db) -> (ReplicaHandler, mpsc::UnboundedReceiver<Call>) {
    let (calls, cancels) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    let puppet = Puppet { calls: calls.0, cancels: cancels.0 };
    let builder = ReplicaHandler::durable_builder(puppet, db.store().await).lease(SHORT_LEASE);
    (with_webhooks(builder).build(), calls.1)
}

async fn its_runs_keep_their_leases_until_they_finish_and_then_nothing_is_left(db: &Db) {
    let (handler, mut calls) = handler(db).await;
    let events = handler.send_streaming_message(&Default::default(), say("hello")).await.unwrap();
    let call = soon(calls.recv()).await.unwrap();
    call.status(Working).await;
    drop(handler);
    for _ in 0..3 {
        let beats = async || db.number("SELECT coalesce(max(beat), 0) FROM a2a_heartbeats").await;
        let before = beats().await;
        eventually("its heart beats", async || beats().await > before).await;
    }
    call.complete().await;
    assert_eq!(ending(events).await, Some(Completed));
    assert!(soon(calls.recv()).await.is_none());
    eventually("it signs off", async || db.rows_in("a2a_heartbeats").await == 0).await;
}

/// On one thread, the handler is dropped while its first search for queued runs is under way.
#[tokio::test]
async fn it_claims_no_run_once_it_is_dropped() {
    let db = Db::sqlite();
    let mut old = Server::start(&db).await;
    let _queued = old.work("hello").await;
    old.shut_down().await;

    let (handler, mut calls) = handler(&db).await;
    drop(handler);
    assert!(soon(calls.recv()).await.is_none());
    assert_eq!(Server::start(&db).await.next_call().await.run.attempt(), 1);
}
