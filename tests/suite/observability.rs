//! Spans, logs, counters and health.

use a2a::{Part, SendMessageRequest, SendMessageResponse, StreamResponse, TaskState};
use a2a_server::{
    AgentExecutor, ExecutorContext, HttpPushSenderConfig, PushConfigStore, RequestHandler,
    ServiceParams, TaskStore,
};
use a2a_sql_store::{ExportFormat, ImportOptions, ReplicaHandler, SqlTaskStore, TaskQuery};
use futures::{StreamExt, TryStreamExt};
use serde_json::json;
use tracing_subscriber::fmt::format::FmtSpan;

use crate::support::agent::Scripted;
use crate::support::child::{Child, Role, report};
use crate::support::wire::{Events, Webhook, answer, say};
use crate::support::*;
use crate::webhooks::delivery_when;
use crate::webhooks::receiver::{Behaviour, Receiver};

on_both!(
    spans_follow_the_conventions_and_hold_no_payload_or_secret,
    counters_and_status_follow_the_work,
);

/// Sends a child's log to its parent.
pub struct Reporter;

impl std::io::Write for Reporter {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        String::from_utf8_lossy(bytes).lines().for_each(report);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// The scripted agent, with a secret in each chunk.
struct Confiding;

impl AgentExecutor for Confiding {
    fn execute(&self, context: ExecutorContext) -> Events {
        let confide = |mut event| {
            if let StreamResponse::ArtifactUpdate(update) = &mut event {
                update.artifact.parts = vec![Part::text("secret-chunk")];
            }
            event
        };
        Scripted.execute(context).map_ok(confide).boxed()
    }

