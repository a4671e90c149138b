//! The leases that this replica holds, and how a run notices that it has lost its own.
//!
//! A lease is a random token in the task's row. Every write of a run checks that token, so a replica
//! that has lost the lease can write nothing more.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::db::Database;
use crate::db::queries::tasks;
use crate::engine::clock::random_id;
use crate::engine::feed::Watcher;
use crate::engine::mailbox::News;
use crate::{ConflictReason, Error};

/// A run that the database says is ours, and whose lease is not here, has no driver and is recovered.
pub(super) struct Leases {
    /// Each is a task's id and a token.
    held: Mutex<BTreeSet<(String, i64)>>,
    work: TaskTracker,
}

/// One lease. A shutdown waits until it is dropped.
pub(super) struct Lease {
    pub task_id: String,
    pub token: i64,
    leases: Arc<Leases>,
    _work: TaskTrackerToken,
}

impl Leases {
    pub fn new(work: TaskTracker) -> Arc<Self> {
        Arc::new(Self { held: Mutex::default(), work })
    }

    /// Makes a token for the task. Call it before the write that stores the token, so that the run
    /// is not recovered while that write's reply is late.
    pub fn reserve(self: &Arc<Self>, task_id: &str) -> Lease {
        let (task_id, token) = (task_id.to_owned(), random_id());
        self.held.lock().insert((task_id.clone(), token));
        Lease { task_id, token, leases: self.clone(), _work: self.work.token() }
    }

    pub fn holds(&self, task_id: &str, token: i64) -> bool {
        self.held.lock().contains(&(task_id.to_owned(), token))
    }

    pub fn holds_any(&self, task_id: &str) -> bool {
        let key = |token| (task_id.to_owned(), token);
        self.held.lock().range(key(i64::MIN)..=key(i64::MAX)).next().is_some()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.leases.held.lock().remove(&(std::mem::take(&mut self.task_id), self.token));
    }
}

/// Returns once the task no longer has this token: someone has ended, deleted or recovered it.
/// Without this, a run would find out only at its next write, and a silent agent makes none.
pub(super) async fn until_lost(
    db: &Arc<Database>,
    mut watcher: Watcher,
    id: &str,
    token: i64,
) -> Error {
    loop {
        match watcher.take() {
            Err(error) => return error,
            Ok(None) => watcher.arrival().await,
            // A hint may be from before the lease was taken, so the row itself is read to be sure.
            Ok(Some(News::Hint(hint))) if hint.is_none_or(|it| it.lease_token != Some(token)) => {
                loop {
                    match Box::pin(tasks::row(db, id)).await {
                        Ok(Some(row)) if row.lease_token == Some(token) => break,
                        Ok(_) => return lease_lost(id),
                        Err(error) if error.is_transient() => {}
                        Err(error) => return error,
                    }
                }
            }
            Ok(Some(_)) => {}
        }
    }
}

pub(super) fn lease_lost(id: &str) -> Error {
    Error::conflict(id, ConflictReason::LeaseLost)
}
