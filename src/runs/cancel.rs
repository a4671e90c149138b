//! Cancels a task for a client, and calls the agent's `cancel` once, on the right replica.
//!
//! A write that ends a task without its agent takes the lease, which stops the run, and leaves the job
//! `stopped`. Whoever deletes that job calls the agent: the replica that holds it or, if none does or
//! that one has died, any other. A deleted task has no job, so only the replica that ran it can.

use std::sync::Arc;

use a2a::{A2AError, StreamResponse, Task, TaskState, TaskStatus};
use futures::StreamExt;
use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

use super::agent::{self, DurableAgent};
use super::context::{RunContext, RunMemory};
use super::failure::RunError;
use super::identity::Identity;
use super::request::RequestInfo;
use crate::db::queries::runs::{self, Taken};
use crate::engine::clock;
use crate::model::body::to_json;
use crate::model::draft::Draft;
use crate::model::event::{is_last_event, status_of};
use crate::model::row::{FullTask, TaskRow};
use crate::model::run::CancelRequest;
use crate::model::setback::shutting_down;
use crate::model::write::Op;
use crate::{Error, Result, SqlTaskStore};

pub(crate) struct Canceler {
    pub(super) store: SqlTaskStore,
    pub(super) agent: Arc<dyn DurableAgent>,
    pub(super) identity: Arc<Identity>,
    pub(super) work: TaskTracker,
    /// The tasks that requests are canceling here. Each request calls the agent itself.
    pub(super) in_hand: Mutex<Vec<String>>,
}

/// Takes a task out of [`Canceler::in_hand`] when it is dropped.
struct InHand<'a>(&'a Mutex<Vec<String>>, &'a str);

impl Drop for InHand<'_> {
    fn drop(&mut self) {
        let mut ids = self.0.lock();
        if let Some(index) = ids.iter().position(|id| id == self.1) {
            ids.swap_remove(index);
        }
    }
}

/// What a replica remembers of a run that has lost its lease.
pub(super) struct LostRun {
    pub row: TaskRow,
    pub info: RequestInfo,
    pub run: RunContext,
}

/// Which of the events that the agent's `cancel` emits are stored.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Keep {
    /// As in the SDK, for a client that waits for the result.
    All,
    /// Clients have already seen the cancel's status, which may give a reason. The agent's status is
    /// stored only if it adds a message to a status that has none.
    AllButStatus,
    /// The task has failed, and was not canceled.
    Nothing,
}

impl Canceler {
    /// Serves a client's request. `store` is scoped to that client.
    pub async fn cancel(
        self: &Arc<Self>,
        store: SqlTaskStore,
        id: String,
        info: RequestInfo,
    ) -> Result<Task, A2AError> {
        // A task that has ended is dealt with by a read, which waits for no lock.
        let task = store.peek(&id).await?;
        match &task.status.state {
            TaskState::Canceled => return Ok(task),
            state if state.is_terminal() => return Err(A2AError::task_not_cancelable(&id)),
            _ => drop(task),
        }
        let (canceler, interrupted) = (self.clone(), shutting_down(Some(&id)));
        // Spawned, so that the agent is still called if the client hangs up after the commit.
        let canceled = self.work.spawn(async move {
            canceler.commit_and_call(&store, &id, info).await?;
            Ok(store.peek(&id).await?)
        });
        canceled.await.unwrap_or(Err(interrupted))
    }

