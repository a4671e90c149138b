//! Exporting tasks as JSON Lines.

use std::collections::{HashMap, VecDeque};
use std::fmt::Write as _;

use serde_json::{Value, json};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::backup::{self, Record};
use crate::db::queries::belongings::{BelongingsReader, GroupBelongings};
use crate::db::queries::push;
use crate::db::{FORMAT, Fetch, Session, usable_format};
use crate::engine::walk::{Walk, readable_ids};
use crate::error::{Error, Result};
use crate::model::push::PushRow;
use crate::model::query::{Filter, Parts};
use crate::model::row::FullTask;
use crate::model::scope::Scope;
use crate::options::Key;
use crate::{SqlTaskStore, TaskQuery, v03};

/// What each line of an export holds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ExportFormat {
    /// A task with its owner, agent, version, times, push configs, run, owed webhooks, receipts, signals,
    /// timeline and last error, between a header and a trailer. Push configs and stored headers stay encrypted if they
    /// were, and are otherwise there in the clear. So does a task, but reading it takes its key.
    #[default]
    Backup,
    /// A plain A2A 1.0 task, in the clear even if it is stored encrypted.
    V1,
    /// A plain [A2A 0.3](crate::v03) task.
    V03,
    /// A backup that is safe for staging, as [`ImportOptions::without_runs`](crate::ImportOptions::without_runs)
    /// would import it.
    BackupWithoutRuns,
}

/// A group ends once its runs take this much memory.
const GROUP_BYTES: usize = 4 << 20;

/// Reads a database's tasks from one snapshot, a group at a time.
pub(super) struct Records {
    snapshot: Session,
    /// `None` if no task matches.
    walk: Option<Walk>,
    /// `None` if only the tasks are wanted.
    reader: Option<BelongingsReader>,
    /// The tasks that the walk has read and that have not been given yet, and what goes with them.
    waiting: VecDeque<Result<FullTask>>,
    push: HashMap<String, Vec<PushRow>>,
    belongings: GroupBelongings,
}

impl Records {
    /// Every task with all that goes with it.
    pub async fn all(snapshot: Session) -> Result<Self> {
        Self::matching(snapshot, Some(Filter::default()), true).await
    }

    async fn matching(
        mut snapshot: Session,
        mut filter: Option<Filter>,
        is_whole: bool,
    ) -> Result<Self> {
        let mut reader = None;
        if is_whole {
            let format = usable_format(&mut snapshot).await?;
            filter.iter_mut().for_each(|it| it.old_format = (format < FORMAT).then_some(format));
            reader = Some(BelongingsReader::new(&mut snapshot, format).await?);
        }
        let (walk, (waiting, push, belongings)) =
            (filter.map(|it| Walk::new(it, Parts::ALL)), Default::default());
        Ok(Self { snapshot, walk, reader, waiting, push, belongings })
    }

    pub async fn next(&mut self) -> Result<Option<Vec<Result<Record>>>> {
        if self.waiting.is_empty() && !self.read_group().await? {
            return self.snapshot.commit().await.map(|()| None);
        }
        let (mut records, mut bytes) = (Vec::new(), 0);
        while bytes < GROUP_BYTES
            && let Some(stored) = self.waiting.pop_front()
        {
            match self.record_of(stored).await {
                Ok((record, damage)) => {
                    bytes += record.provenance.as_ref().map_or(0, |it| it.belongings.len());
                    records.push(Ok(record));
                    records.extend(damage.map(Err));
                }
                Err(error) if error.is_unreadable() => records.push(Err(error)),
                Err(error) => return Err(error),
            }
        }
        Ok(Some(records))
    }

    /// If only its run or its signals are damaged, that error comes with it.
    async fn record_of(&mut self, stored: Result<FullTask>) -> Result<(Record, Option<Error>)> {
        let stored = stored?;
        self.snapshot.vault().key_of(&stored.row)?;
        let (belongings, damage) = match &self.reader {
            Some(reader) => {
                reader.of_task(&mut self.snapshot, &mut self.belongings, &stored.row).await?
            }
            None => Default::default(),
        };
        let push = self.push.remove(&stored.row.id).unwrap_or_default();
        Ok((Record::from_rows(stored, push, belongings)?, damage))
    }

