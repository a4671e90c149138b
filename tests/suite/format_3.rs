//! What the upgrade to format 3 promises. The fixture is what release 2 left behind when it was killed.

use a2a::TaskState::*;
use a2a::{SendMessageRequest, SendMessageResponse, TaskPushNotificationConfig};
use a2a_server::{PushConfigStore, RequestHandler};
use a2a_sql_store::*;
use serde_json::json;

use crate::migrations::*;
use crate::resuming::server::*;
use crate::support::wire::Webhook;
use crate::support::*;

on_both!(
    all_goes_on_after_the_stores_migration,
    all_goes_on_after_sqlx_migrate,
    all_goes_on_after_a_migration_that_was_killed,
    all_goes_on_in_a_copy_of_a_database_at_format_2,
    all_goes_on_in_a_backup_that_is_restored,
    the_applications_own_tables_and_views_are_kept,
    every_file_can_run_again_and_changes_nothing,
    the_migration_waits_for_a_dead_replica_and_refuses_a_live_one,
    a_server_of_release_2_can_write_nothing,
    a_delivery_that_an_old_server_left_behind_is_woken,
);

/// 2100-01-01, which stands for a deadline that is far off whenever the test runs.
const LATER_MS: i64 = 4_102_444_800_000;

async fn left_by_release_2(db: &Db) {
    db.restore("format-2-runs/database").await;
    db.execute(&format!(
        "UPDATE a2a_runs SET deadline_ms = {LATER_MS} WHERE deadline_ms IS NOT NULL; \
         UPDATE a2a_receipts SET expires_ms = {LATER_MS}"
    ))
    .await;
}

async fn open(db: &Db) -> SqlTaskStore {
    db.store_with(StoreOptions::new().keys(KeyRing::new("fixture", [7; 32]).unwrap())).await
}

/// Each task of the fixture is named by its context.
async fn id_of(store: &SqlTaskStore, context: &str) -> String {
    matching(store, TaskQuery::new().context(context)).await.remove(0).id
}

/// The fixture's receiver is long gone, so its config is given the address of a new one.
async fn redirect(store: &SqlTaskStore, context: &str) -> Webhook {
    let (webhook, id) = (Webhook::start().await, id_of(store, context).await);
    let config = store.push_configs().for_task(&id).await.unwrap().remove(0);
    assert_eq!(config.token.as_deref(), Some("secret-token"));
    let url = webhook.config(&id).url;
    store.push_configs().save(TaskPushNotificationConfig { url, ..config }).await.unwrap();
    webhook
}

async fn assert_all_goes_on(db: &Db) {
    let store = open(db).await;
    assert_verifies(&store).await;
    let id = async |context| id_of(&store, context).await;
    // The run or the delivery of each task has told whose it is.
    assert_eq!(
        store.record(&id("crashed").await).await.unwrap().unwrap().agent.unwrap(),
        "counter"
    );
    assert_eq!(store.record(&id("owed").await).await.unwrap().unwrap().agent.unwrap(), "counter");
    let webhooks = [redirect(&store, "owed").await, redirect(&store, "crashed").await];
    let causes =
        store.timeline(&id("handed-over").await).await.unwrap().into_iter().map(|it| it.cause);
    assert_eq!(Vec::from_iter(causes), ["message", "agent", "shutdown"]);
    let mut server = Server::on(store.clone(), |it| {
        it.agent_name("counter")
            .lease(SHORT_LEASE)
            .owners(|_, _| Ok("ann".to_owned()))
            .deduplicate()
    })
    .await;

    let mut resumed = Vec::new();
    for _ in 0..3 {
        let call = server.next_call().await;
        let context = &call.context;
        let request =
            json!([context.service_params, context.metadata, context.tenant, call.text()]);
        assert_eq!(request, json!([{"traceparent": ["trace"]}, {"k": "v"}, "north", "count"]));
        let chunks = context.stored_task.as_ref().map(|task| task.chunks().concat());
        let deadline = store.record(call.id()).await.unwrap().unwrap().run.unwrap().deadline;
        let deadline = deadline.map(|at| at.unix_timestamp() * 1000);
        let checkpoint: Option<u32> = call.run.checkpoint().unwrap();
        resumed.push(json!([context.context_id, call.run.attempt(), checkpoint, chunks, deadline]));
        call.complete().await;
        assert_eq!(server.ending(call.id()).await, Completed);
    }
    resumed.sort_by_key(ToString::to_string);
    let expected = json!([
        ["crashed", 2, 2, "12", LATER_MS],
        ["handed-over", 1, 2, "12", LATER_MS],
        ["queued", 1, null, null, null],
    ]);
    assert_eq!(json!(resumed), expected);
    for webhook in webhooks {
        webhook.assert_hears_once(db, "TASK_STATE_COMPLETED").await;
    }
    server.assert_told(&id("canceled").await, None).await;
    for context in ["plain-crashed", "plain-queued"] {
        assert_eq!(server.failure(&id(context).await).await.unwrap(), "replica-lost");
    }

    let message = json!({"messageId": "the-message-of-owed", "contextId": "owed", "role": "ROLE_USER", "parts": [{"text": "count"}]});
    let copy: SendMessageRequest = from_json(json!({"message": message, "tenant": "north"}));
    let reply = soon(server.handler.send_message(&Default::default(), copy)).await.unwrap();
    assert!(matches!(reply, SendMessageResponse::Task(task) if task.id == id("owed").await));

    let waits = "a2a_jobs WHERE state = 'awaiting-input'";
    eventually("the open question is closed", async || db.rows_in(waits).await == 2).await;
    assert_eq!(db.rows_in("a2a_jobs").await, 2);
    db.execute(&format!("UPDATE a2a_jobs SET deadline_ms = 1 WHERE deadline_ms = {LATER_MS}"))
        .await;
    assert_eq!(server.failure(&id("waiting").await).await.unwrap(), "input-deadline");
    for (context, state) in [("asking", InputRequired), ("edited", Working)] {
        assert_eq!(server.task(&id(context).await).await.status.state, state);
    }
    assert_verifies(&store).await;
}

