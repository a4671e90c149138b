//! Where a task runs, the replicas and the queue.

use std::time::Duration;

use a2a::TaskState;
use a2a_server::{RequestHandler, ServiceParams};
use a2a_sql_store::*;
use time::OffsetDateTime;

use super::{LEASE, replica, start};
use crate::support::agent::Scripted;
use crate::support::*;
use crate::webhooks::{delivery_when, unguarded};

on_both!(
    a_record_and_a_summary_say_where_a_task_runs,
    a_dead_replicas_run_shows_as_expired_and_then_as_its_second_attempt,
    a_run_that_waits_for_any_replica_is_in_the_queue,
    a_webhook_that_is_behind_is_owed,
    a_turn_that_was_open_at_format_1_is_shown_and_recovered,
    a_plain_task_costs_no_second_query,
    a_replica_is_named_after_its_process_by_default,
);

async fn run_of(store: &SqlTaskStore, id: &str) -> Option<RunStatus> {
    store.record(id).await.unwrap().unwrap().run
}

async fn a_record_and_a_summary_say_where_a_task_runs(db: &Db) {
    let hour = Duration::from_secs(3600);
    let limited =
        |it: ReplicaHandlerBuilder| it.agent_name("shop").max_runs(1).run_for(hour).lease(hour);
    let (handler, store) = replica(db, "web-1", limited).await;
    let (_idle, _) = replica(db, "web-2", |it| it).await;
    let (running, queued) = (start(&handler, "hang").await, start(&handler, "hang").await);

    let (run, now) = (run_of(&store, &running).await.unwrap(), OffsetDateTime::now_utc());
    assert_eq!((run.state, run.attempt), (RunState::Running, 1));
    assert_eq!((run.agent.as_deref(), run.replica.as_deref()), (Some("shop"), Some("web-1")));
    assert!(run.accepted_at.unwrap() <= now);
    for time in [run.lease_expires_at, run.deadline.unwrap()] {
        assert!((now + hour - PATIENCE..now + hour + PATIENCE).contains(&time), "{run:?}");
    }
    let waiting = run_of(&store, &queued).await.unwrap();
    assert_eq!((waiting.state, waiting.replica.as_deref()), (RunState::Queued, Some("web-1")));
    assert_eq!(waiting.deadline, None);

    let summaries = store.summaries(&TaskQuery::new()).await.unwrap().items;
    let listed = |id: &str| summaries.iter().find(|it| it.id == id).unwrap().run.clone();
    assert_eq!((listed(&running), listed(&queued)), (Some(run), Some(waiting)));

    let status = store.status().await.unwrap();
    let replicas =
        status.replicas.iter().map(|it| (&*it.name, &*it.agent, it.is_live, it.running, it.queued));
    assert_eq!(
        Vec::from_iter(replicas),
        [("web-2", "", true, 0, 0), ("web-1", "shop", true, 1, 1)]
    );
    assert_eq!(status.queue.runs, 1);

    store.cancel(&queued).await.unwrap();
    assert_eq!(run_of(&store, &queued).await, None);
    assert_eq!(store.status().await.unwrap().queue, QueueStatus::default());
}

async fn a_dead_replicas_run_shows_as_expired_and_then_as_its_second_attempt(db: &Db) {
    let resuming = |it: ReplicaHandlerBuilder| it.resume(ResumeOptions::new()).lease(LEASE);
    let (doomed, its_store) = replica(db, "old", resuming).await;
    let id = start(&doomed, "hang").await;
    its_store.close().await;

    let store = db.store().await;
    let is_expired = async || run_of(&store, &id).await.unwrap().state == RunState::Expired;
    eventually("the lease expires", is_expired).await;
    assert_eq!(run_of(&store, &id).await.unwrap().replica.as_deref(), Some("old"));
    eventually("the replica is lost", async || !store.status().await.unwrap().replicas[0].is_live)
        .await;
    assert_eq!(store.status().await.unwrap().replicas[0].running, 1);

    let _heir = replica(db, "new", resuming).await;
    let is_resumed = async || run_of(&store, &id).await.unwrap().replica.as_deref() == Some("new");
    eventually("it is resumed", is_resumed).await;
    assert_eq!(run_of(&store, &id).await.unwrap().attempt, 2);
    eventually("the dead replica is forgotten", async || {
        store.status().await.unwrap().replicas.len() == 1
    })
    .await;
}

