//! Webhook deliveries. They are changed by locking, reading and writing them, in one transaction.

use std::collections::HashSet;
use std::time::Duration;

use serde_json::json;

use super::scope::{self, is_among};
use super::tasks::{decode_row, row_columns};
use crate::db::sql::{Statement, list_statements};
use crate::db::{Arg, Dialect, Fetch, Row};
use crate::error::Result;
use crate::model::body::to_json;
use crate::model::delivery::{DeliveryRow, DeliveryTrouble, StoredDelivery};
use crate::model::log::Position;
use crate::model::offer::{Offer, OfferKind};
use crate::model::push::PushRow;
use crate::model::row::TaskRow;
use crate::model::scope::{Among, Scope};

list_statements!(OF_TASKS, OWED, LOCK, PUT, REMOVE, DUE, CLAIMED, LIFT_PAUSES, BACKLOG);

const KEY: &str = "task_id text, config_id text";
const REST: &str = "agent text, sent_version bigint, sent_write_id bigint, origin bigint, \
    claim bigint, due_ms bigint, owed_since_ms bigint, tries bigint, first_try_ms bigint, \
    last_try_ms bigint, last_status bigint, last_error text, refusals bigint, skipped bigint, \
    gone_url bigint, offer text, offer_version bigint, paused_until_ms bigint, is_finished bigint, \
    status_only bigint, has_new_config bigint";

/// The replica on which the agent of the task `t` is at work, if it is.
const RUNNING_ON: &str =
    "(SELECT replica_id FROM a2a_jobs WHERE task_id = t.id AND state || '' = 'running')";

/// The names of `columns`, each between a prefix and a comma.
fn names(prefix: &str, columns: &str) -> String {
    let names = columns.split(", ").filter_map(|column| column.split(' ').next());
    Vec::from_iter(names.map(|name| format!("{prefix}{name}"))).join(", ")
}

/// What [`decode`] reads, from the deliveries `d` of `from` whose tasks are in the scope `$1` to `$4`.
fn select(dialect: Dialect, from: &str) -> String {
    format!(
        "SELECT {}, {}, t.version, t.write_id, {RUNNING_ON}, t.ended_at, {} FROM {from} {} \
         WHERE {} AND {}",
        names("d.", KEY),
        names("d.", REST),
        dialect.now_ms(),
        dialect.join("a2a_tasks", "t", "id = d.task_id"),
        is_among("t.owner", 1),
        is_among(dialect.task_agent(), 3),
    )
}

