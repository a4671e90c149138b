//! Registering, refusing and deleting push configs.

use a2a::error_code::{INVALID_PARAMS, TASK_NOT_FOUND};
use a2a::{AuthenticationInfo, SendMessageRequest, TaskPushNotificationConfig, TaskState};
use a2a_server::PushConfigStore;
use serde_json::json;

use super::receiver::Behaviour::*;
use super::receiver::*;
use super::*;
use crate::example;
use crate::support::wire::*;

on_both!(
    a_config_hears_what_happens_after_it_is_registered,
    a_config_that_is_sent_with_every_turn_is_one_config,
    a_malformed_config_is_refused_after_the_owner_is_checked,
    a_stored_config_that_is_malformed_fails_no_run,
    a_deleted_config_or_task_gets_nothing_more,
    the_address_guard_is_on_by_default_and_at_each_try,
    the_example_calls_loopback_only_with_its_flag,
);

async fn a_config_hears_what_happens_after_it_is_registered(db: &Db) {
    let (running, other) = (Server::start(db).await, Server::start(db).await);
    let (in_time, too_late) = (Receiver::start(Up), Receiver::start(Up));
    let (id, _events) = running.client.stream_to_first_chunk(say("chunks=1 hang")).await;
    other.client.sdk.create_push_config(&in_time.config(&id)).await.unwrap();
    running.client.cancel(&id).await.unwrap();
    other.client.sdk.create_push_config(&too_late.config(&id)).await.unwrap();
    until_all_delivered(db).await;
    assert_eq!([in_time.heard(), too_late.heard()], ["canceled", ""]);
}

async fn a_config_that_is_sent_with_every_turn_is_one_config(db: &Db) {
    let (server, hook) = (Server::start(db).await, Receiver::start(Up));
    let id = server.client.send(hook.with("ask")).await.unwrap().id;
    server.client.send(hook.on(answer(&id, "ask"))).await.unwrap();
    server.client.sdk.create_push_config(&hook.config(&id)).await.unwrap();
    server.client.send(hook.on(answer(&id, "done"))).await.unwrap();
    until_all_delivered(db).await;
    assert_eq!(hook.heard(), "working inputrequired working inputrequired working completed");
    assert_eq!(db.rows_in("a2a_push_configs").await, 1);

    let another = TaskPushNotificationConfig { token: None, ..hook.config(&id) };
    server.client.sdk.create_push_config(&another).await.unwrap();
    assert_eq!(db.rows_in("a2a_push_configs").await, 2);
}

async fn a_malformed_config_is_refused_after_the_owner_is_checked(db: &Db) {
    let (server, hook) = (Server::built(db, with_owners).await, Receiver::start(Up));
    let [ann, bo] = ["ann", "bo"].map(|name| Client::new(&server.url, Some(name)));
    let asking = ann.send(say("ask")).await.unwrap();
    let good = || hook.config(&asking.id);
    let signed = |scheme: &str, credentials: &str| {
        let (scheme, credentials) = (scheme.to_owned(), Some(credentials.to_owned()));
        let authentication = Some(AuthenticationInfo { scheme, credentials });
        TaskPushNotificationConfig { authentication, ..good() }
    };
    for config in [
        TaskPushNotificationConfig { url: "a secret".to_owned(), ..good() },
        TaskPushNotificationConfig { url: hook.url.replace("http", "ftp"), ..good() },
        TaskPushNotificationConfig { token: Some("secret\r\nX: y".to_owned()), ..good() },
        signed("Bearer", "secret\n"),
        signed("two words", "secret"),
    ] {
        let inline = |request| {
            let configuration = from_json(json!({"taskPushNotificationConfig": config}));
            SendMessageRequest { configuration, ..request }
        };
        let refusal = ann.sdk.create_push_config(&config).await.unwrap_err();
        assert!(refusal.code == INVALID_PARAMS && !refusal.message.contains("secret"), "{refusal}");
        assert_eq!(code(ann.send(inline(say("new"))).await), INVALID_PARAMS);
        assert_eq!(code(ann.send(inline(answer(&asking.id, "done"))).await), INVALID_PARAMS);
        assert_eq!(code(bo.sdk.create_push_config(&config).await), TASK_NOT_FOUND);
        assert_eq!(code(bo.send(inline(answer(&asking.id, "done"))).await), TASK_NOT_FOUND);
    }
    assert_eq!(all_tasks(&server.store).await.len(), 1);
    assert_eq!(ann.get(&asking.id).await.unwrap(), asking);
    assert_eq!(db.rows_in("a2a_push_configs").await, 0);
}

async fn a_stored_config_that_is_malformed_fails_no_run(db: &Db) {
    let (server, hook) = (Server::start(db).await, Receiver::start(Up));
    let id = server.client.send(say("ask")).await.unwrap().id;
    let malformed = TaskPushNotificationConfig { url: "no URL".to_owned(), ..hook.config(&id) };
    for config in [malformed, hook.config(&id)] {
        server.store.push_configs().save(config).await.unwrap();
    }
    let task = server.client.send(answer(&id, "burst=1")).await.unwrap();
    assert_eq!(task.status.state, TaskState::Completed);
    assert_eq!(hook.until("completed").await, whole_run(1));
    assert_eq!(given_up(&server.store, &id).await.tries, 1);
}

async fn a_deleted_config_or_task_gets_nothing_more(db: &Db) {
    let server = Server::start(db).await;
    for deletes_task in [false, true] {
        let hook = Receiver::start(Holding);
        let id = server.client.send(hook.with("burst=3")).await.unwrap().id;
        hook.until_requests(1).await;
        match deletes_task {
            true => assert!(server.store.delete(&id).await.unwrap()),
            false => server.store.push_configs().delete_all(&id).await.unwrap(),
        }
        assert_eq!(db.rows_in("a2a_outbox").await, 0);
        // A sender looks at its config again once 25 ms have passed.
        hook.set(Slow(50));
        eventually("the sender stops", async || server.store.stats().watched_tasks == 0).await;
        assert_eq!(hook.requests(), 1);
    }
}

async fn the_address_guard_is_on_by_default_and_at_each_try(db: &Db) {
    let (trusting, hook) = (Server::start(db).await, Receiver::start(Down));
    let begun = trusting.client.send(hook.with("done")).await.unwrap().id;
    hook.until_requests(1).await;
    trusting.stop().await;
    let requests = hook.requests();

    let guarded = Server::built(db, |it| it.push_notifications(Default::default())).await;
    let task = guarded.client.send(hook.with("done")).await.unwrap();
    assert_eq!(task.status.state, TaskState::Completed);
    for id in [&begun, &task.id] {
        given_up(&guarded.store, id).await;
    }
    assert_eq!(hook.requests(), requests);
}

async fn the_example_calls_loopback_only_with_its_flag(db: &Db) {
    let hook = Receiver::start(Up);
    let (guarded, url) = example::start(db, &[]).await;
    let id = Client::new(&url, None).send(hook.with("unheard")).await.unwrap().id;
    given_up(&db.store().await, &id).await;
    guarded.kill().await;

    let (_server, url) = example::start(db, &["--local-webhooks"]).await;
    Client::new(&url, None).send(hook.with("count 2")).await.unwrap();
    assert_eq!(hook.until("completed").await, whole_run(2));
}
