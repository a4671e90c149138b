//! Deletes rows that are no longer needed: runs that lost their lease, the heartbeats of dead
//! replicas, expired receipts, and events that subscribers have had time to read.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::pace::TrustedBeats;
use crate::db::Database;
use crate::db::queries::{leases, receipts, runs};
use crate::runs::cancel::Canceler;
use crate::runs::identity::Identity;
use crate::runs::leases::Leases;
use crate::runs::request::RequestInfo;
use crate::{Result, SqlTaskStore};

const LOST_RUNS_PER_ROUND: i64 = 1024;
const RECEIPTS_PER_COMMIT: i64 = 512;

pub(in crate::runs) struct Sweeper {
    pub store: SqlTaskStore,
    pub identity: Arc<Identity>,
    pub leases: Arc<Leases>,
    pub canceler: Arc<Canceler>,
    pub has_receipts: bool,
    pub beats: TrustedBeats,
}

impl Sweeper {
    pub async fn run(self, stop: CancellationToken) {
        self.beats.after_each(&stop, "a sweep", || self.sweep()).await;
    }

    async fn sweep(&self) -> Result<()> {
        self.clear_lost_runs().await?;
        delete_heartbeats(self.store.db(), &self.identity, false).await?;
        while self.has_receipts && self.delete_receipts().await? {}
        while self.store.trim_events().await? {}
        Ok(())
    }

    /// A cancel leaves its run's row for the replica that holds the run. This stands in for that
    /// replica when it has died, or when the run was parked and had none.
    async fn clear_lost_runs(&self) -> Result<()> {
        let (db, owner) = (self.store.db(), self.store.owner());
        let Identity { id: replica_id, agent_name, .. } = &*self.identity;
        let lost = runs::lost(db, agent_name, owner, *replica_id, LOST_RUNS_PER_ROUND).await?;
        for (id, token) in lost {
            // A run that is still alive here clears its own row.
            if !self.leases.tokens_for(&id).contains(&token) {
                self.canceler.clear_lost_run(&id, token, RequestInfo::default()).await?;
            }
        }
        Ok(())
    }

    /// Returns whether there may be more.
    async fn delete_receipts(&self) -> Result<bool> {
        let mut transaction = self.store.db().transaction().await?;
        let deleted = receipts::sweep(&mut transaction, RECEIPTS_PER_COMMIT).await?;
        transaction.commit().await?;
        Ok(deleted >= RECEIPTS_PER_COMMIT)
    }
}

/// Deletes expired heartbeats, and this replica's own if it is leaving. A dead replica's stays for
/// one more lease period, so that operators still see its name on its runs until they are recovered.
pub(in crate::runs) async fn delete_heartbeats(
    db: &Arc<Database>,
    identity: &Identity,
    is_leaving: bool,
) -> Result<()> {
    let mut transaction = db.transaction().await?;
    let leaving = is_leaving.then_some(identity.id);
    leases::forget_replicas(&mut transaction, leaving, identity.lease_ms()).await?;
    transaction.commit().await
}
