//! A task's change rows, read as a log of events, and the notifications that say it has grown.

use super::tasks::{ROW_WIDTH, decode_row, row_columns};
use crate::db::sql::{CHANNEL, Statement, list_statements};
use crate::db::{Arg, Fetch};
use crate::error::Result;
use crate::model::log::Position;
use crate::model::row::TaskRow;

list_statements!(WRITE_ID, ENTRIES, NOTIFY);

static WRITE_ID: Statement = Statement::new(|_| {
    "SELECT write_id FROM a2a_task_changes WHERE task_id = $1 AND version = $2".into()
});

/// Which write made a version, if its change row is still there.
pub(crate) async fn write_id(mut db: impl Fetch, id: &str, version: i64) -> Result<Option<i64>> {
    let rows = db.fetch(WRITE_ID.sql(), &[Arg::Text(id), Arg::Int(version)]).await?;
    rows.first().map(|row| row.int(0)).transpose()
}

pub(crate) struct StoredEntry {
    pub position: Position,
    pub event: Option<String>,
}

static ENTRIES: Statement = Statement::new(|dialect| {
    format!(
        "SELECT {}, c.version, c.write_id, CASE WHEN c.version > $2 THEN c.event END \
 FROM a2a_tasks t LEFT JOIN a2a_task_changes c \
         ON c.task_id = $1 AND c.version >= $2 AND c.version <= $3 \
         WHERE t.id = $1 ORDER BY c.version",
        row_columns(dialect),
    )
});

/// The task's row, and the entries that it still has of the `count` versions past `after`.
/// The entry of `after` itself comes first, without its event, if it is still there.
pub(crate) async fn entries(
    mut db: impl Fetch,
    id: &str,
    after: i64,
    count: i64,
) -> Result<Option<(TaskRow, Vec<StoredEntry>)>> {
    let args = [Arg::Text(id), Arg::Int(after), Arg::Int(after + count)];
    let rows = db.fetch(ENTRIES.sql(), &args).await?;
    let mut entries = Vec::new();
    for row in &rows {
        if let Some(version) = row.optional_int(ROW_WIDTH)? {
            let position = Position { version, write_id: row.int(ROW_WIDTH + 1)? };
            entries.push(StoredEntry { position, event: row.optional_string(ROW_WIDTH + 2)? });
        }
    }
    rows.first().map(|row| Ok((decode_row(row, 0)?, entries))).transpose()
}

static NOTIFY: Statement = Statement::new(|dialect| {
    dialect.pick(
        "SELECT 0 WHERE $1 IS NULL".into(),
        format!("SELECT 0::bigint FROM pg_notify('{CHANNEL}', $1)"),
    )
});

pub(crate) async fn notify(mut db: impl Fetch, payload: &str) -> Result<()> {
    db.fetch(NOTIFY.sql(), &[Arg::Text(payload)]).await.map(drop)
}
