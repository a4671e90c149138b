//! Importing from another database: this store's, or an official SDK's.

use std::sync::Arc;

use super::export::Records;
use super::from_sdk_tables::SdkTables;
use super::import::Importer;
use crate::db::queries::catalog::{identity, other_tables};
use crate::db::queries::format_2;
use crate::db::{self, Database, Session};
use crate::error::{Error, Result};
use crate::model::json::fields::Notes;
use crate::{ImportOptions, ImportReport, ImportSource, SqlTaskStore};

/// Import from a database.
impl SqlTaskStore {
    /// Imports from the database at `url`, which it only reads, from one snapshot.
    ///
    /// The source may be another of this store's, in which case nothing is lost and its runs go on
    /// here, or the official Python or JavaScript SDK's, with its owners and push configs. SQLAlchemy's
    /// URLs, such as `postgresql+asyncpg://`, work too, and `?schema=NAME` picks a Postgres schema.
    /// Otherwise it behaves as [`Self::import`].
    ///
    /// # Errors
    ///
    /// As [`Self::connect`] for the source, and [`Error::Invalid`] if it holds none of those tables,
    /// or if a replica is running on it. [`ImportOptions::without_runs`] allows the latter.
    pub async fn import_database(
        &self,
        url: &str,
        options: &ImportOptions,
        progress: impl FnMut(u64),
    ) -> Result<ImportReport> {
        self.traced("import", async {
            let importer = Importer::new(self, options, progress)?;
            let mut settings = self.shared.options.for_reading().settings;
            (settings.schema, settings.is_source) = (None, true);
            let url = without_driver(url);
            let source = match db::open::driver(&url, &mut settings).await {
                Err(Error::Schema(_)) => {
                    let path = db::url::trimmed(&url).trim_start_matches("sqlite:");
                    let path = path.strip_prefix("//").unwrap_or(path);
                    let path = path.split_once('?').map_or(path, |(path, _)| path);
                    return Err(Error::Invalid(format!("the source file {path:?} does not exist")));
                }
                driver => Database::new(driver?, settings),
            };
            let report = self.copy_from(&source, options, importer).await;
            source.close().await;
            report
        })
        .await
    }

    async fn copy_from(
        &self,
        source: &Arc<Database>,
        options: &ImportOptions,
        mut importer: Importer<'_, impl FnMut(u64)>,
    ) -> Result<ImportReport> {
        let format = source.format_on_opening().await?;
        let has_store_tables = format > 0;
        let mut snapshot = source.snapshot().await?;
        let sdk_tables = SdkTables::find(&mut snapshot, options).await?;
        // The store is often put in the very database that the SDK used.
        let is_target = identity(&mut snapshot).await? == identity(self.db()).await?;
        match sdk_tables {
            Some(tables) if !has_store_tables || is_target || options.tasks_table.is_some() => {
                tables.copy(&mut snapshot, &mut importer).await?;
                snapshot.commit().await?;
            }
            _ if has_store_tables => {
                if !options.without_runs
                    && let Some(name) = live_replica(source, &mut snapshot, format).await?
                {
                    return Err(Error::Invalid(format!(
                        "the replica {name:?} is running on the source, so both sides would run the \
                         same turns; stop its servers first (one that was killed may count until its \
                         lease has passed), or copy without runs (--without-runs)"
                    )));
                }
                importer.sources.insert(ImportSource::Database);
                // A checkpoint may say that a row of the application's is committed.
                let others = other_tables(&mut snapshot).await?;
                importer.report.notes.extend(match sdk_tables.map(|tables| tables.source()) {
                    Some(sdk) => Some(format!("the source is also {sdk}; name its tasks table to import that")),
                    None if others.is_empty() || is_target => None,
                    None => Some(format!(
                        "the source has tables that are not the store's, such as {others:?}; copy them yourself"
                    )),
                });
                let mut records = Records::all(snapshot).await?;
                while let Some(group) = records.next().await? {
                    for record in group {
                        match record {
                            Ok(record) => importer.add(record, None, Notes::default()).await?,
                            Err(corrupt) => importer.refuse(None, None, corrupt),
                        }
                    }
                }
            }
            _ => {
                return Err(Error::Invalid(format!(
                    "{} has neither a2a-sql-store's tables nor the Python or JavaScript SDK's \
                     `tasks`; if that table was renamed, give its name",
                    source.driver.location()
                )));
            }
        }
        importer.finish().await
    }
}

/// The name of a replica that seems to be alive.
async fn live_replica(
    source: &Arc<Database>,
    snapshot: &mut Session,
    format: i64,
) -> Result<Option<String>> {
    match format {
        ..2 => Ok(None),
        2 => Ok(format_2::live_replicas(snapshot).await?.pop().map(|replica| replica.name)),
        _ => Ok(source.roll_call().await?.live().next().map(|replica| replica.name.clone())),
    }
}

/// SQLAlchemy names a driver after `+`, and starts a SQLite path after a third slash.
fn without_driver(url: &str) -> String {
    match url.split_once("://").and_then(|(scheme, rest)| Some((scheme.split_once('+')?.0, rest))) {
        Some(("sqlite", path)) => format!("sqlite:{}", path.strip_prefix('/').unwrap_or(path)),
        Some((database, rest)) => format!("{database}://{rest}"),
        None => url.to_owned(),
    }
}
