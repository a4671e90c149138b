//! Starts and stops the background work that sends one replica's webhooks.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::backlog::BacklogCounter;
use super::courier::Courier;
use super::dispatcher::Dispatcher;

/// How long the commit that gives back the last claims may take.
const LAST_COMMIT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Outbox {
    /// Tells the dispatcher to send what is owed now, and then end.
    stop: CancellationToken,
    /// Tells it to cut its requests short, and give back its claims.
    cut: CancellationToken,
    dispatcher: TaskTracker,
    courier: Arc<Courier>,
}

impl Outbox {
    /// Sends the deliveries of the agent with this name, once `may_start` has said so.
    pub fn start(
        courier: Courier,
        agent: &Arc<str>,
        may_start: impl Future<Output = bool> + Send + 'static,
    ) -> Self {
        let (stop, cut, dispatcher) =
            <(CancellationToken, CancellationToken, TaskTracker)>::default();
        let courier = Arc::new(courier);
        if let Err(error) = courier.sender.check_setup() {
            tracing::error!(%error, "no webhook can be sent");
        }
        tokio::spawn(BacklogCounter { store: courier.store.clone() }.run(stop.clone()));
        let dispatching =
            Dispatcher::new(courier.clone(), agent.clone()).run(stop.clone(), cut.clone());
        dispatcher.spawn(async move {
            if may_start.await {
                dispatching.await;
            }
        });
        dispatcher.close();
        Self { stop, cut, dispatcher, courier }
    }

    /// Fails if no request could ever be made.
    pub fn check_setup(&self) -> crate::Result<()> {
        self.courier.sender.check_setup()
    }

    /// Sends what it can until the deadline, and leaves the rest to other replicas.
    pub async fn close(&self, deadline: Instant) {
        self.stop.cancel();
        // A guard, so that the dispatcher also ends if our caller stops waiting.
        let cut = self.cut.drop_guard_ref();
        let _ = timeout_at(deadline, self.dispatcher.wait()).await;
        drop(cut);
        let _ = timeout(LAST_COMMIT, self.dispatcher.wait()).await;
    }
}
