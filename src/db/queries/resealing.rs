//! Finding what is not sealed with the current key, and putting its replacement where it was.
//!
//! A text is *stale* unless it starts as those under that key do, which is the parameter `$2`.

use serde_json::{Value, json};

use super::catalog::CHILD_TABLES;
use super::tasks::listed_tasks;
use crate::db::sql::Sql;
use crate::db::{Arg, Dialect, Fetch, Row};
use crate::error::{Error, Result};
use crate::model::packed::COUNT_IS_SHORTER_THAN;
use crate::model::sealing::{Place, RowName};
use crate::options::Key;
use crate::vault::start_of_texts;

/// Some columns of task text, in one table.
#[derive(Clone, Copy, PartialEq)]
enum Texts {
    Body,
    LastError,
    Change,
    Job,
    Request,
    Signal,
    Receipt,
}

impl Texts {
    const ALL: [Self; 7] = [
        Self::Body,
        Self::LastError,
        Self::Change,
        Self::Job,
        Self::Request,
        Self::Signal,
        Self::Receipt,
    ];

    fn table(self, dialect: Dialect) -> &'static str {
        match self {
            Self::Body => "a2a_task_bodies",
            Self::LastError => dialect.errors(),
            Self::Change => "a2a_task_changes",
            Self::Job => "a2a_jobs",
            Self::Request => dialect.requests(),
            Self::Signal => "a2a_signals",
            Self::Receipt => "a2a_receipts",
        }
    }

    fn columns(self) -> &'static [&'static str] {
        match self {
            Self::Body => &["status", "metadata", "history", "artifacts"],
            Self::LastError => &["last_error"],
            Self::Change => {
                &["status", "metadata", "history", "artifacts", "artifact_edits", "event"]
            }
            Self::Job => &[
                "prior",
                "checkpoint",
                "previous_checkpoint",
                "checkpoint_task",
                "cancel",
                "last_error",
            ],
            Self::Request => &["request"],
            Self::Signal => &["payload"],
            Self::Receipt => &["content"],
        }
    }

    /// The column that tells a task's rows apart, and its type. Where there is only one row, any will do.
    fn row_key(self) -> (&'static str, &'static str) {
        match self {
            Self::Change => ("version", "BIGINT"),
            Self::Signal | Self::Receipt => ("key", "TEXT"),
            Self::Body | Self::LastError | Self::Job | Self::Request => ("task_id", "TEXT"),
        }
    }

    fn row_name(self, row_key: &str) -> RowName<'_> {
        match self {
            Self::Body | Self::LastError => RowName::Body,
            Self::Change => RowName::Change(row_key.parse().unwrap_or(0)),
            Self::Job | Self::Request => RowName::Job,
            Self::Signal => RowName::Signal(row_key),
            Self::Receipt => RowName::Receipt(row_key),
        }
    }

    /// Whether any column of the row `r` is stale.
    fn has_stale(self) -> String {
        Vec::from_iter(self.columns().iter().map(|column| is_stale(column))).join(" OR ")
    }
}

fn is_stale(column: &str) -> String {
    let differs = format!("substr(r.{column}, 1, length($2)) <> $2");
    match column {
        "artifact_edits" => {
            format!("octet_length(r.{column}) >= {COUNT_IS_SHORTER_THAN} AND {differs}")
        }
        _ => differs,
    }
}

/// What of one task is not under the current key.
pub(crate) struct Staleness {
    pub id: String,
    pub is_sealed: bool,
    /// The size of its stale texts. It is more than zero if anything is stale but its secrets.
    pub text_bytes: i64,
    pub has_labels: bool,
    /// Its push configs or its stored headers.
    pub has_secrets: bool,
}

