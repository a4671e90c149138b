//! Writes a task inside the application's own transaction. Such a write does not go through a lane, so
//! it is neither batched nor retried after an outage.

use std::slice;

use super::{COUNT_SHARDS, Writer, capacity, under_lock};
use crate::db::Apply;
use crate::db::queries::tasks;
use crate::engine::clock::random_id;
use crate::error::{Error, Result};
use crate::model::limits::is_key;
use crate::model::plan::Rules;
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
        // The transaction keeps its row of the counts locked for as long as it lasts. So it uses rows
        // that no lane does.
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

    /// Call it once that transaction has committed, so that this process's watchers hear at once.
    pub fn publish(&self, write: &Write, outcome: &Outcome) {
        self.shared.publish(write, outcome);
    }
}
