//! The least that serves an agent durably: it shouts each message back.

use std::sync::Arc;

use a2a::{Message, TaskState};
use a2a_server::{ExecutorContext, rest::rest_router};
use a2a_sql_store::{DurableAgent, ReplicaHandler, RunContext, SqlTaskStore, Step, Steps};

struct Shout;

impl DurableAgent for Shout {
    fn execute(&self, context: ExecutorContext, _: RunContext) -> Steps {
        Box::pin(async_stream::try_stream! {
            let text = context.message.as_ref().and_then(Message::text).unwrap_or_default();
            yield Step::status(TaskState::Completed, text.to_uppercase());
        })
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let store = SqlTaskStore::connect("sqlite:tasks.db").await?;
    let handler = Arc::new(ReplicaHandler::durable_builder(Shout, store).build());
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    let listener = tokio::net::TcpListener::bind(address).await?;
    println!("Listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, rest_router(handler)).await?)
}
