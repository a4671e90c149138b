//! A transaction that an agent shares with its run.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};

use a2a::{A2AError, StreamResponse};
use futures::FutureExt;
use futures::future::BoxFuture;
use serde::Serialize;
use tokio::sync::{mpsc, oneshot};

use super::agent::{Step, StepKind};
use crate::db::queries::tasks;
use crate::db::{Backend, Backoff, Database, Dialect, PoolPermit, timed_out};
use crate::model::body::to_json;
use crate::model::limits::Inspection;
use crate::model::write::{Outcome, Write};
use crate::{Error, Result, SqlTaskStore};

/// A transaction from [`RunContext::begin`](crate::RunContext::begin). Run SQL on `&mut *transaction`,
/// as with sqlx's own. Dropping it rolls back that SQL and the events yielded since it began.
pub struct RunTransaction<DB: Backend> {
    transaction: sqlx::Transaction<'static, DB>,
    grant: Grant,
    write_permit: Option<PoolPermit>,
}

impl<DB: Backend> RunTransaction<DB> {
    /// The step that commits the SQL, the events and `state` together, if the run still holds its
    /// task. `state` is a [checkpoint](Step::checkpoint).
    ///
    /// If the commit fails, the agent is stopped. Its turn is resumed from the last checkpoint that
    /// the database has, which counts as an attempt. With resuming off, its task fails.
    pub fn commit(self, state: &impl Serialize) -> Step {
        Step(StepKind::Commit(Commit(Box::new(self)), to_json(state)))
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

/// A transaction on either database that waits for its run's write.
pub(super) struct Commit(Box<dyn Committable>);

trait Committable: Send {
    fn grant(&self) -> &Grant;

    fn commit<'a>(
        self: Box<Self>,
        store: &'a SqlTaskStore,
        write: &'a Write,
    ) -> BoxFuture<'a, Result<Outcome>>;
}

impl<DB: Backend> Committable for RunTransaction<DB> {
    fn grant(&self) -> &Grant {
        &self.grant
    }

    fn commit<'a>(
        self: Box<Self>,
        store: &'a SqlTaskStore,
        write: &'a Write,
    ) -> BoxFuture<'a, Result<Outcome>> {
        let Self { mut transaction, write_permit, .. } = *self;
        let idle_limit_ms = store.db().settings.idle_in_transaction_ms();
        let commit = async move {
            tasks::become_writer(DB::lend(&mut transaction).0, Some(idle_limit_ms)).await?;
            let outcome = store.shared.writer.apply_on(DB::lend(&mut transaction).0, write).await?;
            let started = tokio::time::Instant::now();
            transaction.commit().await.map_err(DB::failed)?;
            drop(write_permit);
            store.db().confirm_commit(started).await.map(|()| outcome)
        };
        commit.boxed()
    }
}

impl Commit {
    /// The write's own conditions fence the whole transaction.
    pub async fn with(self, store: &SqlTaskStore, write: &Write) -> Result<Outcome> {
        let outcome =
            in_time(store.db(), store.traced("update", self.0.commit(store, write))).await?;
        store.shared.writer.publish(write, &outcome);
        Ok(outcome)
    }
}

async fn in_time<T>(db: &Database, work: impl Future<Output = Result<T>>) -> Result<T> {
    let limit = db.settings.timeout;
    let ended = tokio::time::timeout(limit, work).await;
    ended.unwrap_or_else(|_| Err(timed_out(limit, None).into()))
}

/// The run's leave to have a transaction open. The run sees a rollback by its being dropped.
type Grant = Arc<()>;

/// An agent's request to begin.
pub(super) type Begin = oneshot::Sender<Grant>;

/// The agent's end of the requests.
#[derive(Clone)]
pub(super) struct Begins {
    pub db: Arc<Database>,
    pub lease_ms: i64,
    pub requests: mpsc::UnboundedSender<Begin>,
}

