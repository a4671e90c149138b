//! The turns that no replica holds: it starts parked ones, and fails those past their deadline.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::{FutureExt, StreamExt, stream};
use tokio::time::Instant;

use super::accept::Caller;
use super::reason::Reason;
use super::recovery::{RECOVERIES_AT_ONCE, TASKS_PER_ROUND};
use super::resume::PARKED_MS;
use super::{Replica, Stage};
use crate::db::queries::{leases, runs};
use crate::engine::metrics;
use crate::model::run::{Phase, RunRow};
use crate::{Error, Result};

const SEARCH_INTERVAL: Duration = Duration::from_millis(250);
const COUNT_INTERVAL: Duration = Duration::from_secs(5);
const EXTENSION_INTERVAL: Duration = Duration::from_secs(60 * 60);

pub(super) async fn keep_scheduling(replica: Weak<Replica>) {
    let (mut next_deadlines, mut next_extension) = (Instant::now(), Instant::now());
    let mut damaged = HashSet::new();
    let mut next_count = Instant::now();
    while let Some(replica) = replica.upgrade().filter(|it| !it.has_reached(Stage::Draining)) {
        let round = async {
            let mut has_more =
                replica.resume.is_some() && replica.start_parked(&mut damaged).await?;
            if Instant::now() >= next_deadlines {
                match replica.fail_overdue().await? {
                    true => has_more = true,
                    false => next_deadlines = Instant::now() + SEARCH_INTERVAL,
                }
            }
            if replica.resume.is_some() && Instant::now() >= next_extension {
                // Someone may have repaired them.
                damaged.clear();
                replica.extend_parked().await?;
                next_extension = Instant::now() + EXTENSION_INTERVAL;
            }
            if cfg!(feature = "metrics") && replica.resume.is_some() && Instant::now() >= next_count
            {
                let (db, agent) = (replica.store.db(), &replica.agent_name);
                let parked = runs::count_parked(db, agent, replica.store.owner(), &[], i64::MAX);
                metrics::parked(agent, parked.await?);
                next_count = Instant::now() + COUNT_INTERVAL;
            }
            Ok(has_more)
        };
        let (ended, queue) = (round.await, replica.queue.clone());
        drop(replica);
        match ended {
            Ok(true) => {}
            Ok(false) => _ = tokio::time::timeout(SEARCH_INTERVAL, queue.changed.notified()).await,
            Err(Error::Closed) => return,
            Err(error) => {
                tracing::warn!(%error, "queued runs and deadlines could not be checked");
                tokio::time::sleep(4 * SEARCH_INTERVAL).await;
            }
        }
    }
}

impl Replica {
    /// Starts as many as there is room for, in order. Says whether to look again at once.
    ///
    /// A task that cannot be read cannot be failed either. Its token joins `damaged`, so that it is
    /// passed over and does not hold up the queue.
    async fn start_parked(self: &Arc<Self>, damaged: &mut HashSet<i64>) -> Result<bool> {
        let (db, owner, answer) = (self.store.db(), self.store.owner(), self.queue.before_search());
        let room = self.queue.free_room().min(TASKS_PER_ROUND as usize);
        let limit = (room + damaged.len() + 1) as i64;
        let mut parked = runs::parked(db, &self.agent_name, owner, limit).await?;
        parked.retain(|(_, token)| !damaged.contains(token));
        let found = parked.len();
        let placed =
            parked.into_iter().take(room).map_while(|run| Some((run, self.queue.try_enter()?)));
        let placed = Vec::from_iter(placed);
        let are_left = found > placed.len();
        answer(are_left);
        let claim = |((id, token), place): ((String, i64), _)| {
            let replica = self.clone();
            tokio::spawn(async move { replica.claim(&id, token, place).await })
                .map(move |claimed| (token, claimed))
        };
        let (mut claims, mut failure) =
            (stream::iter(placed).map(claim).buffered(RECOVERIES_AT_ONCE), None);
        while let Some((token, claimed)) = claims.next().await {
            match claimed.unwrap_or(Err(Error::Closed)) {
                Ok(Some(start)) => start.spawn(),
                Ok(None) => {}
                Err(Error::Corrupt { .. }) => _ = damaged.insert(token),
                Err(error) => failure = Some(error),
            }
        }
        failure.map_or(Ok(are_left && self.queue.free_room() > 0), Err)
    }

    async fn extend_parked(&self) -> Result<()> {
        let parked = runs::parked(self.store.db(), &self.agent_name, self.store.owner(), i64::MAX);
        let tokens = Vec::from_iter(parked.await?.into_iter().map(|(_, token)| token));
        for tokens in tokens.chunks(1024) {
            let mut transaction = self.store.db().transaction().await?;
            leases::renew(&mut transaction, tokens, PARKED_MS).await?;
            transaction.commit().await?;
        }
        Ok(())
    }

    /// Says whether there may be more.
    async fn fail_overdue(self: &Arc<Self>) -> Result<bool> {
        let (db, owner) = (self.store.db(), self.store.owner());
        let overdue = runs::overdue(db, &self.agent_name, owner, TASKS_PER_ROUND).await?;
        let fail = |(id, run): (String, RunRow)| {
            let (replica, work) = (self.clone(), self.work.subscribe());
            tokio::spawn(async move {
                let _work = work;
                let failed = replica.fail_one_overdue(&id, run).await;
                failed
                    .inspect_err(|error| tracing::warn!(%error, "a deadline could not be enforced"))
            })
        };
        let ended = stream::iter(overdue).map(fail).buffer_unordered(RECOVERIES_AT_ONCE);
        let cleared =
            ended.filter(|ended| std::future::ready(matches!(ended, Ok(Ok(true))))).count();
        Ok(cleared.await as i64 > TASKS_PER_ROUND / 2)
    }

    /// Says whether the row is gone.
    async fn fail_one_overdue(self: &Arc<Self>, id: &str, run: RunRow) -> Result<bool> {
        let stored = self.store.read(id).await?.filter(|stored| run.belongs_to(&stored.row));
        let is_wait = run.phase == Phase::Waiting;
        match stored {
            Some(stored) => {
                let reason = if is_wait { Reason::InputDeadline } else { Reason::RunDeadline };
                self.fail(stored, Some(&run), reason).await
            }
            None if is_wait => {
                let mut transaction = self.store.db().transaction().await?;
                runs::forget_wait(&mut transaction, id, &run).await?;
                transaction.commit().await.map(|()| true)
            }
            // The sweep for orphans has yet to tell its agent of a cancel.
            None => Ok(false),
        }
    }

    pub(super) async fn fail_parked(
        self: &Arc<Self>,
        id: &str,
        token: i64,
        reason: Reason,
    ) -> Result<()> {
        match self.store.read(id).await?.filter(|stored| stored.row.lease_token == Some(token)) {
            Some(stored) => self.fail(stored, None, reason).await.map(drop),
            None => Ok(()),
        }
    }

    /// A deadline stops the agent as a cancel does, so that it can stop work that it has handed on.
    pub(super) async fn tell_of_deadline(self: &Arc<Self>, id: &str, caller: Caller) -> Result<()> {
        if let Some(stored) = self.store.read(id).await? {
            self.spawn_cancel(caller.context(&stored.row, None, Some(stored.task)));
        }
        Ok(())
    }
}
