//! Roles with few rights: the manual's grants, and the view under row security.

use std::time::Duration;

use a2a_server::{HttpPushSenderConfig, RequestHandler};
use a2a_sql_store::{ExportFormat, ImportOptions, ReplicaHandler, Retention, StoreOptions};
use serde_json::json;

use super::*;
use crate::support::agent::Scripted;
use crate::support::wire::{Webhook, answer, say};

on_postgres!(
    the_manuals_grants_are_enough_for_a_role_without_ddl,
    the_view_shows_what_row_security_allows,
    a_role_that_has_only_the_view_reads_it_while_row_security_is_off,
);

const VIEW: &str = "SELECT id FROM a2a_finished_tasks ORDER BY id";

async fn the_manuals_grants_are_enough_for_a_role_without_ddl(db: &Db) {
    let options = StoreOptions::new().schema("agents");
    options.run_migrations(&db.url).await.unwrap();
    let name = &db.texts("SELECT current_database()::text").await[0];
    db.execute(&format!(
        "REVOKE ALL ON DATABASE {name} FROM PUBLIC; \
         REVOKE ALL ON ALL FUNCTIONS IN SCHEMA agents FROM PUBLIC"
    ))
    .await;
    let role = Role::new(db).await;
    let (_, grants) = include_str!("../../../docs/hosting.md").split_once("```sql\nGRANT").unwrap();
    let grants = format!("GRANT{}", grants.split_once("```").unwrap().0);
    let grants = grants.replace("DATABASE app", &format!("DATABASE {name}"));
    db.execute(&grants.replace("TO agent;", &format!("TO {};", role.name))).await;

    let store = role.db.store_with(options).await;
    store.health().await.unwrap();
    let handler = ReplicaHandler::builder(Scripted, store.clone())
        .push_notifications(HttpPushSenderConfig { validate_urls: false, ..Default::default() })
        .await_input_for(PATIENCE)
        .deduplicate()
        .build();
    let (webhook, params, mut ask) = (Webhook::start().await, Default::default(), say("ask"));
    ask.configuration = from_json(json!({"taskPushNotificationConfig": webhook.config("")}));
    handler.send_message(&params, ask).await.unwrap();
    let id = all_tasks(&store).await.remove(0).id;
    handler.send_message(&params, answer(&id, "burst=2")).await.unwrap();
    set_default(db, "search_path = agents").await;
    webhook.assert_hears_once(db, "TASK_STATE_COMPLETED").await;
    set_default(db, "search_path = DEFAULT").await;
    assert_eq!(db.rows_in("agents.a2a_heartbeats").await, 1);
    handler.shutdown(PATIENCE).await;
    assert_eq!(db.rows_in("agents.a2a_heartbeats").await, 0);

    store.put(completed("labelled").with_metadata(json!({"key": "value"}))).await.unwrap();
    assert!(store.status().await.unwrap().bytes_on_disk > 0);
    let backup = export(&store, ExportFormat::Backup).await;
    let pruned = store.prune(&Retention::new().ended_for(Duration::ZERO)).await.unwrap();
    assert_eq!(pruned.total(), 2);
    let imported = store.import(backup.as_bytes(), &ImportOptions::new(), |_| {}).await;
    assert!(imported.unwrap().is_clean());
    assert_verifies(&store).await;
    assert_eq!(role.db.rows_in("agents.a2a_finished_tasks").await, 2);
}

/// A database at format 1, where Ann and Bob each have a finished task under their own name.
async fn with_finished_tasks(db: &Db) {
    db.restore_format_1_with([("ann", "ann"), ("bob", "bob")]).await;
}

async fn read(role: &Role<'_>, sql: &'static str) -> Result<usize, sqlx::Error> {
    let rows = sqlx::raw_sql(sql).fetch_all(&mut role.db.connection().await).await;
    rows.map(|rows| rows.len())
}

async fn the_view_shows_what_row_security_allows(db: &Db) {
    with_finished_tasks(db).await;
    db.store().await.close().await;
    let role = || Role::granted(db, "SELECT ON ALL TABLES IN SCHEMA public");
    let (ann, outsider) = (role().await, role().await);
    for (table, column) in [("a2a_tasks", "owner"), ("a2a_task_bodies", "task_id")] {
        db.execute(&format!(
            "ALTER TABLE {table} ENABLE ROW LEVEL SECURITY; \
             CREATE POLICY ann ON {table} TO {} USING ({column} = 'ann')",
            ann.name
        ))
        .await;
        assert_eq!(ann.db.texts(VIEW).await, ["ann"], "{table}");
        assert_eq!(outsider.db.texts(VIEW).await, [""; 0], "{table}");
        assert_eq!(db.texts(VIEW).await, ["ann", "bob"]);
        // The reader's own condition must not meet Bob's row, where it would fail.
        let own = "SELECT id FROM a2a_finished_tasks WHERE 1 / (ascii(id) - ascii('b')) < 0";
        assert_eq!(read(&ann, own).await.unwrap(), 1);
        db.execute(&format!("ALTER TABLE {table} DISABLE ROW LEVEL SECURITY")).await;
    }
}

async fn a_role_that_has_only_the_view_reads_it_while_row_security_is_off(db: &Db) {
    with_finished_tasks(db).await;
    let analyst = Role::granted(db, "SELECT ON a2a_finished_tasks").await;
    db.store().await.close().await;
    assert_eq!(analyst.db.texts(VIEW).await, ["ann", "bob"]);

    db.execute("ALTER TABLE a2a_tasks ENABLE ROW LEVEL SECURITY").await;
    assert_mentions(read(&analyst, VIEW).await.unwrap_err(), "permission denied");
}