/// One for each of the tasks that exists. Postgres reads only the start of each text.
pub(crate) async fn staleness(
    mut db: impl Fetch,
    ids: &[String],
    key: &Key,
) -> Result<Vec<Staleness>> {
    let dialect = db.dialect();
    let bytes = Texts::ALL.map(|texts| {
        let sizes =
            texts.columns().iter().map(|it| format!(" + coalesce(octet_length(r.{it}), 0)"));
        format!(
            "coalesce((SELECT sum(1{}) FROM {} r WHERE r.task_id = t.id AND ({})), 0)",
            String::from_iter(sizes),
            texts.table(dialect),
            texts.has_stale(),
        )
    });
    let sql = format!(
        "SELECT t.id, {}, {}, \
         (SELECT count(*) FROM a2a_task_labels WHERE task_id = t.id AND substr(key, 1, length($3)) <> $3), \
         (SELECT count(*) FROM a2a_push_configs WHERE task_id = t.id AND coalesce(key_id, '') <> $4) + \
         (SELECT count(headers) FROM a2a_jobs WHERE task_id = t.id AND coalesce(key_id, '') <> $4) FROM {}",
        dialect.task_key(),
        bytes.join(" + "),
        listed_tasks(dialect),
    );
    let decode = |row: &Row| {
        let (sealed_by, labels) = (row.optional_text(1)?, row.int(3)?);
        Ok(Staleness {
            id: row.string(0)?,
            is_sealed: sealed_by.is_some(),
            text_bytes: row.int(2)? + labels + i64::from(sealed_by != Some(&key.name)),
            has_labels: labels > 0,
            has_secrets: row.int(4)? > 0,
        })
    };
    let (start, label_start) = (start_of_texts(key), format!("{}:", key.name));
    let args = [Arg::Texts(ids), Arg::Text(&start), Arg::Text(&label_start), Arg::Text(key.id())];
    db.fetch(Sql::Built(&sql), &args).await?.iter().map(decode).collect()
}

/// The stale texts of one row.
pub(crate) struct StaleRow {
    pub task_id: String,
    texts: Texts,
    row_key: String,
    /// In the order of its columns. `None` leaves a column alone.
    values: Vec<Option<String>>,
}

