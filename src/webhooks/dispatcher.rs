//! The loop that finds an agent's due deliveries, claims them, and keeps those claims renewed.
//!
//! It learns of a due delivery in two ways. The change feed *alerts* it to this process's own commits
//! at once, and a *search* of the database, four times a second, finds all the rest.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::broadcast::{self, error::TryRecvError};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::claims::Claims;
use super::courier::Courier;
use super::lock_waits::LockWaits;
use super::lookback::{LastSearch, pause_after_scan};
use crate::db::Backoff;
use crate::db::queries::deliveries;
use crate::engine::feed::DeliveryAlert;
use crate::model::delivery::StoredDelivery;
use crate::{Error, Result};

/// This can be high, since most claims only wait for an open turn's next event.
const MOST_CLAIMS: usize = 32_768;
const ROWS_PER_SEARCH: i64 = 256;
const SEARCH_INTERVAL: Duration = Duration::from_millis(250);
/// The longest pause between two rounds while there is work. It is well under the search interval.
const LONGEST_PAUSE: Duration = Duration::from_millis(60);

pub(super) struct Dispatcher {
    claims: Claims,
    agent: Arc<str>,
    alerts: broadcast::Receiver<DeliveryAlert>,
    /// The tasks that the next round looks at because of an alert.
    alerted: BTreeSet<String>,
    lock_waits: LockWaits,
    /// How many rows were locked in the last round that searched.
    locked_at_search: usize,
    next_search: Instant,
    last_search: Option<LastSearch>,
    next_full_search: Instant,
}

impl Dispatcher {
    pub fn new(courier: Arc<Courier>, agent: Arc<str>) -> Self {
        Self {
            alerts: courier.store.shared.feed.delivery_alerts(),
            claims: Claims::new(courier),
            agent,
            alerted: BTreeSet::new(),
            lock_waits: LockWaits::default(),
            locked_at_search: 0,
            next_search: Instant::now(),
            last_search: None,
            next_full_search: Instant::now(),
        }
    }

    /// After `stop`, it sends what is owed and ends. After `cut`, it gives back what is left.
    pub async fn run(mut self, stop: CancellationToken, cut: CancellationToken) {
        let mut backoff = Backoff::default();
        while !stop.is_cancelled() {
            let started = Instant::now();
            match self.round().await {
                // The pause lets work gather for one commit, and leaves the database to the runs.
                Ok(()) => {
                    backoff = Backoff::default();
                    sleep((started.elapsed() * 2).min(LONGEST_PAUSE)).await;
                }
                Err(Error::Closed) => return,
                Err(error) => {
                    tracing::warn!(%error, "webhooks could not be dispatched; trying again");
                    sleep_until(backoff.next()).await;
                }
            }
            stop.run_until_cancelled(self.until_work()).await;
        }
        if let Err(error) = self.close(cut).await {
            tracing::debug!(%error, "the claims on webhooks are left to expire");
        }
    }

    async fn until_work(&mut self) {
        let next_round = self.lock_waits.next_try.unwrap_or(self.next_search).min(self.next_search);
        tokio::select! {
            biased;
            Ok(alert) = self.alerts.recv() => self.note(alert),
            () = self.claims.until_one_stops() => {}
            () = sleep_until(next_round) => {}
        }
    }

    fn note(&mut self, DeliveryAlert { agent, task_id, head_start }: DeliveryAlert) {
        if agent == self.agent {
            self.claims
                .head_starts
                .extend(head_start.lock().take().map(|it| (task_id.clone(), it)));
            self.alerted.insert(task_id);
        }
    }

    async fn round(&mut self) -> Result<()> {
        loop {
            match self.alerts.try_recv() {
                Ok(alert) => self.note(alert),
                // A search will find the deliveries of the alerts that were missed.
                Err(TryRecvError::Lagged(_)) => {}
                Err(TryRecvError::Empty | TryRecvError::Closed) => break,
            }
        }
        let now = Instant::now();
        let found = if now >= self.next_search { Some(self.search().await?) } else { None };
        let alerted = std::mem::take(&mut self.alerted);
        let wanted = BTreeSet::from_iter(alerted.iter().chain(found.iter().flatten()).cloned());
        let has_room = self.claims.len() < MOST_CLAIMS;
        let may_claim = |it: &StoredDelivery| has_room && it.may_be_claimed_by(&self.agent);
        let mut locked = self.claims.exchange(&wanted, may_claim).await?;
        if found.is_some() {
            self.locked_at_search = locked.len();
        }
        // An alert or a renewal often meets the lock of a run's own commit, and is tried again in a
        // moment. A locked row that only a search has found can wait for the next search.
        locked.retain(|id| alerted.contains(id) || !wanted.contains(id));
        self.lock_waits.note(locked, now);
        self.alerted.extend(self.lock_waits.brief(now).filter(|id| alerted.contains(*id)).cloned());
        Ok(())
    }

    /// Returns the tasks whose deliveries have been due longest.
    async fn search(&mut self) -> Result<Vec<String>> {
        let (Courier { store, slots, .. }, now) = (&*self.claims.courier, Instant::now());
        let (db, owner, busy_origins) = (store.db(), store.owner(), slots.busy_origins());
        self.last_search.take_if(|_| now >= self.next_full_search);
        let lookback = self.last_search.as_ref().and_then(|it| it.lookback(now, &busy_origins));
        // Locked rows stay at the front of the results, so the limit grows to reach past them.
        let limit = ROWS_PER_SEARCH + (2 * self.locked_at_search).min(MOST_CLAIMS) as i64;
        // The renewal of claims waits for this search, so the search must not wait for the senders.
        let reader = db.urgent_reader().await?;
        let due =
            deliveries::due(reader, &self.agent, owner, &busy_origins, lookback, limit).await?;
        if lookback.is_none() {
            self.next_full_search = Instant::now() + pause_after_scan(now.elapsed());
        }
        let may_be_more = due.len() as i64 == limit;
        if !may_be_more {
            self.last_search = Some(LastSearch { at: now, busy_origins });
        }
        let goes_on = may_be_more && self.claims.len() + self.locked_at_search < MOST_CLAIMS;
        self.next_search = if goes_on { now } else { now + SEARCH_INTERVAL };
        Ok(due)
    }

    async fn close(&mut self, cut: CancellationToken) -> Result<()> {
        // One more search claims the endings that the shutdown has just written.
        self.next_search = Instant::now();
        self.round().await?;
        self.claims.courier.closing.cancel();
        let mut is_cut = false;
        while self.claims.len() > 0 && !is_cut {
            tokio::select! {
                () = self.claims.until_one_stops() => {}
                () = cut.cancelled() => {}
                () = sleep(LONGEST_PAUSE) => {}
            }
            is_cut = cut.is_cancelled();
            if is_cut {
                self.claims.cut_all().await;
            }
            // A delivery that had caught up is claimed again if its task has ended since.
            self.claims.exchange(&BTreeSet::new(), |it| !is_cut && it.has_ended).await?;
        }
        Ok(())
    }
}
