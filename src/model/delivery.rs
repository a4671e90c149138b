//! A delivery is one push config's place in its task's log. The log holds the events, so none is
//! copied.
//!
//! | `due_ms` | `claim` | `tries` | The delivery is |
//! |---|---|---|---|
//! | none | none | 0 | idle: its receiver has heard everything |
//! | a time | none | any | waiting for its next try |
//! | a time | a token | any | being sent, under a claim that expires then |
//! | none | none | more | given up |
//!
//! The row goes once its receiver has heard the ending. If something was skipped on the way, it stays
//! as the record of that, idle and marked as finished.

use std::sync::Arc;

use serde::{Serialize, Serializer};

use super::log::Position;
use super::offer::Offer;

const SHORTEST_RETRY_MS: i64 = 1000;
const LONGEST_RETRY_MS: i64 = 300_000;

/// A row of `a2a_outbox`. Its times are the database's.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub(crate) struct DeliveryRow {
    pub task_id: String,
    pub config_id: String,
    pub agent: String,
    pub sent_version: i64,
    pub sent_write_id: i64,
    /// A hash of the receiver's origin. Zero until a courier has read the config.
    pub origin: i64,
    pub claim: Option<i64>,
    pub due_ms: Option<i64>,
    pub owed_since_ms: Option<i64>,
    /// The failures since the last success. The two times count only while there are any.
    pub tries: i64,
    pub first_try_ms: Option<i64>,
    pub last_try_ms: Option<i64>,
    #[serde(flatten)]
    pub trouble: DeliveryTrouble,
    #[serde(flatten, serialize_with = "Offer::to_columns")]
    pub offer: Option<Offer>,
    /// Its receiver has asked that nothing be sent to its origin until then, by any delivery.
    pub paused_until_ms: Option<i64>,
    #[serde(serialize_with = "as_number")]
    pub is_finished: bool,
    /// That option of the replica that last claimed it, which a command can copy. `None` if none has
    /// yet, or if its requests need more than a command has: a secret, a hook or a proxy.
    #[serde(serialize_with = "as_number")]
    pub status_only: Option<bool>,
    /// Whether a config of its task has changed since it was last claimed.
    #[serde(serialize_with = "as_number")]
    pub has_new_config: bool,
}

fn as_number<S: Serializer>(
    flag: &(impl Into<Option<bool>> + Copy),
    to: S,
) -> Result<S::Ok, S::Error> {
    (*flag).into().map(i64::from).serialize(to)
}

/// What has gone wrong with a receiver.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub(crate) struct DeliveryTrouble {
    /// The HTTP status of the last failure, if it had one.
    pub last_status: Option<i64>,
    pub last_error: Option<String>,
    /// How often it has refused a payload since the last success.
    pub refusals: i64,
    /// How many payloads were left out or cut down, since it kept refusing them.
    pub skipped: i64,
    /// A hash of the URL that answered 410.
    pub gone_url: Option<i64>,
}

/// A delivery beside its task, as one statement read them.
#[derive(Debug, Clone)]
pub(crate) struct StoredDelivery {
    pub row: DeliveryRow,
    pub head: Position,
    /// Whether its task's agent is at work now.
    pub is_running: bool,
    pub has_ended: bool,
    pub now_ms: i64,
}

/// What the holder of a claim has done.
#[derive(Debug, Clone)]
pub(crate) struct ClaimReport {
    pub sent: Position,
    pub origin: i64,
    pub offer: Option<Offer>,
    pub trouble: DeliveryTrouble,
    /// The receiver has accepted something under this claim.
    pub has_succeeded: bool,
    /// Nothing was left to send at some moment since the last report.
    pub has_caught_up: bool,
}

/// What becomes of a claim when its report is saved.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Next {
    Renew {
        period_ms: i64,
    },
    /// All was sent. If the task has moved on or its agent is at work, it is due after the pause.
    Rest {
        pause_ms: i64,
    },
    /// The holder has no room or no time for it, or its origin is paused. This is no failure.
    Yield {
        pause_ms: i64,
    },
    Retry {
        give_up_after_ms: i64,
        random: u64,
        /// For how long the receiver has asked to be left alone, or zero.
        pause_ms: i64,
    },
    /// No retry could succeed.
    GiveUp,
    /// The ending is delivered.
    Finish,
    /// The config or the task is gone.
    Forget,
}

impl ClaimReport {
    pub fn new(row: &DeliveryRow) -> Self {
        let (sent, origin, offer, trouble) =
            (row.sent(), row.origin, row.offer, row.trouble.clone());
        Self { sent, origin, offer, trouble, has_succeeded: false, has_caught_up: false }
    }

    pub fn advance(&mut self, sent: Position) {
        self.sent = sent;
        self.offer.take_if(|offer| offer.version <= sent.version);
    }

    /// The last failure stays on record if it may be why something was skipped.
    pub fn note_success(&mut self) {
        (self.has_succeeded, self.trouble.refusals) = (true, 0);
        if self.trouble.skipped == 0 {
            (self.trouble.last_status, self.trouble.last_error) = (None, None);
        }
    }
}

