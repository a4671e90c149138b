//! Keeps track of the deliveries that one dispatcher, or an operator's call of
//! `SqlTaskStore::deliver`, has claimed.
//!
//! Each claimed delivery is sent by a Tokio task of its own, which never writes the delivery's row.
//! [`Claims::exchange`] does that for all of them in one commit: it saves how far each has come,
//! renews or gives back its claim, and takes new claims.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinError;
use tokio::time::Instant;
use tokio_util::task::JoinMap;

use super::courier::Courier;
use super::sending::{Claim, ClaimSender, Stop};
use crate::Result;
use crate::engine::clock::random_id;
use crate::engine::feed::HeadStart;
use crate::model::delivery::{ClaimReport, DeliveryRow, Next, StoredDelivery};

/// A claim expires after one period, unless it is renewed.
const RENEWALS_PER_PERIOD: u32 = 4;

/// When an operator has caught up with an open turn, replicas take the delivery up after this long.
const PAUSE_AFTER_OPERATOR_MS: i64 = 1000;

/// The ids of a delivery's task and config.
pub(super) type DeliveryKey = (String, String);

pub(super) fn key(row: &DeliveryRow) -> DeliveryKey {
    (row.task_id.clone(), row.config_id.clone())
}

struct HeldClaim {
    claim: Arc<Claim>,
    /// Why the sending has stopped, if it has. The claim is then kept until an exchange has saved that.
    stop: Option<Stop>,
}

pub(super) struct Claims {
    pub courier: Arc<Courier>,
    held: HashMap<DeliveryKey, HeldClaim>,
    sending: JoinMap<DeliveryKey, Stop>,
    /// What the next exchange must save even if no renewal is due: claims that have stopped, and
    /// those whose rows were locked at the last try.
    unsaved: BTreeSet<DeliveryKey>,
    pub next_renewal: Instant,
    /// By task. The next exchange uses or drops each, unless its row is wanted and locked.
    pub head_starts: HashMap<String, HeadStart>,
}

impl Claims {
    pub fn new(courier: Arc<Courier>) -> Self {
        let next_renewal = Instant::now() + courier.claim_period() / RENEWALS_PER_PERIOD;
        let (held, sending, unsaved, head_starts) = Default::default();
        Self { courier, held, sending, unsaved, next_renewal, head_starts }
    }

    pub fn len(&self) -> usize {
        self.held.len()
    }

    /// Waits until the sending of some delivery stops.
    pub async fn until_one_stops(&mut self) {
        match self.sending.join_next().await {
            Some(joined) => self.note_stop(joined),
            None => std::future::pending().await,
        }
    }

    /// Cuts every request short, so that the next exchange gives back all claims.
    pub async fn cut_all(&mut self) {
        self.sending.abort_all();
        while let Some(joined) = self.sending.join_next().await {
            self.note_stop(joined);
        }
    }

    fn note_stop(&mut self, (key, stop): (DeliveryKey, Result<Stop, JoinError>)) {
        if let Some(held) = self.held.get_mut(&key) {
            held.stop = Some(stop.unwrap_or(Stop::YIELDED));
            self.unsaved.insert(key);
        }
    }

    /// In one commit, saves the claims that have stopped, renews the others if it is time, and claims
    /// those deliveries of the `wanted` tasks that `may_claim` picks.
    ///
    /// It skips rows that another transaction has locked, and returns the task id of each.
    pub async fn exchange(
        &mut self,
        wanted: &BTreeSet<String>,
        mut may_claim: impl FnMut(&StoredDelivery) -> bool,
    ) -> Result<Vec<String>> {
        while let Some(joined) = self.sending.try_join_next() {
            self.note_stop(joined);
        }
        let (started, period) = (Instant::now(), self.courier.claim_period());
        let period_ms = period.as_millis() as i64;
        let mut head_starts = std::mem::take(&mut self.head_starts);
        let renews = started >= self.next_renewal;
        let mut to_save = self.unsaved.clone();
        if renews {
            to_save.extend(self.held.keys().cloned());
        }
        let ids = Vec::from_iter(to_save.iter().map(|(id, _)| id).chain(wanted).cloned());
        let retry_for = self.courier.is_replica().then_some(self.courier.options.retry_for);
        let (token, mut renewed, mut claimed) = (random_id(), BTreeMap::new(), Vec::new());
        let mut given_up = Vec::new();
        // Changes one row. Returning false deletes it.
        let edit = |stored: &mut StoredDelivery, read_at: Instant| {
            let key = key(&stored.row);
            let mut is_wanted = wanted.contains(&key.0);
            if let Some(held) = self.held.get(&key) {
                if !to_save.contains(&key) || held.claim.row.claim != stored.row.claim {
                    return true;
                }
                let next = next(held.stop, retry_for, period_ms, random_id() as u64);
                if !stored.save(take_report(&held.claim), next) {
                    return false;
                }
                match next {
                    Next::Renew { .. } => _ = renewed.insert(key, read_at + period),
                    // A new turn may have made it due again while we held it, so it may be claimed anew.
                    Next::Rest { .. } => is_wanted = true,
                    _ => is_wanted = false,
                }
                given_up.extend(stored.row.is_given_up().then(|| stored.row.clone()));
            }
            if is_wanted && !stored.is_claimed() && may_claim(stored) {
                stored.claim(token, period_ms);
                if self.courier.is_replica() {
                    let options = &self.courier.options;
                    stored.row.status_only = options.is_plain().then_some(options.status_only);
                }
                claimed.push((stored.row.clone(), read_at + period));
            }
            true
        };
        let locked = self.courier.store.edit_deliveries(ids, edit).await?;
        // A locked row is saved at the very next exchange. The next renewal could be too late for it.
        let locked_keys = BTreeSet::from_iter(locked.iter().map(|stored| key(&stored.row)));
        self.unsaved = &to_save & &locked_keys;
        for key in to_save.difference(&locked_keys) {
            match renewed.get(key).zip(self.held.get(key)) {
                Some((expires_at, held)) => *held.claim.expires_at.lock() = *expires_at,
                // It has been given back, or lost.
                None => {
                    self.held.remove(key);
                    self.sending.abort(key);
                }
            }
        }
        for (row, expires_at) in claimed {
            let head_start = head_starts.remove(&row.task_id);
            self.start(row, expires_at, head_start);
        }
        let still_wanted = locked.iter().filter_map(|it| head_starts.remove_entry(&it.row.task_id));
        self.head_starts = still_wanted.filter(|(id, _)| wanted.contains(id)).collect();
        for DeliveryRow { task_id, config_id, tries, .. } in given_up {
            tracing::warn!(task_id, %config_id, tries, "a webhook's delivery is given up");
        }
        if renews {
            self.next_renewal = started + period / RENEWALS_PER_PERIOD;
        }
        Ok(locked.into_iter().map(|stored| stored.row.task_id).collect())
    }

