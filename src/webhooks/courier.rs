//! Sends the events of one claimed delivery, in order, until it has caught up or a request fails.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use a2a::{A2AError, StreamResponse, TaskPushNotificationConfig, error_code};
use a2a_server::{HttpPushSender, HttpPushSenderConfig};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::options::WebhookOptions;
use super::payloads::{Pace, StatusFilter};
use super::slots::Slots;
use crate::db::queries::deliveries;
use crate::engine::feed::hash;
use crate::engine::follower::Follower;
use crate::model::delivery::{ClaimReport, DeliveryRow};
use crate::model::event::{status_of, with_version};
use crate::model::log::Entry;
use crate::model::push::receiver_of;
use crate::model::reason::Reason;
use crate::model::write::{Op, Write};
use crate::{Error, SqlTaskStore};

/// A claim lasts one lease period, within these bounds. A dead replica's deliveries wait until its claims expire.
const SHORTEST_CLAIM: Duration = Duration::from_secs(1);
const LONGEST_CLAIM: Duration = Duration::from_secs(10);

/// For this long, a delivery makes request after request without giving up its slot, and without
/// checking that its claim and its config still exist.
const BURST: Duration = Duration::from_millis(25);

/// Who is sending.
pub(crate) enum SentBy {
    /// A replica keeps its claim while the task's turn is open, and sends each event as it comes.
    Replica { name: Arc<str>, lease_period: Duration },
    /// A call of `deliver` sends what is owed now. It never gives a delivery up or fails a task,
    /// since its settings, such as the address guard, may be stricter than the replicas'.
    Operator,
}

/// Sends the deliveries of one replica, or of one call of `deliver`. Many run on it at once.
pub(crate) struct Courier {
    pub(super) store: SqlTaskStore,
    pub(super) options: WebhookOptions,
    pub(super) slots: Slots,
    /// Cancelled at shutdown. From then on, a delivery that has caught up does not wait for more.
    pub(super) closing: CancellationToken,
    sent_by: SentBy,
    fail_on_error: bool,
    http: HttpPushSender,
}

/// A delivery while it is being sent.
pub(super) struct Claim {
    /// The row as it was claimed.
    pub row: DeliveryRow,
    /// How far the sending has come. Each renewal of the claim saves this.
    pub report: Mutex<ClaimReport>,
}

/// Why the sending of a delivery has stopped.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Stop {
    CaughtUp,
    /// This replica cannot go on for now, through no fault of the receiver.
    Yielded,
    Failed,
    /// The URL or a credential can never be sent, so trying again is of no use.
    Unsendable,
    /// The ending is delivered, the claim is lost, or the config or the task was deleted.
    Done,
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        match error {
            Error::NotFound { .. } => Self::Done,
            error if error.is_transient() || matches!(error, Error::Closed) => Self::Yielded,
            error => A2AError::from(error).into(),
        }
    }
}

impl From<A2AError> for Stop {
    fn from(error: A2AError) -> Self {
        if error.code == error_code::INVALID_PARAMS { Self::Unsendable } else { Self::Failed }
    }
}

/// What the database said when the claim was last checked.
struct Checked {
    config: TaskPushNotificationConfig,
    task_version: i64,
    at: Instant,
}

impl Courier {
    pub fn new(
        store: SqlTaskStore,
        config: &HttpPushSenderConfig,
        options: WebhookOptions,
        sent_by: SentBy,
    ) -> Self {
        // Without `fail_on_error`, the SDK's client would report a failed request as a success.
        let http =
            HttpPushSender::new(Some(HttpPushSenderConfig { fail_on_error: true, ..*config }));
        let (slots, closing) = (Slots::new(&options), CancellationToken::new());
        Self { store, options, slots, closing, sent_by, fail_on_error: config.fail_on_error, http }
    }

    pub(super) fn is_replica(&self) -> bool {
        matches!(self.sent_by, SentBy::Replica { .. })
    }

    pub(super) fn claim_period(&self) -> Duration {
        match self.sent_by {
            SentBy::Replica { lease_period, .. } => {
                lease_period.clamp(SHORTEST_CLAIM, LONGEST_CLAIM)
            }
            SentBy::Operator => LONGEST_CLAIM,
        }
    }

