//! What an operator can find out about a task that has failed.

use a2a::{A2AError, TaskState};
use a2a_server::{AgentExecutor, ExecutorContext, RequestHandler};
use a2a_sql_store::{ExportFormat, ImportOptions, ReplicaHandler, SqlTaskStore};
use serde_json::json;

use crate::observability::Reporter;
use crate::resuming::server::*;
use crate::support::agent::Scripted;
use crate::support::child::{Child, Role, report};
use crate::support::wire::*;
use crate::support::*;

on_both!(
    an_error_and_a_panic_each_have_a_reason_and_a_text_for_operators,
    the_text_is_cut_and_goes_with_its_task,
    the_log_names_the_task_in_one_line_and_in_the_agents_own,
);

/// Returns the task's id.
async fn fail(handler: &ReplicaHandler, store: &SqlTaskStore, text: &str) -> String {
    handler.send_message(&Default::default(), say(text)).await.unwrap_err();
    all_tasks(store).await.pop().unwrap().id
}

async fn last_error(store: &SqlTaskStore, id: &str) -> Option<String> {
    store.record(id).await.unwrap().unwrap().last_error
}

async fn an_error_and_a_panic_each_have_a_reason_and_a_text_for_operators(db: &Db) {
    let store = db.store().await;
    let handler = ReplicaHandler::new(Scripted, store.clone());
    for (script, code, text) in [
        ("orphan", "agent-error", "a chunk is appended to an artifact that does not exist"),
        ("stray", "agent-error", "the event is for another task"),
        ("panic", "agent-panic", "the script says so"),
    ] {
        let id = fail(&handler, &store, script).await;
        let task =
            handler.get_task(&Default::default(), from_json(json!({"id": id}))).await.unwrap();
        assert_eq!(reason(&task.status).as_deref(), Some(code));
        assert_eq!(last_error(&store, &id).await.as_deref(), Some(text));
        assert!(!json!(task).to_string().contains(text));
    }
}

/// Logs, and then fails with its message's text.
struct Failing;

impl AgentExecutor for Failing {
    fn execute(&self, context: ExecutorContext) -> Events {
        tracing::warn!("the agent is called");
        Box::pin(futures::stream::once(async move {
            tokio::task::yield_now().await;
            tracing::warn!("the agent is polled");
            Err(A2AError::internal(context.message.unwrap().text().unwrap()))
        }))
    }

    fn cancel(&self, _: ExecutorContext) -> Events {
        Box::pin(futures::stream::empty())
    }
}

async fn the_text_is_cut_and_goes_with_its_task(db: &Db) {
    let (store, copy) = (db.store().await, db.sibling().await);
    let handler = ReplicaHandler::new(Failing, store.clone());
    let id = fail(&handler, &store, &format!("\0{}", "é".repeat(5000))).await;
    let expected = Some(format!(" {}", "é".repeat(2047)));
    store.modify(&id, |task| task.history = None).await.unwrap();
    assert_eq!(last_error(&store, &id).await, expected);

    let (copy, backup) = (copy.store().await, export(&store, ExportFormat::Backup).await);
    assert!(
        copy.import(backup.as_bytes(), &ImportOptions::new(), |_| {}).await.unwrap().is_clean()
    );
    assert_eq!(last_error(&copy, &id).await, expected);

    let without = backup.replace("lastError", "ignored");
    assert_eq!(
        copy.import(without.as_bytes(), &ImportOptions::new().replace(true), |_| {})
            .await
            .unwrap()
            .replaced,
        1
    );
    assert_eq!(last_error(&copy, &id).await, None);

    assert!(store.delete(&id).await.unwrap());
    db.assert_no_task_rows().await;
    store.put(task(&id, TaskState::Failed)).await.unwrap();
    assert_eq!(last_error(&store, &id).await, None);
}

/// Runs in a child, because only a global subscriber hears spawned tasks.
pub async fn fail_and_log(url: &str) {
    let log = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_ansi(false);
    log.with_writer(|| Reporter).init();
    let store = SqlTaskStore::connect(url).await.unwrap();
    let id = fail(&ReplicaHandler::new(Failing, store.clone()), &store, "no\nmodel").await;
    report(format_args!("ids {id} {}", stored(&store, &id).await.context_id));
}

async fn the_log_names_the_task_in_one_line_and_in_the_agents_own(db: &Db) {
    let (_, mut lines) = Child::start(Role::Failing { url: db.url.clone() }).finish().await;
    let ids = lines.pop().unwrap();
    let ["ids", id, context_id] = Vec::from_iter(ids.split(' '))[..] else { panic!("{ids}") };
    lines.retain(|line| line.contains(id));
    let [called, polled, failed] = &lines[..] else { panic!("{lines:#?}") };
    let span = format!("a2a_run{{task_id={id:?} context_id={context_id:?} attempt=1}}");
    assert_mentions(called, &span);
    assert_mentions(polled, &span);
    assert_mentions(
        failed,
        &format!(r#"a run failed task_id={id:?} reason="agent-error" error="no\nmodel""#),
    );
}
