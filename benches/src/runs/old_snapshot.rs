//! What is left of the throughput on Postgres while a transaction keeps dead rows from being removed.

use std::time::{Duration, Instant};

use anyhow::Result;
use sqlx::{Connection, PgConnection};

use super::agent::Agent;
use super::loads::send_short_tasks;
use super::server::Server;

const LOAD: Duration = Duration::from_secs(600);
/// Events are trimmed after a minute, which is part of a lasting load.
const WARM_UP: Duration = Duration::from_secs(75);
const SAMPLE: Duration = Duration::from_secs(10);

/// Short tasks a second through the queue, the same without it, and an idle replica's pages a second. Each
/// is given before the snapshot, and then after ten minutes of load through the queue.
pub async fn before_and_after(url: &str) -> Result<Vec<f64>> {
    let queued =
        Server::replica(Agent::default(), url, |it| it.agent_name("queued").max_runs(64)).await?;
    let direct = Server::replica(Agent::default(), url, |it| it.agent_name("direct")).await?;
    let measure = async || {
        anyhow::Ok([
            rate(&queued, 256, SAMPLE).await?,
            rate(&direct, 64, SAMPLE).await?,
            idle_pages(url).await? / 2.0,
        ])
    };
    rate(&queued, 256, WARM_UP).await?;
    let before = measure().await?;
    let mut holder = PgConnection::connect(url).await?;
    sqlx::raw_sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").execute(&mut holder).await?;
    rate(&queued, 256, LOAD).await?;
    let after = measure().await?;
    Ok(before.into_iter().zip(after).flat_map(|(before, after)| [before, after]).collect())
}

async fn rate(server: &Server, clients: usize, time: Duration) -> Result<f64> {
    const TASKS_EACH: usize = 10;
    let (started, mut tasks) = (Instant::now(), 0);
    while started.elapsed() < time {
        send_short_tasks(&server.handler, clients, TASKS_EACH).await?;
        tasks += clients * TASKS_EACH;
    }
    Ok(tasks as f64 / started.elapsed().as_secs_f64())
}

async fn idle_pages(url: &str) -> Result<f64> {
    let mut connection = PgConnection::connect(url).await?;
    let pages = "SELECT sum(heap_blks_hit + heap_blks_read + idx_blks_hit + idx_blks_read)::float8 \
        FROM pg_statio_user_tables WHERE relname IN ('a2a_jobs', 'a2a_runs')";
    // An idle connection reports its counts up to ten seconds late.
    tokio::time::sleep(SAMPLE + Duration::from_secs(1)).await;
    let before: f64 = sqlx::query_scalar(pages).fetch_one(&mut connection).await?;
    tokio::time::sleep(SAMPLE).await;
    let after: f64 = sqlx::query_scalar(pages).fetch_one(&mut connection).await?;
    Ok((after - before) / SAMPLE.as_secs_f64())
}
