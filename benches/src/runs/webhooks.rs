//! What webhooks cost a run, and how fast they are delivered. The receivers are in this process.

use std::sync::Arc;
use std::time::{Duration, Instant};

use a2a_server::{HttpPushSenderConfig, RequestHandler};
use a2a_sql_store::{ReplicaHandler, SqlTaskStore, WebhookOptions};
use anyhow::{Result, ensure};
use futures::future::try_join_all;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::sleep;

use super::MANY_STREAMS;
use super::agent::{Agent, Client};
use super::work::Load;
use crate::place::{Kind, Place};
use crate::report::{figure, median, milliseconds, note, percentile, turns};

const ONE_TASK: Load = Load { clients: 1, tasks_each: 1, chunks: 0 };
const WAITING: Load = Load { clients: 200, tasks_each: 500, chunks: 0 };

#[derive(Clone, Copy, PartialEq)]
enum Behaviour {
    Answers,
    Hangs,
    Fails,
}

#[derive(Clone, Copy, Default)]
struct Heard {
    /// A payload of merged chunks counts once for each.
    events: usize,
    endings: usize,
}

struct Receiver {
    url: String,
    heard: watch::Sender<Heard>,
}

impl Receiver {
    async fn start(behaviour: Behaviour) -> Result<Self> {
        let (listener, heard) = (TcpListener::bind("127.0.0.1:0").await?, watch::Sender::default());
        let receiver =
            Self { url: format!("http://{}", listener.local_addr()?), heard: heard.clone() };
        let receive = move |body: String| async move {
            match behaviour {
                Behaviour::Hangs => std::future::pending().await,
                Behaviour::Fails => return axum::http::StatusCode::SERVICE_UNAVAILABLE,
                Behaviour::Answers => heard.send_modify(|heard| {
                    heard.events += body.matches(r#""text":"#).count().max(1);
                    heard.endings += usize::from(body.contains("TASK_STATE_COMPLETED"));
                }),
            }
            axum::http::StatusCode::OK
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(receive)).into_future());
        Ok(receiver)
    }

    /// Returns how many events it has heard by then.
    async fn hears_endings(&self, endings: usize) -> Result<usize> {
        Ok(self.heard.subscribe().wait_for(|heard| heard.endings >= endings).await?.events)
    }
}

async fn server(url: &str, status_only: bool) -> Result<(SqlTaskStore, Arc<dyn RequestHandler>)> {
    let store = SqlTaskStore::connect(url).await?;
    let handler = ReplicaHandler::builder(Agent::default(), store.clone())
        .push_notifications(HttpPushSenderConfig { validate_urls: false, ..Default::default() })
        .webhooks(WebhookOptions::new().status_only(status_only));
    Ok((store, Arc::new(handler.build())))
}

pub async fn streams(kind: Kind, rounds: usize) -> Result<()> {
    let cases = [
        ("200 streams of 100 chunks, without a webhook (chunks/s)", None, false),
        ("... with a receiver that answers, as a share of that", Some(Behaviour::Answers), false),
        ("... that answers, and gets statuses only", Some(Behaviour::Answers), true),
        ("... that hangs", Some(Behaviour::Hangs), false),
        ("... that answers 503", Some(Behaviour::Fails), false),
    ];
    let mut rates = vec![Vec::new(); cases.len()];
    for n in turns(cases.len(), rounds) {
        let ((_, behaviour, status_only), place) = (cases[n], Place::new(kind).await?);
        let receiver = Receiver::start(behaviour.unwrap_or(Behaviour::Answers)).await?;
        let (store, handler) = server(&place.url, status_only).await?;
        rates[n].push(MANY_STREAMS.rate_on(&handler, behaviour.map(|_| &*receiver.url)).await?);
        if behaviour == Some(Behaviour::Answers) {
            let (streams, chunks) =
                (MANY_STREAMS.clients, if status_only { 0 } else { MANY_STREAMS.chunks });
            let events = receiver.hears_endings(streams).await?;
            ensure!(events == streams * (chunks + 2), "a receiver heard {events} events");
        }
        drop(handler);
        store.close().await;
        place.remove().await?;
    }
    let plain = median(&rates[0]);
    for (n, (label, ..)) in cases.iter().enumerate() {
        note(label, figure(if n == 0 { plain } else { median(&rates[n]) / plain }));
    }
    Ok(())
}

/// A healthy receiver, before and after 100,000 deliveries have come to wait for a hanging one.
pub async fn backlog(kind: Kind) -> Result<()> {
    beside_hanging_origins(kind).await?;
    let place = Place::new(kind).await?;
    let (store, handler) = server(&place.url, false).await?;
    MANY_STREAMS.run(&handler, None).await?;
    let before = healthy(&handler).await?;
    WAITING.run(&handler, Some(&Receiver::start(Behaviour::Hangs).await?.url)).await?;
    let owed = store.status().await?.webhooks.owed;
    ensure!(owed >= (WAITING.clients * WAITING.tasks_each) as u64, "only {owed} deliveries wait");
    let after = healthy(&handler).await?;
    let labels = [
        "Events a second to a healthy receiver: alone, and beside 100,000 that wait",
        "... from a send to its ending's delivery, p50 (ms)",
        "... p99",
    ];
    for (n, label) in labels.iter().enumerate() {
        note(label, format_args!("{}, {}", figure(before[n]), figure(after[n])));
    }
    drop(handler);
    store.close().await;
    place.remove().await
}

/// From a send to its ending's delivery, for a new receiver beside 300 origins that hang: at once, and
/// the longest in the next 40 s, which span their timeouts.
async fn beside_hanging_origins(kind: Kind) -> Result<()> {
    let place = Place::new(kind).await?;
    let (store, handler) = server(&place.url, false).await?;
    let hanging = try_join_all((0..300).map(|_| Receiver::start(Behaviour::Hangs))).await?;
    try_join_all(hanging.iter().map(|it| ONE_TASK.run(&handler, Some(&it.url)))).await?;
    let delay = async || {
        let (receiver, started) = (Receiver::start(Behaviour::Answers).await?, Instant::now());
        ONE_TASK.run(&handler, Some(&receiver.url)).await?;
        receiver.hears_endings(1).await.map(|_| milliseconds(started))
    };
    sleep(Duration::from_millis(200)).await;
    let (first, mut longest, started) = (delay().await?, 0.0_f64, Instant::now());
    while started.elapsed() < Duration::from_secs(40) {
        sleep(Duration::from_secs(1)).await;
        longest = longest.max(delay().await?);
    }
    let label =
        "A new receiver's wait beside 300 origins that hang: at first, and the longest later (ms)";
    note(label, format_args!("{}, {}", figure(first), figure(longest)));
    drop(handler);
    store.close().await;
    place.remove().await
}

/// Events a second, and the median and p99 of a lone task's delay.
async fn healthy(handler: &Arc<dyn RequestHandler>) -> Result<[f64; 3]> {
    let (receiver, started) = (Receiver::start(Behaviour::Answers).await?, Instant::now());
    let streams = MANY_STREAMS.run(handler, Some(&receiver.url)).await?.len();
    let rate = receiver.hears_endings(streams).await? as f64 / started.elapsed().as_secs_f64();
    let mut delays = Vec::new();
    for n in 1..=200 {
        let started = Instant::now();
        Client::send_with(&**handler, 1, Some(&receiver.url)).await?.finish(1).await?;
        receiver.hears_endings(streams + n).await?;
        delays.push(milliseconds(started));
    }
    Ok([rate, median(&delays), percentile(&delays, 99)])
}
