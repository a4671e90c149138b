//! The statements, checked against migrated databases.

mod plans;
mod queue_plans;
#[cfg(feature = "encryption")]
mod resealing_plans;

use std::collections::BTreeMap;

use serde_json::{Value, json};
use sqlx::{
    AssertSqlSafe, Column, Connection, Either, Executor, SqlSafeStr, Statement as _, TypeInfo,
};

use super::*;
use crate::db::sql::{Sql, Statement};
use crate::db::{Dialect, Fetch, Row, postgres, sqlite};
use crate::{SqlTaskStore, StoreOptions};

const RECORD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/sqlx-data.json");

/// Every fixed statement, by its file and its name.
fn statements() -> impl Iterator<Item = (String, &'static Statement)> {
    let files = [
        ("activity", activity::STATEMENTS),
        ("catalog", catalog::STATEMENTS),
        ("content", content::STATEMENTS),
        ("counts", counts::STATEMENTS),
        ("deliveries", deliveries::STATEMENTS),
        ("import", import::STATEMENTS),
        ("integrity", integrity::STATEMENTS),
        ("heartbeats", heartbeats::STATEMENTS),
        ("job_search", job_search::STATEMENTS),
        ("keys", keys::STATEMENTS),
        ("lines", lines::STATEMENTS),
        ("log", log::STATEMENTS),
        ("push", push::STATEMENTS),
        ("queue", queue::STATEMENTS),
        ("receipts", receipts::STATEMENTS),
        ("retention", retention::STATEMENTS),
        ("runs", runs::STATEMENTS),
        ("signals", signals::STATEMENTS),
        ("tasks", tasks::STATEMENTS),
        ("timeline", timeline::STATEMENTS),
    ];
    files.into_iter().flat_map(|(file, statements)| {
        statements.iter().map(move |(name, statement)| (format!("{file}::{name}"), *statement))
    })
}

#[test]
fn every_fixed_statement_is_listed() {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/db/queries")).unwrap();
    let files = folder.map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
    let sources = files.map(|path| std::fs::read_to_string(path).unwrap());
    let defined = sources.map(|source| source.matches(concat!("Statement:", ":new(")).count());
    assert_eq!(defined.sum::<usize>(), statements().count());
}

fn server_url() -> String {
    std::env::var("TEST_DATABASE_URL").expect("TEST_DATABASE_URL is not set")
}

/// A migrated schema of its own on the test server.
struct Schema {
    name: String,
    connection: sqlx::PgConnection,
    _turn: tokio::sync::MutexGuard<'static, ()>,
}

impl Schema {
    async fn new() -> Self {
        // Creating or dropping a schema discards every cached plan in the database, and with it
        // any bad plan that another test is about to catch.
        static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let (_turn, url) = (ONE_AT_A_TIME.lock().await, server_url());
        let name = format!("a2a_test_{}", uuid::Uuid::new_v4().simple());
        let connection = sqlx::PgConnection::connect(&url).await.unwrap();
        let mut schema = Self { name, connection, _turn };
        schema.run(format!("CREATE SCHEMA {0}; SET search_path = {0}", schema.name)).await;
        for migration in crate::Migration::all(&url).unwrap() {
            schema.run(migration.sql.to_owned()).await;
        }
        schema
    }

    /// The first column of what it returns.
    async fn run(&mut self, sql: String) -> Vec<String> {
        let rows = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(&mut self.connection).await.unwrap();
        rows.iter().filter_map(|row| sqlx::Row::try_get(row, 0).ok()).collect()
    }

    async fn remove(mut self) {
        self.run(format!("DROP SCHEMA {} CASCADE", self.name)).await;
    }
}

async fn sqlite_file(folder: &tempfile::TempDir) -> (SqlTaskStore, sqlx::SqliteConnection) {
    let url = format!("sqlite:{}", folder.path().join("tasks.db").display());
    (
        SqlTaskStore::connect(&url).await.unwrap(),
        sqlx::SqliteConnection::connect(&url).await.unwrap(),
    )
}