async fn all_goes_on_after_the_stores_migration(db: &Db) {
    left_by_release_2(db).await;
    assert_all_goes_on(db).await;
}

async fn all_goes_on_after_sqlx_migrate(db: &Db) {
    left_by_release_2(db).await;
    sqlx_migrate(db, &our_folder(db), "a2a_migrations").await;
    assert_eq!(StoreOptions::new().pending_migrations(&db.url).await.unwrap(), []);
    assert_all_goes_on(db).await;
}

async fn all_goes_on_after_a_migration_that_was_killed(db: &Db) {
    left_by_release_2(db).await;
    kill_before_the_last_migration_is_recorded(db).await;
    assert_eq!(db.rows_in("a2a_runs").await, 9);
    assert_all_goes_on(db).await;
}

/// A database of the other kind, if there is a Postgres server.
async fn destination(db: &Db) -> Db {
    match db.is_postgres() || std::env::var_os("TEST_DATABASE_URL").is_none() {
        true => Db::sqlite(),
        false => Db::postgres().await,
    }
}

async fn all_goes_on_in_a_copy_of_a_database_at_format_2(db: &Db) {
    left_by_release_2(db).await;
    let copy = destination(db).await;
    let report =
        copy.store().await.import_database(&db.url, &ImportOptions::new(), |_| {}).await.unwrap();
    assert_eq!((report.created, report.problems, report.notes), (10, vec![], vec![]));
    assert_eq!(db.number("SELECT max(format) FROM a2a_format").await, 2);
    assert_all_goes_on(&copy).await;
}

async fn all_goes_on_in_a_backup_that_is_restored(db: &Db) {
    left_by_release_2(db).await;
    let backup = export(&db.store().await, ExportFormat::Backup).await;
    assert!(!backup.contains("secret-token") && !backup.contains("traceparent"));
    let copy = destination(db).await;
    for created in [10, 0] {
        let report = copy
            .store()
            .await
            .import(backup.as_bytes(), &ImportOptions::new(), |_| {})
            .await
            .unwrap();
        assert_eq!((report.created, report.problems, report.notes), (created, vec![], vec![]));
    }
    assert_all_goes_on(&copy).await;
}

async fn the_applications_own_tables_and_views_are_kept(db: &Db) {
    left_by_release_2(db).await;
    db.execute(
        "CREATE TABLE notes (task_id TEXT REFERENCES a2a_tasks (id) ON DELETE CASCADE); \
         INSERT INTO notes SELECT id FROM a2a_tasks; CREATE VIEW all_tasks AS SELECT * FROM a2a_tasks",
    )
    .await;
    let store = db.store().await;
    assert_eq!((db.rows_in("notes").await, db.rows_in("all_tasks").await), (10, 10));
    store.delete(&id_of(&store, "crashed").await).await.unwrap();
    assert_eq!(db.rows_in("notes").await, 9);
}

async fn every_file_can_run_again_and_changes_nothing(db: &Db) {
    left_by_release_2(db).await;
    let store = db.store().await;
    // Neither a lease without a job nor an idle delivery is taken for one that format 2 left.
    db.execute(
        "DELETE FROM a2a_jobs WHERE state = 'queued'; \
         UPDATE a2a_outbox SET due_ms = NULL, owed_since_ms = NULL, tries = 0",
    )
    .await;
    let state = async || {
        let counts =
            (db.rows_in("a2a_jobs").await, db.rows_in("a2a_outbox WHERE due_ms IS NULL").await);
        (schema(db).await, export(&store, ExportFormat::Backup).await, counts)
    };
    let before = state().await;
    sqlx_migrate(db, &our_folder(db), "_sqlx_migrations").await;
    assert_eq!(state().await, before);
}

