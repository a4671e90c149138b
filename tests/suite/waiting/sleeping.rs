//! A run that sleeps is one row, and outlives its replica.

use std::time::SystemTime;

use a2a::TaskState::*;
use a2a_sql_store::{Retention, StoreOptions, transient};

use super::*;
use crate::resuming::server::*;
use crate::resuming::witness::Witness;
use crate::support::wire::*;

on_both!(
    a_sleeper_frees_its_room_and_its_sender_follows_it_to_the_end,
    a_sleeper_outlives_its_replica_and_is_never_woken_early,
    a_sleeper_keeps_no_memory_and_no_webhook_claim,
    a_cancel_or_a_deadline_ends_a_wait_and_tells_the_agent,
    retention_leaves_a_sleeper_alone,
    a_wait_without_resuming_says_what_to_turn_on,
    a_turn_that_has_asked_cannot_wait,
    a_sleeper_fails_if_no_replica_resumes_once_it_is_due,
    a_sleeper_keeps_another_agent_without_a_name_from_working,
);

async fn a_sleeper_frees_its_room_and_its_sender_follows_it_to_the_end(db: &Db) {
    let store = db.store_with(StoreOptions::new().timeline(true)).await;
    let mut server = Server::on(store, |it| it.max_runs(1)).await;
    let (call, own) = server.send(say("remind me")).await;
    let run = server.put_to_sleep(&call, Step::sleep(WEEK, &"slept")).await;
    let left = run.wakes_at.unwrap() - SystemTime::now();
    assert!(left > WEEK - PATIENCE && left < WEEK + PATIENCE, "{left}");
    assert_eq!((run.wait, run.replica), (Some(Wait::Time), None));
    let task = server.task(call.id()).await;
    assert_eq!((&task.status.state, history(&task)), (&Working, vec!["remind me"]));

    server.work("other").await.complete().await;
    assert!(!server.store.for_owner("bob").unwrap().wake(call.id()).await.unwrap());
    let woken = server.wake(call.id()).await;
    assert_eq!((woken.checkpoint().as_deref(), woken.run.attempt()), (Some("slept"), 1));
    assert!(!server.store.wake(call.id()).await.unwrap());
    woken.complete().await;
    assert_eq!(ending(own).await, Some(Completed));
    let causes = server.store.timeline(call.id()).await.unwrap().into_iter().map(|it| it.cause);
    assert_eq!(Vec::from_iter(causes), ["message", "sleep", "claim", "agent"]);
}

async fn a_sleeper_outlives_its_replica_and_is_never_woken_early(db: &Db) {
    let mut first = Server::start(db).await;
    let (lasting, timed) = (first.work("for").await, first.work("until").await);
    let (time, started) = (Duration::from_secs(4), SystemTime::now());
    lasting.step(Step::sleep(time, &"for")).await;
    timed.step(Step::sleep_until(started + time, &"until")).await;
    eventually("both sleep", async || {
        db.rows_in("a2a_jobs WHERE attempt = 1 AND checkpoint IS NOT NULL").await == 2
    })
    .await;
    first.crash().await;

    let mut second = Server::short_lived(db).await;
    for _ in 0..2 {
        let call = second.next_call().await;
        assert!(started.elapsed().unwrap() >= time);
        assert_eq!(call.checkpoint().as_deref(), Some(call.text()));
    }
}

async fn a_sleeper_keeps_no_memory_and_no_webhook_claim(db: &Db) {
    let mut server = Server::start(db).await;
    let call = server.work("hello").await;
    let webhook = Webhook::start().await;
    server.client.sdk.create_push_config(&webhook.config(call.id())).await.unwrap();
    let claims = async || db.rows_in("a2a_outbox WHERE claim IS NOT NULL").await;
    eventually("the outbox follows the run", async || claims().await == 1).await;
    server.put_to_sleep(&call, Step::sleep(WEEK, &"slept")).await;
    eventually("the outbox lets go", async || {
        db.rows_in("a2a_outbox WHERE due_ms IS NULL").await == 1
    })
    .await;
    eventually("nothing is watched", async || server.store.stats().watched_tasks == 0).await;
    assert_eq!(server.store.stats().cached_bytes, 0);

    // Chunks wake no delivery, so the claim must have, even on a replica that sends no webhooks.
    server.store.delete(call.id()).await.unwrap();
    let call = server.work("again").await;
    let mut witness = Witness::of(&server, call.id()).await;
    server.put_to_sleep(&call, Step::sleep(WEEK, &"slept")).await;
    eventually("the outbox lets go", async || {
        db.rows_in("a2a_outbox WHERE due_ms IS NULL").await == 1
    })
    .await;
    let woken = server.wake(call.id()).await;
    woken.write("awake").await;
    witness.sees("awake").await;
    woken.complete().await;
    assert_eq!(witness.agreed_ending(&server).await.chunks(), ["awake"]);
}

