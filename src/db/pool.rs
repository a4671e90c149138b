//! A limit on how many connections one kind of work has in use.
//!
//! sqlx's pool pings each connection as it comes back. That is a round trip for every statement,
//! and on a hung connection the ping keeps its permit for good.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::idle::IdleSet;
use crate::error::{Error, Result};

pub(super) struct Pool {
    size: usize,
    permits: Arc<Semaphore>,
    /// Pools may share it.
    pub idle: Arc<IdleSet>,
}

/// The right to hold one connection.
pub(crate) type PoolPermit = OwnedSemaphorePermit;

impl Pool {
    pub fn new(size: usize, idle: Arc<IdleSet>) -> Arc<Self> {
        Arc::new(Self { size, permits: Arc::new(Semaphore::new(size)), idle })
    }

    /// Waits for a permit, first come first served.
    pub async fn take_permit(&self) -> Result<PoolPermit> {
        self.permits.clone().acquire_owned().await.map_err(|_| Error::Closed)
    }

    pub fn in_use(&self) -> usize {
        self.size - self.permits.available_permits()
    }

    pub fn is_closed(&self) -> bool {
        self.permits.is_closed()
    }

    /// Waits for the connections in use, then closes them all.
    pub async fn close(&self) {
        let all = self.permits.acquire_many(self.size as u32).await;
        self.permits.close();
        drop(all);
        for idle in self.idle.take_all() {
            idle.connection.close().await;
        }
    }
}
