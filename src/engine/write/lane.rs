//! A lane is one queue of writes, with one commit in flight. This file picks the writes that share the
//! next commit, answers their callers, and decides what to do when a commit fails.

use std::collections::{HashMap, HashSet, VecDeque};
use std::mem;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::Instant;

use super::WriteContext;
use super::batch::{self, BATCH_BYTES};
use super::queued::{Company, QueuedWrite, Stage};
use crate::db::{AttemptTimeout, Backoff, LogLimit};
use crate::engine::metrics;
use crate::error::{Error, Fault};
use crate::model::mutation::Mutation;
use crate::model::plan::Rules;

const BATCH_WRITES: usize = 256;

/// Another process's commit holds its rows for a moment, and waiting for those keeps writes in turn.
/// So a batch waits for a few times what this lane's last commit took, within these bounds.
const LOCK_WAITS: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(1);

/// A write that has met a lock will most likely meet it again, and the lane must not wait with it.
const SECOND_LOCK_WAIT: Duration = Duration::from_millis(5);

/// A lock that no write has met for this long is forgotten.
const LOCK_MEMORY: Duration = Duration::from_secs(60);

pub(super) struct Lane {
    shared: Arc<WriteContext>,
    rules: Rules,
    /// In order of arrival. Writes to the same task are always committed in this order.
    waiting: VecDeque<QueuedWrite>,
    backoff: Backoff,
    attempt_timeout: AttemptTimeout,
    last_commit_took: Duration,
    log_limit: LogLimit,
    /// When each task was last found locked, so that a new write to it does not wait for that again.
    locked: HashMap<String, Instant>,
}

impl Lane {
    pub fn new(shared: Arc<WriteContext>, rules: Rules) -> Self {
        let attempt_timeout = AttemptTimeout::new(&shared.db.settings);
        Self {
            shared,
            rules,
            waiting: VecDeque::new(),
            backoff: Backoff::default(),
            attempt_timeout,
            last_commit_took: Duration::ZERO,
            log_limit: LogLimit::default(),
            locked: HashMap::new(),
        }
    }

    /// A batch is whatever arrived during the last commit, so an idle lane adds no delay.
    pub async fn run(mut self, mut arrivals: UnboundedReceiver<QueuedWrite>) {
        loop {
            while let Ok(queued) = arrivals.try_recv() {
                self.waiting.push_back(queued);
            }
            let batch = self.next_batch();
            if !batch.is_empty() {
                self.commit(batch).await;
                self.log_limit.enforce(&self.shared.db).await;
                continue;
            }
            let next_due = self.waiting.iter().filter_map(|queued| queued.not_before).min();
            let arrival = match next_due {
                Some(due) => tokio::time::timeout_at(due, arrivals.recv()).await,
                None => Ok(arrivals.recv().await),
            };
            match arrival {
                Ok(Some(queued)) => self.waiting.push_back(queued),
                Ok(None) => return,
                Err(_due) => {}
            }
        }
    }

    /// Takes at most one write for each task. They are sorted by id, so that all processes lock rows
    /// in the same order and cannot deadlock.
    fn next_batch(&mut self) -> Vec<QueuedWrite> {
        let now = Instant::now();
        let (mut batch, mut passed_over) = (Vec::<QueuedWrite>::new(), Vec::new());
        let (mut seen, mut bytes) = (HashSet::new(), 0);
        while batch.len() < BATCH_WRITES
            && bytes < BATCH_BYTES
            && !batch.first().is_some_and(|queued| queued.company == Company::Alone)
            && let Some(mut queued) = self.waiting.pop_front()
        {
            if !queued.is_wanted() {
                continue;
            }
            if !self.locked.is_empty() && self.locked.contains_key(&queued.write.id) {
                queued.has_met_lock = true;
            }
            queued.not_before.take_if(|due| *due <= now);
            let is_next_of_its_task = seen.insert(queued.write.id.clone());
            let may_join = queued.company == Company::Batched || batch.is_empty();
            if is_next_of_its_task && queued.not_before.is_none() && may_join {
                bytes += queued.bytes_to_send();
                batch.push(queued);
            } else {
                passed_over.push(queued);
            }
        }
        self.put_back(passed_over);
        batch.sort_unstable_by(|a, b| a.write.id.cmp(&b.write.id));
        batch
    }

    fn put_back(&mut self, writes: Vec<QueuedWrite>) {
        for queued in writes.into_iter().rev() {
            self.waiting.push_front(queued);
        }
    }

    async fn commit(&mut self, mut writes: Vec<QueuedWrite>) {
        let (db, started) = (&self.shared.db, Instant::now());
        let lock_wait = match writes.iter().all(|queued| queued.has_met_lock) {
            true => SECOND_LOCK_WAIT,
            false => (4 * self.last_commit_took).clamp(*LOCK_WAITS.start(), *LOCK_WAITS.end()),
        };
        let waits = writes.iter().filter(|it| !it.has_met_lock).map(|it| started - it.queued_at);
        self.shared
            .counters
            .lane_wait_us
            .store(waits.max().unwrap_or_default().as_micros() as u64, Relaxed);
        let rows = writes.iter().filter_map(|queued| queued.mutation()?.after());
        let _committing = self.shared.feed.committing(rows.map(|row| row.revision).collect());
        match batch::commit(db, &mut writes, self.rules, &self.attempt_timeout, lock_wait).await {
            Ok(evicted) => {
                self.last_commit_took = started.elapsed();
                (self.backoff, self.attempt_timeout) =
                    (Backoff::default(), AttemptTimeout::new(&db.settings));
                evicted.iter().for_each(|id| self.shared.feed.changed(id, None, None));
                self.finish(writes, started);
            }
            Err(error) => {
                self.attempt_timeout.after_failure(started);
                self.retry_or_give_up(writes, error).await;
            }
        }
    }

