//! The ways that a database comes to have the schema.

use std::path::Path;

use a2a_sql_store::{Error, Migration, SqlTaskStore, StoreOptions};
use sqlx::migrate::Migrator;

use crate::support::child::{Child, Role, run_together};
use crate::support::*;

on_both!(
    eight_processes_migrate_an_empty_database_at_once,
    the_embedded_migrations_are_the_files,
    sqlx_migrate_gives_the_same_schema_before_or_after_connect,
    the_applications_own_migrations_run_before_and_after_ours,
    our_files_can_be_copied_among_the_applications,
    running_a_file_again_undoes_no_later_change,
    a_missing_schema_is_refused_when_migration_is_off,
    a_newer_format_opens_only_while_it_is_compatible,
    a_migration_that_fails_half_way_leaves_nothing,
    a_process_killed_while_migrating_leaves_all_or_nothing,
);

fn our_folder(db: &Db) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("migrations").join(db.pick("sqlite", "postgres"))
}

fn our_files(db: &Db) -> Vec<std::path::PathBuf> {
    let mut files: Vec<_> =
        our_folder(db).read_dir().unwrap().map(|it| it.unwrap().path()).collect();
    files.sort();
    files
}

/// What `sqlx migrate run` does.
async fn sqlx_migrate(db: &Db, folder: &Path, ledger: &'static str) {
    let mut migrator = Migrator::new(folder).await.unwrap();
    migrator.dangerous_set_table_name(ledger).run(&mut db.connection().await).await.unwrap();
}

/// Everything of ours but the ledger.
async fn schema(db: &Db) -> Vec<String> {
    let mut objects = db
        .texts(db.pick(
            "SELECT sql FROM sqlite_schema WHERE name LIKE 'a2a%'",
            "SELECT indexdef FROM pg_indexes WHERE indexname LIKE 'a2a%' \
             UNION ALL SELECT pg_get_functiondef(oid) FROM pg_proc WHERE proname LIKE 'a2a%' \
             UNION ALL SELECT concat_ws(' ', table_name, column_name, data_type, collation_name) \
             FROM information_schema.columns WHERE table_name LIKE 'a2a%'",
        ))
        .await;
    objects.retain(|object| !object.contains("a2a_migrations"));
    objects.sort();
    objects
}

async fn assert_usable(store: SqlTaskStore) {
    let id = uuid::Uuid::new_v4().to_string();
    store.put(working(&id)).await.unwrap();
    store.cancel(&id).await.unwrap();
    assert!(store.delete(&id).await.unwrap());
    assert_verifies(&store).await;
}

async fn eight_processes_migrate_an_empty_database_at_once(db: &Db) {
    run_together((0..8).map(|_| Role::Opener { url: db.url.clone() })).await;
    assert_eq!(db.rows_in("a2a_migrations").await as usize, our_files(db).len());
}

async fn the_embedded_migrations_are_the_files(db: &Db) {
    let files = Migrator::new(our_folder(db)).await.unwrap();
    let files: Vec<_> =
        files.iter().map(|it| (it.version, &*it.description, it.sql.as_str())).collect();
    let all = Migration::all(&db.url).unwrap();
    assert_eq!(Vec::from_iter(all.iter().map(|it| (it.version, it.description, it.sql))), files);

    assert_eq!(StoreOptions::new().pending_migrations(&db.url).await.unwrap(), all);
    assert!(!db.path("tasks.db").exists());
    db.store().await;
    assert_eq!(StoreOptions::new().pending_migrations(&db.url).await.unwrap(), []);
}

async fn sqlx_migrate_gives_the_same_schema_before_or_after_connect(db: &Db) {
    db.store().await.put(working("kept")).await.unwrap();
    let expected = schema(db).await;
    for ledger in ["a2a_migrations", "_sqlx_migrations"] {
        sqlx_migrate(db, &our_folder(db), ledger).await;
        assert_eq!(schema(db).await, expected);
        assert_eq!(ids(&all_tasks(&db.store().await).await), ["kept"]);

        let fresh = db.sibling().await;
        sqlx_migrate(&fresh, &our_folder(db), ledger).await;
        assert_eq!(schema(&fresh).await, expected);
        assert_usable(fresh.store_with(StoreOptions::new().migrate(false)).await).await;
        assert_usable(fresh.store().await).await;
    }
}

fn add_application_migration(db: &Db, version: u64) -> std::path::PathBuf {
    let folder = db.path("migrations");
    std::fs::create_dir_all(&folder).unwrap();
    let sql = format!("CREATE TABLE users_{version} (name TEXT)");
    std::fs::write(folder.join(format!("{version}_users.sql")), sql).unwrap();
    folder
}

