//! Writes tasks inside a transaction of the caller's. Such a write does not go through a lane, so
//! it is neither batched nor retried after an outage.

use std::slice;

use super::{COUNT_SHARDS, Writer, capacity, under_lock};
use crate::db::queries::tasks;
use crate::db::{Apply, Session};
use crate::engine::clock::random_id;
use crate::error::{Error, Result};
use crate::model::limits::is_key;
use crate::model::plan::Rules;
use crate::model::row::TaskRow;
use crate::model::write::{Outcome, Write};

/// A missing task has no row to lock, so someone else can create it first. The write is then planned
/// again.
const TRIES: usize = 3;

impl Writer {
    /// Locks the task, plans `write` and applies it. The caller commits.
    pub async fn apply_on(&self, mut connection: &mut dyn Apply, write: &Write) -> Result<Outcome> {
        if !is_key(&write.id) {
            return self.rehearse(write);
        }
        // Lanes seldom write to these shards of the counts, so a snapshot transaction meets no conflict.
        let shard =
            connection.dialect().pick(0, COUNT_SHARDS + random_id().rem_euclid(COUNT_SHARDS));
        let rules = Rules { shard, ..self.lanes[0].1 };
        for _ in 0..TRIES {
            let mut rows = tasks::lock(&mut *connection, slice::from_ref(&write.id)).await?;
            let row = rows.remove(&write.id).transpose()?;
            let plan = under_lock::plan(&mut connection, write, row, None, rules).await?;
            if let Some(max_tasks) = rules.max_tasks
                && capacity::counts_toward_cap(write, &plan)
                && capacity::Counts::read(&mut *connection).await?.open as u64 >= max_tasks
            {
                return Err(Error::Capacity { max_tasks });
            }
            match &plan.mutation {
                Some(mutation) if !connection.apply(&[mutation]).await?.is_empty() => {}
                _ => return Ok(plan.outcome),
            }
        }
        Err(Error::AlreadyExists { id: write.id.clone() })
    }

    /// Applies writes to tasks that the transaction has locked, each with its row, as one batch.
    pub async fn apply_locked(
        &self,
        session: &mut Session,
        writes: &[(&Write, &TaskRow)],
    ) -> Result<Vec<Outcome>> {
        let mut plans = Vec::new();
        for (write, row) in writes {
            let row = Some(TaskRow::clone(row));
            plans.push(under_lock::plan(session, write, row, None, self.lanes[0].1).await?);
        }
        let mut batch = Vec::from_iter(plans.iter().filter_map(|plan| plan.mutation.as_ref()));
        batch.sort_unstable_by_key(|mutation| mutation.id());
        if !batch.is_empty() {
            session.apply(&batch).await?;
        }
        Ok(plans.into_iter().map(|plan| plan.outcome).collect())
    }

    /// Call it once that transaction has committed, so that this process's watchers hear at once.
    pub fn publish(&self, write: &Write, outcome: &Outcome) {
        self.shared.publish(write, outcome);
    }
}
