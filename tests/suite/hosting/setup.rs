//! What a user is told about a database's setup, through the real `a2a-store` binary.

use std::os::unix::fs::PermissionsExt;

use a2a_server::TaskStore;
use a2a_sql_store::SqlTaskStore;

use super::*;
use crate::cli;

on_both!(a_sound_setup_gets_no_warning, another_librarys_table_is_named_and_left_alone);

/// The exit code, the standard output and the standard error.
async fn run(url: &str, arguments: &[&str]) -> (i32, String, String) {
    // The default host is a folder with no socket in it.
    let ran = cli::finish(cli::command(url, arguments).env("PGHOST", fixture("")), "").await;
    (ran.code, ran.out, ran.err)
}

/// The warnings of a command that succeeds.
async fn warnings(url: &str, arguments: &[&str]) -> Vec<String> {
    let (code, _, errors) = run(url, arguments).await;
    assert_eq!(code, 0, "{errors}");
    errors.lines().filter_map(|line| line.strip_prefix("warning: ")).map(String::from).collect()
}

async fn exported(url: &str) -> usize {
    let (code, output, errors) = run(url, &["export", "--format", "backup"]).await;
    assert_eq!(code, 0, "{errors}");
    // A header and a trailer stand around the tasks.
    json_lines(&output).len() - 2
}

/// That includes the version of SQLite that is linked.
async fn a_sound_setup_gets_no_warning(db: &Db) {
    assert_eq!(warnings(&db.url, &["migrate"]).await, [""; 0]);
}

async fn another_librarys_table_is_named_and_left_alone(db: &Db) {
    db.execute("CREATE TABLE a2a_tasks (id TEXT); INSERT INTO a2a_tasks VALUES ('theirs')").await;
    for command in ["migrate", "status"] {
        let (code, _, errors) = run(&db.url, &[command]).await;
        assert_eq!(code, 5, "{errors}");
        assert_mentions(&errors, "a2a_tasks that belongs to another library");
        assert_mentions(&errors, db.pick("a file of its own", "--schema"));
    }
    if db.is_postgres() {
        warnings(&db.url, &["migrate", "--schema", "agents"]).await;
    }
    assert_eq!(db.tables().await, ["a2a_tasks"]);
    assert_eq!(db.texts("SELECT id FROM a2a_tasks").await, ["theirs"]);
}

mod on_a_server {
    use super::*;

    on_postgres!(
        a_hostaddr_comes_before_the_default_socket,
        local_commits_get_a_warning_about_failover,
    );

    async fn a_hostaddr_comes_before_the_default_socket(db: &Db) {
        let relay = Url::parse(&proxy::Proxy::start(&db.url).await.url).unwrap();
        let parameters =
            format!("hostaddr=127.0.0.1&port={}&sslmode=disable", relay.port().unwrap());
        warnings(&url_with(db, "", &parameters), &["migrate"]).await;
        assert_eq!(db.rows_in("a2a_tasks").await, 0);
    }

