//! Turns that a replica gives up as it shuts down.

use std::sync::Arc;
use std::time::Duration;

use a2a::TaskState::*;
use a2a::{A2AError, StreamResponse};
use a2a_server::{AgentExecutor, ExecutorContext};
use a2a_sql_store::{ReplicaHandler, ResumeOptions};
use futures::stream::{self, StreamExt};

use super::puppet::{chunk_event, status_event};
use super::server::*;
use super::witness::Witness;
use crate::support::wire::*;
use crate::support::*;

on_both!(
    a_live_replica_takes_over_without_waiting_for_the_lease,
    the_next_replica_to_start_takes_over_and_no_attempt_is_counted,
    a_sender_on_another_replica_follows_a_run_through_its_hand_over,
    a_run_that_ends_within_the_drain_is_not_handed_over,
    a_plain_executor_starts_its_turn_again,
    without_resuming_a_shutdown_fails_running_and_queued_tasks,
    a_run_that_nobody_has_taken_can_be_canceled,
);

async fn a_live_replica_takes_over_without_waiting_for_the_lease(db: &Db) {
    let (mut old, mut new) = (Server::start(db).await, Server::start(db).await);
    let (call, own) = old.send(say("hello")).await;
    let mut witness = Witness::of(&new, call.id()).await;
    call.write("a").await;
    call.save("one").await;
    call.append("lost").await;
    witness.sees("lost").await;
    old.shut_down().await;
    assert!(call.is_stopped() && old.is_uncalled());
    let last: Result<StreamResponse, A2AError> = soon(own.collect::<Vec<_>>()).await.pop().unwrap();
    // A sender that was told to try again would start a second task.
    let advice = format!("shutting down; subscribe to task {} again", call.id());
    assert_mentions(last.unwrap_err().message, &advice);

    let resumed = new.next_call().await;
    assert_eq!(
        (resumed.checkpoint().as_deref(), resumed.task().chunks()),
        (Some("one"), vec!["a"])
    );
    resumed.append("b").await;
    resumed.complete().await;
    assert_eq!(witness.agreed_ending(&new).await.chunks(), ["a", "b"]);
}

async fn the_next_replica_to_start_takes_over_and_no_attempt_is_counted(db: &Db) {
    let start = || Server::with(db, |it| it.resume(ResumeOptions::new().max_attempts(1)));
    let mut server = start().await;
    let mut call = server.work("hello").await;
    call.write("a").await;
    call.save("one").await;
    // The second and third rewind to a checkpoint that an earlier rewind has moved.
    for is_past_checkpoint in [false, true, true] {
        if is_past_checkpoint {
            call.append("lost").await;
        }
        server.shut_down().await;
        assert!(server.store.set_status(call.id(), status(Failed)).await.is_err());
        server = start().await;
        call = server.next_call().await;
        assert_eq!((call.run.attempt(), call.checkpoint().as_deref()), (1, Some("one")));
        assert_eq!((&call.task().status.state, call.task().chunks()), (&Working, vec!["a"]));
    }
    call.complete().await;
    assert_eq!(server.client.wait_for_state(call.id(), Completed).await.chunks(), ["a"]);
    assert_verifies(&server.store).await;
}

async fn a_sender_on_another_replica_follows_a_run_through_its_hand_over(db: &Db) {
    let mut front = Server::with(db, |it| it.max_runs(1)).await;
    let (_running, mut old) = (front.work("running").await, Server::start(db).await);
    let (_, mut own) = front.client.stream(say("queued"), 1).await;
    let call = old.next_call().await;
    call.write("a").await;
    call.save("one").await;
    call.append("lost").await;
    next(&mut own).await;
    next(&mut own).await;
    old.shut_down().await;

    let resumed = Server::start(db).await.next_call().await;
    let StreamResponse::Task(snapshot) = next(&mut own).await else { panic!("no snapshot") };
    assert_eq!(snapshot.chunks(), ["a"]);
    resumed.append("b").await;
    resumed.complete().await;
    assert_eq!(Vec::from_iter(rest(own).await.iter().map(state_of)), [None, Some(Completed)]);
}

async fn a_run_that_ends_within_the_drain_is_not_handed_over(db: &Db) {
    let mut server = Server::start(db).await;
    let call = server.work("hello").await;
    let finish = async {
        eventually("it drains", async || server.handler.is_draining()).await;
        // Each waits for a commit, so a shutdown that did not drain would come first.
        for state in ["one", "two", "three"] {
            call.save(state).await;
        }
        call.complete().await;
    };
    soon(futures::future::join(server.handler.shutdown(60 * PATIENCE), finish)).await;
    assert_eq!(server.task(call.id()).await.status.state, Completed);
    assert_eq!(db.rows_in("a2a_jobs").await, 0);
}

/// Writes `1` and appends `2`. Then it completes or hangs.
struct Plain {
    completes: bool,
}

impl AgentExecutor for Plain {
    fn execute(&self, context: ExecutorContext) -> Events {
        let context = &context;
        let chunks = [chunk_event(context, "1", false), chunk_event(context, "2", true)];
        let ending = self.completes.then(|| status_event(context, Completed));
        let events = Vec::from_iter(chunks.into_iter().chain(ending).map(Ok));
        assert!(context.stored_task.is_none(), "a new task's streaming send shows no task");
        stream::iter(events).chain(stream::pending()).boxed()
    }

    fn cancel(&self, _: ExecutorContext) -> Events {
        stream::empty().boxed()
    }
}

async fn a_plain_executor_starts_its_turn_again(db: &Db) {
    let start = async |completes| {
        let builder = ReplicaHandler::builder(Plain { completes }, db.store().await);
        let handler = Arc::new(builder.resume(ResumeOptions::new()).build());
        let url = serve(a2a_server::jsonrpc::jsonrpc_router(handler.clone())).await;
        (handler, Client::new(&url, None))
    };
    let (old, client) = start(false).await;
    let (id, _events) = client.stream(say("hello"), 3).await;
    old.shutdown(Duration::ZERO).await;

    let (_new, client) = start(true).await;
    let task = client.wait_for_state(&id, Completed).await;
    assert_eq!((task.chunks(), history(&task)), (vec!["1", "2"], vec!["hello"]));
}

async fn without_resuming_a_shutdown_fails_running_and_queued_tasks(db: &Db) {
    let mut server = Server::with(db, |it| it.resume(None).max_runs(1)).await;
    let running = server.work("running").await;
    let queued = server.queue(say("queued")).await.unwrap();
    server.shut_down().await;
    for id in [running.id(), &queued.id] {
        assert_eq!(server.failure(id).await.unwrap(), "shutdown");
    }
    assert_eq!(db.rows_in("a2a_jobs").await, 0);
}

async fn a_run_that_nobody_has_taken_can_be_canceled(db: &Db) {
    let mut old = Server::start(db).await;
    let call = old.work("hello").await;
    call.save("one").await;
    old.shut_down().await;
    assert_eq!(old.store.cancel(call.id()).await.unwrap().status.state, Canceled);

    let mut new = Server::start(db).await;
    new.assert_told(call.id(), Some("one")).await;
    assert!(new.is_uncalled() && old.is_uncalled());
    assert_eq!(db.rows_in("a2a_jobs").await, 0);
}
