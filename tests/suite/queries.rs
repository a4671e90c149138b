//! `TaskQuery`, and the damage that reading and `verify` must not pass over.

use a2a::TaskState;
use a2a_server::PushConfigStore;
use a2a_sql_store::{Error, MAX_KEY_BYTES, Submission, TaskQuery};
use futures::StreamExt;
use serde_json::json;

use crate::support::*;

on_both!(
    page_count_stream_and_summaries_agree_on_every_mix_of_filters,
    the_metadata_index_follows_the_task,
    a_query_that_cannot_be_answered_is_an_error,
    a_stream_meets_each_task_once_while_they_change,
    a_summary_needs_no_artifacts,
    a_damaged_task_is_an_error_and_never_a_gap,
    verify_names_each_kind_of_damage,
    damage_is_named_without_quoting_the_task,
);

async fn page_count_stream_and_summaries_agree_on_every_mix_of_filters(db: &Db) {
    let store = db.store().await;
    // Bit k of a task's number says whether it passes filter k.
    for n in 0..64 {
        let pick = |bit: i64, yes, no| if n >> bit & 1 == 1 { yes } else { no };
        let state =
            if n & 4 != 0 { &arbitrary::STATES[2 + n as usize % 2] } else { &TaskState::Failed };
        let metadata =
            json!({"adapterId": pick(4, "billing", "mail"), "tier": pick(5, "gold", "tin")});
        let task = task(&format!("{n:02}"), state.clone()).in_context(pick(1, "x", "y"));
        let task = task.at(n + (n & 8) * 100).with_metadata(metadata);
        store.for_owner(pick(0, "ann", "bo")).unwrap().put(task).await.unwrap();
    }
    let filters: [fn(TaskQuery) -> TaskQuery; 6] = [
        |query| query.owner("ann"),
        |query| query.context("x"),
        |query| {
            query.state(TaskState::Working).states([TaskState::InputRequired, TaskState::Working])
        },
        |query| query.status_since(time("1970-01-01T00:10:00Z")),
        |query| query.metadata("adapterId", "billing"),
        |query| query.metadata("tier", "gold"),
    ];
    for mask in 0..64 {
        let chosen = (0..6).filter(|bit| mask >> bit & 1 == 1);
        let query = chosen.fold(TaskQuery::new().page_size(100), |query, bit| filters[bit](query));
        let expected: Vec<_> =
            (0..64).filter(|n| n & mask == mask).map(|n| format!("{n:02}")).collect();
        assert_eq!(ids(&matching(&store, query.clone()).await), expected, "{query:?}");
        assert_eq!(store.count(&query).await.unwrap() as usize, expected.len());

        let page = store.page(&query).await.unwrap();
        let summaries = store.summaries(&query).await.unwrap();
        let mut listed = ids(&page.items);
        assert_eq!(Vec::from_iter(summaries.items.iter().map(|it| &it.id)), listed);
        listed.sort();
        assert_eq!(listed, expected);
        assert_eq!((page.total as usize, summaries.total), (expected.len(), page.total));
    }
}

async fn the_metadata_index_follows_the_task(db: &Db) {
    let stores = [db.store().await, db.store().await];
    let finds =
        async |value| stores[0].count(&TaskQuery::new().metadata("k", value)).await.unwrap();
    for (writer, metadata, expected) in [
        (0, json!({"k": "1"}), [1, 0]),
        (0, json!({"k": "2", "long": "x".repeat(5000)}), [0, 1]),
        (1, json!({"k": "1"}), [1, 0]),
        (0, json!({"k": 1}), [0, 0]),
        (0, json!({"k": "2"}), [0, 1]),
        (0, json!(null), [0, 0]),
    ] {
        stores[writer].put(working("t").with_metadata(metadata)).await.unwrap();
        assert_eq!([finds("1").await, finds("2").await], expected);
    }
}

async fn a_query_that_cannot_be_answered_is_an_error(db: &Db) {
    let store = db.store().await;
    let too_long = TaskQuery::new().metadata("k", "x".repeat(MAX_KEY_BYTES + 1));
    assert_mentions(store.count(&too_long).await.unwrap_err(), "the limit is 512");
    assert!(matches!(store.stream(&too_long).next().await, Some(Err(Error::Invalid(_)))));
    for (size, is_ok) in [(0, false), (1, true), (1000, true), (1001, false), (usize::MAX, false)] {
        assert_eq!(store.page(&TaskQuery::new().page_size(size)).await.is_ok(), is_ok);
    }
}

async fn a_stream_meets_each_task_once_while_they_change(db: &Db) {
    let store = db.store_with(a2a_sql_store::StoreOptions::new().max_connections(1)).await;
    let all: Vec<_> = (0..8300).map(|n| format!("{n:04}")).collect();
    put_all(&store, all.iter().zip(0..).map(|(id, n)| working(id).at(n))).await;
    let since =
        |time| TaskQuery::new().status_since(chrono::DateTime::from_timestamp(time, 0).unwrap());
    // Few enough to be chosen in one statement, too many, and no filter.
    for (query, first, later) in
        [(since(8000), 8000, 9001), (since(0), 0, 9002), (TaskQuery::new(), 0, 9003)]
    {
        let (mut stream, mut met) = (store.stream(&query), Vec::new());
        while let Some(task) = stream.next().await {
            met.push(task.unwrap().id);
            if met.len() % 200 == 0 {
                store.put(completed(&all[8300 - met.len()]).at(later)).await.unwrap();
            }
        }
        assert_eq!(met, all[first..]);
    }
}

