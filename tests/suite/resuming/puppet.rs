//! An agent whose every step comes from the test.

use a2a::*;
use a2a_server::ExecutorContext;
use a2a_sql_store::{DurableAgent, RunContext, Step};
use futures::stream::{self, BoxStream, StreamExt};
use tokio::sync::{mpsc, oneshot};

use crate::support::*;

pub struct Puppet {
    pub calls: mpsc::UnboundedSender<Call>,
    pub cancels: mpsc::UnboundedSender<(ExecutorContext, RunContext)>,
}

/// One call of the agent. Dropping it ends the agent's stream.
pub struct Call {
    pub context: ExecutorContext,
    pub run: RunContext,
    steps: mpsc::UnboundedSender<(Result<Step, A2AError>, oneshot::Sender<()>)>,
}

impl DurableAgent for Puppet {
    fn execute(
        &self,
        context: ExecutorContext,
        run: RunContext,
    ) -> BoxStream<'static, Result<Step, A2AError>> {
        let (steps, given) = mpsc::unbounded_channel();
        let _ = self.calls.send(Call { context, run, steps });
        Box::pin(async_stream::stream! {
            // It is dropped after `given`, so that a test which it wakes finds the call stopped.
            let mut until_polled_again = None;
            let mut given = given;
            while let Some((step, done)) = given.recv().await {
                until_polled_again.replace(done);
                yield step;
                until_polled_again.take();
            }
        })
    }

    fn cancel_run(
        &self,
        context: ExecutorContext,
        run: RunContext,
    ) -> BoxStream<'static, Result<StreamResponse, A2AError>> {
        let _ = self.cancels.send((context, run));
        stream::empty().boxed()
    }
}

impl Call {
    pub fn id(&self) -> &str {
        &self.context.task_id
    }

    pub fn text(&self) -> &str {
        self.context.message.as_ref().and_then(Message::text).unwrap()
    }

    pub fn task(&self) -> &Task {
        self.context.stored_task.as_ref().unwrap()
    }

    pub fn checkpoint(&self) -> Option<String> {
        self.run.checkpoint().unwrap()
    }

    /// Returns once the agent is polled again, or dropped.
    pub async fn give(&self, step: Result<Step, A2AError>) {
        let (done, taken) = oneshot::channel();
        drop(self.steps.send((step, done)));
        let _ = soon(taken).await;
    }

    pub async fn step(&self, step: impl Into<Step>) {
        self.give(Ok(step.into())).await;
    }

    pub async fn error(&self) {
        self.give(Err(A2AError::internal("the test says so"))).await;
    }

    pub async fn save(&self, state: &str) {
        self.step(Step::checkpoint(&state)).await;
    }

    /// Returns once the status is committed, or the agent is dropped.
    pub async fn status(&self, state: TaskState) {
        self.step(status_event(&self.context, state.clone())).await;
        let is_stored = async || match self.run.store().record(self.id()).await {
            Ok(Some(record)) => record.stored.task.status.state == state,
            _ => true,
        };
        if state == TaskState::Working {
            eventually("the status is stored", async || self.is_stopped() || is_stored().await)
                .await;
        }
    }

    /// Starts the task's artifact.
    pub async fn write(&self, text: &str) {
        self.step(chunk_event(&self.context, text, false)).await;
    }

    pub async fn append(&self, text: &str) {
        self.step(chunk_event(&self.context, text, true)).await;
    }

    pub async fn complete(&self) {
        self.status(TaskState::Completed).await;
    }

    pub fn is_stopped(&self) -> bool {
        self.steps.is_closed()
    }

    pub async fn stopped(&self) {
        soon(self.steps.closed()).await;
    }
}

/// An interrupted state comes with the message `question`.
pub fn status_event(context: &ExecutorContext, state: TaskState) -> StreamResponse {
    let (task_id, context_id) = context.task_info();
    let asks = matches!(state, TaskState::InputRequired | TaskState::AuthRequired);
    let message = asks.then(|| Message { role: Role::Agent, ..message("question") });
    let (status, metadata) = (TaskStatus { message, ..status(state) }, None);
    StreamResponse::StatusUpdate(TaskStatusUpdateEvent { task_id, context_id, status, metadata })
}

pub fn chunk_event(context: &ExecutorContext, text: &str, append: bool) -> StreamResponse {
    let (task_id, context_id) = context.task_info();
    StreamResponse::ArtifactUpdate(TaskArtifactUpdateEvent {
        task_id,
        context_id,
        artifact: artifact("stream", vec![Part::text(text)]),
        append: Some(append),
        last_chunk: None,
        metadata: None,
    })
}
