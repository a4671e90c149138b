//! Enforces the cap on the number of tasks, by deleting those that ended longest ago.
//!
//! With a cap, every commit that creates a task holds one lock that all processes share.

use super::queued::{QueuedWrite, Stage};
use crate::db::queries::{counts, retention};
use crate::db::{Fetch, Session};
use crate::error::{Error, Result};
use crate::model::mutation::Mutation;
use crate::model::plan::Plan;
use crate::model::scope::Among;
use crate::model::state::state_named;
use crate::model::write::{Op, Write};

/// If the store is already above its cap, each commit deletes up to this many more than it needs to.
const MAX_EXTRA_EVICTIONS: i64 = 256;

/// This many more ended tasks are read than are needed, in case some are damaged.
const SPARE_VICTIMS: i64 = 8;

pub(super) fn may_create(write: &Write) -> bool {
    match &write.op {
        Op::Accept(accept) => accept.new_context.is_some(),
        op => matches!(op, Op::Create(_) | Op::Put(_)),
    }
}

pub(super) fn counts_toward_cap(write: &Write, plan: &Plan) -> bool {
    may_create(write) && matches!(plan.mutation, Some(Mutation::Insert { .. }))
}

pub(super) struct Counts {
    pub total: i64,
    pub open: i64,
}

impl Counts {
    pub async fn read(db: impl Fetch) -> Result<Self> {
        let counts = counts::by_state(db, &Among::Any).await?;
        let is_open = |state: &str| !state_named(state).is_some_and(|state| state.is_terminal());
        let open = counts.iter().filter(|(state, _)| is_open(state)).map(|(_, n)| n).sum();
        Ok(Self { total: counts.values().sum(), open })
    }
}

/// Returns the deletes that make room for the batch's new tasks. A create is refused if open tasks
/// fill the cap. It is tried again later if the tasks that could go are locked by others.
pub(super) async fn make_room(
    session: &mut Session,
    writes: &mut [QueuedWrite],
    max_tasks: u64,
) -> Result<Vec<Mutation>> {
    let cap = i64::try_from(max_tasks).unwrap_or(i64::MAX);
    let Counts { mut total, mut open } = Counts::read(&mut *session).await?;
    let batch_size = writes.len() as i64;
    if total + batch_size <= cap {
        return Ok(Vec::new());
    }

    let wanted = batch_size + SPARE_VICTIMS + (total - cap).clamp(0, MAX_EXTRA_EVICTIONS);
    let ended = retention::lock_earliest_ended(&mut *session, wanted).await?;
    if (ended.len() as i64) < wanted {
        // An ended task is kept while it owes a webhook. Such tasks do not count against the cap, or a
        // receiver that is down would stop all new tasks.
        total -= retention::count_owed(session).await? as i64;
    }
    // A damaged row is skipped, since it must not stop every create. `verify` reports it.
    let ended = ended.into_iter().flatten();
    let ended =
        Vec::from_iter(ended.filter(|row| writes.iter().all(|queued| queued.write.id != row.id)));
    let mut victims = ended.into_iter().map(|before| Mutation::Delete { before });

    let (mut evictions, mut has_let_one_in) = (Vec::new(), false);
    for queued in writes {
        let Some(plan) = queued.plan().filter(|plan| counts_toward_cap(&queued.write, plan)) else {
            continue;
        };
        let stays_open = plan.outcome.row().is_some_and(|row| row.ended_at.is_none());
        if open >= cap {
            queued.stage = Stage::Refused(Error::Capacity { max_tasks });
            continue;
        } else if total < cap {
            total += 1;
        } else if let Some(victim) = victims.next() {
            evictions.push(victim);
        } else {
            (queued.stage, queued.not_before) = (Stage::Unplanned, Some(queued.backoff.next()));
            continue;
        }
        open += i64::from(stays_open);
        has_let_one_in = true;
    }
    if has_let_one_in {
        evictions.extend(victims.take((total - cap).max(0) as usize));
    }
    Ok(evictions)
}
