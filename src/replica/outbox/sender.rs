//! Sending one claimed delivery's events, in order.

use std::convert::Infallible;
use std::time::Duration;

use a2a::{A2AError, StreamResponse, TaskPushNotificationConfig, TaskStatus, error_code};
use a2a_server::{HttpPushSender, HttpPushSenderConfig};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use super::WebhookOptions;
use super::slots::Slots;
use crate::db::queries::deliveries;
use crate::engine::feed::hash;
use crate::engine::follower::Follower;
use crate::model::delivery::{ClaimReport, DeliveryRow};
use crate::model::event::{status_of, status_update, with_version};
use crate::model::log::Entry;
use crate::model::push::receiver_of;
use crate::{Error, SqlTaskStore};

/// A dead replica's deliveries wait this long, however long its leases are, unless it had been
/// losing claims.
const LONGEST_CLAIM: Duration = Duration::from_secs(10);

/// A sender keeps its slot, and trusts its claim and its config, for this long.
const BURST: Duration = Duration::from_millis(25);

/// A receiver gets a snapshot if it would take this long to catch up, at its pace so far.
const LONGEST_CATCH_UP: Duration = Duration::from_secs(60);
const SENDS_TO_JUDGE_PACE: u32 = 4;

/// So does one that comes back from a failure this many versions behind.
const MOST_VERSIONS_AFTER_FAILURE: i64 = 500;

pub(super) struct Sender {
    pub store: SqlTaskStore,
    pub options: WebhookOptions,
    pub slots: Slots,
    pub claim_period: Duration,
    /// Whether a claim is kept while the task's turn is open, so that chunks need no wake-up.
    pub follows: bool,
    /// Only a replica gives a delivery up. Another caller's address guard may be stricter.
    pub gives_up: bool,
    /// Set at shutdown, from when no sender waits for more events.
    pub closing: watch::Sender<bool>,
    http: HttpPushSender,
}

pub(super) struct Claim {
    /// The row as it was claimed.
    pub row: DeliveryRow,
    pub report: Mutex<ClaimReport>,
}

/// Why a sender has stopped.
#[derive(Clone)]
pub(super) enum Stop {
    CaughtUp,
    Yielded,
    Failed(A2AError),
    /// The ending is delivered, the claim is someone else's, or the config or the task was deleted.
    Done,
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        match error {
            Error::NotFound { .. } => Self::Done,
            error if error.is_transient() || matches!(error, Error::Closed) => Self::Yielded,
            error => Self::Failed(error.into()),
        }
    }
}

impl Stop {
    /// The SDK says INVALID_PARAMS of a URL or a credential that it will never send.
    pub fn is_for_good(&self) -> bool {
        matches!(self, Self::Failed(error) if error.code == error_code::INVALID_PARAMS)
    }
}

/// What a sender last saw in the database.
struct Checked {
    config: TaskPushNotificationConfig,
    task_version: i64,
    at: Instant,
}

/// How fast a receiver has been under one claim.
#[derive(Default)]
struct Pace {
    sends: u32,
    spent: Duration,
}

impl Pace {
    fn is_far_behind(&self, versions: i64, has_failed: bool) -> bool {
        match self.sends {
            0 => has_failed && versions > MOST_VERSIONS_AFTER_FAILURE,
            1..SENDS_TO_JUDGE_PACE => false,
            sends => (self.spent / sends).mul_f64((versions - 1).max(0) as f64) > LONGEST_CATCH_UP,
        }
    }
}

impl Sender {
    pub fn new(
        store: SqlTaskStore,
        config: &HttpPushSenderConfig,
        options: WebhookOptions,
        lease_period: Duration,
        follows: bool,
    ) -> Self {
        // The SDK reports a receiver's failure only with this on.
        let http =
            HttpPushSender::new(Some(HttpPushSenderConfig { fail_on_error: true, ..*config }));
        let (slots, closing) = (Slots::new(&options), watch::Sender::new(false));
        let claim_period = lease_period.clamp(Duration::from_secs(1), LONGEST_CLAIM);
        Self { store, options, slots, claim_period, follows, gives_up: true, closing, http }
    }