    fn finish(&mut self, writes: Vec<QueuedWrite>, started: Instant) {
        let counters = &self.shared.counters;
        let mutations = || writes.iter().filter_map(QueuedWrite::mutation);
        let written = mutations().count() as u64;
        if written > 0 {
            counters.commits.fetch_add(1, Relaxed);
            metrics::committed(started.elapsed(), written);
        }
        counters.writes.fetch_add(written, Relaxed);
        counters.largest_batch.fetch_max(written, Relaxed);
        let bytes = mutations().map(Mutation::len);
        counters.payload_bytes.fetch_add(bytes.sum::<usize>() as u64, Relaxed);

        self.locked.retain(|_, seen| seen.elapsed() < LOCK_MEMORY);
        let mut undecided = Vec::new();
        for mut queued in writes {
            if queued.has_met_lock && matches!(queued.stage, Stage::Unplanned) {
                self.locked.insert(queued.write.id.clone(), started);
            } else if queued.has_met_lock {
                self.locked.remove(&queued.write.id);
            }
            match mem::take(&mut queued.stage) {
                Stage::Refused(refusal) => {
                    // Another process may have deleted the task, so its text must leave our cache too.
                    if matches!(refusal, Error::NotFound { .. }) {
                        self.shared.forget(&queued.write.id);
                    }
                    queued.finish(Err(refusal))
                }
                Stage::Planned(plan) => {
                    self.shared.publish(&queued.write, &plan.outcome);
                    queued.cached = None;
                    queued.finish(Ok(plan.outcome));
                }
                Stage::Unplanned => {
                    queued.start_over(None);
                    undecided.push(queued);
                }
            }
        }
        self.put_back(undecided);
    }

    async fn retry_or_give_up(&mut self, mut writes: Vec<QueuedWrite>, error: Error) {
        let (Some(fault), Some(cause)) = (error.fault(), error.cause()) else {
            return writes.into_iter().for_each(|queued| queued.finish(Err(Error::Closed)));
        };
        let remedy = remedy(fault, writes.len(), writes.iter().any(|queued| queued.has_met_lock));
        if remedy == Remedy::GiveUp {
            return writes.remove(0).finish(Err(error));
        }
        tracing::warn!(error = %error, writes = writes.len(), "a commit failed; trying again");
        self.shared.db.retries.fetch_add(1, Relaxed);
        for queued in &mut writes {
            if let Stage::Planned(plan) = mem::take(&mut queued.stage)
                && fault == Fault::Lost
                && plan.mutation.is_some()
                && queued.was_sent()
            {
                queued.in_doubt = Some(plan);
            }
            queued.start_over(Some(cause));
            queued.has_met_lock |= fault == Fault::Locked;
            if matches!(remedy, Remedy::SplitBatch | Remedy::DelayWrite) {
                queued.company = Company::Alone;
            }
            if remedy == Remedy::DelayWrite {
                queued.not_before = Some(queued.backoff.next());
            }
        }
        if fault == Fault::Exhausted {
            let has_delete = writes.iter().any(|queued| queued.write.op.deletes());
            self.shared.db.free_disk_space(has_delete).await;
        }
        if remedy == Remedy::PauseLane {
            // A write that times out before its first try can then still name the cause.
            self.waiting.iter_mut().for_each(|queued| queued.start_over(Some(cause)));
            tokio::time::sleep_until(self.backoff.next()).await;
        }
        self.put_back(writes);
    }
}

/// What a lane does after a commit has failed.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Remedy {
    /// The whole database is in trouble, so the lane waits and then tries the same batch.
    PauseLane,
    /// Some row is locked. The batch is tried again at once, without the writes whose task that is.
    SkipLocked,
    /// One of the writes is the cause, so each is tried alone.
    SplitBatch,
    /// One of this write's rows is locked, or there is no room for it. It waits, while other tasks' writes go on.
    DelayWrite,
    /// This write would fail in the same way again, so its caller gets the error.
    GiveUp,
}

fn remedy(fault: Fault, writes: usize, has_skipped_locks: bool) -> Remedy {
    match (fault, writes) {
        (Fault::Lost | Fault::Standby | Fault::Busy, _) => Remedy::PauseLane,
        (Fault::Locked, _) if !has_skipped_locks => Remedy::SkipLocked,
        (Fault::Locked | Fault::Exhausted, 1) => Remedy::DelayWrite,
        (Fault::Refused, 1) => Remedy::GiveUp,
        (Fault::Locked | Fault::Exhausted | Fault::Refused, _) => Remedy::SplitBatch,
    }
}

#[cfg(test)]
mod tests {
    use super::Remedy::*;
    use super::*;

    #[test]
    fn a_write_is_given_up_only_when_it_is_refused_alone() {
        for (fault, alone, in_a_batch) in [
            (Fault::Lost, PauseLane, PauseLane),
            (Fault::Standby, PauseLane, PauseLane),
            (Fault::Busy, PauseLane, PauseLane),
            (Fault::Locked, DelayWrite, SplitBatch),
            (Fault::Exhausted, DelayWrite, SplitBatch),
            (Fault::Refused, GiveUp, SplitBatch),
        ] {
            let remedies = (remedy(fault, 1, true), remedy(fault, 2, true));
            assert_eq!(remedies, (alone, in_a_batch), "{fault:?}");
        }
        assert_eq!(remedy(Fault::Locked, 2, false), SkipLocked);
    }
}