    /// Returns whether there was one.
    async fn read_group(&mut self) -> Result<bool> {
        let group = match &mut self.walk {
            Some(walk) => walk.next(&mut self.snapshot).await?,
            None => None,
        };
        let Some(group) = group else {
            return Ok(false);
        };
        if let Some(reader) = &self.reader {
            let ids = readable_ids(&group);
            self.push = push::configs(&mut self.snapshot, &ids, &Scope::ALL).await?;
            self.belongings = reader
                .of_group(
                    &mut self.snapshot,
                    &Vec::from_iter(group.iter().flatten().map(|it| &it.row)),
                )
                .await?;
        }
        self.waiting = group.into();
        Ok(true)
    }
}

/// Export.
impl SqlTaskStore {
    /// Writes every task as JSON Lines, in id order with sorted keys, from one snapshot of a live
    /// database. Returns how many there were; `progress` hears the count so far.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> a2a_sql_store::Result<()> {
    /// use a2a_sql_store::{ExportFormat, ImportOptions, SqlTaskStore};
    ///
    /// let old = SqlTaskStore::connect("sqlite::memory:").await?;
    /// let mut backup = Vec::new();
    /// old.export(ExportFormat::Backup, &mut backup, |_| {}).await?;
    ///
    /// let new = SqlTaskStore::connect("sqlite::memory:").await?;
    /// let report = new.import(&backup[..], &ImportOptions::new(), |_| {}).await?;
    /// assert!(report.is_clean());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Io`], and [`Error::Invalid`] on a scoped handle. If a task cannot be read, all the others are
    /// written first and then its [`Error::Corrupt`] or [`Error::Key`] is returned. Such a backup says so
    /// when it is imported.
    pub async fn export(
        &self,
        format: ExportFormat,
        output: impl AsyncWrite + Unpin,
        progress: impl FnMut(u64),
    ) -> Result<u64> {
        self.require_unscoped()?;
        self.export_matching(&TaskQuery::new(), format, output, progress).await
    }

    /// As [`Self::export`], for the tasks that match, such as an owner's or an agent's. Each is
    /// written whole, whatever the query says of pages, history and artifacts.
    ///
    /// # Errors
    ///
    /// As [`Self::export`], but a scoped handle exports its own tasks. An owner, an agent or a context
    /// that no task can have is [`Error::Invalid`].
    pub async fn export_matching(
        &self,
        query: &TaskQuery,
        format: ExportFormat,
        mut output: impl AsyncWrite + Unpin,
        mut progress: impl FnMut(u64),
    ) -> Result<u64> {
        query.check_keys()?;
        let filter = query.filter(&self.scope, self.vault())?;
        let is_backup = matches!(format, ExportFormat::Backup | ExportFormat::BackupWithoutRuns);
        self.traced("export", async {
            let mut records =
                Records::matching(self.db().snapshot().await?, filter, is_backup).await?;
            let (mut written, mut unreadable, mut first_corrupt) = (0, 0, None);
            let mut lines = String::new();
            if is_backup {
                append_line(&mut lines, json!({backup::HEADER: backup::VERSION}));
            }
            while let Some(group) = records.next().await? {
                for record in group {
                    match record {
                        Ok(record) => {
                            let key = self.task_key(record.is_sealed());
                            append_line(&mut lines, format.line(record, key)?);
                            written += 1;
                        }
                        Err(corrupt) => {
                            first_corrupt.get_or_insert(corrupt);
                            unreadable += 1;
                        }
                    }
                }
                output.write_all(std::mem::take(&mut lines).as_bytes()).await?;
                progress(written);
            }
            if is_backup {
                append_line(
                    &mut lines,
                    json!({backup::TRAILER: {"tasks": written, "unreadable": unreadable}}),
                );
            }
            output.write_all(lines.as_bytes()).await?;
            output.flush().await?;
            first_corrupt.map_or(Ok(written), Err)
        })
        .await
    }
}

impl ExportFormat {
    fn line(self, record: Record, key: Option<&Key>) -> Result<Value> {
        match self {
            Self::Backup => record.to_line(key),
            Self::BackupWithoutRuns => record.without_runs().to_line(key),
            Self::V1 => Ok(json!(*record.task)),
            Self::V03 => Ok(v03::to_json(&record.task)),
        }
    }
}

/// Appends `value` with sorted keys. JSON allows some characters raw that a terminal would obey or
/// a tool would split a line at, so those are escaped too.
fn append_line(lines: &mut String, mut value: Value) {
    value.sort_all_objects();
    let json = value.to_string();
    let mut written = 0;
    for (at, raw) in json
        .char_indices()
        .filter(|(_, c)| matches!(c, '\u{7f}'..='\u{9f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'))
    {
        let _ = write!(lines, "{}\\u{:04x}", &json[written..at], u32::from(raw));
        written = at + raw.len_utf8();
    }
    lines.push_str(&json[written..]);
    lines.push('\n');
}