    async fn local_commits_get_a_warning_about_failover(db: &Db) {
        set_default(db, "synchronous_commit = local").await;
        assert_mentions(warnings(&db.url, &["migrate"]).await.concat(), "a failover can lose");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_whose_name_ends_in_a_newline_is_refused_until_it_is_renamed() {
    let db = Db::sqlite();
    let (from_a_file, escaped) = (format!("{}\n", db.url), format!("{}%0A", db.url));
    let stray = SqlTaskStore::connect(&escaped).await.unwrap();
    stray.create(working("stray")).await.unwrap();
    stray.close().await;
    for url in [&from_a_file, &db.url] {
        let refusal = SqlTaskStore::connect(url).await.unwrap_err().to_string();
        assert_mentions(&refusal, "ends in white space");
        assert!(
            refusal.ends_with(&format!("-wal file, to {:?}", db.path("tasks.db"))),
            "{refusal}"
        );
    }
    assert!(!db.path("tasks.db").exists());

    let other = Db::sqlite();
    let store = other.store().await;
    store.create(working("plain")).await.unwrap();
    store.close().await;
    std::fs::copy(other.path("tasks.db"), db.path("tasks.db")).unwrap();
    let (code, _, errors) = run(&db.url, &["status"]).await;
    assert_eq!(code, 2);
    assert_mentions(errors, "to a new name, and then merge");

    std::fs::rename(db.path("tasks.db\n"), db.path("old.db")).unwrap();
    warnings(&db.url, &["import", db.path("old.db").to_str().unwrap()]).await;
    assert_eq!(exported(&from_a_file).await, 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn immutable_is_refused_where_it_would_pass_over_the_log() {
    let (live, crashed) = (Db::sqlite(), Db::sqlite());
    live.store().await.close().await;
    let store = live.store().await;
    store.create(working("t")).await.unwrap();
    for name in ["tasks.db", "tasks.db-wal"] {
        std::fs::copy(live.path(name), crashed.path(name)).unwrap();
    }
    for parameters in ["immutable=true", "mode=ro&immutable=1", "immutable=%31"] {
        let (code, output, errors) =
            run(&format!("{}?{parameters}", crashed.url), &["export"]).await;
        assert_eq!((code, output.as_str()), (2, ""), "{parameters}");
        assert_mentions(errors, "tasks.db-wal");
    }
    assert_eq!(exported(&crashed.url).await, 1);

    store.close().await;
    assert_eq!(exported(&format!("{}?immutable=true", live.url)).await, 1);
}

#[tokio::test]
async fn a_new_or_empty_file_is_for_its_owner_and_an_old_one_keeps_its_mode() {
    let db = Db::sqlite();
    let modes = async || {
        let store = db.store().await;
        store.put(working("t")).await.unwrap();
        let mode = |name| db.path(name).metadata().unwrap().permissions().mode() & 0o777;
        let modes = ["tasks.db", "tasks.db-wal", "tasks.db-shm"].map(mode);
        store.close().await;
        modes
    };
    assert_eq!(modes().await, [0o600; 3]);
    std::fs::write(db.path("tasks.db"), "").unwrap();
    std::fs::set_permissions(db.path("tasks.db"), PermissionsExt::from_mode(0o644)).unwrap();
    assert_eq!(modes().await, [0o600; 3]);
    std::fs::set_permissions(db.path("tasks.db"), PermissionsExt::from_mode(0o664)).unwrap();
    assert_eq!(modes().await, [0o664; 3]);
}

/// SQLite looks for a newer schema before it says "no such table", unless it meets a lock then.
#[tokio::test(flavor = "multi_thread")]
async fn a_connection_from_before_the_migration_finds_the_tables() {
    use futures::future::join_all;

    let db = Db::sqlite();
    db.execute("CREATE TABLE orders (id TEXT)").await;
    let options = sqlx::sqlite::SqliteConnectOptions::new().filename(db.path("tasks.db"));
    let pool = sqlx::SqlitePool::connect_lazy_with(options.busy_timeout(Default::default()));
    for mut connection in join_all((0..8).map(|_| pool.acquire())).await.into_iter().flatten() {
        sqlx::query("SELECT * FROM orders").execute(&mut *connection).await.unwrap();
    }
    // Under a rollback journal, a writer's lock keeps readers out.
    let script = SqlTaskStore::options().migration_script(&db.url).unwrap();
    db.execute(&script).await;
    let store = SqlTaskStore::options().connect_sqlite_pool(pool).await.unwrap();

    let mut lock = db.connection().await;
    sqlx::raw_sql("BEGIN EXCLUSIVE").execute(&mut lock).await.unwrap();
    let release = async {
        eventually("a read has met the lock", async || store.stats().retries > 0).await;
        drop(lock);
    };
    let (reads, ()) = tokio::join!(join_all((0..8).map(|_| store.record("t"))), release);
    assert!(reads.iter().all(|read| matches!(read, Ok(None))), "{reads:?}");
}
