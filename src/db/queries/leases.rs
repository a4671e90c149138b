//! Leases and replicas' heartbeats, which expire by the database's clock.

use crate::db::sql::{Statement, durability, list_statements};
use crate::db::{Arg, Fetch};
use crate::error::Result;

list_statements!(RENEW, HEARTBEAT, FORGET_REPLICAS, EXPIRED, COUNT);

// A row that is locked is being written, and a run's writes renew its lease.
static RENEW: Statement = Statement::new(|dialect| {
    format!(
        "UPDATE a2a_tasks SET lease_expires_ms = {} + $2 WHERE {}",
        dialect.now_ms(),
        dialect.pick(
            "lease_token IN (SELECT CAST(value AS INTEGER) FROM json_each($1))",
            "id = ANY (ARRAY(SELECT t.id FROM unnest($1::text[]) w (value), LATERAL \
             (SELECT id FROM a2a_tasks WHERE lease_token = w.value::bigint \
             FOR UPDATE SKIP LOCKED) t))",
        ),
    )
});

/// Leaves versions and revisions alone, so it makes no planned write stale.
pub(crate) async fn renew(mut db: impl Fetch, tokens: &[i64], period_ms: i64) -> Result<()> {
    let tokens = Vec::from_iter(tokens.iter().map(i64::to_string));
    db.fetch(RENEW.sql(), &[Arg::Texts(&tokens), Arg::Int(period_ms)]).await.map(drop)
}

// The heartbeat commits as the runs' writes do, so it waits for a standby whenever they would.
static HEARTBEAT: Statement = Statement::new(|dialect| {
    format!(
        "INSERT INTO a2a_replicas (id, agent, expires_ms, name) VALUES ($1, $2, {} + $3, $5) \
         ON CONFLICT (id) DO UPDATE SET expires_ms = excluded.expires_ms RETURNING {}",
        dialect.now_ms(),
        dialect.pick("$4", durability!("$4::bigint <> 0")),
    )
});

/// What a replica says of itself.
pub(crate) struct HeartbeatRow<'a> {
    pub replica_id: i64,
    pub name: &'a str,
    pub agent: &'a str,
    pub period_ms: i64,
    pub relaxed_durability: bool,
}

pub(crate) async fn heartbeat(mut db: impl Fetch, beat: &HeartbeatRow<'_>) -> Result<()> {
    let (id, relaxed) = (Arg::Int(beat.replica_id), Arg::Int(beat.relaxed_durability.into()));
    let args = [id, Arg::Text(beat.agent), Arg::Int(beat.period_ms), relaxed, Arg::Text(beat.name)];
    db.fetch(HEARTBEAT.sql(), &args).await.map(drop)
}

static FORGET_REPLICAS: Statement = Statement::new(|dialect| {
    format!(
        "DELETE FROM a2a_replicas WHERE id IN (SELECT id FROM a2a_replicas \
         WHERE expires_ms < {} - $2 OR id = $1{})",
        dialect.now_ms(),
        dialect.skip_locked(),
    )
});

/// Removes the replicas whose heartbeat expired over `grace_ms` ago, and the one that is `leaving`.
pub(crate) async fn forget_replicas(
    mut db: impl Fetch,
    leaving: Option<i64>,
    grace_ms: i64,
) -> Result<()> {
    let args = [Arg::Int(leaving.unwrap_or(0)), Arg::Int(grace_ms)];
    db.fetch(FORGET_REPLICAS.sql(), &args).await.map(drop)
}

static EXPIRED: Statement = Statement::new(|dialect| {
    format!(
        "SELECT id, lease_token FROM a2a_tasks WHERE lease_token IS NOT NULL AND lease_token > $1 \
         AND lease_expires_ms < {} AND ($2 = '' OR owner = $2) ORDER BY lease_token LIMIT $3",
        dialect.now_ms(),
    )
});

/// The task's id and the token of each expired lease that `owner` may see, by token from `after`.
pub(crate) async fn expired(
    mut db: impl Fetch,
    owner: Option<&str>,
    after: i64,
    limit: i64,
) -> Result<Vec<(String, i64)>> {
    let args = [Arg::Int(after), Arg::Text(owner.unwrap_or_default()), Arg::Int(limit)];
    let rows = db.fetch(EXPIRED.sql(), &args).await?;
    rows.iter().map(|row| Ok((row.string(0)?, row.int(1)?))).collect()
}

#[derive(Default)]
pub(crate) struct LeaseCounts {
    pub live: u64,
    pub expired: u64,
}

static COUNT: Statement = Statement::new(|dialect| {
    format!(
        "SELECT count(*) FILTER (WHERE lease_expires_ms >= {now}), \
         count(*) FILTER (WHERE lease_expires_ms < {now}) \
         FROM a2a_tasks WHERE lease_token IS NOT NULL",
        now = dialect.now_ms(),
    )
});

pub(crate) async fn count(mut db: impl Fetch) -> Result<LeaseCounts> {
    match db.fetch(COUNT.sql(), &[]).await?.first() {
        Some(row) => Ok(LeaseCounts { live: row.int(0)? as u64, expired: row.int(1)? as u64 }),
        None => Ok(LeaseCounts::default()),
    }
}
