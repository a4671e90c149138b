//! What all the deliveries of one replica, or of one operator's call, are sent with.

use std::sync::Arc;
use std::time::Duration;

use a2a_server::HttpPushSenderConfig;
use tokio_util::sync::CancellationToken;

use super::checker::Checker;
use super::options::WebhookOptions;
use super::sender::Sender;
use super::slots::Slots;
use crate::SqlTaskStore;
use crate::model::delivery::DeliveryRow;
use crate::model::reason::Reason;
use crate::model::write::{Op, Write};

/// A claim lasts one lease period, within these bounds. A dead replica's deliveries wait until its claims
/// expire.
const SHORTEST_CLAIM: Duration = Duration::from_secs(1);
const LONGEST_CLAIM: Duration = Duration::from_secs(10);

/// Who is sending.
pub(crate) enum SentBy {
    /// A replica keeps its claim while the task's turn is open, and sends each event as it comes.
    Replica { name: Arc<str>, lease_period: Duration },
    /// An operator sends what is owed now. It never skips a payload, gives a delivery up or fails a task,
    /// since its settings, such as the address guard, may differ from the replicas'.
    Operator {
        /// Whether it takes `status_only` from each delivery's row, and leaves those that have none.
        copies_replicas: bool,
    },
}

pub(crate) struct Courier {
    pub(super) store: SqlTaskStore,
    pub(super) options: WebhookOptions,
    pub(super) slots: Slots,
    pub(super) sender: Sender,
    pub(super) checker: Checker,
    /// Cancelled at shutdown. From then on, a delivery that has caught up does not wait for more.
    pub(super) closing: CancellationToken,
    sent_by: SentBy,
    fail_on_error: bool,
}

impl Courier {
    pub fn new(
        store: SqlTaskStore,
        config: &HttpPushSenderConfig,
        options: WebhookOptions,
        sent_by: SentBy,
    ) -> Self {
        let (sender, slots) = (Sender::new(config, &options), Slots::new(&options));
        let (closing, fail_on_error) = (CancellationToken::new(), config.fail_on_error);
        let checker = Checker::start(store.db().clone());
        Self { store, options, slots, sender, checker, closing, sent_by, fail_on_error }
    }

    pub(super) fn is_replica(&self) -> bool {
        matches!(self.sent_by, SentBy::Replica { .. })
    }

    pub(super) fn claim_period(&self) -> Duration {
        match self.sent_by {
            SentBy::Replica { lease_period, .. } => {
                lease_period.clamp(SHORTEST_CLAIM, LONGEST_CLAIM)
            }
            SentBy::Operator { .. } => LONGEST_CLAIM,
        }
    }

    /// Whether this delivery's receiver gets statuses only. `None` if this courier cannot know.
    pub(super) fn status_only(&self, row: &DeliveryRow) -> Option<bool> {
        match self.sent_by {
            SentBy::Operator { copies_replicas: true } => row.status_only,
            _ => Some(self.options.status_only),
        }
    }

    pub(super) fn fails_tasks(&self) -> bool {
        self.fail_on_error && self.is_replica()
    }

    /// Fails a task, unless it has ended. If a run holds it, that run loses its lease.
    ///
    /// If this write fails, it is made again when the delivery's next try fails.
    pub(super) async fn fail_task(&self, task_id: &str) {
        let SentBy::Replica { name, .. } = &self.sent_by else { return };
        let reason = Reason::WebhookFailed;
        let write =
            self.store.write(task_id, Op::Fail { reason, message_id: a2a::new_message_id() });
        match self.store.apply("fail", Write { replica: Some(name.clone()), ..write }).await {
            Ok(outcome) if outcome.changed => tracing::warn!(task_id, ?reason, "failed a task"),
            Ok(_) => {}
            Err(error) => tracing::warn!(task_id, %error, "a task could not be failed"),
        }
    }
}
