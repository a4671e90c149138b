//! One commit. If every write in it came with a plan, that is all that is sent. Otherwise the tasks
//! are locked and read first, and the writes planned against what is there.

use std::mem;
use std::sync::Arc;

use super::job::{Job, Stage};
use super::{capacity, locked};
use crate::db::queries::{retention, tasks};
use crate::db::{Apply, AttemptTimeout, Begin, Database, Session};
use crate::error::{DatabaseError, Error, Fault, Result};
use crate::model::mutation::Mutation;
use crate::model::plan::{Plan, Rules};
use crate::model::row::TaskRow;

/// A batch stops growing at this size.
pub(super) const BATCH_BYTES: usize = 8 << 20;

/// Afterwards each job is refused, or has a plan that is committed, or is unplanned and must go
/// again. Returns the ids of the tasks that were evicted to make room.
pub(super) async fn commit(
    db: &Arc<Database>,
    jobs: &mut [Job],
    rules: Rules,
    attempt_timeout: &AttemptTimeout,
) -> Result<Vec<String>> {
    let mut session = db.writer().await?.with_timeout(attempt_timeout);
    if jobs.iter().all(|job| job.plan().is_some()) {
        session.check_if_idle().await?;
        send(&mut session, jobs, &[]).await?;
        return Ok(Vec::new());
    }
    let committed = commit_locked(&mut session, jobs, rules).await;
    if committed.is_err() {
        session.rollback().await;
    }
    committed
}

async fn commit_locked(
    session: &mut Session,
    jobs: &mut [Job],
    rules: Rules,
) -> Result<Vec<String>> {
    session.begin(Begin::Write).await?;
    let max_tasks =
        rules.max_tasks.filter(|_| jobs.iter().any(|job| capacity::may_create(&job.write)));
    if max_tasks.is_some() {
        retention::lock_cap(&mut *session).await?;
    }
    let ids: Vec<_> = jobs.iter().map(|job| job.write.id.clone()).collect();
    let mut rows = tasks::lock(&mut *session, &ids).await?;

    let mut bytes = 0;
    for job in jobs.iter_mut() {
        let earlier = mem::take(&mut job.stage);
        if bytes >= BATCH_BYTES {
            continue;
        }
        let decided = match rows.remove(&job.write.id).transpose() {
            Ok(row) => decide(session, job, row, earlier, rules).await,
            Err(corrupt) => Err(corrupt),
        };
        job.stage = match decided {
            Ok(plan) => Stage::Planned(Box::new(plan)),
            Err(error) if error.cause().is_some() || matches!(error, Error::Closed) => {
                return Err(error);
            }
            Err(refusal) => Stage::Refused(refusal),
        };
        bytes += job.plan().map_or(0, |_| job.bytes_to_send());
    }
    let evictions = match max_tasks {
        Some(max_tasks) => capacity::make_room(session, jobs, max_tasks).await?,
        None => Vec::new(),
    };
    send(session, jobs, &evictions).await?;
    session.commit().await?;
    // A write that an earlier try turns out to have committed has only been seen on this server.
    if jobs.iter().any(|job| job.in_doubt.is_some()) {
        session.await_standbys().await?;
    }
    Ok(evictions.iter().map(|eviction| eviction.id().to_owned()).collect())
}

async fn decide(
    session: &mut Session,
    job: &mut Job,
    row: Option<TaskRow>,
    earlier: Stage,
    rules: Rules,
) -> Result<Plan> {
    if let Some(Plan { mutation: Some(sent), outcome }) = job.in_doubt.as_deref() {
        match locked::was_committed(session, &job.write, sent, row.as_ref()).await? {
            Some(true) => return Ok(Plan { mutation: None, outcome: outcome.clone() }),
            Some(false) => {}
            None => {
                let reason = "the connection was lost, and the task has since been rewritten";
                let cause = DatabaseError::new(Fault::Lost, reason);
                return Err(Error::OutcomeUnknown { id: job.write.id.clone(), cause });
            }
        }
    }
    let revision = |row: Option<&TaskRow>| row.map(|row| row.revision);
    let still_holds = |mutation: &Mutation| revision(mutation.before()) == revision(row.as_ref());
    match earlier {
        Stage::Planned(plan) if plan.mutation.as_ref().is_some_and(still_holds) => Ok(*plan),
        _ => locked::plan(session, &job.write, row, job.cached.as_ref(), rules).await,
    }
}

/// Applies the jobs' plans, and drops each plan that turns out stale.
async fn send(session: &mut Session, jobs: &mut [Job], evictions: &[Mutation]) -> Result<()> {
    jobs.iter_mut().filter(|job| job.plan().is_some()).for_each(Job::mark_sent);
    let mutations: Vec<_> = jobs.iter().filter_map(Job::mutation).chain(evictions).collect();
    if mutations.is_empty() {
        return Ok(());
    }
    let stale = session.apply(&mutations).await?;
    for job in jobs.iter_mut().filter(|job| stale.contains(&job.write.id)) {
        job.stage = Stage::Unplanned;
    }
    Ok(())
}
