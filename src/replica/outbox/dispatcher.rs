//! Finding the deliveries that are due, and keeping their claims, in the background.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until};

use super::claims::Claims;
use super::locked::Locked;
use super::searched::Searched;
use super::sender::Sender;
use crate::db::Backoff;
use crate::db::queries::deliveries;
use crate::model::delivery::StoredDelivery;
use crate::{Error, Result};

/// Most claims are of open turns, and cost little more than a subscriber.
const MOST_CLAIMS: usize = 32_768;
const ROWS_PER_SEARCH: i64 = 256;
const SEARCH_INTERVAL: Duration = Duration::from_millis(250);
const WAIT_FOR_LOCK: Duration = Duration::from_millis(10);
const SURVEY_INTERVAL: Duration = Duration::from_secs(1);

/// How long the dispatcher of a handler that was dropped goes on sending.
const LAST_SENDS: Duration = Duration::from_secs(5);

pub(super) enum Command {
    Poke(String),
    Close(Instant, oneshot::Sender<()>),
}

pub(super) struct Dispatcher {
    claims: Claims,
    agent: Arc<str>,
    /// The tasks whose deliveries may be due.
    poked: BTreeSet<String>,
    locked: Locked,
    /// How many rows the last search's round found locked.
    locked_at_search: usize,
    next_search: Instant,
    /// Each survey clears this, so that a whole search follows it.
    searched: Option<Searched>,
    next_survey: Instant,
}

impl Dispatcher {
    pub fn new(sender: Arc<Sender>, agent: Arc<str>) -> Self {
        let (claims, now) = (Claims::new(sender), Instant::now());
        let (poked, locked, locked_at_search, searched) = Default::default();
        Self {
            claims,
            agent,
            poked,
            locked,
            locked_at_search,
            next_search: now,
            searched,
            next_survey: now,
        }
    }

    pub async fn run(mut self, mut commands: mpsc::Receiver<Command>) {
        let mut backoff = Backoff::default();
        let (deadline, _closed) = 'serving: loop {
            let started = Instant::now();
            match self.round().await {
                // The pause lets work gather, and leaves the database to the runs.
                Ok(()) => {
                    backoff = Backoff::default();
                    sleep((started.elapsed() * 2).min(SEARCH_INTERVAL / 4)).await;
                }
                Err(Error::Closed) => return,
                Err(error) => {
                    tracing::warn!(%error, "webhooks could not be dispatched; trying again");
                    sleep_until(backoff.next()).await;
                }
            }
            let met_brief_lock = self.locked.briefly(Instant::now()).next().is_some();
            let mut received = Vec::new();
            tokio::select! {
                biased;
                count = commands.recv_many(&mut received, usize::MAX) => if count == 0 {
                    break (Instant::now() + LAST_SENDS, None);
                },
                () = sleep(WAIT_FOR_LOCK), if met_brief_lock => {}
                _ = self.claims.next_stop() => {}
                () = sleep_until(self.next_search) => {}
            }
            for command in received {
                match command {
                    Command::Poke(id) => _ = self.poked.insert(id),
                    Command::Close(deadline, closed) => break 'serving (deadline, Some(closed)),
                }
            }
        };
        if let Err(error) = self.close(deadline).await {
            tracing::debug!(%error, "the claims on webhooks are left to expire");
        }
    }

    async fn round(&mut self) -> Result<()> {
        let now = Instant::now();
        if now >= self.next_survey {
            self.searched = None;
            // A survey that fails must not stop the renewals.
            match self.claims.sender.store.count_backlog().await {
                Ok(_) | Err(Error::Closed) => {}
                Err(error) => tracing::warn!(%error, "the webhook backlog could not be surveyed"),
            }
            // Counting takes longer as the backlog grows, and is then done less often.
            self.next_survey =
                Instant::now() + (now.elapsed() * 50).clamp(SURVEY_INTERVAL, 30 * SURVEY_INTERVAL);
        }
        let found = if now >= self.next_search { Some(self.search().await?) } else { None };
        self.claims.stops();
        let (poked, has_room) = (std::mem::take(&mut self.poked), self.claims.len() < MOST_CLAIMS);
        let wanted = BTreeSet::from_iter(poked.iter().chain(found.iter().flatten()).cloned());
        let may_claim =
            |it: &StoredDelivery| has_room && it.is_due() && it.row.agent == *self.agent;
        let mut locked = self.claims.exchange(&wanted, may_claim).await?;
        if found.is_some() {
            self.locked_at_search = locked.len();
        }
        // A poke often meets the lock of its run's first status, and must not wait for a search.
        // Nor must a renewal. What only a search has found, the next will find again.
        locked.retain(|id| poked.contains(id) || !wanted.contains(id));
        self.locked.note(locked, now);
        self.poked.extend(self.locked.briefly(now).filter(|id| poked.contains(*id)).cloned());
        Ok(())
    }

    /// The tasks whose deliveries have been due longest.
    async fn search(&mut self) -> Result<Vec<String>> {
        let (Sender { store, slots, .. }, now) = (&*self.claims.sender, Instant::now());
        let (db, owner, busy_hosts) = (store.db(), store.owner(), slots.busy_hosts());
        let lookback = self.searched.as_ref().and_then(|it| it.lookback(now, &busy_hosts));
        // Locked rows stay at the front, so the page grows until it reaches past them.
        let limit = ROWS_PER_SEARCH + (2 * self.locked_at_search).min(MOST_CLAIMS) as i64;
        let due = deliveries::due(db, &self.agent, owner, &busy_hosts, lookback, limit).await?;
        let is_page_full = due.len() as i64 == limit;
        if !is_page_full {
            self.searched = Some(Searched { at: now, busy_hosts });
        }
        let goes_on = is_page_full && self.claims.len() + self.locked_at_search < MOST_CLAIMS;
        self.next_search = if goes_on { now } else { now + SEARCH_INTERVAL };
        Ok(due)
    }

    async fn close(&mut self, deadline: Instant) -> Result<()> {
        // The endings that the shutdown wrote are claimed first.
        self.next_search = Instant::now();
        self.round().await?;
        self.claims.sender.closing.send_replace(true);
        while self.claims.len() > 0 {
            tokio::select! {
                _ = self.claims.next_stop() => {}
                () = sleep_until(deadline.min(Instant::now() + SEARCH_INTERVAL / 4)) => {}
            }
            self.claims.stops();
            let is_late = Instant::now() >= deadline;
            if is_late {
                self.claims.yield_all().await;
            }
            let has_ending = |it: &StoredDelivery| !is_late && it.has_ended;
            self.claims.exchange(&BTreeSet::new(), has_ending).await?;
            if is_late {
                break;
            }
        }
        Ok(())
    }
}
