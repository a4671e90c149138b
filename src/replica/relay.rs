//! Calling the webhooks of a push store that was installed through `configure`.
//!
//! Only the SDK's handler can reach that store, and only from its own loop. So the SDK runs the
//! send too, with an executor that repeats the events that the run has committed, and a task store
//! that drops them. The run waits for each call. Nothing here is durable.

use std::collections::HashMap;
use std::sync::Arc;

use a2a::{A2AError, SendMessageRequest, StreamResponse, Task};
use a2a_server::{ExecutorContext, RequestHandler, ServiceParams};
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::accept::{ANSWER_WAIT, Turn};
use super::gate::{Gate, Kind, Request};
use super::{Events, Replica, shutting_down};
use crate::db::Backoff;
use crate::engine::clock::random_id;
use crate::model::event::status_of;

/// The key in the SDK's copy of the request that names its relay.
const RELAY_KEY: &str = "relay";

/// An event, and where to say that the SDK has asked for the next.
type Call = (StreamResponse, oneshot::Sender<()>);

/// The relays whose executor the SDK has yet to start.
#[derive(Default)]
pub(super) struct Relays(Mutex<HashMap<i64, Unstarted>>);

/// The calls to repeat, and where to say that the executor has started.
type Unstarted = (mpsc::Receiver<Call>, oneshot::Sender<()>);

impl Relays {
    pub fn events_for(&self, context: &ExecutorContext) -> Events {
        let key = context.metadata.as_ref().and_then(|it| it.get(RELAY_KEY)?.as_i64());
        let Some((calls, started)) = key.and_then(|key| self.0.lock().remove(&key)) else {
            return stream::empty().boxed();
        };
        let _ = started.send(());
        let repeat = |(mut calls, last): (mpsc::Receiver<Call>, Option<oneshot::Sender<()>>)| async {
            last.map(|done| done.send(()));
            let (event, done) = calls.recv().await?;
            Some((Ok(event), (calls, Some(done))))
        };
        stream::unfold((calls, None), repeat).boxed()
    }
}

/// Hands over the task that the SDK has made up. The push store may need it to exist.
pub(super) struct Created(oneshot::Sender<(Task, oneshot::Sender<()>)>);

impl Created {
    pub async fn until_accepted(self, task: Task) -> Result<(), A2AError> {
        let (accepted, is_accepted) = oneshot::channel();
        let _ = self.0.send((task, accepted));
        is_accepted.await.map_err(|_| shutting_down())
    }
}

pub(super) struct Relay {
    calls: mpsc::Sender<Call>,
    accepted: Option<oneshot::Sender<()>>,
    started: Option<oneshot::Receiver<()>>,
    /// How the SDK's own send ended.
    sent: Shared<BoxFuture<'static, Result<(), A2AError>>>,
    _entry: Entry,
}

/// Forgets a relay that the SDK never started.
struct Entry(Arc<Relays>, i64);

impl Drop for Entry {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}

impl Relay {
    /// Sends the message through the SDK, as far as its refusal or the point where `turn` can be
    /// accepted. A new task takes the ids that the SDK has chosen.
    pub async fn open(
        gate: Arc<Gate>,
        relays: Arc<Relays>,
        params: ServiceParams,
        mut send: SendMessageRequest,
        turn: &mut Turn,
    ) -> Result<Self, A2AError> {
        let (key, (calls, receiver)) = (random_id(), mpsc::channel(1));
        let ((start, started), (create, created)) = (oneshot::channel(), oneshot::channel());
        relays.0.lock().insert(key, (receiver, start));
        send.metadata = Some([(RELAY_KEY.to_owned(), key.into())].into());
        send.configuration.iter_mut().for_each(|it| it.return_immediately = None);
        let (continues, is_streaming) = (turn.new_context.is_none(), turn.is_streaming);
        let kind = Kind::Relayed { continues, created: Some(Created(create)).into() };
        let request = Arc::new(Request { store: turn.store.clone(), kind });
        let sent = tokio::spawn(async move {
            if !is_streaming {
                return request.scope(gate.sdk.send_message(&params, send)).await.map(drop);
            }
            let events = request.scope(gate.sdk.send_streaming_message(&params, send)).await?;
            events.try_for_each(async |_| Ok(())).await
        });
        let sent = sent.map(|joined| joined.unwrap_or_else(|_| Err(shutting_down()))).boxed();
        let (started, _entry) = (Some(started), Entry(relays, key));
        let mut relay = Self { calls, accepted: None, started, sent: sent.shared(), _entry };
        turn.push = None;
        if continues {
            relay.started().await?;
        } else {
            let Ok((task, accepted)) = created.await else {
                return Err(relay.error().await);
            };
            (turn.task_id, turn.new_context) = (task.id, Some(task.context_id));
            relay.accepted = Some(accepted);
        }
        Ok(relay)
    }

    /// Lets the SDK save the push config and start its loop.
    pub async fn started(&mut self) -> Result<(), A2AError> {
        self.accepted.take().map(|accepted| accepted.send(()));
        let Some(started) = self.started.take() else {
            return Ok(());
        };
        tokio::select! { Ok(()) = started => Ok(()), error = self.error() => Err(error) }
    }

    pub async fn call(&self, event: &StreamResponse) -> Result<(), A2AError> {
        let (done, is_done) = oneshot::channel();
        let _ = self.calls.send((event.clone(), done)).await;
        match is_done.await {
            Ok(()) => Ok(()),
            // The SDK asks for nothing after an ending.
            Err(_) if status_of(event).is_some_and(|it| it.state.is_terminal()) => {
                self.sent.clone().await
            }
            Err(_) => Err(self.error().await),
        }
    }

    /// Waits for the SDK's loop to end, since it refuses the next message until then.
    pub async fn close(self) {
        let Self { calls, sent, .. } = self;
        drop(calls);
        let _ = tokio::time::timeout(ANSWER_WAIT, sent).await;
    }

    async fn error(&self) -> A2AError {
        self.sent.clone().await.err().unwrap_or_else(|| A2AError::internal("Internal error"))
    }
}

/// Gives the task's last turn on this replica a moment to close its relay.
pub(super) async fn until_free(replica: &Replica, task_id: &str) {
    let (deadline, mut backoff) = (Instant::now() + ANSWER_WAIT, Backoff::default());
    while !replica.tokens_for(task_id).is_empty() && Instant::now() < deadline {
        tokio::time::sleep_until(backoff.next().min(deadline)).await;
    }
}
