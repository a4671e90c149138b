//! Takes a client's message from the gate to its reply. A new message opens a turn, and a repeated
//! one joins the turn that it opened before.

use a2a::{A2AError, SendMessageRequest, StreamResponse, Task};
use a2a_server::ServiceParams;

use super::copies::Copies;
use super::gate::Gate;
use super::reply::{Reply, Until};
use crate::SqlTaskStore;
use crate::engine::follower::OnGap;
use crate::engine::mailbox::Wants;
use crate::model::receipt::Receipt;
use crate::runs::{Accepted, NewTurn, RequestInfo, Runs, SendRequest};

/// One client's send, blocking or streaming.
pub(super) struct Sending<'a> {
    pub gate: &'a Gate,
    pub runs: &'a Runs,
    /// `None` if the handler does not look for repeated messages.
    pub copies: Option<&'a Copies>,
    /// Scoped to the sender.
    pub store: SqlTaskStore,
    pub params: &'a ServiceParams,
    pub is_streaming: bool,
}

impl Sending<'_> {
    pub async fn reply_to(&self, request: SendMessageRequest) -> Result<Reply, A2AError> {
        let copy = match self.copies {
            Some(copies) => copies.examine(&self.store, &request).await?,
            None => None,
        };
        let task_id = request.message.task_id.clone().unwrap_or_else(a2a::new_task_id);
        let Some(copy) = copy else {
            self.admit(request.clone()).await?;
            return self.open_turn(task_id, request, None).await;
        };
        // An answer would end the open turn before its commit looked for the receipt.
        let is_answer = request.message.task_id.is_some();
        let mut is_admitted = false;
        let original = match if is_answer { copy.original().await? } else { None } {
            Some(original) => original,
            None => {
                let open = async {
                    self.admit(request.clone()).await?;
                    is_admitted = true;
                    self.open_turn(task_id.clone(), request.clone(), Some(copy.receipt.clone()))
                        .await
                };
                tokio::select! {
                    opened = open => match opened {
                        Ok(reply) => return Ok(reply),
                        // The cause may be that the same message has been accepted.
                        Err(error) => copy.original().await?.ok_or(error)?,
                    },
                    Some(original) = copy.late_original(&task_id) => original,
                }
            }
        };
        if !is_admitted {
            // A copy must pass the gate too. Its push config is left out, since it is not saved again.
            self.admit(SendMessageRequest { configuration: None, ..request }).await?;
        }
        copy.reply(original, self.is_streaming, self.runs.shutdown.stopped.clone()).await
    }

    async fn admit(&self, request: SendMessageRequest) -> Result<(), A2AError> {
        self.gate.admit_send(&self.store, self.params, request, self.is_streaming).await?;
        self.runs.clearance.admit(self.store.db().settings.timeout).await
    }

    async fn open_turn(
        &self,
        task_id: String,
        request: SendMessageRequest,
        receipt: Option<Receipt>,
    ) -> Result<Reply, A2AError> {
        let SendMessageRequest { message, configuration, metadata, tenant } = request;
        let new_context = || message.context_id.clone().unwrap_or_else(a2a::new_context_id);
        let info = RequestInfo { params: self.params.clone(), tenant, metadata };
        // Watching starts before the commit, so that the sender misses none of the run's events.
        let wants = if self.is_streaming { Wants::Events } else { Wants::Task };
        let watcher = self.store.shared.feed.watch(&task_id, wants);
        let turn = NewTurn {
            store: self.store.clone(),
            task_id,
            new_context: message.task_id.is_none().then(new_context),
            request: SendRequest { message, info, is_streaming: self.is_streaming },
            push_config: configuration.and_then(|it| it.task_push_notification_config),
            receipt,
        };
        let Accepted { row, task, is_queued, failure } = self.runs.acceptor.accept(turn).await?;
        Ok(Reply {
            store: self.store.clone(),
            follower: self.store.follower(watcher, &row, OnGap::Snapshot),
            // The sender of a queued message learns its task's id at once, so that it can cancel.
            first: is_queued.then(|| StreamResponse::Task(Task::clone(&task))),
            opening: (self.is_streaming && !is_queued).then_some(task),
            until: Until::TurnEnds,
            failure,
            stopped: self.runs.shutdown.stopped.clone(),
        })
    }
}
