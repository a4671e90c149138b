//! With `fail_on_error`, a delivery that fails also fails its task.

use a2a::TaskState::{Canceled, Completed, Failed, InputRequired, Working};
use a2a_server::PushConfigStore;
use a2a_sql_store::StoreOptions;

use super::receiver::Behaviour::*;
use super::receiver::*;
use super::*;
use crate::resuming::server::reason;

on_both!(
    the_run_does_not_wait_for_a_receiver,
    a_failed_delivery_stops_the_run_and_what_was_missed_stays_owed,
    it_fails_a_task_that_waits_for_input,
    a_task_that_has_ended_keeps_its_ending,
    a_config_that_was_deleted_during_its_request_fails_nothing,
    an_operators_try_fails_nothing,
    a_cancel_during_a_request_repeats_nothing,
);

fn strict() -> HttpPushSenderConfig {
    HttpPushSenderConfig { fail_on_error: true, ..unguarded() }
}

async fn strict_server(db: &Db) -> Server {
    let store = db.store_with(StoreOptions::new().timeline(true)).await;
    let builder = ReplicaHandler::builder(Scripted, store.clone()).push_notifications(strict());
    Server::serving(builder.replica_name("web").await_input_for(PATIENCE), store).await
}

async fn the_run_does_not_wait_for_a_receiver(db: &Db) {
    let (server, hook) = (strict_server(db).await, Receiver::start(Holding));
    let task = server.client.send(hook.with("burst=3")).await.unwrap();
    assert_eq!((task.status.state, hook.heard().as_str()), (Completed, ""));
    hook.set(Up);
    until_all_delivered(db).await;
    assert_eq!(hook.heard(), whole_run(3));
}

async fn a_failed_delivery_stops_the_run_and_what_was_missed_stays_owed(db: &Db) {
    let (server, hook) = (strict_server(db).await, Receiver::start(Down));
    let task = server.client.send(hook.with("hang")).await.unwrap();
    assert_eq!(task.status.state, Failed);
    assert_eq!(reason(&task.status).as_deref(), Some("webhook-failed"));
    assert!(!serde_json::json!(task).to_string().contains("secret"));
    assert_eq!(db.rows_in("a2a_jobs").await, 0);
    let entry = server.store.timeline(&task.id).await.unwrap().pop().unwrap();
    assert_eq!((&*entry.cause, entry.replica.as_deref()), ("webhook-failed", Some("web")));

    hook.set(Up);
    until_all_delivered(db).await;
    assert_eq!(hook.heard(), "working failed");
    // A shutdown waits for every run, so this returns only if the hanging agent was dropped.
    soon(server.handler.shutdown(2 * PATIENCE)).await;
}

async fn it_fails_a_task_that_waits_for_input(db: &Db) {
    let (server, hook) = (strict_server(db).await, Receiver::start(Holding));
    let asking = server.client.send(hook.with("ask")).await.unwrap();
    assert_eq!((asking.status.state, db.rows_in("a2a_jobs").await), (InputRequired, 1));
    hook.set(Down);
    let failed = server.client.wait_for_state(&asking.id, Failed).await;
    assert_eq!(reason(&failed.status).as_deref(), Some("webhook-failed"));
    assert_eq!(db.rows_in("a2a_jobs").await, 0);
}

async fn a_task_that_has_ended_keeps_its_ending(db: &Db) {
    let (server, hook) = (strict_server(db).await, Receiver::start(Holding));
    let completed = server.client.send(hook.with("done")).await.unwrap();
    let asking = server.client.send(hook.with("ask")).await.unwrap();
    let canceled = server.client.cancel(&asking.id).await.unwrap();
    hook.set(Down);
    for (task, state) in [(completed, Completed), (canceled, Canceled)] {
        delivery_when(&server.store, &task.id, |it| it.tries > 0).await;
        assert_eq!(task.status.state, state);
        assert_eq!(server.client.get(&task.id).await.unwrap(), task);
    }
}

async fn a_config_that_was_deleted_during_its_request_fails_nothing(db: &Db) {
    let (server, hook) = (strict_server(db).await, Receiver::start(Holding));
    let id = server.client.send(hook.with("leave")).await.unwrap().id;
    hook.until_requests(1).await;
    server.store.push_configs().delete_all(&id).await.unwrap();
    hook.set(Down);
    // A shutdown waits for the request.
    server.stop().await;
    assert_eq!(stored(&server.store, &id).await.status.state, Working);
}

async fn an_operators_try_fails_nothing(db: &Db) {
    let (server, hook) = (strict_server(db).await, Receiver::start(Up));
    let id = server.client.send(hook.with("ask")).await.unwrap().id;
    until_idle(db).await;
    server.stop().await;
    hook.set(Down);
    server.store.set_status(&id, status(Working)).await.unwrap();
    let left = server.store.deliver(&id, &strict(), WebhookOptions::new()).await.unwrap();
    assert_eq!(Vec::from_iter(left.iter().map(|it| it.tries)), [1]);
    assert_eq!(stored(&server.store, &id).await.status.state, Working);
}

async fn a_cancel_during_a_request_repeats_nothing(db: &Db) {
    let (server, hook) = (strict_server(db).await, Receiver::start(Holding));
    let _events = server.client.sdk.send_streaming_message(&hook.with("hang")).await.unwrap();
    hook.until_requests(1).await;
    server.store.cancel(&all_tasks(&server.store).await[0].id).await.unwrap();
    eventually("the run has stopped", async || db.rows_in("a2a_jobs").await == 0).await;
    hook.set(Up);
    until_all_delivered(db).await;
    assert_eq!((hook.heard().as_str(), hook.requests()), ("working canceled", 2));
}
