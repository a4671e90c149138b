//! Running a repeated message once. A copy is answered from the turn that the first one opened.

use std::sync::Arc;
use std::time::Duration;

use a2a::{A2AError, SendMessageRequest, StreamResponse};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::Replica;
use super::reply::Reply;
use crate::db::queries::receipts::{self, StoredReceipt};
use crate::engine::follower::OnGap;
use crate::model::body::to_json;
use crate::model::receipt::{Receipt, ReceiptScope};
use crate::{Result, SqlTaskStore};

const RECEIPTS_PER_SWEEP: i64 = 512;

pub(super) struct Copies {
    keep_for: Duration,
    /// Copies on one replica take turns, so that only those on others race for the receipt.
    turns: parking_lot::Mutex<weak_table::WeakValueHashMap<String, std::sync::Weak<Mutex<()>>>>,
}

/// A message that may have come before. No other copy of it is let in until this is dropped.
pub(super) struct Candidate {
    pub receipt: Receipt,
    store: SqlTaskStore,
    turn: OwnedMutexGuard<()>,
}

impl Copies {
    pub fn new(keep_for: Duration) -> Self {
        Self { keep_for, turns: Default::default() }
    }
}

impl Replica {
    /// `None` if this message is never taken for a copy.
    pub(super) async fn candidate(
        &self,
        store: &SqlTaskStore,
        request: &SendMessageRequest,
    ) -> Result<Option<Candidate>> {
        let Some(Copies { keep_for, turns }) = &self.copies else {
            return Ok(None);
        };
        let tenant = request.tenant.as_deref().filter(|tenant| !tenant.is_empty());
        let scope = ReceiptScope { agent: &self.agent_name, owner: store.owner(), tenant };
        let Some(receipt) = Receipt::of(&request.message, &scope, keep_for.as_millis() as i64)?
        else {
            return Ok(None);
        };
        let turn = turns.lock().entry(receipt.key.clone()).or_insert_with(Arc::default);
        let turn = turn.lock_owned().await;
        Ok(Some(Candidate { receipt, store: store.clone(), turn }))
    }

    pub(super) async fn sweep_receipts(&self) -> Result<()> {
        while self.copies.is_some() {
            let mut transaction = self.store.db().transaction().await?;
            let swept = receipts::sweep(&mut transaction, RECEIPTS_PER_SWEEP).await?;
            transaction.commit().await?;
            if swept < RECEIPTS_PER_SWEEP {
                break;
            }
        }
        Ok(())
    }
}

impl Candidate {
    pub async fn original(&self) -> Result<Option<StoredReceipt>> {
        receipts::find(self.store.db(), &self.receipt.key).await
    }

    /// What the original's sender gets, from where its turn is now.
    pub async fn reply(
        self,
        replica: &Arc<Replica>,
        original: StoredReceipt,
        is_streaming: bool,
    ) -> Result<Reply, A2AError> {
        let Self { receipt, store, turn } = self;
        drop(turn);
        if original.content != receipt.content {
            let reason = "this messageId has already been used for a message with other content";
            return Err(A2AError::invalid_params(reason));
        }
        let id = &original.task_id.clone();
        let (task, follower) = store.snapshot_and_follower(id, OnGap::Snapshot).await?;
        // The turn may have ended before the snapshot, with a bare message.
        let original = receipts::find(store.db(), &receipt.key).await?.unwrap_or(original);
        if follower.is_leased() && !original.is_superseded && original.reply_id.is_none() {
            // A blocking send answers no sooner than the turn's first event, unless it is queued.
            let shows_snapshot =
                is_streaming || original.is_queued || follower.version() > original.version;
            let first = shows_snapshot.then_some(StreamResponse::Task(task));
            return Ok(Reply::to_turn(replica, store, follower, first));
        }
        let (task, follower) = match follower.is_leased() || original.reply_id.is_some() {
            true => store.snapshot_and_follower(id, OnGap::Snapshot).await?,
            false => (task, follower),
        };
        let mut history = task.history.iter().flatten();
        let reply = original.reply_id.and_then(|id| {
            history
                .rfind(|message| to_json(&message.message_id).is_ok_and(|own| own == id))
                .cloned()
        });
        let answer = reply.map_or(StreamResponse::Task(task), StreamResponse::Message);
        Ok(Reply::to_turn(replica, store, follower, Some(answer)).without_more())
    }
}
