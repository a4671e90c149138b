//! The rows of open turns.

use crate::db::sql::{Statement, list_statements};
use crate::db::{Arg, Dialect, Fetch, Row};
use crate::error::{Error, Result};
use crate::model::run::{RunRow, StoredRequest};

list_statements!(
    ROW,
    RESUMABLE,
    UNKEPT_CHECKPOINT,
    PARKED,
    COUNT_PARKED,
    OVERDUE,
    FORGET_WAIT,
    LOST,
    TAKE
);

/// How many columns [`columns`] selects.
const WIDTH: usize = 10;

fn columns(dialect: Dialect) -> String {
    format!(
        "r.agent, r.phase, r.lease_token, r.replica_id, r.accepted_at, r.accepted_version, \
         r.attempt, r.deadline_ms - {}, r.status_time, r.checkpoint_version",
        dialect.now_ms(),
    )
}

fn decode(id: &str, row: &Row) -> Result<RunRow> {
    let phase = serde_json::from_value(row.text(1)?.into());
    Ok(RunRow {
        agent: row.string(0)?,
        phase: phase.map_err(|cause| Error::corrupt(id, format_args!("its run has an {cause}")))?,
        lease_token: row.optional_int(2)?,
        replica_id: row.optional_int(3)?,
        accepted_at: row.int(4)?,
        accepted_version: row.int(5)?,
        attempt: row.int(6)?,
        deadline_in_ms: row.optional_int(7)?,
        status_time: row.optional_string(8)?,
        is_resumable: row.optional_int(9)?.is_some(),
    })
}

static ROW: Statement = Statement::new(|dialect| {
    format!("SELECT {} FROM a2a_runs r WHERE task_id = $1", columns(dialect))
});

pub(crate) async fn row(mut db: impl Fetch, id: &str) -> Result<Option<RunRow>> {
    db.fetch(ROW.sql(), &[Arg::Text(id)]).await?.first().map(|row| decode(id, row)).transpose()
}

pub(crate) struct Resumable {
    pub row: RunRow,
    pub stored_request: StoredRequest,
    /// The agent's state. `None` until its first checkpoint.
    pub checkpoint: Option<String>,
    /// The task at the checkpoint, if its rows no longer give it.
    pub checkpoint_task: Option<String>,
}

static RESUMABLE: Statement = Statement::new(|dialect| {
    format!(
        "SELECT {}, request, key_id, headers, prior, checkpoint, checkpoint_task FROM a2a_runs r{} \
         WHERE r.task_id = $1 AND lease_token = $2 AND request IS NOT NULL",
        columns(dialect),
        dialect.pick(" JOIN a2a_run_requests q ON q.task_id = r.task_id", ""),
    )
});

/// All that is stored of the resumable run that has this lease.
pub(crate) async fn resumable(
    mut db: impl Fetch,
    id: &str,
    token: i64,
) -> Result<Option<Resumable>> {
    let decode = |row: &Row| {
        let stored_request = StoredRequest {
            checkpoint_version: row.int(WIDTH - 1)?,
            request: row.string(WIDTH)?,
            key_id: row.optional_string(WIDTH + 1)?,
            headers: row.optional_string(WIDTH + 2)?,
            prior: row.optional_string(WIDTH + 3)?,
        };
        let (checkpoint, checkpoint_task) =
            (row.optional_string(WIDTH + 4)?, row.optional_string(WIDTH + 5)?);
        Ok(Resumable { row: decode(id, row)?, stored_request, checkpoint, checkpoint_task })
    };
    db.fetch(RESUMABLE.sql(), &[Arg::Text(id), Arg::Int(token)])
        .await?
        .first()
        .map(decode)
        .transpose()
}

static UNKEPT_CHECKPOINT: Statement = Statement::new(|_| {
    "SELECT checkpoint_version FROM a2a_runs WHERE task_id = $1 AND checkpoint_task IS NULL".into()
});

/// The version of the run's checkpoint, unless the task at that version is kept with the run.
pub(crate) async fn unkept_checkpoint(mut db: impl Fetch, id: &str) -> Result<Option<i64>> {
    let rows = db.fetch(UNKEPT_CHECKPOINT.sql(), &[Arg::Text(id)]).await?;
    rows.first().map_or(Ok(None), |row| row.optional_int(0))
}

/// The parked runs of the agent `$1` that the owner `$2` may see.
fn parked_runs(dialect: Dialect) -> String {
    format!(
        "FROM a2a_runs r {} WHERE r.agent = $1 AND r.phase = 'queued' AND r.attempt > 0 \
         AND r.replica_id IS NULL AND t.lease_token = r.lease_token AND ($2 = '' OR t.owner = $2)",
        dialect.join("a2a_tasks", "t", "id = r.task_id"),
    )
}

static PARKED: Statement = Statement::new(|dialect| {
    format!(
        "SELECT r.task_id, r.lease_token {} ORDER BY r.accepted_at LIMIT $3",
        parked_runs(dialect)
    )
});

