//! Whole tasks. One statement reads a task's body and its pending changes, so the two agree.

use std::borrow::Cow;

use a2a::Task;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::tasks::{decode_row, row_columns};
use crate::db::sql::{Statement, list_statements};
use crate::db::{Arg, Dialect, Fetch, Row};
use crate::error::{Error, Result};
use crate::model::change::apply_changes;
use crate::model::limits::is_key;
use crate::model::packed::COUNT_IS_SHORTER_THAN;
use crate::model::query::Parts;
use crate::model::row::{FullTask, Stamp, StampedTask};
use crate::model::scope::Scope;
use crate::model::sealing::RowName;
use crate::vault::{Vault, holds_sealed};

list_statements!(TASK, TASK_WITHOUT_HISTORY, FULL_TASK, TASK_AT);

/// Where the [`content_columns`] sit in a row.
pub(super) mod column {
    pub const ID: usize = 0;
    pub const OWNER: usize = 1;
    pub const CONTEXT_ID: usize = 2;
    pub const STATUS_TIME: usize = 3;
    pub const STATUS: usize = 4;
    pub const METADATA: usize = 5;
    pub const HISTORY: usize = 6;
    pub const ARTIFACTS: usize = 7;
    pub const CHANGE_COUNT: usize = 8;
    pub const CHANGES: usize = 9;
    /// The first column after them.
    pub const END: usize = 10;
}

/// The body `b` of task `t`, and its pending changes joined into one column, so that one row is
/// one whole task. The payloads are only joined as text: no JSON operator sees them.
/// Most of a read's cost is per column, so the rest of the task's row is read only where it is used.
pub(super) fn content_columns(parts: Parts) -> String {
    columns_through(parts, if parts.artifacts { "t.version" } else { "t.listed_version" })
}

/// Whether the change row `c` is a shared one.
pub(super) fn is_shared() -> String {
    format!("octet_length(c.artifact_edits) < {COUNT_IS_SHORTER_THAN}")
}

pub(super) const STAMP_COLUMNS: &str = "t.created_at, t.version, t.revision";

fn columns_through(parts: Parts, through: &str) -> String {
    let (history, added_history) = match parts.reads_history() {
        true => ("b.history", "coalesce(c.history, 'null')"),
        false => ("CASE WHEN t.message_count IS NOT NULL THEN '[]' END", "'null'"),
    };
    let is_shared = is_shared();
    let (artifacts, added_artifacts) = match parts.artifacts {
        true => (
            "b.artifacts",
            format!(
                "CASE WHEN {is_shared} THEN 'null,null,' || c.artifact_edits || ',' || c.event \
                 ELSE coalesce(c.artifacts, 'null') || ',' || coalesce(c.artifact_edits, 'null') END"
            ),
        ),
        false => (
            "CAST(NULL AS TEXT)",
            format!("'null,null,' || CASE WHEN {is_shared} THEN c.artifact_edits ELSE 'null' END"),
        ),
    };
    format!(
        "t.id, t.owner, t.context_id, t.status_time, b.status, b.metadata, {history}, {artifacts}, \
         {through} - t.folded_version, \
         CASE WHEN {through} > t.folded_version AND b.task_id IS NOT NULL THEN (\
         SELECT string_agg('[' || c.version || ',' || coalesce(c.status, 'null') || ',' \
         || coalesce(c.metadata, 'null') || ',' || {added_history} || ',' \
         || {added_artifacts} || ']', ',') FROM a2a_task_changes c \
         WHERE c.task_id = t.id AND c.version > t.folded_version AND c.version <= {through}) END"
    )
}

/// Joins the body only if the `parts` of its task take at most `max_bytes`. Neither database reads
/// a value to tell its length.
pub(super) fn join_small_body(dialect: Dialect, parts: Parts, max_bytes: usize) -> String {
    let columns =
        [("metadata", true), ("history", parts.reads_history()), ("artifacts", parts.artifacts)];
    let read = columns.into_iter().filter(|(_, is_read)| *is_read);
    let sizes =
        String::from_iter(read.map(|(name, _)| format!(" + coalesce(octet_length({name}), 0)")));
    let on = format!(
        "task_id = t.id AND (t.size + t.pending_size <= {max_bytes} \
         OR t.pending_size + t.status_size{sizes} <= {max_bytes})"
    );
    dialect.left_join("a2a_task_bodies", "b", &on)
}

pub(super) fn decode_task(row: &Row, vault: &Vault) -> Result<Task> {
    let id = row.text(column::ID)?;
    let damaged = |cause| Error::corrupt(id, cause);
    let mut task = Task {
        id: id.to_owned(),
        context_id: row.string(column::CONTEXT_ID).map_err(damaged)?,
        status: parse(row, vault, column::STATUS, "status")?
            .ok_or_else(|| Error::corrupt(id, "it has no body"))?,
        metadata: parse(row, vault, column::METADATA, "metadata")?,
        history: parse(row, vault, column::HISTORY, "history")?,
        artifacts: parse(row, vault, column::ARTIFACTS, "artifacts")?,
    };
    let changes = match row.optional_text(column::CHANGES).map_err(damaged)? {
        Some(joined) => parse_changes(id, &open_changes(id, vault, format!("[{joined}]"))?)?,
        None => Vec::new(),
    };
    let expected = row.int(column::CHANGE_COUNT).map_err(damaged)?.max(0);
    apply_changes(&mut task, changes, expected).map_err(|reason| Error::corrupt(id, reason))?;
    Ok(task)
}

