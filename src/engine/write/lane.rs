//! Group commit: which waiting writes share the next commit, and what becomes of each.

use std::collections::{HashSet, VecDeque};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::Instant;

use super::Shared;
use super::batch::{self, BATCH_BYTES};
use super::job::{Company, Job, Stage};
use crate::db::{AttemptTimeout, Backoff};
use crate::engine::metrics;
use crate::error::{Error, Fault};
use crate::model::mutation::Mutation;
use crate::model::plan::Rules;

const BATCH_WRITES: usize = 256;

pub(super) struct Lane {
    shared: Arc<Shared>,
    rules: Rules,
    /// In order of arrival, which is the order that writes to one task keep.
    waiting: VecDeque<Job>,
    backoff: Backoff,
    attempt_timeout: AttemptTimeout,
}

impl Lane {
    pub fn new(shared: Arc<Shared>, rules: Rules) -> Self {
        let attempt_timeout = AttemptTimeout::new(&shared.db.settings);
        Self {
            shared,
            rules,
            waiting: VecDeque::new(),
            backoff: Backoff::default(),
            attempt_timeout,
        }
    }

    /// There is no timer: a batch is whatever arrived during the last commit.
    pub async fn run(mut self, mut arrivals: UnboundedReceiver<Job>) {
        loop {
            while let Ok(job) = arrivals.try_recv() {
                self.waiting.push_back(job);
            }
            let batch = self.next_batch();
            if !batch.is_empty() {
                self.commit(batch).await;
                continue;
            }
            let next_due = self.waiting.iter().filter_map(|job| job.not_before).min();
            let arrival = match next_due {
                Some(due) => tokio::time::timeout_at(due, arrivals.recv()).await,
                None => Ok(arrivals.recv().await),
            };
            match arrival {
                Ok(Some(job)) => self.waiting.push_back(job),
                Ok(None) => return,
                Err(_due) => {}
            }
        }
    }

    /// At most one write to each task, sorted by id so that all processes lock in one order.
    fn next_batch(&mut self) -> Vec<Job> {
        let now = Instant::now();
        let (mut batch, mut passed_over) = (Vec::<Job>::new(), Vec::new());
        let (mut seen, mut bytes) = (HashSet::new(), 0);
        while batch.len() < BATCH_WRITES
            && bytes < BATCH_BYTES
            && !batch.first().is_some_and(|job| job.company == Company::Alone)
            && let Some(mut job) = self.waiting.pop_front()
        {
            if !job.is_wanted() {
                continue;
            }
            job.not_before.take_if(|due| *due <= now);
            let is_next_of_its_task = seen.insert(job.write.id.clone());
            let may_join = job.company == Company::Batched || batch.is_empty();
            if is_next_of_its_task && job.not_before.is_none() && may_join {
                bytes += job.bytes_to_send();
                batch.push(job);
            } else {
                passed_over.push(job);
            }
        }
        self.put_back(passed_over);
        batch.sort_unstable_by(|a, b| a.write.id.cmp(&b.write.id));
        batch
    }

    fn put_back(&mut self, jobs: Vec<Job>) {
        for job in jobs.into_iter().rev() {
            self.waiting.push_front(job);
        }
    }

    async fn commit(&mut self, mut jobs: Vec<Job>) {
        let (db, started) = (&self.shared.db, Instant::now());
        match batch::commit(db, &mut jobs, self.rules, &self.attempt_timeout).await {
            Ok(evicted) => {
                (self.backoff, self.attempt_timeout) =
                    (Backoff::default(), AttemptTimeout::new(&db.settings));
                evicted.iter().for_each(|id| self.shared.feed.changed(id, None, None));
                self.answer(jobs, started);
            }
            Err(error) => {
                self.attempt_timeout.after_failure(started);
                self.recover(jobs, error).await;
            }
        }
    }

    fn answer(&mut self, jobs: Vec<Job>, started: Instant) {
        let counters = &self.shared.counters;
        let mutations = || jobs.iter().filter_map(Job::mutation);
        let written = mutations().count() as u64;
        if written > 0 {
            counters.commits.fetch_add(1, Relaxed);
            metrics::committed(started.elapsed(), written);
        }
        counters.writes.fetch_add(written, Relaxed);
        counters.largest_batch.fetch_max(written, Relaxed);
        let bytes = mutations().map(Mutation::len);
        counters.payload_bytes.fetch_add(bytes.sum::<usize>() as u64, Relaxed);

        let mut undecided = Vec::new();
        for mut job in jobs {
            match mem::take(&mut job.stage) {
                Stage::Refused(refusal) => {
                    // Another process may have deleted the task, whose text must not stay here.
                    if matches!(refusal, Error::NotFound { .. }) {
                        self.shared.forget(&job.write.id);
                    }
                    job.answer(Err(refusal))
                }
                Stage::Planned(plan) => {
                    self.shared.publish(&job.write, &plan.outcome);
                    job.cached = None;
                    job.answer(Ok(plan.outcome));
                }
                Stage::Unplanned => {
                    job.start_over(None);
                    undecided.push(job);
                }
            }
        }
        self.put_back(undecided);
    }

    async fn recover(&mut self, mut jobs: Vec<Job>, error: Error) {
        let (Some(fault), Some(cause)) = (error.fault(), error.cause()) else {
            return jobs.into_iter().for_each(|job| job.answer(Err(Error::Closed)));
        };
        let was_alone = jobs.len() == 1;
        if fault == Fault::Refused && was_alone {
            return jobs.remove(0).answer(Err(error));
        }
        tracing::warn!(error = %error, writes = jobs.len(), "a commit failed; trying again");
        self.shared.db.retries.fetch_add(1, Relaxed);
        for job in &mut jobs {
            if let Stage::Planned(plan) = mem::take(&mut job.stage)
                && fault == Fault::Lost
                && plan.mutation.is_some()
                && job.was_sent()
            {
                job.in_doubt = Some(plan);
            }
            job.start_over(Some(cause));
            if matches!(fault, Fault::Refused | Fault::Locked) {
                job.company = Company::Alone;
            }
            if fault == Fault::Locked && was_alone {
                job.not_before = Some(job.backoff.next());
            }
        }
        // Writes that were never tried fail for the same reason, if their time runs out.
        if matches!(fault, Fault::Lost | Fault::Standby | Fault::Busy) {
            self.waiting.iter_mut().for_each(|job| job.start_over(Some(cause)));
            tokio::time::sleep_until(self.backoff.next()).await;
        }
        self.put_back(jobs);
    }
}
