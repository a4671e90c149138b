//! Accepts a message: one commit stores it and opens its turn, and then its run starts or queues.

use std::sync::Arc;
use std::time::Duration;

use a2a::{A2AError, Task, TaskPushNotificationConfig, TaskState};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::driver::{DriverKit, RunDriver, RunStart};
use super::failure::{self, FailureWatch};
use super::leases::Lease;
use super::options::ResumeOptions;
use super::queue::{QueuePlace, RunQueue};
use super::request::{SendRequest, shown_at_start};
use super::tied::TiedRuns;
use crate::db::Backoff;
use crate::db::queries::tasks;
use crate::model::limits::is_key;
use crate::model::push::PushRow;
use crate::model::receipt::Receipt;
use crate::model::row::TaskRow;
use crate::model::run::{Accept, JobState, Prior, RunRow};
use crate::model::setback::shutting_down;
use crate::model::state::is_interrupted;
use crate::model::write::{Op, Snapshot, TaskView};
use crate::{Error, Result, SqlTaskStore};

/// A client sees a question before the turn that asked has ended, and some turns never end by
/// themselves. So an answer waits this long for that turn, and then ends it.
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
    /// The task as that commit left it.
    pub task: Arc<Task>,
    /// Whether its run has to wait for room.
    pub is_queued: bool,
    /// `None` if the run is queued, and may start on any replica.
    pub failure: Option<FailureWatch>,
}

pub(crate) struct Acceptor {
    pub(super) kit: Arc<DriverKit>,
    pub(super) queue: Arc<RunQueue>,
    pub(super) tied: Arc<TiedRuns>,
    pub(super) resume: Option<ResumeOptions>,
    pub(super) draining: CancellationToken,
}

impl Acceptor {
    pub async fn accept(self: &Arc<Self>, turn: NewTurn) -> Result<Accepted, A2AError> {
        // The lease comes before the check, so a shutdown either refuses this message or waits for it.
        let (acceptor, lease) = (self.clone(), self.kit.leases.reserve(&turn.task_id));
        let task_id = turn.request.message.task_id.clone();
        if self.draining.is_cancelled() {
            return Err(shutting_down(task_id.as_deref()));
        }
        // Spawned, so that the run still starts if the client hangs up during the commit.
        let accepted = tokio::spawn(async move { acceptor.commit_and_start(turn, lease).await });
        accepted.await.unwrap_or_else(|_| Err(shutting_down(task_id.as_deref())))
    }

    async fn commit_and_start(&self, turn: NewTurn, lease: Lease) -> Result<Accepted, A2AError> {
        let place = match self.queue.enter(&turn.task_id).await? {
            Some(place) => place,
            // The turn that this message will end may itself hold the room that the queue waits for.
            None if answers_open_turn(&turn).await? => self.queue.enter_past_limit(&turn.task_id),
            None => return Err(self.queue.refusal(turn.request.message.task_id.as_deref())),
        };
        let accept = self.plan(&turn, &place, lease.token).await?;
        if place.must_wait() {
            return self.commit_and_queue(turn, accept, lease).await;
        }
        let (watcher, run) =
            (turn.store.shared.feed.watch_hints(&turn.task_id), accept.run.clone());
        let (row, task, prior) = self.commit(&turn, accept).await?;
        let SendRequest { message, info, is_streaming } = turn.request;
        let (failure, failure_watch) = failure::channel();
        let start = RunStart {
            lease,
            place,
            suspicion: None,
            watcher,
            run: RunRow { accepted_at: row.updated_at, accepted_version: row.version, ..run },
            stored: row.clone(),
            shown_task: shown_at_start(&task, prior.as_ref(), is_streaming),
            task: task.clone(),
            prior_status: prior.map(|prior| prior.status),
            message,
            info,
            checkpoint: None,
            failure: Some(failure),
        };
        RunDriver::spawn(&self.kit, start);
        Ok(Accepted { row, task, is_queued: false, failure: Some(failure_watch) })
    }

    async fn commit_and_queue(
        &self,
        turn: NewTurn,
        accept: Accept,
        lease: Lease,
    ) -> Result<Accepted, A2AError> {
        let (row, task, failure) = if accept.run.is_resumable {
            let (row, task, _) = self.commit(&turn, accept).await?;
            (row, task, None)
        } else {
            let (token, watcher) = (lease.token, turn.store.shared.feed.watch_hints(&turn.task_id));
            let (failure, failure_watch) = failure::channel();
            let taken = self.tied.add(lease, turn.request.info.clone(), failure);
            let committed = self.commit(&turn, accept).await;
            let (row, task, _) = committed.inspect_err(|_| drop(self.tied.take(token)))?;
            self.tied.watch(row.clone(), token, watcher, taken);
            (row, task, Some(failure_watch))
        };
        self.queue.note_queued();
        Ok(Accepted { row, task, is_queued: true, failure })
    }