async fn a_summary_needs_no_artifacts(db: &Db) {
    let store = db.store().await;
    let task = working("t").with_history(&["first"]).with_chunk("x").with_metadata(json!({"k": 1}));
    store.for_owner("ann").unwrap().put(task.clone()).await.unwrap();
    store.append_message("t", message("last")).await.unwrap();
    store.append_artifact("t", artifact("second", Vec::new())).await.unwrap();
    db.execute("UPDATE a2a_task_bodies SET artifacts = 'unreadable'").await;

    let summary = store.summaries(&TaskQuery::new()).await.unwrap().items.remove(0);
    assert_eq!((summary.message_count, summary.artifact_count, summary.version), (2, 2, 3));
    assert_eq!((summary.status, summary.metadata), (task.status, task.metadata));
    assert_eq!(summary.last_message, Some(message("last")));
    assert_eq!((summary.owner.unwrap(), summary.context_id), ("ann".into(), "context".into()));
    assert!(summary.created_at < summary.updated_at);
}

async fn a_damaged_task_is_an_error_and_never_a_gap(db: &Db) {
    let store = db.store().await;
    put_all(&store, ["a", "b", "c"].map(working)).await;
    db.execute("DELETE FROM a2a_task_bodies WHERE task_id = 'b'").await;
    let items: Vec<_> = store.stream(&TaskQuery::new()).collect().await;
    assert!(matches!(&items[..], [Ok(_), Err(Error::Corrupt { id, .. }), Ok(_)] if id == "b"));
    assert!(matches!(store.page(&TaskQuery::new()).await, Err(Error::Corrupt { .. })));
    assert!(matches!(store.record("b").await, Err(Error::Corrupt { .. })));

    db.store().await.put(working("b")).await.unwrap();
    assert_verifies(&store).await;
}

/// The error goes to logs and into a delivery's row, where nothing is encrypted.
async fn damage_is_named_without_quoting_the_task(db: &Db) {
    let store = db.store().await;
    let damage = async |column| db.execute(&format!("UPDATE {column} = '\"private words\"'")).await;
    let mut errors = Vec::new();
    for column in ["a2a_task_bodies SET status", "a2a_task_changes SET history"] {
        store.put(working("t")).await.unwrap();
        store.append_message("t", message("m")).await.unwrap();
        damage(column).await;
        errors.push(store.record("t").await.unwrap_err());
        store.delete("t").await.unwrap();
    }
    let id = &store.submit(Submission::text("hello")).await.unwrap().id;
    store.cancel(id).await.unwrap();
    damage("a2a_task_changes SET event").await;
    let mut events = db.store().await.watch_from(id, 1).await.unwrap();
    errors.push(events.next().await.unwrap().unwrap_err());
    for error in errors {
        assert!(matches!(error, Error::Corrupt { .. }), "{error:?}");
        assert!(!format!("{error:?}").contains("private"), "{error}");
    }
}

async fn verify_names_each_kind_of_damage(db: &Db) {
    let store = db.store().await;
    for (damage, expected) in [
        ("UPDATE a2a_task_bodies SET status = '{'", "\"t\": its status column does not decode"),
        ("DELETE FROM a2a_task_changes", "\"t\": it has 0 of its 1 pending changes"),
        ("UPDATE a2a_task_changes SET history = '['", "\"t\": its changes do not decode"),
        ("UPDATE a2a_tasks SET message_count = 9", "\"t\": message_count disagrees"),
        ("UPDATE a2a_tasks SET status_time = 'x'", "\"t\": status_time disagrees"),
        ("DELETE FROM a2a_task_labels", "\"t\": a2a_task_labels disagrees"),
        (
            "UPDATE a2a_push_configs SET config = 'x'",
            "\"t\": its push config \"c\" does not decode",
        ),
        ("INSERT INTO a2a_task_labels VALUES ('gone', 'k', 'v')", "\"gone\": a2a_task_labels has"),
        ("UPDATE a2a_task_counts SET tasks = tasks + 2", "count of working tasks is off by +2"),
    ] {
        db.execute("DELETE FROM a2a_tasks; DELETE FROM a2a_task_labels").await;
        store.put(working("t").with_metadata(json!({"k": "v"}))).await.unwrap();
        store.append_message("t", message("m")).await.unwrap();
        store.push_configs().save(push_config("t", "c")).await.unwrap();
        assert_verifies(&store).await;

        db.execute(damage).await;
        let report = store.verify(|_| {}).await.unwrap();
        assert_eq!((report.tasks, report.problem_count), (1, 1), "{report:?}");
        assert_mentions(&report.problems[0], expected);
    }
}
