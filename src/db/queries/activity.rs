//! What operators ask about runs: where each is, and what every replica holds.

use std::collections::HashMap;

use super::tasks::listed_tasks;
use crate::db::sql::{Statement, list_statements};
use crate::db::{Arg, Dialect, Fetch, Row};
use crate::error::Result;

list_statements!(OF_TASKS, REPLICAS, LOADS);

/// A task's lease, with its run's row if it has one, and what its webhooks are owed.
pub(crate) struct Activity {
    pub lease_expires_ms: Option<i64>,
    pub now_ms: i64,
    pub agent: Option<String>,
    pub replica: Option<String>,
    pub is_queued: bool,
    pub attempt: Option<i64>,
    pub accepted_at: Option<i64>,
    pub deadline_ms: Option<i64>,
    pub webhooks_owed: i64,
}

/// Joins a run's row `r` to the task `t` whose lease it has.
fn open_turn(dialect: Dialect) -> String {
    format!("task_id = t.id AND {}lease_token = t.lease_token", dialect.pick("r.", ""))
}

static OF_TASKS: Statement = Statement::new(|dialect| {
    format!(
        "SELECT t.id, CASE WHEN t.lease_token IS NOT NULL THEN t.lease_expires_ms END, {}, \
         r.agent, (SELECT name FROM a2a_replicas WHERE id = r.replica_id), r.phase, \
         r.attempt, r.accepted_at, r.deadline_ms, (SELECT count(*) FROM a2a_deliveries d \
         WHERE d.task_id = t.id AND d.sent_version <> t.version \
         AND (d.due_ms IS NOT NULL OR d.tries = 0)) FROM {} {}",
        dialect.now_ms(),
        listed_tasks(dialect),
        dialect.left_join("a2a_runs", "r", &open_turn(dialect)),
    )
});

pub(crate) async fn of_tasks(
    mut db: impl Fetch,
    ids: &[String],
) -> Result<HashMap<String, Activity>> {
    let decode = |row: &Row| {
        let activity = Activity {
            lease_expires_ms: row.optional_int(1)?,
            now_ms: row.int(2)?,
            agent: row.optional_string(3)?,
            replica: row.optional_string(4)?,
            is_queued: row.optional_text(5)? == Some("queued"),
            attempt: row.optional_int(6)?,
            accepted_at: row.optional_int(7)?,
            deadline_ms: row.optional_int(8)?,
            webhooks_owed: row.int(9)?,
        };
        Ok((row.string(0)?, activity))
    };
    db.fetch(OF_TASKS.sql(), &[Arg::Texts(ids)]).await?.iter().map(decode).collect()
}

pub(crate) struct ReplicaRow {
    pub id: i64,
    pub name: String,
    pub agent: String,
    pub is_live: bool,
}

static REPLICAS: Statement = Statement::new(|dialect| {
    format!(
        "SELECT id, name, agent, expires_ms - {} FROM a2a_replicas ORDER BY agent, name, id",
        dialect.now_ms()
    )
});

pub(crate) async fn replicas(mut db: impl Fetch) -> Result<Vec<ReplicaRow>> {
    let decode = |row: &Row| {
        let (name, agent) = (row.string(1)?, row.string(2)?);
        Ok(ReplicaRow { id: row.int(0)?, name, agent, is_live: row.int(3)? >= 0 })
    };
    db.fetch(REPLICAS.sql(), &[]).await?.iter().map(decode).collect()
}

/// The open turns on one replica or, without one, those that are parked.
pub(crate) struct ReplicaLoad {
    pub replica_id: Option<i64>,
    pub running: u64,
    pub queued: u64,
    /// When the earliest message of those that are queued was accepted.
    pub first_queued_at: Option<i64>,
}

static LOADS: Statement = Statement::new(|dialect| {
    format!(
        "SELECT r.replica_id, count(*) FILTER (WHERE r.phase <> 'queued'), \
         count(*) FILTER (WHERE r.phase = 'queued'), \
         min(r.accepted_at) FILTER (WHERE r.phase = 'queued') \
         FROM a2a_tasks t {} WHERE t.lease_token IS NOT NULL GROUP BY r.replica_id",
        dialect.join("a2a_runs", "r", &open_turn(dialect)),
    )
});

pub(crate) async fn loads(mut db: impl Fetch) -> Result<Vec<ReplicaLoad>> {
    let decode = |row: &Row| {
        Ok(ReplicaLoad {
            replica_id: row.optional_int(0)?,
            running: row.int(1)? as u64,
            queued: row.int(2)? as u64,
            first_queued_at: row.optional_int(3)?,
        })
    };
    db.fetch(LOADS.sql(), &[]).await?.iter().map(decode).collect()
}
