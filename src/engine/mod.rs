//! All concurrency: the write queue and its cache, long reads, and the change feed.

pub(crate) mod bases;
pub(crate) mod clock;
pub(crate) mod feed;
pub(crate) mod follower;
pub(crate) mod mailbox;
pub(crate) mod metrics;
pub(crate) mod walk;
pub(crate) mod write;
