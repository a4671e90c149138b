//! The loops that a replica runs in the background. Each is a struct with its own loop, which
//! ends when its token is cancelled or the store is closed.
//!
//! ```text
//! heartbeat  shows that this replica is alive
//! rescuer    recovers the runs of dead replicas, and those that nobody would finish
//! claimer    wakes sleeping runs, and starts queued ones
//! deadlines  fails the tasks that no run watches, once their time is up
//! notifier   tells the agent of endings that no run has told it of
//! sweeper    deletes rows that are no longer needed
//! census     counts the queue for the metrics
//!
//! pace       how often they run, and how much they do at once
//! errands    keeps one task's trouble from holding up a chore
//! share      how many runs the claimer may take without `max_runs`
//! unblocker  finds the blocked runs that the claimer may take again
//! ```

pub(super) mod census;
pub(super) mod claimer;
pub(super) mod deadlines;
pub(super) mod errands;
pub(super) mod heartbeat;
pub(super) mod notifier;
pub(super) mod pace;
pub(super) mod rescuer;
pub(super) mod share;
pub(super) mod sweeper;
pub(super) mod unblocker;
