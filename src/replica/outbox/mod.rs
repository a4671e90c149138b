//! Delivering webhooks from the tasks' logs.
//!
//! ```text
//! dispatcher  finds the deliveries that are due, in the background
//! searched    spares the dispatcher the rows of hosts that hang
//! locked      tells the locks that are worth waiting for from those of long transactions
//! at_once     delivers one task's, for a caller that waits
//! claims      takes, renews and gives up claims, many to a commit
//! sender      sends one claimed delivery's events, in order
//! slots       bounds the requests in flight
//! ```

mod at_once;
mod claims;
mod dispatcher;
mod locked;
mod options;
mod searched;
mod sender;
mod slots;

use std::sync::Arc;
use std::time::Duration;

use a2a::A2AError;
use a2a_server::HttpPushSenderConfig;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use self::dispatcher::{Command, Dispatcher};
pub use self::options::WebhookOptions;
use self::sender::Sender;
use super::shutting_down;
use crate::SqlTaskStore;
use crate::options::LONGEST_WAIT;

/// A poke that finds no room is only late: the dispatcher's search finds its delivery.
const WAITING_POKES: usize = 4096;

/// A handler's outbox. Its dispatcher stops soon after this is dropped.
pub(super) struct Outbox {
    sender: Arc<Sender>,
    commands: mpsc::Sender<Command>,
    /// Whether a run waits for each delivery, and fails with it.
    pub fails_on_error: bool,
}

impl Outbox {
    pub fn start(
        store: SqlTaskStore,
        agent: Arc<str>,
        lease_period: Duration,
        config: &HttpPushSenderConfig,
        options: WebhookOptions,
    ) -> Self {
        let follows = !config.fail_on_error;
        let sender = Arc::new(Sender::new(store, config, options, lease_period, follows));
        let (commands, received) = mpsc::channel(WAITING_POKES);
        tokio::spawn(Dispatcher::new(sender.clone(), agent).run(received));
        Self { sender, commands, fails_on_error: config.fail_on_error }
    }

    /// Says that a commit may have made the task's deliveries due.
    pub fn poke(&self, task_id: &str) {
        if !self.fails_on_error {
            let _ = self.commands.try_send(Command::Poke(task_id.to_owned()));
        }
    }

    /// Sends what the task's receivers are owed, and fails if one of them does.
    pub async fn deliver(&self, task_id: &str) -> Result<(), A2AError> {
        let (sender, id) = (self.sender.clone(), task_id.to_owned());
        // Spawned, so that a run that is canceled leaves no request half made and no claim behind.
        let sent = tokio::spawn(async move { at_once::deliver(sender, &id, LONGEST_WAIT).await });
        sent.await.map_err(|_| shutting_down())??.map_or(Ok(()), Err)
    }

    /// Sends what it can until the deadline, and leaves the rest to other replicas.
    pub async fn close(&self, deadline: Instant) {
        let (closed, is_closed) = oneshot::channel();
        if self.commands.send(Command::Close(deadline, closed)).await.is_ok() {
            let _ = tokio::time::timeout_at(deadline + Duration::from_secs(1), is_closed).await;
        }
    }
}