    pub(super) async fn send(&self, claim: &Claim) -> Stop {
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
        // Wait for a slot before reading any event. An event can be a whole task, and thousands of
        // deliveries can be waiting.
        let mut slot = match checked.task_version > claim.row.sent_version {
            true => Some((self.slots.acquire(&host).await, Instant::now())),
            false => None,
        };
        let (row, follower) = self.store.row_and_follower(&claim.row.task_id).await?;
        let mut follower = follower.from(claim.row.sent());
        let (mut pace, mut filter) = (Pace::default(), StatusFilter::default());
        let status_only = self.options.status_only;
        loop {
            let Some(Entry { position, event }) = follower.try_next().await? else {
                slot = None;
                claim.report.lock().has_caught_up = true;
                self.until_more(&follower).await?;
                continue;
            };
            let event = if status_only { event.and_then(|it| filter.apply(it)) } else { event };
            if let Some(event) = event {
                if slot.is_none() {
                    slot = Some((self.slots.acquire(&host).await, Instant::now()));
                }
                if checked.at.elapsed() > BURST {
                    checked = self.check(claim).await?;
                }
                let behind = checked.task_version - position.version;
                if !status_only && pace.needs_snapshot(behind, claim.row.tries > 0) {
                    follower.skip_to_snapshot().await?;
                    continue;
                }
                let started = Instant::now();
                self.post(claim, &checked.config, with_version(event, position.version)).await?;
                pace.note_send(started.elapsed());
                slot.take_if(|(_, taken)| taken.elapsed() > BURST);
                claim.report.lock().has_succeeded = true;
            }
            claim.report.lock().sent = position;
            if !self.is_replica() && position.version >= row.version {
                return Err(Stop::CaughtUp);
            }
        }
    }

    /// Makes one request. `Ok` means that the delivery goes on.
    async fn post(
        &self,
        claim: &Claim,
        config: &TaskPushNotificationConfig,
        event: StreamResponse,
    ) -> Result<(), Stop> {
        let is_ending = status_of(&event).is_some_and(|it| it.state.is_terminal());
        match self.http.send_push(config, event).await {
            Ok(()) if is_ending => Err(Stop::Done),
            Ok(()) => Ok(()),
            Err(error) => {
                if let SentBy::Replica { name, .. } = &self.sent_by
                    && self.fail_on_error
                    && !is_ending
                {
                    // The client may have deleted the config during the request.
                    self.check(claim).await?;
                    // Boxed, so that the many deliveries that never get here do not carry its memory.
                    Box::pin(self.fail_task(&claim.row.task_id, name)).await;
                }
                Err(error.into())
            }
        }
    }

    /// Fails the delivery's task, unless it has ended. If a run holds it, that run loses its lease.
    ///
    /// If this write fails, it is made again when the delivery's next try fails.
    async fn fail_task(&self, task_id: &str, replica: &Arc<str>) {
        let reason = Reason::WebhookFailed;
        let write =
            self.store.write(task_id, Op::Fail { reason, message_id: a2a::new_message_id() });
        match self.store.submit("fail", Write { replica: Some(replica.clone()), ..write }).await {
            Ok(outcome) if outcome.changed => tracing::warn!(task_id, ?reason, "failed a task"),
            Ok(_) => {}
            Err(error) => tracing::warn!(task_id, %error, "a task could not be failed"),
        }
    }

    /// Stops the delivery if its claim is lost or its config is gone.
    async fn check(&self, claim: &Claim) -> Result<Checked, Stop> {
        let claimed = deliveries::claimed(self.store.db(), &claim.row).await?;
        let (task_version, sealed) = claimed.ok_or(Stop::Done)?;
        let config = self.store.shared.vault.open(&claim.row.task_id, &sealed)?;
        Ok(Checked { config, task_version, at: Instant::now() })
    }

    /// Waits for the task's next event, if its turn is open. Chunks do not mark a delivery as due, so
    /// they go out promptly only because the claim is kept meanwhile.
    async fn until_more(&self, follower: &Follower) -> Result<(), Stop> {
        if !self.is_replica() || !follower.is_leased() {
            return Err(Stop::CaughtUp);
        }
        tokio::select! {
            biased;
            () = follower.arrival() => Ok(()),
            () = self.closing.cancelled() => Err(Stop::CaughtUp),
        }
    }
}
