//! Reads a database that is still at format 2, before it is migrated or as the source of an import.
//! These tables are gone from a migrated one, so no statement here is a fixed one.

use crate::db::sql::Sql;
use crate::db::{Fetch, Row};
use crate::error::Result;

pub(crate) struct OldReplica {
    pub id: i64,
    pub name: String,
    pub expires_ms: i64,
    pub ms_left: i64,
}

/// The replicas whose heartbeat has not expired.
pub(crate) async fn live_replicas(mut db: impl Fetch) -> Result<Vec<OldReplica>> {
    let now = db.dialect().now_ms();
    let sql = format!(
        "SELECT id, name, expires_ms, expires_ms - {now} FROM a2a_replicas WHERE expires_ms >= {now}"
    );
    let decode = |row: &Row| {
        let (id, name) = (row.int(0)?, row.string(1)?);
        Ok(OldReplica { id, name, expires_ms: row.int(2)?, ms_left: row.int(3)? })
    };
    db.fetch(Sql::Built(&sql), &[]).await?.iter().map(decode).collect()
}