async fn a_run_that_waits_for_any_replica_is_in_the_queue(db: &Db) {
    let (handler, store) = replica(db, "web-1", |it| it.resume(ResumeOptions::new())).await;
    let id = start(&handler, "hang").await;
    handler.shutdown(Duration::ZERO).await;
    pause(20).await;

    let run = run_of(&store, &id).await.unwrap();
    assert_eq!((run.state, run.replica, run.attempt), (RunState::Queued, None, 1));
    let queue = store.status().await.unwrap().queue;
    assert!(queue.runs == 1 && (20..120_000).contains(&queue.age_ms), "{queue:?}");
}

async fn a_webhook_that_is_behind_is_owed(db: &Db) {
    let (handler, store) = replica(db, "web-1", |it| it.push_notifications(unguarded())).await;
    let id = start(&handler, "hang").await;
    let refusing = axum::Router::new().fallback(async || axum::http::StatusCode::BAD_GATEWAY);
    let url = wire::serve(refusing).await;
    let config = a2a::TaskPushNotificationConfig { url, ..push_config(&id, "hook") };
    handler.create_push_config(&ServiceParams::new(), config).await.unwrap();
    assert_eq!(store.record(&id).await.unwrap().unwrap().webhooks_owed, 0);

    store.cancel(&id).await.unwrap();
    delivery_when(&store, &id, |it| it.tries > 0).await;
    assert_eq!(store.record(&id).await.unwrap().unwrap().webhooks_owed, 1);
    assert_eq!(store.summaries(&TaskQuery::new()).await.unwrap().items[0].webhooks_owed, 1);
    handler.shutdown(Duration::ZERO).await;
    db.execute("UPDATE a2a_outbox SET due_ms = NULL, claim = NULL").await;
    assert_eq!(store.status().await.unwrap().webhooks.given_up, 1);
    assert_eq!(store.record(&id).await.unwrap().unwrap().webhooks_owed, 0);
}

async fn a_turn_that_was_open_at_format_1_is_shown_and_recovered(db: &Db) {
    db.restore("format-1/database").await;
    let store = db.store().await;
    let run = run_of(&store, "streaming").await.unwrap();
    assert_eq!((run.state, run.replica), (RunState::Expired, None));
    assert_eq!(store.status().await.unwrap().replicas, []);

    let lease = std::time::Duration::from_millis(100);
    let _handler = ReplicaHandler::builder(Scripted, store.clone()).lease(lease).build();
    eventually("it is recovered", async || run_of(&store, "streaming").await.is_none()).await;
    assert_eq!(stored(&store, "streaming").await.status.state, TaskState::Failed);
}

async fn a_plain_task_costs_no_second_query(db: &Db) {
    let store = db.store().await;
    store.put(working("t")).await.unwrap();
    let before = store.stats().statements;
    stored(&store, "t").await;
    let one_read = store.stats().statements - before;
    assert_eq!(run_of(&store, "t").await, None);
    assert_eq!(store.stats().statements - before, 2 * one_read);
}

async fn a_replica_is_named_after_its_process_by_default(db: &Db) {
    let store = db.store().await;
    let _handler = ReplicaHandler::new(Scripted, store.clone());
    eventually("it is listed", async || store.status().await.unwrap().replicas.len() == 1).await;
    let name = store.status().await.unwrap().replicas.remove(0).name;
    let host = name.strip_suffix(&format!(":{}", std::process::id()));
    assert!(host.is_some_and(|host| !host.is_empty()), "{name}");
}