    fn start(&mut self, row: DeliveryRow, expires_at: Instant, head_start: Option<HeadStart>) {
        let (key, report) = (key(&row), ClaimReport::new(&row).into());
        let claim = Arc::new(Claim { row: row.into(), report, expires_at: expires_at.into() });
        self.held.insert(key.clone(), HeldClaim { claim: claim.clone(), stop: None });
        self.sending
            .spawn(key, ClaimSender { courier: self.courier.clone(), claim }.run(head_start));
    }
}

/// Only `has_caught_up` is about the time since the last report. The rest is about the whole claim.
fn take_report(claim: &Claim) -> ClaimReport {
    let mut report = claim.report.lock();
    let taken = report.clone();
    report.has_caught_up = false;
    taken
}

/// What to do with a claim, given why its sending has stopped, if it has. `retry_for` is how long a
/// replica lets a receiver fail. It is `None` for an operator, who never gives a delivery up.
/// [`Next`] says what each result does to the row.
fn next(stop: Option<Stop>, retry_for: Option<Duration>, period_ms: i64, random: u64) -> Next {
    let give_up_after_ms = retry_for.map_or(i64::MAX, |time| time.as_millis() as i64);
    let retry = |pause_ms| Next::Retry { give_up_after_ms, random, pause_ms };
    match (stop, retry_for) {
        (None, _) => Next::Renew { period_ms },
        (Some(Stop::CaughtUp), Some(_)) => Next::Rest { pause_ms: 0 },
        (Some(Stop::CaughtUp), None) => Next::Rest { pause_ms: PAUSE_AFTER_OPERATOR_MS },
        (Some(Stop::Yielded { pause_ms }), _) => Next::Yield { pause_ms },
        (Some(Stop::Finished), _) => Next::Finish,
        (Some(Stop::Lost), _) => Next::Forget,
        (Some(Stop::Hopeless), Some(_)) => Next::GiveUp,
        (Some(Stop::Hopeless), None) => retry(0),
        (Some(Stop::Failed { pause_ms }), _) => retry(pause_ms),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_retries_or_gives_up_and_an_operator_only_retries() {
        let retry =
            |give_up_after_ms, pause_ms| Next::Retry { give_up_after_ms, random: 7, pause_ms };
        let yielded = Next::Yield { pause_ms: 5 };
        let (renew, rest) = (Next::Renew { period_ms: 9 }, |pause_ms| Next::Rest { pause_ms });
        for (stop, by_replica, by_operator) in [
            (None, renew, renew),
            (Some(Stop::CaughtUp), rest(0), rest(1000)),
            (Some(Stop::Yielded { pause_ms: 5 }), yielded, yielded),
            (Some(Stop::Finished), Next::Finish, Next::Finish),
            (Some(Stop::Lost), Next::Forget, Next::Forget),
            (Some(Stop::Failed { pause_ms: 5 }), retry(60_000, 5), retry(i64::MAX, 5)),
            (Some(Stop::Hopeless), Next::GiveUp, retry(i64::MAX, 0)),
        ] {
            assert_eq!(next(stop, Some(Duration::from_secs(60)), 9, 7), by_replica, "{stop:?}");
            assert_eq!(next(stop, None, 9, 7), by_operator, "{stop:?}");
        }
    }
}
