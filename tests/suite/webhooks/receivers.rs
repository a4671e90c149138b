//! What a receiver hears, however it behaves and whichever replica dies.

use a2a::{StreamResponse, TaskState};
use a2a_server::HttpPushSenderConfig;
use futures::future::join_all;

use super::receiver::Behaviour::*;
use super::receiver::*;
use super::*;
use crate::support::agent::{Replica, Settings};
use crate::support::wire::*;

on_both!(
    each_config_hears_each_event_once_and_in_order_from_two_replicas,
    turns_on_different_replicas_make_one_sequence,
    a_bare_reply_is_heard_and_ends_the_delivery,
    a_receiver_that_was_down_hears_everything,
    a_flapping_receiver_hears_each_event_once,
    a_request_that_times_out_is_tried_again,
    a_slow_receiver_does_not_hold_up_the_run,
    a_hanging_receiver_holds_up_no_answer_and_no_other_receiver,
    a_replica_killed_between_commit_and_delivery_loses_nothing,
    a_receiver_too_slow_to_catch_up_gets_a_snapshot,
    a_receiver_that_returns_far_behind_gets_a_snapshot,
    a_receiver_whose_events_have_expired_gets_a_snapshot,
);

async fn each_config_hears_each_event_once_and_in_order_from_two_replicas(db: &Db) {
    let servers = [Server::start(db).await, Server::start(db).await];
    let hooks = Vec::from_iter((0..8).map(|_| Receiver::start(Up)));
    let send = |(n, hook): (usize, &Receiver)| {
        servers[n % 2].client.send(hook.with(["chunks=30", "burst=30"][n / 4]))
    };
    let tasks = join_all(hooks.iter().enumerate().map(send)).await;
    until_all_delivered(db).await;
    for (hook, task) in hooks.iter().zip(tasks) {
        assert_eq!(hook.heard(), whole_run(30));
        let (payloads, id) = (hook.payloads(), task.unwrap().id);
        let versions = Vec::from_iter(payloads.iter().map(Payload::version));
        assert!(versions.is_sorted_by(|a, b| a < b), "{versions:?}");
        let stored = servers[0].store.record(&id).await.unwrap().unwrap().stored;
        assert_eq!(versions.last(), Some(&stored.version));

        let Payload { event: StreamResponse::ArtifactUpdate(chunk), headers, .. } = &payloads[1]
        else {
            panic!("expected a chunk: {:?}", payloads[1]);
        };
        assert_eq!(chunk.metadata.as_ref().unwrap()["chunk"], "1");
        assert_eq!(headers["a2a-notification-token"], "secret-token");
        assert_eq!(headers["authorization"], "Bearer secret-credentials");
    }
}

async fn turns_on_different_replicas_make_one_sequence(db: &Db) {
    let (servers, hook) = ([Server::start(db).await, Server::start(db).await], Receiver::start(Up));
    let id = servers[0].client.send(hook.with("ask")).await.unwrap().id;
    for turn in 1..=6 {
        servers[turn % 2].client.send(answer(&id, "burst=1 ask")).await.unwrap();
        // Some turns find the delivery idle, and others find it claimed.
        if turn % 3 == 0 {
            until_idle(db).await;
        }
    }
    servers[1].client.send(answer(&id, "burst=2")).await.unwrap();
    until_all_delivered(db).await;
    let middle = "working 1 inputrequired ".repeat(6);
    assert_eq!(hook.heard(), format!("working inputrequired {middle}{}", whole_run(2)));
}

async fn a_bare_reply_is_heard_and_ends_the_delivery(db: &Db) {
    let (server, hook) = (Server::start(db).await, Receiver::start(Up));
    server.client.sdk.send_message(&hook.with("reply")).await.unwrap();
    until_all_delivered(db).await;
    assert_eq!((hook.heard(), hook.payloads()[0].version()), ("reply".to_owned(), 2));
}

async fn a_receiver_that_was_down_hears_everything(db: &Db) {
    let server = Server::start(db).await;
    let (answers_503, mut refuses) = (Receiver::start(Down), Receiver::refusing());
    for hook in [&answers_503, &refuses] {
        let task = server.client.send(hook.with("burst=3")).await.unwrap();
        assert_eq!(task.status.state, TaskState::Completed);
        let waiting = |it: &Delivery| it.tries > 0 && it.state == DeliveryState::Waiting;
        let delivery = delivery_when(&server.store, &task.id, waiting).await;
        let wait = delivery.next_try_at.unwrap() - delivery.last_try_at.unwrap();
        let failing = delivery.last_try_at.unwrap() - delivery.first_try_at.unwrap();
        let longest_ms = 1000.max(failing.whole_milliseconds() / 2);
        assert!((666..=longest_ms).contains(&wait.whole_milliseconds()), "{delivery:?}");
    }
    answers_503.set(Up);
    refuses.listen();
    until_all_delivered(db).await;
    assert_eq!([answers_503.heard(), refuses.heard()], [whole_run(3), whole_run(3)]);
}

