//! Connection strings, options, pools and closing.

use std::time::Duration;

use a2a_server::{RequestHandler, TaskStore};
use a2a_sql_store::{Error, ReplicaHandler, Retention, SqlTaskStore, StoreOptions, TaskQuery};

use crate::support::agent::Scripted;
use crate::support::*;

on_both!(
    tasks_outlive_the_store,
    the_applications_pool_stays_open_after_the_store_closes,
    closing_commits_waiting_writes_and_refuses_later_calls,
    options_out_of_range_are_refused,
    the_longest_durations_are_accepted,
    commits_wait_for_the_disk_unless_durability_is_relaxed,
);

async fn tasks_outlive_the_store(db: &Db) {
    db.store().await.create(working("t")).await.unwrap();
    let other_spelling = db.url.replace("sqlite:", "sqlite://").replace("postgres:", "postgresql:");
    let store = SqlTaskStore::connect(&other_spelling).await.unwrap();
    assert_eq!(stored(&store, "t").await, working("t"));
    if !db.is_postgres() {
        assert_eq!(db.texts("PRAGMA journal_mode").await, ["wal"]);
    }
}

async fn the_applications_pool_stays_open_after_the_store_closes(db: &Db) {
    let use_and_close = async |store: a2a_sql_store::Result<SqlTaskStore>| {
        let store = store.unwrap();
        put_all(&store, (0..20).map(|n| working(&n.to_string()))).await;
        store.cancel("0").await.unwrap();
        assert_verifies(&store).await;
        store.close().await;
    };
    let count = "SELECT count(*) FROM a2a_tasks";
    let tasks: i64 = if db.is_postgres() {
        let pool = sqlx::postgres::PgPoolOptions::new().max_connections(1);
        let pool = pool.connect(&db.url).await.unwrap();
        use_and_close(StoreOptions::new().connect_postgres_pool(pool.clone()).await).await;
        sqlx::query_scalar(count).fetch_one(&pool).await.unwrap()
    } else {
        let pool = sqlx::sqlite::SqlitePoolOptions::new().max_connections(1);
        let pool = pool.connect(&format!("{}?mode=rwc", db.url)).await.unwrap();
        use_and_close(StoreOptions::new().connect_sqlite_pool(pool.clone()).await).await;
        sqlx::query_scalar(count).fetch_one(&pool).await.unwrap()
    };
    assert_eq!(tasks, 20);
}

async fn closing_commits_waiting_writes_and_refuses_later_calls(db: &Db) {
    let store = db.store().await;
    let writes = futures::future::join_all((0..20).map(|n| store.put(working(&n.to_string()))));
    let (written, ()) = tokio::join!(biased; writes, store.close());
    assert!(written.iter().all(Result::is_ok), "{written:?}");
    assert_eq!(db.rows_in("a2a_tasks").await, 20);

    assert!(matches!(store.put(working("late")).await, Err(Error::Closed)));
    assert!(matches!(store.record("0").await, Err(Error::Closed)));
    assert!(matches!(store.health().await, Err(Error::Closed)));
    assert_eq!(store.stats().connections_open, 0);
    store.close().await;
}

async fn options_out_of_range_are_refused(db: &Db) {
    let new = StoreOptions::new;
    for (options, cause) in [
        (new().max_connections(0), "max_connections"),
        (new().max_connections(10_001), "max_connections"),
        (new().timeout(Duration::ZERO), "timeout"),
        (new().max_task_bytes(0), "max_task_bytes"),
        (new().max_task_bytes((256 << 20) + 1), "max_task_bytes"),
        (new().schema(""), "schema"),
        (new().retention(Retention::new().max_tasks(0)), "max_tasks"),
    ] {
        let error = options.connect(&db.url).await.unwrap_err();
        assert!(matches!(error, Error::Config(_)), "{error:?}");
        assert_mentions(error, cause);
    }
}

async fn the_longest_durations_are_accepted(db: &Db) {
    let ever = Duration::MAX;
    let retention =
        Retention::new().ended_for(ever).idle_for(ever).sweep_interval(ever).max_tasks(u64::MAX);
    let options = StoreOptions::new().timeout(ever).attempt_timeout(ever).connect_timeout(ever);
    let options = options.poll_interval(ever).cache_bytes(usize::MAX).write_queue_bytes(usize::MAX);
    let store = db.store_with(options.retention(retention.clone())).await;
    store.put(completed("t")).await.unwrap();
    assert_eq!(store.prune(&retention).await.unwrap().total(), 0);
}

/// Triggers copy into `syncs` the setting that each write to a task is committed under.
async fn record_sync_settings(db: &Db) {
    db.execute("CREATE TABLE syncs (setting TEXT)").await;
    if db.is_postgres() {
        // A deferred trigger runs at the commit, which is when Postgres reads the setting.
        let trigger = "CREATE FUNCTION record_sync() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN \
             INSERT INTO syncs VALUES (current_setting('synchronous_commit')); RETURN NULL; END $$; \
             CREATE CONSTRAINT TRIGGER record_sync AFTER INSERT OR UPDATE OF revision OR DELETE \
             ON a2a_tasks INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION record_sync()";
        return db.execute(trigger).await;
    }
    for (n, event) in ["INSERT", "UPDATE OF revision", "DELETE"].into_iter().enumerate() {
        db.execute(&format!(
            "CREATE TRIGGER record_{n} AFTER {event} ON a2a_tasks BEGIN INSERT INTO syncs \
             SELECT CASE synchronous WHEN 1 THEN 'normal' WHEN 2 THEN 'full' ELSE synchronous END \
             FROM pragma_synchronous; END"
        ))
        .await;
    }
}

