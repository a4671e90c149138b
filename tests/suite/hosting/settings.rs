//! Each connection setting is honoured or refused. The real binary takes them, since a test cannot
//! change its own environment.

use std::os::unix::fs::PermissionsExt;

use a2a_server::TaskStore;
use a2a_sql_store::{Error, ImportOptions, SqlTaskStore, StoreOptions};

use super::*;
use crate::cli;

on_postgres!(
    what_cannot_be_honoured_is_refused_in_the_url_and_in_the_environment,
    what_asks_for_nothing_more_connects,
    providers_urls_connect_as_they_are_or_as_corrected,
    a_urls_schema_never_hides_or_reaches_other_tasks,
    an_import_reads_the_schema_that_its_sources_url_names,
    a_rotated_password_file_is_read_for_the_next_connection,
    a_urls_limits_are_the_stores,
);

/// The exit code of `migrate`, and its standard error.
async fn migrate(url: &str, variables: &[(&str, &str)]) -> (i32, String) {
    let mut command = cli::command(url, &["--database", url, "migrate"]);
    let ran = cli::finish(command.env_clear().envs(variables.iter().copied()), "").await;
    (ran.code, ran.err)
}

fn url(db: &Db, parameters: &str) -> String {
    url_with(db, &address(&db.url), parameters)
}

async fn what_cannot_be_honoured_is_refused_in_the_url_and_in_the_environment(db: &Db) {
    for (parameter, variable, value, advice) in [
        ("sslMode", "", "verify-full", "\"sslmode\""),
        ("pasword", "", "hunter2", "\"password\""),
        ("sslpassword", "", "hunter2", "openssl"),
        ("keepalives_idle", "", "30", "timeout"),
        ("replication", "", "database", "replication"),
        ("sslmode", "PGSSLMODE", "verify_full", "verify-full"),
        ("sslmode", "PGSSLMODE", "verify-ca", "verify-full"),
        ("require_auth", "PGREQUIREAUTH", "scram-sha-256", "verify-full"),
        ("channel_binding", "PGCHANNELBINDING", "require", "verify-full"),
        ("gssencmode", "PGGSSENCMODE", "require", "verify-full"),
        ("sslcrl", "PGSSLCRL", "revoked.pem", "revocation"),
        ("sslsni", "PGSSLSNI", "0", "sslsni"),
        ("sslnegotiation", "PGSSLNEGOTIATION", "direct", "sslnegotiation"),
        ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION", "TLSv1.3", "server"),
        ("requirepeer", "PGREQUIREPEER", "postgres", "requirepeer"),
        ("service", "PGSERVICE", "production", "URL"),
        ("client_encoding", "PGCLIENTENCODING", "LATIN1", "UTF8"),
        ("connect_timeout", "PGCONNECT_TIMEOUT", "soon", "seconds"),
        ("load_balance_hosts", "PGLOADBALANCEHOSTS", "random", "in order"),
        ("target_session_attrs", "PGTARGETSESSIONATTRS", "prefer-standby", "read-write"),
    ] {
        let mut runs =
            vec![(parameter, migrate(&url(db, &format!("{parameter}={value}")), &[]).await)];
        if !variable.is_empty() {
            runs.push((variable, migrate(&url(db, ""), &[(variable, value)]).await));
        }
        for (name, (code, errors)) in runs {
            assert_eq!(code, 2, "{name}={value}: {errors}");
            assert_mentions(&errors, name);
            assert_mentions(&errors, advice);
            assert!(!errors.contains("hunter2"), "{errors}");
        }
    }
    let (code, errors) = migrate(&url(db, ""), &[("PGTARGETSESSIONATTRS", "standby")]).await;
    assert_eq!(code, 5, "{errors}");
    let both = migrate(&url(db, "options=-cjit%3Doff"), &[("PGOPTIONS", "-cwork_mem=8MB")]).await;
    assert_mentions(both.1, "PGOPTIONS");
    assert_eq!(db.tables().await, [""; 0]);
}

async fn what_asks_for_nothing_more_connects(db: &Db) {
    let defaults = "channel_binding=prefer&gssencmode=disable&sslsni=1&client_encoding=utf-8&\
        ssl_min_protocol_version=TLSv1.2&load_balance_hosts=disable&fallback_application_name=x";
    assert_eq!(migrate(&url(db, defaults), &[]).await, (0, String::new()));
    // As in libpq, the URL comes before the environment, and an empty variable is unset.
    let variables = [("PGSSLMODE", "often"), ("PGPORT", "none"), ("PGSERVICE", "")];
    assert_eq!(migrate(&url(db, "sslmode=prefer"), &variables).await, (0, String::new()));

    let (server, nowhere) = (Url::parse(&db.url).unwrap(), db.path("none"));
    let hosts = format!("{},{}", nowhere.display(), server.host_str().unwrap());
    let port = server.port().unwrap_or(5432).to_string();
    let lists = [("PGHOST", &*hosts), ("PGPORT", &port)];
    assert_eq!(migrate(&url_with(db, "", ""), &lists).await, (0, String::new()));
}

