//! The loads that servers really get: short tasks, streams at a model's pace, and bursts.

use std::sync::Arc;
use std::time::Duration;

use a2a_server::{RequestHandler, ServiceParams};
use anyhow::Result;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::watch;

use super::agent::{Agent, Client, check_stored, request, short_task};
use super::meter::Meter;
use super::server::{Server, Variant};
use super::work::{Load, WARM_UP};
use crate::report::{median, milliseconds, percentile};

/// A backlog that takes longer has the rate zero.
const BACKLOG_LIMIT: Duration = Duration::from_secs(60);

async fn warm(server: Server) -> Result<Server> {
    WARM_UP.run(&server.handler, None).await.map(|_| server)
}

/// Each client waits for one answer before it sends again.
pub async fn send_short_tasks(
    handler: &Arc<dyn RequestHandler>,
    clients: usize,
    tasks_each: usize,
) -> Result<()> {
    let client = |handler: Arc<dyn RequestHandler>| async move {
        for _ in 0..tasks_each {
            short_task(&*handler).await?;
        }
        Ok(())
    };
    let clients = (0..clients).map(|_| tokio::spawn(client(handler.clone())));
    try_join_all(clients).await?.into_iter().collect()
}

pub async fn short_tasks(
    variant: Variant,
    url: &str,
    clients: usize,
    tasks_each: usize,
) -> Result<Vec<f64>> {
    let server = warm(variant.start(Agent::default(), url).await?).await?;
    let meter = Meter::start(&server, url).await?;
    send_short_tasks(&server.handler, clients, tasks_each).await?;
    let rates = meter.rates(clients * tasks_each).await?;
    server.stop().await;
    Ok(rates)
}

pub async fn streams(variant: Variant, url: &str, agent: Agent, load: Load) -> Result<Vec<f64>> {
    let server = warm(variant.start(agent, url).await?).await?;
    let meter = Meter::start(&server, url).await?;
    let ids = load.run(&server.handler, None).await?;
    let rates = meter.rates(ids.len() * load.chunks).await?;
    for id in &ids {
        check_stored(&*server.handler, id, load.chunks).await?;
    }
    server.stop().await;
    Ok(rates)
}

/// The median and p99 of the time from when a token was due to when its client has it, and the bytes
/// written for each token.
pub async fn paced_streams(url: &str) -> Result<Vec<f64>> {
    const STREAMS: usize = 1000;
    const TOKENS: usize = 500;
    let (token_period, chunks_per_checkpoint) = (Some(Duration::from_millis(20)), Some(100));
    let agent = Agent { token_period, chunks_per_checkpoint, ..Agent::default() };
    let server = warm(Variant::Replica.start(agent, url).await?).await?;
    let meter = Meter::start(&server, url).await?;
    let read = async |handler: Arc<dyn RequestHandler>| {
        let (mut client, mut delays) = (Client::send(&*handler, TOKENS).await?, Vec::new());
        for _ in 0..TOKENS {
            delays.push(milliseconds(client.chunk().await?));
        }
        anyhow::Ok((client.finish(TOKENS).await?, delays))
    };
    let readers = (0..STREAMS).map(|_| tokio::spawn(read(server.handler.clone())));
    let (ids, delays): (Vec<_>, Vec<_>) =
        try_join_all(readers).await?.into_iter().collect::<Result<_>>()?;
    let (bytes, delays) = (meter.bytes_for_each(STREAMS * TOKENS).await?, delays.concat());
    for id in &ids {
        check_stored(&*server.handler, id, TOKENS).await?;
    }
    server.stop().await;
    Ok(vec![median(&delays), percentile(&delays, 99), bytes])
}

/// No run ends until all are accepted, and each sender stays for its answer. The time is from the first
/// send to the last answer.
pub async fn backlog(url: &str, runs: usize) -> Result<Vec<f64>> {
    let (hold, held) = watch::channel(());
    let agent = Agent { hold: Some((0, held)), ..Agent::default() };
    let server = Server::replica(agent, url, |it| it.max_runs(64).max_queued(runs)).await?;
    let meter = Meter::start(&server, url).await?;
    let send = async |handler: Arc<dyn RequestHandler>| {
        handler.send_streaming_message(&ServiceParams::new(), request(1)).await
    };
    let read = async |events| Client::once_working(events).await?.finish(1).await;
    let drained = async {
        let sends = stream::iter(0..runs).map(|_| tokio::spawn(send(server.handler.clone())));
        let sent: Vec<_> = sends.buffer_unordered(256).try_collect().await?;
        let readers = sent.into_iter().map(|events| Ok(tokio::spawn(read(events?))));
        let readers = readers.collect::<Result<Vec<_>>>()?;
        drop(hold);
        try_join_all(readers).await?.into_iter().try_for_each(|read| read.map(drop))
    };
    let Ok(drained) = tokio::time::timeout(BACKLOG_LIMIT, drained).await else {
        return Ok(vec![0.0]);
    };
    drained?;
    let rates = meter.rates(runs).await?;
    server.stop().await;
    Ok(rates)
}
