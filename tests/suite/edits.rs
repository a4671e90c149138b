//! Versions, compare-and-swap and atomic edits.

use a2a::{Part, TaskState};
use a2a_server::PushConfigStore;
use a2a_sql_store::{ConflictReason, Error};
use futures::future::join_all;
use serde_json::json;

use crate::support::child::{Role, run_together};
use crate::support::*;

on_both!(
    a_record_has_its_version_and_times,
    compare_and_swap_reports_a_conflict,
    modify_loses_no_concurrent_change,
    modify_notices_a_task_that_was_replaced_at_the_same_version,
    sixty_four_writers_in_two_processes_lose_no_message,
    edits_work_on_an_ended_task_but_cannot_change_its_state,
    edits_of_a_missing_task_are_not_found,
    delete_is_idempotent_and_leaves_no_row,
    find_active_picks_the_open_task_written_last,
);

async fn a_record_has_its_version_and_times(db: &Db) {
    let store = db.store().await;
    let record = async || store.record("t").await.unwrap().unwrap();
    let start = ::time::OffsetDateTime::now_utc();
    assert_eq!(store.put(working("t")).await.unwrap(), 1);
    let new = record().await;
    assert!(start <= new.created_at && new.created_at == new.updated_at && new.ended_at.is_none());

    assert_eq!(store.put(completed("t").at(0)).await.unwrap(), 2);
    let ended = record().await;
    assert_eq!((ended.created_at, ended.ended_at), (new.created_at, Some(ended.updated_at)));
    store.put(completed("t")).await.unwrap();
    assert_eq!(record().await.ended_at, ended.ended_at);
    assert!(record().await.updated_at > ended.updated_at);
    assert!(matches!(store.put(working("t")).await, Err(Error::Terminal { .. })));
}

async fn compare_and_swap_reports_a_conflict(db: &Db) {
    let (first, second) = (db.store().await, db.store().await);
    first.put(working("t")).await.unwrap();
    assert_eq!(second.compare_and_swap(working("t").with_chunk("won"), 1).await.unwrap(), 2);
    for version in [0, 1, 3, u64::MAX] {
        let error = first.compare_and_swap(working("t"), version).await.unwrap_err();
        assert!(matches!(error, Error::Conflict {
            reason: ConflictReason::Version { expected, actual: 2, .. }, ..
        } if expected == version));
    }
    assert_eq!(stored(&first, "t").await.chunks(), ["won"]);
    assert_eq!(first.compare_and_swap(completed("t"), 2).await.unwrap(), 3);
}

async fn modify_loses_no_concurrent_change(db: &Db) {
    let stores = [db.store().await, db.store().await];
    stores[0].put(working("t")).await.unwrap();
    let merge = async |n: usize| {
        let add_key = |task: &mut a2a::Task| {
            task.metadata.get_or_insert_default().insert(n.to_string(), json!("set"));
        };
        stores[n % 2].modify("t", add_key).await.unwrap().version
    };
    let mut versions = join_all((0..40).map(merge)).await;
    versions.sort();
    assert_eq!(versions, Vec::from_iter(2..=41));
    assert_eq!(stored(&stores[0], "t").await.metadata.unwrap().len(), 40);
    let renamed = stores[0].modify("t", |task| task.id.push('!')).await;
    assert!(matches!(renamed, Err(Error::Invalid(_))));
    assert_verifies(&stores[0]).await;
}

async fn modify_notices_a_task_that_was_replaced_at_the_same_version(db: &Db) {
    let (store, other) = (db.store().await, db.store().await);
    store.put(working("t").with_chunk("old")).await.unwrap();
    let mut interference = Some(async {
        other.delete("t").await.unwrap();
        other.put(working("t").with_chunk("new")).await.unwrap();
    });
    let modified = store.modify("t", |task| {
        if let Some(work) = interference.take() {
            tokio::task::block_in_place(|| tokio::runtime::Handle::current().block_on(work));
        }
        task.push_chunk("added");
    });
    assert_eq!(modified.await.unwrap().task.chunks(), ["new", "added"]);
}

