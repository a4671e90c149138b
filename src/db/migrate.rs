//! The embedded migrations, and the format marker that says which have run.

use std::sync::Arc;
use std::time::Duration;

use sqlx::SqlSafeStr;
use sqlx::migrate::{Migrate, MigrateError, MigrationType, Migrator};

use super::queries::catalog::{self, FormatMarker};
use super::queries::format_2;
use super::retry::while_busy;
use super::sql::quoted;
use super::{Database, Dialect, Fetch, Session};
use crate::error::{Error, Result};

/// The format that this version runs on. An older database is migrated, or read by `import`.
pub(crate) const FORMAT: i64 = 3;

const HOW_TO_MIGRATE: &str =
    "run `a2a-store migrate` or `sqlx migrate run`, or connect once with migration on";

/// The migration waits this long at most for a dead replica's heartbeat to lapse.
const LONGEST_LAPSE_MS: i64 = 120_000;

/// A migration's work grows with the table, so the timeout of a call bounds only its waits for locks.
const LONGEST_MIGRATION: Duration = Duration::from_secs(3600);

const LEDGER: &str = "a2a_migrations";

/// One of the files in `migrations/`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Migration {
    /// The timestamp that starts its file name.
    pub version: i64,
    /// The rest of its file name, as `sqlx migrate` shows it.
    pub description: &'static str,
    /// The format that it leaves the database in.
    pub format: i64,
    /// Its SQL.
    pub sql: &'static str,
}

impl Migration {
    /// Every migration for the kind of database that `url` names, oldest first. It does not connect.
    ///
    /// # Errors
    ///
    /// [`Error::Config`] if `url` is neither a SQLite nor a Postgres URL.
    pub fn all(url: &str) -> Result<Vec<Self>> {
        super::url::dialect(url).map(migrations)
    }
}

/// Every migration as SQL to run by hand, each in a transaction.
pub(crate) fn script(url: &str, schema: Option<&str>) -> Result<String> {
    let dialect = super::url::dialect(url)?;
    super::url::check_schema(dialect, schema)?;
    let enter = schema.map(quoted).map(|name| {
        format!("CREATE SCHEMA IF NOT EXISTS {name};\nSET LOCAL search_path = {name};\n")
    });
    let enter = enter.unwrap_or_default();
    Ok(migrations(dialect)
        .iter()
        .map(|step| format!("BEGIN;\n{enter}{}COMMIT;\n", step.sql))
        .collect())
}

fn migrations(dialect: Dialect) -> Vec<Migration> {
    macro_rules! migration {
        ($version:literal, $format:literal) => {
            Migration {
                version: $version,
                description: concat!("a2a format ", $format),
                format: $format,
                sql: dialect.pick(
                    migration!("sqlite", $version, $format),
                    migration!("postgres", $version, $format),
                ),
            }
        };
        ($folder:literal, $version:literal, $format:literal) => {
            include_str!(concat!(
                "../../migrations/",
                $folder,
                "/",
                $version,
                "_a2a_format_",
                $format,
                ".sql"
            ))
        };
    }
    vec![
        migration!(20261225000000, 1),
        migration!(20261226000000, 2),
        migration!(20261231000000, 3),
    ]
}

impl Database {
    /// Makes sure that the schema is one we can use, migrating if that is allowed.
    pub async fn prepare(self: &Arc<Self>) -> Result<()> {
        while_busy(self.settings.timeout, || self.prepare_once()).await
    }

    async fn prepare_once(self: &Arc<Self>) -> Result<()> {
        let mut session = self.writer().await?;
        let format = usable_format(&mut session).await?;
        if format == 0 {
            self.check_names(&mut session, format).await?;
        }
        if !self.settings.migrate {
            self.check_is_migrated(format)?;
        }
        if !self.settings.read_only {
            session.run(|connection| connection.adopt()).await?;
        }
        drop(session);
        if format < FORMAT {
            self.migrate(format).await?;
        }
        Ok(())
    }

    /// Refuses a stored format that is older than this version's.
    pub fn check_is_migrated(&self, format: i64) -> Result<()> {
        let problem = match format {
            FORMAT.. => return Ok(()),
            0 => "has no a2a-sql-store tables".to_owned(),
            _ => format!("is at format {format}, and this version needs format {FORMAT}"),
        };
        Err(Error::Schema(format!("{} {problem}; {HOW_TO_MIGRATE}", self.driver.location())))
    }

