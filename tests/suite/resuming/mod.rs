//! Runs that outlive their server, their limits, and commits that the application shares.

mod checkpoints;
mod cost;
mod crashes;
mod deadlines;
pub mod doomed;
mod dropping;
mod handover;
pub mod puppet;
mod queue;
mod run_transactions;
pub mod server;
pub mod shop;
mod within;
pub mod witness;
