//! Serves A2A's requests. Agents are run by `runs/`, and webhooks are sent by `webhooks/`.
//!
//! ```text
//! replica_handler  the public type, and its builder
//! methods          each of A2A's methods
//! owners           finds the owner of a request
//! gate             asks the SDK's handler whether a request may pass
//! validation       the checks of a request that the SDK does not make
//! send             takes a message from the gate to its reply
//! copies           answers a repeated message from the turn that the first one opened
//! reply            what a sender or a subscriber gets, read from the task's log
//! push_configs     the methods on push configs
//! background       starts and stops the runs and the webhooks
//! ```

mod background;
mod copies;
mod gate;
mod methods;
mod owners;
mod push_configs;
mod replica_handler;
mod reply;
mod send;
mod validation;

pub use self::replica_handler::{ReplicaHandler, ReplicaHandlerBuilder};
