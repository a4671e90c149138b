//! Shows that this replica is alive: commits its row of `a2a_heartbeats` four times in each lease
//! period, however many runs it has, and holds a lock that dies with its process.
//!
//! It has a thread of its own, so an agent that blocks one of the runtime's costs nobody a run. But a
//! replica whose whole runtime stays blocked can finish nothing, so the beats do stop in the end.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::pace::{PAUSE_AFTER_ERROR, watch_interval};
use crate::db::queries::heartbeats::HeartbeatRow;
use crate::db::{Database, Lifeline, timed_out};
use crate::runs::clearance::Finding;
use crate::runs::identity::Identity;
use crate::runs::peers::Pulse;
use crate::{Error, Result};

const BEATS_PER_PERIOD: u32 = 4;

/// The beats stop once the runtime has run nothing for this many lease periods.
const SILENT_PERIODS: u32 = 10;

/// A rival is reported only after this many beats, this far apart, since it may be signing off.
const BEATS_BESIDE_RIVAL: i64 = 10;
const PAUSE_BESIDE_RIVAL: Duration = Duration::from_millis(100);

pub(in crate::runs) struct Heartbeat {
    pub db: Arc<Database>,
    pub identity: Arc<Identity>,
    pub resumes: bool,
    /// A replica that drains resumes nothing more, and says so.
    pub draining: CancellationToken,
    pub pulse: watch::Sender<Pulse>,
    pub finding: watch::Sender<Finding>,
}

impl Heartbeat {
    /// Once `stop` is cancelled, it deletes its row. Returns a token that is cancelled after that.
    pub fn start(self, stop: CancellationToken) -> CancellationToken {
        let (sign_of_life, last_sign) = watch::channel(Instant::now());
        let pause = self.identity.lease_period / BEATS_PER_PERIOD;
        tokio::spawn(async move {
            while timeout(pause, sign_of_life.closed()).await.is_err() {
                sign_of_life.send_replace(Instant::now());
            }
        });
        let (db, ended) = (self.db.clone(), CancellationToken::new());
        let guard = ended.clone().drop_guard();
        db.spawn_apart(async move {
            // If this fails, other replicas notice the silence.
            if let Err(error) = self.run(stop, last_sign).await {
                tracing::debug!(%error, "the heartbeat could not sign off");
            }
            drop(guard);
        });
        ended
    }

    async fn run(self, stop: CancellationToken, last_sign: watch::Receiver<Instant>) -> Result<()> {
        let Identity { id, name, agent_name, agent_type, lease_period: period, .. } =
            &*self.identity;
        let mut lifeline = Lifeline::new(self.db.clone(), *id);
        let (name, agent, period_ms) =
            (name.to_string(), agent_name.to_string(), self.identity.lease_ms());
        let agent_type = agent_type.as_deref().map(String::from);
        let mut row =
            HeartbeatRow { id: *id, name, agent, agent_type, period_ms, ..HeartbeatRow::default() };
        let mut next_beat = Instant::now();
        while !stop.is_cancelled() {
            // The runtime has shut down, or the store is closed, so no run here will go on.
            if last_sign.has_changed().is_err() || self.db.is_closed() {
                return lifeline.release().await;
            }
            let (started, resumes) =
                (Instant::now(), self.resumes && !self.draining.is_cancelled());
            let is_blocked = started - *last_sign.borrow() > *period * SILENT_PERIODS;
            if is_blocked {
                self.pulse.send_modify(Pulse::note_failed_beat);
            } else if started >= next_beat || resumes != row.resumes {
                (row.beat, row.resumes) = (row.beat + 1, resumes);
                next_beat = started + self.beat(&mut lifeline, row.clone()).await;
            } else if lifeline.has_session() {
                let session = self.in_time(lifeline.check()).await.ok().flatten();
                self.pulse.send_modify(|pulse| pulse.note_session(session));
                // The row must not go on saying that we hold a lock.
                next_beat = if session.is_some() { next_beat } else { started };
            }
            let until_beat = if is_blocked { *period } else { next_beat - Instant::now() };
            stop.run_until_cancelled(sleep(watch_interval(*period).min(until_beat))).await;
        }
        self.in_time(lifeline.leave()).await
    }

    /// Returns the time between this beat's start and the next's.
    async fn beat(&self, lifeline: &mut Lifeline, row: HeartbeatRow) -> Duration {
        let period = self.identity.lease_period;
        let (may_have_rival, beats) = (*self.finding.borrow() != Finding::Clear, row.beat);
        match self.in_time(lifeline.beat(row, may_have_rival)).await {
            Ok(beat) => {
                self.pulse.send_modify(|pulse| {
                    pulse.note_beat(Instant::now(), period);
                    pulse.note_session(beat.lock_session);
                });
                self.note_rival(beat.rival, beats)
            }
            Err(error) => {
                if !matches!(error, Error::Closed) {
                    tracing::warn!(%error, "the heartbeat could not be committed");
                }
                self.pulse.send_modify(Pulse::note_failed_beat);
                (period / BEATS_PER_PERIOD).min(PAUSE_AFTER_ERROR)
            }
        }
    }

    /// Returns the time until the next beat.
    fn note_rival(&self, rival: Option<String>, beats: i64) -> Duration {
        let period = self.identity.lease_period;
        let Some(rival) = rival else {
            self.finding.send_replace(Finding::Clear);
            return period / BEATS_PER_PERIOD;
        };
        if beats < BEATS_BESIDE_RIVAL {
            return watch_interval(period).min(PAUSE_BESIDE_RIVAL);
        }
        if self.finding.send_replace(Finding::Rival(rival.clone())) == Finding::Unknown {
            tracing::error!(
                rival,
                "another agent without a name is at work, so this one does none; `health` says more"
            );
        }
        watch_interval(period)
    }

    async fn in_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let limit = (self.identity.lease_period / 2).max(Duration::from_secs(1));
        timeout(limit, work).await.unwrap_or_else(|_| {
            self.db.discard_idle();
            Err(timed_out(limit, None).into())
        })
    }
}
