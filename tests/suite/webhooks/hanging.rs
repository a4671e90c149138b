//! A healthy receiver beside many that hang.

use futures::future::try_join_all;

use super::receiver::Behaviour::*;
use super::receiver::*;
use super::*;

on_both!(
    a_healthy_receiver_is_heard_beside_300_origins_that_hang,
    origins_that_answered_before_they_hung_hold_up_no_other,
    an_origin_that_timed_out_gets_one_request_at_a_time,
);

async fn run_a_task_for_each(server: &Server, hooks: &[Receiver]) {
    for hooks in hooks.chunks(50) {
        try_join_all(hooks.iter().map(|hook| server.client.send(hook.with("done")))).await.unwrap();
    }
}

fn requests(hooks: &[Receiver]) -> usize {
    hooks.iter().map(Receiver::requests).sum()
}

async fn a_healthy_receiver_is_heard_beside_300_origins_that_hang(db: &Db) {
    let (server, healthy) = (Server::start(db).await, Receiver::start(Up));
    let hanging = Vec::from_iter((0..300).map(|_| Receiver::start(Holding)));
    run_a_task_for_each(&server, &hanging).await;
    eventually("the slots are taken", async || requests(&hanging) >= 256).await;
    server.client.send(healthy.with("done")).await.unwrap();
    assert_eq!(healthy.until("completed").await, whole_run(0));

    hanging.iter().for_each(|hook| hook.set(Up));
    until_all_delivered(db).await;
    assert!(hanging.iter().all(|hook| hook.heard_without_copies() == whole_run(0)));
}

async fn origins_that_answered_before_they_hung_hold_up_no_other(db: &Db) {
    let server = Server::with(db, WebhookOptions::new().max_in_flight(4)).await;
    let (hooks, healthy) = ([(); 4].map(|()| Receiver::start(Up)), Receiver::start(Up));
    run_a_task_for_each(&server, &hooks).await;
    until_all_delivered(db).await;
    hooks.iter().for_each(|hook| hook.set(Holding));
    run_a_task_for_each(&server, &hooks).await;
    eventually("the slots are taken", async || requests(&hooks) == 8 + 4).await;
    server.client.send(healthy.with("done")).await.unwrap();
    assert_eq!(healthy.until("completed").await, whole_run(0));
}

async fn an_origin_that_timed_out_gets_one_request_at_a_time(db: &Db) {
    let sender = HttpPushSenderConfig { timeout: std::time::Duration::from_secs(2), ..unguarded() };
    let options = WebhookOptions::new().max_in_flight(8);
    let server = Server::built(db, |it| it.push_notifications(sender).webhooks(options)).await;
    let hook = Receiver::start(Holding);
    let id = server.client.send(hook.with("done")).await.unwrap().id;
    delivery_when(&server.store, &id, |it| it.tries > 0).await;
    let (before, started) = (hook.requests(), std::time::Instant::now());
    try_join_all((0..6).map(|_| server.client.send(hook.with("done")))).await.unwrap();
    hook.until_requests(before + 2).await;
    let (begun, timeouts) = (hook.requests() - before, started.elapsed().as_secs() as usize / 2);
    assert!(begun <= timeouts + 2, "{begun} requests began within {timeouts} timeouts");

    hook.set(Up);
    until_all_delivered(db).await;
}
