//! Whole tasks. One statement reads a task's body and its pending changes, so the two agree.

use a2a::Task;
use serde::de::DeserializeOwned;

use super::tasks::{decode_row, row_columns};
use crate::db::sql::{Statement, list_statements};
use crate::db::{Arg, Dialect, Fetch, Row};
use crate::error::{Error, Result};
use crate::model::change::apply_changes;
use crate::model::limits::is_key;
use crate::model::query::Parts;
use crate::model::row::{FullTask, Stamp, StampedTask};
use crate::model::scope::Scope;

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

/// Whether the change row `c` is a shared one. It then has the count of its versions in place of edits,
/// whose JSON has over 30 bytes.
pub(super) const IS_SHARED: &str = "octet_length(c.artifact_edits) < 16";

pub(super) const STAMP_COLUMNS: &str = "t.created_at, t.version, t.revision";

fn columns_through(parts: Parts, through: &str) -> String {
    let (history, added_history) = match parts.reads_history() {
        true => ("b.history", "coalesce(c.history, 'null')"),
        false => ("CASE WHEN t.message_count IS NOT NULL THEN '[]' END", "'null'"),
    };
    let (artifacts, added_artifacts) = match parts.artifacts {
        true => (
            "b.artifacts",
            format!(
                "CASE WHEN {IS_SHARED} THEN 'null,null,' || c.artifact_edits || ',' || c.event \
                 ELSE coalesce(c.artifacts, 'null') || ',' || coalesce(c.artifact_edits, 'null') END"
            ),
        ),
        false => (
            "CAST(NULL AS TEXT)",
            format!("'null,null,' || CASE WHEN {IS_SHARED} THEN c.artifact_edits ELSE 'null' END"),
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

pub(super) fn decode_task(row: &Row) -> Result<Task> {
    let id = row.text(column::ID)?;
    assemble(id, row).map_err(|reason| Error::corrupt(id, reason))
}

/// From the [`content_columns`], and the [`STAMP_COLUMNS`] that start at `stamp_at`.
pub(super) fn decode_stamped_task(row: &Row, stamp_at: usize) -> Result<StampedTask> {
    let task = decode_task(row)?;
    let int = |n| row.int(stamp_at + n).map_err(|cause| Error::corrupt(&task.id, cause));
    let stamp = Stamp { created_at: int(0)?, version: int(1)?, revision: int(2)? };
    Ok(StampedTask { task, stamp })
}

/// From the [`content_columns`], and the [`row_columns`] that start at `row_at`.
pub(super) fn decode_full_task(row: &Row, row_at: usize) -> Result<FullTask> {
    Ok(FullTask { row: decode_row(row, row_at)?, task: decode_task(row)? })
}

fn assemble(id: &str, row: &Row) -> Result<Task, String> {
    let mut task = Task {
        id: id.to_owned(),
        context_id: row.string(column::CONTEXT_ID).map_err(|cause| cause.to_string())?,
        status: parse(row, column::STATUS, "status")?.ok_or("it has no body")?,
        metadata: parse(row, column::METADATA, "metadata")?,
        history: parse(row, column::HISTORY, "history")?,
        artifacts: parse(row, column::ARTIFACTS, "artifacts")?,
    };
    let changes = match row.optional_text(column::CHANGES) {
        Ok(None) => Vec::new(),
        Ok(Some(joined)) => serde_json::from_str(&format!("[{joined}]"))
            .map_err(|cause| format!("its changes do not decode: {cause}"))?,
        Err(cause) => return Err(cause.to_string()),
    };
    let expected = row.int(column::CHANGE_COUNT).map_err(|cause| cause.to_string())?.max(0);
    apply_changes(&mut task, changes, expected).map(|()| task)
}

fn parse<T: DeserializeOwned>(row: &Row, column: usize, name: &str) -> Result<Option<T>, String> {
    let text = row.optional_text(column).map_err(|cause| cause.to_string())?;
    let parsed = text.map(serde_json::from_str).transpose();
    parsed.map_err(|cause| format!("its {name} column does not decode: {cause}"))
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
    db: impl Fetch,
    id: &str,
    scope: &Scope,
    reads_history: bool,
) -> Result<Option<StampedTask>> {
    let statement = if reads_history { &TASK } else { &TASK_WITHOUT_HISTORY };
    let row = visible_row(db, statement, id, scope).await?;
    row.map(|row| decode_stamped_task(&row, EXTRA_AT)).transpose()
}

static FULL_TASK: Statement =
    Statement::new(|dialect| select_with_agent(dialect, Parts::ALL, &row_columns(dialect)));

pub(crate) async fn full_task(db: impl Fetch, id: &str, scope: &Scope) -> Result<Option<FullTask>> {
    let row = visible_row(db, &FULL_TASK, id, scope).await?;
    row.map(|row| decode_full_task(&row, EXTRA_AT)).transpose()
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
    rows.first().map(decode_task).transpose()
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
