//! Accepts a message: one commit stores it and opens its turn, and then its run starts or queues.

use std::sync::Arc;
use std::time::Duration;

use a2a::{A2AError, Task, TaskPushNotificationConfig, TaskState};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::context::RunMemory;
use super::driver::{DriverKit, RunDriver, RunStart};
use super::failure::{self, FailureWatch};
use super::leases::Lease;
use super::lines::Admission;
use super::options::ResumeOptions;
use super::queue::{QueueFull, QueuePlace, RunQueue};
use super::request::{SendRequest, shown_at_start};
use super::tied::TiedRuns;
use crate::db::Backoff;
use crate::db::queries::{runs, tasks};
use crate::engine::feed::Watcher;
use crate::model::limits::{check_key, is_key};
use crate::model::line::Candidate;
use crate::model::push::PushRow;
use crate::model::receipt::Receipt;
use crate::model::row::TaskRow;
use crate::model::run::{Accept, JobState, Prior, RunRow};
use crate::model::setback::{Setback, shutting_down};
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

/// A task with its new message, and what an answer found there.
struct Opened {
    row: TaskRow,
    task: Arc<Task>,
    prior: Option<Prior>,
}

enum NotOpened {
    /// A unique index has refused the message's receipt, its context or its seat.
    Taken,
    Refused(A2AError),
}

impl From<Error> for NotOpened {
    fn from(error: Error) -> Self {
        Self::Refused(error.into())
    }
}

