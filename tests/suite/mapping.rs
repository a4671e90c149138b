//! The rows of `docs/switching.md` for stores in other languages. The two Rust traits have their
//! own files.

use std::time::Duration;

use a2a::{Part, TaskState};
use a2a_server::{PushConfigStore, TaskStore};
use a2a_sql_store::{Retention, StoreOptions, TaskQuery};
use serde_json::json;

use crate::support::*;

on_both!(elixirs_task_store, a_map_style_json_file_store);

async fn elixirs_task_store(db: &Db) {
    let store = db.store().await;
    // put, get
    for task in [working("a"), completed("a").at(2), working("b").at(1).in_context("other")] {
        store.put(task.clone()).await.unwrap();
        assert_eq!(store.get(&task.id).await.unwrap(), Some(task));
    }
    // list
    assert_eq!(ids(&matching(&store, TaskQuery::new().context("other")).await), ["b"]);
    // list_all
    let query = TaskQuery::new().status_since(time("1970-01-01T00:00:01Z")).page_size(1);
    let first = store.page(&query).await.unwrap();
    let second = store.page(&query.page_token(first.next_page_token.unwrap())).await.unwrap();
    assert_eq!((ids(&first.items), ids(&second.items), first.total), (vec!["a"], vec!["b"], 2));
    // set, get, list and delete a push config
    let configs = store.push_configs();
    let config = configs.save(push_config("a", "c")).await.unwrap();
    assert_eq!(configs.get("a", "c").await.unwrap(), config);
    assert_eq!(configs.list("a").await.unwrap(), [config]);
    configs.delete("a", "c").await.unwrap();
    assert_eq!(configs.list("a").await.unwrap(), []);
    // delete
    store.delete("a").await.unwrap();
    assert_eq!(store.get("a").await.unwrap(), None);
}

async fn a_map_style_json_file_store(db: &Db) {
    let retention = Retention::new().ended_for(Duration::from_secs(3600)).max_tasks(1000);
    let store = db.store_with(StoreOptions::new().retention(retention.clone())).await;
    let all = TaskQuery::new;
    // set, get, size, iterate
    store.put(working("a").with_metadata(json!({"adapterId": "mail"}))).await.unwrap();
    store.put(completed("b").in_context("other")).await.unwrap();
    assert_eq!(store.get("b").await.unwrap(), Some(completed("b").in_context("other")));
    assert_eq!(store.count(&all()).await.unwrap(), 2);
    assert_eq!(ids(&matching(&store, all()).await), ["a", "b"]);
    // list by state, context and adapter
    for query in [
        all().state(TaskState::Working),
        all().context("context"),
        all().metadata("adapterId", "mail"),
    ] {
        assert_eq!(ids(&matching(&store, query).await), ["a"]);
    }
    // add, update and get messages; add an artifact; summarize; clear messages
    store.append_message("a", message("m")).await.unwrap();
    let edit =
        |task: &mut a2a::Task| task.history.as_mut().unwrap()[0].parts = vec![Part::text("new")];
    store.modify("a", edit).await.unwrap();
    assert_eq!(stored(&store, "a").await.history.unwrap()[0].text(), Some("new"));
    store.append_artifact("a", artifact("x", Vec::new())).await.unwrap();
    let summary = store.summaries(&all().context("context")).await.unwrap().items.remove(0);
    assert_eq!((summary.message_count, summary.artifact_count), (1, 1));
    assert_eq!(store.modify("a", |task| task.history = None).await.unwrap().task.history, None);
    // delete
    assert!(store.delete("a").await.unwrap());
    // the cap, and the time to live
    put_all(&store, (0..1000).map(|n| completed(&n.to_string()))).await;
    assert_eq!((store.count(&all()).await.unwrap(), store.get("b").await.unwrap()), (1000, None));
    db.execute("UPDATE a2a_tasks SET ended_at = ended_at - 3600000000000 WHERE id = '7'").await;
    store.prune(&retention).await.unwrap();
    assert_eq!((store.count(&all()).await.unwrap(), store.get("7").await.unwrap()), (999, None));
}
