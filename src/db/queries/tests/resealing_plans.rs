//! The work of resealing a task grows with its change rows, and not with their square.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::*;
use crate::db::queries::resealing::{replace_rows, stale_rows};
use crate::options::Key;

const CHANGES: u64 = 1000;

#[tokio::test]
async fn each_change_row_is_found_by_its_key_on_sqlite() {
    let folder = tempfile::tempdir().unwrap();
    let (_store, mut connection) = sqlite_file(&folder).await;
    let add_changes = format!(
        "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {CHANGES})
         INSERT INTO a2a_task_changes (task_id, version, write_id, event) SELECT 't', n, 0, 'null' FROM numbers"
    );
    sqlx::raw_sql(AssertSqlSafe(add_changes)).execute(&mut connection).await.unwrap();
    let steps = Arc::new(AtomicU64::new(0));
    let counted = steps.clone();
    connection.lock_handle().await.unwrap().set_progress_handler(100, move || {
        counted.fetch_add(100, Relaxed);
        true
    });

    let ids = ["t".to_owned()];
    let stale = stale_rows(&mut connection, &ids, &Key::new("k", [1; 32])).await.unwrap();
    let rows = Vec::from_iter(stale.into_iter().map(|(_, row)| row.unwrap()));
    assert_eq!(rows.len() as u64, CHANGES);
    replace_rows(&mut connection, &ids, rows).await.unwrap();
    let steps_for_each = steps.load(Relaxed) / CHANGES;
    assert!(steps_for_each < 500, "a row took {steps_for_each} steps");
}