async fn providers_urls_connect_as_they_are_or_as_corrected(db: &Db) {
    let password = format!(":{}@", Url::parse(&db.url).unwrap().password().unwrap());
    for (parameters, corrected) in [
        // Neon.
        ("sslmode=require&channel_binding=require", Some("sslmode=verify-full")),
        // Supabase, for Prisma and through Vercel.
        ("pgbouncer=true&connection_limit=1", Some("connection_limit=1")),
        ("sslmode=prefer&supa=base-pooler.x", Some("sslmode=prefer")),
        // RDS.
        (
            "sslrootcert=bundle.pem&sslmode=verify-ca",
            Some("sslrootcert=bundle.pem&sslmode=verify-full"),
        ),
        // Heroku.
        ("", None),
        // Prisma, for which `sslcert` is the authority's.
        ("schema=public&connection_limit=5&connect_timeout=15", None),
        ("schema=public&pool_timeout=20", Some("schema=public")),
        (
            "sslcert=ca.pem&sslaccept=strict",
            Some("sslaccept=strict&sslrootcert=ca.pem&sslmode=verify-full"),
        ),
    ] {
        let (code, errors) = migrate(&url(db, parameters), &[]).await;
        let Some(corrected) = corrected else {
            assert_eq!((code, &*errors), (0, ""));
            continue;
        };
        assert_eq!(code, 2, "{parameters}: {errors}");
        let shown = errors.split_whitespace().last().unwrap();
        assert_eq!(shown, url(db, corrected).replace(&password, ":***@"));
        let (code, errors) = migrate(&url(db, corrected), &[]).await;
        assert!(code == 0 || (code == 5 && corrected.contains("verify-full")), "{errors}");
    }
}

async fn a_urls_schema_never_hides_or_reaches_other_tasks(db: &Db) {
    db.store().await.create(working("production's")).await.unwrap();
    let staging = url(db, "schema=staging");
    let refusal = SqlTaskStore::connect(&staging).await.unwrap_err();
    assert!(matches!(refusal, Error::Config(_)), "{refusal:?}");
    assert_mentions(&refusal, "are in \"public\"");
    assert_eq!(db.rows_in("pg_namespace WHERE nspname = 'staging'").await, 0);

    let other = StoreOptions::new().schema("other").connect(&staging).await;
    assert_mentions(other.unwrap_err(), "staging");
    let store = StoreOptions::new().schema("staging").connect(&staging).await.unwrap();
    assert_eq!(all_tasks(&store).await, []);
}

async fn an_import_reads_the_schema_that_its_sources_url_names(db: &Db) {
    db.store().await.create(working("production's")).await.unwrap();
    let staging = url(db, "schema=staging");
    let source = StoreOptions::new().schema("staging").connect(&staging).await.unwrap();
    source.create(working("staging's")).await.unwrap();
    let target = SqlTaskStore::connect("sqlite::memory:").await.unwrap();
    let report = target.import_database(&staging, &ImportOptions::new(), |_| {}).await.unwrap();
    assert_eq!(report.problem_count, 0);
    assert_eq!(all_tasks(&target).await, all_tasks(&source).await);
}

async fn a_rotated_password_file_is_read_for_the_next_connection(db: &Db) {
    db.store().await.close().await;
    let (role, file) = (Role::granted(db, READ_AND_WRITE).await, db.path("pgpass"));
    let save = |password: &str| {
        std::fs::write(&file, format!("other:*:*:*:wrong\r\n*:*:*:*:{password}\r\n")).unwrap();
        std::fs::set_permissions(&file, PermissionsExt::from_mode(0o600)).unwrap();
    };
    save("p");
    let url = format!("{}?passfile={}", role.db.url.replace(":p@", "@"), file.display());
    let store = SqlTaskStore::connect(&url).await.unwrap();
    role.alter("PASSWORD 'new:one'").await;
    save("new\\:one");
    assert!(db.terminate_backends("a2a-sql-store").await > 0);
    store.create(working("t")).await.unwrap();

    std::fs::set_permissions(&file, PermissionsExt::from_mode(0o644)).unwrap();
    assert_mentions(migrate(&url, &[]).await.1, "chmod");
}

async fn a_urls_limits_are_the_stores(db: &Db) {
    let store = SqlTaskStore::connect(&url(db, "connection_limit=1")).await.unwrap();
    futures::future::try_join_all((0..20).map(|_| store.get("t"))).await.unwrap();
    assert_eq!(store.stats().connections_open, 1);
    let both =
        StoreOptions::new().max_connections(10).connect(&url(db, "connection_limit=1")).await;
    assert_mentions(both.unwrap_err(), "max_connections");

    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let silent = url_with(db, &silent.local_addr().unwrap().to_string(), "connect_timeout=1");
    assert_mentions(SqlTaskStore::connect(&silent).await.unwrap_err(), "within 1s");
}

#[tokio::test]
async fn sqlite_refuses_what_it_cannot_honour() {
    let db = Db::sqlite();
    let schema = StoreOptions::new().schema("agents");
    assert_mentions(schema.migration_script(&db.url).unwrap_err(), "schema");
    assert_mentions(schema.clone().connect(&db.url).await.unwrap_err(), "schema");
    SqlTaskStore::connect(&format!("{}?mode=rw", db.url)).await.unwrap_err();
    assert!(!db.path("tasks.db").exists());

    // This file system has no shared memory, so SQLite answers the request for a log with "delete".
    let without_log = SqlTaskStore::connect(&format!("{}?vfs=unix-dotfile", db.url)).await;
    assert_mentions(without_log.unwrap_err(), "write-ahead log");

    let pool = sqlx::SqlitePool::connect(&db.url).await.unwrap();
    assert_mentions(schema.connect_sqlite_pool(pool.clone()).await.unwrap_err(), "schema");
    let relaxed = StoreOptions::new().relaxed_durability(true).connect_sqlite_pool(pool).await;
    assert_mentions(relaxed.unwrap_err(), "relaxed_durability");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres: run scripts/test"]
async fn own_server_each_variable_that_asks_for_tls_gets_no_plain_connection() {
    let server = OwnServer::new("");
    for variable in [("PGSSLROOTCERT", "system"), ("PGREQUIRESSL", "1"), ("PGSSLMODE", "require")] {
        let (code, errors) = migrate(&server.db.url, &[variable]).await;
        assert_eq!(code, 5, "{variable:?}: {errors}");
        assert_mentions(errors, "TLS");
    }
}
