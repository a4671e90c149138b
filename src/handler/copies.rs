//! Recognises a message that was sent before, and answers it without running it again.
//!
//! The commit that accepts a message also stores its *receipt*: hashes of its id and its content. A
//! later message with the same id is a *copy*, and is answered from the turn that the first opened.

use std::sync::{Arc, Weak};
use std::time::Duration;

use a2a::{A2AError, SendMessageRequest, StreamResponse, Task};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio_util::sync::CancellationToken;
use weak_table::WeakValueHashMap;

use super::reply::{Reply, Until};
use crate::db::queries::receipts::{self, StoredReceipt};
use crate::engine::follower::OnGap;
use crate::model::body::to_json;
use crate::model::receipt::{Receipt, ReceiptScope};
use crate::{Result, SqlTaskStore};

const SLOW_ACCEPT: Duration = Duration::from_millis(250);

pub(super) struct Copies {
    agent_name: Arc<str>,
    keep_for: Duration,
    /// Copies that reach this replica together go one at a time, by their receipt's key. Between
    /// replicas, the receipts' primary key decides which is first.
    locks: Mutex<WeakValueHashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

/// A message that may be a copy. No other copy gets in on this replica until this is dropped.
pub(super) struct PossibleCopy {
    pub receipt: Receipt,
    store: SqlTaskStore,
    lock: OwnedMutexGuard<()>,
}

impl Copies {
    pub fn new(agent_name: Arc<str>, keep_for: Duration) -> Self {
        Self { agent_name, keep_for, locks: Mutex::default() }
    }

    /// `None` if the message's id is too short to be trusted as unique.
    pub async fn examine(
        &self,
        store: &SqlTaskStore,
        request: &SendMessageRequest,
    ) -> Result<Option<PossibleCopy>> {
        let tenant = request.tenant.as_deref().filter(|tenant| !tenant.is_empty());
        let scope = ReceiptScope { agent: &self.agent_name, owner: store.owner(), tenant };
        let keep_ms = self.keep_for.as_millis() as i64;
        let Some(receipt) = Receipt::of(&request.message, &scope, keep_ms)? else {
            return Ok(None);
        };
        let lock = self.locks.lock().entry(receipt.key.clone()).or_insert_with(Arc::default);
        Ok(Some(PossibleCopy { receipt, store: store.clone(), lock: lock.lock_owned().await }))
    }
}

impl PossibleCopy {
    /// The receipt of the first message with this id, if there was one.
    pub async fn original(&self) -> Result<Option<StoredReceipt>> {
        receipts::find(self.store.db(), &self.receipt.key).await
    }

    /// For a message whose commit is slow: a copy need not wait for writes to go on. `None` if the receipt is
    /// missing, or is that of the message's own task.
    pub async fn late_original(&self, task_id: &str) -> Option<StoredReceipt> {
        tokio::time::sleep(SLOW_ACCEPT).await;
        Box::pin(self.original()).await.ok()?.filter(|original| original.task_id != task_id)
    }

    /// Gives the copy's sender what the original's gets, from where the turn is now.
    pub async fn reply(
        self,
        original: StoredReceipt,
        is_streaming: bool,
        stopped: CancellationToken,
    ) -> Result<Reply, A2AError> {
        let Self { receipt, store, lock } = self;
        drop(lock);
        if original.content != receipt.content {
            let reason = "this messageId has already been used for a message with other content";
            return Err(A2AError::invalid_params(reason));
        }
        let id = &original.task_id.clone();
        let (mut task, mut follower) = store.snapshot_and_follower(id, OnGap::Snapshot).await?;
        // The receipt is read again, since the turn may have ended just before that snapshot.
        let original = receipts::find(store.db(), &receipt.key).await?.unwrap_or(original);
        let joining = joining(&original, follower.is_leased(), follower.version(), is_streaming);
        let (first, until) = match joining {
            Joining::OpenTurn { shows_task } => {
                (shows_task.then_some(StreamResponse::Task(task)), Until::TurnEnds)
            }
            Joining::EndedTurn { must_read_again } => {
                if must_read_again {
                    (task, follower) = store.snapshot_and_follower(id, OnGap::Snapshot).await?;
                }
                (Some(result_of(task, original.reply_id)), Until::FirstEvent)
            }
        };
        Ok(Reply { store, follower, first, opening: None, until, failure: None, stopped })
    }
}

/// What a copy finds of the original's turn.
#[derive(Debug, PartialEq)]
enum Joining {
    OpenTurn {
        /// Whether the reply starts with the task as it is now.
        shows_task: bool,
    },
    EndedTurn {
        /// Set if the snapshot may be from before the turn's end.
        must_read_again: bool,
    },
}

/// `is_leased` and `version` are those of a snapshot that was read before `original`.
fn joining(original: &StoredReceipt, is_leased: bool, version: i64, is_streaming: bool) -> Joining {
    if !is_leased || original.is_superseded || original.reply_id.is_some() {
        return Joining::EndedTurn { must_read_again: is_leased || original.reply_id.is_some() };
    }
    // Like the original, a blocking copy gets nothing before the agent's first event, which may be a
    // bare message. A queued one is shown its task at once, so that it can cancel.
    let has_events = version > original.version;
    Joining::OpenTurn { shows_task: is_streaming || original.is_queued || has_events }
}

/// The agent's bare message, if the turn ended with one that is still in the history. Else the task.
fn result_of(task: Task, reply_id: Option<String>) -> StreamResponse {
    let mut history = task.history.iter().flatten();
    let reply = reply_id.and_then(|id| {
        history.rfind(|message| to_json(&message.message_id).is_ok_and(|own| own == id)).cloned()
    });
    reply.map_or(StreamResponse::Task(task), StreamResponse::Message)
}

#[cfg(test)]
mod tests {
    use super::Joining::*;
    use super::*;

    #[test]
    fn a_copy_follows_only_the_turn_that_its_original_opened() {
        let running = || StoredReceipt {
            task_id: "t".to_owned(),
            content: String::new(),
            version: 3,
            reply_id: None,
            is_superseded: false,
            is_queued: false,
        };
        let queued = StoredReceipt { is_queued: true, ..running() };
        let superseded = StoredReceipt { is_superseded: true, ..running() };
        let replied = StoredReceipt { reply_id: Some("m".to_owned()), ..running() };
        let table = [
            (running(), true, 3, false, OpenTurn { shows_task: false }),
            (running(), true, 3, true, OpenTurn { shows_task: true }),
            (running(), true, 4, false, OpenTurn { shows_task: true }),
            (queued, true, 3, false, OpenTurn { shows_task: true }),
            (running(), false, 5, false, EndedTurn { must_read_again: false }),
            (superseded, true, 5, true, EndedTurn { must_read_again: true }),
            (replied, false, 4, false, EndedTurn { must_read_again: true }),
        ];
        for (case, (original, is_leased, version, is_streaming, expected)) in
            table.into_iter().enumerate()
        {
            assert_eq!(
                joining(&original, is_leased, version, is_streaming),
                expected,
                "case {case}"
            );
        }
    }
}
