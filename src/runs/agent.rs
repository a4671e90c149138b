//! The trait of an agent that can checkpoint, and what such an agent is told of its run.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use a2a::{A2AError, StreamResponse};
use a2a_server::{AgentExecutor, ExecutorContext};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use serde::de::DeserializeOwned;

use super::failure::RunError;
use super::identity::Identity;
use super::step::{Step, Steps};
use super::transaction::{RunTransaction, TransactionOpener, cannot_begin};
use crate::SqlTaskStore;
use crate::db::Backend;
use crate::model::row::TaskRow;
use crate::model::scope::{Among, Scope};

pub(crate) type Events = BoxStream<'static, Result<StreamResponse, A2AError>>;

/// An [`AgentExecutor`] whose stream can also save its own state, and go on from there on another
/// replica. [The manual](crate::manual::resuming) says what is exactly once and what may repeat.
///
/// ```
/// # use a2a::{A2AError, StreamResponse};
/// # use a2a_server::ExecutorContext;
/// # use futures::stream::BoxStream;
/// # fn status(context: &ExecutorContext, state: a2a::TaskState) -> StreamResponse {
/// #     let (task_id, context_id) = context.task_info();
/// #     let status = a2a::TaskStatus { state, message: None, timestamp: None };
/// #     StreamResponse::StatusUpdate(a2a::TaskStatusUpdateEvent { task_id, context_id, status, metadata: None })
/// # }
/// # async fn translate(context: &ExecutorContext, _page: u32) -> StreamResponse { status(context, a2a::TaskState::Working) }
/// # fn completed(context: &ExecutorContext) -> StreamResponse { status(context, a2a::TaskState::Completed) }
/// use a2a_sql_store::{DurableAgent, RunContext, Step};
///
/// struct Translator;
///
/// impl DurableAgent for Translator {
///     fn execute(&self, context: ExecutorContext, run: RunContext) -> BoxStream<'static, Result<Step, A2AError>> {
///         Box::pin(async_stream::try_stream! {
///             let done: u32 = run.checkpoint()?.unwrap_or(0);
///             for page in done + 1..=100 {
///                 yield translate(&context, page).await.into();
///                 yield Step::checkpoint(&page);
///             }
///             yield completed(&context).into();
///         })
///     }
/// }
/// ```
pub trait DurableAgent: Send + Sync + 'static {
    /// Runs a turn, or the rest of it. After a checkpoint, `context.stored_task` is the task as it
    /// was there.
    fn execute(
        &self,
        context: ExecutorContext,
        run: RunContext,
    ) -> BoxStream<'static, Result<Step, A2AError>>;

    /// As [`AgentExecutor::cancel`]. The task is canceled, and its stream dropped, whatever this does.
    fn cancel(
        &self,
        context: ExecutorContext,
    ) -> BoxStream<'static, Result<StreamResponse, A2AError>> {
        drop(context);
        stream::empty().boxed()
    }

    /// As [`Self::cancel`], which it calls by default, with the run that has ended. Its last
    /// [checkpoint](RunContext::checkpoint) can say what outside work there is to stop.
    ///
    /// It is called once when a task is canceled, passes a deadline, crashes too often, fails as
    /// `not-resumed` or `unreadable`, or is deleted while it runs.
    /// After a delete, `context.stored_task` is `None`.
    fn cancel_run(
        &self,
        context: ExecutorContext,
        run: RunContext,
    ) -> BoxStream<'static, Result<StreamResponse, A2AError>> {
        drop(run);
        self.cancel(context)
    }
}

/// Makes one of the SDK's executors a [`DurableAgent`] that never checkpoints.
pub(crate) struct Plain<E>(pub E);

impl<E: AgentExecutor> DurableAgent for Plain<E> {
    fn execute(&self, context: ExecutorContext, _: RunContext) -> Steps {
        self.0.execute(context).map_ok(Step::from).boxed()
    }

    fn cancel(&self, context: ExecutorContext) -> Events {
        self.0.cancel(context)
    }
}

/// What an agent yields, where its error or its panic is a [`RunError`].
pub(super) type Guarded<T> = BoxStream<'static, Result<T, RunError>>;

pub(super) fn execute(
    agent: Arc<dyn DurableAgent>,
    context: ExecutorContext,
    run: RunContext,
) -> Guarded<Step> {
    guarded(context, run, move |context, run| agent.execute(context, run))
}

