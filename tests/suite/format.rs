//! What a release stored, every later release opens whole. Nothing in `tests/fixtures/format-*`
//! may change.

use a2a_sql_store::{
    ExportFormat, ImportOptions, Migration, SqlTaskStore, StoreOptions, TaskQuery,
};

use crate::support::*;

on_both!(
    released_migrations_are_unchanged,
    a_format_1_database_opens_whole,
    a_format_1_backup_restores_whole,
);

async fn released_migrations_are_unchanged(db: &Db) {
    db.restore("format-1/database").await;
    let hex = db.pick("lower(hex(checksum))", "encode(checksum, 'hex')");
    let released = db.texts(&format!("SELECT {hex} FROM a2a_migrations ORDER BY version")).await;
    assert!(!released.is_empty());
    for (migration, released) in Migration::all(&db.url).unwrap().iter().zip(released) {
        let (sql, kind) =
            (sqlx::SqlStr::from_static(migration.sql), sqlx::migrate::MigrationType::Simple);
        let checksum = sqlx::migrate::Migration::new(0, "".into(), kind, sql, false).checksum;
        let checksum: String = checksum.iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(checksum, released, "add a migration; do not edit {}", migration.version);
    }
}

async fn open(db: &Db) -> SqlTaskStore {
    let options = StoreOptions::new();
    #[cfg(feature = "encryption")]
    let options = options.keys(a2a_sql_store::KeyRing::new("fixture", [7; 32]).unwrap());
    db.store_with(options).await
}

async fn assert_whole(store: &SqlTaskStore, backup: &str) {
    assert_eq!(export(store, ExportFormat::Backup).await, backup);
    assert_verifies(store).await;
    assert_eq!(store.count(&TaskQuery::new().owner("ann")).await.unwrap(), 2);
    assert_eq!(
        ids(&matching(store, TaskQuery::new().metadata("adapterId", "mail")).await),
        ["ended"]
    );
    assert_eq!(
        store.push_configs().for_task("ended").await.unwrap(),
        [push_config("ended", "plain")]
    );
    #[cfg(feature = "encryption")]
    assert_eq!(
        store.push_configs().for_task("streaming").await.unwrap(),
        [push_config("streaming", "sealed")]
    );

    let mut streaming = stored(store, "streaming").await;
    assert_eq!(streaming.chunks(), ["one", "two", "three"]);
    streaming.status = store.cancel("streaming").await.unwrap().status;
    assert_eq!(stored(store, "streaming").await, streaming);
    assert_verifies(store).await;
}

async fn a_format_1_database_opens_whole(db: &Db) {
    db.restore("format-1/database").await;
    assert!(db.rows_in("a2a_task_changes WHERE task_id = 'streaming'").await > 0);
    let store = open(db).await;
    assert_eq!(store.status().await.unwrap().expired_leases, 1);
    let page = store.page(&TaskQuery::new().page_token(fixture_text("format-1/page-token"))).await;
    assert_eq!(ids(&page.unwrap().items), ["waiting", "bare"]);
    let backup = db.pick("format-1/sqlite.backup", "format-1/postgres.backup");
    assert_whole(&store, &fixture_text(backup)).await;
}

async fn a_format_1_backup_restores_whole(db: &Db) {
    // Without keys: a store that has them encrypts the plain config as it imports it.
    let (store, backup) = (db.store().await, fixture_text("format-1/sqlite.backup"));
    let report = store.import(backup.as_bytes(), &ImportOptions::new(), |_| {}).await.unwrap();
    assert_eq!((report.created, report.problem_count), (4, 0));
    assert_whole(&open(db).await, &backup).await;
}
