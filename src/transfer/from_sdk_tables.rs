//! Importing from an official SDK's database, which has a table of tasks, and one of push configs.

use std::collections::HashMap;

use super::backup::PushConfig;
use super::import::Importer;
use super::sources::sdk_rows::Sdk;
use super::sources::{ImportSource, javascript, python};
use crate::ImportOptions;
use crate::db::Session;
use crate::db::queries::sdk_tables::{ConfigTable, Layout, SdkKey, Table, TaskTable};
use crate::error::{Error, Result};
use crate::model::json::fields::Notes;

const KEYS_PER_FETCH: usize = 512;
const GROUP_BYTES: usize = 2 << 20;

pub struct SdkTables {
    sdk: Sdk,
    tasks: TaskTable,
    push_configs: Option<ConfigTable>,
    /// The ids that several rows have, each with the first of those rows that has been read.
    shared_ids: HashMap<String, Option<SdkKey>>,
}

impl SdkTables {
    /// Returns `None` if there is no table of tasks. A missing one that the user named is an error.
    pub async fn find(snapshot: &mut Session, options: &ImportOptions) -> Result<Option<Self>> {
        let name = options.tasks_table.as_deref().unwrap_or("tasks");
        let table = Table::describe(&mut *snapshot, name).await?;
        let sdk = match table.layout() {
            Layout::Python => python::SDK,
            Layout::Javascript => javascript::SDK,
        };
        let Some(tasks) = found(table.of_tasks(sdk.layout), &options.tasks_table)? else {
            return Ok(None);
        };
        let name = options.push_configs_table.as_deref().unwrap_or("push_notification_configs");
        let table = Table::describe(snapshot, name).await?;
        let push_configs = found(table.of_push_configs(sdk.layout), &options.push_configs_table)?;
        Ok(Some(Self { sdk, tasks, push_configs, shared_ids: HashMap::new() }))
    }

    pub fn source(&self) -> ImportSource {
        self.sdk.source
    }

    pub async fn copy(
        mut self,
        snapshot: &mut Session,
        importer: &mut Importer<'_, impl FnMut(u64)>,
    ) -> Result<()> {
        importer.sources.insert(self.sdk.source);
        self.note_tables(&mut importer.report.notes);
        if self.sdk.layout == Layout::Javascript {
            importer.ids_are_per_owner = true;
            let ids = self.tasks.shared_ids(&mut *snapshot).await?;
            self.shared_ids = ids.into_iter().map(|id| (id, None)).collect();
        }
        let (mut after, mut rows_read) = (None::<SdkKey>, 0);
        loop {
            let sizes = self.tasks.sizes(&mut *snapshot, after.as_ref(), KEYS_PER_FETCH).await?;
            let (mut rest, max_bytes) = (&sizes[..], importer.max_record_bytes());
            while let Some((first, size)) = rest.first() {
                let rows = if *size > max_bytes {
                    let reason =
                        format!("the row is {size} bytes long, which is more than a task may be");
                    importer.refuse(None, Some(first.id()), Error::Invalid(reason));
                    1
                } else {
                    let rows = group_length(rest);
                    self.copy_group(snapshot, after.as_ref(), rows, importer).await?;
                    rows
                };
                (after, rest) = (Some(rest[rows - 1].0.clone()), &rest[rows..]);
            }
            rows_read += sizes.len() as u64;
            if sizes.len() < KEYS_PER_FETCH {
                return self.report_unread(snapshot, rows_read, importer).await;
            }
        }
    }

    fn note_tables(&self, notes: &mut Vec<String>) {
        let mut unknown = self.tasks.unknown_columns();
        match &self.push_configs {
            Some(table) => unknown.extend(table.unknown_columns()),
            None => notes.push(
                "the source has no push_notification_configs table; if it was renamed, give its name"
                    .to_owned(),
            ),
        }
        for (table, column) in unknown {
            notes.push(format!("the column {column:?} of the table {table:?} was left out"));
        }
    }

    async fn copy_group(
        &mut self,
        snapshot: &mut Session,
        after: Option<&SdkKey>,
        rows: usize,
        importer: &mut Importer<'_, impl FnMut(u64)>,
    ) -> Result<()> {
        let mut configs = match &self.push_configs {
            Some(table) => table.of_tasks(&mut *snapshot, &self.tasks, after, rows).await?,
            None => HashMap::new(),
        };
        for row in self.tasks.rows(snapshot, after, rows).await? {
            let (id, mut notes) = (row.key.id(), Notes::default());
            let read = self.check_is_first(&row.key);
            let mut record = match read.and_then(|()| (self.sdk.record)(&row, &mut notes)) {
                Ok(record) => record,
                Err(error) => {
                    importer.refuse(None, Some(id), error);
                    continue;
                }
            };
            if let Some(provenance) = &mut record.provenance {
                provenance.lacks_push_configs = self.push_configs.is_none();
            }
            for stored in configs.remove(&row.key).unwrap_or_default() {
                match (self.sdk.push_config)(&stored, &row, &mut notes) {
                    Ok(mut config) => {
                        (config.id, config.task_id) = (Some(stored.config_id), id.to_owned());
                        record.push_configs.push(PushConfig::Plain(config));
                    }
                    Err(why) => {
                        importer.refuse(None, Some(id), not_imported(&stored.config_id, why))
                    }
                }
            }
            importer.add(record, None, notes).await?;
        }
        Ok(())
    }

    /// Of the rows that share an id, only the first can be imported.
    fn check_is_first(&mut self, key: &SdkKey) -> Result<()> {
        match self.shared_ids.get_mut(key.id()) {
            Some(Some(first)) => Err(Error::Invalid(format!(
                "its id clashes: the task of {key} was not imported, since {first} has one with \
                 the same id; give one of them another id in a copy of the source"
            ))),
            Some(first) => {
                *first = Some(key.clone());
                Ok(())
            }
            None => Ok(()),
        }
    }

    /// Reports the rows that a walk by key does not reach.
    async fn report_unread(
        &self,
        snapshot: &mut Session,
        rows_read: u64,
        importer: &mut Importer<'_, impl FnMut(u64)>,
    ) -> Result<()> {
        let unread = self.tasks.count(&mut *snapshot).await?.saturating_sub(rows_read);
        if unread > 0 {
            let reason =
                format!("{unread} rows were not read, since their key is null or repeated");
            importer.refuse(None, None, Error::Invalid(reason));
        }
        let Some(table) = &self.push_configs else { return Ok(()) };
        for (task_id, config_id) in table.orphans(snapshot, &self.tasks).await? {
            let error = not_imported(&config_id, "its task is not in the source");
            importer.refuse(None, Some(&task_id), error);
        }
        Ok(())
    }
}

/// How many of these rows are fetched together. A large one is fetched alone.
fn group_length(sizes: &[(SdkKey, usize)]) -> usize {
    let mut bytes = 0;
    let fitting = sizes.iter().take_while(|(_, size)| {
        bytes += size;
        bytes <= GROUP_BYTES
    });
    fitting.count().max(1)
}

/// `table` is the table, or a column that it lacks.
fn found<T>(table: Result<T, &str>, named: &Option<String>) -> Result<Option<T>> {
    match (table, named) {
        (Err(column), Some(name)) => {
            Err(Error::Invalid(format!("the source has no table {name:?} with a column {column}")))
        }
        (table, _) => Ok(table.ok()),
    }
}

fn not_imported(config_id: &str, reason: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("push config {config_id:?} was not imported: {reason}"))
}
