//! Accepting a message: one commit stores it and opens its turn, and the run starts.

use std::time::Duration;

use a2a::{
    A2AError, Message, SendMessageRequest, StreamResponse, Task, TaskPushNotificationConfig,
};
use a2a_server::{ExecutorContext, ServiceParams, User};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::leases::Lease;
use super::relay::Relay;
use super::reply::{Reply, Reporter};
use super::resume::PARKED_MS;
use super::run::Start;
use super::{Replica, Stage, shutting_down};
use crate::db::Backoff;
use crate::engine::clock::random_id;
use crate::engine::follower::OnGap;
use crate::model::receipt::Receipt;
use crate::model::row::Metadata;
use crate::model::row::TaskRow;
use crate::model::run::{Accept, Phase, Prior, RunRow, StoredRequest};
use crate::model::state::is_interrupted;
use crate::model::write::{Op, Outcome, Snapshot, TaskView};
use crate::{Error, SqlTaskStore};

/// A turn announces INPUT_REQUIRED before it ends, so a prompt answer waits this long for the lease.
pub(super) const ANSWER_WAIT: Duration = Duration::from_secs(1);

/// A message that the gate has admitted.
pub(super) struct Turn {
    /// Scoped to the sender.
    pub store: SqlTaskStore,
    pub task_id: String,
    /// The context of a new task. `None` if the message continues a task.
    pub new_context: Option<String>,
    pub message: Message,
    pub caller: Caller,
    pub is_streaming: bool,
    pub push: Option<TaskPushNotificationConfig>,
    pub receipt: Option<Receipt>,
}

/// What the executor is told of a request besides its message.
#[derive(Clone, Default)]
pub(super) struct Caller {
    pub params: ServiceParams,
    pub tenant: Option<String>,
    pub metadata: Option<Metadata>,
}

impl Caller {
    pub fn context(
        self,
        row: &TaskRow,
        message: Option<Message>,
        stored_task: Option<Task>,
    ) -> ExecutorContext {
        ExecutorContext {
            message,
            task_id: row.id.clone(),
            stored_task,
            context_id: row.context_id.clone(),
            metadata: self.metadata,
            user: row.owner.as_ref().map(User::authenticated),
            service_params: self.params,
            tenant: self.tenant,
        }
    }
}

/// What the SDK shows an agent of `task`, which holds the new message. A streaming send shows it as
/// it was before.
pub(super) fn shown_at_start(
    task: &Task,
    prior: Option<&Prior>,
    is_streaming: bool,
) -> Option<Task> {
    let Some(prior) = prior else {
        return (!is_streaming).then(|| task.clone());
    };
    let mut task = Task { status: prior.status.clone(), ..task.clone() };
    if is_streaming {
        let kept = task.history.take().zip(prior.message_count);
        task.history = kept.map(|(all, count)| all.into_iter().take(count as usize).collect());
    }
    Some(task)
}

impl Turn {
    pub fn new(
        store: SqlTaskStore,
        params: &ServiceParams,
        request: SendMessageRequest,
        is_streaming: bool,
        receipt: Option<Receipt>,
    ) -> Self {
        let SendMessageRequest { message, configuration, metadata, tenant } = request;
        let new_context = || message.context_id.clone().unwrap_or_else(a2a::new_context_id);
        Self {
            store,
            task_id: message.task_id.clone().unwrap_or_else(a2a::new_task_id),
            new_context: message.task_id.is_none().then(new_context),
            push: configuration.and_then(|it| it.task_push_notification_config),
            caller: Caller { params: params.clone(), tenant, metadata },
            message,
            is_streaming,
            receipt,
        }
    }

    /// The commit and the run belong to a spawned task, so a client that hangs up cannot part them.
    pub async fn start(self, lease: Lease, relay: Option<Relay>) -> Result<Reply, A2AError> {
        if lease.replica.has_reached(Stage::Draining) {
            return Err(shutting_down());
        }
        let (answer, answered) = oneshot::channel();
        tokio::spawn(async move { drop(answer.send(self.accept(lease, relay).await)) });
        answered.await.unwrap_or_else(|_| Err(shutting_down()))
    }