pub(super) fn cancel(
    agent: Arc<dyn DurableAgent>,
    context: ExecutorContext,
    run: RunContext,
) -> Guarded<StreamResponse> {
    guarded(context, run, move |context, run| agent.cancel_run(context, run))
}

/// Makes the `call` when the stream is first polled. All of the agent's code runs in the run's span.
fn guarded<T: 'static>(
    context: ExecutorContext,
    run: RunContext,
    call: impl FnOnce(ExecutorContext, RunContext) -> BoxStream<'static, Result<T, A2AError>>
    + Send
    + 'static,
) -> Guarded<T> {
    // The span has the highest level, so that an agent's warnings have its fields under any filter.
    let (task_id, context_id) = (context.task_id.as_str(), context.context_id.as_str());
    let span = tracing::error_span!("a2a_run", task_id, context_id, attempt = run.attempt);
    let items = stream::once(async move { call(context, run) }).flatten();
    let mut items = Box::pin(AssertUnwindSafe(items).catch_unwind());
    let items = stream::poll_fn(move |cx| span.in_scope(|| items.poll_next_unpin(cx)));
    items.map(|item| Ok(item.map_err(RunError::from_panic)??)).boxed()
}

/// What a [`DurableAgent`] knows of its run.
#[derive(Clone)]
pub struct RunContext {
    store: SqlTaskStore,
    attempt: u32,
    checkpoint: Option<Arc<str>>,
    /// `None` once the run has ended.
    opener: Option<TransactionOpener>,
    /// Whether the agent's last try to read the checkpoint failed.
    is_unreadable: Arc<AtomicBool>,
}

impl RunContext {
    /// `task` is the run's own. It may still lack an agent, as when it was canceled before any message.
    pub(super) fn new(
        store: &SqlTaskStore,
        identity: &Identity,
        task: &TaskRow,
        attempt: i64,
        checkpoint: Option<Arc<str>>,
        opener: Option<TransactionOpener>,
    ) -> Self {
        let store = store.with_scope(Scope {
            owner: Among::exactly(task.owner.as_deref()),
            agent: Among::OneOrNobody(identity.agent_name.clone()),
        });
        Self { store, attempt: attempt as u32, checkpoint, opener, is_unreadable: Arc::default() }
    }

    pub(super) fn saved(&self) -> Option<Arc<str>> {
        self.checkpoint.clone()
    }

    pub(super) fn is_unreadable(&self) -> bool {
        self.is_unreadable.load(Relaxed)
    }

    /// The store as this task's client sees it: only the tasks of the same owner, at this agent. Tasks
    /// that it creates get both. Use it to [read earlier turns](SqlTaskStore::conversation).
    pub fn store(&self) -> &SqlTaskStore {
        &self.store
    }

    /// 1, and one more for each crash that has interrupted this turn. A hand-over does not count.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// The state that this turn was resumed from. `None` if it starts from its message.
    ///
    /// # Errors
    ///
    /// If the state does not fit `T`, as when another version of the agent saved it. If the agent then
    /// fails, its run is put back for a replica that can read it.
    pub fn checkpoint<T: DeserializeOwned>(&self) -> Result<Option<T>, A2AError> {
        let state = self.checkpoint.as_deref().map(serde_json::from_str).transpose();
        self.is_unreadable.store(state.is_err(), Relaxed);
        // serde's message could quote the state, which no client may see.
        state.map_err(|_| A2AError::internal("the agent could not read its checkpoint"))
    }

    /// Starts a transaction that commits the application's SQL with the agent's events and state.
    /// `pool` must be on the store's database and, on Postgres, have its schema in the `search_path`.
    ///
    /// It first waits until the events so far are committed, and for as long as an outage lasts.
    /// Events that are yielded while it is open go into it, so dropping it takes them back too.
    ///
    /// Keep it short. On SQLite it holds the only write lock, so a write through the store, or on
    /// another connection, would wait for it in vain. Postgres ends it if it idles for longer than
    /// both the lease period and the store's attempt timeout.
    ///
    /// # Errors
    ///
    /// If the database refuses, `pool` is closed, or the run has a transaction open or has ended.
    pub async fn begin<DB: Backend>(
        &self,
        pool: &sqlx::Pool<DB>,
    ) -> Result<RunTransaction<DB>, A2AError> {
        self.opener.as_ref().ok_or_else(cannot_begin)?.begin(pool).await
    }
}

impl fmt::Debug for RunContext {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("RunContext").field("attempt", &self.attempt).finish_non_exhaustive()
    }
}
