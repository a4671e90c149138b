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
//! announce    does that for the command `cancel`
//! claims      takes, renews and gives back claims, many in one commit
//! lookback    limits how far back a search reads while some origins hang
//! lock_waits  when to try a locked delivery again
//!
//! sending     sends the events of one claimed delivery
//! courier     what all deliveries are sent with
//! checker     asks whether claims still stand, many in one statement
//! payloads    which events a receiver gets, and when it gets a snapshot instead
//! merge       joins chunks into one event
//! slots       limits the requests in flight
//! origin      what is remembered of a scheme, host and port
//!
//! sender      makes one HTTP request
//! request     that request, as a user's hook sees it
//! signing     its id and its signatures
//! guard       keeps it from private addresses
//! failure     what it means when it fails
//! options     the settings
//! ```

#[cfg(feature = "cli")]
mod announce;
mod backlog;
mod checker;
mod claims;
mod courier;
mod deliver;
mod dispatcher;
mod failure;
mod guard;
mod lock_waits;
mod lookback;
mod merge;
mod options;
mod origin;
mod outbox;
mod payloads;
mod request;
mod sender;
mod sending;
mod signing;
mod slots;

#[cfg(feature = "cli")]
pub use self::announce::announce_cancel;
pub(crate) use self::courier::{Courier, SentBy};
pub use self::options::WebhookOptions;
pub(crate) use self::outbox::Outbox;
pub use self::request::WebhookRequest;
