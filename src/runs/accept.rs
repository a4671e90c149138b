//! Accepts a message: one commit stores it and opens its turn, and then its run starts or queues.

use std::sync::Arc;
use std::time::Duration;

use a2a::{A2AError, Task, TaskPushNotificationConfig, TaskState};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::driver::{DriverKit, RunDriver, RunStart};
use super::failure::{self, FailureWatch};
use super::identity::Identity;
use super::leases::Lease;
use super::options::ResumeOptions;
use super::queue::{PARKED_LEASE_MS, QueuePlace, RunQueue};
use super::request::{SendRequest, shown_at_start};
use super::shutdown::shutting_down;
use crate::db::Backoff;
use crate::engine::clock::random_id;
use crate::model::push::PushRow;
use crate::model::receipt::Receipt;
use crate::model::row::TaskRow;
use crate::model::run::{Accept, Phase, RunRow};
use crate::model::state::is_interrupted;
use crate::model::write::{Op, Outcome, Snapshot, TaskView};
use crate::{Error, Result, SqlTaskStore};

/// A client sees INPUT_REQUIRED a moment before the turn that asked has ended. So a quick answer
/// waits this long for that turn's lease before it is refused.
const ANSWER_WAIT: Duration = Duration::from_secs(1);

/// A message that the handler has admitted.
pub(crate) struct NewTurn {
    /// Scoped to the sender.
    pub store: SqlTaskStore,
    pub task_id: String,
    /// The context of a new task. `None` if the message continues a task.
    pub new_context: Option<String>,
    pub request: SendRequest,
    pub push_config: Option<TaskPushNotificationConfig>,
    pub receipt: Option<Receipt>,
}

/// A message that is committed.
pub(crate) struct Accepted {
    pub row: TaskRow,
    /// The task, if its run has to wait for room.
    pub queued_task: Option<Task>,
    /// `None` if the run was parked, and may start on any replica.
    pub failure: Option<FailureWatch>,
}

pub(crate) struct Acceptor {
    pub(super) identity: Arc<Identity>,
    pub(super) kit: Arc<DriverKit>,
    pub(super) queue: Arc<RunQueue>,
    pub(super) resume: Option<ResumeOptions>,
    pub(super) draining: CancellationToken,
}

impl Acceptor {
    pub async fn accept(self: &Arc<Self>, turn: NewTurn) -> Result<Accepted, A2AError> {
        // The lease comes before the check, so a shutdown either refuses this message or waits for it.
        let (acceptor, lease) = (self.clone(), self.kit.leases.reserve(&turn.task_id));
        if self.draining.is_cancelled() {
            return Err(shutting_down());
        }
        // Spawned, so that the run still starts if the client hangs up during the commit.
        let accepted = tokio::spawn(async move { acceptor.commit_and_start(turn, lease).await });
        accepted.await.unwrap_or_else(|_| Err(shutting_down()))
    }

    async fn commit_and_start(&self, turn: NewTurn, lease: Lease) -> Result<Accepted, A2AError> {
        let (store, id) = (&turn.store, &turn.task_id);
        let stored_request = self.resume.as_ref().map(|it| turn.request.to_stored(store, id, it));
        let stored_request = stored_request.transpose()?;
        let place = self.queue.enter(id, stored_request.is_some()).await?;
        let watcher = store.shared.feed.watch_hints(id);
        let (run, lease_ms) = self.first_row(&place, &lease);
        let accept = Accept {
            message: turn.request.message.clone(),
            new_context: turn.new_context.clone(),
            run: run.clone(),
            stored_request,
            lease_ms,
            push: push_row(&turn).await?,
            receipt: turn.receipt.clone(),
        };
        let outcome = self.commit(store, id, accept.into()).await?;
        let Some(TaskView { row, snapshot: Some(Snapshot { task, .. }) }) = outcome.view else {
            return Err(Error::not_found(id).into());
        };
        let queued_task = (run.phase == Phase::Queued).then(|| Task::clone(&task));
        if place.is_parking() {
            self.queue.note_parked();
            return Ok(Accepted { row, queued_task, failure: None });
        }
        let SendRequest { message, info, is_streaming } = turn.request;
        let (failure, failure_watch) = failure::channel();
        let start = RunStart {
            lease,
            place,
            watcher,
            run: RunRow { accepted_at: row.updated_at, accepted_version: row.version, ..run },
            stored: row.clone(),
            shown_task: shown_at_start(&task, outcome.prior.as_deref(), is_streaming),
            task,
            prior_status: outcome.prior.map(|prior| prior.status),
            message,
            info,
            checkpoint: None,
            failure: Some(failure),
        };
        RunDriver::spawn(&self.kit, start);
        Ok(Accepted { row, queued_task, failure: Some(failure_watch) })
    }

