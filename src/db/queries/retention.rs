//! Finding the tasks and the change rows that are old enough to go.

use std::ops::Range;

use super::tasks::{decode_row, row_columns};
use crate::db::sql::{LOCK_CLASS, Statement, list_statements};
use crate::db::{Arg, Fetch, Row};
use crate::error::Result;
use crate::model::row::TaskRow;

list_statements!(
    ENDED,
    COUNT_ENDED,
    IDLE,
    COUNT_IDLE,
    COUNT_OWED,
    DUE_FOR_TRIM,
    LOCK_CAP,
    LOCK_EARLIEST_ENDED
);

/// A task `t` stays while a webhook is owed its ending.
const NOT_OWED: &str = " AND (SELECT count(due_ms) FROM a2a_outbox WHERE task_id = t.id) = 0";

/// Which tasks are old, by a time in nanoseconds.
#[derive(Clone, Copy)]
pub(crate) enum Old {
    EndedBefore(i64),
    /// Tasks that have not ended, have no open turn, and were last written before this.
    IdleSince(i64),
}

const IDLE_TASKS: &str = "FROM a2a_tasks WHERE shard >= 0 AND state IN \
    ('unspecified', 'submitted', 'working', 'input-required', 'auth-required') \
    AND updated_at < $1 AND lease_token IS NULL";

static ENDED: Statement = Statement::new(|dialect| {
    format!(
        "SELECT id, revision, ended_at FROM a2a_tasks t WHERE ended_at < $1 AND ended_at >= $3\
         {NOT_OWED} AND id NOT IN (SELECT w.value FROM {}) ORDER BY ended_at LIMIT $2{}",
        dialect.list("$4"),
        dialect.skip_locked(),
    )
});
// Idle tasks have no order to go on in, so the place stays as it was.
static IDLE: Statement = Statement::new(|dialect| {
    format!(
        "SELECT id, revision, $3 + 0 {IDLE_TASKS} AND id NOT IN (SELECT w.value FROM {}) LIMIT $2{}",
        dialect.list("$4"),
        dialect.skip_locked(),
    )
});

pub(crate) struct OldTask {
    pub id: String,
    pub revision: i64,
    /// Where the next search can start, so that it passes over no task twice.
    pub place: i64,
}

/// Passes over the tasks that others have locked.
pub(crate) async fn old_tasks(
    mut db: impl Fetch,
    old: Old,
    from_place: i64,
    except: &[String],
    limit: i64,
) -> Result<Vec<OldTask>> {
    let (statement, time) = match old {
        Old::EndedBefore(time) => (&ENDED, time),
        Old::IdleSince(time) => (&IDLE, time),
    };
    let args = [Arg::Int(time), Arg::Int(limit), Arg::Int(from_place), Arg::Texts(except)];
    let decode =
        |row: &Row| Ok(OldTask { id: row.string(0)?, revision: row.int(1)?, place: row.int(2)? });
    db.fetch(statement.sql(), &args).await?.iter().map(decode).collect()
}

static COUNT_ENDED: Statement =
    Statement::new(|_| format!("SELECT count(*) FROM a2a_tasks t WHERE ended_at < $1{NOT_OWED}"));
static COUNT_IDLE: Statement = Statement::new(|_| format!("SELECT count(*) {IDLE_TASKS}"));

pub(crate) async fn count_old_tasks(mut db: impl Fetch, old: Old) -> Result<u64> {
    let (statement, time) = match old {
        Old::EndedBefore(time) => (&COUNT_ENDED, time),
        Old::IdleSince(time) => (&COUNT_IDLE, time),
    };
    Row::count(&db.fetch(statement.sql(), &[Arg::Int(time)]).await?)
}

static COUNT_OWED: Statement = Statement::new(|dialect| {
    format!(
        "SELECT count(DISTINCT t.id) FROM a2a_outbox d {} \
         WHERE d.due_ms IS NOT NULL AND t.ended_at IS NOT NULL",
        dialect.join("a2a_tasks", "t", "id = d.task_id"),
    )
});

/// How many ended tasks stay only for a webhook.
pub(crate) async fn count_owed(mut db: impl Fetch) -> Result<u64> {
    Row::count(&db.fetch(COUNT_OWED.sql(), &[]).await?)
}

static DUE_FOR_TRIM: Statement = Statement::new(|dialect| {
    format!(
        "SELECT id, trim_since FROM a2a_tasks t WHERE trim_since >= $4 AND trim_since < $1 \
         AND id NOT IN (SELECT w.value FROM {}) \
         ORDER BY trim_since LIMIT $3{}",
        dialect.list("$2"),
        dialect.skip_written("t"),
    )
});

/// Tasks with change rows that were folded within `times`, and when, but for those that others have locked.
pub(crate) async fn due_for_trim(
    mut db: impl Fetch,
    times: Range<i64>,
    except: &[String],
    limit: i64,
) -> Result<Vec<(String, i64)>> {
    let args = [Arg::Int(times.end), Arg::Texts(except), Arg::Int(limit), Arg::Int(times.start)];
    let rows = db.fetch(DUE_FOR_TRIM.sql(), &args).await?;
    // A damaged time must not hide its task, whose trim reports it.
    rows.iter().map(|row| Ok((row.string(0)?, row.int(1).unwrap_or(times.start)))).collect()
}

static LOCK_CAP: Statement = Statement::new(|dialect| {
    dialect.pick(
        "SELECT 0".into(),
        format!(
            "SELECT 0::bigint FROM \
             pg_advisory_xact_lock({LOCK_CLASS}, 'a2a_tasks'::regclass::oid::integer)"
        ),
    )
});

/// Excludes other capped creates until the transaction ends.
pub(crate) async fn lock_cap(mut db: impl Fetch) -> Result<()> {
    db.fetch(LOCK_CAP.sql(), &[]).await.map(drop)
}

static LOCK_EARLIEST_ENDED: Statement = Statement::new(|dialect| {
    format!(
        "SELECT {} FROM a2a_tasks t WHERE t.ended_at IS NOT NULL{NOT_OWED} \
         ORDER BY t.ended_at LIMIT $1{}",
        row_columns(dialect),
        dialect.skip_locked(),
    )
});

/// Passes over the rows that others have locked. A damaged row is an error in its own place.
pub(crate) async fn lock_earliest_ended(
    mut db: impl Fetch,
    limit: i64,
) -> Result<Vec<Result<TaskRow>>> {
    let rows = db.fetch(LOCK_EARLIEST_ENDED.sql(), &[Arg::Int(limit)]).await?;
    Ok(rows.iter().map(|row| decode_row(row, 0)).collect())
}