    /// The write that stores the message. Its request is stored too, if the run may start from the queue.
    async fn plan(&self, turn: &NewTurn, place: &QueuePlace, lease_token: i64) -> Result<Accept> {
        let identity = &self.kit.committer.identity;
        let queued = RunRow {
            agent: identity.agent_name.to_string(),
            agent_type: identity.agent_type.as_deref().map(String::from),
            state: JobState::Queued,
            replica_id: self.queue.key().tied_to,
            attempt: 1,
            is_resumable: self.resume.is_some(),
            ..RunRow::default()
        };
        let header_names = self.resume.as_ref().map_or(&[][..], |it| &it.headers);
        let stored_request = (queued.is_resumable || place.must_wait())
            .then(|| turn.request.to_stored(&turn.store, &turn.task_id, header_names));
        Ok(Accept {
            message: turn.request.message.clone(),
            new_context: turn.new_context.clone(),
            run: match place.must_wait() {
                true => queued,
                false => queued.started(identity.id, self.kit.rules.run_for),
            },
            lease_token,
            stored_request: stored_request.transpose()?,
            push: push_row(turn).await?,
            receipt: turn.receipt.clone(),
        })
    }

    /// Returns the task with its message, and what an answer found there.
    async fn commit(
        &self,
        turn: &NewTurn,
        accept: Accept,
    ) -> Result<(TaskRow, Arc<Task>, Option<Prior>), A2AError> {
        let (store, id, accept) = (&turn.store, &turn.task_id, Arc::new(accept));
        let (deadline, mut backoff) = (Instant::now() + ANSWER_WAIT, Backoff::default());
        let mut asking_turn = None;
        loop {
            let write = self.kit.committer.identity.write(store, id, Op::Accept(accept.clone()));
            let outcome = match store.submit("accept", write).await {
                Err(error) if error.is_duplicate_key() && accept.receipt.is_some() => {
                    return Err(A2AError::internal("a copy of the message was accepted first"));
                }
                outcome => outcome?,
            };
            let TaskView { row, snapshot } = outcome.view.ok_or_else(|| Error::not_found(id))?;
            // The write leaves the task unchanged if it has ended, or has an open turn.
            if let Some(Snapshot { task, .. }) = snapshot.filter(|_| outcome.changed) {
                return Ok((row, task, outcome.prior.map(|prior| *prior)));
            }
            // A later turn's question is not the one that this message answers.
            let lease_token = *asking_turn.get_or_insert(row.lease_token.unwrap_or_default());
            if let Some(refusal) = refusal(id, &row.state, row.lease_token == Some(lease_token)) {
                return Err(refusal);
            }
            if Instant::now() < deadline {
                tokio::time::sleep_until(backoff.next().min(deadline)).await;
            } else {
                let wait_ms = self.kit.rules.await_input_for.map(|wait| wait.as_millis() as i64);
                let write = self.kit.committer.identity.write(
                    store,
                    id,
                    Op::EndTurn { lease_token, wait_ms },
                );
                store.submit("end_turn", write).await?;
            }
        }
    }
}

async fn answers_open_turn(NewTurn { store, task_id, new_context, .. }: &NewTurn) -> Result<bool> {
    if new_context.is_some() || !is_key(task_id) {
        return Ok(false);
    }
    let row = tasks::row(store.db(), task_id).await?.filter(|row| row.is_visible_to(&store.scope));
    Ok(row.is_some_and(|row| row.lease_token.is_some() && is_interrupted(&row.state)))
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
fn refusal(id: &str, state: &TaskState, is_same_turn: bool) -> Option<A2AError> {
    if state.is_terminal() {
        return Some(already_ended(id));
    }
    let is_busy = !is_interrupted(state) || !is_same_turn;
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
        for (state, is_same_turn, code) in [
            (Completed, false, Some(UNSUPPORTED_OPERATION)),
            (Working, true, Some(INVALID_REQUEST)),
            (Submitted, true, Some(INVALID_REQUEST)),
            (InputRequired, true, None),
            (AuthRequired, true, None),
            (InputRequired, false, Some(INVALID_REQUEST)),
        ] {
            assert_eq!(refusal("t", &state, is_same_turn).map(|it| it.code), code, "{state:?}");
        }
    }
}
