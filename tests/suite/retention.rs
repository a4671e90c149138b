//! Ages, the cap, pruning and the sweeper.

use std::time::Duration;

use a2a_server::{PushConfigStore, TaskStore};
use a2a_sql_store::{Error, Retention, SqlTaskStore, StoreOptions};
use futures::future::join_all;

use crate::support::*;

on_both!(
    a_damaged_task_stops_no_create_and_no_prune,
    ages_run_on_the_stores_clock_and_a_dry_run_removes_nothing,
    replicas_prune_together_and_leave_no_row,
    the_cap_evicts_the_task_that_ended_first,
    the_cap_holds_across_stores_that_race,
    a_lowered_cap_is_reached_by_pruning,
    the_sweeper_works_in_the_background_and_stops_with_the_store,
);

const HOUR: Duration = Duration::from_secs(3600);

async fn age_by_two_hours(db: &Db, condition: &str) {
    let (updated, ended) =
        ("updated_at = updated_at - 7200000000000", "ended_at = ended_at - 7200000000000");
    db.execute(&format!("UPDATE a2a_tasks SET {updated}, {ended} WHERE {condition}")).await;
}

async fn capped(db: &Db, tasks: u64) -> SqlTaskStore {
    db.store_with(StoreOptions::new().retention(Retention::new().max_tasks(tasks))).await
}

async fn ages_run_on_the_stores_clock_and_a_dry_run_removes_nothing(db: &Db) {
    let store = db.store().await;
    let future = 200_000_000_000;
    put_all(&store, [completed("old").at(future), working("old-idle").at(future)]).await;
    put_all(&store, [completed("new").at(0), working("new-idle").at(0)]).await;
    age_by_two_hours(db, "id LIKE 'old%'").await;
    store.append_message("old", message("an edit does not extend its life")).await.unwrap();

    let store = db.store().await;
    assert_eq!(store.prune(&Retention::new()).await.unwrap().total(), 0);
    let (ended, both) =
        (Retention::new().ended_for(HOUR), Retention::new().ended_for(HOUR).idle_for(HOUR));
    let dry = store.prune_dry_run(&both).await.unwrap();
    assert_eq!((dry.ended, dry.idle, db.rows_in("a2a_tasks").await), (1, 1, 4));

    assert_eq!(store.prune(&ended).await.unwrap().ended, 1);
    assert_eq!(ids(&all_tasks(&store).await), ["new", "new-idle", "old-idle"]);
    assert_eq!(store.prune(&both).await.unwrap().idle, 1);
    assert_eq!(ids(&all_tasks(&store).await), ["new", "new-idle"]);
}

async fn replicas_prune_together_and_leave_no_row(db: &Db) {
    let stores = [db.store().await, db.store().await, db.store().await];
    put_all(&stores[0], (0..700).map(|n| completed(&n.to_string()))).await;
    stores[0].push_configs().save(push_config("1", "c")).await.unwrap();
    stores[0].append_message("1", message("pending")).await.unwrap();

    let retention = Retention::new().ended_for(Duration::ZERO);
    let reports = join_all(stores.iter().map(|store| store.prune(&retention))).await;
    assert_eq!(reports.into_iter().map(|report| report.unwrap().ended).sum::<u64>(), 700);
    db.assert_no_task_rows().await;
    assert_verifies(&stores[0]).await;
}

async fn the_cap_evicts_the_task_that_ended_first(db: &Db) {
    let store = capped(db, 3).await;
    put_all(&store, ["a", "b", "c"].map(working)).await;
    let full = store.put(working("d")).await.unwrap_err();
    assert!(matches!(full, Error::Capacity { max_tasks: 3, .. }));
    assert_mentions(full, "idle_for");
    assert_mentions(store.create(working("d")).await.unwrap_err().message, "cap of 3");

    store.put(completed("c")).await.unwrap();
    store.put(completed("a")).await.unwrap();
    store.create(working("b")).await.unwrap_err();
    assert_eq!(ids(&all_tasks(&store).await), ["a", "b", "c"]);
    store.create(working("d")).await.unwrap();
    assert_eq!(ids(&all_tasks(&store).await), ["a", "b", "d"]);
}

async fn the_cap_holds_across_stores_that_race(db: &Db) {
    let stores = [capped(db, 20).await, capped(db, 20).await];
    let ended = (0..100).map(|n| stores[n % 2].put(completed(&format!("ended-{n}"))));
    assert!(join_all(ended).await.iter().all(Result::is_ok));
    assert_eq!(db.rows_in("a2a_tasks").await, 20);

    let active = join_all((0..60).map(|n| stores[n % 2].put(working(&n.to_string())))).await;
    let refused = active.iter().filter(|it| matches!(it, Err(Error::Capacity { .. }))).count();
    assert_eq!((refused, active.iter().flatten().count()), (40, 20));
    assert_eq!(db.rows_in("a2a_tasks WHERE state = 'working'").await, 20);
    assert_eq!(db.rows_in("a2a_tasks").await, 20);
}

async fn a_lowered_cap_is_reached_by_pruning(db: &Db) {
    let store = db.store().await;
    for task in [completed("c"), working("open"), completed("a"), completed("b")] {
        store.put(task).await.unwrap();
    }
    let cap = Retention::new().max_tasks(2);
    assert_eq!(store.prune_dry_run(&cap).await.unwrap(), store.prune(&cap).await.unwrap());
    assert_eq!(ids(&all_tasks(&store).await), ["b", "open"]);
}

async fn the_sweeper_works_in_the_background_and_stops_with_the_store(db: &Db) {
    let plain = db.store().await;
    let retention = Retention::new().ended_for(Duration::from_millis(20));
    for close in [true, false] {
        let sweeping = db.store_with(StoreOptions::new().retention(retention.clone())).await;
        plain.put(completed("t")).await.unwrap();
        eventually("it is swept", async || plain.get("t").await.unwrap().is_none()).await;
        if close {
            sweeping.close().await;
        } else {
            drop(sweeping);
        }
        pause(100).await;
        plain.put(completed("t")).await.unwrap();
        pause(200).await;
        assert!(plain.get("t").await.unwrap().is_some());
    }
}

async fn a_damaged_task_stops_no_create_and_no_prune(db: &Db) {
    let store = db.store_with(StoreOptions::new().retention(Retention::new().max_tasks(2))).await;
    store.put(completed("damaged")).await.unwrap();
    store.put(completed("evicted")).await.unwrap();
    db.execute("UPDATE a2a_tasks SET state = 'lost' WHERE id = 'damaged'").await;
    store.put(working("idle")).await.unwrap();

    let everything = Retention::new().ended_for(Duration::ZERO).idle_for(Duration::ZERO);
    let pruned = store.prune(&everything).await;
    assert!(matches!(pruned, Err(Error::Corrupt { id, .. }) if id == "damaged"));
    assert_eq!(db.texts("SELECT id FROM a2a_tasks").await, ["damaged"]);
}