impl Begins {
    pub async fn begin<DB: Backend>(
        &self,
        pool: &sqlx::Pool<DB>,
    ) -> Result<RunTransaction<DB>, A2AError> {
        let (request, granted) = oneshot::channel();
        let _ = self.requests.send(request);
        let refused = |_| A2AError::internal("the run has a transaction open, or has ended");
        let grant = granted.await.map_err(refused)?;
        // An error here would fail the task, and a run outlasts an outage.
        let mut backoff = Backoff::default();
        loop {
            match in_time(&self.db, self.try_begin(pool, grant.clone())).await {
                Err(error) if error.is_transient() && !self.requests.is_closed() => {
                    tracing::warn!(%error, "an agent's transaction could not begin; trying again");
                    tokio::time::sleep_until(backoff.next()).await;
                }
                begun => return Ok(begun?),
            }
        }
    }

    async fn try_begin<DB: Backend>(
        &self,
        pool: &sqlx::Pool<DB>,
        grant: Grant,
    ) -> Result<RunTransaction<DB>> {
        if self.db.dialect() == Dialect::Sqlite {
            // Waiting for a pool that is used up with the turn to write would stop every commit.
            drop(pool.acquire().await.map_err(DB::failed)?);
        }
        let write_permit = self.db.write_permit().await?;
        let mut transaction = pool.begin_with(DB::BEGIN).await.map_err(DB::failed)?;
        // The rows that a paused replica has locked would hold up whoever resumes its run.
        let idle_limit_ms = self.lease_ms.max(self.db.settings.idle_in_transaction_ms());
        let idle_limit_ms = idle_limit_ms.min(i32::MAX.into());
        tasks::become_writer(DB::lend(&mut transaction).0, Some(idle_limit_ms)).await?;
        Ok(RunTransaction { transaction, grant, write_permit })
    }
}

/// Where a run stands with its agent's transaction.
#[derive(Default)]
pub(super) enum Sharing {
    #[default]
    None,
    /// The agent waits until its events so far are committed.
    Wanted(Begin),
    Open(Open),
    /// Its events are in the draft, and the next seal goes into it.
    Committing(Commit),
}

/// The events of an open transaction. They reach the draft only with its commit.
pub(super) struct Open {
    grant: Weak<()>,
    events: Vec<StreamResponse>,
    inspection: Inspection,
}

impl Sharing {
    pub fn request(&mut self, begin: Begin) {
        if self.open().is_none() && matches!(self, Self::None) {
            *self = Self::Wanted(begin);
        }
    }

    pub fn grant(&mut self) {
        *self = match std::mem::take(self) {
            Self::Wanted(begin) => {
                let grant = Grant::default();
                let (events, inspection) = Default::default();
                let open = Open { grant: Arc::downgrade(&grant), events, inspection };
                let _ = begin.send(grant);
                Self::Open(open)
            }
            other => other,
        };
    }

    /// The open transaction. One that the agent has dropped is forgotten, with its events.
    pub fn open(&mut self) -> Option<&mut Open> {
        if matches!(self, Self::Open(open) if open.grant.strong_count() == 0) {
            *self = Self::None;
        }
        match self {
            Self::Open(open) => Some(open),
            _ => None,
        }
    }

    /// Returns the events that go with `commit`.
    pub fn close(&mut self, commit: Commit) -> Result<Vec<StreamResponse>, A2AError> {
        match std::mem::take(self) {
            Self::Open(open) if open.grant.as_ptr() == Arc::as_ptr(commit.0.grant()) => {
                *self = Self::Committing(commit);
                Ok(open.events)
            }
            _ => Err(A2AError::internal("the agent committed another run's transaction")),
        }
    }

    pub fn take_commit(&mut self) -> Option<Commit> {
        match std::mem::take(self) {
            Self::Committing(commit) => return Some(commit),
            other => *self = other,
        }
        None
    }
}

impl Open {
    pub fn hold(&mut self, event: StreamResponse, max_bytes: usize) -> Result<()> {
        self.inspection.event(&event)?;
        self.events.push(event);
        match self.inspection.weight + size_of_val(self.events.as_slice()) <= max_bytes {
            true => Ok(()),
            false => {
                Err(Error::Invalid("a transaction's events are larger than a task may be".into()))
            }
        }
    }
}
