//! An agent that books each word of a message as an order, in a table of its own.
//!
//! Each row is committed together with the chunk that reports it. Kill the server at any moment and
//! start it again: the run goes on, and no order is booked twice or left unreported.

use std::sync::Arc;
use std::time::Duration;

use a2a::*;
use a2a_server::ExecutorContext;
use a2a_sql_store::sqlx::{self, SqlitePool};
use a2a_sql_store::{DurableAgent, ReplicaHandler, RunContext, SqlTaskStore, Step, Steps};
use serde_json::json;

struct Shop(SqlitePool);

impl DurableAgent for Shop {
    fn execute(&self, ctx: ExecutorContext, run: RunContext) -> Steps {
        let pool = self.0.clone();
        Box::pin(async_stream::try_stream! {
            yield Step::working();
            let text = ctx.message.as_ref().and_then(Message::text).unwrap_or_default();
            let booked: usize = run.checkpoint()?.unwrap_or(0);
            for (n, item) in text.split_whitespace().enumerate().skip(booked) {
                // Slow work stays outside the transaction.
                tokio::time::sleep(Duration::from_millis(500)).await;

                let mut transaction = run.begin(&pool).await?;
                let order: i64 =
                    sqlx::query_scalar("INSERT INTO orders (task_id, item) VALUES ($1, $2) RETURNING id")
                        .bind(&ctx.task_id)
                        .bind(item)
                        .fetch_one(&mut *transaction)
                        .await
                        .map_err(|_| A2AError::internal("the order could not be booked"))?;
                yield Step::last_chunk(format!("order-{order}"), item);
                yield transaction.commit(&(n + 1));
            }
            yield Step::completed();
        })
    }
}

/// Takes a SQLite URL and an address, both optional. For Postgres, only the pool and the table's
/// definition change.
#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let argument = |n, default: &str| std::env::args().nth(n).unwrap_or(default.to_owned());
    let url = argument(1, "sqlite:orders.db");
    let store = SqlTaskStore::connect(&url).await?;
    let pool = SqlitePool::connect(&url).await?;
    sqlx::query(
        "CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, task_id TEXT, item TEXT)",
    )
    .execute(&pool)
    .await?;

    let handler =
        ReplicaHandler::durable_builder(Shop(pool), store).lease(Duration::from_secs(2)).build();
    let listener = tokio::net::TcpListener::bind(argument(2, "127.0.0.1:3000")).await?;
    let url = format!("http://{}", listener.local_addr()?);
    let message = json!({"message": {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "tea milk jam"}]}});
    println!("Listening on {url}\n");
    println!("curl -N {url}/message:stream -H 'A2A-Version: 1.0' --json '{message}'");
    Ok(axum::serve(listener, a2a_server::rest::rest_router(Arc::new(handler))).await?)
}
