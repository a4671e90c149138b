//! The metrics, as a recorder sees them.

use std::collections::BTreeMap;
use std::time::Duration;

use a2a_server::{RequestHandler, ServiceParams};
use a2a_sql_store::{ReplicaHandlerBuilder, ResumeOptions};
use metrics_util::debugging::{DebugValue, DebuggingRecorder, Snapshotter};

use crate::inspecting::{LEASE, replica, start};
use crate::support::*;
use crate::webhooks::receiver::Behaviour::RefusingOver;
use crate::webhooks::receiver::Receiver;
use crate::webhooks::unguarded;

on_both!(commits_runs_the_queue_recoveries_and_webhooks_are_measured);

/// Each series, as `name label=value`, with its value or its number of samples.
struct Series(Snapshotter, BTreeMap<String, f64>);

impl Series {
    async fn until(&mut self, name: &str, holds: impl Fn(f64) -> bool) {
        eventually(name, async || {
            // A snapshot takes what was recorded since the last one.
            for (key, _, description, value) in self.0.snapshot().into_vec() {
                assert!(description.is_some(), "{key:?}");
                let labels = key.key().labels().map(|it| format!(" {}={}", it.key(), it.value()));
                let name = key.key().name().to_owned() + &String::from_iter(labels);
                *self.1.entry(name).or_default() += match value {
                    DebugValue::Counter(count) => count as f64,
                    DebugValue::Gauge(value) => value.0,
                    DebugValue::Histogram(samples) => samples.len() as f64,
                };
            }
            self.1.get(name).copied().is_some_and(&holds)
        })
        .await;
    }
}

async fn commits_runs_the_queue_recoveries_and_webhooks_are_measured(db: &Db) {
    // On one thread, so that the recorder sees this test and no other.
    let on_one_thread = || {
        let recorder = DebuggingRecorder::new();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let series = Series(recorder.snapshotter(), BTreeMap::new());
        metrics::with_local_recorder(&recorder, || runtime.block_on(measure(db, series)));
    };
    std::thread::scope(|scope| scope.spawn(on_one_thread).join()).unwrap();
}

async fn measure(db: &Db, mut series: Series) {
    let shop = |it: ReplicaHandlerBuilder| it.agent_name("shop").max_runs(1).lease(LEASE);
    let (a, its_store) = replica(db, "a", shop).await;
    start(&a, "hang").await;
    start(&a, "hang").await;
    series.until("a2a_store_runs agent=shop state=running", |runs| runs == 1.0).await;
    series.until("a2a_store_runs agent=shop state=queued", |runs| runs == 1.0).await;
    let commits = its_store.stats().commits as f64;
    series.until("a2a_store_commit_seconds", |samples| samples == commits).await;
    series.until("a2a_store_commit_writes", |samples| samples == commits).await;

    its_store.close().await;
    let resuming = |it| shop(it).resume(ResumeOptions::new()).push_notifications(unguarded());
    let (b, store) = replica(db, "b", resuming).await;
    series.until("a2a_store_recoveries_total agent=shop outcome=failed", |runs| runs == 2.0).await;
    series.until("a2a_store_runs agent=shop state=running", |runs| runs == 0.0).await;
    series.until("a2a_store_runs agent=shop state=queued", |runs| runs == 0.0).await;

    let (id, _parked) = (start(&b, "hang").await, start(&b, "hang").await);
    series.until("a2a_store_parked_runs agent=shop", |runs| runs >= 1.0).await;
    let url =
        wire::serve(axum::Router::new().fallback(async || axum::http::StatusCode::BAD_GATEWAY))
            .await;
    let config = a2a::TaskPushNotificationConfig { url, ..push_config(&id, "hook") };
    b.create_push_config(&ServiceParams::new(), config).await.unwrap();
    store.cancel(&id).await.unwrap();
    series.until("a2a_store_webhooks_owed", |owed| owed >= 1.0).await;
    series.until("a2a_store_webhooks_age_seconds", |age| age > 0.0).await;
    series
        .until("a2a_store_webhook_requests_total agent=shop outcome=failed", |it| it >= 1.0)
        .await;

    let (id, hook) = (start(&b, "hang").await, Receiver::start(RefusingOver(413, 5000)));
    b.create_push_config(&ServiceParams::new(), hook.config(&id)).await.unwrap();
    store.cancel_with(&id, message(&"long ".repeat(2000))).await.unwrap();
    series.until("a2a_store_webhook_skips_total agent=shop", |it| it == 1.0).await;
    for (outcome, requests) in [("refused", 3.0), ("delivered", 1.0)] {
        let name = format!("a2a_store_webhook_requests_total agent=shop outcome={outcome}");
        series.until(&name, |it| it == requests).await;
    }
    b.shutdown(Duration::ZERO).await;

    assert_eq!(series.1.len(), 13, "no series may hold an id: {:?}", series.1);
}