async fn describe<DB: sqlx::Database>(
    connection: &mut DB::Connection,
    dialect: Dialect,
    writes: Vec<(String, String)>,
) -> Value
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    let reads = statements().map(|(name, it)| (name, it.text(dialect).to_owned()));
    let mut described = BTreeMap::new();
    for (name, sql) in reads.chain(writes) {
        let prepared = connection.prepare(AssertSqlSafe(sql.clone()).into_sql_str()).await;
        let prepared = prepared.unwrap_or_else(|error| panic!("{name}: {error}"));
        let parameters = match prepared.parameters().unwrap() {
            Either::Left(types) => json!(Vec::from_iter(types.iter().map(TypeInfo::name))),
            Either::Right(count) => json!(count),
        };
        // An expression's name differs between versions of a database, so only its type is kept.
        let is_name = |name: &&str| name.bytes().all(|it| it.is_ascii_lowercase() || it == b'_');
        let columns = prepared.columns().iter().map(|column| {
            let name = Some(column.name()).filter(is_name).filter(|name| sql.contains(name));
            format!("{} {}", name.unwrap_or("?"), column.type_info().name())
        });
        let columns = Vec::from_iter(columns);
        described.insert(name, json!({"sql": sql, "parameters": parameters, "columns": columns}));
    }
    json!(described)
}

/// With `UPDATE_SQLX_DATA` set, it rewrites the record first.
fn assert_recorded(database: &str, described: Value) {
    static FILE: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _turn = FILE.lock();
    let mut record: Value = std::fs::read_to_string(RECORD).unwrap().parse().unwrap();
    if std::env::var_os("UPDATE_SQLX_DATA").is_some() {
        record[database] = described.clone();
        record.sort_all_objects();
        std::fs::write(RECORD, format!("{record:#}\n")).unwrap();
    }
    assert!(record[database] == described, "sqlx-data.json is stale; run scripts/sqlx-data");
}

#[tokio::test]
async fn sqlx_data_describes_sqlite() {
    let folder = tempfile::tempdir().unwrap();
    let (_store, mut connection) = sqlite_file(&folder).await;
    let steps = sqlite::statements::WriteStatement::ALL
        .iter()
        .map(|step| (format!("Apply{step:?}"), step.compiled().sql.clone()));
    let described = describe::<sqlx::Sqlite>(&mut connection, Dialect::Sqlite, steps.collect());
    assert_recorded("sqlite", described.await);
}

#[tokio::test]
#[ignore = "needs Postgres: run scripts/test"]
async fn sqlx_data_describes_postgres() {
    let mut schema = Schema::new().await;
    let apply = vec![("Apply".to_owned(), postgres::apply::APPLY.to_owned())];
    let described =
        describe::<sqlx::Postgres>(&mut schema.connection, Dialect::Postgres, apply).await;
    schema.remove().await;
    assert_recorded("postgres", described);
}

#[tokio::test]
async fn sqlite_syncs_every_commit_unless_told_otherwise() {
    const FULL: i64 = 2;
    const NORMAL: i64 = 1;
    let folder = tempfile::tempdir().unwrap();
    let url = format!("sqlite:{}", folder.path().join("tasks.db").display());
    for (relaxed, expected) in [(false, FULL), (true, NORMAL)] {
        let store = StoreOptions::new().relaxed_durability(relaxed).connect(&url).await.unwrap();
        let mut writer = store.db().writer().await.unwrap();
        let rows = writer.fetch(Sql::Built("PRAGMA synchronous"), &[]).await.unwrap();
        assert_eq!(rows[0].int(0).unwrap(), expected);
    }
}

/// A count that grows by each row that this transaction reads from the schema.
async fn rows_read(mut db: impl Fetch) -> u64 {
    let sql = "SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class \
               WHERE relnamespace = current_schema()::regnamespace";
    Row::count(&db.fetch(Sql::Built(sql), &[]).await.unwrap()).unwrap()
}

#[tokio::test]
async fn sqlite_tells_anothers_commit_from_the_stores_own() {
    let folder = tempfile::tempdir().unwrap();
    let (store, mut other) = sqlite_file(&folder).await;
    assert!(store.db().may_have_other_commits().await);
    // A false alarm does no harm, and a busy machine can raise one just after opening.
    let mut alarms = 0;
    for _ in 0..3 {
        store.put(crate::model::tests::task(a2a::TaskState::Working)).await.unwrap();
        alarms += usize::from(store.db().may_have_other_commits().await);
    }
    assert!(alarms <= 1);
    sqlx::query("DELETE FROM a2a_tasks").execute(&mut other).await.unwrap();
    assert!(store.db().may_have_other_commits().await);
    assert!(!store.db().may_have_other_commits().await);
}