fn scope_and<'a>(scope: &'a Scope, more: &[Arg<'a>]) -> Vec<Arg<'a>> {
    [&scope::args(&scope.owner)[..], &scope::args(&scope.agent), more].concat()
}

fn decode(row: &Row) -> Result<StoredDelivery> {
    // A kind that a later release has added is at least a reason for doubt.
    let kind = |name: String| serde_json::from_value(name.into()).unwrap_or(OfferKind::Unknown);
    let offer = row.optional_string(17)?.map(kind).zip(row.optional_int(18)?);
    Ok(StoredDelivery {
        row: DeliveryRow {
            task_id: row.string(0)?,
            config_id: row.string(1)?,
            agent: row.string(2)?,
            sent_version: row.int(3)?,
            sent_write_id: row.int(4)?,
            origin: row.int(5)?,
            claim: row.optional_int(6)?,
            due_ms: row.optional_int(7)?,
            owed_since_ms: row.optional_int(8)?,
            tries: row.int(9)?,
            first_try_ms: row.optional_int(10)?,
            last_try_ms: row.optional_int(11)?,
            trouble: DeliveryTrouble {
                last_status: row.optional_int(12)?,
                last_error: row.optional_string(13)?,
                refusals: row.int(14)?,
                skipped: row.int(15)?,
                gone_url: row.optional_int(16)?,
            },
            offer: offer.map(|(kind, version)| Offer { kind, version }),
            paused_until_ms: row.optional_int(19)?,
            is_finished: row.int(20)? != 0,
            status_only: row.optional_int(21)?.map(|flag| flag != 0),
            has_new_config: row.int(22)? != 0,
        },
        head: Position { version: row.int(23)?, write_id: row.int(24)? },
        is_running: row.optional_int(25)?.is_some(),
        has_ended: row.optional_int(26)?.is_some(),
        now_ms: row.int(27)?,
    })
}

static OF_TASKS: Statement = Statement::new(|dialect| {
    let deliveries = dialect.join("a2a_outbox", "d", "task_id = w.value");
    select(dialect, &format!("{} {deliveries}", dialect.list("$5")))
});

pub(crate) async fn of_tasks(
    mut db: impl Fetch,
    ids: &[String],
    scope: &Scope,
) -> Result<Vec<StoredDelivery>> {
    let args = scope_and(scope, &[Arg::Texts(ids)]);
    db.fetch(OF_TASKS.sql(), &args).await?.iter().map(decode).collect()
}

static OWED: Statement = Statement::new(|dialect| {
    format!(
        "{} AND d.owed_since_ms IS NOT NULL AND (d.owed_since_ms, d.task_id, d.config_id) > \
         ($5, $6, $7) ORDER BY d.owed_since_ms, d.task_id, d.config_id LIMIT $8",
        select(dialect, "a2a_outbox d"),
    )
});

/// Those that are owed or given up, oldest first.
pub(crate) async fn owed(
    mut db: impl Fetch,
    scope: &Scope,
    after: &DeliveryRow,
    limit: i64,
) -> Result<Vec<StoredDelivery>> {
    let since = after.owed_since_ms.unwrap_or(i64::MIN);
    let (task_id, config_id) = (Arg::Text(&after.task_id), Arg::Text(&after.config_id));
    let args = scope_and(scope, &[Arg::Int(since), task_id, config_id, Arg::Int(limit)]);
    db.fetch(OWED.sql(), &args).await?.iter().map(decode).collect()
}

static LOCK: Statement = Statement::new(|dialect| {
    let of_task = dialect.pick(
        "a2a_outbox d ON d.task_id = w.value",
        "LATERAL (SELECT * FROM a2a_outbox WHERE task_id = w.value FOR UPDATE SKIP LOCKED) d",
    );
    format!("SELECT d.task_id, d.config_id FROM {} CROSS JOIN {of_task}", dialect.list("$1"))
});

/// Locks the tasks' deliveries, but for those that others have locked, and returns their keys.
pub(crate) async fn lock(mut db: impl Fetch, ids: &[String]) -> Result<HashSet<(String, String)>> {
    let rows = db.fetch(LOCK.sql(), &[Arg::Texts(ids)]).await?;
    rows.iter().map(|row| Ok((row.string(0)?, row.string(1)?))).collect()
}

static PUT: Statement = Statement::new(|dialect| {
    let columns = format!("{KEY}, {REST}");
    format!(
        "INSERT INTO a2a_outbox ({}) SELECT * FROM {} WHERE true \
         ON CONFLICT (task_id, config_id) DO UPDATE SET ({}) = ({})",
        names("", &columns),
        dialect.records("$1", &columns),
        names("", REST),
        names("excluded.", REST),
    )
});
static REMOVE: Statement = Statement::new(|dialect| {
    let keys = dialect.records("$1", KEY);
    let delivery = "task_id = w.task_id AND config_id = w.config_id";
    dialect.pick(
        format!("DELETE FROM a2a_outbox WHERE (task_id, config_id) IN (SELECT * FROM {keys})"),
        format!(
            "DELETE FROM a2a_outbox WHERE ctid = ANY (ARRAY(\
             SELECT (SELECT ctid FROM a2a_outbox WHERE {delivery}) FROM {keys}))"
        ),
    )
});

/// Writes some locked rows back, and deletes others.
pub(crate) async fn write(
    mut db: impl Fetch,
    changed: &[DeliveryRow],
    removed: &[DeliveryRow],
) -> Result<()> {
    for (statement, rows) in [(&PUT, changed), (&REMOVE, removed)] {
        if !rows.is_empty() {
            db.fetch(statement.sql(), &[Arg::Text(&to_json(rows)?)]).await?;
        }
    }
    Ok(())
}

static DUE: Statement = Statement::new(|dialect| {
    format!(
        "SELECT d.task_id FROM a2a_outbox d WHERE d.agent = $1 \
         AND d.due_ms BETWEEN {now} - $5 AND {now} \
         AND d.origin NOT IN (SELECT CAST(w.value AS BIGINT) FROM {}) \
         AND ($3 = '' OR (SELECT owner FROM a2a_tasks WHERE id = d.task_id) = $3) \
         ORDER BY d.due_ms LIMIT $4",
        dialect.list("$2"),
        now = dialect.start_ms(),
    )
});

/// The tasks of an agent's deliveries that have been due longest, but for those of `busy_origins`
/// and those that have been due for longer than `lookback`.
pub(crate) async fn due(
    mut db: impl Fetch,
    agent: &str,
    owner: Option<&str>,
    busy_origins: &[i64],
    lookback: Option<Duration>,
    limit: i64,
) -> Result<Vec<String>> {
    let (origins, owner) =
        (Vec::from_iter(busy_origins.iter().map(i64::to_string)), owner.unwrap_or(""));
    let lookback_ms = Arg::Int(lookback.map_or(i64::MAX, |it| it.as_millis() as i64));
    let args =
        [Arg::Text(agent), Arg::Texts(&origins), Arg::Text(owner), Arg::Int(limit), lookback_ms];
    db.fetch(DUE.sql(), &args).await?.iter().map(|row| row.string(0)).collect()
}

static CLAIMED: Statement = Statement::new(|dialect| {
    let paused = "FROM a2a_outbox WHERE paused_until_ms IS NOT NULL";
    format!(
        "SELECT w.number, p.key_id, p.config, \
         (SELECT max(paused_until_ms) {paused} AND origin = w.origin) - {}, \
         (SELECT min(origin) {paused}), {RUNNING_ON}, {} FROM {} {} {} {} \
         WHERE d.claim = w.claim AND p.config_id = w.config_id ORDER BY p.position",
        dialect.now_ms(),
        row_columns(dialect),
        dialect.records("$1", &format!("number bigint, {KEY}, claim bigint, origin bigint")),
        dialect.join(
            "a2a_outbox",
            "d",
            &format!("task_id = w.task_id AND {}config_id = w.config_id", dialect.pick("d.", ""))
        ),
        dialect.join("a2a_tasks", "t", "id = w.task_id"),
        dialect.join("a2a_push_configs", "p", "task_id = w.task_id"),
    )
});

/// What the holder of a claim must know before it makes a request.
pub(crate) struct Claimed {
    pub task: TaskRow,
    /// Whether the task's agent is at work now.
    pub is_running: bool,
    pub config: PushRow,
    /// For how much longer the origin that was asked about is paused, or zero.
    pub pause_ms: i64,
    /// If this is false, no other origin is paused either.
    pub has_any_pause: bool,
}

/// Answers for each claimed row, and an origin to ask about. An answer is `None` once the config is gone
/// or the claim is lost. A damaged task is an error in its own place, and fails no other.
pub(crate) async fn claimed(
    mut db: impl Fetch,
    claims: &[(&DeliveryRow, i64)],
) -> Result<Vec<Option<Result<Claimed>>>> {
    let asked = Vec::from_iter(claims.iter().enumerate().map(|(number, (row, origin))| {
        let DeliveryRow { task_id, config_id, claim, .. } = row;
        json!({"number": number, "task_id": task_id, "config_id": config_id, "claim": claim, "origin": origin})
    }));
    let decode = |found: &Row, row: &DeliveryRow| {
        let (key_id, config) = (found.optional_string(1)?, found.string(2)?);
        Ok(Claimed {
            task: decode_row(found, 6)?,
            is_running: found.optional_int(5)?.is_some(),
            config: PushRow { config_id: row.config_id.clone(), key_id, config },
            pause_ms: found.optional_int(3)?.unwrap_or(0).max(0),
            has_any_pause: found.optional_int(4)?.is_some(),
        })
    };
    let mut answers = Vec::from_iter(claims.iter().map(|_| None));
    for found in db.fetch(CLAIMED.sql(), &[Arg::Text(&to_json(&asked)?)]).await? {
        let number = found.int(0)? as usize;
        answers[number].get_or_insert_with(|| decode(&found, claims[number].0));
    }
    Ok(answers)
}

static LIFT_PAUSES: Statement = Statement::new(|dialect| {
    let paused = format!(
        "paused_until_ms IS NOT NULL AND origin IN (SELECT CAST(w.value AS BIGINT) FROM {})",
        dialect.list("$1"),
    );
    let unlocked = format!(
        "ctid = ANY (ARRAY(SELECT ctid FROM a2a_outbox WHERE {paused} FOR UPDATE SKIP LOCKED))"
    );
    format!(
        "UPDATE a2a_outbox SET paused_until_ms = NULL WHERE {}",
        dialect.pick(&paused, &unlocked)
    )
});

/// Forgets that these origins have asked to be left alone. It skips rows that others have locked.
pub(crate) async fn lift_pauses(
    mut db: impl Fetch,
    origins: impl Iterator<Item = i64>,
) -> Result<()> {
    let origins = Vec::from_iter(origins.map(|origin| origin.to_string()));
    db.fetch(LIFT_PAUSES.sql(), &[Arg::Texts(&origins)]).await.map(drop)
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Backlog {
    pub owed: u64,
    pub given_up: u64,
    pub age_ms: u64,
}

static BACKLOG: Statement = Statement::new(|dialect| {
    format!(
        "SELECT count(due_ms), count(*) - count(due_ms), \
         {} - min(owed_since_ms) FILTER (WHERE due_ms IS NOT NULL) \
         FROM a2a_outbox WHERE owed_since_ms IS NOT NULL AND {}",
        dialect.now_ms(),
        is_among("agent", 1),
    )
});

pub(crate) async fn backlog(mut db: impl Fetch, agents: &Among) -> Result<Backlog> {
    let decode = |row: &Row| {
        let count = |index| row.optional_int(index).map(|it| it.unwrap_or(0).max(0) as u64);
        Ok(Backlog { owed: count(0)?, given_up: count(1)?, age_ms: count(2)? })
    };
    db.fetch(BACKLOG.sql(), &scope::args(agents))
        .await?
        .first()
        .map_or(Ok(Backlog::default()), decode)
}
