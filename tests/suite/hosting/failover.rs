//! A URL with several hosts, and commits that wait for a standby.

use std::time::Duration;

use a2a_server::{RequestHandler, TaskStore};
use a2a_sql_store::{ReplicaHandler, SqlTaskStore, StoreOptions};

use super::*;
use crate::support::agent::Scripted;
use crate::support::proxy::Proxy;
use crate::support::standby::Replicated;

on_postgres!(
    health_alone_finds_the_way_past_a_host_that_has_gone_silent,
    no_synchronous_commit_but_off_is_changed,
);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres: run scripts/test"]
async fn own_server_the_primary_is_found_again_after_a_failover() {
    let mut servers = Replicated::start().await;
    let (standby, primary) = (address(&servers.standby().url), address(&servers.primary().url));
    let url = |hosts: &str, wanted: &str| {
        url_with(&servers.db, hosts, &format!("target_session_attrs={wanted}"))
    };
    let both = format!("{standby},{primary}");
    let by_rights = SqlTaskStore::connect(&url(&both, "read-write")).await.unwrap();
    let by_role = SqlTaskStore::connect(&url(&both, "primary")).await.unwrap();
    by_rights.create(working("a")).await.unwrap();
    by_role.create(working("b")).await.unwrap();
    servers.until_caught_up().await;

    let by_default = SqlTaskStore::connect(&url_with(&servers.db, &both, "")).await.unwrap();
    by_default.health().await.unwrap();

    let refusal = SqlTaskStore::connect(&url(&standby, "read-write")).await.unwrap_err();
    assert_mentions(refusal, "read-only");
    let reader = SqlTaskStore::connect(&url(&format!("{primary},{standby}"), "standby")).await;
    let reader = reader.unwrap();
    assert_eq!(stored(&reader, "a").await, working("a"));
    assert_mentions(reader.health().await.unwrap_err(), "read-only");

    servers.fail_over().await;
    by_rights.update(completed("a")).await.unwrap();
    by_role.update(completed("b")).await.unwrap();
    assert_eq!(servers.db.rows_in("a2a_tasks WHERE state = 'completed'").await, 2);
}

/// A replica that is not ready gets no requests, so its checks are all that it runs.
async fn health_alone_finds_the_way_past_a_host_that_has_gone_silent(db: &Db) {
    let first = Proxy::start(&db.url).await;
    let hosts = format!("{},{}", address(&first.url), address(&db.url));
    let url = url_with(db, &hosts, "sslmode=disable&target_session_attrs=read-write");
    let options = StoreOptions::new().connect_timeout(Duration::from_secs(2));
    let store = options.connect(&url).await.unwrap();
    first.set_down(true);
    assert!(store.health().await.is_err());
    eventually("the store is healthy again", async || store.health().await.is_ok()).await;
}

