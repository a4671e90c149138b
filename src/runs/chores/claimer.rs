//! Starts queued runs, oldest first, whenever this replica has room.

use std::sync::Arc;

use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use super::pace::{PATIENCE, SEARCH_INTERVAL, TASKS_PER_ROUND, rest};
use super::share::{Share, Spread};
use crate::Result;
use crate::db::queries::job_search;
use crate::runs::claim::{ClaimDesk, ClaimedRun};
use crate::runs::driver::RunDriver;
use crate::runs::resume::Resumer;

pub(in crate::runs) struct Claimer {
    pub desk: ClaimDesk,
    pub resumer: Arc<Resumer>,
    /// `None` with `max_runs`, which spreads the runs by itself.
    pub share: Option<Share>,
}

impl Claimer {
    pub async fn run(mut self) {
        let (stop, queue) = (self.desk.stop.clone(), self.desk.queue.clone());
        while !stop.is_cancelled() {
            match self.round().await {
                Ok(true) => {}
                Ok(false) => {
                    stop.run_until_cancelled(timeout(SEARCH_INTERVAL, queue.may_claim.notified()))
                        .await;
                }
                Err(error) => {
                    if !rest(&stop, "claiming queued runs", Err(error)).await {
                        return;
                    }
                }
            }
        }
    }

    /// Starts as many as there is room for. Returns whether to look again at once.
    async fn round(&mut self) -> Result<bool> {
        let (queue, db) = (self.desk.queue.clone(), self.desk.kit.committer.store.db().clone());
        let after_search = queue.before_search();
        let room = queue.free_room().min(TASKS_PER_ROUND as usize);
        // One more than there is room for, to learn whether any are left.
        let due = job_search::count_due(&db, &self.desk.due(), room + 1).await?;
        let wanted = due.min(room).min(self.allowance(due).await?);
        let places = Vec::from_iter((0..wanted).map_while(|_| queue.try_enter()));
        let claims = if places.is_empty() { Vec::new() } else { self.desk.claim(places).await? };
        let claimed = claims.len();
        after_search(due > claimed);
        self.start_in_order(claims).await;
        Ok(claimed > 0 && due > claimed && queue.free_room() > 0)
    }

    async fn allowance(&mut self, due: usize) -> Result<usize> {
        let Some(share) = &mut self.share else {
            return Ok(usize::MAX);
        };
        if due == 0 {
            share.note_empty_queue();
            return Ok(0);
        }
        let (committer, queue) = (&self.desk.kit.committer, self.desk.queue.key());
        let (db, own_id) = (committer.store.db(), committer.identity.id);
        let mut spread = Spread { queued: 0, here: 0, elsewhere: Vec::new() };
        for (id, runs) in job_search::load(db, queue.jobs.agent).await? {
            if id == own_id { spread.here = runs } else { spread.elsewhere.push(runs) }
        }
        spread.queued = job_search::count_queued(db, queue, &[], i64::MAX).await?;
        Ok(share.allowance(&spread, Instant::now()) as usize)
    }

    /// The runs are read together. Each waits for the one before it to start, but not for long.
    async fn start_in_order(&self, claims: Vec<ClaimedRun>) {
        let (_, mut earlier) = oneshot::channel::<()>();
        for claim in claims {
            let (resumer, (started, later)) = (self.resumer.clone(), oneshot::channel());
            let earlier = std::mem::replace(&mut earlier, later);
            tokio::spawn(async move {
                let prepared = resumer.prepare(claim).await;
                let _ = timeout(PATIENCE, earlier).await;
                match prepared {
                    Ok(Some(start)) => RunDriver::spawn(&resumer.kit, start),
                    Ok(None) => {}
                    Err(error) => tracing::warn!(%error, "a claimed run is left to recovery"),
                }
                drop(started);
            });
        }
        let _ = timeout(PATIENCE, earlier).await;
    }
}
