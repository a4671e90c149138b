//! Work in proportion to the job. These count steps, rows and bytes, never time.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use a2a_server::{RequestHandler, TaskStore};
use a2a_sql_store::{ReplicaHandler, SqlTaskStore, StoreOptions, TaskQuery};
use serde_json::{Value, json};

use super::pooler::Pooler;
use super::*;
use crate::support::agent::Scripted;

on_both!(a_list_without_history_reads_none, a_page_ends_at_its_budget_and_the_next_goes_on);

async fn a_list_without_history_reads_none(db: &Db) {
    let store = db.store().await;
    store.create(working("t").with_history(&["first"])).await.unwrap();
    store.append_message("t", message("second")).await.unwrap();
    db.execute(
        "UPDATE a2a_task_bodies SET history = '?'; UPDATE a2a_task_changes SET history = '?'",
    )
    .await;
    assert!(store.list(&from_json(json!({}))).await.is_err());
    let listed = store.list(&from_json(json!({"historyLength": 0}))).await.unwrap();
    assert_eq!(listed.tasks, [working("t").with_history(&[])]);
}

async fn a_page_ends_at_its_budget_and_the_next_goes_on(db: &Db) {
    let store = db.store_with(StoreOptions::new().timeout(PATIENCE)).await;
    // Newest first. The budget is 32 MiB.
    for (age, (id, mebibytes)) in
        [("a", 33), ("b", 0), ("c", 17), ("d", 17)].into_iter().enumerate()
    {
        let task = completed(id).at(100 - age as i64).with_chunk(&"x".repeat(mebibytes << 20));
        store.put(task).await.unwrap();
    }
    let (mut pages, mut token) = (Vec::new(), Some(String::new()));
    while let Some(after) = token {
        let page = store.page(&TaskQuery::new().page_token(after)).await.unwrap();
        assert_eq!(page.total, 4);
        pages.push(ids(&page.items).concat());
        token = page.next_page_token;
    }
    assert_eq!(pages, ["a", "bc", "d"]);
    // What is not asked for does not count.
    let light = store.page(&TaskQuery::new().include_artifacts(false)).await.unwrap();
    assert_eq!((ids(&light.items).concat(), light.next_page_token), ("abcd".into(), None));
}

/// A store on SQLite, and a count that rises with every hundred steps of its statements.
async fn counting_steps(db: &Db) -> (SqlTaskStore, Arc<AtomicU64>) {
    let steps = Arc::new(AtomicU64::new(0));
    let counted = steps.clone();
    let pool = sqlx::sqlite::SqlitePoolOptions::new().after_connect(move |connection, _| {
        let counted = counted.clone();
        let count = move || counted.fetch_add(1, Relaxed) < u64::MAX;
        Box::pin(async move {
            connection.lock_handle().await?.set_progress_handler(100, count);
            Ok(())
        })
    });
    let pool = pool.connect(&format!("{}?mode=rwc", db.url)).await.unwrap();
    (StoreOptions::new().connect_sqlite_pool(pool).await.unwrap(), steps)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handlers_page_takes_no_more_steps_beside_other_agents_and_owners_tasks() {
    let db = Db::sqlite();
    let (store, steps) = counting_steps(&db).await;
    let (ann, bo) = (store.for_owner("ann").unwrap(), store.for_owner("bo").unwrap());
    let builder = |name| ReplicaHandler::builder(Scripted, store.clone()).agent_name(name);
    let handlers = [
        builder("own").build(),
        builder("own").owners(|_, _| Ok("ann".to_owned())).build(),
        builder("own").serve_all_owners().build(),
    ];
    // The least of several tries, since the handlers' chores are counted too.
    let steps_to_list = async |handler: &ReplicaHandler| {
        let mut least = u64::MAX;
        for _ in 0..5 {
            steps.store(0, Relaxed);
            handler.list_tasks(&Default::default(), from_json(json!({}))).await.unwrap();
            least = least.min(steps.load(Relaxed));
        }
        least
    };
    let mut costs = Vec::new();
    for (agent, count) in [("own", 60), ("other", 3000)] {
        for (n, handle) in [&store, &ann, &bo].into_iter().enumerate() {
            let newer = |id: i64| completed(&format!("{agent}-{n}-{id}")).at(count + id);
            put_all(handle, (0..count).map(newer)).await;
        }
        store.assign_agent(&TaskQuery::new(), agent, |_| {}).await.unwrap();
        for handler in &handlers {
            costs.push(steps_to_list(handler).await);
        }
    }
    let (alone, beside) = costs.split_at(handlers.len());
    assert!(alone.iter().zip(beside).all(|(a, b)| *a > 0 && *b < a * 3 / 2), "{costs:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn changing_metadata_takes_sqlite_few_more_steps_than_inserting_it() {
    let db = Db::sqlite();
    let (store, steps) = counting_steps(&db).await;
    let steps_to_set = async |value: &str| {
        let metadata = Value::from_iter((0..2000).map(|n| (n.to_string(), format!("{value}{n}"))));
        steps.store(0, Relaxed);
        store.put(working("t").with_metadata(metadata)).await.unwrap();
        steps.load(Relaxed)
    };
    let (inserting, changing) = (steps_to_set("old").await, steps_to_set("new").await);
    assert!(inserting > 0 && changing < 5 * inserting, "{changing} against {inserting}");
    assert_eq!(db.rows_in("a2a_task_labels WHERE value = 'new' || key").await, 2000);
    assert_eq!(db.rows_in("a2a_task_labels").await, 2000);
}

mod on_a_server {
    use super::*;

    on_postgres!(a_read_that_was_prepared_on_an_empty_table_does_not_scan_it);

    async fn a_read_that_was_prepared_on_an_empty_table_does_not_scan_it(db: &Db) {
        let options = || StoreOptions::new().max_connections(1);
        for way in ["direct", "pooler", "pool"] {
            let db = &db.sibling().await;
            db.store().await.close().await;
            for table in db.task_tables().await {
                db.execute(&format!("ALTER TABLE {table} SET (autovacuum_enabled = off)")).await;
            }
            db.execute("VACUUM ANALYZE").await;
            let pool = sqlx::postgres::PgPoolOptions::new().max_connections(1);
            let pool = pool.connect_lazy(&db.url).unwrap();
            let store = match way {
                "direct" => db.store_with(options()).await,
                "pooler" => Pooler::Ignoring.before(db).await.store_with(options()).await,
                _ => options().connect_postgres_pool(pool.clone()).await.unwrap(),
            };
            let read = async || {
                store.get("7").await.unwrap();
                store.page(&TaskQuery::new().context("7")).await.unwrap();
            };
            // Postgres settles on a plan after five runs.
            for _ in 0..8 {
                read().await;
            }
            let tasks = (0..500).map(|n| n.to_string()).map(|id| working(&id).in_context(&id));
            put_all(&store, tasks).await;
            read().await;

            // The one backend reports its counts in order, and the last of them as it ends.
            assert!(store.delete("7").await.unwrap());
            store.close().await;
            pool.close().await;
            let sum = |count| {
                format!(
                    "SELECT sum({count}) FROM pg_stat_user_tables WHERE relname LIKE 'a2a_task%'"
                )
            };
            eventually("the counts are in", async || db.number(&sum("n_tup_del")).await > 0).await;
            assert_eq!(db.number(&sum("seq_tup_read")).await, 0, "{way}");
        }
    }
}
