//! Deliveries that are owed or given up: listing them, sending them again, and keeping their tasks.

use std::time::Duration;

use a2a_sql_store::{Retention, StoreOptions};
use futures::TryStreamExt;

use super::receiver::Behaviour::*;
use super::receiver::*;
use super::*;
use crate::support::wire::*;

on_both!(
    a_delivery_that_is_given_up_is_kept_listed_and_sent_again,
    a_later_status_starts_a_given_up_delivery_again,
    an_owner_lists_and_retries_only_their_own,
    status_and_stats_show_the_backlog_and_its_age,
    a_try_from_outside_never_gives_a_delivery_up,
    retention_keeps_a_task_while_its_ending_is_owed,
    the_cap_neither_evicts_an_owed_task_nor_refuses_a_new_one_for_it,
);

fn retrying_for(milliseconds: u64) -> WebhookOptions {
    WebhookOptions::new().retry_for(Duration::from_millis(milliseconds))
}

async fn owed(store: &SqlTaskStore) -> Vec<Delivery> {
    store.owed_deliveries().try_collect().await.unwrap()
}

async fn a_delivery_that_is_given_up_is_kept_listed_and_sent_again(db: &Db) {
    let (server, hook) = (Server::with(db, retrying_for(1200)).await, Receiver::start(Holding));
    let id = server.client.send(hook.with("burst=2")).await.unwrap().id;
    hook.set(Down);
    let delivery = given_up(&server.store, &id).await;
    assert_eq!((delivery.sent_version, delivery.task_version, delivery.next_try_at), (1, 5, None));
    assert!((2..=3).contains(&delivery.tries), "{delivery:?}");
    assert_eq!(delivery.tries, hook.requests() as u64);
    let failing = delivery.last_try_at.unwrap() - delivery.first_try_at.unwrap();
    assert!(failing.whole_milliseconds() >= 1200, "{delivery:?}");
    assert_eq!(owed(&server.store).await, [delivery]);
    let backlog = server.store.status().await.unwrap().webhooks;
    assert_eq!((backlog.owed, backlog.given_up, backlog.age_ms), (0, 1, 0));

    hook.set(Up);
    assert_eq!(server.store.retry_deliveries(Some("another")).await.unwrap(), 0);
    assert_eq!(server.store.retry_deliveries(None).await.unwrap(), 1);
    until_all_delivered(db).await;
    assert_eq!(hook.heard(), whole_run(2));
}

async fn a_later_status_starts_a_given_up_delivery_again(db: &Db) {
    let (server, hook) = (Server::with(db, retrying_for(0)).await, Receiver::start(Down));
    let id = server.client.send(hook.with("ask")).await.unwrap().id;
    given_up(&server.store, &id).await;
    hook.set(Up);
    server.store.cancel(&id).await.unwrap();
    until_all_delivered(db).await;
    assert_eq!(hook.heard(), "working inputrequired canceled");
}

async fn an_owner_lists_and_retries_only_their_own(db: &Db) {
    let server = Server::built(db, |it| with_owners(it).webhooks(retrying_for(0))).await;
    let (hook, mut tasks) = (Receiver::start(Down), Vec::new());
    for name in ["ann", "bo"] {
        let id = Client::new(&server.url, Some(name)).send(hook.with("done")).await.unwrap().id;
        tasks.push(given_up(&server.store, &id).await);
    }
    let (ann, bos_id) = (server.store.for_owner("ann").unwrap(), &tasks[1].task_id);
    assert_eq!((owed(&server.store).await, owed(&ann).await), (tasks.clone(), tasks[..1].into()));
    assert_eq!(ann.deliveries(bos_id).await.unwrap(), []);

    hook.set(Up);
    assert_eq!(ann.deliver(bos_id, &unguarded(), WebhookOptions::new()).await.unwrap(), []);
    assert_eq!(ann.retry_deliveries(Some(bos_id)).await.unwrap(), 0);
    assert_eq!(ann.retry_deliveries(None).await.unwrap(), 1);
    eventually("only Bo's is left", async || owed(&server.store).await == tasks[1..]).await;
    assert_eq!(hook.heard(), whole_run(0));
}

async fn status_and_stats_show_the_backlog_and_its_age(db: &Db) {
    let (server, hook) = (Server::start(db).await, Receiver::start(Down));
    for _ in 0..2 {
        server.client.send(hook.with("done")).await.unwrap();
    }
    eventually("the stats show it", async || {
        let backlog = server.store.stats().webhooks;
        backlog.owed == 2 && backlog.age_ms >= 500
    })
    .await;
    let backlog = db.store().await.status().await.unwrap().webhooks;
    assert!((backlog.owed, backlog.given_up) == (2, 0) && backlog.age_ms >= 500, "{backlog:?}");
    hook.set(Up);
    eventually("it is gone", async || server.store.stats().webhooks == Default::default()).await;
}

/// The caller's address guard and its patience may not be those of the replicas.
async fn a_try_from_outside_never_gives_a_delivery_up(db: &Db) {
    let (server, hook) = (Server::start(db).await, Receiver::start(Down));
    let id = server.client.send(hook.with("burst=1")).await.unwrap().id;
    server.stop().await;
    for sender in [Default::default(), unguarded()] {
        let left = server.store.deliver(&id, &sender, retrying_for(0)).await.unwrap();
        assert_eq!(Vec::from_iter(left.iter().map(|it| it.state)), [DeliveryState::Waiting]);
    }
    hook.set(Up);
    assert_eq!(server.store.deliver(&id, &unguarded(), retrying_for(0)).await.unwrap(), []);
    assert_eq!((hook.heard(), db.rows_in("a2a_outbox").await), (whole_run(1), 0));
}

async fn retention_keeps_a_task_while_its_ending_is_owed(db: &Db) {
    let server = Server::with(db, retrying_for(0)).await;
    let (waiting, hopeless) = (Receiver::start(Holding), Receiver::start(Down));
    let kept = server.client.send(waiting.with("done")).await.unwrap().id;
    let (store, all) = (&server.store, Retention::new().ended_for(Duration::ZERO));
    for retention in [&all, &Retention::new().max_tasks(0)] {
        given_up(store, &server.client.send(hopeless.with("done")).await.unwrap().id).await;
        assert_eq!(store.prune_dry_run(retention).await.unwrap().total(), 1);
        assert_eq!(store.prune(retention).await.unwrap().total(), 1);
        assert_eq!(ids(&all_tasks(store).await), [&kept]);
    }
    waiting.set(Up);
    until_all_delivered(db).await;
    assert_eq!((waiting.heard(), store.prune(&all).await.unwrap().ended), (whole_run(0), 1));
    db.assert_no_task_rows().await;
}

async fn the_cap_neither_evicts_an_owed_task_nor_refuses_a_new_one_for_it(db: &Db) {
    let store = db.store_with(StoreOptions::new().retention(Retention::new().max_tasks(2))).await;
    let builder = ReplicaHandler::builder(Scripted, store.clone()).push_notifications(unguarded());
    let (server, hook) = (Server::serving(builder, store).await, Receiver::start(Holding));
    for _ in 0..4 {
        server.client.send(hook.with("done")).await.unwrap();
    }
    assert_eq!(db.rows_in("a2a_tasks").await, 4);
    hook.set(Up);
    until_all_delivered(db).await;
    assert_eq!(hook.heard().matches("completed").count(), 4);
    server.client.send(say("done")).await.unwrap();
    assert_eq!(db.rows_in("a2a_tasks").await, 2);
}
