//! Starts this agent's parked runs, oldest first, whenever this replica has room.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt, stream};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::pace::{PAUSE_AFTER_ERROR, SEARCH_INTERVAL, TASKS_AT_ONCE, TASKS_PER_ROUND, pause};
use crate::db::queries::runs;
use crate::runs::driver::RunDriver;
use crate::runs::queue::RunQueue;
use crate::runs::resume::Resumer;
use crate::{Error, Result, SqlTaskStore};

/// Damaged runs are tried again this often, in case someone has repaired them.
const RETRY_DAMAGED_AFTER: Duration = Duration::from_secs(60 * 60);

pub(in crate::runs) struct Claimer {
    pub store: SqlTaskStore,
    pub agent_name: Arc<str>,
    pub queue: Arc<RunQueue>,
    pub resumer: Arc<Resumer>,
}

impl Claimer {
    pub async fn run(self, stop: CancellationToken) {
        let (mut damaged, mut cleared_at) = (HashSet::new(), Instant::now());
        while !stop.is_cancelled() {
            if cleared_at.elapsed() >= RETRY_DAMAGED_AFTER {
                (damaged, cleared_at) = (HashSet::new(), Instant::now());
            }
            match self.start_parked(&mut damaged).await {
                Ok(true) => {}
                Ok(false) => {
                    let woken = timeout(SEARCH_INTERVAL, self.queue.may_claim.notified());
                    stop.run_until_cancelled(woken).await;
                }
                Err(Error::Closed) => return,
                Err(error) => {
                    tracing::warn!(%error, "queued runs could not be started");
                    pause(&stop, PAUSE_AFTER_ERROR).await;
                }
            }
        }
    }

    /// Starts as many as there is room for. Returns whether to look again at once.
    ///
    /// A task that cannot be read cannot be failed either. Its run's token is added to `damaged`, and
    /// is skipped from then on so that it does not block the queue.
    async fn start_parked(&self, damaged: &mut HashSet<i64>) -> Result<bool> {
        let (db, owner) = (self.store.db(), self.store.owner());
        let after_search = self.queue.before_search();
        let room = self.queue.free_room().min(TASKS_PER_ROUND as usize);
        // One more than there is room for, to learn whether any are left.
        let limit = (room + damaged.len() + 1) as i64;
        let mut parked = runs::parked(db, &self.agent_name, owner, limit).await?;
        parked.retain(|(_, token)| !damaged.contains(token));
        let found = parked.len();
        let placed =
            parked.into_iter().take(room).map_while(|run| Some((run, self.queue.try_enter()?)));
        let placed = Vec::from_iter(placed);
        let are_left = found > placed.len();
        after_search(are_left);

        let claim = |((id, token), place): ((String, i64), _)| {
            let resumer = self.resumer.clone();
            tokio::spawn(async move { resumer.claim(&id, token, place).await })
                .map(move |claimed| (token, claimed))
        };
        // The claims are made together, and the runs are then started in order.
        let mut claims = stream::iter(placed).map(claim).buffered(TASKS_AT_ONCE);
        let mut failure = None;
        while let Some((token, claimed)) = claims.next().await {
            match claimed.unwrap_or(Err(Error::Closed)) {
                Ok(Some(start)) => RunDriver::spawn(&self.resumer.kit, start),
                Ok(None) => {}
                Err(Error::Corrupt { .. }) => _ = damaged.insert(token),
                Err(error) => failure = Some(error),
            }
        }
        failure.map_or(Ok(are_left && self.queue.free_room() > 0), Err)
    }
}