/// From the [`content_columns`], and the [`STAMP_COLUMNS`] that start at `stamp_at`.
pub(super) fn decode_stamped_task(
    row: &Row,
    vault: &Vault,
    stamp_at: usize,
) -> Result<StampedTask> {
    let task = decode_task(row, vault)?;
    let int = |n| row.int(stamp_at + n).map_err(|cause| Error::corrupt(&task.id, cause));
    let stamp = Stamp { created_at: int(0)?, version: int(1)?, revision: int(2)? };
    Ok(StampedTask { task, stamp })
}

/// From the [`content_columns`], and the [`row_columns`] that start at `row_at`.
pub(super) fn decode_full_task(row: &Row, vault: &Vault, row_at: usize) -> Result<FullTask> {
    Ok(FullTask { row: decode_row(row, row_at)?, task: decode_task(row, vault)? })
}

fn parse<T: DeserializeOwned>(
    row: &Row,
    vault: &Vault,
    column: usize,
    name: &str,
) -> Result<Option<T>> {
    let id = row.text(column::ID)?;
    let Some(stored) = row.optional_text(column).map_err(|cause| Error::corrupt(id, cause))? else {
        return Ok(None);
    };
    let parsed = serde_json::from_str(&vault.open(RowName::Body.place(id, name), stored)?);
    let damaged =
        |cause| Error::undecodable(id, format_args!("its {name} column does not decode"), &cause);
    parsed.map(Some).map_err(damaged)
}

fn parse_changes<'a, T: Deserialize<'a>>(id: &str, json: &'a str) -> Result<Vec<T>> {
    serde_json::from_str(json)
        .map_err(|cause| Error::undecodable(id, "its changes do not decode", &cause))
}

/// The joined changes, with each sealed value replaced by its text.
fn open_changes(id: &str, vault: &Vault, json: String) -> Result<String> {
    /// The column that each element of a change comes from.
    const COLUMNS: [&str; 8] = [
        "version",
        "status",
        "metadata",
        "history",
        "artifacts",
        "artifact_edits",
        "count",
        "event",
    ];
    if !holds_sealed(&json) {
        return Ok(json);
    }
    let open = |change: Vec<&RawValue>| {
        let row = RowName::Change(change.first().and_then(|it| it.get().parse().ok()).unwrap_or(0));
        let values = change.iter().zip(COLUMNS);
        let values =
            values.map(|(value, column)| vault.open_element(row.place(id, column), value.get()));
        Ok(values.collect::<Result<Vec<Cow<'_, str>>>>()?.join(","))
    };
    let changes = parse_changes(id, &json)?.into_iter().map(open).collect::<Result<Vec<_>>>()?;
    Ok(format!("[[{}]]", changes.join("],[")))
}

fn one_task(dialect: Dialect) -> String {
    format!("FROM a2a_tasks t {} WHERE t.id = $1", dialect.join_body())
}

/// The content, the agent that [`visible_row`] checks, and from [`EXTRA_AT`] on the `extra` columns.
fn select_with_agent(dialect: Dialect, parts: Parts, extra: &str) -> String {
    let (content, agent) = (content_columns(parts), dialect.task_agent());
    format!("SELECT {content}, {agent}, {extra} {}", one_task(dialect))
}

const AGENT_AT: usize = column::END;
const EXTRA_AT: usize = AGENT_AT + 1;

static TASK: Statement =
    Statement::new(|dialect| select_with_agent(dialect, Parts::ALL, STAMP_COLUMNS));
static TASK_WITHOUT_HISTORY: Statement = Statement::new(|dialect| {
    select_with_agent(dialect, Parts { history: Some(0), ..Parts::ALL }, STAMP_COLUMNS)
});

/// Unless it `reads_history`, a history is left empty.
pub(crate) async fn task(
    mut db: impl Fetch,
    id: &str,
    scope: &Scope,
    reads_history: bool,
) -> Result<Option<StampedTask>> {
    let statement = if reads_history { &TASK } else { &TASK_WITHOUT_HISTORY };
    let row = visible_row(&mut db, statement, id, scope).await?;
    row.map(|row| decode_stamped_task(&row, db.vault(), EXTRA_AT)).transpose()
}

static FULL_TASK: Statement =
    Statement::new(|dialect| select_with_agent(dialect, Parts::ALL, &row_columns(dialect)));

pub(crate) async fn full_task(
    mut db: impl Fetch,
    id: &str,
    scope: &Scope,
) -> Result<Option<FullTask>> {
    let row = visible_row(&mut db, &FULL_TASK, id, scope).await?;
    row.map(|row| decode_full_task(&row, db.vault(), EXTRA_AT)).transpose()
}

static TASK_AT: Statement = Statement::new(|dialect| {
    format!(
        "SELECT {} {} AND $2 BETWEEN t.folded_version AND t.version",
        columns_through(Parts::ALL, "$2"),
        one_task(dialect),
    )
});

/// The task as it was at a version, unless its body has been folded past that.
pub(crate) async fn task_at(mut db: impl Fetch, id: &str, version: i64) -> Result<Option<Task>> {
    let rows = db.fetch(TASK_AT.sql(), &[Arg::Text(id), Arg::Int(version)]).await?;
    rows.first().map(|row| decode_task(row, db.vault())).transpose()
}

/// A task outside the scope is as absent as one that was never stored.
async fn visible_row(
    mut db: impl Fetch,
    statement: &'static Statement,
    id: &str,
    scope: &Scope,
) -> Result<Option<Row>> {
    if !is_key(id) {
        return Ok(None);
    }
    match db.fetch(statement.sql(), &[Arg::Text(id)]).await?.pop() {
        Some(row)
            if scope.contains(row.optional_text(column::OWNER)?, row.optional_text(AGENT_AT)?) =>
        {
            Ok(Some(row))
        }
        _ => Ok(None),
    }
}
