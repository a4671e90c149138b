//! What an import needs to know of the tasks that it may replace.

use std::collections::HashMap;

use super::tasks::listed_tasks;
use crate::db::sql::{Statement, list_statements};
use crate::db::{Arg, Fetch, Row};
use crate::error::Result;

list_statements!(EXISTING);

pub(crate) struct Existing {
    pub owner: Option<String>,
    /// False for a lease that an import gave it.
    pub is_leased: bool,
    pub size: i64,
}

static EXISTING: Statement = Statement::new(|dialect| {
    format!(
        "SELECT t.id, t.owner, nullif(t.lease_token, t.write_id), t.size FROM {}",
        listed_tasks(dialect)
    )
});

/// The tasks that have these ids, by id.
pub(crate) async fn existing(
    mut db: impl Fetch,
    ids: &[String],
) -> Result<HashMap<String, Existing>> {
    let rows = db.fetch(EXISTING.sql(), &[Arg::Texts(ids)]).await?;
    let decode = |row: &Row| {
        let (owner, is_leased) = (row.optional_string(1)?, row.optional_int(2)?.is_some());
        Ok((row.string(0)?, Existing { owner, is_leased, size: row.int(3)? }))
    };
    rows.iter().map(decode).collect()
}
