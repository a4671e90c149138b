//! The lines that blocked runs wait in. `model/line.rs` has the terms and the rules.

use std::collections::HashMap;

use super::queue::{give_rounds, is_not_delayed};
use crate::db::sql::phrases::IS_NEW;
use crate::db::sql::{Statement, list_statements};
use crate::db::{Arg, Dialect, Fetch, Row};
use crate::error::Result;
use crate::model::body::to_json;
use crate::model::line::{Candidate, Line, Standing};

list_statements!(STANDINGS, BLOCK_CONTEXT, BLOCK_OWNER, KEYS, FIRSTS, UNBLOCK);

/// How many runs one statement blocks. Any more are blocked when their turn comes.
const BLOCKED_AT_ONCE: i64 = 1024;

// A candidate that is not queued yet comes after all that are.
static STANDINGS: Statement = Statement::new(|dialect| {
    const OF_OWNER: &str = "FROM a2a_jobs WHERE agent = $1 AND owner = w.owner";
    format!(
        "SELECT w.task_id, coalesce((SELECT place FROM a2a_jobs WHERE task_id = w.task_id), {}), \
         (SELECT count(*) {OF_OWNER} AND context_id = w.context_id AND holds_context AND task_id <> w.task_id), \
         (SELECT place {OF_OWNER} AND context_id = w.context_id AND place IS NOT NULL ORDER BY place LIMIT 1), \
         (SELECT place FROM a2a_jobs WHERE agent = $1 AND blocked_by = w.owner_line ORDER BY place LIMIT 1), \
         (SELECT round {OF_OWNER} AND round >= 0 ORDER BY coalesce(replica_id, 0), {IS_NEW}, round LIMIT 1), \
         (SELECT string_agg(CAST(seat AS TEXT), ' ') {OF_OWNER} AND seat IS NOT NULL AND task_id <> w.task_id) \
         FROM {}",
        i64::MAX,
        dialect.records("$2", "task_id text, owner text, context_id text, owner_line text"),
    )
});

/// The standing of each of an agent's candidates, by its task's id.
pub(crate) async fn standings(
    mut db: impl Fetch,
    agent: &str,
    candidates: &[Candidate],
) -> Result<HashMap<String, Standing>> {
    let decode = |row: &Row| {
        let place = row.int(1)?;
        let is_ahead = |index| row.optional_int(index).map(|it| it.is_some_and(|it| it < place));
        let seats = row.optional_text(6)?.unwrap_or_default().split(' ');
        let standing = Standing {
            is_context_taken: row.int(2)? > 0 || is_ahead(3)?,
            is_behind_in_line: is_ahead(4)?,
            has_owner_a_round: row.optional_int(5)?.is_some(),
            taken_seats: seats.filter_map(|seat| seat.parse().ok()).collect(),
        };
        Ok((row.string(0)?, standing))
    };
    let args = [Arg::Text(agent), Arg::Text(&to_json(candidates)?)];
    db.fetch(STANDINGS.sql(), &args).await?.iter().map(decode).collect()
}

const OWN_PLACE: &str = "(SELECT place FROM a2a_jobs WHERE task_id = $4)";

fn block_sql(dialect: Dialect, condition: &str) -> String {
    let jobs = format!(
        "SELECT task_id FROM a2a_jobs WHERE agent = $1 AND owner = $2 AND {condition} LIMIT {BLOCKED_AT_ONCE}{}",
        dialect.skip_locked(),
    );
    format!(
        "UPDATE a2a_jobs SET blocked_by = $3, round = NULL WHERE task_id {}",
        dialect.among(&jobs)
    )
}

static BLOCK_CONTEXT: Statement = Statement::new(|dialect| {
    let condition = format!(
        "context_id = $5 AND place >= {OWN_PLACE} AND blocked_by IS NULL AND NOT holds_context ORDER BY place"
    );
    block_sql(dialect, &condition)
});
// A run that was put back stays out of the line, since it could not start when its turn there came.
static BLOCK_OWNER: Statement = Statement::new(|dialect| {
    let condition = format!(
        "round IS NOT NULL AND place + 0 >= {OWN_PLACE} AND {} ORDER BY coalesce(replica_id, 0), {IS_NEW}, round",
        is_not_delayed(dialect),
    );
    block_sql(dialect, &condition)
});

/// Blocks a queued run, and those behind it that would meet the same limit. It passes over locked ones.
pub(crate) async fn block(
    mut db: impl Fetch,
    agent: &str,
    run: &Candidate,
    line: Line,
) -> Result<()> {
    let args = [agent, &run.owner, run.key_of(line), &run.task_id, &run.context_id].map(Arg::Text);
    match line {
        Line::Context => db.fetch(BLOCK_CONTEXT.sql(), &args).await.map(drop),
        Line::Owner => db.fetch(BLOCK_OWNER.sql(), &args[..4]).await.map(drop),
    }
}

// Each step jumps to the next line in the index, so the cost does not grow with the lines' lengths.
static KEYS: Statement = Statement::new(|_| {
    let next = |after| {
        format!(
            "(SELECT blocked_by FROM a2a_jobs WHERE agent = $1 AND blocked_by > {after} \
             ORDER BY blocked_by LIMIT 1)"
        )
    };
    format!(
        "WITH RECURSIVE lines (key) AS (SELECT {} UNION ALL SELECT {} FROM lines WHERE key IS NOT NULL) \
         SELECT key FROM lines WHERE key IS NOT NULL LIMIT $3",
        next("$2"),
        next("lines.key"),
    )
});

/// The keys of the agent's lines that come after `after`, in order.
pub(crate) async fn keys(
    mut db: impl Fetch,
    agent: &str,
    after: &str,
    limit: usize,
) -> Result<Vec<String>> {
    let args = [Arg::Text(agent), Arg::Text(after), Arg::Int(limit as i64)];
    db.fetch(KEYS.sql(), &args).await?.iter().map(|row| row.string(0)).collect()
}

static FIRSTS: Statement = Statement::new(|dialect| {
    let first = "task_id = (SELECT task_id FROM a2a_jobs WHERE agent = $1 AND blocked_by = w.value \
        ORDER BY place LIMIT 1)";
    format!(
        "SELECT w.value, r.task_id, r.owner, r.context_id FROM {} {}",
        dialect.list("$2"),
        dialect.join("a2a_jobs", "r", first),
    )
});

/// The key of each of these lines that is not empty, and its first run.
pub(crate) async fn firsts(
    mut db: impl Fetch,
    agent: &str,
    keys: &[String],
) -> Result<Vec<(String, Candidate)>> {
    let decode = |row: &Row| {
        Ok((row.string(0)?, Candidate::new(row.text(1)?, Some(row.text(2)?), row.text(3)?, false)?))
    };
    db.fetch(FIRSTS.sql(), &[Arg::Text(agent), Arg::Texts(keys)])
        .await?
        .iter()
        .map(decode)
        .collect()
}

static UNBLOCK: Statement = Statement::new(|dialect| {
    let search = "WHERE agent = $1 AND blocked_by = $3 ORDER BY place";
    give_rounds(dialect, search, "place", "blocked_by = NULL")
});

/// Gives the first `limit` runs of a line a round again, and returns how many there were.
pub(crate) async fn unblock(
    mut db: impl Fetch,
    agent: &str,
    key: &str,
    limit: usize,
) -> Result<usize> {
    let args = [Arg::Text(agent), Arg::Int(limit as i64), Arg::Text(key)];
    Ok(db.fetch(UNBLOCK.sql(), &args).await?.len())
}
