//! The ways that a database comes to have the schema.

use std::path::Path;
use std::time::Duration;

use a2a_sql_store::{Error, Migration, SqlTaskStore, StoreOptions};
use sqlx::AssertSqlSafe;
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
    a_migration_may_work_for_longer_than_the_timeout,
    a_migration_waits_for_a_lock_only_until_the_timeout,
);

pub fn our_folder(db: &Db) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("migrations").join(db.pick("sqlite", "postgres"))
}

fn our_files(db: &Db) -> Vec<std::path::PathBuf> {
    let mut files: Vec<_> =
        our_folder(db).read_dir().unwrap().map(|it| it.unwrap().path()).collect();
    files.sort();
    files
}

/// What `sqlx migrate run` does.
pub async fn sqlx_migrate(db: &Db, folder: &Path, ledger: &'static str) {
    let mut migrator = Migrator::new(folder).await.unwrap();
    migrator.dangerous_set_table_name(ledger).run(&mut db.connection().await).await.unwrap();
}

/// Everything of ours but the ledger.
pub async fn schema(db: &Db) -> Vec<String> {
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
    // It has the name of an index that comes late in the migration.
    db.execute("CREATE TABLE a2a_task_labels_by_value (in_the_way TEXT)").await;
    let before = schema(db).await;
    assert_mentions(SqlTaskStore::connect(&db.url).await.unwrap_err(), "rolled back");
    assert_eq!(schema(db).await, before);
    db.execute("DROP TABLE a2a_task_labels_by_value").await;
    assert_usable(db.store().await).await;
}

/// Kills a process whose pending migrations have all run, as it enters the last in the ledger.
pub async fn kill_before_the_last_migration_is_recorded(db: &Db) {
    let last = Migration::all(&db.url).unwrap().last().unwrap().version;
    let start = async || {
        let mut child = Child::start(Role::Opener { url: db.url.clone() });
        child.order("go").await;
        child
    };
    if db.is_postgres() {
        // The child's entry waits for this uncommitted one, which has the same key.
        let mut rival = db.connection().await;
        let entry = format!(
            "BEGIN; INSERT INTO a2a_migrations (version, description, success, checksum, \
             execution_time) VALUES ({last}, '', true, '', 0)"
        );
        sqlx::raw_sql(AssertSqlSafe(entry)).execute(&mut rival).await.unwrap();
        let child = start().await;
        let waiting = "SELECT pid::text FROM pg_stat_activity \
                       WHERE datname = current_database() AND wait_event = 'transactionid'";
        let mut backend = None;
        eventually("the migration waits", async || {
            backend = db.texts(waiting).await.pop();
            backend.is_some()
        })
        .await;
        child.kill().await;
        sqlx::raw_sql("ROLLBACK").execute(&mut rival).await.unwrap();
        let alive = format!("pg_stat_activity WHERE pid = {}", backend.unwrap());
        eventually("its backend ends", async || db.rows_in(&alive).await == 0).await;
    } else {
        // The child's entry overflows the page cache into the log, where we see it, and never ends.
        db.execute(&format!(
            "CREATE TABLE ballast (bytes BLOB); \
             CREATE VIEW endless AS WITH RECURSIVE r (n) AS (SELECT 1 UNION ALL SELECT n FROM r) \
             SELECT n FROM r; \
             CREATE TRIGGER stall AFTER INSERT ON a2a_migrations WHEN NEW.version = {last} BEGIN \
             INSERT INTO ballast VALUES (zeroblob(8 << 20)); SELECT count(*) FROM endless; END"
        ))
        .await;
        let child = start().await;
        let log_bytes = || db.path("tasks.db-wal").metadata().map_or(0, |log| log.len());
        eventually("the migration stalls", async || log_bytes() > 4 << 20).await;
        child.kill().await;
        db.execute("DROP TRIGGER stall").await;
    }
}

async fn a_process_killed_while_migrating_leaves_all_or_nothing(db: &Db) {
    db.store().await;
    let whole = schema(db).await;
    let applied = db.path("applied");
    std::fs::create_dir(&applied).unwrap();
    // The first round starts from no tables, and each later one from one more migration.
    for file in our_files(db) {
        let old = db.sibling().await;
        sqlx_migrate(&old, &applied, "a2a_migrations").await;
        let state = async || (schema(&old).await, old.rows_in("a2a_migrations").await);
        let before = state().await;
        kill_before_the_last_migration_is_recorded(&old).await;
        assert_eq!(state().await, before);

        assert_usable(old.store().await).await;
        assert_eq!(schema(&old).await, whole);
        std::fs::copy(&file, applied.join(file.file_name().unwrap())).unwrap();
    }
}

const BRIEF: Duration = Duration::from_secs(2);

/// A pause as the migration is recorded stands for the indexes of a very large table.
async fn a_migration_may_work_for_longer_than_the_timeout(db: &Db) {
    db.restore("format-2/database").await;
    let (options, pause) = (StoreOptions::new().timeout(BRIEF), BRIEF * 5 / 4);
    let opened = if db.is_postgres() {
        let last = Migration::all(&db.url).unwrap().last().unwrap().version;
        db.execute(&format!(
            "CREATE FUNCTION pause() RETURNS trigger LANGUAGE plpgsql AS \
             $$ BEGIN PERFORM pg_sleep({}); RETURN NEW; END $$; \
             CREATE TRIGGER pause AFTER INSERT ON a2a_migrations \
             FOR EACH ROW WHEN (NEW.version = {last}) EXECUTE FUNCTION pause()",
            pause.as_secs_f64()
        ))
        .await;
        options.connect(&db.url).await
    } else {
        let pool = sqlx::sqlite::SqlitePoolOptions::new().after_connect(move |connection, _| {
            Box::pin(async move {
                connection.lock_handle().await?.set_update_hook(move |change| {
                    if change.table == "a2a_migrations" {
                        std::thread::sleep(pause);
                    }
                });
                Ok(())
            })
        });
        options.connect_sqlite_pool(pool.connect(&db.url).await.unwrap()).await
    };
    assert_eq!(opened.unwrap().status().await.unwrap().format, 3);
}

async fn a_migration_waits_for_a_lock_only_until_the_timeout(db: &Db) {
    db.restore("format-1/database").await;
    let held = db.hold_open("DELETE FROM a2a_tasks").await;
    let refused = soon(StoreOptions::new().timeout(BRIEF).connect(&db.url)).await.unwrap_err();
    assert!(matches!(refused, Error::Unavailable(_)), "{refused}");
    assert_mentions(refused, "lock");
    drop(held);
    assert_eq!(db.store().await.status().await.unwrap().format, 3);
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
