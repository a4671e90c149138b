//! The loops that a replica runs in the background. Each is a struct with a method `run`, which
//! returns when its token is cancelled or the store is closed.
//!
//! ```text
//! heartbeat  renews this replica's leases
//! rescuer    recovers the runs whose lease has expired
//! sweeper    deletes rows that are no longer needed
//! claimer    starts parked runs
//! parked     extends the leases of parked runs, and counts them
//! deadlines  fails the tasks that no run watches, once their time is up
//! pace       how often they run, and how much they do at once
//! ```

pub(super) mod claimer;
pub(super) mod deadlines;
pub(super) mod heartbeat;
pub(super) mod pace;
pub(super) mod parked;
pub(super) mod rescuer;
pub(super) mod sweeper;
