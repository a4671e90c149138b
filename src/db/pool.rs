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
    /// Ordinary work queues here first, so that hardly any of it is ahead of urgent work at `permits`.
    line: Arc<Semaphore>,
    /// Pools may share it.
    pub idle: Arc<IdleSet>,
}

/// The right to hold one connection.
pub(crate) struct PoolPermit {
    _connection: OwnedSemaphorePermit,
    _line: Option<OwnedSemaphorePermit>,
}

impl Pool {
    pub fn new(size: usize, idle: Arc<IdleSet>) -> Arc<Self> {
        let [permits, line] = [size; 2].map(|size| Arc::new(Semaphore::new(size)));
        Arc::new(Self { size, permits, line, idle })
    }

    /// Waits for a permit, first come first served.
    pub async fn take_permit(&self) -> Result<PoolPermit> {
        let _line = Some(acquire(&self.line).await?);
        Ok(PoolPermit { _connection: acquire(&self.permits).await?, _line })
    }

    /// Takes one of the next permits that are free, however much ordinary work waits.
    pub async fn take_urgent_permit(&self) -> Result<PoolPermit> {
        Ok(PoolPermit { _connection: acquire(&self.permits).await?, _line: None })
    }

    pub fn in_use(&self) -> usize {
        self.size - self.permits.available_permits()
    }

    pub fn is_closed(&self) -> bool {
        self.permits.is_closed()
    }

    /// Waits for the connections in use, then closes them all.
    pub async fn close(&self) {
        let line = self.line.acquire_many(self.size as u32).await;
        let all = self.permits.acquire_many(self.size as u32).await;
        self.permits.close();
        drop((line, all));
        for idle in self.idle.take_all() {
            idle.connection.close().await;
        }
    }
}

async fn acquire(semaphore: &Arc<Semaphore>) -> Result<OwnedSemaphorePermit> {
    semaphore.clone().acquire_owned().await.map_err(|_| Error::Closed)
}
