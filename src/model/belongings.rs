//! What a backup or a move carries of a task beside its content and its push configs, and what that
//! becomes in the copy.

use super::delivery::{DeliveryRow, DeliveryTrouble};
use super::mutation::{Related, RestoredRows};
use super::receipt::ReceiptRow;
use super::row::TaskRow;
use super::run::{JobState, NO_REPLICA, RunEdit, RunRow, WholeJob};
use super::signal::{SignalEdit, SignalRow};
use super::timeline::TimelineRow;
use crate::error::{Error, Result};

#[derive(Clone, Default)]
pub(crate) struct Belongings {
    pub job: Option<Box<WholeJob>>,
    pub deliveries: Vec<CarriedDelivery>,
    pub receipts: Vec<ReceiptRow>,
    pub signals: Vec<SignalRow>,
    pub timeline: Vec<TimelineRow>,
    pub last_error: Option<String>,
}

/// A task's log is not carried, so a receiver that is behind gets a snapshot from the copy.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct CarriedDelivery {
    /// As JSON.
    pub config_id: String,
    pub agent: String,
    /// The last version that the receiver has. `None` if it has heard everything.
    pub behind_at: Option<i64>,
    /// The failures after which it was given up, or zero.
    pub given_up_after: i64,
    pub trouble: DeliveryTrouble,
    pub is_finished: bool,
}

impl Belongings {
    /// About how many bytes its large parts take.
    pub fn len(&self) -> usize {
        let small_rows = self.deliveries.len() + self.receipts.len() + self.timeline.len();
        let signals: usize = self.signals.iter().map(SignalRow::len).sum();
        self.job.as_ref().map_or(0, |job| job.len()) + signals + 256 * small_rows
    }

    /// Adds it to the write that restores its task as `row`. A task that is replaced keeps its own
    /// timeline.
    pub(super) fn restore(
        &self,
        row: &mut TaskRow,
        related: &mut Related,
        is_new: bool,
        now: i64,
    ) -> Result<()> {
        if let Some(job) = &self.job {
            related.run = Some(RunEdit::Restore(restored_job(job, row)?));
        }
        if self.job.is_some() || !self.deliveries.is_empty() {
            row.events_from = Some(row.version + 1);
        }
        if !self.deliveries.is_empty() || !self.receipts.is_empty() {
            let deliveries =
                self.deliveries.iter().map(|it| it.restored(row, now / 1_000_000)).collect();
            related.restored =
                Some(Box::new(RestoredRows { deliveries, receipts: self.receipts.clone() }));
        }
        // A run must find the signals that its own checkpoint knew, and no others.
        if !self.signals.is_empty() || !is_new && self.job.is_some() {
            related.signal = Some(SignalEdit::Replace { rows: self.signals.clone() });
        }
        if self.last_error.is_some() {
            related.last_error = Some(self.last_error.clone());
        }
        if is_new {
            related.timeline.clone_from(&self.timeline);
        }
        Ok(())
    }
}

/// No replica holds a run in the copy. One that can be resumed is queued, or sleeps on. Any other is as if its replica
/// had died, so a server closes or fails it, and announces that.
fn restored_job(job: &WholeJob, task: &mut TaskRow) -> Result<Box<WholeJob>> {
    let (mut job, is_open) = (Box::new(job.clone()), job.row.state.is_open());
    let run = RunRow { seat: None, run_at_ms: None, ..job.row.clone() };
    job.row = match run.state {
        _ if !is_open => RunRow { replica_id: None, has_asked: false, holds_context: false, ..run },
        JobState::Sleeping if run.is_resumable && !run.has_asked => {
            let run_at_ms = job.row.run_at_ms.or(run.signal.is_none().then_some(0));
            RunRow { state: JobState::Sleeping, run_at_ms, ..run.queued() }
        }
        state if run.is_resumable && !run.has_asked => {
            let attempt = run.attempt.saturating_add(i64::from(state == JobState::Running));
            RunRow { attempt, ..run.queued() }
        }
        _ => RunRow { state: JobState::Running, replica_id: Some(NO_REPLICA), ..run },
    };
    if job.row.state == JobState::Stopped {
        (job.deadline_ms, job.headers) = (None, None);
    }
    // A run rewinds to `checkpoint_task` unless its checkpoint is at the task's present version.
    let checkpoint_version = task.version - i64::from(job.checkpoint_task.is_some());
    job.checkpoint_version = job.row.is_resumable.then_some(checkpoint_version);
    // See `TaskRow::is_leased_by_import`.
    task.lease_token = (is_open && task.ended_at.is_none()).then_some(task.write_id);
    match job.row.check_against(task) {
        Ok(()) if !job.row.is_resumable || !is_open || job.request.is_some() => Ok(job),
        _ => Err(Error::Invalid("its run lacks its request, or does not fit its state".to_owned())),
    }
}

impl CarriedDelivery {
    fn restored(&self, task: &TaskRow, now_ms: i64) -> DeliveryRow {
        // The outbox must follow an open turn's log from the start, since its chunks wake nothing.
        let is_due =
            self.given_up_after == 0 && (self.behind_at.is_some() || task.lease_token.is_some());
        let (sent_version, sent_write_id) = match self.behind_at {
            Some(version) => (version.min(task.version - 1), 0),
            None => (task.version, task.write_id),
        };
        DeliveryRow {
            task_id: task.id.clone(),
            config_id: self.config_id.clone(),
            agent: self.agent.clone(),
            sent_version,
            sent_write_id,
            due_ms: is_due.then_some(now_ms),
            owed_since_ms: self.behind_at.map(|_| now_ms),
            tries: self.given_up_after,
            trouble: self.trouble.clone(),
            is_finished: self.is_finished,
            ..DeliveryRow::default()
        }
    }
}
