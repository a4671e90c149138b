//! Sends webhooks, from what the database holds.
//!
//! A *delivery* is a row that says how far one push config's receiver has heard its task's log.
//! Commits mark deliveries as due. A replica *claims* a due one for some seconds at a time, and sends
//! its events in order. `model/delivery.rs` has the rules for the row.
//!
//! ```text
//! outbox      starts and stops the two loops below, for a handler
//! dispatcher  finds the deliveries that are due, and claims them
//! backlog     counts what is owed, for the metrics
//! deliver     sends one task's deliveries now, for an operator
//! claims      takes, renews and gives back claims, many in one commit
//! courier     sends the events of one claimed delivery
//! payloads    which events a receiver gets, and when it gets a snapshot instead
//! slots       limits the requests in flight
//! lookback    limits how far back a search reads while some hosts hang
//! lock_waits  when to try a locked delivery again
//! options     the settings
//! ```

mod backlog;
mod claims;
mod courier;
mod deliver;
mod dispatcher;
mod lock_waits;
mod lookback;
mod options;
mod outbox;
mod payloads;
mod slots;

pub(crate) use self::courier::{Courier, SentBy};
pub use self::options::WebhookOptions;
pub(crate) use self::outbox::Outbox;
