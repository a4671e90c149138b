//! What the migration to format 2 promises. Its tables are found in the catalog, so that a table
//! that is added to it is tested too.

use a2a::TaskState;
use a2a_sql_store::{Migration, StoreOptions};

use crate::support::*;

on_both!(rows_go_with_a_task_that_is_deleted_by_plain_sql, the_migration_can_run_twice);

/// Two tasks, whose ids can be read as a value of any column's type.
const TASKS: [&str; 2] = ["0", "1"];

/// A database at format 1. Ann owns the first of `TASKS`, and Bob the second.
async fn at_format_1(db: &Db) {
    db.restore_format_1_with([(TASKS[0], "ann"), (TASKS[1], "bob")]).await;
}

/// Returns the tables that the migration added. Each gets a row for each of `TASKS`.
async fn migrate_and_fill(db: &Db) -> Vec<String> {
    let old = db.tables().await;
    StoreOptions::new().run_migrations(&db.url).await.unwrap();
    let mut new = db.tables().await;
    new.retain(|table| !old.contains(table));
    assert!(!new.is_empty());
    for table in &new {
        if db.is_postgres() {
            drop_checks(db, table).await;
        }
        for id in TASKS {
            let unchecked = db.pick("PRAGMA ignore_check_constraints = ON;", "");
            db.execute(&format!("{unchecked}{}", insert(db, table, id).await)).await;
        }
    }
    new
}

/// The rows that the tests make up would not pass a table's checks.
async fn drop_checks(db: &Db, table: &str) {
    let checks = format!(
        "SELECT conname::text FROM pg_constraint \
         WHERE conrelid = '{table}'::regclass AND contype = 'c'"
    );
    for check in db.texts(&checks).await {
        db.execute(&format!("ALTER TABLE {table} DROP CONSTRAINT {check}")).await;
    }
}

/// A statement that adds a row with `value` in every column that needs one.
async fn insert(db: &Db, table: &str, value: &str) -> String {
    let columns = db.pick(
        format!(
            "SELECT name FROM pragma_table_info('{table}') WHERE \"notnull\" OR name = 'task_id'"
        ),
        format!(
            "SELECT attname::text FROM pg_attribute WHERE attrelid = '{table}'::regclass \
             AND attnum > 0 AND attidentity = '' AND (attnotnull OR attname = 'task_id')"
        ),
    );
    let columns = db.texts(&columns).await;
    let values = vec![value; columns.len()].join("', '");
    format!("INSERT INTO {table} (\"{}\") VALUES ('{values}')", columns.join("\", \""))
}

/// Those of `tables` that hang on a task.
async fn of_tasks(db: &Db, mut tables: Vec<String>) -> Vec<String> {
    let task_tables = db.task_tables().await;
    tables.retain(|table| task_tables.contains(table));
    assert!(!tables.is_empty());
    tables
}

async fn task_ids_in(db: &Db, table: &str) -> Vec<String> {
    db.texts(&format!("SELECT task_id FROM {table} ORDER BY task_id")).await
}

async fn rows_go_with_a_task_that_is_deleted_by_plain_sql(db: &Db) {
    at_format_1(db).await;
    let new = migrate_and_fill(db).await;
    // A person's session need not have the store's schema in its path.
    let delete =
        db.pick("DELETE FROM a2a_tasks", "SET search_path = ''; DELETE FROM public.a2a_tasks");
    db.execute(&format!("{delete} WHERE id = '0'")).await;
    for table in of_tasks(db, new).await {
        assert_eq!(task_ids_in(db, &table).await, ["1"], "{table}");
    }
    db.execute(delete).await;
    db.assert_no_task_rows().await;
}

