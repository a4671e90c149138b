//! `health` passes only where a write would commit, and spans say where it went.

use std::sync::Mutex;
use std::time::Duration;

use a2a_server::TaskStore;
use a2a_sql_store::StoreOptions;
use tracing::Dispatch;
use tracing::instrument::WithSubscriber;
use tracing_subscriber::fmt::format::FmtSpan;

use super::*;

on_both!(a_check_changes_nothing, a_span_names_the_server_and_the_namespace);

async fn a_check_changes_nothing(db: &Db) {
    let store = db.store().await;
    store.health().await.unwrap();
    db.assert_no_task_rows().await;
    assert_eq!(db.rows_in("a2a_task_counts").await, 0);
}

async fn a_span_names_the_server_and_the_namespace(db: &Db) {
    let store =
        db.store_with(db.pick(StoreOptions::new(), StoreOptions::new().schema("agents"))).await;
    let file = Mutex::new(std::fs::File::create(db.path("log")).unwrap());
    // SQLite's thread can keep a span open after the call has returned, so log its start.
    let log = tracing_subscriber::fmt().with_ansi(false).with_span_events(FmtSpan::NEW);
    // With only one subscriber, `tracing` lets another test's thread switch a span off for all.
    let _second = Dispatch::new(tracing_subscriber::registry());
    store.health().with_subscriber(log.with_writer(file).finish()).await.unwrap();

    let expected = if db.is_postgres() {
        let name = &db.texts("SELECT current_database()::text").await[0];
        let server = address(&db.url).replace(':', "\" server.port=");
        format!("db.namespace=\"{name}|agents\" server.address=\"{server} db.collection")
    } else {
        format!("db.namespace={:?} db.collection", db.path("tasks.db"))
    };
    assert_mentions(std::fs::read_to_string(db.path("log")).unwrap(), &expected);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres: run scripts/test"]
async fn own_server_nothing_passes_while_the_synchronous_standby_is_away() {
    let (server, second) = (OwnServer::new(""), Duration::from_secs(1));
    server.db.store().await.close().await;
    let options = StoreOptions::new().connect_timeout(2 * second);
    let store = server.db.store_with(options.attempt_timeout(second).timeout(3 * second)).await;
    configure(&server.db, "synchronous_standby_names", "away").await;

    eventually("the check fails", async || store.health().await.is_err()).await;
    for _ in 0..2 {
        store.health().await.unwrap_err();
    }
    assert_eq!(backends(&server.db, "wait_event = 'SyncRep'").await, 1);
    // A timeout that cancelled the wait would make the commit report success.
    assert!(store.put(working("t")).await.unwrap_err().is_transient());

    configure(&server.db, "synchronous_standby_names", "").await;
    eventually("the check passes", async || store.health().await.is_ok()).await;
}

mod on_a_server {
    use super::*;

    on_postgres!(a_check_fails_without_an_apply_function, a_check_needs_the_rights_of_a_write);

    async fn a_check_fails_without_an_apply_function(db: &Db) {
        db.store().await.close().await;
        let role = Role::granted(db, READ_AND_WRITE).await;
        let store = role.db.store().await;
        db.execute("REVOKE EXECUTE ON FUNCTION a2a_apply_v3 FROM PUBLIC").await;
        assert_mentions(store.health().await.unwrap_err(), "a2a_apply_v3");
        db.execute("GRANT EXECUTE ON FUNCTION a2a_apply_v3 TO PUBLIC").await;
        store.health().await.unwrap();

        db.execute("ALTER FUNCTION a2a_apply_v3 RENAME TO gone").await;
        assert_mentions(store.health().await.unwrap_err(), "a2a_apply_v3");
    }

    async fn a_check_needs_the_rights_of_a_write(db: &Db) {
        db.store().await.close().await;
        let role = Role::granted(db, READ_AND_WRITE).await;
        let (store, mut needed, mut overlooked) = (role.db.store().await, 0, Vec::new());
        for table in db.tables().await.iter().filter(|table| table.starts_with("a2a_task")) {
            for right in ["SELECT", "INSERT", "UPDATE", "DELETE"] {
                let right = format!("{right} ON {table}");
                db.execute(&format!("REVOKE {right} FROM {}", role.name)).await;
                let life = async {
                    store.create(working(&right)).await?;
                    store.update(working(&right).with_chunk("x")).await?;
                    store.update(completed(&right)).await
                };
                if life.await.is_err() {
                    needed += 1;
                    overlooked.extend(store.health().await.map(|()| right.clone()));
                }
                db.execute(&format!("GRANT {right} TO {}", role.name)).await;
            }
        }
        assert!(needed > 0 && overlooked.is_empty(), "{overlooked:?}");
        store.health().await.unwrap();
    }
}
