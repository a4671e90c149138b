//! Connections that are open and not in use, and those who wait for one.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::Backoff;
use super::driver::Connection;

/// A server that has refused a connection counts as crowded for this long.
const CROWDED_FOR: Duration = Duration::from_secs(60);

/// How long a spare connection stays open, on a server with room and on a crowded one.
const LONGEST_IDLE: Duration = Duration::from_secs(60);
const LONGEST_IDLE_IN_A_CROWD: Duration = Duration::from_secs(2);

pub(super) struct Idle {
    pub connection: Box<dyn Connection>,
    pub since: Instant,
}

#[derive(Default)]
pub(super) struct IdleSet(Mutex<IdleState>);

#[derive(Default)]
struct IdleState {
    /// The one used last is last.
    idle: Vec<Idle>,
    waiters: VecDeque<oneshot::Sender<Idle>>,
    refused_at: Option<Instant>,
    /// Set from a refusal until a connection is accepted.
    next_try: Option<(Instant, Backoff)>,
}

impl IdleSet {
    pub fn len(&self) -> usize {
        self.0.lock().idle.len()
    }

    pub fn pop(&self) -> Option<Idle> {
        self.0.lock().idle.pop()
    }

    pub fn take_all(&self) -> Vec<Idle> {
        std::mem::take(&mut self.0.lock().idle)
    }

    /// The connection goes to whoever has waited longest.
    pub fn give_back(&self, connection: Box<dyn Connection>) {
        let (mut state, mut idle) = (self.0.lock(), Idle { connection, since: Instant::now() });
        while let Some(waiter) = state.waiters.pop_front() {
            match waiter.send(idle) {
                Ok(()) => return,
                Err(unwanted) => idle = unwanted,
            }
        }
        state.idle.push(idle);
    }

    pub async fn wait(&self, deadline: Instant) -> Option<Idle> {
        let (waiter, mut given) = oneshot::channel();
        {
            let mut state = self.0.lock();
            if let Some(idle) = state.idle.pop() {
                return Some(idle);
            }
            state.waiters.retain(|waiter| !waiter.is_closed());
            state.waiters.push_back(waiter);
        }
        if let Ok(idle) = tokio::time::timeout_at(deadline, &mut given).await {
            return idle.ok();
        }
        given.close();
        given.try_recv().ok()
    }

    /// After a refusal, one caller at a time may ask the server again. The others learn when.
    pub fn may_connect(&self) -> Result<(), Instant> {
        match &mut self.0.lock().next_try {
            Some((at, _)) if *at > Instant::now() => return Err(*at),
            Some((at, backoff)) => *at = backoff.next(),
            None => {}
        }
        Ok(())
    }

    pub fn note_accepted(&self) {
        self.0.lock().next_try = None;
    }

    /// Returns when the server may be asked again.
    pub fn note_refused(&self) -> Instant {
        let (mut state, now) = (self.0.lock(), Instant::now());
        state.refused_at = Some(now);
        let (at, backoff) = state.next_try.get_or_insert_with(|| (now, Backoff::default()));
        *at = backoff.next();
        *at
    }

    pub fn is_crowded(&self) -> bool {
        self.0.lock().refused_at.is_some_and(|at| at.elapsed() < CROWDED_FOR)
    }

    /// Those that other clients could use. The last one stays, since it might not be had again.
    pub fn take_spare(&self) -> Vec<Idle> {
        let limit = if self.is_crowded() { LONGEST_IDLE_IN_A_CROWD } else { LONGEST_IDLE };
        let idle = &mut self.0.lock().idle;
        let old = idle.iter().take_while(|idle| idle.since.elapsed() >= limit).count();
        idle.drain(..old.min(idle.len().saturating_sub(1))).collect()
    }
}