async fn sixty_four_writers_in_two_processes_lose_no_message(db: &Db) {
    let store = db.store().await;
    store.put(working("shared")).await.unwrap();
    let appender = |name: &str| Role::Appender {
        url: db.url.clone(),
        name: name.into(),
        writers: 32,
        each: 5,
    };
    run_together([appender("a"), appender("b")]).await;

    let record = store.record("shared").await.unwrap().unwrap().stored;
    let messages = record.task.message_ids();
    assert_eq!((messages.len(), record.version), (320, 321));
    for writer in (0..32).flat_map(|n| [format!("a-{n}-"), format!("b-{n}-")]) {
        let own: Vec<_> = messages.iter().filter_map(|id| id.strip_prefix(&writer)).collect();
        assert_eq!(own, ["0", "1", "2", "3", "4"]);
    }
}

async fn edits_work_on_an_ended_task_but_cannot_change_its_state(db: &Db) {
    let store = db.store().await;
    store.put(working("t").with_chunk("first")).await.unwrap();
    assert_eq!(store.set_status("t", status(TaskState::Completed)).await.unwrap(), 2);
    assert_eq!(store.append_message("t", message("thanks")).await.unwrap(), 3);
    let same_id = artifact("stream", vec![Part::text("second")]);
    assert_eq!(store.append_artifact("t", same_id).await.unwrap(), 4);
    store.modify("t", |task| task.metadata = from_json(json!({"rating": 5}))).await.unwrap();

    let reopened = store.set_status("t", status(TaskState::Working)).await;
    assert!(matches!(reopened, Err(Error::Terminal { .. })));
    let failed = store.modify("t", |task| task.status.state = TaskState::Failed).await;
    assert!(matches!(failed, Err(Error::Terminal { .. })));
    let task = stored(&store, "t").await;
    assert_eq!((task.chunks(), task.message_ids()), (vec!["first", "second"], vec!["thanks"]));
    assert_eq!(task.artifacts.unwrap().len(), 2);
}

async fn edits_of_a_missing_task_are_not_found(db: &Db) {
    let store = db.store().await;
    for result in [
        store.set_status("t", status(TaskState::Working)).await,
        store.append_message("t", message("m")).await,
        store.append_artifact("t", artifact("a", Vec::new())).await,
        store.compare_and_swap(working("t"), 1).await,
        store.modify("t", |_| {}).await.map(|stored| stored.version),
    ] {
        assert!(matches!(result, Err(Error::NotFound { .. })), "{result:?}");
    }
}

async fn delete_is_idempotent_and_leaves_no_row(db: &Db) {
    let store = db.store().await.for_owner("ann").unwrap();
    store.put(working("t").with_metadata(json!({"k": "v"}))).await.unwrap();
    store.append_message("t", message("pending")).await.unwrap();
    store.set_status("t", status(TaskState::InputRequired)).await.unwrap();
    store.push_configs().save(push_config("t", "c")).await.unwrap();
    assert!(store.delete("t").await.unwrap());
    assert!(!store.delete("t").await.unwrap());
    db.assert_no_task_rows().await;
    assert_eq!(db.rows_in("a2a_task_counts WHERE owner <> '' OR tasks <> 0").await, 0);
}

async fn find_active_picks_the_open_task_written_last(db: &Db) {
    let store = db.store().await;
    let active = async || store.find_active("context").await.unwrap().map(|it| it.stored.task.id);
    assert_eq!(active().await, None);
    for task in
        [working("a").at(9), working("b").at(1), completed("c"), working("d").in_context("x")]
    {
        store.put(task).await.unwrap();
    }
    assert_eq!(active().await.unwrap(), "b");
    store.append_message("a", message("m")).await.unwrap();
    assert_eq!(active().await.unwrap(), "a");
    store.cancel("a").await.unwrap();
    assert_eq!(active().await.unwrap(), "b");
}
