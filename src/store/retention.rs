//! Removing old tasks.

use std::sync::Weak;
use std::time::Duration;

use futures::future::join_all;
use serde::Serialize;
use tokio::task::AbortHandle;

use super::{Shared, SqlTaskStore};
use crate::db::queries::counts;
use crate::db::queries::retention::{self, Old, OldTask};
use crate::engine::clock;
use crate::error::{Error, Result};
use crate::model::scope::{Among, Scope};
use crate::model::write::Op;
use crate::options::{LONGEST_WAIT, Retention};

/// Deletes queue with other writes, this many at a time, so no writer waits behind more.
pub(super) const TASKS_PER_ROUND: i64 = 128;

/// How long events stay for slow subscribers, at least, once their change is folded.
pub(crate) const EVENT_GRACE: Duration = Duration::from_secs(60);

/// What a prune removed, or would remove.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct PruneReport {
    /// Tasks past [`Retention::ended_for`].
    pub ended: u64,
    /// Tasks past [`Retention::idle_for`].
    pub idle: u64,
    /// Ended tasks beyond [`Retention::max_tasks`].
    pub over_cap: u64,
}

impl PruneReport {
    /// All of them.
    pub fn total(&self) -> u64 {
        self.ended + self.idle + self.over_cap
    }
}

/// Retention.
impl SqlTaskStore {
    /// Removes the tasks that `retention` selects, with all their rows. A task stays while a
    /// webhook is owed its ending, while it has an open turn, or while a transaction has it locked.
    /// It is safe while others write, and on several replicas at once.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] on a scoped handle, and [`Error::Corrupt`], once the rest are gone, for a
    /// task whose row is damaged. Tasks removed before an error stay removed.
    pub async fn prune(&self, retention: &Retention) -> Result<PruneReport> {
        self.require_unscoped()?;
        let report = self.sweep(retention).await?;
        if report.total() > 0 {
            self.db().wipe_soon().await;
        }
        Ok(report)
    }

    async fn sweep(&self, retention: &Retention) -> Result<PruneReport> {
        self.traced("prune", async {
            let (mut report, mut damage) = (PruneReport::default(), None);
            if let Some(age) = retention.ended_for {
                report.ended =
                    self.expire(Old::EndedBefore(clock::ago(age)), None, &mut damage).await?;
            }
            if let Some(age) = retention.idle_for {
                report.idle =
                    self.expire(Old::IdleSince(clock::ago(age)), None, &mut damage).await?;
            }
            if let Some(cap) = retention.max_tasks {
                report.over_cap =
                    self.expire(Old::EndedBefore(clock::now()), Some(cap), &mut damage).await?;
            }
            self.trim_events(&mut damage).await?;
            damage.map_or(Ok(report), Err)
        })
        .await
    }

    /// What [`Self::prune`] would remove now. It changes nothing.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] on a scoped handle.
    pub async fn prune_dry_run(&self, retention: &Retention) -> Result<PruneReport> {
        self.require_unscoped()?;
        self.traced("prune_dry_run", async {
            let ended = self.count_older(Old::EndedBefore, retention.ended_for).await?;
            let idle = self.count_older(Old::IdleSince, retention.idle_for).await?;
            let mut over_cap = 0;
            if let Some(cap) = retention.max_tasks {
                let evictable = self.count_older(Old::EndedBefore, Some(Duration::ZERO)).await?;
                let excess = self.excess_over(cap).await?.saturating_sub(ended + idle);
                over_cap = excess.min(evictable.saturating_sub(ended));
            }
            Ok(PruneReport { ended, idle, over_cap })
        })
        .await
    }

    async fn count_older(&self, old: fn(i64) -> Old, age: Option<Duration>) -> Result<u64> {
        let Some(age) = age else {
            return Ok(0);
        };
        retention::count_old_tasks(self.db(), old(clock::ago(age))).await
    }

