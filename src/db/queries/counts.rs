//! How many tasks there are, read from the counts that every write keeps up.

use std::collections::HashMap;

use super::scope::{args, is_among};
use crate::db::sql::{Statement, list_statements};
use crate::db::{Arg, Fetch, Row};
use crate::error::Result;
use crate::model::scope::Among;

list_statements!(BY_STATE, BY_AGENT, BY_OWNER, FORGET_EMPTY);

static BY_STATE: Statement = Statement::new(|dialect| {
    format!(
        "SELECT state, CAST(sum(tasks) AS BIGINT) FROM {} WHERE owner = '' AND {} GROUP BY state",
        dialect.counts(),
        is_among("agent", 1),
    )
});

/// By the name of each state that has any.
pub(crate) async fn by_state(mut db: impl Fetch, agents: &Among) -> Result<HashMap<String, i64>> {
    let rows = db.fetch(BY_STATE.sql(), &args(agents)).await?;
    rows.iter().map(|row| Ok((row.string(0)?, row.int(1)?))).collect()
}

/// Each name that has tasks, and how many. `None` stands for the tasks that have no such name.
pub(crate) type TasksByName = Vec<(Option<String>, u64)>;

/// The largest first, and then by name.
fn tally(counts: &str, name: &str, condition: &str) -> String {
    format!(
        "SELECT {name}, CAST(sum(tasks) AS BIGINT) FROM {counts} WHERE {condition} AND {} \
         GROUP BY 1 HAVING sum(tasks) > 0 ORDER BY 2 DESC, 1 NULLS LAST LIMIT $3",
        is_among("agent", 1),
    )
}

static BY_AGENT: Statement =
    Statement::new(|dialect| tally(&dialect.counts(), "agent", "owner = ''"));
static BY_OWNER: Statement = Statement::new(|dialect| {
    tally(&dialect.counts(), "nullif(owner, '')", "(owner <> '' OR NOT has_owner)")
});

/// The tallies by agent and by owner, each cut to its `limit` largest.
pub(crate) async fn by_agent_and_owner(
    mut db: impl Fetch,
    agents: &Among,
    limit: i64,
) -> Result<(TasksByName, TasksByName)> {
    let args = [&args(agents)[..], &[Arg::Int(limit)]].concat();
    let decode = |rows: Vec<Row>| -> Result<TasksByName> {
        rows.iter().map(|row| Ok((row.optional_string(0)?, row.int(1)? as u64))).collect()
    };
    let by_agent = decode(db.fetch(BY_AGENT.sql(), &args).await?)?;
    Ok((by_agent, decode(db.fetch(BY_OWNER.sql(), &args).await?)?))
}

static FORGET_EMPTY: Statement = Statement::new(|dialect| {
    // The rows of one count differ only in their shard.
    let count = dialect.pick("state", "state, has_agent, agent");
    format!(
        "DELETE FROM a2a_task_counts WHERE owner = $1 AND ({count}, shard) IN (\
         SELECT {count}, shard FROM (SELECT *, sum(tasks) OVER (PARTITION BY {count}) AS total \
         FROM (SELECT * FROM a2a_task_counts WHERE owner = $1{}) held) summed WHERE total = 0)",
        dialect.skip_locked(),
    )
});

/// Removes the counts that hold an owner's name and add up to no task.
pub(crate) async fn forget_empty(mut db: impl Fetch, owner: &str) -> Result<()> {
    db.fetch(FORGET_EMPTY.sql(), &[Arg::Text(owner)]).await.map(drop)
}
