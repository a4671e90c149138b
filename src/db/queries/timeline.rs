//! A task's timeline.

use super::tasks::{ROW_WIDTH, decode_row, row_columns};
use crate::db::sql::{Statement, list_statements};
use crate::db::{Arg, Fetch, Row};
use crate::error::Result;
use crate::model::row::TaskRow;
use crate::model::timeline::TimelineRow;

list_statements!(ENTRIES);

static ENTRIES: Statement = Statement::new(|dialect| {
    format!(
        "SELECT {}, e.at, e.state, e.cause, e.replica FROM a2a_tasks t {} \
         WHERE t.id = $1 ORDER BY e.position",
        row_columns(dialect),
        dialect.join("a2a_timeline", "e", "task_id = t.id"),
    )
});

/// A task's row and its entries, in order, from one snapshot. `None` if it has no entries.
pub(crate) async fn entries(
    mut db: impl Fetch,
    id: &str,
) -> Result<Option<(TaskRow, Vec<TimelineRow>)>> {
    let rows = db.fetch(ENTRIES.sql(), &[Arg::Text(id)]).await?;
    let decode = |row: &Row| {
        Ok(TimelineRow {
            at: row.int(ROW_WIDTH)?,
            state: row.string(ROW_WIDTH + 1)?,
            cause: row.string(ROW_WIDTH + 2)?,
            replica: row.optional_string(ROW_WIDTH + 3)?,
        })
    };
    let task = rows.first().map(|row| decode_row(row, 0)).transpose()?;
    Ok(task.zip(Some(rows.iter().map(decode).collect::<Result<_>>()?)))
}
