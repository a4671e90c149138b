//! Limits on time, the store's and the server's.

use std::time::Duration;

use a2a_server::TaskStore;
use a2a_sql_store::{ExportFormat, SqlTaskStore, StoreOptions, TaskQuery};
use tokio::io::AsyncReadExt;

use super::pooler::{POOLERS, Pooler};
use super::*;

on_postgres!(
    a_statement_that_times_out_ends_on_the_server,
    a_statement_whose_caller_has_gone_ends_on_the_server,
    a_read_that_fails_to_begin_spoils_no_connection,
    an_export_outlasts_the_limit_on_idle_transactions,
);

const BLOCKED: &str = "wait_event_type = 'Lock'";

async fn a_statement_that_times_out_ends_on_the_server(db: &Db) {
    db.store().await.put(working("t")).await.unwrap();
    let second = Duration::from_secs(1);
    let options = || StoreOptions::new().attempt_timeout(second).timeout(3 * second);
    let pool = sqlx::PgPool::connect(&db.url).await.unwrap();
    let mut stores =
        vec![db.store_with(options()).await, options().connect_postgres_pool(pool).await.unwrap()];
    for pooler in POOLERS {
        stores.push(pooler.before(db).await.store_with(options()).await);
    }

    let lock = db.hold_open("LOCK a2a_tasks").await;
    let fail = async |store: &SqlTaskStore| {
        let (query, sink) = (TaskQuery::new(), tokio::io::sink());
        let (read, page, write, export) = tokio::join!(
            store.record("t"),
            store.page(&query),
            store.put(completed("t")),
            store.export(ExportFormat::V1, sink, |_| {}),
        );
        for error in [read.unwrap_err(), page.unwrap_err(), write.unwrap_err(), export.unwrap_err()]
        {
            assert!(error.is_transient(), "{error:?}");
        }
    };
    soon(futures::future::join_all(stores.iter().map(fail))).await;
    eventually("no backend waits any more", async || backends(db, BLOCKED).await == 0).await;

    drop(lock);
    for store in &stores {
        assert_eq!(stored(store, "t").await, working("t"));
    }
}

async fn a_statement_whose_caller_has_gone_ends_on_the_server(db: &Db) {
    let ages = 10 * PATIENCE;
    let store = db.store_with(StoreOptions::new().attempt_timeout(ages).timeout(ages)).await;
    let _lock = db.hold_open("LOCK a2a_tasks").await;
    tokio::select! {
        read = store.record("t") => panic!("it passed the lock: {read:?}"),
        () = eventually("the read waits", async || backends(db, BLOCKED).await == 1) => {}
    }
    eventually("it waits no more", async || backends(db, BLOCKED).await == 0).await;
}

/// Behind a pooler each read is a transaction.
async fn a_read_that_fails_to_begin_spoils_no_connection(db: &Db) {
    db.store().await.create(working("t")).await.unwrap();
    let store = Pooler::Garbling.before(db).await.store().await;
    let mut failures = 0;
    for _ in 0..30 {
        failures += usize::from(store.get("t").await.is_err());
    }
    assert_eq!(failures, 1);
}

async fn an_export_outlasts_the_limit_on_idle_transactions(db: &Db) {
    put_all(&db.store().await, (0..300).map(|n| completed(&n.to_string()))).await;
    set_default(db, "idle_in_transaction_session_timeout = '500ms'").await;
    let (store, (output, mut input)) = (db.store().await, tokio::io::duplex(16));
    let read_slowly = async {
        let mut text = vec![input.read_u8().await.unwrap()];
        pause(1500).await;
        input.read_to_end(&mut text).await.unwrap();
        json_lines(std::str::from_utf8(&text).unwrap()).len()
    };
    let (written, read) = tokio::join!(store.export(ExportFormat::V1, output, |_| {}), read_slowly);
    assert_eq!((written.unwrap(), read), (300, 300));
}
