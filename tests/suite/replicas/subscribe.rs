//! Subscribing on any replica.

use std::sync::Arc;
use std::time::Duration;

use a2a::error_code::INVALID_AGENT_RESPONSE;
use a2a::{StreamResponse, Task, TaskState};
use a2a_server::RequestHandler;
use a2a_sql_store::{Error, ReplicaHandler, Retention, StoreOptions};
use futures::{StreamExt, TryStreamExt};

use crate::support::agent::{Replica, Scripted, Settings, chunk_event};
use crate::support::wire::*;
use crate::support::*;

on_both!(
    a_subscriber_gets_each_later_event_once_as_it_was_emitted,
    a_subscriber_can_wait_between_turns,
    a_slow_subscriber_catches_up_or_is_told_that_it_cannot,
    an_event_that_the_sdk_refuses_reaches_no_subscriber,
    a_sender_that_stops_reading_gets_every_chunk_and_holds_up_nothing,
    idle_subscribers_share_their_connections_and_queries,
    a_task_of_the_plain_store_is_followed_by_snapshots,
    a_shutdown_ends_subscriptions_so_that_the_server_can_stop,
    a_readiness_check_sees_a_drain_while_runs_go_on,
);

/// The snapshot and the events hold each of `chunks` once, and end on COMPLETED.
fn assert_whole(snapshot: &Task, events: &[StreamResponse], chunks: u64) {
    let first = snapshot.chunks().len() as u64 + 1;
    let expected =
        (first..=chunks).map(|n| chunk_event(&snapshot.id, &snapshot.context_id, n, n == chunks));
    let streamed = events.iter().filter(|event| state_of(event).is_none()).cloned();
    assert_eq!(Vec::from_iter(streamed), Vec::from_iter(expected));
    assert_eq!(events.last().and_then(state_of), Some(TaskState::Completed));
}

async fn a_subscriber_gets_each_later_event_once_as_it_was_emitted(db: &Db) {
    let (runner, other) = Replica::pair(&Settings::on(db)).await;
    let asking = runner.client.send(say("ask")).await.unwrap();
    let mut subscribers = vec![other.client.subscribe(&asking.id).await.unwrap()];
    let (id, own) = runner.client.stream_to_first_chunk(answer(&asking.id, "chunks=300")).await;
    let own = tokio::spawn(rest(own));
    for replica in [&other, &runner, &other] {
        subscribers.push(replica.client.subscribe(&id).await.unwrap());
    }
    let own = own.await.unwrap();
    for (snapshot, events) in subscribers {
        let events = rest(events).await;
        assert_whole(&snapshot, &events, 300);
        assert_eq!(events.last(), own.last());
    }
    assert!(other.client.subscribe(&id).await.is_err(), "the SDK refuses an ended task");
}

async fn a_subscriber_can_wait_between_turns(db: &Db) {
    use TaskState::*;
    let (first, second) = Replica::pair(&Settings::on(db)).await;
    let id = first.client.send(say("ask")).await.unwrap().id;
    let (snapshot, events) = first.client.subscribe(&id).await.unwrap();
    assert_eq!(snapshot.status.state, InputRequired);
    second.client.send(answer(&id, "ask")).await.unwrap();
    first.client.send(answer(&id, "chunks=2")).await.unwrap();

    let events = rest(events).await;
    assert_whole(&snapshot, &events, 2);
    let states = Vec::from_iter(events.iter().filter_map(state_of));
    assert_eq!(states, [Working, InputRequired, Working, Completed]);
}

async fn a_slow_subscriber_catches_up_or_is_told_that_it_cannot(db: &Db) {
    let (replica, store) = (Replica::start(&Settings::on(db)).await, db.store().await);
    let asking = replica.client.send(say("ask")).await.unwrap();
    let (slow, too_slow) = (store.watch(&asking.id).await, store.watch(&asking.id).await);
    replica.client.send(answer(&asking.id, "chunks=100")).await.unwrap();
    store.prune(&Retention::new()).await.unwrap();
    let events: Vec<_> = soon(slow.unwrap().try_collect()).await.unwrap();
    assert_whole(&asking, &events, 100);

    while db.rows_in("a2a_task_changes").await > 0 {
        db.execute("UPDATE a2a_tasks SET trim_since = trim_since - 61000000000").await;
        store.prune(&Retention::new()).await.unwrap();
    }
    let items: Vec<_> = soon(too_slow.unwrap().collect()).await;
    assert!(matches!(items[..], [Ok(_), Err(Error::Lagged { .. })]), "{items:?}");
    assert_eq!(stored(&store, &asking.id).await.chunks().len(), 100);
}

async fn an_event_that_the_sdk_refuses_reaches_no_subscriber(db: &Db) {
    let replica = Replica::start(&Settings::on(db)).await;
    let id = replica.client.send(say("ask")).await.unwrap().id;
    let (_, events) = replica.client.subscribe(&id).await.unwrap();
    assert_eq!(code(replica.client.send(answer(&id, "orphan")).await), INVALID_AGENT_RESPONSE);
    let states = Vec::from_iter(rest(events).await.iter().map(state_of));
    assert_eq!(states, [Some(TaskState::Working), Some(TaskState::Failed)]);
}

