//! Making sure that the synchronous standbys have a commit.
//!
//! If a commit's wait for them is cancelled, Postgres reports success with a warning, which sqlx does
//! not pass on. Such a commit was slow, since somebody had to see it waiting. A later commit that
//! does reach the standbys takes every earlier one with it.

use std::time::Duration;

use sqlx::postgres::PgConnection;
use sqlx::{AssertSqlSafe, Executor, Row};
use tokio::time::Instant;

use crate::db::sql::durability;

/// Inside a transaction, this changes nothing, but its WAL makes the commit wait as a write's does.
pub(super) const WRITE_NOTHING: &str = "SAVEPOINT probe; \
    INSERT INTO a2a_task_counts VALUES ('', 'probe', -1, 0); ROLLBACK TO probe";

/// A role that may not see how far the standbys are takes a second commit within this time for proof.
const UNCANCELLED: Duration = Duration::from_secs(1);

const INSUFFICIENT_PRIVILEGE: &str = "42501";

/// How far the WAL is on this server's disk, or null if commits wait for no standby.
const POSITION: &str = "SELECT CASE WHEN current_setting('synchronous_standby_names') <> '' \
    AND current_setting('synchronous_commit') <> 'local' THEN pg_current_wal_flush_lsn()::text END";

/// Whether as many standbys as the server asks for have reached `$1`. Null if that is hidden.
const HAVE_REACHED: &str = r"SELECT CASE WHEN count(*) = count(state) THEN
    count(*) FILTER (WHERE sync_state IN ('sync', 'quorum') AND $1::pg_lsn <= CASE
        current_setting('synchronous_commit') WHEN 'remote_write' THEN write_lsn ELSE flush_lsn END)
    >= coalesce(substring(current_setting('synchronous_standby_names') FROM '(\d+)\s*\(')::int, 1)
    END FROM pg_stat_replication";

/// Returns once the standbys have all that this server has committed. The caller limits the wait.
pub(super) async fn wait(connection: &mut PgConnection) -> sqlx::Result<()> {
    while let Some(position) =
        connection.fetch_one(sqlx::raw_sql(POSITION)).await?.try_get::<Option<String>, _>(0)?
    {
        let (durable, started) = (durability!("false"), Instant::now());
        let commit = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT {durable}; {WRITE_NOTHING}; COMMIT"
        );
        connection.execute(sqlx::raw_sql(AssertSqlSafe(commit))).await?;
        let took = started.elapsed();
        // That wait may have been cancelled too.
        let have_reached = sqlx::query_scalar(HAVE_REACHED).bind(position);
        let have_reached: Option<bool> = match have_reached.fetch_one(&mut *connection).await {
            // Some hosts take the view away from ordinary roles. Any other error, such as a cancel that
            // was meant for the commit, proves nothing.
            Err(sqlx::Error::Database(error))
                if error.code().as_deref() == Some(INSUFFICIENT_PRIVILEGE) =>
            {
                None
            }
            answer => answer?,
        };
        if have_reached.unwrap_or(took < UNCANCELLED) {
            break;
        }
    }
    Ok(())
}
