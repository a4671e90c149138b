//! Replicas' heartbeats.

use std::collections::HashMap;

use crate::db::sql::{Statement, durability, list_statements};
use crate::db::{Arg, Fetch, Row};
use crate::error::Result;

list_statements!(BEAT, ALL, FORGET, LEAVE, FREE_LOCKS);

/// What a replica says of itself.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct HeartbeatRow {
    pub id: i64,
    pub name: String,
    pub agent: String,
    pub period_ms: i64,
    /// One more each time.
    pub beat: i64,
    /// Whether it takes resumable runs from the queue.
    pub resumes: bool,
    /// Whether it holds a lock that dies with its process.
    pub has_lock: bool,
    /// Whether the last beat is less than a period old by the database's clock. That clock can jump,
    /// so no replica acts on this. It is not written.
    pub is_recent: bool,
}

// The heartbeat commits as the runs' writes do, so it waits for a standby whenever they would.
static BEAT: Statement = Statement::new(|dialect| {
    format!(
        "INSERT INTO a2a_heartbeats (id, name, agent, period_ms, expires_ms, beat, resumes, has_lock) \
         VALUES ($1, $2, $3, $4, {} + $4, $5, $6, $7) ON CONFLICT (id) DO UPDATE SET \
         expires_ms = excluded.expires_ms, beat = excluded.beat, resumes = excluded.resumes, \
         has_lock = excluded.has_lock RETURNING {}",
        dialect.now_ms(),
        dialect.pick("$8", durability!("$8::bigint <> 0")),
    )
});

pub(crate) async fn beat(mut db: impl Fetch, row: &HeartbeatRow, is_relaxed: bool) -> Result<()> {
    let (id, name, agent) = (Arg::Int(row.id), Arg::Text(&row.name), Arg::Text(&row.agent));
    let numbers =
        [row.period_ms, row.beat, row.resumes.into(), row.has_lock.into(), is_relaxed.into()];
    db.fetch(BEAT.sql(), &[&[id, name, agent][..], &numbers.map(Arg::Int)].concat()).await.map(drop)
}

static ALL: Statement = Statement::new(|dialect| {
    format!(
        "SELECT id, name, agent, period_ms, beat, resumes, has_lock, expires_ms - {} \
         FROM a2a_heartbeats ORDER BY agent, name, id",
        dialect.now_ms()
    )
});

/// By agent and name.
pub(crate) async fn all(mut db: impl Fetch) -> Result<Vec<HeartbeatRow>> {
    let decode = |row: &Row| {
        Ok(HeartbeatRow {
            id: row.int(0)?,
            name: row.string(1)?,
            agent: row.string(2)?,
            period_ms: row.int(3)?,
            beat: row.int(4)?,
            resumes: row.int(5)? != 0,
            has_lock: row.int(6)? != 0,
            is_recent: row.int(7)? >= 0,
        })
    };
    db.fetch(ALL.sql(), &[]).await?.iter().map(decode).collect()
}

static FORGET: Statement = Statement::new(|dialect| {
    format!(
        "DELETE FROM a2a_heartbeats WHERE id IN (SELECT id FROM a2a_heartbeats WHERE id = $1 AND beat = $2{}) \
         AND NOT EXISTS (SELECT 1 FROM a2a_jobs WHERE replica_id = $1) RETURNING id",
        dialect.skip_locked(),
    )
});

/// Removes a heartbeat that is still at `beat`, unless its replica holds a job. Says whether it did.
pub(crate) async fn forget(mut db: impl Fetch, id: i64, beat: i64) -> Result<bool> {
    Ok(!db.fetch(FORGET.sql(), &[Arg::Int(id), Arg::Int(beat)]).await?.is_empty())
}

static LEAVE: Statement = Statement::new(|_| "DELETE FROM a2a_heartbeats WHERE id = $1".into());

pub(crate) async fn leave(mut db: impl Fetch, id: i64) -> Result<()> {
    db.fetch(LEAVE.sql(), &[Arg::Int(id)]).await.map(drop)
}

// The lock is shared and lasts only for this statement, so observers do not disturb each other.
// A standby knows nothing of the primary's locks.
static FREE_LOCKS: Statement = Statement::new(|dialect| {
    format!(
        "SELECT CAST(w.value AS BIGINT), {} FROM {} WHERE {}",
        dialect.pick("0", "pg_try_advisory_xact_lock_shared(w.value::bigint)::int::bigint"),
        dialect.list("$1"),
        dialect.pick("false", "NOT pg_is_in_recovery()"),
    )
});

/// For each replica, whether no other Postgres session holds its advisory lock.
pub(in crate::db) async fn are_locks_free(
    mut db: impl Fetch,
    ids: &[i64],
) -> Result<HashMap<i64, bool>> {
    let ids = Vec::from_iter(ids.iter().map(i64::to_string));
    let rows = db.fetch(FREE_LOCKS.sql(), &[Arg::Texts(&ids)]).await?;
    rows.iter().map(|row| Ok((row.int(0)?, row.int(1)? != 0))).collect()
}
