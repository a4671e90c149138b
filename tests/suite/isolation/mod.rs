//! No run pays for another's trouble: a lock, a damaged row, a blocked thread, a crash loop, an old
//! build, a full disk or a clock.

mod blame;
mod damage;
mod deploys;
mod full_disk;
mod liveness;
mod locks;
mod old_snapshot;
mod telling;
mod unreadable;
