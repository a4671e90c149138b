//! Deliveries whose rows another transaction has locked, and claims that wait for a connection. SQLite
//! has no row locks, and its claims use the connection that writes.

use std::time::{Duration, Instant};

use a2a_sql_store::StoreOptions;

use super::receiver::Behaviour::*;
use super::receiver::*;
use super::*;
use crate::support::proxy::Proxy;

on_postgres!(
    a_renewal_that_meets_a_lock_is_made_once_it_is_released,
    a_retry_does_not_wait_for_a_locked_pause,
    a_lock_is_tried_less_often_the_longer_it_lasts,
    claims_are_renewed_while_senders_wait_for_connections,
    a_delivery_that_stays_locked_is_not_polled_even_after_other_sends,
    locked_deliveries_that_fall_due_one_by_one_are_not_polled,
    pages_of_locked_deliveries_are_not_polled_and_hold_up_no_other,
);

async fn lock_deliveries(db: &Db, condition: &str) -> sqlx::AnyConnection {
    let mut locker = db.connection().await;
    let lock = format!("BEGIN; SELECT 1 FROM a2a_outbox WHERE {condition} FOR SHARE");
    sqlx::raw_sql(sqlx::AssertSqlSafe(lock)).execute(&mut locker).await.unwrap();
    locker
}

/// Each status locks the row, so a claim that waited for the next renewal could lapse.
async fn a_renewal_that_meets_a_lock_is_made_once_it_is_released(db: &Db) {
    let (server, hook) = (Server::start(db).await, Receiver::start(Holding));
    let locked = server.client.send(hook.with("done")).await.unwrap().id;
    let free = server.client.send(hook.with("done")).await.unwrap().id;
    hook.until_requests(2).await;
    let expiry = async |id| {
        db.number(&format!("SELECT due_ms FROM a2a_outbox WHERE task_id = '{id}'")).await
    };
    let mut locker = lock_deliveries(db, &format!("task_id = '{locked}'")).await;
    let before = (expiry(&locked).await, expiry(&free).await);
    eventually("a renewal", async || expiry(&free).await > before.1).await;
    let renewed = expiry(&free).await;

    sqlx::raw_sql("COMMIT").execute(&mut locker).await.unwrap();
    eventually("its renewal", async || expiry(&locked).await > before.0).await;
    assert_eq!(expiry(&free).await, renewed, "it waited for the next renewal of all");
}

async fn a_retry_does_not_wait_for_a_locked_pause(db: &Db) {
    let (server, hook) =
        (Server::start(db).await, Receiver::start(Throttling(429, "600".to_owned())));
    let id = server.client.send(hook.with("done")).await.unwrap().id;
    delivery_when(&server.store, &id, |it| it.tries > 0).await;
    let _locker = lock_deliveries(db, "true").await;
    assert_eq!(soon(server.store.retry_deliveries(None)).await.unwrap(), 0);
}

async fn a_lock_is_tried_less_often_the_longer_it_lasts(db: &Db) {
    let (server, hook) = (Server::start(db).await, Receiver::start(Holding));
    server.client.send(hook.with("done")).await.unwrap();
    hook.until_requests(1).await;
    let _locker = lock_deliveries(db, "true").await;
    let (before, started) = (server.store.stats().statements, Instant::now());
    hook.set(Up);
    pause(1000).await;
    let statements = u128::from(server.store.stats().statements - before);
    // Beside what an idle replica does, seven tries of four statements each.
    let searches = started.elapsed().as_millis() / 250 + 1;
    assert!(statements <= 12 * searches + 7 * 4, "{statements} in {searches} searches");
}

