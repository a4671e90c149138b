//! The claims that one party holds, each with its sender. One commit takes, renews and ends many.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::{self, AbortHandle, JoinError, JoinSet};
use tokio::time::Instant;

use super::sender::{Claim, Sender, Stop};
use crate::Result;
use crate::engine::clock::random_id;
use crate::model::delivery::{ClaimReport, DeliveryRow, Next, StoredDelivery};

const RENEWALS_PER_PERIOD: u32 = 4;

/// Replicas that are too busy to renew in time would take each other's claims for ever, and save
/// nothing. So each loss doubles the length of claims, this many times at most, for this long.
const MOST_DOUBLINGS: u32 = 3;
const DOUBLED_FOR: Duration = Duration::from_secs(120);

/// How long a delivery of an open turn rests when no sender follows it.
const REST_MS: i64 = 1000;

/// A delivery's task and config.
pub(super) type Key = (String, String);

pub(super) fn key(row: &DeliveryRow) -> Key {
    (row.task_id.clone(), row.config_id.clone())
}

struct Held {
    claim: Arc<Claim>,
    state: State,
}

enum State {
    Sending(AbortHandle),
    /// The claim is kept until this is saved.
    Stopped(Stop),
}

pub(super) struct Claims {
    pub sender: Arc<Sender>,
    held: HashMap<Key, Held>,
    senders: JoinSet<Stop>,
    keys: HashMap<task::Id, Key>,
    /// The claims that the next exchange saves, whether or not it renews them all.
    unsaved: BTreeSet<Key>,
    pub next_renewal: Instant,
    /// How often the length of claims is doubled, and until when.
    doubled: Option<(u32, Instant)>,
}

impl Claims {
    pub fn new(sender: Arc<Sender>) -> Self {
        let next_renewal = Instant::now() + sender.claim_period / RENEWALS_PER_PERIOD;
        let (held, senders, keys, unsaved) = Default::default();
        Self { sender, held, senders, keys, unsaved, next_renewal, doubled: None }
    }

    pub fn len(&self) -> usize {
        self.held.len()
    }

    /// Waits for a sender to stop.
    pub async fn next_stop(&mut self) -> Stop {
        match self.senders.join_next_with_id().await {
            Some(joined) => self.note(joined),
            None => std::future::pending().await,
        }
    }

    /// The senders that have stopped by now.
    pub fn stops(&mut self) -> Vec<Stop> {
        std::iter::from_fn(|| self.senders.try_join_next_with_id().map(|it| self.note(it)))
            .collect()
    }

    /// Cuts every request short, so that the next exchange gives its claim back.
    pub async fn yield_all(&mut self) {
        self.senders.abort_all();
        while !self.senders.is_empty() {
            self.next_stop().await;
        }
    }

    fn note(&mut self, joined: Result<(task::Id, Stop), JoinError>) -> Stop {
        let (id, stop) = joined.unwrap_or_else(|error| (error.id(), Stop::Yielded));
        if let Some(key) = self.keys.remove(&id)
            && let Some(held) = self.held.get_mut(&key)
        {
            held.state = State::Stopped(stop.clone());
            self.unsaved.insert(key);
        }
        stop
    }