async fn the_migration_waits_for_a_dead_replica_and_refuses_a_live_one(db: &Db) {
    left_by_release_2(db).await;
    let now_ms = || chrono::Utc::now().timestamp_millis();
    let expire_at = async |ms| {
        db.execute(&format!("UPDATE a2a_replicas SET expires_ms = {ms} WHERE name = 'doomed'"))
            .await
    };
    let renew = async {
        loop {
            expire_at(now_ms() + 60_000).await;
            pause(100).await;
        }
    };
    expire_at(now_ms() + 60_000).await;
    let refusal = tokio::select! { opened = SqlTaskStore::connect(&db.url) => opened.unwrap_err(), _ = renew => unreachable!() };
    assert_mentions(&refusal, "\"doomed\" of an earlier release is still running; stop all");
    let import =
        Db::sqlite().store().await.import_database(&db.url, &ImportOptions::new(), |_| {}).await;
    assert_mentions(import.unwrap_err(), "\"doomed\" is running on the source");

    expire_at(LATER_MS).await;
    assert_mentions(SqlTaskStore::connect(&db.url).await.unwrap_err(), "DELETE FROM a2a_replicas");
    assert_eq!(db.number("SELECT max(format) FROM a2a_format").await, 2);

    let lapses_at = now_ms() + 1500;
    expire_at(lapses_at).await;
    db.store().await;
    assert!(now_ms() >= lapses_at);
}

/// These are the beginnings of each kind of write that release 2 makes.
async fn a_server_of_release_2_can_write_nothing(db: &Db) {
    left_by_release_2(db).await;
    let heartbeat = "INSERT INTO a2a_replicas (id, name, agent, expires_ms) VALUES (1, '', '', 1)";
    let postgres = format!("SELECT cardinality(a2a_apply_v1({}))", ["'{}'"; 9].join(", "));
    let sqlite = [
        "UPDATE a2a_tasks SET version = version + 1, lease_expires_ms = NULL",
        "CREATE TEMP TABLE t AS SELECT * FROM a2a_tasks WHERE context_id = 'owed'; \
         UPDATE t SET id = 'new'; INSERT INTO a2a_tasks SELECT * FROM t",
    ];
    let prune = "DELETE FROM a2a_tasks AS t \
                 WHERE (SELECT count(due_ms) FROM a2a_deliveries WHERE task_id = t.id) = 0";
    let writes = [db.pick(&sqlite[..], &[&postgres]), &[heartbeat, prune]].concat();
    let errors = async || {
        let mut errors = 0;
        for sql in &writes {
            let sql = sqlx::AssertSqlSafe(format!("BEGIN; {sql}; ROLLBACK"));
            errors +=
                usize::from(sqlx::raw_sql(sql).execute(&mut db.connection().await).await.is_err());
        }
        errors
    };
    assert_eq!(errors().await, 0);
    db.store().await;
    assert_eq!(errors().await, writes.len());
    assert_eq!(db.number("SELECT max(oldest_compatible) FROM a2a_format").await, 3);
}

async fn a_delivery_that_an_old_server_left_behind_is_woken(db: &Db) {
    left_by_release_2(db).await;
    db.execute("UPDATE a2a_deliveries SET due_ms = NULL, owed_since_ms = NULL, tries = 0").await;
    // The versions of one commit share their write id.
    db.execute("UPDATE a2a_deliveries SET sent_write_id = (SELECT write_id FROM a2a_tasks WHERE id = task_id)").await;
    let copy = Db::sqlite();
    let report = copy.store().await.import_database(&db.url, &ImportOptions::new(), |_| {}).await;
    assert!(report.unwrap().is_clean());
    assert_eq!(copy.store().await.status().await.unwrap().webhooks.owed, 2);
    assert_eq!(db.store().await.status().await.unwrap().webhooks.owed, 2);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres: run scripts/test"]
async fn row_security_hides_no_run_from_the_migration_and_stays_forced() {
    let db = &Db::postgres().await;
    left_by_release_2(db).await;
    let owner = crate::support::role::Role::new(db).await;
    db.execute(&format!(
        "GRANT CREATE ON SCHEMA public TO {0}; \
         DO $$ DECLARE object record; BEGIN FOR object IN \
         SELECT 'TABLE' AS kind, tablename::text AS name FROM pg_tables WHERE tablename LIKE 'a2a%' \
         UNION ALL SELECT 'FUNCTION', proname FROM pg_proc WHERE proname LIKE 'a2a%' \
         UNION ALL SELECT 'TYPE', relname FROM pg_class WHERE relname LIKE 'a2a%' AND relkind = 'c' \
         LOOP EXECUTE format('ALTER %s %I OWNER TO {0}', object.kind, object.name); END LOOP; END $$; \
         ALTER TABLE a2a_tasks ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
        owner.name,
    ))
    .await;
    owner.db.store().await;
    assert_eq!((db.rows_in("a2a_jobs").await, owner.db.rows_in("a2a_tasks").await), (8, 0));
    db.execute(&format!("REASSIGN OWNED BY {} TO CURRENT_USER", owner.name)).await;
}