async fn no_synchronous_commit_but_off_is_changed(db: &Db) {
    db.store().await.close().await;
    db.execute(
        "CREATE TABLE syncs (setting text); \
         CREATE FUNCTION record_sync() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN \
         INSERT INTO syncs VALUES (current_setting('synchronous_commit')); RETURN NULL; END $$",
    )
    .await;
    for table in db.tables().await {
        // A deferred trigger runs at the commit, which is when Postgres reads the setting.
        db.execute(&format!(
            "CREATE CONSTRAINT TRIGGER record_sync AFTER INSERT OR UPDATE OR DELETE ON {table} \
             INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION record_sync()"
        ))
        .await;
    }
    for setting in ["local", "remote_write", "remote_apply"] {
        set_default(db, &format!("synchronous_commit = {setting}")).await;
        let store = db.store().await;
        let handler = ReplicaHandler::new(Scripted, store.clone());
        handler.send_message(&Default::default(), wire::say("burst=2")).await.unwrap();
        handler.shutdown(PATIENCE).await;
        store.close().await;
        let used = "WITH used AS (DELETE FROM syncs RETURNING setting) SELECT DISTINCT * FROM used";
        assert_eq!(db.texts(used).await, [setting]);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres: run scripts/test"]
async fn own_server_a_cancelled_wait_for_the_standby_is_not_a_success() {
    let servers = Replicated::start().await;
    let db = servers.primary();
    let admin = db.store().await;
    // Only a privileged role sees how far the standbys are.
    let role = Role::granted(db, READ_AND_WRITE).await;
    let short = StoreOptions::new().timeout(Duration::from_secs(3));
    let stores = [db.store_with(short.clone()).await, role.db.store_with(short).await];
    put_all(&admin, ["edited0", "edited1", "deleted0", "deleted1"].map(working)).await;
    servers.make_synchronous().await;
    servers.cut_off_standby().await;

    // Once each store has seen a commit wait, the next are cancelled before they seem slow.
    let unaware = std::cell::Cell::new(stores.len());
    let cancel_waits = async {
        let mut canceller = db.connection().await;
        loop {
            let cancel = sqlx::query(
                "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep' \
                 AND datname = current_database() AND ($1 OR now() - query_start > '50 ms')",
            );
            cancel.bind(unaware.get() == 0).execute(&mut canceller).await.unwrap();
            pause(1).await;
        }
    };
    let write = async |(n, store): (usize, &SqlTaskStore)| {
        let (edited, deleted) = (format!("edited{n}"), format!("deleted{n}"));
        let is_created = store.put(working(&format!("new{n}"))).await.is_ok();
        unaware.set(unaware.get() - 1);
        [
            is_created,
            store.append_message(&edited, message("m")).await.is_ok(),
            store.delete(&deleted).await.is_ok(),
            store.health().await.is_ok(),
            // It finds nothing to delete, as the repeat of one that timed out would.
            store.erase(&a2a_sql_store::TaskQuery::new().context("none"), |_| {}).await.is_ok(),
        ]
    };
    let writes = futures::future::join_all(stores.iter().enumerate().map(write));
    let acknowledged = tokio::select! { all = writes => all, never = cancel_waits => never };

    // A commit that was only slow is acknowledged once the standby has it.
    let patient = role.db.store().await;
    let come_back = async {
        eventually("it waits", async || backends(db, "wait_event = 'SyncRep'").await > 0).await;
        servers.reconnect_standby().await;
    };
    let (written, ()) = tokio::join!(patient.put(working("last")), come_back);
    assert_eq!((acknowledged, written.unwrap()), (vec![[false; 5]; 2], 1));
    admin.put(working("after")).await.unwrap();
}

/// Whoever cancels a commit's wait may hit the next statement too.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres: run scripts/test"]
async fn own_server_a_cancelled_look_at_the_standbys_proves_nothing() {
    let servers = Replicated::start().await;
    let db = servers.primary();
    db.store().await.close().await;
    db.execute(
        "CREATE FUNCTION cancelled() RETURNS SETOF pg_catalog.pg_stat_replication LANGUAGE plpgsql \
         AS 'BEGIN RAISE query_canceled; END'; \
         CREATE SCHEMA shadow; CREATE VIEW shadow.pg_stat_replication AS SELECT * FROM cancelled()",
    )
    .await;
    let shadowed = format!("{}?options=-c%20search_path%3Dpublic,shadow,pg_catalog", db.url);
    let store =
        StoreOptions::new().timeout(Duration::from_secs(3)).connect(&shadowed).await.unwrap();
    servers.make_synchronous().await;
    servers.cut_off_standby().await;

    let cancel_waits = async {
        loop {
            db.execute(
                "SELECT pg_cancel_backend(pid) FROM pg_stat_activity \
                 WHERE wait_event = 'SyncRep' AND now() - query_start > '50 ms'",
            )
            .await;
            pause(10).await;
        }
    };
    let written = tokio::select! { written = store.put(working("t")) => written, never = cancel_waits => never };
    assert!(written.is_err(), "it was acknowledged, and no standby has it");
}