async fn a_sender_that_stops_reading_gets_every_chunk_and_holds_up_nothing(db: &Db) {
    let store = db.store().await;
    let handler = ReplicaHandler::new(Scripted, store.clone());
    // This is more than the sender is handed from memory.
    for (id, script, end) in [
        ("completes", "burst=5000", TaskState::Completed),
        ("is canceled", "burst=5000 hang", TaskState::Canceled),
    ] {
        store.put(working(id)).await.unwrap();
        let unread = handler.send_streaming_message(&Default::default(), answer(id, script)).await;
        eventually("it has run", async || stored(&store, id).await.chunks().len() == 5000).await;
        if script.ends_with("hang") {
            store.cancel(id).await.unwrap();
        }
        let events = rest(unread.unwrap()).await;
        let chunks = (1..=5000).map(|n| chunk_event(id, "context", n, n == 5000));
        assert!(events[2..5002] == Vec::from_iter(chunks), "{id}");
        assert_eq!((events.len(), state_of(&events[5002])), (5003, Some(end)));
    }
}

async fn idle_subscribers_share_their_connections_and_queries(db: &Db) {
    let poll = Duration::from_millis(50);
    let store = db.store_with(StoreOptions::new().poll_interval(poll)).await;
    put_all(&store, (0..300).map(|n| working(&n.to_string()))).await;
    let mut subscribers = tokio::task::JoinSet::new();
    for n in 0..300 {
        subscribers.spawn(store.watch(&n.to_string()).await.unwrap().count());
    }
    let (started, before) = (std::time::Instant::now(), store.stats());
    pause(500).await;
    let queries = store.stats().statements - before.statements;
    assert!(u128::from(queries) <= started.elapsed().as_millis() / 50 + 2, "{queries}");
    assert!(before.watched_tasks == 300 && before.connections_open <= 10);

    subscribers.shutdown().await;
    assert_eq!(store.stats().watched_tasks, 0);
}

async fn a_task_of_the_plain_store_is_followed_by_snapshots(db: &Db) {
    let (writer, reader) = (db.store().await, db.store().await);
    writer.put(working("t")).await.unwrap();
    let mut events = reader.watch("t").await.unwrap();
    for task in [working("t"), working("t").with_chunk("x")] {
        if task != working("t") {
            writer.put(task.clone()).await.unwrap();
        }
        assert_eq!(soon(events.try_next()).await.unwrap(), Some(StreamResponse::Task(task)));
    }
    writer.delete("t").await.unwrap();
    assert!(matches!(soon(events.try_next()).await, Err(Error::NotFound { .. })));
}

async fn a_shutdown_ends_subscriptions_so_that_the_server_can_stop(db: &Db) {
    let handler = Arc::new(ReplicaHandler::new(Scripted, db.store().await));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = Client::new(&format!("http://{}", listener.local_addr().unwrap()), None);
    let (stop, stopped) = tokio::sync::oneshot::channel();
    let server = axum::serve(listener, a2a_server::jsonrpc::jsonrpc_router(handler.clone()))
        .with_graceful_shutdown(async { stopped.await.unwrap() });
    let server = tokio::spawn(server.into_future());
    let waiting = client.send(say("ask")).await.unwrap();
    let (_, mut events) = client.subscribe(&waiting.id).await.unwrap();

    stop.send(()).unwrap();
    handler.shutdown(Duration::ZERO).await;
    assert_mentions(soon(events.next()).await.unwrap().unwrap_err().message, "shutting down");
    soon(server).await.unwrap().unwrap();
    assert_eq!(stored(&db.store().await, &waiting.id).await.status.state, TaskState::InputRequired);
}

async fn a_readiness_check_sees_a_drain_while_runs_go_on(db: &Db) {
    let store = db.store().await;
    let handler = ReplicaHandler::new(Scripted, store.clone());
    store.put(working("t")).await.unwrap();
    let sent = handler.send_streaming_message(&Default::default(), answer("t", "hang")).await;
    assert!(!handler.is_draining());

    let check = async {
        eventually("it drains", async || handler.is_draining()).await;
        assert_eq!(store.status().await.unwrap().live_leases, 1);
        store.cancel("t").await.unwrap();
    };
    soon(async { tokio::join!(handler.shutdown(PATIENCE * 2), check) }).await;
    assert_eq!(ending(sent.unwrap()).await, Some(TaskState::Canceled));
    assert!(handler.is_draining());
}

mod on_a_server {
    use super::*;

    on_postgres!(notifications_alone_wake_a_subscriber, losing_the_listener_loses_no_event);

    const LISTENER: &str = "a2a-sql-store listener";

    async fn wait_for_listeners(db: &Db, count: i64) {
        let listeners = format!(
            "pg_stat_activity WHERE datname = current_database() \
             AND application_name = '{LISTENER}' AND query LIKE 'LISTEN%' AND state = 'idle'"
        );
        eventually("both listen", async || db.rows_in(&listeners).await == count).await;
    }

    async fn notifications_alone_wake_a_subscriber(db: &Db) {
        let never_polls = Settings { poll_ms: Some(3_600_000), ..Settings::on(db) };
        let (runner, other) = Replica::pair(&never_polls).await;
        let id = runner.client.send(say("ask")).await.unwrap().id;
        let (snapshot, events) = other.client.subscribe(&id).await.unwrap();
        wait_for_listeners(db, 2).await;
        runner.client.send(answer(&id, "chunks=20")).await.unwrap();
        assert_whole(&snapshot, &rest(events).await, 20);
    }

    async fn losing_the_listener_loses_no_event(db: &Db) {
        let (runner, other) = Replica::pair(&Settings::on(db)).await;
        let id = runner.client.send(say("ask")).await.unwrap().id;
        let (snapshot, events) = other.client.subscribe(&id).await.unwrap();
        wait_for_listeners(db, 2).await;
        let (_, _own) = runner.client.stream_to_first_chunk(answer(&id, "chunks=200")).await;
        for _ in 0..3 {
            assert_eq!(db.terminate_backends(LISTENER).await, 2);
            pause(100).await;
            wait_for_listeners(db, 2).await;
        }
        assert_whole(&snapshot, &rest(events).await, 200);
    }
}