async fn a_cancel_or_a_deadline_ends_a_wait_and_tells_the_agent(db: &Db) {
    let mut server = Server::start(db).await;
    let call = server.work("canceled").await;
    server.put_to_sleep(&call, Step::wait_for("never", None, &"waiting")).await;
    assert_eq!(server.client.cancel(call.id()).await.unwrap().status.state, Canceled);
    server.assert_told(call.id(), Some("waiting")).await;

    let mut server =
        Server::with(db, |it| it.agent_name("timed").run_for(Duration::from_secs(4))).await;
    let call = server.work("too long").await;
    call.step(Step::sleep(WEEK, &"sleeping")).await;
    assert_eq!(server.failure(call.id()).await.as_deref(), Some("run-deadline"));
    server.assert_told(call.id(), Some("sleeping")).await;
    assert_eq!(db.rows_in("a2a_jobs").await, 0);
}

async fn retention_leaves_a_sleeper_alone(db: &Db) {
    let mut server = Server::start(db).await;
    let call = server.work("hello").await;
    server.put_to_sleep(&call, Step::sleep(WEEK, &"slept")).await;
    server.store.put(working("abandoned")).await.unwrap();
    let all = Retention::new().idle_for(Duration::ZERO).ended_for(Duration::ZERO);
    assert_eq!(server.store.prune(&all).await.unwrap().total(), 1);
    assert_eq!(ids(&all_tasks(&server.store).await), [call.id()]);
    assert_verifies(&server.store).await;
}

async fn a_wait_without_resuming_says_what_to_turn_on(db: &Db) {
    let mut server = Server::with(db, |it| it.resume(None)).await;
    for step in [
        Ok(Step::sleep(WEEK, &0)),
        Ok(Step::wait_for("go", None, &0)),
        Ok(Step::retry_after(WEEK, "busy")),
        Err(transient("busy")),
    ] {
        let (call, own) = server.send(say("hello")).await;
        call.give(step).await;
        assert_eq!(ending(own).await, Some(Failed));
        let status = server.task(call.id()).await.status;
        assert_eq!(reason(&status).as_deref(), Some("resuming-off"));
        assert_mentions(status.message.unwrap().text().unwrap(), "ReplicaHandlerBuilder::resume");
    }
}

async fn a_turn_that_has_asked_cannot_wait(db: &Db) {
    let mut server = Server::start(db).await;
    for (state, wait) in
        [(InputRequired, Step::sleep(WEEK, &0)), (AuthRequired, Step::retry_after(WEEK, "busy"))]
    {
        let call = server.work("hello").await;
        call.status(state).await;
        call.step(wait).await;
        assert_eq!(server.failure(call.id()).await.as_deref(), Some("agent-error"));
        let error = server.store.record(call.id()).await.unwrap().unwrap().last_error;
        assert_mentions(error.unwrap(), "after it has asked");
    }
}

async fn a_sleeper_fails_if_no_replica_resumes_once_it_is_due(db: &Db) {
    let mut old = Server::short_lived(db).await;
    let call = old.work("hello").await;
    old.put_to_sleep(&call, Step::sleep(WEEK, &"slept")).await;
    old.shut_down().await;
    let mut new = Server::with(db, |it| it.resume(None).lease(Duration::from_millis(300))).await;
    new.store.wake(call.id()).await.unwrap();
    assert_eq!(new.failure(call.id()).await.as_deref(), Some("not-resumed"));
    new.assert_told(call.id(), Some("slept")).await;
}

async fn a_sleeper_keeps_another_agent_without_a_name_from_working(db: &Db) {
    let mut server = Server::start(db).await;
    let call = server.work("hello").await;
    server.put_to_sleep(&call, Step::sleep(WEEK, &"slept")).await;
    server.shut_down().await;
    let other = a2a_sql_store::ReplicaHandler::new(agent::Scripted, db.store().await);
    assert_mentions(other.health().await.unwrap_err(), "another agent without a name");
}
