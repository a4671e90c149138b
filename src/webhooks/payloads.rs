//! Decides which of a task's events a receiver is sent, and when a snapshot replaces those it lacks.

use std::time::Duration;

use a2a::{StreamResponse, TaskStatus};

use crate::model::event::{status_of, status_update};

/// A receiver gets a snapshot if it would take longer than this to catch up, at its pace so far.
const LONGEST_CATCH_UP: Duration = Duration::from_secs(60);
const SENDS_TO_JUDGE_PACE: u32 = 4;

/// It also gets one if it comes back from a failure more than this many versions behind.
const MOST_VERSIONS_AFTER_FAILURE: i64 = 500;

/// How fast a receiver has answered under one claim.
#[derive(Default)]
pub(super) struct Pace {
    sends: u32,
    spent: Duration,
}

impl Pace {
    pub fn note_send(&mut self, took: Duration) {
        (self.sends, self.spent) = (self.sends.saturating_add(1), self.spent + took);
    }

    /// Whether to send a snapshot to a receiver that is this many versions behind.
    pub fn needs_snapshot(&self, versions: i64, has_failed: bool) -> bool {
        match self.sends {
            0 => has_failed && versions > MOST_VERSIONS_AFTER_FAILURE,
            1..SENDS_TO_JUDGE_PACE => false,
            sends => (self.spent / sends).mul_f64((versions - 1).max(0) as f64) > LONGEST_CATCH_UP,
        }
    }
}

/// Applies the option `status_only` to one delivery's events.
#[derive(Default)]
pub(super) struct StatusFilter {
    last_status: Option<TaskStatus>,
}

impl StatusFilter {
    /// What to send for `event`. A snapshot becomes a status update, unless its status was just sent.
    pub fn apply(&mut self, event: StreamResponse) -> Option<StreamResponse> {
        if matches!(event, StreamResponse::Message(_)) {
            return Some(event);
        }
        let status = status_of(&event)?;
        let is_new = self.last_status.replace(status.clone()).as_ref() != Some(status);
        match event {
            StreamResponse::Task(task) => {
                is_new.then(|| status_update(&task.id, &task.context_id, &task.status))
            }
            event => Some(event),
        }
    }
}

#[cfg(test)]
mod tests {
    use a2a::TaskState::{Completed, Working};

    use super::*;
    use crate::model::tests::{chunk_event, message, status_event, task};

    #[test]
    fn a_receiver_gets_a_snapshot_when_it_is_slow_or_far_behind_after_a_failure() {
        for (sends, each_ms, versions, has_failed, expected) in [
            (0, 0, 100_000, false, false),
            (0, 0, 500, true, false),
            (0, 0, 501, true, true),
            (3, 30_000, 100_000, true, false),
            (4, 1000, 61, false, false),
            (4, 1000, 62, false, true),
            (4, 120_000, 1, false, false),
        ] {
            let mut pace = Pace::default();
            (0..sends).for_each(|_| pace.note_send(Duration::from_millis(each_ms)));
            let case = format!("{sends} sends of {each_ms} ms, {versions} behind");
            assert_eq!(pace.needs_snapshot(versions, has_failed), expected, "{case}");
        }
    }

    #[test]
    fn status_only_keeps_statuses_and_bare_messages() {
        let (mut filter, bare) = (StatusFilter::default(), StreamResponse::Message(message("m")));
        for (event, expected) in [
            (status_event(Working), Some(status_event(Working))),
            (chunk_event("x"), None),
            (StreamResponse::Task(task(Working)), None),
            (status_event(Working), Some(status_event(Working))),
            (bare.clone(), Some(bare)),
            (StreamResponse::Task(task(Completed)), Some(status_event(Completed))),
        ] {
            assert_eq!(filter.apply(event), expected);
        }
    }
}