    async fn commit_and_call(
        &self,
        store: &SqlTaskStore,
        id: &str,
        info: RequestInfo,
    ) -> Result<(), A2AError> {
        self.in_hand.lock().push(id.to_owned());
        let _in_hand = InHand(&self.in_hand, id);
        let metadata = info.metadata.as_ref().map(to_json).transpose()?;
        let request =
            CancelRequest { reason: None, metadata, teller: Some(self.identity.teller()) };
        let write = self.identity.write(store, id, Op::Cancel(request));
        let outcome = match store.apply("cancel", write).await {
            // Another request has just canceled it.
            Err(Error::NotCancelable { state: TaskState::Canceled, .. }) => return Ok(()),
            outcome => outcome?,
        };
        let row = outcome.row().cloned().ok_or_else(|| Error::not_found(id))?;
        let run = match self.take(id).await {
            Ok(Some(taken)) => self.context_of(&row, taken),
            // The task had no job, as one that was left to a worker.
            Ok(None) if outcome.previous_lease.is_none() => {
                RunContext::new(store, &self.identity, &row, RunMemory::default(), None)
            }
            Ok(None) => return Ok(()),
            Err(error) => {
                tracing::warn!(%error, "a canceled task's agent will be told later");
                return Ok(());
            }
        };
        let canceled = FullTask { row, task: outcome.into_task(id)? };
        // The task is canceled whatever the agent does, and that is what the client must hear.
        self.call_agent(store, canceled, info, run, Keep::All).await;
        Ok(())
    }

    pub(super) fn is_in_hand(&self, id: &str) -> bool {
        self.in_hand.lock().iter().any(|held| held == id)
    }

    async fn take(&self, id: &str) -> Result<Option<Taken>> {
        let Identity { id: replica_id, agent_name, .. } = &*self.identity;
        let mut transaction = self.store.db().transaction().await?;
        let taken = runs::take(&mut transaction, id, agent_name, *replica_id).await?;
        transaction.commit().await.map(|()| taken)
    }

    /// Calls the agent if the task's job is stopped, and nobody else takes that first. The caller must
    /// not be dropped half way. The agent is not waited for, so a slow or panicking one harms nobody.
    pub(super) async fn tell(self: &Arc<Self>, id: &str, info: RequestInfo) -> Result<()> {
        match self.store.read(id).await? {
            Some(task) => self.tell_of(task, info).await,
            None => Ok(()),
        }
    }

    /// As [`Self::tell`], but also calls the agent if the task has been deleted.
    pub(super) async fn after_loss(self: &Arc<Self>, lost: LostRun) -> Result<()> {
        let LostRun { row, info, run } = lost;
        if self.is_in_hand(&row.id) {
            return Ok(());
        }
        if let Some(task) = self.store.read(&row.id).await?
            && task.row.created_at == row.created_at
        {
            return self.tell_of(task, info).await;
        }
        let agent = self.agent.clone();
        self.work.spawn(async move {
            let mut events = agent::cancel(agent, info.into_context(&row, None, None), run);
            // The task is gone, so the events have nowhere to be stored.
            while let Some(event) = events.next().await {
                match event {
                    Ok(event) if is_last_event(&event) => break,
                    Ok(_) => {}
                    Err(error) => return report(&row.id, &error),
                }
            }
        });
        Ok(())
    }

    async fn tell_of(self: &Arc<Self>, task: FullTask, info: RequestInfo) -> Result<()> {
        // A job that was stopped after this read is left to the next search for stopped jobs.
        if task.row.lease_token.is_some() {
            return Ok(());
        }
        let Some(mut taken) = self.take(&task.row.id).await? else {
            return Ok(());
        };
        let (keep, info) = match task.row.state {
            TaskState::Canceled => {
                let metadata = taken.cancel_metadata.take();
                let metadata = metadata.and_then(|json| serde_json::from_str(&json).ok());
                (Keep::AllButStatus, RequestInfo { metadata, ..info })
            }
            _ => (Keep::Nothing, info),
        };
        let (this, run) = (self.clone(), self.context_of(&task.row, taken));
        self.work.spawn(async move { this.call_agent(&this.store, task, info, run, keep).await });
        Ok(())
    }

    async fn call_agent(
        &self,
        store: &SqlTaskStore,
        task: FullTask,
        info: RequestInfo,
        run: RunContext,
        keep: Keep,
    ) {
        let id = task.row.id.clone();
        if let Err(error) = self.store_what_agent_adds(store, task, info, run, keep).await {
            report(&id, &error);
        }
    }

