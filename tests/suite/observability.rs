//! Spans, logs, counters and health.

use std::sync::{Arc, Mutex};

use a2a::TaskState;
use a2a_server::{PushConfigStore, TaskStore};
use a2a_sql_store::{SqlTaskStore, TaskQuery};
use tracing::instrument::WithSubscriber;
use tracing_subscriber::fmt::format::FmtSpan;

use crate::support::*;

on_both!(
    spans_follow_the_conventions_and_hold_no_payload_or_secret,
    counters_and_status_follow_the_work,
);

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

async fn spans_follow_the_conventions_and_hold_no_payload_or_secret(db: &Db) {
    let log = Log::default();
    let writer = log.clone();
    let subscriber =
        tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).with_ansi(false);
    let subscriber =
        subscriber.with_span_events(FmtSpan::CLOSE).with_writer(move || writer.clone());
    // With only one subscriber, `tracing` would let other tests' threads switch these spans off.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let work = async {
        let separator = if db.url.contains('?') { '&' } else { '?' };
        let url = db.pick(db.url.clone(), format!("{}{separator}sslpassword=secret-key", db.url));
        let store = SqlTaskStore::connect(&url).await.unwrap();
        store.create(working("t").with_history(&["secret-payload"])).await.unwrap();
        store.push_configs().save(push_config("t", "c")).await.unwrap();
        store.page(&TaskQuery::new()).await.unwrap();
        store.update(working("missing")).await.unwrap_err();
        db.execute("DROP TABLE a2a_push_configs").await;
        store.push_configs().save(push_config("t", "c")).await.unwrap_err();
    };
    work.with_subscriber(subscriber.finish()).await;

    let log = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
    for expected in [
        db.pick("db.system.name=\"sqlite\"", "db.system.name=\"postgresql\""),
        "otel.name=create a2a_tasks otel.kind=\"client\"",
        "db.operation.name=\"list\"",
        "db.operation.name=\"update\" error.type=\"not_found\"",
        "db.response.status_code=",
        "the task store failed error=the database failed",
    ] {
        assert_mentions(&log, expected);
    }
    assert!(!log.contains("secret") && !log.contains("a2a:a2a"), "{log}");
}

async fn counters_and_status_follow_the_work(db: &Db) {
    let (store, other) = (db.store().await, db.store().await);
    store.health().await.unwrap();
    store.create(working("t")).await.unwrap();
    store.update(working("t").with_chunk("x")).await.unwrap();
    other.update(completed("t")).await.unwrap();

    let stats = store.stats();
    assert_eq!((stats.writes, stats.commits, stats.largest_batch, stats.retries), (2, 2, 1, 0));
    assert_eq!((stats.cache_hits, stats.cache_misses, other.stats().cache_misses), (1, 0, 1));
    assert_eq!((stats.connections_in_use, other.stats().cached_bytes), (0, 0));
    assert!(stats.connections_open > 0 && stats.cached_bytes > 0);

    let mut status = store.status().await.unwrap();
    status.tasks_by_state.retain(|(_, tasks)| *tasks > 0);
    assert_eq!(status.tasks_by_state, [(TaskState::Completed, 1)]);
    assert!(status.bytes_on_disk > 0);
}
