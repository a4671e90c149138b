//! Finding rows that disagree with each other.

use std::collections::HashMap;

use super::catalog::CHILD_TABLES;
use crate::db::sql::{Statement, list_statements};
use crate::db::{Arg, Fetch, Row};
use crate::error::Result;
use crate::model::row::Labels;

list_statements!(LABELS, WRONG_COUNTS, ORPHANS);

static LABELS: Statement = Statement::new(|dialect| {
    format!(
        "SELECT l.task_id, l.key, l.value FROM {} {}",
        dialect.list("$1"),
        dialect.join("a2a_task_labels", "l", "task_id = w.value"),
    )
});

/// The labels of each of `ids` that has any.
pub(crate) async fn labels(mut db: impl Fetch, ids: &[String]) -> Result<HashMap<String, Labels>> {
    let mut by_task = HashMap::<_, Labels>::new();
    for row in db.fetch(LABELS.sql(), &[Arg::Texts(ids)]).await? {
        by_task.entry(row.string(0)?).or_default().insert(row.string(1)?, row.string(2)?);
    }
    Ok(by_task)
}

pub(crate) struct WrongCount {
    /// Empty for the count of all tasks.
    pub owner: String,
    pub state: String,
    pub excess: i64,
}

static WRONG_COUNTS: Statement = Statement::new(|dialect| {
    format!(
        "WITH tasks AS (SELECT owner, state, {} AS agent, count(*) AS n FROM a2a_tasks t GROUP BY 1, 2, 3) \
         SELECT owner, state, CAST(sum(tasks) AS BIGINT) FROM (\
         SELECT owner, state, agent, has_owner, tasks FROM {} \
         UNION ALL SELECT '', state, agent, owner IS NOT NULL, -n FROM tasks \
         UNION ALL SELECT owner, state, agent, true, -n FROM tasks WHERE owner IS NOT NULL) counts \
         GROUP BY owner, state, agent, has_owner HAVING sum(tasks) <> 0",
        dialect.task_agent(),
        dialect.counts(),
    )
});

pub(crate) async fn wrong_counts(mut db: impl Fetch) -> Result<Vec<WrongCount>> {
    let decode = |row: &Row| {
        Ok(WrongCount { owner: row.string(0)?, state: row.string(1)?, excess: row.int(2)? })
    };
    db.fetch(WRONG_COUNTS.sql(), &[]).await?.iter().map(decode).collect()
}

/// Rows that belong to no task, or to a version that it has not reached.
pub(crate) struct Orphan {
    pub table: String,
    pub task_id: String,
}

static ORPHANS: Statement = Statement::new(|_| {
    let of_table = |table: &&str| {
        let written = if *table == "a2a_task_changes" { " AND t.version >= c.version" } else { "" };
        format!(
            "SELECT DISTINCT CAST('{table}' AS TEXT), task_id FROM {table} c WHERE \
             NOT EXISTS (SELECT 1 FROM a2a_tasks t WHERE t.id = c.task_id{written})"
        )
    };
    Vec::from_iter(CHILD_TABLES.iter().map(of_table)).join(" UNION ALL ")
});

pub(crate) async fn orphans(mut db: impl Fetch) -> Result<Vec<Orphan>> {
    let decode = |row: &Row| Ok(Orphan { table: row.string(0)?, task_id: row.string(1)? });
    db.fetch(ORPHANS.sql(), &[]).await?.iter().map(decode).collect()
}