/// The task's id and the token of an agent's parked runs, in the order of their messages.
pub(crate) async fn parked(
    mut db: impl Fetch,
    agent: &str,
    owner: Option<&str>,
    limit: i64,
) -> Result<Vec<(String, i64)>> {
    let args = [Arg::Text(agent), Arg::Text(owner.unwrap_or_default()), Arg::Int(limit)];
    let rows = db.fetch(PARKED.sql(), &args).await?;
    rows.iter().map(|row| Ok((row.string(0)?, row.int(1)?))).collect()
}

static COUNT_PARKED: Statement = Statement::new(|dialect| {
    format!(
        "SELECT count(*) FROM (SELECT 1 {} AND r.task_id NOT IN (SELECT w.value FROM {}) LIMIT $4) q",
        parked_runs(dialect),
        dialect.list("$3"),
    )
});

/// Counts as far as `limit`, and leaves out the tasks in `except`.
pub(crate) async fn count_parked(
    mut db: impl Fetch,
    agent: &str,
    owner: Option<&str>,
    except: &[String],
    limit: i64,
) -> Result<u64> {
    let owner = Arg::Text(owner.unwrap_or_default());
    let args = [Arg::Text(agent), owner, Arg::Texts(except), Arg::Int(limit)];
    Row::count(&db.fetch(COUNT_PARKED.sql(), &args).await?)
}

static OVERDUE: Statement = Statement::new(|dialect| {
    format!(
        "SELECT {}, r.task_id FROM a2a_runs r {} WHERE r.agent = $1 AND r.deadline_ms <= {} \
         AND r.replica_id IS NULL AND ($2 = '' OR t.owner = $2) ORDER BY r.deadline_ms LIMIT $3",
        columns(dialect),
        dialect.join("a2a_tasks", "t", "id = r.task_id"),
        dialect.start_ms(),
    )
});

/// An agent's waits and parked runs that are past their deadline, with their tasks' ids.
pub(crate) async fn overdue(
    mut db: impl Fetch,
    agent: &str,
    owner: Option<&str>,
    limit: i64,
) -> Result<Vec<(String, RunRow)>> {
    let args = [Arg::Text(agent), Arg::Text(owner.unwrap_or_default()), Arg::Int(limit)];
    let rows = db.fetch(OVERDUE.sql(), &args).await?;
    rows.iter().map(|row| Ok((row.string(WIDTH)?, decode(row.text(WIDTH)?, row)?))).collect()
}

static FORGET_WAIT: Statement = Statement::new(|_| {
    "DELETE FROM a2a_runs WHERE task_id = $1 AND lease_token IS NULL AND accepted_version = $2"
        .into()
});

/// Removes a wait that its task has left behind.
pub(crate) async fn forget_wait(mut db: impl Fetch, id: &str, wait: &RunRow) -> Result<()> {
    db.fetch(FORGET_WAIT.sql(), &[Arg::Text(id), Arg::Int(wait.accepted_version)]).await.map(drop)
}

static LOST: Statement = Statement::new(|dialect| {
    format!(
        "SELECT r.task_id, r.lease_token FROM a2a_runs r {} \
         WHERE r.agent = $1 AND r.phase IN ('queued', 'running', 'asked') AND r.attempt > 0 \
         AND ($2 = '' OR t.owner = $2) \
         AND t.lease_token IS DISTINCT FROM r.lease_token AND NOT EXISTS (SELECT 1 FROM \
         a2a_replicas h WHERE h.id = r.replica_id AND h.id <> $3 AND h.expires_ms >= {}) LIMIT $4",
        dialect.join("a2a_tasks", "t", "id = r.task_id"),
        dialect.now_ms(),
    )
});

/// The task's id and the token of each of an agent's runs that has lost its lease, and whose
/// replica is `own_replica` or has gone quiet.
pub(crate) async fn lost(
    mut db: impl Fetch,
    agent: &str,
    owner: Option<&str>,
    own_replica: i64,
    limit: i64,
) -> Result<Vec<(String, i64)>> {
    let owner = Arg::Text(owner.unwrap_or_default());
    let args = [Arg::Text(agent), owner, Arg::Int(own_replica), Arg::Int(limit)];
    let rows = db.fetch(LOST.sql(), &args).await?;
    rows.iter().map(|row| Ok((row.string(0)?, row.int(1)?))).collect()
}

static TAKE: Statement = Statement::new(|_| {
    "DELETE FROM a2a_runs WHERE task_id = $1 AND lease_token = $2 AND NOT EXISTS \
     (SELECT 1 FROM a2a_tasks WHERE id = $1 AND lease_token = $2) RETURNING cancel"
        .into()
});

/// What was left of a run that had lost its lease.
pub(crate) struct Taken {
    /// The metadata of the request that canceled it, as JSON.
    pub cancel_metadata: Option<String>,
}

/// Removes the row of a run that has lost its lease. Only one caller gets it.
pub(crate) async fn take(mut db: impl Fetch, id: &str, token: i64) -> Result<Option<Taken>> {
    let rows = db.fetch(TAKE.sql(), &[Arg::Text(id), Arg::Int(token)]).await?;
    rows.first().map(|row| Ok(Taken { cancel_metadata: row.optional_string(0)? })).transpose()
}
