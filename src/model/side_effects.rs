//! What a planned write does beside changing its task: it wakes deliveries, ends a wait for input, and
//! adds to the timeline.

use a2a::TaskState;

use super::delivery::{Announce, DeliveryEdit};
use super::event::status_of;
use super::log::Position;
use super::mutation::Mutation;
use super::plan::Plan;
use super::run::{JobState, RunEdit};
use super::state::{is_interrupted, state_name};
use super::timeline::{Cause, MAX_ENTRIES, TimelineRow};
use super::write::{Op, Write};

impl Plan {
    pub(super) fn announced(self, announce: &Announce) -> Self {
        let before = self.mutation.as_ref().and_then(Mutation::before);
        // A task that keeps no events has never had a delivery.
        let may_have_some = before.is_some_and(|row| row.events_from.is_some());
        let (after, has_ended) =
            (before.map(|row| row.position()), before.is_some_and(|row| row.ended_at.is_some()));
        self.amended(|row, related| {
            // The outbox follows a task only while its agent runs, and a claim makes no version.
            let is_claimed = related
                .run
                .as_ref()
                .and_then(RunEdit::row)
                .is_some_and(|run| run.state == JobState::Running);
            let may_have_configs = after.is_some() || related.push.is_some();
            let agent = match announce {
                Announce::Register(agent) if may_have_configs && !has_ended => Some(agent),
                _ => None,
            };
            let wake = match announce {
                Announce::Wake => may_have_some && (after != Some(row.position()) || is_claimed),
                Announce::Register(_) => may_have_some || agent.is_some(),
                Announce::Nothing => false,
            };
            if agent.is_some() {
                row.events_from.get_or_insert(row.version + 1);
            }
            let prune = may_have_some && related.push.is_some();
            let Position { version, write_id } = after.unwrap_or(row.position());
            let agent = agent.map(|agent| agent.to_string());
            related.deliveries =
                (wake || prune).then_some(DeliveryEdit { prune, agent, version, write_id, wake });
        })
    }

    /// A status that is set from outside a turn ends the task's wait for input, and its deadline.
    pub(super) fn ending_wait(self) -> Self {
        let before = self.mutation.as_ref().and_then(Mutation::before);
        let waiting = before.filter(|row| row.lease_token.is_none() && is_interrupted(&row.state));
        let Some(status) = waiting.map(|row| (row.state.clone(), row.status_time.clone())) else {
            return self;
        };
        self.amended(|row, related| {
            if (&row.state, &row.status_time) != (&status.0, &status.1) {
                related.run.get_or_insert(RunEdit::Delete);
            }
        })
    }

    pub(super) fn with_timeline(self, write: &Write) -> Self {
        let before = self.mutation.as_ref().and_then(Mutation::before).map(|row| row.state.clone());
        self.amended(|row, related| {
            let entry = |(state, cause): (&TaskState, Cause)| TimelineRow {
                at: write.now.max(row.updated_at),
                state: state_name(state).to_owned(),
                cause: cause.name().to_owned(),
                replica: write.replica.as_deref().map(String::from),
            };
            let steps = steps(&write.op, before.as_ref(), &row.state);
            related.timeline.extend(steps.into_iter().map(entry));
        })
    }
}

/// Each change of state, and each move of a turn even if it leaves the state alone.
fn steps<'a>(
    op: &'a Op,
    before: Option<&'a TaskState>,
    after: &'a TaskState,
) -> Vec<(&'a TaskState, Cause)> {
    let (cause, moves_turn) = match op {
        Op::Accept(_) => (Cause::Message, true),
        Op::Advance(progress) => (progress.cause.unwrap_or(Cause::Agent), progress.cause.is_some()),
        Op::Cancel(_) => (Cause::Cancel, false),
        Op::Fail { reason, .. } => (Cause::Handler(*reason), false),
        Op::Restore(restore) if restore.provenance.is_some() => (Cause::Import, false),
        _ => (Cause::Edit, false),
    };
    // One commit of a run can hold several statuses.
    let events = op.segment().into_iter().flat_map(|segment| &segment.events).flatten();
    let mut states = Vec::from_iter(events.filter_map(status_of).map(|status| &status.state));
    states.splice(..0, before);
    states.push(after);
    states.dedup();
    let changes = states.into_iter().skip(usize::from(before.is_some()));
    let mut steps = Vec::from_iter(changes.map(|state| (state, Cause::Agent)));
    if steps.pop().is_some() || moves_turn {
        steps.push((after, cause));
    }
    steps.drain(..steps.len().saturating_sub(MAX_ENTRIES as usize));
    steps
}