    async fn accept(self, lease: Lease, mut relay: Option<Relay>) -> Result<Reply, A2AError> {
        let (replica, feed) = (lease.replica.clone(), &self.store.shared.feed);
        let handover = replica.handover(&self)?;
        // A relay cannot leave this replica.
        let place = replica.enter(&self.task_id, handover.is_some() && relay.is_none()).await?;
        let watchers = (feed.watch_events(&self.task_id), feed.watch_hints(&self.task_id));
        let queued = RunRow {
            agent: replica.agent_name.to_string(),
            phase: Phase::Queued,
            attempt: 1,
            is_resumable: handover.is_some(),
            ..RunRow::default()
        };
        let (run, lease_ms) = if place.is_parking() {
            (RunRow { lease_token: Some(random_id()), ..queued }, PARKED_MS)
        } else if place.is_waiting() {
            let (lease_token, replica_id) = (Some(lease.token), Some(replica.id));
            (RunRow { lease_token, replica_id, ..queued }, replica.lease_ms())
        } else {
            (replica.started(queued, lease.token), replica.lease_ms())
        };
        let outcome = self.commit(&replica, &run, handover, lease_ms).await?;
        if self.push.is_some() || outcome.existed {
            replica.poke(&self.task_id);
        }
        let Some(TaskView { row: stored, snapshot: Some(Snapshot { task, .. }) }) = outcome.view
        else {
            return Err(Error::not_found(&self.task_id).into());
        };
        // The sender of a queued message learns its task at once, so that it can cancel it.
        let first = (run.phase == Phase::Queued).then(|| StreamResponse::Task(Task::clone(&task)));
        let follower = self.store.follower(watchers.0, &stored, OnGap::Snapshot);
        let reply = Reply::to_turn(&replica, self.store, follower, first);
        if place.is_parking() {
            replica.queue.note_parked();
            return Ok(reply);
        }
        let refusal = match &mut relay {
            Some(relay) => relay.started().await.err(),
            None => None,
        };
        let is_held = relay.is_some() || replica.strict_outbox().is_some();
        let (reporter, report) = Reporter::new(stored.version, is_held);
        let shown = shown_at_start(&task, outcome.prior.as_deref(), self.is_streaming);
        let context = self.caller.clone().context(&stored, Some(self.message), shown);
        let start = Start {
            row: RunRow { accepted_at: stored.updated_at, accepted_version: stored.version, ..run },
            watcher: watchers.1,
            context: refusal.clone().map_or(Ok(context), Err),
            checkpoint: None,
            prior_status: outcome.prior.map(|prior| prior.status),
            caller: self.caller,
            lease,
            place,
            stored,
            task,
            reporter,
            relay,
        };
        start.spawn();
        refusal.map_or(Ok(reply.reported(report)), Err)
    }

    async fn commit(
        &self,
        replica: &Replica,
        run: &RunRow,
        handover: Option<StoredRequest>,
        lease_ms: i64,
    ) -> Result<Outcome, A2AError> {
        let (id, store) = (&self.task_id, &self.store);
        let mut push = None;
        if let Some(mut config) = self.push.clone() {
            config.task_id.clone_from(id);
            config.tenant = config.tenant.or_else(|| self.caller.tenant.clone());
            let is_new_task = self.new_context.is_some();
            push = Some(store.push_configs().row_to_deliver(&mut config, is_new_task).await?);
        }
        let (deadline, mut backoff) = (Instant::now() + ANSWER_WAIT, Backoff::default());
        loop {
            let accept = Accept {
                message: self.message.clone(),
                new_context: self.new_context.clone(),
                run: run.clone(),
                stored_request: handover.clone(),
                lease_ms,
                push: push.clone(),
                receipt: self.receipt.clone(),
            };
            let write = replica.write(store, id, Op::Accept(accept.into()));
            let outcome = match store.submit("accept", write).await {
                Err(error) if error.is_duplicate_key() && self.receipt.is_some() => {
                    return Err(A2AError::internal("a copy of the message was accepted first"));
                }
                outcome => outcome?,
            };
            let Some(row) = outcome.row().filter(|_| !outcome.changed) else {
                return Ok(outcome);
            };
            // These refusals are in the SDK's own words.
            if row.state.is_terminal() {
                let reason = format!("task {id} has already reached a terminal state");
                return Err(A2AError::unsupported_operation(reason));
            }
            if !is_interrupted(&row.state) || Instant::now() >= deadline {
                let reason = format!("task execution is already in progress: {id}");
                return Err(A2AError::invalid_request(reason));
            }
            tokio::time::sleep_until(backoff.next().min(deadline)).await;
        }
    }
}