async fn a_flapping_receiver_hears_each_event_once(db: &Db) {
    let (server, hook) = (Server::start(db).await, Receiver::start(Flapping));
    server.client.send(hook.with("burst=3")).await.unwrap();
    until_all_delivered(db).await;
    assert_eq!((hook.heard(), hook.requests()), (whole_run(3), 7));
}

async fn a_request_that_times_out_is_tried_again(db: &Db) {
    let sender = HttpPushSenderConfig { timeout: std::time::Duration::from_secs(1), ..unguarded() };
    let server = Server::built(db, |it| it.push_notifications(sender)).await;
    let hook = Receiver::start(HangingAt("2"));
    let id = server.client.send(hook.with("burst=3")).await.unwrap().id;
    hook.until("1").await;
    delivery_when(&server.store, &id, |it| it.tries > 0).await;
    hook.set(Up);
    until_all_delivered(db).await;
    assert_eq!(hook.heard_without_copies(), whole_run(3));
}

async fn a_slow_receiver_does_not_hold_up_the_run(db: &Db) {
    let (server, hook) = (Server::start(db).await, Receiver::start(Slow(500)));
    server.client.send(hook.with("burst=30")).await.unwrap();
    assert!(hook.payloads().len() < 31, "the run waited for its receiver");
    hook.until_requests(2).await;
    hook.set(Up);
    until_all_delivered(db).await;
    assert_eq!(hook.heard(), whole_run(30));
}

async fn a_hanging_receiver_holds_up_no_answer_and_no_other_receiver(db: &Db) {
    let server = Server::start(db).await;
    let (hanging, healthy) = (Receiver::start(Holding), Receiver::start(Up));
    let id = server.client.send(hanging.with("ask")).await.unwrap().id;
    hanging.until_requests(1).await;
    let task = server.client.send(healthy.on(answer(&id, "burst=2"))).await.unwrap();
    assert_eq!(task.status.state, TaskState::Completed);
    assert_eq!(healthy.until("completed").await, whole_run(2));
    assert_eq!(hanging.requests(), 1);

    hanging.set(Up);
    until_all_delivered(db).await;
    assert_eq!(hanging.heard(), format!("working inputrequired {}", whole_run(2)));
}

async fn a_replica_killed_between_commit_and_delivery_loses_nothing(db: &Db) {
    let settings = Settings { lease_ms: 2000, ..Settings::on(db) };
    let (doomed, hook) = (Replica::start(&settings).await, Receiver::start(HangingAt("completed")));
    doomed.client.send(hook.with("burst=3")).await.unwrap();
    hook.until("3").await;
    hook.until_requests(5).await;
    doomed.process.kill().await;

    hook.set(Up);
    let _next = Server::start(db).await;
    until_all_delivered(db).await;
    assert_eq!(hook.heard_without_copies(), whole_run(3));
}

async fn a_receiver_too_slow_to_catch_up_gets_a_snapshot(db: &Db) {
    let (server, hook) = (Server::start(db).await, Receiver::start(Holding));
    server.client.send(hook.with("burst=700")).await.unwrap();
    hook.set(Slow(100));
    until_all_delivered(db).await;
    assert_eq!(hook.heard(), "working 1 2 3 snapshot-completed");
    assert_eq!(hook.assembled(), Vec::from_iter(1..=700));
}

async fn a_receiver_that_returns_far_behind_gets_a_snapshot(db: &Db) {
    let (server, hook) = (Server::start(db).await, Receiver::start(Down));
    let id = server.client.send(hook.with("burst=600 ask")).await.unwrap().id;
    hook.until_requests(hook.requests() + 1).await;
    hook.set(Up);
    hook.until("inputrequired").await;
    assert_eq!(hook.assembled(), Vec::from_iter(1..=600));

    server.client.send(answer(&id, "done")).await.unwrap();
    until_all_delivered(db).await;
    assert_eq!(hook.heard(), "working snapshot-inputrequired working completed");
}

async fn a_receiver_whose_events_have_expired_gets_a_snapshot(db: &Db) {
    let (server, hook) = (Server::start(db).await, Receiver::start(Down));
    server.client.send(hook.with("burst=3")).await.unwrap();
    expire_events(db).await;
    hook.until_requests(hook.requests() + 1).await;
    hook.set(Up);
    until_all_delivered(db).await;
    assert_eq!((hook.heard().as_str(), hook.assembled()), ("snapshot-completed", vec![1, 2, 3]));
}