async fn the_migration_can_run_twice(db: &Db) {
    at_format_1(db).await;
    let new = migrate_and_fill(db).await;
    if db.is_postgres() {
        // A second run must not undo what an administrator has decided since.
        db.execute(&format!("GRANT SELECT ON {} TO PUBLIC", new.join(", "))).await;
    }
    let state = async || {
        let mut state = db
            .texts(db.pick(
                "SELECT sql FROM sqlite_schema WHERE sql IS NOT NULL ORDER BY name",
                "SELECT concat_ws(' ', oid, relname, relnatts, relacl) FROM pg_class \
                 WHERE relname LIKE 'a2a%' UNION ALL SELECT concat_ws(' ', oid, tgname) \
                 FROM pg_trigger ORDER BY 1",
            ))
            .await;
        for table in db.tables().await {
            state.push(format!("{} rows in {table}", db.rows_in(&table).await));
        }
        state
    };
    let before = state().await;
    let migration = Migration::all(&db.url).unwrap().into_iter().find(|it| it.format == 2);
    db.execute(&format!("BEGIN; {} COMMIT", migration.unwrap().sql)).await;
    assert_eq!(state().await, before);
}

#[cfg(feature = "cli")]
mod reading {
    use super::*;
    use crate::cli::{run, succeed};

    on_both!(format_1_is_imported_unchanged_and_otherwise_refused);

    async fn format_1_is_imported_unchanged_and_otherwise_refused(db: &Db) {
        db.restore("format-1/database").await;
        let tables = db.tables().await;
        let backup = fixture_text(db.pick("format-1/sqlite.backup", "format-1/postgres.backup"));

        for command in ["status", "list", "export", "verify"] {
            let refused = run(db, &[command]).await;
            assert_ne!(refused.code, 0, "{command}");
            assert_mentions(&refused.err, "is at format 1");
            assert_mentions(&refused.err, "a2a-store migrate");
        }
        let copy = db.sibling().await;
        succeed(&copy, &["import", &db.url]).await;
        let copied = succeed(&copy, &["export", "--format", "backup"]).await;
        assert_eq!(crate::format::as_before_format_3(&copied), json_lines(&backup));
        assert_eq!(copy.rows_in("a2a_jobs WHERE task_id = 'streaming'").await, 1);

        assert_eq!(db.tables().await, tables);
        assert_eq!(db.number("SELECT max(format) FROM a2a_format").await, 1);
    }
}

mod roles {
    use a2a_server::RequestHandler;
    use a2a_sql_store::ReplicaHandler;
    use sqlx::AssertSqlSafe;

    use super::*;
    use crate::support::agent::Scripted;
    use crate::support::role::{READ_AND_WRITE, Role};

    on_postgres!(
        a_role_gets_the_rights_on_the_new_tables_that_it_has_on_the_old,
        a_role_that_may_delete_a_task_needs_no_rights_on_the_new_tables,
        row_security_opens_the_new_tables_no_further_than_the_old,
        a_role_that_may_not_migrate_is_refused_at_format_1,
    );

    const ROW_RIGHTS: &str = "SELECT, INSERT, UPDATE, DELETE";

    impl Role<'_> {
        async fn rights_on(&self, table: &str) -> Vec<String> {
            let rights = format!(
                "SELECT name FROM unnest('{{{ROW_RIGHTS}, TRUNCATE, TRIGGER}}'::text[]) name \
                 WHERE has_table_privilege('{table}', name)"
            );
            self.db.texts(&rights).await
        }

