//! Single faults, each at a chosen moment. A call ends in its timeout, and the store recovers.

use std::time::Duration;

use a2a::error_code::INTERNAL_ERROR;
use a2a_server::{PushConfigStore, TaskStore};
use a2a_sql_store::{Error, ExportFormat, ImportOptions, SqlTaskStore, StoreOptions, TaskQuery};
use futures::FutureExt;
use rand::prelude::*;
use sqlx::Executor;
use sqlx::sqlite::{SqliteConnectOptions, SqlitePool};

use crate::support::proxy::{Mishap, Proxy, WRITE};
use crate::support::*;

on_both!(
    futures_dropped_at_random_points_harm_nothing,
    a_held_lock_fails_writes_in_time_and_then_passes
);

fn impatient() -> StoreOptions {
    StoreOptions::new().timeout(Duration::from_secs(3))
}

async fn futures_dropped_at_random_points_harm_nothing(db: &Db) {
    let store = db.store_with(StoreOptions::new().max_connections(1)).await;
    put_all(&store, ["kept", "hit"].map(working)).await;
    let steady = async {
        for n in 0..150 {
            assert_eq!(store.append_message("kept", message("m")).await.unwrap(), n + 2);
        }
    };
    let fickle = async {
        let (mut random, query) = (StdRng::seed_from_u64(setting("SEED", 1)), TaskQuery::new());
        for n in 0..300 {
            let mut call = match n % 6 {
                0 => store.append_message("hit", message(&n.to_string())).map(drop).boxed(),
                1 => store.modify("hit", |task| task.push_chunk("x")).map(drop).boxed(),
                2 => store.page(&query).map(drop).boxed(),
                3 => store.put(working(&n.to_string())).map(drop).boxed(),
                4 => store.export(ExportFormat::V1, Vec::new(), |_| {}).map(drop).boxed(),
                _ => store.health().map(drop).boxed(),
            };
            for _ in 0..random.random_range(1..4) {
                if futures::poll!(&mut call).is_ready() {
                    break;
                }
                pause(random.random_range(0..2)).await;
            }
        }
    };
    tokio::join!(steady, fickle);

    let version = store.append_message("hit", message("last")).await.unwrap();
    let hit = stored(&store, "hit").await;
    assert_eq!(version as usize, 1 + hit.message_ids().len() + hit.chunks().len());
    assert_verifies(&store).await;
}

