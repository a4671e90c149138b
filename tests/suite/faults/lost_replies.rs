//! A connection that is cut around one write, for each way of telling whether it was committed.

use a2a_server::TaskStore;
use a2a_sql_store::{Error, ExportFormat, ImportOptions, SqlTaskStore, TaskQuery};

use crate::support::proxy::{Mishap, Proxy, WRITE};
use crate::support::*;

on_postgres!(
    an_import_that_never_arrived_is_not_taken_for_the_task_that_it_replaces,
    a_create_that_others_have_built_on_is_acknowledged,
    an_edit_that_others_have_built_on_is_applied_once,
    an_edit_that_a_restore_has_put_back_is_applied_once,
    a_signal_and_a_submission_are_stored_once,
    a_delete_is_not_acknowledged_for_a_task_that_was_only_replaced,
);

async fn through_a_proxy(db: &Db) -> (Proxy, SqlTaskStore, SqlTaskStore) {
    let (direct, proxy) = (db.store().await, Proxy::start(&db.url).await);
    let store = SqlTaskStore::connect(&proxy.url).await.unwrap();
    (proxy, store, direct)
}

/// Runs `meanwhile` between the mishap that befalls `write` and its retry.
async fn with_mishap<T>(
    proxy: &Proxy,
    mishap: Mishap,
    write: impl Future<Output = T>,
    meanwhile: impl Future<Output = ()>,
) -> T {
    let closed = proxy.close_to_new_connections().await;
    proxy.plan(mishap, WRITE);
    let between = async {
        eventually("the connection is cut", async || proxy.cuts() > closed.cuts).await;
        meanwhile.await;
        drop(closed);
    };
    tokio::join!(write, between).0
}

async fn replace(store: &SqlTaskStore, backup: &str) -> a2a_sql_store::Result<u64> {
    let options = ImportOptions::new().replace(true);
    store.import(backup.as_bytes(), &options, |_| {}).await.map(|report| report.replaced)
}

async fn an_import_that_never_arrived_is_not_taken_for_the_task_that_it_replaces(db: &Db) {
    let (proxy, store, direct) = through_a_proxy(db).await;
    direct.create(working("t")).await.unwrap();
    let backup = export(&direct, ExportFormat::Backup).await;
    direct.append_message("t", message("later")).await.unwrap();

    proxy.plan(Mishap::CutRequest, WRITE);
    let skipping = store.import(backup.as_bytes(), &ImportOptions::new(), |_| {}).await.unwrap();
    assert_eq!((skipping.created, skipping.skipped), (0, 1));
    proxy.plan(Mishap::CutRequest, WRITE);
    assert_eq!(replace(&store, &backup).await.unwrap(), 1);
    assert_eq!((proxy.cuts(), stored(&direct, "t").await), (2, working("t")));
}

async fn a_create_that_others_have_built_on_is_acknowledged(db: &Db) {
    let (proxy, store, direct) = through_a_proxy(db).await;
    store.create(working("prepares the statement")).await.unwrap();
    let build_on =
        async { assert_eq!(direct.append_message("t", message("other")).await.unwrap(), 2) };
    let created = with_mishap(&proxy, Mishap::CutReply, store.create(working("t")), build_on);
    assert_eq!(created.await.unwrap(), 1);
    assert_eq!(stored(&direct, "t").await.message_ids(), ["other"]);
}

async fn an_edit_that_others_have_built_on_is_applied_once(db: &Db) {
    let (proxy, store, direct) = through_a_proxy(db).await;
    for (id, mishap, expected) in [
        ("arrived", Mishap::CutReply, ["ours", "a", "b"]),
        ("did not", Mishap::CutRequest, ["a", "b", "ours"]),
    ] {
        store.create(working(id)).await.unwrap();
        let build_on = async {
            for text in ["a", "b"] {
                direct.append_message(id, message(text)).await.unwrap();
            }
        };
        let edit = store.append_message(id, message("ours"));
        with_mishap(&proxy, mishap, edit, build_on).await.unwrap();
        assert_eq!(stored(&direct, id).await.message_ids(), expected);
    }
}

async fn an_edit_that_a_restore_has_put_back_is_applied_once(db: &Db) {
    let (proxy, store, direct) = through_a_proxy(db).await;
    store.create(working("t")).await.unwrap();
    let restore = async {
        replace(&direct, &export(&direct, ExportFormat::Backup).await).await.unwrap();
    };
    let edit = store.append_message("t", message("ours"));
    assert_eq!(with_mishap(&proxy, Mishap::CutReply, edit, restore).await.unwrap(), 2);
    assert_eq!(stored(&direct, "t").await.message_ids(), ["ours"]);
}

async fn a_delete_is_not_acknowledged_for_a_task_that_was_only_replaced(db: &Db) {
    let (proxy, store, direct) = through_a_proxy(db).await;
    direct.create(completed("t")).await.unwrap();
    let backup = export(&direct, ExportFormat::Backup).await;
    direct.delete("t").await.unwrap();
    store.create(working("t")).await.unwrap();
    let restore = async { assert_eq!(replace(&direct, &backup).await.unwrap(), 1) };
    let deleted = with_mishap(&proxy, Mishap::CutRequest, store.delete("t"), restore).await;
    assert!(matches!(deleted, Err(Error::OutcomeUnknown { .. })), "{deleted:?}");
    assert_eq!(direct.count(&TaskQuery::new()).await.unwrap(), 1);
}

async fn a_signal_and_a_submission_are_stored_once(db: &Db) {
    let (proxy, store, direct) = through_a_proxy(db).await;
    let submit = store.submit(a2a_sql_store::Submission::text("hello"));
    let id = with_mishap(&proxy, Mishap::CutReply, submit, async {}).await.unwrap().id;

    // Another signal comes in between, so the task's revision no longer shows that the first was sent.
    let closed = proxy.close_to_new_connections().await;
    proxy.plan(Mishap::CutReply, "COMMIT\0");
    let between = async {
        eventually("the connection is cut", async || proxy.cuts() > closed.cuts).await;
        direct.signal(&id, "go", &2).await.unwrap();
        drop(closed);
    };
    assert!(tokio::join!(store.signal_once(&id, "go", &1, "key"), between).0.unwrap());
    assert_eq!((db.rows_in("a2a_tasks").await, db.rows_in("a2a_signals").await), (1, 2));
}
