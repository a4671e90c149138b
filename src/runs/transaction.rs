//! The SQL transaction that an agent begins on the application's pool, and commits together with its
//! events and its checkpoint. `sharing.rs` has the run's side of it.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use a2a::A2AError;
use futures::FutureExt;
use futures::future::BoxFuture;
use serde::Serialize;
use tokio::sync::{mpsc, oneshot};

use super::sharing::{AgentTransaction, Grant, GrantRequest};
use super::step::{Step, StepKind, state_json};
use crate::db::queries::{runs, tasks};
use crate::db::{Backend, Backoff, Database, Dialect, Lent, PoolPermit, timed_out};
use crate::model::write::{Outcome, Write};
use crate::{Error, InTransaction, Result, SqlTaskStore};

/// A transaction from [`RunContext::begin`](crate::RunContext::begin). Run SQL on `&mut *transaction`,
/// as with sqlx's own. Dropping it rolls back that SQL and the events yielded since it began.
pub struct RunTransaction<DB: Backend> {
    transaction: sqlx::Transaction<'static, DB>,
    grant: Grant,
    /// On SQLite, this keeps the store's own commits waiting in line and not on the file's lock.
    write_permit: Option<PoolPermit>,
}

impl<DB: Backend> RunTransaction<DB> {
    /// Submits, signals and edits other tasks inside this transaction, as far as `store` sees them. It
    /// is [`SqlTaskStore::within`] for a run, whose own store is [`run.store()`](crate::RunContext::store).
    pub fn using<'t>(&'t mut self, store: &'t SqlTaskStore) -> InTransaction<'t, DB> {
        store.within(&mut self.transaction)
    }

    /// The step that commits the SQL, the events and `state` together, if the run still holds its
    /// task. `state` is a [checkpoint](Step::checkpoint).
    ///
    /// If the commit fails, the agent is stopped. Its turn is resumed from the last checkpoint that
    /// the database has, which counts as an attempt. With resuming off, its task fails.
    pub fn commit(self, state: &impl Serialize) -> Step {
        Step(StepKind::Commit(Box::new(self), state_json(state)))
    }
}

impl<DB: Backend> Deref for RunTransaction<DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &Self::Target {
        &self.transaction
    }
}

impl<DB: Backend> DerefMut for RunTransaction<DB> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.transaction
    }
}

impl<DB: Backend> fmt::Debug for RunTransaction<DB> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("RunTransaction").finish_non_exhaustive()
    }
}

impl<DB: Backend> AgentTransaction for RunTransaction<DB> {
    fn grant(&self) -> &Grant {
        &self.grant
    }

    fn commit_with<'a>(
        self: Box<Self>,
        store: &'a SqlTaskStore,
        write: &'a Write,
    ) -> BoxFuture<'a, Result<Outcome>> {
        let Self { mut transaction, write_permit, .. } = *self;
        let (db, writer) = (store.db(), &store.shared.writer);
        let commit = async move {
            let idle_limit_ms = db.settings.idle_in_transaction_ms();
            let mut lent = store.lend::<DB>(&mut transaction)?;
            tasks::become_writer(&mut lent, Some(idle_limit_ms)).await?;
            let outcome = writer.apply_on(&mut lent, write).await?;
            let started = tokio::time::Instant::now();
            transaction.commit().await.map_err(DB::failed)?;
            drop(write_permit);
            db.confirm_commit(started).await?;
            writer.publish(write, &outcome);
            Ok(outcome)
        };
        in_time(db, store.traced("update", commit)).boxed()
    }
}

/// Begins transactions for one run.
#[derive(Clone)]
pub(super) struct TransactionOpener {
    pub db: Arc<Database>,
    pub task_id: String,
    pub replica_id: i64,
    pub lease_ms: i64,
    /// Goes to the run's driver.
    pub requests: mpsc::UnboundedSender<GrantRequest>,
}

impl TransactionOpener {
    pub async fn begin<DB: Backend>(
        &self,
        pool: &sqlx::Pool<DB>,
    ) -> Result<RunTransaction<DB>, A2AError> {
        let (request, granted) = oneshot::channel();
        let _ = self.requests.send(request);
        let grant = granted.await.map_err(|_| cannot_begin())?;
        // An outage must not fail the task, so this keeps trying while the run lives.
        let mut backoff = Backoff::default();
        loop {
            match in_time(&self.db, self.try_begin(pool, grant.clone())).await {
                Err(error) if error.is_transient() && !self.requests.is_closed() => {
                    tracing::warn!(%error, "an agent's transaction could not begin; trying again");
                    tokio::time::sleep_until(backoff.next()).await;
                }
                Ok(Some(transaction)) => return Ok(transaction),
                Ok(None) => return Err(self.why_not_held().await),
                Err(error) => return Err(error.into()),
            }
        }
    }

    async fn why_not_held(&self) -> A2AError {
        match runs::is_held_by(&self.db, &self.task_id, self.replica_id).await {
            Ok(true) => A2AError::internal(
                "the agent's pool is not on the store's database, or cannot use the store's tables there",
            ),
            Ok(false) => cannot_begin(),
            Err(error) => error.into(),
        }
    }

    /// `None` if the transaction does not see this replica's run, as on a copy of the database.
    async fn try_begin<DB: Backend>(
        &self,
        pool: &sqlx::Pool<DB>,
        grant: Grant,
    ) -> Result<Option<RunTransaction<DB>>> {
        if self.db.dialect() == Dialect::Sqlite {
            // Wait for a free connection first. Holding the write permit while the application's
            // pool is used up would stop all of the store's commits.
            drop(pool.acquire().await.map_err(DB::failed)?);
        }
        let write_permit = self.db.write_permit().await?;
        let mut transaction = pool.begin_with(DB::BEGIN).await.map_err(DB::failed)?;
        // If this process freezes, Postgres ends the transaction after this long. Its locks would
        // otherwise hold up the replica that resumes the run.
        let idle_limit_ms = self.lease_ms.max(self.db.settings.idle_in_transaction_ms());
        let idle_limit_ms = idle_limit_ms.min(i32::MAX.into());
        let is_held = async {
            let mut lent = Lent::new::<DB>(&mut transaction, &self.db)?;
            tasks::become_writer(&mut lent, Some(idle_limit_ms)).await?;
            runs::is_held_by(lent, &self.task_id, self.replica_id).await
        };
        match is_held.await {
            Err(error @ (Error::Config(_) | Error::Database(_))) => {
                tracing::warn!(%error, "an agent's pool cannot read its run");
                Ok(None)
            }
            is_held => Ok(is_held?.then_some(RunTransaction { transaction, grant, write_permit })),
        }
    }
}

pub(super) fn cannot_begin() -> A2AError {
    A2AError::internal("the run has a transaction open, or has ended")
}

async fn in_time<T>(db: &Database, work: impl Future<Output = Result<T>>) -> Result<T> {
    let limit = db.settings.timeout;
    let ended = tokio::time::timeout(limit, work).await;
    ended.unwrap_or_else(|_| Err(timed_out(limit, None).into()))
}