async fn the_applications_own_migrations_run_before_and_after_ours(db: &Db) {
    for version in 1..=2 {
        sqlx_migrate(db, &add_application_migration(db, version), "_sqlx_migrations").await;
        assert_usable(db.store().await).await;
    }
    assert_eq!(db.rows_in("_sqlx_migrations").await, 2);
}

async fn our_files_can_be_copied_among_the_applications(db: &Db) {
    let folder = add_application_migration(db, 1);
    for (n, file) in our_files(db).iter().enumerate() {
        std::fs::copy(file, folder.join(format!("{}_tasks.sql", n + 2))).unwrap();
    }
    for version in [100, 101] {
        sqlx_migrate(db, &add_application_migration(db, version), "_sqlx_migrations").await;
        assert_usable(db.store().await).await;
    }
}

async fn running_a_file_again_undoes_no_later_change(db: &Db) {
    db.store().await;
    db.execute("DROP VIEW a2a_finished_tasks; CREATE VIEW a2a_finished_tasks AS SELECT 1 AS later")
        .await;
    let changed = schema(db).await;
    sqlx_migrate(db, &our_folder(db), "_sqlx_migrations").await;
    assert_eq!(schema(db).await, changed);
}

async fn a_missing_schema_is_refused_when_migration_is_off(db: &Db) {
    for _ in ["no file", "no tables"] {
        let error = StoreOptions::new().migrate(false).connect(&db.url).await.unwrap_err();
        assert!(matches!(error, Error::Schema(_)), "{error:?}");
        assert_mentions(error, "a2a-store migrate");
        db.execute("CREATE TABLE IF NOT EXISTS unrelated (x TEXT)").await;
    }
}

async fn a_newer_format_opens_only_while_it_is_compatible(db: &Db) {
    let running = db.store().await;
    db.execute("INSERT INTO a2a_format VALUES (1001, 1); ALTER TABLE a2a_format ADD note TEXT")
        .await;
    assert_usable(db.store().await).await;

    db.execute("INSERT INTO a2a_format VALUES (1002, 1002, 'breaking')").await;
    assert_mentions(SqlTaskStore::connect(&db.url).await.unwrap_err(), "upgrade a2a-sql-store");
    assert!(matches!(running.health().await, Err(Error::Schema(_))));
}

async fn a_migration_that_fails_half_way_leaves_nothing(db: &Db) {
    db.execute("CREATE TABLE a2a_task_labels (in_the_way TEXT)").await;
    let before = schema(db).await;
    assert_mentions(SqlTaskStore::connect(&db.url).await.unwrap_err(), "rolled back");
    assert_eq!(schema(db).await, before);
    db.execute("DROP TABLE a2a_task_labels").await;
    assert_usable(db.store().await).await;
}

async fn a_process_killed_while_migrating_leaves_all_or_nothing(db: &Db) {
    db.store().await;
    let whole = schema(db).await;
    for delay in [2, 4, 6, 9, 13, 20, 30, 45, 70] {
        let fresh = db.sibling().await;
        let mut child = Child::start(Role::Opener { url: fresh.url.clone() });
        child.wait_for("ready").await;
        child.order("go").await;
        pause(delay).await;
        child.kill().await;
        let left = schema(&fresh).await;
        assert!(left.is_empty() || left == whole, "{left:?}");
        assert_usable(fresh.store().await).await;
    }
}

mod on_a_server {
    use super::*;

    on_postgres!(a_role_without_ddl_rights_uses_a_migrated_database);

    async fn a_role_without_ddl_rights_uses_a_migrated_database(db: &Db) {
        let role = format!("a2a_test_{}", uuid::Uuid::new_v4().simple());
        db.execute(&format!(
            "CREATE ROLE {role} LOGIN PASSWORD 'p'; REVOKE CREATE ON SCHEMA public FROM PUBLIC"
        ))
        .await;
        let mut url = url::Url::parse(&db.url).unwrap();
        url.set_username(&role).unwrap();
        url.set_password(Some("p")).unwrap();
        assert_mentions(SqlTaskStore::connect(url.as_str()).await.unwrap_err(), "as one that may");

        db.store().await;
        let rights = "SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public";
        db.execute(&format!("GRANT {rights} TO {role}")).await;
        assert_usable(SqlTaskStore::connect(url.as_str()).await.unwrap()).await;
        db.execute(&format!("DROP OWNED BY {role}; DROP ROLE {role}")).await;
    }
}