    fn cancel(&self, context: ExecutorContext) -> Events {
        // The scripted agent would itself report the metadata.
        Scripted.cancel(ExecutorContext { metadata: None, ..context })
    }
}

/// Turns that ask, fail, are canceled and are cut off by a shutdown.
async fn run_turns(db: &Db, store: &SqlTaskStore) {
    let handler = ReplicaHandler::builder(Confiding, store.clone())
        .owners(|_, _| Ok("private-owner".to_owned()))
        .push_notifications(HttpPushSenderConfig { validate_urls: false, ..Default::default() })
        .build();
    let params = ServiceParams::from([("x-api-key".to_owned(), vec!["secret-key".to_owned()])]);
    let metadata = json!({"note": "secret-metadata"});
    let send = async |request, configuration| {
        let (configuration, metadata) = (from_json(configuration), from_json(metadata.clone()));
        let request = SendMessageRequest { configuration, metadata, ..request };
        match handler.send_message(&params, request).await? {
            SendMessageResponse::Task(task) => Ok::<_, a2a::A2AError>(task.id),
            SendMessageResponse::Message(message) => panic!("expected a task: {message:?}"),
        }
    };
    let webhook = Webhook::start().await;
    let with_webhook = json!({"taskPushNotificationConfig": webhook.config("")});
    let id = send(say("secret-message ask"), with_webhook).await.unwrap();
    send(answer(&id, "secret-answer orphan"), json!({})).await.unwrap_err();
    webhook.assert_hears_once(db, "TASK_STATE_FAILED").await;
    send(say("secret-message burst=2"), json!({})).await.unwrap();
    for hook in
        [Receiver::refusing(), Receiver::start(Behaviour::Redirecting(302, "/secret".into()))]
    {
        let url = hook.url.replace("//", "//secret-user:secret-password@") + "?secret-query";
        let config = json!({"taskPushNotificationConfig": {"url": url, "token": "secret-token"}});
        let id = send(say("secret-message"), config).await.unwrap();
        let delivery = delivery_when(store, &id, |it| it.tries > 0).await;
        tracing::info!(?delivery, "an application logs a delivery");
    }

    let hang = || send(say("secret-message hang"), json!({"returnImmediately": true}));
    let cancel = from_json(json!({"id": hang().await.unwrap(), "metadata": metadata}));
    handler.cancel_task(&params, cancel).await.unwrap();
    hang().await.unwrap();
    handler.shutdown(std::time::Duration::ZERO).await;
}

/// Runs in a child, because only a global subscriber hears spawned tasks and SQLite's threads.
/// Every payload and credential holds the word "secret", and every id the word "private".
pub async fn work_and_log(url: &str) {
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .with_ansi(false)
        .with_span_events(FmtSpan::CLOSE)
        .with_writer(|| Reporter)
        .init();
    let task = |id: &str| working(id).with_history(&["secret-message"]);
    let error = SqlTaskStore::connect(&format!("{url}?sslpassword=secret-key")).await.unwrap_err();
    tracing::info!(?error, "an application logs a refused URL");
    let store = SqlTaskStore::connect(url).await.unwrap();
    tracing::info!(?store, "an application logs its store");

    let (id, owned) = ("private-task", store.for_owner("private-owner").unwrap());
    owned.create(task(id)).await.unwrap();
    let mut events = owned.watch(id).await.unwrap();
    owned.update(task(id).with_chunk("secret-chunk")).await.unwrap();
    owned.append_message(id, message("secret-answer")).await.unwrap();
    owned.modify(id, |task| task.artifacts = None).await.unwrap();
    owned.get(id).await.unwrap().unwrap();
    owned.page(&TaskQuery::new()).await.unwrap();
    owned.push_configs().save(push_config(id, "private-config")).await.unwrap();
    owned.push_configs().for_task(id).await.unwrap();
    owned.cancel(id).await.unwrap();
    while events.next().await.is_some() {}

    let mut backup = Vec::new();
    store.export(ExportFormat::Backup, &mut backup, |_| {}).await.unwrap();
    assert!(store.delete(id).await.unwrap());
    assert!(store.import(&backup[..], &ImportOptions::new(), |_| {}).await.unwrap().is_clean());
    assert_verifies(&store).await;
    run_turns(&Db::at(url), &store).await;

    store.update(task("private-missing")).await.unwrap_err();
    store.push_configs().save(push_config(id, "refused")).await.unwrap_err();
    // A write lane logs a refusal only when several writes shared the commit.
    eventually("a shared commit fails", async || {
        let writes = (0..32).map(|n| store.put(task(&format!("refused-{n}"))));
        for refused in futures::future::join_all(writes).await {
            tracing::info!(error = ?refused.unwrap_err(), "an application logs its error");
        }
        store.stats().retries > 0
    })
    .await;
    store.close().await;
}

async fn spans_follow_the_conventions_and_hold_no_payload_or_secret(db: &Db) {
    db.store().await.close().await;
    for (table, column) in [("a2a_task_bodies", "task_id"), ("a2a_push_configs", "config_id")] {
        // Postgres quotes the whole row in the details of a failed check.
        db.execute(&db.pick(
            format!(
                "CREATE TRIGGER refuse_{column} BEFORE INSERT ON {table} \
                 WHEN NEW.{column} LIKE '%refused%' BEGIN SELECT RAISE(ABORT, 'refused'); END"
            ),
            format!("ALTER TABLE {table} ADD CHECK ({column} NOT LIKE '%refused%')"),
        ))
        .await;
    }
    // The server's own password may be a common word, so the child gets one that we can look for.
    let role = format!("a2a_test_{}", uuid::Uuid::new_v4().simple());
    let mut url = db.url.clone();
    if db.is_postgres() {
        db.execute(&format!(
            "CREATE ROLE {role} LOGIN PASSWORD 'secret-password'; \
             GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}"
        ))
        .await;
        let mut login = url::Url::parse(&url).unwrap();
        login.set_username(&role).unwrap();
        login.set_password(Some("secret-password")).unwrap();
        url = login.into();
    }
    let (succeeded, lines) = Child::start(Role::Logger { url }).finish().await;
    if db.is_postgres() {
        db.execute(&format!("DROP OWNED BY {role}; DROP ROLE {role}")).await;
    }
    assert!(succeeded, "{lines:#?}");

    for line in &lines {
        assert!(!line.contains("secret"), "{line}");
        // An event may name a task, but a span may not.
        assert!(!(line.contains("close time.busy=") && line.contains("private")), "{line}");
    }
    let log = lines.join("\n");
    for expected in [
        db.pick("db.system.name=\"sqlite\"", "db.system.name=\"postgresql\""),
        "otel.name=create a2a_tasks otel.kind=\"client\"",
        "db.operation.name=\"list\"",
        "db.operation.name=\"update\" error.type=\"not_found\"",
        "db.response.status_code=",
        "close time.busy=",
        "the task store failed error=the database failed",
        "a commit failed; trying again",
        "a run failed",
    ] {
        assert_mentions(&log, expected);
    }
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
