//! Runs that sleep, retry and wait for signals, tasks that start from code, and whose turn it is.

mod contexts;
mod copies;
mod in_transactions;
mod questions;
mod retries;
mod signals;
mod sleeping;
mod steps;
mod submitting;
mod turns;

use std::time::Duration;

use a2a::{A2AError, SendMessageRequest, SendMessageResponse, Task};
use a2a_server::RequestHandler;
use a2a_sql_store::{ReplicaHandlerBuilder, RunState, RunStatus, SqlTaskStore, Step, Wait};
use serde_json::json;

use crate::resuming::puppet::Call;
use crate::resuming::server::Server;
use crate::support::wire::say;
use crate::support::*;

const WEEK: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// Longer than a replica's search for work, so that what could start has started.
async fn let_claims_run() {
    pause(700).await;
}

async fn run_of(store: &SqlTaskStore, id: &str) -> Option<RunStatus> {
    store.record(id).await.unwrap().unwrap().run
}

async fn until_it_waits(store: &SqlTaskStore, id: &str, wait: Wait) {
    let waits =
        async || run_of(store, id).await.is_some_and(|run| run.wait.as_ref() == Some(&wait));
    eventually(&format!("it waits for {wait:?}"), waits).await;
}

impl Server {
    /// Yields a wait that lasts, and returns the run once that is committed.
    async fn put_to_sleep(&self, call: &Call, wait: Step) -> RunStatus {
        call.step(wait).await;
        let sleeping = async || {
            run_of(&self.store, call.id()).await.filter(|it| it.state == RunState::Sleeping)
        };
        eventually("it sleeps", async || sleeping().await.is_some()).await;
        assert!(call.is_stopped());
        sleeping().await.unwrap()
    }

    /// Ends a run's wait, and returns its agent's next call.
    async fn wake(&mut self, id: &str) -> Call {
        assert!(self.store.wake(id).await.unwrap());
        self.next_call().await
    }

    /// Needs [`by_tenant`]. It does not wait for the run.
    async fn send_as(
        &self,
        owner: &str,
        mut request: SendMessageRequest,
    ) -> Result<Task, A2AError> {
        request.tenant = Some(owner.to_owned());
        request.configuration = from_json(json!({"returnImmediately": true}));
        match self.handler.send_message(&Default::default(), request).await? {
            SendMessageResponse::Task(task) => Ok(task),
            other => panic!("expected a task: {other:?}"),
        }
    }

    /// Completes `running`, and then each of the next `runs` runs as it starts. Returns their texts.
    async fn drain(&mut self, running: Call, runs: usize) -> Vec<String> {
        running.complete().await;
        let mut texts = Vec::new();
        for _ in 0..runs {
            let call = self.next_call().await;
            texts.push(call.text().to_owned());
            call.complete().await;
        }
        texts
    }
}

fn by_tenant(builder: ReplicaHandlerBuilder) -> ReplicaHandlerBuilder {
    builder.owners(|_, tenant| Ok(tenant.unwrap_or("nobody").to_owned()))
}

fn say_in(context_id: &str, text: &str) -> SendMessageRequest {
    let mut request = say(text);
    request.message.context_id = Some(context_id.to_owned());
    request
}
