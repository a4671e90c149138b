//! Keeps the queue moving. It queues sleeping runs that are due and blocked runs that may go on, and
//! starts queued runs, in turn, whenever this replica has room.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::pace::{PATIENCE, SEARCH_INTERVAL, TASKS_PER_ROUND, rest};
use super::share::{Share, Spread};
use super::unblocker::Unblocker;
use crate::Result;
use crate::db::queries::queue::{self, Due, Peek};
use crate::runs::claim::{ClaimDesk, ClaimedRun};
use crate::runs::driver::RunDriver;
use crate::runs::resume::Resumer;

/// How many sleeping runs one commit queues.
const WAKES_PER_ROUND: usize = 1024;

/// A share is worked out from no more of the queue than this, so that a long one costs no more.
const MOST_COUNTED: i64 = 4096;

pub(in crate::runs) struct Claimer {
    pub desk: Arc<ClaimDesk>,
    pub resumer: Arc<Resumer>,
    pub unblocker: Unblocker,
    /// Whether this replica's messages can wait in a queue of its own.
    pub has_tied_runs: bool,
    /// The `tied_to` of the queue that was last claimed from.
    pub last_served: Option<i64>,
    /// `None` with `max_runs`, which spreads the runs by itself.
    pub share: Option<Share>,
}

impl Claimer {
    pub async fn run(mut self, stop: CancellationToken) {
        let queue = self.desk.queue.clone();
        let mut new_work = self.desk.kit.committer.store.shared.feed.new_work.subscribe();
        loop {
            match self.round().await {
                _ if stop.is_cancelled() => return,
                Ok(Duration::ZERO) => {}
                Ok(pause) => tokio::select! {
                    () = stop.cancelled() => return,
                    () = queue.may_claim.notified() => {}
                    Ok(()) = new_work.changed() => {}
                    () = sleep(pause) => {}
                },
                Err(error) => {
                    if !rest(&stop, "claiming queued runs", Err(error)).await {
                        return;
                    }
                }
            }
        }
    }

    /// Returns how long it can be until there is more to do.
    async fn round(&mut self) -> Result<Duration> {
        let desk = self.desk.clone();
        let (after_search, mut hints) =
            (desk.queue.before_search(), Some(desk.kit.lines.take_hints()));
        let mut queues = desk.due(self.has_tied_runs);
        // Of two queues, the one that was not served last goes first.
        queues.sort_by_key(|due| due.queue.tied_to == self.last_served);
        let (mut are_left, mut pause) = (false, SEARCH_INTERVAL);
        for due in &mut queues {
            let room = desk.queue.free_room().min(TASKS_PER_ROUND as usize);
            // One more than there is room for, to learn whether any are left.
            let peek = queue::peek(desk.kit.committer.store.db(), due, room + 1).await?;
            self.raise_floor(due, &peek).await?;
            // The claim need not search again for where the runs begin.
            due.floor = peek.rounds.map_or(due.floor, |(first, _)| first.max(0));
            let has_joined = match hints.take() {
                Some(hints) => self.add_to_rounds(&peek, hints).await?,
                None => false,
            };
            let claimed = self.claim(due, &peek, room).await?;
            are_left |= has_joined || peek.due > claimed;
            if has_joined || claimed > 0 && peek.due > claimed && desk.queue.free_room() > 0 {
                pause = Duration::ZERO;
            } else if let Some(ms @ 1..) = peek.next_wake_in_ms {
                pause = pause.min(Duration::from_millis(ms as u64));
            }
        }
        after_search(are_left);
        Ok(pause)
    }

    async fn raise_floor(&self, due: &Due<'_>, peek: &Peek) -> Result<()> {
        let note = || self.desk.queue.floor.lock().note(due.floor, peek, Instant::now());
        let Some(floor) = due.queue.tied_to.is_none().then(note).flatten() else {
            return Ok(());
        };
        let committer = &self.desk.kit.committer;
        let session = committer.store.db().urgent_reader().await?;
        queue::publish_floor(session, committer.identity.id, floor).await
    }

    /// Returns whether any run has been given a round.
    async fn add_to_rounds(&mut self, peek: &Peek, hints: HashSet<String>) -> Result<bool> {
        let mut added = 0;
        if peek.next_wake_in_ms.is_some_and(|ms| ms <= 0) {
            let committer = &self.desk.kit.committer;
            let mut transaction = committer.store.db().transaction().await?;
            added =
                queue::wake_due(&mut transaction, &committer.identity.agent_name, WAKES_PER_ROUND)
                    .await?;
            transaction.commit().await?;
        }
        if peek.has_blocked {
            added += self.unblocker.round(hints).await?;
        }
        Ok(added > 0)
    }

    /// Starts as many as there is room for, and returns how many.
    async fn claim(&mut self, due: &Due<'_>, peek: &Peek, room: usize) -> Result<usize> {
        let wanted = peek.due.min(room).min(self.allowance(peek).await?);
        let places = Vec::from_iter((0..wanted).map_while(|_| self.desk.queue.try_enter()));
        if places.is_empty() {
            return Ok(0);
        }
        let claims = self.desk.claim(due, places).await?;
        let claimed = claims.len();
        self.last_served = due.queue.tied_to;
        self.start_in_order(claims).await;
        Ok(claimed)
    }

    /// Only the runs of a crash or a deploy are left to other replicas. A run that wakes must not wait.
    async fn allowance(&mut self, peek: &Peek) -> Result<usize> {
        let Some(share) = &mut self.share else {
            return Ok(usize::MAX);
        };
        if peek.rounds.is_none_or(|(first, _)| first >= 0) {
            share.note_empty_queue();
            return Ok(usize::MAX);
        }
        let (committer, key) = (&self.desk.kit.committer, self.desk.queue.key());
        let (db, own_id) = (committer.store.db(), committer.identity.id);
        let mut spread = Spread { queued: 0, here: 0, elsewhere: Vec::new() };
        for (id, runs) in queue::load(db, key.jobs.agent).await? {
            if id == own_id { spread.here = runs } else { spread.elsewhere.push(runs) }
        }
        spread.queued = queue::count(db, key, MOST_COUNTED).await?;
        Ok(share.allowance(&spread, Instant::now()) as usize)
    }

    /// The runs are read together. Each waits for the one before it to start, but not for long.
    async fn start_in_order(&self, claims: Vec<ClaimedRun>) {
        let mut read =
            timeout(PATIENCE, self.resumer.read_ahead(&claims)).await.unwrap_or_default();
        let (_, mut earlier) = oneshot::channel::<()>();
        for claim in claims {
            let (resumer, (started, later)) = (self.resumer.clone(), oneshot::channel());
            let earlier = std::mem::replace(&mut earlier, later);
            let read = read.remove(&claim.stored.id);
            tokio::spawn(async move {
                let prepared = resumer.prepare(claim, read).await;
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
