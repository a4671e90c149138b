//! Turns a task's log into the payloads that one receiver is sent: single events, merged chunks, or a
//! snapshot in place of all that it lacks.

use std::time::Duration;

use a2a::{StreamResponse, TaskStatus};

use super::merge::MergedChunks;
use crate::Result;
use crate::engine::follower::Follower;
use crate::model::event::{status_of, status_update};
use crate::model::log::{Entry, Position};
use crate::model::offer::{Offer, OfferKind};
use crate::model::row::TaskRow;

/// A receiver gets a snapshot if it would take longer than this to catch up, at its pace so far.
const LONGEST_CATCH_UP: Duration = Duration::from_secs(60);
const SENDS_TO_JUDGE_PACE: u32 = 4;

/// It also gets one if it comes back from a failure more than this many requests behind.
const MOST_REQUESTS_AFTER_FAILURE: i64 = 500;

pub(super) struct WebhookPayload {
    pub event: StreamResponse,
    /// Of the last event that it stands for.
    pub position: Position,
    pub form: Form,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    /// As the log gave it, which may be a snapshot where the log has a gap.
    Single,
    Merged,
    /// A snapshot that was chosen, though the events may still be there.
    Snapshot,
}

pub(super) struct Payloads {
    pub follower: Follower,
    pub pace: Pace,
    /// The entry that was read to see whether it could be merged, and could not.
    left_over: Option<Entry>,
    /// It is there under the option `status_only`.
    filter: Option<StatusFilter>,
}

impl Payloads {
    pub fn new(follower: Follower, status_only: bool, has_failed: bool) -> Self {
        let (pace, filter) =
            (Pace { has_failed, ..Pace::default() }, status_only.then(StatusFilter::default));
        Self { follower, pace, left_over: None, filter }
    }

    /// The next entry of the log, with no event if there is nothing to send for it.
    pub async fn next_entry(&mut self) -> Result<Option<Entry>> {
        if self.left_over.is_some() {
            return Ok(self.left_over.take());
        }
        let mut entry = self.follower.try_next().await?;
        if let Some((entry, filter)) = entry.as_mut().zip(self.filter.as_mut()) {
            entry.event = entry.event.take().and_then(|event| filter.apply(event));
        }
        Ok(entry)
    }

    /// The payload that begins with the entry just taken.
    ///
    /// `offer` is what the receiver may have already. With `has_gaps`, it lacks payloads that were skipped,
    /// and a snapshot in place of the ending is the last chance to fill them in.
    pub async fn starting_with(
        &mut self,
        event: StreamResponse,
        position: Position,
        offer: Option<Offer>,
        has_gaps: bool,
        task: &TaskRow,
    ) -> Result<WebhookPayload> {
        let (mut payload, kind) =
            (WebhookPayload { event, position, form: Form::Single }, offer.map(|it| it.kind));
        if self.filter.is_some() || kind == Some(OfferKind::Singly) {
            return Ok(payload);
        }
        self.merge_into(&mut payload, offer.map_or(i64::MAX, |it| it.version)).await?;
        let needs_snapshot = match kind {
            Some(OfferKind::Exact) => false,
            Some(OfferKind::Snapshot) => true,
            Some(OfferKind::Unknown) if payload.form == Form::Merged => true,
            _ if has_gaps && payload.is_ending(task) => true,
            _ => {
                let versions_each = payload.position.version - position.version + 1;
                self.pace.needs_snapshot((task.version - position.version) / versions_each)
            }
        };
        if needs_snapshot {
            self.left_over = None;
            let (task, position) = self.follower.skip_to_snapshot().await?;
            payload = WebhookPayload {
                event: StreamResponse::Task(task),
                position,
                form: Form::Snapshot,
            };
        }
        Ok(payload)
    }

    /// Adds the chunks that are waiting, up to `last_version`. It never waits for more.
    async fn merge_into(&mut self, payload: &mut WebhookPayload, last_version: i64) -> Result<()> {
        let Some(mut merged) = MergedChunks::starting_with(&mut payload.event) else {
            return Ok(());
        };
        while payload.position.version < last_version
            && let Some(mut next) = self.follower.try_next().await?
        {
            if !next.event.as_mut().map_or(Ok(false), |event| merged.take(event))? {
                self.left_over = Some(next);
                break;
            }
            (payload.position, payload.form) = (next.position, Form::Merged);
        }
        Ok(())
    }
}

impl WebhookPayload {
    /// A bare reply that completed its task is the ending too, though it holds no status.
    pub fn is_ending(&self, task: &TaskRow) -> bool {
        match &self.event {
            StreamResponse::Message(_) => {
                task.state.is_terminal() && task.version == self.position.version
            }
            event => status_of(event).is_some_and(|status| status.state.is_terminal()),
        }
    }

    /// What to try when the receiver refuses this: first its status, and then its state alone.
    pub fn cut_down(&self, task: &TaskRow) -> Option<Self> {
        let status = match &self.event {
            StreamResponse::Task(snapshot) => snapshot.status.clone(),
            StreamResponse::StatusUpdate(it) => TaskStatus { message: None, ..it.status.clone() },
            _ if self.is_ending(task) => {
                TaskStatus { state: task.state.clone(), message: None, timestamp: None }
            }
            _ => return None,
        };
        let event = status_update(&task.id, &task.context_id, &status);
        (event != self.event).then_some(Self { event, position: self.position, form: Form::Single })
    }
}

/// How fast a receiver has answered under one claim.
#[derive(Default)]
pub(super) struct Pace {
    /// Whether its last request failed, before this claim.
    has_failed: bool,
    sends: u32,
    spent: Duration,
}

impl Pace {
    pub fn note_send(&mut self, took: Duration) {
        (self.sends, self.spent) = (self.sends.saturating_add(1), self.spent + took);
    }

    /// Whether to send a snapshot to a receiver that is this many requests behind.
    fn needs_snapshot(&self, requests: i64) -> bool {
        match self.sends {
            // The first request repeats the one that failed.
            0..=1 => self.has_failed && requests > MOST_REQUESTS_AFTER_FAILURE,
            2..SENDS_TO_JUDGE_PACE => false,
            sends => (self.spent / sends).mul_f64((requests - 1).max(0) as f64) > LONGEST_CATCH_UP,
        }
    }
}

/// Applies the option `status_only` to one delivery's events.
#[derive(Default)]
struct StatusFilter {
    last_status: Option<TaskStatus>,
}

impl StatusFilter {
    /// What to send for `event`. A snapshot becomes a status update, unless its status was just sent.
    fn apply(&mut self, event: StreamResponse) -> Option<StreamResponse> {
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
        for (sends, each_ms, requests, has_failed, expected) in [
            (0, 0, 100_000, false, false),
            (0, 0, 500, true, false),
            (0, 0, 501, true, true),
            (1, 0, 501, true, true),
            (3, 30_000, 100_000, true, false),
            (4, 1000, 61, false, false),
            (4, 1000, 62, false, true),
            (4, 120_000, 1, false, false),
        ] {
            let mut pace = Pace { has_failed, ..Pace::default() };
            (0..sends).for_each(|_| pace.note_send(Duration::from_millis(each_ms)));
            let case = format!("{sends} sends of {each_ms} ms, {requests} behind");
            assert_eq!(pace.needs_snapshot(requests), expected, "{case}");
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