    /// Saves the senders that have stopped, renews the others if it is time, and claims those of
    /// the `wanted` tasks' deliveries that `may_claim` picks. Returns the task of each row that it
    /// could not look at, since another had locked it.
    pub async fn exchange(
        &mut self,
        wanted: &BTreeSet<String>,
        mut may_claim: impl FnMut(&StoredDelivery) -> bool,
    ) -> Result<Vec<String>> {
        let (started, period) = (Instant::now(), self.sender.claim_period);
        let doublings = self.doubled.filter(|(_, until)| started < *until).map_or(0, |(n, _)| n);
        let (renews, period_ms) =
            (started >= self.next_renewal, (period.as_millis() as i64) << doublings);
        let mut to_save = self.unsaved.clone();
        if renews {
            to_save.extend(self.held.keys().cloned());
        }
        let ids = Vec::from_iter(to_save.iter().map(|(id, _)| id).chain(wanted).cloned());
        let (token, mut kept, mut claimed) = (random_id(), BTreeSet::new(), Vec::new());
        let (mut given_up, mut has_lost) = (Vec::new(), false);
        let edit = |stored: &mut StoredDelivery| {
            let key = key(&stored.row);
            let mut is_wanted = wanted.contains(&key.0);
            if let Some(held) = self.held.get(&key) {
                if !to_save.contains(&key) {
                    return true;
                }
                if held.claim.row.claim != stored.row.claim {
                    has_lost = true;
                    return true;
                }
                let (report, next) = self.outcome(held, period_ms);
                match next {
                    _ if !stored.save(report, next) => return false,
                    Next::Renew { .. } => _ = kept.insert(key),
                    // The next turn may have begun, whose poke found the row claimed.
                    Next::Rest { .. } => is_wanted = true,
                    _ => is_wanted = false,
                }
                given_up.extend(stored.row.is_given_up().then(|| stored.row.clone()));
            }
            if is_wanted && !stored.is_claimed() && may_claim(stored) {
                stored.claim(token, period_ms);
                claimed.push(stored.row.clone());
            }
            true
        };
        let locked_by_others = self.sender.store.edit_deliveries(ids, edit).await?;
        if has_lost {
            self.doubled = Some(((doublings + 1).min(MOST_DOUBLINGS), started + DOUBLED_FOR));
        }
        // Each status locks its task's rows. A renewal that waited for the next could come too late.
        let locked = locked_by_others.iter().map(|stored| key(&stored.row));
        self.unsaved = locked.filter(|key| to_save.remove(key)).collect();
        to_save.difference(&kept).for_each(|key| self.forget(key));
        claimed.into_iter().for_each(|row| self.start(row));
        for DeliveryRow { task_id, config_id, tries, .. } in given_up {
            tracing::warn!(task_id, config_id, tries, "a webhook's delivery is given up");
        }
        if renews {
            self.next_renewal = started + period / RENEWALS_PER_PERIOD;
        }
        Ok(locked_by_others.into_iter().map(|stored| stored.row.task_id).collect())
    }

    fn outcome(&self, held: &Held, period_ms: i64) -> (ClaimReport, Next) {
        let next = match &held.state {
            State::Sending(_) => Next::Renew { period_ms },
            State::Stopped(Stop::CaughtUp) => {
                Next::Rest { pause_ms: if self.sender.follows { 0 } else { REST_MS } }
            }
            State::Stopped(Stop::Yielded) => Next::Yield,
            State::Stopped(Stop::Done) => Next::Forget,
            State::Stopped(stop) if stop.is_for_good() && self.sender.gives_up => Next::GiveUp,
            State::Stopped(Stop::Failed(_)) => Next::Retry {
                give_up_after_ms: match self.sender.gives_up {
                    true => self.sender.options.retry_for.as_millis() as i64,
                    false => i64::MAX,
                },
                random: random_id() as u64,
            },
        };
        let mut report = held.claim.report.lock();
        let taken = *report;
        report.has_caught_up = false;
        (taken, next)
    }

    fn forget(&mut self, key: &Key) {
        if let Some(Held { state: State::Sending(sender), .. }) = self.held.remove(key) {
            self.keys.remove(&sender.id());
            sender.abort();
        }
    }

    fn start(&mut self, row: DeliveryRow) {
        let report = ClaimReport {
            sent: row.sent(),
            host: row.host,
            has_succeeded: false,
            has_caught_up: false,
        };
        let (key, claim) = (key(&row), Arc::new(Claim { row, report: report.into() }));
        let (sender, own) = (self.sender.clone(), claim.clone());
        let handle = self.senders.spawn(async move { sender.send(&own).await });
        self.keys.insert(handle.id(), key.clone());
        self.held.insert(key, Held { claim, state: State::Sending(handle) });
    }
}