    pub async fn send(&self, claim: &Claim) -> Stop {
        let Err(stop) = self.send_until_stopped(claim).await;
        stop
    }

    async fn send_until_stopped(&self, claim: &Claim) -> Result<Infallible, Stop> {
        let mut checked = self.check(claim).await?;
        let host = self.slots.host(hash(&receiver_of(&checked.config)?) as i64);
        claim.report.lock().host = host.hash;
        if self.slots.is_full(&host) {
            return Err(Stop::Yielded);
        }
        // The events may be a whole task, so they are not read while their sender waits.
        let mut slot = match checked.task_version > claim.row.sent_version {
            true => Some((self.slots.acquire(&host).await, Instant::now())),
            false => None,
        };
        let (row, follower) = self.store.row_and_follower(&claim.row.task_id).await?;
        let mut follower = follower.from(claim.row.sent());
        let (mut pace, mut last_status) = (Pace::default(), None);
        loop {
            let Some(Entry { position, event }) = follower.try_next().await? else {
                slot = None;
                claim.report.lock().has_caught_up = true;
                self.until_more(&follower).await?;
                continue;
            };
            if let Some(event) = event.and_then(|event| self.wanted(event, &mut last_status)) {
                if slot.is_none() {
                    slot = Some((self.slots.acquire(&host).await, Instant::now()));
                }
                if checked.at.elapsed() > BURST {
                    checked = self.check(claim).await?;
                }
                let behind = checked.task_version - position.version;
                if !self.options.status_only && pace.is_far_behind(behind, claim.row.tries > 0) {
                    follower.skip_to_snapshot().await?;
                    continue;
                }
                let is_ending = status_of(&event).is_some_and(|it| it.state.is_terminal());
                let (event, started) = (with_version(event, position.version), Instant::now());
                self.http.send_push(&checked.config, event).await.map_err(Stop::Failed)?;
                if is_ending {
                    return Err(Stop::Done);
                }
                slot.take_if(|(_, taken)| taken.elapsed() > BURST);
                pace = Pace {
                    sends: pace.sends.saturating_add(1),
                    spent: pace.spent + started.elapsed(),
                };
                claim.report.lock().has_succeeded = true;
            }
            claim.report.lock().sent = position;
            if !self.follows && position.version >= row.version {
                return Err(Stop::CaughtUp);
            }
        }
    }

    async fn check(&self, claim: &Claim) -> Result<Checked, Stop> {
        let claimed = deliveries::claimed(self.store.db(), &claim.row).await?;
        let (task_version, sealed) = claimed.ok_or(Stop::Done)?;
        let config = self.store.shared.vault.open(&claim.row.task_id, &sealed)?;
        Ok(Checked { config, task_version, at: Instant::now() })
    }

    async fn until_more(&self, follower: &Follower) -> Result<(), Stop> {
        if !self.follows || !follower.is_leased() {
            return Err(Stop::CaughtUp);
        }
        let mut closing = self.closing.subscribe();
        tokio::select! {
            biased;
            () = follower.arrival() => Ok(()),
            _ = closing.wait_for(|closing| *closing) => Err(Stop::CaughtUp),
        }
    }

    fn wanted(
        &self,
        event: StreamResponse,
        last_status: &mut Option<TaskStatus>,
    ) -> Option<StreamResponse> {
        if !self.options.status_only || matches!(event, StreamResponse::Message(_)) {
            return Some(event);
        }
        let status = status_of(&event)?;
        let is_new = last_status.replace(status.clone()).as_ref() != Some(status);
        match event {
            StreamResponse::Task(task) => {
                is_new.then(|| status_update(&task.id, &task.context_id, &task.status))
            }
            event => Some(event),
        }
    }
}