async fn a_held_lock_fails_writes_in_time_and_then_passes(db: &Db) {
    let store = db.store_with(impatient()).await;
    store.put(working("t")).await.unwrap();
    let mut holder = db.connection().await;
    holder
        .execute(db.pick("BEGIN IMMEDIATE", "BEGIN; SELECT 1 FROM a2a_tasks FOR UPDATE"))
        .await
        .unwrap();
    let error = soon(store.put(completed("t"))).await.unwrap_err();
    assert!(error.is_transient());
    assert_mentions(&error, "lock");
    assert_eq!(stored(&store, "t").await, working("t"));

    holder.execute("ROLLBACK").await.unwrap();
    store.put(completed("t")).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sqlite_file_that_is_locked_against_readers_is_waited_for() {
    let (db, target) = (Db::sqlite(), SqlTaskStore::connect("sqlite::memory:").await.unwrap());
    // On this pool the file gets no write-ahead log, so one connection can shut out all others.
    let file = SqliteConnectOptions::new().filename(db.path("tasks.db")).create_if_missing(true);
    let pool = SqlitePool::connect_with(file.busy_timeout(Duration::ZERO)).await.unwrap();
    let store = StoreOptions::new().connect_sqlite_pool(pool).await.unwrap();
    store.put(working("t")).await.unwrap();

    let mut holder = db.connection().await;
    holder.execute("BEGIN EXCLUSIVE").await.unwrap();
    let (options, import) = (StoreOptions::new(), ImportOptions::new());
    let (imported, pending, exported, verified, status, released) = tokio::join!(
        target.import_database(&db.url, &import, |_| {}),
        options.pending_migrations(&db.url),
        store.export(ExportFormat::V1, Vec::new(), |_| {}),
        store.verify(|_| {}),
        store.status(),
        pause(1500).then(|()| holder.execute("ROLLBACK")),
    );
    released.unwrap();
    assert_eq!(imported.unwrap().created, 1);
    assert_eq!(pending.unwrap(), []);
    assert_eq!(exported.unwrap(), 1);
    assert_eq!(verified.unwrap().problems, []);
    assert_eq!(status.unwrap().format, 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_read_only_sqlite_file_serves_reads_and_refuses_writes() {
    let db = Db::sqlite();
    let writable = db.store().await;
    writable.put(working("t")).await.unwrap();
    writable.close().await;
    // Permissions would not stop root, so SQLite is told instead.
    let store = SqlTaskStore::connect(&format!("{}?mode=ro", db.url)).await.unwrap();
    assert_mentions(store.put(completed("t")).await.unwrap_err(), "readonly");
    assert_mentions(store.health().await.unwrap_err(), "readonly");
    assert_eq!(stored(&store, "t").await, working("t"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_that_is_not_a_database_is_refused_and_left_alone() {
    let (db, text) = (Db::sqlite(), "my notes\n".repeat(500));
    std::fs::write(db.path("tasks.db"), &text).unwrap();
    assert_mentions(SqlTaskStore::connect(&db.url).await.unwrap_err(), "not a database");
    assert_eq!(std::fs::read_to_string(db.path("tasks.db")).unwrap(), text);
}

mod on_a_server {
    use super::*;

    on_postgres!(
        a_write_whose_reply_is_lost_is_applied_once,
        a_silent_server_ends_every_call_in_time,
        dead_idle_connections_fail_no_call,
        a_dead_idle_connection_and_a_stale_cache_fail_no_write,
        a_statement_that_is_slow_gets_longer_the_next_time,
        a_read_only_server_serves_reads_and_says_that_nothing_was_written,
        a_locked_row_holds_up_only_its_own_task,
    );

    async fn a_write_whose_reply_is_lost_is_applied_once(db: &Db) {
        let proxy = Proxy::start(&db.url).await;
        let options = StoreOptions::new().attempt_timeout(Duration::from_secs(1));
        let store = options.connect(&proxy.url).await.unwrap();
        for mishap in [Mishap::CutRequest, Mishap::CutReply, Mishap::HangReply, Mishap::PanicReply]
        {
            let strike = |trigger| {
                assert!(proxy.has_struck());
                proxy.plan(mishap, trigger);
            };
            strike(WRITE);
            assert_eq!(store.create(working("t")).await.unwrap(), 1);
            strike(WRITE);
            assert_eq!(store.append_message("t", message("once")).await.unwrap(), 2);
            strike("COMMIT\0");
            store.push_configs().save(push_config("t", "c")).await.unwrap();
            strike("COMMIT\0");
            assert_eq!(store.cancel("t").await.unwrap().message_ids(), ["once"]);
            assert_eq!(store.record("t").await.unwrap().unwrap().stored.version, 3);
            strike(WRITE);
            assert!(store.delete("t").await.unwrap());
        }
        assert_eq!(store.stats().retries, 20);
        assert_verifies(&store).await;
    }

    async fn a_silent_server_ends_every_call_in_time(db: &Db) {
        let proxy = Proxy::start(&db.url).await;
        let options = impatient().attempt_timeout(Duration::from_secs(1));
        let store =
            options.connect_timeout(Duration::from_secs(2)).connect(&proxy.url).await.unwrap();
        store.put(working("t")).await.unwrap();
        proxy.set_down(true);
        let (write, modify) = (store.put(completed("t")), store.modify("t", |_| {}));
        // The write is in doubt only if it is the one to get the open connection.
        let others = async {
            eventually("the write is sent", async || store.stats().connections_in_use > 0).await;
            tokio::join!(modify, store.get("t"), store.health())
        };
        let (write, (modified, read, health)) = soon(async { tokio::join!(write, others) }).await;
        assert!(matches!(modified, Err(Error::Unavailable(_))), "{modified:?}");
        assert_mentions(modified.unwrap_err(), "gave up after 3s: ");
        assert_eq!(code(read.clone()), INTERNAL_ERROR);
        assert_eq!(read.unwrap_err().message, "The task store is unavailable; try again later");
        assert!(matches!(write, Err(Error::OutcomeUnknown { .. })), "{write:?}");
        let told = a2a::A2AError::from(write.unwrap_err()).message;
        assert_mentions(told, "read the task before trying again");
        assert!(matches!(health, Err(Error::Unavailable(_))));

        proxy.set_down(false);
        assert_eq!(store.put(completed("t")).await.unwrap(), 2);
        store.health().await.unwrap();
    }

    async fn dead_idle_connections_fail_no_call(db: &Db) {
        let store = db.store().await;
        store.put(working("t")).await.unwrap();
        for call in 0..4 {
            let _ = tokio::join!(store.get("t"), store.get("t"), store.put(working("t")));
            db.terminate_backends("a2a-sql-store").await;
            match call {
                0 => assert_eq!(stored(&store, "t").await, working("t")),
                1 => assert_eq!(store.put(working("t")).await.unwrap(), 4),
                2 => store.health().await.unwrap(),
                _ => assert_eq!(store.status().await.unwrap().format, 3),
            }
        }
    }

    async fn a_dead_idle_connection_and_a_stale_cache_fail_no_write(db: &Db) {
        let (store, other) = (db.store().await, db.store().await);
        store.put(working("t")).await.unwrap();
        for context in ["second", "third"] {
            other.put(working("t").in_context(context)).await.unwrap();
        }
        db.terminate_backends("a2a-sql-store").await;
        pause(1100).await;
        assert_eq!(store.append_message("t", message("m")).await.unwrap(), 4);
    }

    async fn a_statement_that_is_slow_gets_longer_the_next_time(db: &Db) {
        let proxy = Proxy::start(&db.url).await;
        let options = StoreOptions::new().attempt_timeout(Duration::from_millis(40));
        db.store().await;
        let store = loop {
            match options.clone().connect(&proxy.url).await {
                Err(error) if error.is_transient() => {}
                opened => break opened.unwrap(),
            }
        };
        proxy.set_delay(60);
        assert_eq!(store.put(working("t")).await.unwrap(), 1);
        assert_eq!(stored(&store, "t").await, working("t"));
    }

    async fn a_read_only_server_serves_reads_and_says_that_nothing_was_written(db: &Db) {
        db.store().await.put(working("t")).await.unwrap();
        let mut url = url::Url::parse(&db.url).unwrap();
        url.query_pairs_mut().append_pair("options[default_transaction_read_only]", "on");
        let store = impatient().connect(url.as_str()).await.unwrap();
        let error = store.put(working("new")).await.unwrap_err();
        assert!(matches!(error, Error::Unavailable(_)), "{error:?}");
        assert_mentions(error, "read-only");
        assert_eq!(stored(&store, "t").await, working("t"));
    }

    async fn a_locked_row_holds_up_only_its_own_task(db: &Db) {
        let store = db.store().await;
        store.put(working("locked")).await.unwrap();
        let mut holder = db.connection().await;
        holder.execute("BEGIN; SELECT 1 FROM a2a_tasks FOR UPDATE").await.unwrap();
        let others = async {
            put_all(&store, (0..20).map(|n| working(&n.to_string()))).await;
            holder.execute("ROLLBACK").await.unwrap();
        };
        assert_eq!(tokio::join!(store.put(completed("locked")), others).0.unwrap(), 2);
    }
}