impl From<NotOpened> for A2AError {
    fn from(not_opened: NotOpened) -> Self {
        match not_opened {
            NotOpened::Taken => Self::internal("a copy of the message was accepted first"),
            NotOpened::Refused(error) => error,
        }
    }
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
        let mut place = self.find_place(&turn, true).await?;
        if !place.must_wait() {
            let accept = self.plan(&turn, &place, lease.token).await?;
            let (watcher, run) =
                (turn.store.shared.feed.watch_hints(&turn.task_id), accept.run.clone());
            match self.commit(&turn, accept).await {
                Ok(opened) => {
                    return Ok(self.start(turn, opened, run, lease, place, watcher).await);
                }
                Err(NotOpened::Taken) if !self.kit.lines.limits.are_off() => drop(place),
                Err(error) => return Err(error.into()),
            }
            // Another replica has just taken the context or the seat.
            place = self.find_place(&turn, false).await?;
        }
        let accept = self.plan(&turn, &place, lease.token).await?;
        self.commit_and_queue(turn, accept, lease).await
    }

    async fn find_place(&self, turn: &NewTurn, may_start: bool) -> Result<QueuePlace, A2AError> {
        let (lines, id, sender) = (&self.kit.lines, &turn.task_id, turn.store.owner());
        let admission = match &turn.new_context {
            _ if !may_start => None,
            _ if lines.limits.are_off() => Some(Admission::default()),
            Some(context_id) => {
                check_key("context id", context_id)?;
                lines.admit_message(Candidate::new(id, sender, context_id, false)?).await?
            }
            None => {
                let task = continued_task(turn).await?.ok_or_else(|| Error::not_found(id))?;
                lines.admit_message(Candidate::of(&task, false)?).await?
            }
        };
        let sender = sender.unwrap_or_default();
        let QueueFull { limit, is_owners } = match self.queue.enter(id, sender, admission).await? {
            Ok(place) => return Ok(place),
            Err(full) => full,
        };
        // The work that led to a question is lost if its answer is refused. Each task takes only one.
        if continued_task(turn).await?.is_some_and(|task| is_interrupted(&task.state)) {
            return Ok(self.queue.enter_past_limit(id, sender));
        }
        let whose = if is_owners && !sender.is_empty() { " for this user" } else { "" };
        let text = format!(
            "The server is busy: its queue of {limit} messages{whose} is full; try again later"
        );
        Err(Setback::QueueFull.error(text, turn.request.message.task_id.as_deref()))
    }

    async fn start(
        &self,
        turn: NewTurn,
        Opened { row, task, prior }: Opened,
        run: RunRow,
        lease: Lease,
        place: QueuePlace,
        watcher: Watcher,
    ) -> Accepted {
        let lacks_previous = prior.is_some() && !run.is_resumable;
        let mut memory = RunMemory { attempt: run.attempt, lacks_previous, ..RunMemory::default() };
        if prior.is_some() && run.is_resumable {
            match runs::previous_checkpoint(turn.store.db(), &row.id).await {
                Ok(state) => memory.previous_checkpoint = state.map(Arc::from),
                Err(error) => {
                    tracing::warn!(%error, "an answer's run could not start, and is left to recovery");
                    return Accepted { row, task, is_queued: true, failure: None };
                }
            }
        }
        let short_request = run.is_resumable.then(|| turn.request.shortened(&task, prior.as_ref()));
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
            short_request,
            memory,
            failure: Some(failure),
        };
        RunDriver::spawn(&self.kit, start);
        Accepted { row, task, is_queued: false, failure: Some(failure_watch) }
    }

    async fn commit_and_queue(
        &self,
        turn: NewTurn,
        accept: Accept,
        lease: Lease,
    ) -> Result<Accepted, A2AError> {
        let (row, task, failure) = if accept.run.is_resumable {
            let Opened { row, task, .. } = self.commit(&turn, accept).await?;
            (row, task, None)
        } else {
            let (token, watcher) = (lease.token, turn.store.shared.feed.watch_hints(&turn.task_id));
            let (failure, failure_watch) = failure::channel();
            let taken = self.tied.add(lease, turn.request.info.clone(), failure);
            let committed = self.commit(&turn, accept).await;
            let Opened { row, task, .. } =
                committed.inspect_err(|_| drop(self.tied.take(token)))?;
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
                true => RunRow { is_new_message: true, ..queued },
                false => {
                    place.admission.granted_to(queued.started(identity.id, self.kit.rules.run_for))
                }
            },
            lease_token,
            stored_request: stored_request.transpose()?,
            push: Vec::from_iter(push_row(turn).await?),
            receipt: turn.receipt.clone(),
        })
    }

    async fn commit(&self, turn: &NewTurn, accept: Accept) -> Result<Opened, NotOpened> {
        let (store, id, accept) = (&turn.store, &turn.task_id, Arc::new(accept));
        let (deadline, mut backoff) = (Instant::now() + ANSWER_WAIT, Backoff::default());
        let has_keys =
            accept.receipt.is_some() || accept.run.holds_context || accept.run.seat.is_some();
        let mut asking_turn = None;
        loop {
            let write = self.kit.committer.identity.write(store, id, Op::Accept(accept.clone()));
            let outcome = match store.apply("accept", write).await {
                Err(error) if error.is_duplicate_key() && has_keys => return Err(NotOpened::Taken),
                outcome => outcome?,
            };
            let TaskView { row, snapshot } = outcome.view.ok_or_else(|| Error::not_found(id))?;
            // The write leaves the task unchanged if it has ended, or has an open turn.
            if let Some(Snapshot { task, .. }) = snapshot.filter(|_| outcome.changed) {
                return Ok(Opened { row, task, prior: outcome.prior.map(|prior| *prior) });
            }
            // A later turn's question is not the one that this message answers.
            let lease_token = *asking_turn.get_or_insert(row.lease_token.unwrap_or_default());
            if let Some(refusal) = refusal(id, &row.state, row.lease_token == Some(lease_token)) {
                return Err(NotOpened::Refused(refusal));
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
                store.apply("end_turn", write).await?;
            }
        }
    }
}

/// `None` if the message starts a new task, or names one that its sender cannot see.
async fn continued_task(
    NewTurn { store, task_id, new_context, .. }: &NewTurn,
) -> Result<Option<TaskRow>> {
    if new_context.is_some() || !is_key(task_id) {
        return Ok(None);
    }
    Ok(tasks::row(store.db(), task_id).await?.filter(|row| row.is_visible_to(&store.scope)))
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
