//! Values and pure rules: what may be stored, how it is encoded, and what each write does.
//!
//! Nothing here waits, reads a clock or draws a random number, so every rule is tested by a table.

mod accounting;
pub(crate) mod belongings;
pub(crate) mod body;
pub(crate) mod change;
mod chunks;
pub(crate) mod cursor;
pub(crate) mod delivery;
pub(crate) mod delta;
pub(crate) mod draft;
pub(crate) mod equal;
pub(crate) mod event;
pub(crate) mod fate;
pub(crate) mod json;
pub(crate) mod limits;
pub(crate) mod line;
pub(crate) mod log;
pub(crate) mod lost_reply;
pub(crate) mod merge;
pub(crate) mod mutation;
pub(crate) mod offer;
pub(crate) mod outline;
pub(crate) mod packed;
pub(crate) mod plan;
pub(crate) mod push;
pub(crate) mod query;
pub(crate) mod readback;
pub(crate) mod reason;
pub(crate) mod receipt;
mod restore;
pub(crate) mod row;
pub(crate) mod run;
pub(crate) mod scope;
pub(crate) mod sealing;
pub(crate) mod setback;
mod side_effects;
pub(crate) mod signal;
pub(crate) mod state;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod time;
pub(crate) mod timeline;
pub(crate) mod turn;
mod version;
pub(crate) mod wait;
pub(crate) mod write;
