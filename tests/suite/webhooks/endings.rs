//! Endings that no agent wrote.

use std::time::Duration;

use a2a::{Part, TaskState};

use super::receiver::Behaviour::*;
use super::receiver::*;
use super::*;
use crate::support::agent::{Replica, Settings};

on_both!(
    recovery_is_announced,
    a_shutdown_announces_the_runs_that_it_fails,
    a_shutdown_leaves_what_it_could_not_send_to_another_replica,
    a_cancel_is_announced_once_whoever_makes_it,
    a_workers_edits_are_announced,
    only_replicas_of_the_same_agent_deliver,
);

async fn recovery_is_announced(db: &Db) {
    let settings = Settings { lease_ms: 2000, ..Settings::on(db) };
    let (doomed, hook) = (Replica::start(&settings).await, Receiver::start(Up));
    let _run = doomed.client.stream_to_first_chunk(hook.with("chunks=1 hang")).await;
    doomed.process.kill().await;
    let _next = Server::built(db, |it| it.lease(Duration::from_secs(2))).await;
    until_all_delivered(db).await;
    assert_eq!(hook.heard_without_copies(), "working 1 failed");
}

async fn a_shutdown_announces_the_runs_that_it_fails(db: &Db) {
    let (server, hook) = (Server::start(db).await, Receiver::start(Up));
    let _run = server.client.stream_to_first_chunk(hook.with("chunks=1 hang")).await;
    server.stop().await;
    assert_eq!(hook.heard(), "working 1 failed");
    assert_eq!(db.rows_in("a2a_outbox").await, 0);
}

async fn a_shutdown_leaves_what_it_could_not_send_to_another_replica(db: &Db) {
    let (server, hook) = (Server::start(db).await, Receiver::start(HangingAt("failed")));
    let _run = server.client.stream_to_first_chunk(hook.with("chunks=1 hang")).await;
    soon(server.stop()).await;
    hook.set(Up);
    let _next = Server::start(db).await;
    until_all_delivered(db).await;
    assert_eq!(hook.heard(), "working 1 failed");
}

async fn a_cancel_is_announced_once_whoever_makes_it(db: &Db) {
    let (running, other, store) =
        (Server::start(db).await, Server::start(db).await, db.store().await);
    for (script, before) in [("chunks=1 hang", "working 1"), ("ask", "working inputrequired")] {
        for client in [Some(&running.client), Some(&other.client), None] {
            let hook = Receiver::start(Up);
            let (id, _events) = running.client.stream(hook.with(script), 3).await;
            match client {
                Some(client) => drop(client.cancel(&id).await.unwrap()),
                None => drop(store.cancel(&id).await.unwrap()),
            }
            until_all_delivered(db).await;
            assert_eq!(hook.heard(), format!("{before} canceled"));
        }
    }
}

async fn a_workers_edits_are_announced(db: &Db) {
    let (server, worker, hook) = (Server::start(db).await, db.store().await, Receiver::start(Up));
    let id = server.client.send(hook.with("ask")).await.unwrap().id;
    until_idle(db).await;
    worker.append_artifact(&id, artifact("result", vec![Part::text("made")])).await.unwrap();
    hook.until("made").await;
    worker.set_status(&id, status(TaskState::Working)).await.unwrap();
    worker.modify(&id, |task| task.status = status(TaskState::Rejected)).await.unwrap();
    until_all_delivered(db).await;
    assert_eq!(hook.heard(), "working inputrequired made working snapshot-rejected");
}

async fn only_replicas_of_the_same_agent_deliver(db: &Db) {
    let named = async |name| Server::built(db, |it| it.agent_name(name)).await;
    let (ours, theirs, hook) = (named("ours").await, named("theirs").await, Receiver::start(Up));
    let id = ours.client.send(hook.with("ask")).await.unwrap().id;
    until_idle(db).await;
    ours.stop().await;
    ours.store.cancel(&id).await.unwrap();
    // A shutdown sends all that its replica may.
    theirs.stop().await;
    assert_eq!(hook.heard(), "working inputrequired");

    let _ours = named("ours").await;
    hook.until("canceled").await;
}
