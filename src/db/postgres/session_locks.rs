//! The advisory locks that one session holds for as long as it lasts.

use sqlx::postgres::PgConnection;

#[derive(Default)]
pub(super) struct SessionLocks {
    keys: Vec<i64>,
    /// The server's process at the first call.
    backend: Option<i32>,
    /// Set once another process has answered, which shows a pooler that passed for a server.
    is_pooled: bool,
}

impl SessionLocks {
    /// Takes the lock unless it has it. Returns the session's id if it then holds the lock.
    pub async fn hold(
        &mut self,
        connection: &mut PgConnection,
        key: i64,
    ) -> sqlx::Result<Option<i64>> {
        if self.is_pooled {
            return Ok(None);
        }
        let had_it = self.keys.contains(&key);
        let sql =
            "SELECT pg_backend_pid(), CASE WHEN $2 THEN true ELSE pg_try_advisory_lock($1) END";
        let query = sqlx::query_as(sql).bind(key).bind(had_it);
        let (backend, has_it): (i32, bool) = query.fetch_one(connection).await?;
        self.is_pooled = *self.backend.get_or_insert(backend) != backend;
        self.keys.extend((has_it && !had_it).then_some(key));
        Ok((has_it && !self.is_pooled).then_some(backend.into()))
    }

    pub async fn release(&mut self, connection: &mut PgConnection, key: i64) -> sqlx::Result<()> {
        if self.keys.extract_if(.., |held| *held == key).count() > 0 {
            sqlx::query("SELECT pg_advisory_unlock($1)").bind(key).execute(connection).await?;
        }
        Ok(())
    }
}