    /// The row that the run starts with, and how long its lease lasts.
    fn first_row(&self, place: &QueuePlace, lease: &Lease) -> (RunRow, i64) {
        let (identity, rules) = (&self.identity, &self.kit.rules);
        let queued = RunRow {
            agent: identity.agent_name.to_string(),
            phase: Phase::Queued,
            attempt: 1,
            is_resumable: self.resume.is_some(),
            ..RunRow::default()
        };
        if place.is_parking() {
            // No replica holds a parked run, so it gets a token that no heartbeat renews.
            (RunRow { lease_token: Some(random_id()), ..queued }, PARKED_LEASE_MS)
        } else if place.is_waiting() {
            let (lease_token, replica_id) = (Some(lease.token), Some(identity.id));
            (RunRow { lease_token, replica_id, ..queued }, rules.lease_ms)
        } else {
            (queued.started(identity.id, lease.token, rules.run_for), rules.lease_ms)
        }
    }

    async fn commit(
        &self,
        store: &SqlTaskStore,
        id: &str,
        accept: Arc<Accept>,
    ) -> Result<Outcome, A2AError> {
        let (deadline, mut backoff) = (Instant::now() + ANSWER_WAIT, Backoff::default());
        loop {
            let write = self.identity.write(store, id, Op::Accept(accept.clone()));
            let outcome = match store.submit("accept", write).await {
                Err(error) if error.is_duplicate_key() && accept.receipt.is_some() => {
                    return Err(A2AError::internal("a copy of the message was accepted first"));
                }
                outcome => outcome?,
            };
            // The write leaves the task unchanged if it has ended, or has an open turn.
            let Some(row) = outcome.row().filter(|_| !outcome.changed) else {
                return Ok(outcome);
            };
            if let Some(refusal) = refusal(id, &row.state, Instant::now() >= deadline) {
                return Err(refusal);
            }
            tokio::time::sleep_until(backoff.next().min(deadline)).await;
        }
    }
}

/// The push config that came with the message, checked and ready to store.
async fn push_row(turn: &NewTurn) -> Result<Option<PushRow>> {
    let Some(mut config) = turn.push_config.clone() else {
        return Ok(None);
    };
    config.task_id.clone_from(&turn.task_id);
    config.tenant = config.tenant.or_else(|| turn.request.info.tenant.clone());
    let is_new_task = turn.new_context.is_some();
    turn.store.push_configs().row_to_deliver(&mut config, is_new_task).await.map(Some)
}

/// What to tell the sender of a message that its task did not take. `None` means to try again.
/// The codes and the words are the SDK's.
fn refusal(id: &str, state: &TaskState, has_waited: bool) -> Option<A2AError> {
    if state.is_terminal() {
        return Some(already_ended(id));
    }
    let is_busy = !is_interrupted(state) || has_waited;
    is_busy
        .then(|| A2AError::invalid_request(format!("task execution is already in progress: {id}")))
}

pub(crate) fn already_ended(id: &str) -> A2AError {
    A2AError::unsupported_operation(format!("task {id} has already reached a terminal state"))
}

#[cfg(test)]
mod tests {
    use a2a::TaskState::*;
    use a2a::error_code::{INVALID_REQUEST, UNSUPPORTED_OPERATION};

    use super::*;

    #[test]
    fn only_an_answer_to_a_question_waits_for_the_open_turn() {
        for (state, has_waited, code) in [
            (Completed, false, Some(UNSUPPORTED_OPERATION)),
            (Working, false, Some(INVALID_REQUEST)),
            (Submitted, false, Some(INVALID_REQUEST)),
            (InputRequired, false, None),
            (AuthRequired, false, None),
            (InputRequired, true, Some(INVALID_REQUEST)),
        ] {
            assert_eq!(refusal("t", &state, has_waited).map(|it| it.code), code, "{state:?}");
        }
    }
}