async fn commits_wait_for_the_disk_unless_durability_is_relaxed(db: &Db) {
    let reader = db.store().await;
    record_sync_settings(db).await;
    let (durable, relaxed) = db.pick(("full", "normal"), ("on", "off"));
    for &server_default in db.pick(&[None][..], &[Some("on"), Some("off")]) {
        if let Some(setting) = server_default {
            let name = &db.texts("SELECT current_database()::text").await[0];
            db.execute(&format!("ALTER DATABASE {name} SET synchronous_commit = {setting}")).await;
        }
        for (options, expected) in [
            (StoreOptions::new(), durable),
            (StoreOptions::new().relaxed_durability(true), relaxed),
            (StoreOptions::new().relaxed_durability(true).relaxed_durability(false), durable),
        ] {
            let store = db.store_with(options).await;
            store.create(working("t")).await.unwrap();
            store.update(completed("t")).await.unwrap();
            assert_eq!(stored(&reader, "t").await, completed("t"));
            assert!(store.delete("t").await.unwrap());
            // On Postgres, the writes that open and close a turn have a statement of their own.
            let handler = ReplicaHandler::builder(Scripted, store).build();
            handler.send_message(&Default::default(), wire::say("burst=2")).await.unwrap();
            handler.shutdown(PATIENCE).await;
            let settings = db.texts("SELECT DISTINCT setting FROM syncs").await;
            assert_eq!(settings, [expected], "the server's default is {server_default:?}");
            db.execute("DELETE FROM syncs").await;
        }
    }
}

#[tokio::test]
async fn a_database_in_memory_is_private_and_lives_as_long_as_its_store() {
    let first = SqlTaskStore::connect("sqlite::memory:").await.unwrap();
    let second = SqlTaskStore::connect("sqlite::memory:").await.unwrap();
    first.create(working("t")).await.unwrap();
    assert_eq!(second.get("t").await.unwrap(), None);

    // A call that is dropped half way takes its connection with it.
    for _ in 0..5 {
        let _ = futures::FutureExt::now_or_never(first.count(&TaskQuery::new()));
        assert_eq!(stored(&first, "t").await, working("t"));
    }
}

#[tokio::test]
async fn a_wrong_url_names_its_cause_and_not_its_password() {
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    for (url, cause) in [
        ("", "not a database URL"),
        ("tasks.db", "not a database URL"),
        ("host=db password=hunter2", "not a database URL"),
        ("mysql://app:hunter2@127.0.0.1/db", "mysql:// is not a database that this store supports"),
        ("postgres://app:hunter2@127.0.0.1:port/db", "invalid port"),
        ("postgres://app:1/hunter2@127.0.0.1/db", "percent-encode"),
        ("postgres://app:1#hunter2@127.0.0.1/db", "percent-encode"),
        (&format!("postgres://app:hunter2@{closed}/db?sslmode=often"), "sslmode"),
        (&format!("postgres://app:hunter2@{closed}/db?ssl=often"), "sslmode"),
        (&format!("postgres://app:hunter2@{closed}/db?ssl=true"), "refused"),
        (&format!("postgres://app:hunter2@{closed}/db"), "refused"),
        ("sqlite:", "names no file"),
        ("sqlite:/no/such/folder/tasks.db", "unable to open"),
    ] {
        let error = soon(SqlTaskStore::connect(url)).await.unwrap_err();
        assert_mentions(&error, cause);
        assert!(!format!("{error} {error:?}").contains("hunter2"), "{error:?}");
    }
}

#[tokio::test]
async fn a_server_that_never_answers_ends_in_the_connect_timeout() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("postgres://app:hunter2@{}/db", silent.local_addr().unwrap());
    let options = StoreOptions::new().connect_timeout(Duration::from_millis(100));
    let error = soon(options.connect(&url)).await.unwrap_err();
    assert!(error.is_transient());
    assert_mentions(error, "no answer within 100ms");
}

mod on_a_server {
    use super::*;

    on_postgres!(each_schema_holds_its_own_tasks, a_refused_login_shows_no_password);

    async fn each_schema_holds_its_own_tasks(db: &Db) {
        let in_schema = |name: &str| db.store_with(StoreOptions::new().schema(name));
        let (plain, odd) = (in_schema("agents").await, in_schema("Odd \"one\"; \\ x").await);
        plain.create(working("t")).await.unwrap();
        assert_eq!(odd.get("t").await.unwrap(), None);
        odd.create(completed("t")).await.unwrap();
        assert!(odd.delete("t").await.unwrap());
        assert_eq!(db.rows_in("agents.a2a_tasks").await, 1);
        assert_eq!(db.number("SELECT count(to_regclass('public.a2a_tasks'))").await, 0);
    }

    async fn a_refused_login_shows_no_password(db: &Db) {
        let mut url = url::Url::parse(&db.url).unwrap();
        let password = format!(":{}@", url.password().unwrap_or("none"));
        assert!(!format!("{:?}", db.store().await).contains(&password));

        url.set_username("a2a_nobody").unwrap();
        url.set_password(Some("hunter2")).unwrap();
        let error = SqlTaskStore::connect(url.as_str()).await.unwrap_err();
        assert_mentions(&error, "cannot open");
        assert!(!format!("{error:?}").contains("hunter2"));
    }
}