/// The senders' first reads alone keep the two connections busy for three times as long as a claim lasts.
async fn claims_are_renewed_while_senders_wait_for_connections(db: &Db) {
    let (first, hook) = (Server::start(db).await, Receiver::start(Down));
    for _ in 0..5 {
        let sends = (0..50).map(|_| first.client.send(hook.with("done")));
        futures::future::try_join_all(sends).await.unwrap();
    }
    first.stop().await;
    first.store.retry_deliveries(None).await.unwrap();

    let proxy = Proxy::start(&db.url).await;
    let store = StoreOptions::new().max_connections(4).connect(&proxy.url).await.unwrap();
    proxy.set_delay(100);
    let builder = ReplicaHandler::builder(Scripted, store.clone()).lease(Duration::from_secs(4));
    let _server = Server::serving(builder.push_notifications(unguarded()), store).await;
    let expiry = async || {
        db.number("SELECT coalesce(min(due_ms), 0) FROM a2a_outbox WHERE claim IS NOT NULL").await
    };
    eventually("the claims", async || expiry().await > 0).await;
    let first_expiry = expiry().await;
    eventually("a renewal", async || expiry().await > first_expiry).await;
    assert!(expiry().await < first_expiry + 4000, "the renewal came after the claims had expired");
}

/// An idle replica searches four times a second, with a few statements each time.
async fn assert_is_idle(server: &Server) {
    let (before, started) = (server.store.stats().statements, Instant::now());
    pause(1000).await;
    let statements = u128::from(server.store.stats().statements - before);
    let searches = started.elapsed().as_millis() / 250 + 1;
    assert!(statements <= 12 * searches, "{statements} in {searches} searches");
}

async fn a_delivery_that_stays_locked_is_not_polled_even_after_other_sends(db: &Db) {
    let (server, hook) = (Server::start(db).await, Receiver::start(Down));
    let id = server.client.send(hook.with("done")).await.unwrap().id;
    delivery_when(&server.store, &id, |it| it.tries > 0).await;
    let mut locker = lock_deliveries(db, "true").await;
    pause(3000).await;
    assert_is_idle(&server).await;

    let other = Receiver::start(Up);
    server.client.send(other.with("done")).await.unwrap();
    eventually("the other is sent", async || db.rows_in("a2a_outbox").await == 1).await;
    assert_is_idle(&server).await;

    hook.set(Up);
    sqlx::raw_sql("COMMIT").execute(&mut locker).await.unwrap();
    until_all_delivered(db).await;
    assert_eq!(hook.heard_without_copies(), whole_run(0));
}

async fn locked_deliveries_that_fall_due_one_by_one_are_not_polled(db: &Db) {
    let (first, hook) = (Server::start(db).await, Receiver::start(Down));
    let sends = (0..50).map(|_| first.client.send(hook.with("done")));
    futures::future::try_join_all(sends).await.unwrap();
    first.stop().await;
    db.execute(
        "UPDATE a2a_outbox d SET claim = NULL, due_ms = extract(epoch FROM now()) * 1000 \
         + 100 * (SELECT count(*) FROM a2a_outbox WHERE task_id < d.task_id)",
    )
    .await;
    let _locker = lock_deliveries(db, "true").await;

    let server = Server::start(db).await;
    pause(1000).await;
    assert_is_idle(&server).await;
}

/// A search reads 256 rows, oldest first.
async fn pages_of_locked_deliveries_are_not_polled_and_hold_up_no_other(db: &Db) {
    let (first, hook, other) =
        (Server::start(db).await, Receiver::start(Down), Receiver::start(Down));
    for _ in 0..6 {
        let sends = (0..50).map(|_| first.client.send(hook.with("done")));
        futures::future::try_join_all(sends).await.unwrap();
    }
    let free = first.client.send(other.with("done")).await.unwrap().id;
    first.stop().await;
    db.execute(&format!(
        "UPDATE a2a_outbox SET claim = NULL, due_ms = 1 + (task_id = '{free}')::int"
    ))
    .await;
    let mut locker = lock_deliveries(db, "due_ms = 1").await;
    hook.set(Up);
    other.set(Up);

    let server = Server::start(db).await;
    eventually("the other is sent", async || db.rows_in("a2a_outbox").await == 300).await;
    assert_eq!(other.heard_without_copies(), whole_run(0));
    pause(1500).await;
    assert_is_idle(&server).await;

    sqlx::raw_sql("COMMIT").execute(&mut locker).await.unwrap();
    until_all_delivered(db).await;
}