impl DeliveryRow {
    pub fn sent(&self) -> Position {
        Position { version: self.sent_version, write_id: self.sent_write_id }
    }

    pub fn is_given_up(&self) -> bool {
        self.due_ms.is_none() && self.tries > 0
    }
}

impl StoredDelivery {
    pub fn is_due(&self) -> bool {
        self.row.due_ms.is_some_and(|due| due <= self.now_ms)
    }

    pub fn is_claimed(&self) -> bool {
        self.row.claim.is_some() && !self.is_due()
    }

    /// A claim that has expired counts as due, so another replica can take over from a dead one.
    pub fn may_be_claimed_by(&self, agent: &str) -> bool {
        self.is_due() && self.row.agent == agent
    }

    pub fn is_behind(&self) -> bool {
        !self.row.is_finished && self.row.sent() != self.head
    }

    pub fn claim(&mut self, token: i64, period_ms: i64) {
        self.drop_expired_claim();
        self.row.has_new_config = false;
        (self.row.claim, self.row.due_ms) = (Some(token), Some(self.now_ms + period_ms));
    }

    /// Makes it due now. One that was given up gets its whole time again.
    pub fn wake(&mut self) {
        self.drop_expired_claim();
        let row = &mut self.row;
        row.trouble.gone_url = None;
        if row.is_given_up() {
            row.tries = 0;
        }
        row.due_ms = Some(self.now_ms);
        row.owed_since_ms.get_or_insert(self.now_ms);
    }

    /// Its holder may have sent anything up to the task's version, and never said what.
    fn drop_expired_claim(&mut self) {
        if self.row.claim.take().is_some() && self.is_behind() {
            self.row.offer = Some(Offer::after_takeover(self.row.offer, self.head.version));
        }
    }

    /// Returns whether the row is still needed.
    pub fn save(&mut self, report: ClaimReport, next: Next) -> bool {
        let (row, now) = (&mut self.row, self.now_ms);
        let next = match next {
            Next::Rest { .. } if self.has_ended && report.sent == self.head => Next::Finish,
            // The holder may have judged a URL that has since been replaced.
            Next::GiveUp if row.has_new_config => Next::Yield { pause_ms: 0 },
            next => next,
        };
        let is_behind = report.sent != self.head && next != Next::Finish;
        (row.sent_version, row.sent_write_id) = (report.sent.version, report.sent.write_id);
        row.paused_until_ms.take_if(|until| *until <= now || row.origin != report.origin);
        (row.origin, row.offer, row.trouble) = (report.origin, report.offer, report.trouble);
        row.owed_since_ms =
            is_behind.then(|| row.owed_since_ms.filter(|_| !report.has_caught_up).unwrap_or(now));
        row.claim.take_if(|_| !matches!(next, Next::Renew { .. }));
        if report.has_succeeded || matches!(next, Next::Rest { .. } | Next::Finish) {
            row.tries = 0;
        }
        if row.tries == 0 {
            (row.first_try_ms, row.last_try_ms) = (None, None);
        }
        let mut fail = || {
            (row.tries, row.last_try_ms) = (row.tries + 1, Some(now));
            now - *row.first_try_ms.get_or_insert(now)
        };
        let wait_ms = match next {
            Next::Forget => return false,
            Next::Finish if row.trouble.skipped == 0 => return false,
            Next::Finish => {
                row.is_finished = true;
                None
            }
            Next::Rest { pause_ms } => (is_behind || self.is_running).then_some(pause_ms),
            Next::Renew { period_ms } => Some(period_ms),
            Next::Yield { pause_ms } => Some(pause_ms),
            Next::Retry { give_up_after_ms, random, pause_ms } => {
                let failing_ms = fail();
                if pause_ms > 0 {
                    row.paused_until_ms = Some(now + pause_ms);
                }
                (failing_ms < give_up_after_ms)
                    .then(|| retry_after_ms(failing_ms, random).max(pause_ms))
            }
            Next::GiveUp => {
                fail();
                None
            }
        };
        row.due_ms = wait_ms.map(|wait_ms| now + wait_ms);
        true
    }
}

/// The wait is half of the time spent failing, so a receiver that was away briefly hears soon.
fn retry_after_ms(failing_ms: i64, random: u64) -> i64 {
    let longest = (failing_ms / 2).clamp(SHORTEST_RETRY_MS, LONGEST_RETRY_MS);
    longest - (random % (longest as u64 / 3)) as i64
}

/// What a write asks of its task's deliveries.
#[derive(Clone, Default)]
pub(crate) enum Announce {
    /// Those that exist become due.
    #[default]
    Wake,
    /// Each push config also gets one, which this agent's replicas send.
    Register(Arc<str>),
    /// The outbox is following the log already.
    Nothing,
}

/// What a write does to its task's deliveries, in this order.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub(crate) struct DeliveryEdit {
    /// The configs have changed: removes those whose config is gone, and marks the rest.
    pub prune: bool,
    /// Adds one for each config that has none, which starts after `version` and `write_id`.
    pub agent: Option<String>,
    pub version: i64,
    pub write_id: i64,
    pub wake: bool,
}