impl StaleRow {
    pub fn replace_each(
        &mut self,
        mut reseal: impl FnMut(Place<'_>, &str) -> Result<String>,
    ) -> Result<()> {
        let row = self.texts.row_name(&self.row_key);
        for (column, value) in self.texts.columns().iter().zip(&mut self.values) {
            if let Some(value) = value {
                *value = reseal(row.place(&self.task_id, column), value)?;
            }
        }
        Ok(())
    }
}

/// A row that holds something other than text is an error in its own place, beside its task's id.
pub(crate) async fn stale_rows(
    mut db: impl Fetch,
    ids: &[String],
    key: &Key,
) -> Result<Vec<(String, Result<StaleRow>)>> {
    let (dialect, start, mut stale) = (db.dialect(), start_of_texts(key), Vec::new());
    for texts in Texts::ALL {
        let values = texts
            .columns()
            .iter()
            .map(|it| format!(", CASE WHEN {} THEN r.{it} END", is_stale(it)));
        let sql = format!(
            "SELECT r.task_id, CAST(r.{} AS TEXT){} FROM {} {} WHERE {}",
            texts.row_key().0,
            String::from_iter(values),
            dialect.list("$1"),
            dialect.join(texts.table(dialect), "r", "task_id = w.value"),
            texts.has_stale(),
        );
        for row in db.fetch(Sql::Built(&sql), &[Arg::Texts(ids), Arg::Text(&start)]).await? {
            let id = row.string(0)?;
            let decode = || {
                let values = (0..texts.columns().len()).map(|n| row.optional_string(2 + n));
                let values = values.collect::<Result<_>>()?;
                Ok(StaleRow { task_id: id.clone(), texts, row_key: row.string(1)?, values })
            };
            let decoded = decode().map_err(|cause: Error| Error::corrupt(&id, cause));
            stale.push((id, decoded));
        }
    }
    Ok(stale)
}

/// The caller has locked their tasks, which are among `ids`.
pub(crate) async fn replace_rows(
    mut db: impl Fetch,
    ids: &[String],
    mut rows: Vec<StaleRow>,
) -> Result<()> {
    let dialect = db.dialect();
    for texts in Texts::ALL {
        let record = |row: StaleRow| {
            let values = row.values.into_iter().enumerate().map(|(n, it)| (format!("v{n}"), it));
            let names =
                [("id", row.task_id), ("row_key", row.row_key)].map(|(a, b)| (a.into(), Some(b)));
            Value::from_iter(values.chain(names))
        };
        let records = Vec::from_iter(rows.extract_if(.., |row| row.texts == texts).map(record));
        if records.is_empty() {
            continue;
        }
        let (columns, (row_key, key_type)) = (texts.columns().iter().enumerate(), texts.row_key());
        let fields = String::from_iter(columns.clone().map(|(n, _)| format!(", v{n} text")));
        let sets =
            Vec::from_iter(columns.map(|(n, it)| format!("{it} = coalesce(w.v{n}, r.{it})")));
        // Only an equality lets the index find one of a task's many rows. Postgres also gets the ids, so that a
        // plan made while the table was small still reads no other task's.
        let sql = format!(
            "UPDATE {} AS r SET {} FROM {} WHERE r.task_id = w.id \
             AND r.{row_key} = CAST(w.row_key AS {key_type}) AND {}",
            texts.table(dialect),
            sets.join(", "),
            dialect.records("$1", &format!("id text, row_key text{fields}")),
            dialect.pick("$2 IS NOT NULL", "r.task_id = ANY ($2)"),
        );
        let json = Value::Array(records).to_string();
        db.fetch(Sql::Built(&sql), &[Arg::Text(&json), Arg::Texts(ids)]).await?;
    }
    Ok(())
}

/// A job's stored headers.
pub(crate) struct StoredHeaders {
    pub task_id: String,
    pub key_id: Option<String>,
    pub text: String,
}

pub(crate) async fn stale_headers(
    mut db: impl Fetch,
    ids: &[String],
    key: &Key,
) -> Result<Vec<StoredHeaders>> {
    let sql = format!(
        "SELECT r.task_id, r.key_id, r.headers FROM {} {} \
         WHERE r.headers IS NOT NULL AND coalesce(r.key_id, '') <> $2",
        db.dialect().list("$1"),
        db.dialect().join("a2a_jobs", "r", "task_id = w.value"),
    );
    let decode = |row: &Row| {
        Ok(StoredHeaders {
            task_id: row.string(0)?,
            key_id: row.optional_string(1)?,
            text: row.string(2)?,
        })
    };
    db.fetch(Sql::Built(&sql), &[Arg::Texts(ids), Arg::Text(key.id())])
        .await?
        .iter()
        .map(decode)
        .collect()
}

/// The caller has locked their tasks.
pub(crate) async fn replace_headers(mut db: impl Fetch, headers: &[StoredHeaders]) -> Result<()> {
    if headers.is_empty() {
        return Ok(());
    }
    let sql = format!(
        "UPDATE a2a_jobs AS r SET key_id = w.key_id, headers = w.headers FROM {} \
         WHERE r.task_id BETWEEN w.id AND w.id",
        db.dialect().records("$1", "id text, key_id text, headers text"),
    );
    let record =
        |it: &StoredHeaders| json!({"id": it.task_id, "key_id": it.key_id, "headers": it.text});
    let json = Value::from_iter(headers.iter().map(record)).to_string();
    db.fetch(Sql::Built(&sql), &[Arg::Text(&json)]).await.map(drop)
}

pub(crate) async fn is_row_security_active(mut db: impl Fetch) -> Result<bool> {
    if db.dialect() == Dialect::Sqlite {
        return Ok(false);
    }
    let tables = ["a2a_tasks"].iter().chain(&CHILD_TABLES).map(|table| table.to_string());
    let sql = "SELECT count(*) FROM unnest($1::text[]) name WHERE row_security_active(name)";
    Ok(Row::count(&db.fetch(Sql::Built(sql), &[Arg::Texts(&Vec::from_iter(tables))]).await?)? > 0)
}
