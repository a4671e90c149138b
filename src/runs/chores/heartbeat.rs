//! Shows that this replica is alive: commits its row of `a2a_replicas` and renews its leases, four
//! times in each lease period.
//!
//! It also decides when this replica may take others for dead. After a database outage every lease
//! looks expired, though its replica is fine. So an expired lease proves a death only once our own
//! beats have committed for a whole period, since a live replica's would then have too.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::pace::PAUSE_AFTER_ERROR;
use crate::db::Database;
use crate::db::queries::leases::{self, HeartbeatRow};
use crate::runs::identity::Identity;
use crate::runs::leases::Leases;
use crate::{Error, Result};

const BEATS_PER_PERIOD: u32 = 4;

pub(in crate::runs) struct Heartbeat {
    pub db: Arc<Database>,
    pub identity: Arc<Identity>,
    pub leases: Arc<Leases>,
    /// Signals after each beat at which an expired lease proves that its replica has died.
    pub trusted_beats: watch::Sender<()>,
}

impl Heartbeat {
    pub async fn run(self, stop: CancellationToken) {
        let (period, mut streak) = (self.identity.lease_period, None);
        while !stop.is_cancelled() {
            let started = Instant::now();
            let limit = (period / 2).max(Duration::from_secs(1));
            streak = match timeout(limit, self.beat()).await {
                Ok(Ok(())) => Some(Streak::extended(streak, Instant::now(), period)),
                Ok(Err(Error::Closed)) => return,
                Ok(Err(error)) => {
                    tracing::warn!(%error, "leases could not be renewed");
                    None
                }
                Err(_) => {
                    tracing::warn!("leases could not be renewed in time");
                    self.db.discard_idle();
                    None
                }
            };
            let mut pause = period / BEATS_PER_PERIOD;
            match streak {
                Some(streak) if streak.covers(period) => self.trusted_beats.send_replace(()),
                Some(_) => {}
                None => pause = pause.min(PAUSE_AFTER_ERROR),
            }
            stop.run_until_cancelled(sleep_until(started + pause)).await;
        }
    }

    /// The replica's own row is written even when it has no lease. A commit that writes nothing would
    /// succeed while other replicas' commits hang, as they do when a synchronous standby is away.
    async fn beat(&self) -> Result<()> {
        let mut transaction = self.db.reserved_transaction().await?;
        let row = HeartbeatRow {
            replica_id: self.identity.id,
            name: &self.identity.name,
            agent: &self.identity.agent_name,
            period_ms: self.identity.lease_ms(),
            relaxed_durability: self.db.settings.relaxed_durability,
        };
        leases::heartbeat(&mut transaction, &row).await?;
        leases::renew(&mut transaction, &self.leases.tokens(), row.period_ms).await?;
        transaction.commit().await
    }
}

/// A series of beats that all committed, with no long gap between two.
#[derive(Clone, Copy)]
struct Streak {
    first: Instant,
    last: Instant,
}

impl Streak {
    /// The streak after a beat that committed at `now`. A long gap starts a new one.
    fn extended(streak: Option<Self>, now: Instant, period: Duration) -> Self {
        let unbroken = streak.filter(|streak| now - streak.last <= period * 3 / 4);
        Self { first: unbroken.map_or(now, |streak| streak.first), last: now }
    }

    fn covers(self, period: Duration) -> bool {
        self.last - self.first >= period
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expired_lease_proves_a_death_only_after_a_whole_period_without_a_long_gap() {
        let (start, period) = (Instant::now(), Duration::from_millis(1000));
        let table: [(&[u64], bool); 6] = [
            (&[0], false),
            (&[0, 250, 500, 750, 999], false),
            (&[0, 250, 500, 750, 1000], true),
            (&[0, 750, 1500], true),
            (&[0, 751, 1500], false),
            (&[0, 500, 1000, 2000, 2500, 3000], true),
        ];
        for (beats_ms, is_trusted) in table {
            let beats = beats_ms.iter().map(|ms| start + Duration::from_millis(*ms));
            let streak = beats.fold(None, |streak, at| Some(Streak::extended(streak, at, period)));
            assert_eq!(streak.unwrap().covers(period), is_trusted, "{beats_ms:?}");
        }
    }
}
