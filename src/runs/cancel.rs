//! Cancels a task for a client, and calls the agent's `cancel` once, on the right replica.
//!
//! A cancel is committed first, which takes the lease from the task's run and so stops it. Then:
//!
//! - If the task ran on this replica or had no run, the agent is called here, as part of the request.
//! - Otherwise the cancel leaves the run's row in the database. Whoever deletes that row calls the
//!   agent: the replica that held the run or, if that has died, any other.

use std::sync::Arc;

use a2a::{A2AError, StreamResponse, Task, TaskState, TaskStatus};
use futures::StreamExt;
use tokio_util::task::TaskTracker;

use super::agent::{DurableAgent, panicked};
use super::identity::Identity;
use super::leases::Leases;
use super::request::RequestInfo;
use super::shutdown::shutting_down;
use crate::db::queries::runs;
use crate::engine::clock;
use crate::model::body::to_json;
use crate::model::draft::Draft;
use crate::model::event::{is_last_event, status_of};
use crate::model::row::FullTask;
use crate::model::run::CancelRequest;
use crate::model::write::Op;
use crate::{Error, Result, SqlTaskStore};

pub(crate) struct Canceler {
    pub(super) store: SqlTaskStore,
    pub(super) agent: Arc<dyn DurableAgent>,
    pub(super) identity: Arc<Identity>,
    pub(super) leases: Arc<Leases>,
    pub(super) work: TaskTracker,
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
        let canceler = self.clone();
        // Spawned, so that the agent is still called if the client hangs up after the commit.
        let canceled = self.work.spawn(async move {
            canceler.commit_and_call(&store, &id, info).await?;
            Ok(store.peek(&id).await?)
        });
        canceled.await.unwrap_or_else(|error| {
            Err(if error.is_panic() { panicked() } else { shutting_down() })
        })
    }

    async fn commit_and_call(
        &self,
        store: &SqlTaskStore,
        id: &str,
        info: RequestInfo,
    ) -> Result<(), A2AError> {
        let own_tokens = self.leases.tokens_for(id);
        let metadata = info.metadata.as_ref().map(to_json).transpose()?;
        let request = CancelRequest { reason: None, metadata, own_tokens: own_tokens.clone() };
        let write = self.identity.write(store, id, Op::Cancel(request));
        let outcome = match store.submit("cancel", write).await {
            // Another request has just canceled it.
            Err(Error::NotCancelable { state: TaskState::Canceled, .. }) => return Ok(()),
            outcome => outcome?,
        };
        if outcome.previous_lease.is_some_and(|token| !own_tokens.contains(&token)) {
            return Ok(());
        }
        let row = outcome.row().cloned().ok_or_else(|| Error::not_found(id))?;
        let canceled = FullTask { row, task: outcome.into_task(id)? };
        self.call_agent(store, canceled, info, Keep::All).await
    }

    /// Deletes the row of a run that has lost its lease. If a cancel took the lease, and nobody else
    /// has deleted the row first, this calls the agent.
    pub(super) async fn clear_lost_run(
        self: &Arc<Self>,
        id: &str,
        token: i64,
        info: RequestInfo,
    ) -> Result<()> {
        let stored = self.store.read(id).await?;
        let mut transaction = self.store.db().transaction().await?;
        let taken = runs::take(&mut transaction, id, token).await?;
        let canceled = stored.filter(|it| it.row.state == TaskState::Canceled).zip(taken);
        let canceler = self.clone();
        // Spawned, so that the commit is always followed by the call, even if our caller is dropped.
        self.work.spawn(async move {
            if let Err(error) = transaction.commit().await {
                return tracing::warn!(%error, "a canceled run could not be cleared");
            }
            drop(transaction);
            if let Some((task, taken)) = canceled {
                let metadata = taken.cancel_metadata.and_then(|it| serde_json::from_str(&it).ok());
                let info = RequestInfo { metadata, ..info };
                canceler.call_agent_and_log(task, info, Keep::AllButStatus).await;
            }
        });
        Ok(())
    }

    /// Calls the agent for a task that a deadline has failed, so that it can stop outside work.
    pub(super) async fn tell_of_deadline(
        self: &Arc<Self>,
        id: &str,
        info: RequestInfo,
    ) -> Result<()> {
        if let Some(task) = self.store.read(id).await? {
            let canceler = self.clone();
            // Spawned, so that a slow or panicking agent does not harm our caller.
            self.work
                .spawn(async move { canceler.call_agent_and_log(task, info, Keep::Nothing).await });
        }
        Ok(())
    }

    async fn call_agent_and_log(&self, task: FullTask, info: RequestInfo, keep: Keep) {
        if let Err(error) = self.call_agent(&self.store, task, info, keep).await {
            tracing::warn!(%error, "the executor's cancel failed, or its event was not stored");
        }
    }

    async fn call_agent(
        &self,
        store: &SqlTaskStore,
        FullTask { row, task }: FullTask,
        info: RequestInfo,
        keep: Keep,
    ) -> Result<(), A2AError> {
        // The updates below give the whole task. Noting what they start from lets the store keep any
        // edit that someone else makes meanwhile.
        store.note_read(&task, row.stamp());
        let mut events = self.agent.cancel(info.into_context(&row, None, Some(task.clone())));
        let mut draft = Draft::new(row, task.into(), store.shared.options.max_task_bytes);
        while let Some(event) = events.next().await.transpose()? {
            let is_last = match event {
                // The SDK reads on after a bare message.
                StreamResponse::Message(_) => keep != Keep::All,
                _ => is_last_event(&event),
            };
            if let Some(event) = to_store(event, &draft.task().status, keep) {
                draft.apply(event, clock::now())?;
                store.update_whole(draft.task().clone()).await?;
            }
            if is_last {
                break;
            }
        }
        Ok(())
    }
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
