//! Streams that never pause, the delay of a lone one, and the memory of many.

use std::sync::Arc;
use std::time::Instant;

use a2a_server::RequestHandler;
use anyhow::Result;
use futures::future::try_join_all;
use tokio::sync::watch;

use super::agent::{Agent, Client, check_stored};
use super::server::Variant;
use crate::place;
use crate::report::{median, milliseconds, percentile};

const OPEN_RUNS: usize = 2000;

/// Opens the connections and prepares the statements, as a server that has been up a while has.
pub const WARM_UP: Load = Load { clients: 16, tasks_each: 2, chunks: 5 };

/// Each client sends its tasks one after another.
#[derive(Clone, Copy)]
pub struct Load {
    pub clients: usize,
    pub tasks_each: usize,
    pub chunks: usize,
}

impl Load {
    /// From the first send to the end of the last stream.
    pub async fn chunks_per_second(self, variant: Variant, url: &str) -> Result<f64> {
        let server = variant.start(Agent::default(), url).await?;
        let rate = self.rate_on(&server.handler, None).await?;
        server.stop().await;
        Ok(rate)
    }

    pub async fn rate_on(
        self,
        handler: &Arc<dyn RequestHandler>,
        webhook: Option<&str>,
    ) -> Result<f64> {
        WARM_UP.run(handler, None).await?;
        let started = Instant::now();
        let ids = self.run(handler, webhook).await?;
        let rate = (ids.len() * self.chunks) as f64 / started.elapsed().as_secs_f64();
        for id in &ids {
            check_stored(&**handler, id, self.chunks).await?;
        }
        Ok(rate)
    }

    /// Returns the tasks' ids.
    pub async fn run(
        self,
        handler: &Arc<dyn RequestHandler>,
        webhook: Option<&str>,
    ) -> Result<Vec<String>> {
        let client = |_| tokio::spawn(self.client(handler.clone(), webhook.map(String::from)));
        let ids = try_join_all((0..self.clients).map(client)).await?;
        Ok(ids.into_iter().collect::<Result<Vec<_>>>()?.concat())
    }

    async fn client(
        self,
        handler: Arc<dyn RequestHandler>,
        webhook: Option<String>,
    ) -> Result<Vec<String>> {
        let mut ids = Vec::new();
        for _ in 0..self.tasks_each {
            let client = Client::send_with(&*handler, self.chunks, webhook.as_deref()).await?;
            ids.push(client.finish(self.chunks).await?);
        }
        Ok(ids)
    }
}

/// The median and p99 of a chunk's way to its sender, and then to a subscriber on another replica.
pub async fn delays(variant: Variant, url: &str) -> Result<Vec<f64>> {
    const CHUNKS: usize = 300;
    let (hold, held) = watch::channel(());
    let agent = Agent { pause: Some(5..15), hold: Some((0, held)), ..Agent::default() };
    let (near, far) = (variant.start(agent.clone(), url).await?, variant.start(agent, url).await?);
    let mut clients = vec![Client::send(&*near.handler, CHUNKS).await?];
    if variant.has_replicas() {
        clients.push(Client::subscribe(&*far.handler, &clients[0].task_id).await?);
    }
    drop(hold);
    let read = async |mut client: Client| {
        let mut delays = Vec::new();
        for _ in 0..CHUNKS {
            delays.push(milliseconds(client.chunk().await?));
        }
        client.finish(CHUNKS).await?;
        Ok([median(&delays), percentile(&delays, 99)])
    };
    let spreads = try_join_all(clients.into_iter().map(read).map(tokio::spawn)).await?;
    tokio::join!(near.stop(), far.stop());
    Ok(spreads.into_iter().collect::<Result<Vec<_>>>()?.concat())
}

/// The process's resident memory once every run is ten chunks into its answer.
pub async fn megabytes(variant: Variant, url: &str) -> Result<f64> {
    const SO_FAR: usize = 10;
    let (hold, held) = watch::channel(());
    let agent = Agent { hold: Some((SO_FAR, held)), ..Agent::default() };
    let server = variant.start(agent, url).await?;
    let open = async |handler: Arc<dyn RequestHandler>| {
        let mut client = Client::send(&*handler, SO_FAR + 1).await?;
        for _ in 0..SO_FAR {
            client.chunk().await?;
        }
        anyhow::Ok(client)
    };
    let opening = (0..OPEN_RUNS).map(|_| tokio::spawn(open(server.handler.clone())));
    let clients = try_join_all(opening).await?.into_iter().collect::<Result<Vec<_>>>()?;
    let megabytes = place::megabytes("VmRSS:")?;
    drop(hold);
    try_join_all(clients.into_iter().map(|client| client.finish(SO_FAR + 1))).await?;
    server.stop().await;
    Ok(megabytes)
}