    async fn excess_over(&self, cap: u64) -> Result<u64> {
        let total: i64 = counts::by_state(self.db(), &Among::Any).await?.values().sum();
        Ok((total.max(0) as u64).saturating_sub(cap))
    }

    /// Deletes the tasks that are `old`: all of them, or enough to get down to `cap`.
    async fn expire(&self, old: Old, cap: Option<u64>, damage: &mut Option<Error>) -> Result<u64> {
        let (mut removed, mut last_round) = (0, Vec::new());
        let (mut place, mut damaged) = (i64::MIN, Vec::new());
        loop {
            let round = retention::old_tasks(self.db(), old, place, &damaged, TASKS_PER_ROUND);
            let mut round = round.await?;
            place = round.first().map_or(place, |task| task.place);
            if let Some(cap) = cap {
                // Counting after choosing errs toward too few, if another replica prunes as well.
                round.truncate(self.excess_over(cap).await? as usize);
            }
            let ids = Vec::from_iter(round.iter().map(|task| task.id.clone()));
            // A task that is written again each time is left for the next sweep.
            if ids.is_empty() || ids == last_round {
                return Ok(removed);
            }
            let deletes = round.into_iter().map(|OldTask { id, revision, .. }| {
                self.shared.writer.submit(self.write(&id, Op::Expire { revision }))
            });
            for (id, deleted) in ids.iter().zip(join_all(deletes).await) {
                match deleted {
                    Err(error @ Error::Corrupt { .. }) => {
                        damaged.push(id.clone());
                        *damage = Some(error);
                    }
                    deleted => removed += u64::from(deleted?.changed),
                }
            }
            last_round = ids;
        }
    }

    /// Drops the events that are past their grace. It goes on past a damaged task, and notes it.
    pub(crate) async fn trim_events(&self, damage: &mut Option<Error>) -> Result<()> {
        let (kept_before, mut damaged) = (clock::ago(EVENT_GRACE), Vec::new());
        // Each round goes on from the last, since Postgres may still have index entries for what is done.
        let mut from = i64::MIN;
        loop {
            let due =
                retention::due_for_trim(self.db(), from..kept_before, &damaged, TASKS_PER_ROUND);
            let (ids, times): (Vec<_>, Vec<_>) = due.await?.into_iter().unzip();
            from = times.last().copied().unwrap_or(from);
            let trim =
                |id: &String| self.shared.writer.submit(self.write(id, Op::Trim { kept_before }));
            for (id, trimmed) in ids.iter().zip(join_all(ids.iter().map(trim)).await) {
                match trimmed {
                    Err(error @ Error::Corrupt { .. }) => {
                        damaged.push(id.clone());
                        *damage = Some(error);
                    }
                    trimmed => drop(trimmed?),
                }
            }
            if (ids.len() as i64) < TASKS_PER_ROUND {
                return Ok(());
            }
        }
    }
}

/// The pruner holds the store only during a sweep, so dropping the store ends it.
pub(super) fn start_pruner(shared: Weak<Shared>, retention: &Retention) -> Option<AbortHandle> {
    let ages = [retention.ended_for, retention.idle_for];
    if ages == [None, None] && retention.max_tasks.is_none() {
        return None;
    }
    let default_interval = ages.into_iter().flatten().fold(Duration::from_secs(60), Duration::min);
    let interval = retention.sweep_interval.unwrap_or(default_interval);
    let interval = interval.clamp(Duration::from_millis(10), LONGEST_WAIT);
    let retention = retention.clone();
    let pruner = tokio::spawn(async move {
        // A process that restarts often must still get to sweep.
        tokio::time::sleep(interval.min(Duration::from_secs(1))).await;
        while let Some(shared) = shared.upgrade() {
            match SqlTaskStore::new_handle(shared, Scope::ALL).sweep(&retention).await {
                Ok(report) => tracing::debug!(?report, "swept"),
                Err(Error::Closed) => return,
                Err(error) => tracing::warn!(%error, "a retention sweep failed"),
            }
            tokio::time::sleep(interval).await;
        }
    });
    Some(pruner.abort_handle())
}
