//! Errors that a client can act on.

use std::sync::Arc;
use std::time::Duration;

use a2a::TaskState::*;
use a2a::*;
use a2a_server::RequestHandler;
use a2a_sql_store::{REASON_KEY, ReplicaHandler, ResumeOptions};
use futures::StreamExt;
use serde_json::Value;

use crate::resuming::server::*;
use crate::support::agent::Scripted;
use crate::support::wire::*;
use crate::support::*;

on_both!(
    a_retry_after_a_deploy_joins_the_first_turn,
    deduplication_can_be_turned_off_beside_resuming,
    a_full_queue_and_a_shutdown_give_their_reasons,
    every_sender_that_a_deploy_cuts_off_is_told_what_to_do,
);

/// The reason and the task's id, as they reach a JSON-RPC client.
#[track_caller]
fn details(error: &A2AError) -> (String, Option<String>) {
    let sent = error.to_jsonrpc_error().data.unwrap();
    let field = |name: &str| {
        let mut details = sent.as_array().unwrap().iter();
        details.find_map(|it| it["metadata"].get(name)).and_then(Value::as_str).map(String::from)
    };
    (field(REASON_KEY).unwrap_or_else(|| panic!("no reason: {error:?}")), field("taskId"))
}

async fn a_retry_after_a_deploy_joins_the_first_turn(db: &Db) {
    let (mut old, request) = (Server::start(db).await, say("once"));
    let (handler, sent) = (old.handler.clone(), request.clone());
    let sent = tokio::spawn(async move { handler.send_message(&Default::default(), sent).await });
    let call = old.next_call().await;
    old.shut_down().await;
    let error = soon(sent).await.unwrap().unwrap_err();

    let mut new = Server::start(db).await;
    let (resumed, retry) = new.send(request).await;
    resumed.complete().await;
    assert_eq!(db.rows_in("a2a_tasks").await, 1);
    assert_eq!(ending(retry).await, Some(Completed));
    assert_eq!(details(&error), ("handed-over".to_owned(), Some(call.id().to_owned())));
}

async fn deduplication_can_be_turned_off_beside_resuming(db: &Db) {
    let (mut server, request) =
        (Server::with(db, |it| it.deduplicate_for(None)).await, say("twice"));
    let (first, second) = (server.send(request.clone()).await, server.send(request).await);
    assert_ne!(first.0.id(), second.0.id());
    assert_eq!(db.rows_in("a2a_receipts").await, 0);
}

async fn a_full_queue_and_a_shutdown_give_their_reasons(db: &Db) {
    let mut server = Server::with(db, |it| it.max_runs(1).max_queued(0)).await;
    let running = server.work("running").await;
    // A worker's task asks nothing, so a message for it is no answer, and can be refused.
    server.store.put(working("idle")).await.unwrap();
    let (_, mut subscriber) = server.client.subscribe(running.id()).await.unwrap();
    for reason in ["queue-full", "shutting-down"] {
        for (request, id) in [(say("new"), None), (answer("idle", "more"), Some("idle".to_owned()))]
        {
            let error = server.client.send(request).await.unwrap_err();
            assert_eq!(details(&error), (reason.to_owned(), id));
        }
        server.shut_down().await;
    }
    let error = soon(subscriber.next()).await.unwrap().unwrap_err();
    assert_eq!(details(&error), ("shutting-down".to_owned(), Some(running.id().to_owned())));
}

/// Returns the first error, and that of a message which is sent once the store is closed.
async fn send_until_refused(handler: Arc<ReplicaHandler>) -> [A2AError; 2] {
    let params = Default::default();
    loop {
        if let Err(error) = handler.send_message(&params, say("sleep=20")).await {
            while handler.health().await.is_ok() {
                pause(20).await;
            }
            return [error, handler.send_message(&params, say("late")).await.unwrap_err()];
        }
    }
}

/// The store is closed right after the shutdown, as the manual says, while senders are at every stage.
async fn every_sender_that_a_deploy_cuts_off_is_told_what_to_do(db: &Db) {
    let (reader, mut cut_off) = (db.store().await, 0);
    for round in 0..5 {
        let store = db.store().await;
        let handler = ReplicaHandler::builder(Scripted, store.clone()).resume(ResumeOptions::new());
        let handler = Arc::new(handler.deduplicate().build());
        let senders =
            Vec::from_iter((0..40).map(|_| tokio::spawn(send_until_refused(handler.clone()))));
        pause(200 + 7 * round).await;
        handler.shutdown(Duration::ZERO).await;
        store.close().await;
        for sender in senders {
            for error in soon(sender).await.unwrap() {
                match details(&error) {
                    (reason, Some(id)) if reason == "handed-over" => {
                        assert!(reader.record(&id).await.unwrap().is_some());
                        cut_off += 1;
                    }
                    other => assert_eq!(other, ("shutting-down".to_owned(), None)),
                }
            }
        }
    }
    assert!(cut_off > 0);
}