    async fn migrate(self: &Arc<Self>, stored_format: i64) -> Result<()> {
        let all = migrations(self.dialect());
        // The marker is the authority: the files may have run under another ledger.
        let applied = all.iter().filter(|step| step.format <= stored_format);
        let baseline = applied.map(|step| step.version).max().unwrap_or(0);
        let migrator = migrator(&all);
        let mut session = Session::dedicated(self).await?;
        self.check_names(&mut session, stored_format).await?;
        if stored_format == 2 {
            outwait_old_replicas(&mut session).await?;
        }
        let limit = LONGEST_MIGRATION.max(self.settings.timeout);
        let migrated = session
            .run_for(limit, |connection| connection.migrate(&migrator, baseline, limit))
            .await;
        if let Err(Error::Database(cause)) = migrated {
            return Err(Error::Schema(format!(
                "the migration failed and was rolled back: {cause}; if this user may not create \
                 tables, run `a2a-store migrate` as one that may"
            )));
        }
        migrated?;
        session.await_standbys().await?;
        if usable_format(&mut session).await? < FORMAT {
            return Err(Error::Schema(format!(
                "{LEDGER} lists migrations whose tables are gone; restore the tables, or drop \
                 {LEDGER} to start afresh"
            )));
        }
        Ok(())
    }

    async fn check_names(&self, session: &mut Session, format: i64) -> Result<()> {
        let Some(table) = catalog::clashing_table(session, format).await? else {
            return Ok(());
        };
        Err(Error::Schema(format!(
            "{} has a table {table} that belongs to another library; {}, or rename that table",
            self.driver.location(),
            self.dialect().pick(
                "give this store a file of its own",
                "give this store a schema of its own with the `schema` option (--schema)",
            ),
        )))
    }

    /// The [`usable_format`] of a database that is opened only to be read.
    pub async fn format_on_opening(self: &Arc<Self>) -> Result<i64> {
        let read = || async { usable_format(self.reader().await?).await };
        while_busy(self.settings.timeout, read).await.map_err(|error| self.cannot_open(error))
    }
}

/// Returns once no replica of format 2 can be alive, since the migration would fail its runs' writes.
async fn outwait_old_replicas(session: &mut Session) -> Result<()> {
    let mut first_seen = None;
    loop {
        let live = match format_2::live_replicas(&mut *session).await {
            Ok(live) => live,
            // Another process may have migrated meanwhile.
            Err(_) if usable_format(&mut *session).await? > 2 => return Ok(()),
            Err(error) => return Err(error),
        };
        let beats = Vec::from_iter(live.iter().map(|it| (it.id, it.expires_ms)));
        let first_seen = first_seen.get_or_insert_with(|| beats.clone());
        let is_up = |it: &&format_2::OldReplica| !first_seen.contains(&(it.id, it.expires_ms));
        let problem = if let Some(replica) = live.iter().find(is_up) {
            format!("the server {:?} of an earlier release is still running", replica.name)
        } else if let Some(replica) = live.iter().find(|it| it.ms_left > LONGEST_LAPSE_MS) {
            format!(
                "the server {:?} of an earlier release may be running, since its lease has {} s \
                 left (if it has died, run `DELETE FROM a2a_replicas`)",
                replica.name,
                replica.ms_left / 1000,
            )
        } else if live.is_empty() {
            return Ok(());
        } else {
            tokio::time::sleep(Duration::from_millis(250)).await;
            continue;
        };
        return Err(Error::Schema(format!(
            "{problem}; stop all of that release's servers, and then migrate to format {FORMAT}"
        )));
    }
}

/// The stored format, zero if there is none, or an error if it is too new for this version.
pub(crate) async fn usable_format(database: impl Fetch) -> Result<i64> {
    let Some(FormatMarker { format, oldest_compatible }) = catalog::format_marker(database).await?
    else {
        return Ok(0);
    };
    if oldest_compatible > FORMAT {
        return Err(Error::Schema(format!(
            "the database is at format {format}, which is too new for this version of \
             a2a-sql-store (format {FORMAT}); upgrade a2a-sql-store"
        )));
    }
    Ok(format)
}

fn migrator(migrations: &[Migration]) -> Migrator {
    let steps = migrations.iter().map(|step| {
        let (description, sql) = (step.description.into(), step.sql.into_sql_str());
        sqlx::migrate::Migration::new(step.version, description, MigrationType::Simple, sql, false)
    });
    let mut migrator = Migrator::with_migrations(steps.collect());
    migrator.set_locking(false).set_ignore_missing(true).dangerous_set_table_name(LEDGER);
    migrator
}

/// `run_direct` is what `Migrator::run` and `skip` call; their own futures are not `Send` here.
pub(super) async fn run(
    migrator: &Migrator,
    baseline: i64,
    connection: &mut impl Migrate,
    failed: fn(sqlx::Error) -> Error,
) -> Result<()> {
    let explain = |error| match error {
        MigrateError::Execute(cause) | MigrateError::ExecuteMigration(cause, _) => failed(cause),
        other => {
            Error::Schema(format!("{LEDGER} does not match this version's migrations: {other}"))
        }
    };
    if baseline > 0 {
        migrator.run_direct(Some(baseline), connection, true).await.map_err(explain)?;
    }
    migrator.run_direct(None, connection, false).await.map_err(explain)
}