    async fn store_what_agent_adds(
        &self,
        store: &SqlTaskStore,
        FullTask { row, task }: FullTask,
        info: RequestInfo,
        run: RunContext,
        keep: Keep,
    ) -> Result<(), RunError> {
        // The updates below give the whole task. Noting what they start from lets the store keep any
        // edit that someone else makes meanwhile.
        store.note_read(&task, row.stamp());
        let mut events = agent::cancel(
            self.agent.clone(),
            info.into_context(&row, None, Some(task.clone())),
            run,
        );
        let mut draft = Draft::new(row, task.into(), store.shared.options.max_task_bytes);
        while let Some(event) = events.next().await.transpose()? {
            let is_last = match event {
                // The SDK reads on after a bare message.
                StreamResponse::Message(_) => keep != Keep::All,
                _ => is_last_event(&event),
            };
            if let Some(event) = to_store(event, &draft.task().status, keep) {
                draft.apply(event, clock::now())?;
                store
                    .update_whole(Task::clone(draft.task()))
                    .await
                    .map_err(RunError::from_store)?;
            }
            if is_last {
                break;
            }
        }
        Ok(())
    }

    fn context_of(&self, task: &TaskRow, taken: Taken) -> RunContext {
        let memory = RunMemory {
            attempt: taken.attempt,
            checkpoint: taken.checkpoint.map(Arc::from),
            previous_checkpoint: taken.previous_checkpoint.map(Arc::from),
            ..RunMemory::default()
        };
        RunContext::new(&self.store, &self.identity, task, memory, None)
    }
}

fn report(task_id: &str, error: &RunError) {
    let error = error.text();
    tracing::warn!(task_id, error, "the executor's cancel failed, or its event was not stored");
}

/// What to store of an event from the agent's `cancel`, for a task whose status is `committed`.
fn to_store(event: StreamResponse, committed: &TaskStatus, keep: Keep) -> Option<StreamResponse> {
    let adds_message = committed.message.is_none()
        && status_of(&event).is_some_and(|it| it.state == committed.state && it.message.is_some());
    let drops_status = keep == Keep::AllButStatus && !adds_message;
    match event {
        _ if keep == Keep::Nothing => None,
        StreamResponse::Message(_) => None,
        StreamResponse::StatusUpdate(_) if drops_status => None,
        StreamResponse::Task(task) if drops_status => {
            Some(StreamResponse::Task(Task { status: committed.clone(), ..task }))
        }
        event => Some(event),
    }
}

#[cfg(test)]
mod tests {
    use a2a::TaskState::{Canceled, Failed};

    use super::*;
    use crate::model::event::status_update;
    use crate::model::tests::{message, status, task};

    #[test]
    fn the_agents_status_replaces_the_cancels_only_where_no_client_has_seen_a_reason() {
        let saying = |state, text| TaskStatus { message: Some(message(text)), ..status(state) };
        let (bare, reason, agents) =
            (status(Canceled), saying(Canceled, "reason"), saying(Canceled, "agent"));
        let update = |status: &TaskStatus| status_update("t", "c", status);
        let whole = |status: &TaskStatus| {
            StreamResponse::Task(Task { status: status.clone(), ..task(Canceled) })
        };
        let table = [
            (Keep::All, &reason, update(&agents), Some(update(&agents))),
            (Keep::All, &bare, StreamResponse::Message(message("m")), None),
            (Keep::AllButStatus, &bare, update(&agents), Some(update(&agents))),
            (Keep::AllButStatus, &bare, update(&bare), None),
            (Keep::AllButStatus, &bare, update(&saying(Failed, "agent")), None),
            (Keep::AllButStatus, &reason, update(&agents), None),
            (Keep::AllButStatus, &reason, whole(&agents), Some(whole(&reason))),
            (Keep::Nothing, &bare, update(&agents), None),
        ];
        for (case, (keep, committed, event, expected)) in table.into_iter().enumerate() {
            assert_eq!(to_store(event, committed, keep), expected, "case {case}");
        }
    }
}
