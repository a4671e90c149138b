//! Commits one batch of writes.
//!
//! If every write came with a plan, the plans are sent as they are. Otherwise the batch's tasks are
//! first locked and read, and the writes are planned from what is there.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::queued::{QueuedWrite, Stage};
use super::{capacity, under_lock};
use crate::db::queries::{retention, tasks};
use crate::db::{Apply, AttemptTimeout, Begin, Database, Session};
use crate::error::{DatabaseError, Error, Fault, Result};
use crate::model::mutation::Mutation;
use crate::model::plan::{Plan, Rules};
use crate::model::row::TaskRow;

/// A batch stops growing at this size.
pub(super) const BATCH_BYTES: usize = 8 << 20;

/// On success, each write's stage says what became of it: a planned one is committed, and an unplanned
/// one must be tried again. Returns the ids of the tasks that were deleted to keep within the cap.
pub(super) async fn commit(
    db: &Arc<Database>,
    writes: &mut [QueuedWrite],
    rules: Rules,
    attempt_timeout: &AttemptTimeout,
    lock_wait: Duration,
) -> Result<Vec<String>> {
    let mut session = db.writer().await?.with_timeout(attempt_timeout).with_lock_wait(lock_wait);
    if writes.iter().all(|queued| queued.plan().is_some() && !queued.has_met_lock) {
        session.check_if_idle().await?;
        send(&mut session, writes, &[]).await?;
        return Ok(Vec::new());
    }
    let committed = commit_locked(&mut session, writes, rules).await;
    if committed.is_err() {
        session.rollback().await;
    }
    committed
}

async fn commit_locked(
    session: &mut Session,
    writes: &mut [QueuedWrite],
    rules: Rules,
) -> Result<Vec<String>> {
    session.begin(Begin::Write).await?;
    let max_tasks =
        rules.max_tasks.filter(|_| writes.iter().any(|queued| capacity::may_create(&queued.write)));
    if max_tasks.is_some() {
        retention::lock_cap(&mut *session).await?;
    }
    let ids: Vec<_> = writes.iter().map(|queued| queued.write.id.clone()).collect();
    let (mut rows, blocked) = match writes.iter().any(|queued| queued.has_met_lock) {
        true => tasks::lock_free(&mut *session, &ids).await?,
        false => (tasks::lock(&mut *session, &ids).await?, Vec::new()),
    };

    let mut bytes = 0;
    for queued in writes.iter_mut() {
        let earlier = mem::take(&mut queued.stage);
        if blocked.contains(&queued.write.id) {
            queued.step_aside();
            continue;
        } else if bytes >= BATCH_BYTES {
            continue;
        }
        let decided = match rows.remove(&queued.write.id).transpose() {
            Ok(row) => decide(session, queued, row, earlier, rules).await,
            Err(corrupt) => Err(corrupt),
        };
        queued.stage = match decided {
            Ok(plan) => Stage::Planned(Box::new(plan)),
            Err(error) if error.cause().is_some() || matches!(error, Error::Closed) => {
                return Err(error);
            }
            Err(refusal) => Stage::Refused(refusal),
        };
        bytes += queued.plan().map_or(0, |_| queued.bytes_to_send());
    }
    let evictions = match max_tasks {
        Some(max_tasks) => capacity::make_room(session, writes, max_tasks).await?,
        None => Vec::new(),
    };
    send(session, writes, &evictions).await?;
    session.commit().await?;
    // If an earlier try turns out to have committed, we have yet to hear that the standbys have it.
    if writes.iter().any(|queued| queued.in_doubt.is_some()) {
        session.await_standbys().await?;
    }
    Ok(evictions.iter().map(|eviction| eviction.id().to_owned()).collect())
}

/// The plan for one write, now that its task is locked. It first settles whether a try whose reply was
/// lost has committed, so that no write is applied twice.
async fn decide(
    session: &mut Session,
    queued: &mut QueuedWrite,
    row: Option<TaskRow>,
    earlier: Stage,
    rules: Rules,
) -> Result<Plan> {
    if let Some(Plan { mutation: Some(sent), outcome }) = queued.in_doubt.as_deref() {
        match under_lock::was_committed(session, &queued.write, sent, row.as_ref()).await? {
            Some(true) => return Ok(Plan { mutation: None, outcome: outcome.clone() }),
            Some(false) => {}
            None => {
                let reason = "the connection was lost, and the task has since been rewritten";
                let cause = DatabaseError::new(Fault::Lost, reason);
                return Err(Error::OutcomeUnknown { id: queued.write.id.clone(), cause });
            }
        }
    }
    let revision = |row: Option<&TaskRow>| row.map(|row| row.revision);
    let still_holds = |mutation: &Mutation| revision(mutation.before()) == revision(row.as_ref());
    match earlier {
        Stage::Planned(plan) if plan.mutation.as_ref().is_some_and(still_holds) => Ok(*plan),
        _ => under_lock::plan(session, &queued.write, row, queued.cached.as_ref(), rules).await,
    }
}

/// Applies the plans. One whose task has changed since it was made does nothing, and is dropped.
async fn send(
    session: &mut Session,
    writes: &mut [QueuedWrite],
    evictions: &[Mutation],
) -> Result<()> {
    writes.iter_mut().filter(|queued| queued.plan().is_some()).for_each(QueuedWrite::mark_sent);
    let mutations: Vec<_> =
        writes.iter().filter_map(QueuedWrite::mutation).chain(evictions).collect();
    if mutations.is_empty() {
        return Ok(());
    }
    let stale = session.apply(&mutations).await?;
    for queued in writes.iter_mut().filter(|queued| stale.contains(&queued.write.id)) {
        queued.stage = Stage::Unplanned;
    }
    Ok(())
}