        /// How many rows a statement changes. One that row security refuses changes none.
        async fn changes(&self, sql: String) -> u64 {
            let mut connection = self.db.connection().await;
            match sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection).await {
                Ok(done) => done.rows_affected(),
                Err(error) if error.to_string().contains("row-level security") => 0,
                Err(error) => panic!("{error}"),
            }
        }

        async fn assert_runs_a_turn(&self) {
            let replicas = self.admin.rows_in("a2a_heartbeats").await;
            let handler = ReplicaHandler::new(Scripted, self.db.store().await);
            let sent = soon(handler.send_message(&Default::default(), wire::say("ask"))).await;
            let asks = |task: &a2a::Task| task.status.state == TaskState::InputRequired;
            assert!(
                matches!(&sent, Ok(a2a::SendMessageResponse::Task(it)) if asks(it)),
                "{sent:?}"
            );
            let has_heartbeat = async || self.admin.rows_in("a2a_heartbeats").await > replicas;
            eventually("the replica's heartbeat is stored", has_heartbeat).await;
            handler.shutdown(PATIENCE).await;
        }
    }

    async fn a_role_gets_the_rights_on_the_new_tables_that_it_has_on_the_old(db: &Db) {
        at_format_1(db).await;
        let agent = Role::granted(db, READ_AND_WRITE).await;
        let analyst = Role::granted(db, "SELECT ON ALL TABLES IN SCHEMA public").await;
        let outsider = Role::new(db).await;
        db.execute(&format!(
            "REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA public FROM PUBLIC; \
             GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA public TO {}; \
             ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO {}",
            agent.name, outsider.name,
        ))
        .await;

        for table in migrate_and_fill(db).await {
            assert_eq!(agent.rights_on(&table).await.join(", "), ROW_RIGHTS, "{table}");
            assert_eq!(analyst.rights_on(&table).await, ["SELECT"], "{table}");
            assert_eq!(outsider.rights_on(&table).await, [""; 0], "{table}");
        }
        let callable = "SELECT proname::text FROM pg_proc \
                        WHERE proname LIKE 'a2a%' AND has_function_privilege(oid, 'EXECUTE')";
        // The view calls this one, which reads with its caller's own rights.
        assert_eq!(outsider.db.texts(callable).await, ["a2a_is_visible_v2"]);
        agent.assert_runs_a_turn().await;
    }

    async fn a_role_that_may_not_migrate_is_refused_at_format_1(db: &Db) {
        at_format_1(db).await;
        let agent = Role::granted(db, READ_AND_WRITE).await;
        let refusal = StoreOptions::new().connect(&agent.db.url).await.unwrap_err();
        assert_mentions(refusal, "run `a2a-store migrate` as one that may");
    }

    async fn a_role_that_may_delete_a_task_needs_no_rights_on_the_new_tables(db: &Db) {
        at_format_1(db).await;
        let janitor = Role::granted(db, READ_AND_WRITE).await;
        let new = migrate_and_fill(db).await;
        db.execute(&format!("REVOKE ALL ON {} FROM {}", new.join(", "), janitor.name)).await;
        janitor.db.execute("DELETE FROM a2a_tasks").await;
        db.assert_no_task_rows().await;
    }

    async fn row_security_opens_the_new_tables_no_further_than_the_old(db: &Db) {
        at_format_1(db).await;
        let role = || Role::granted(db, READ_AND_WRITE);
        let (agent, ann, outsider) = (role().await, role().await, role().await);
        let reader = role().await;
        for table in db.task_tables().await {
            let anns = if table == "a2a_tasks" { "owner = 'ann'" } else { "task_id = '0'" };
            db.execute(&format!(
                "ALTER TABLE {table} ENABLE ROW LEVEL SECURITY; \
                 CREATE POLICY agent ON {table} TO {} USING (true); \
                 CREATE POLICY reader ON {table} FOR SELECT TO {} USING (true); \
                 CREATE POLICY ann ON {table} TO {} USING ({anns})",
                agent.name, reader.name, ann.name,
            ))
            .await;
        }

        let new = migrate_and_fill(db).await;
        for table in &new {
            assert_eq!(agent.db.rows_in(table).await, 2, "{table}");
            assert_eq!(reader.db.rows_in(table).await, 2, "{table}");
            assert_eq!(reader.changes(format!("DELETE FROM {table}")).await, 0, "{table}");
            assert_eq!(outsider.db.rows_in(table).await, 0, "{table}");
            assert_eq!(outsider.changes(format!("DELETE FROM {table}")).await, 0, "{table}");
            assert_eq!(outsider.changes(insert(db, table, "1").await).await, 0, "{table}");
        }
        for table in of_tasks(db, new).await {
            assert_eq!(task_ids_in(&ann.db, &table).await, ["0"], "{table}");
            assert_eq!(ann.changes(insert(db, &table, "1").await).await, 0, "{table}");
        }
        agent.assert_runs_a_turn().await;
    }
}
