//! The machinery between the store's public methods and its SQL.
//!
//! ```text
//! write/    queues writes, and commits many at once
//! bases     remembers what each caller last saw of a task, so that its update undoes no edit
//! feed      tells those who wait on a task that it has changed
//! mailbox   holds that news for one of them
//! follower  reads one task's events in order, as they come
//! walk      reads any number of tasks in bounded memory
//! clock, metrics
//! ```

pub(crate) mod bases;
pub(crate) mod clock;
pub(crate) mod feed;
pub(crate) mod follower;
pub(crate) mod mailbox;
pub(crate) mod metrics;
pub(crate) mod walk;
pub(crate) mod write;
