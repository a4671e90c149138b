//! Finding tasks by how long they have been quiet, and by their context.

use a2a::TaskState;
use a2a_sql_store::{SqlTaskStore, TaskQuery};
use chrono::DateTime;
use futures::TryStreamExt;
use serde_json::json;

use crate::support::*;

on_both!(before_holds_for_pages_counts_and_streams, a_conversation_is_in_order_of_creation);

async fn before_holds_for_pages_counts_and_streams(db: &Db) {
    let store = db.store().await;
    let ann = store.for_owner("ann").unwrap();
    let timed = |n: i64| working(&format!("t{n}")).at(n).with_metadata(json!({"k": "v"}));
    put_all(&ann, (1..=9).map(timed).chain([working("timeless").with_metadata(json!({"k": "v"}))]))
        .await;
    let second = |n| DateTime::from_timestamp(n, 0).unwrap();
    let all = TaskQuery::new();
    for query in [
        all.clone(),
        all.clone().owner("ann"),
        all.clone().context("context"),
        all.clone().metadata("k", "v"),
        all.clone().state(TaskState::Working),
    ] {
        let quiet = query.clone().status_before(second(6));
        assert_eq!(ids(&matching(&store, quiet.clone()).await), ["t1", "t2", "t3", "t4", "t5"]);
        assert_eq!(store.count(&quiet.clone().status_since(second(4))).await.unwrap(), 2);

        let first = store.page(&quiet.clone().page_size(3)).await.unwrap();
        assert_eq!((ids(&first.items), first.total), (vec!["t5", "t4", "t3"], 5), "{query:?}");
        let rest =
            store.page(&quiet.clone().page_token(first.next_page_token.unwrap())).await.unwrap();
        assert_eq!((ids(&rest.items), rest.total), (vec!["t2", "t1"], 5));

        let from_the_top = store.page(&query.page_size(1)).await.unwrap().next_page_token.unwrap();
        assert_eq!(store.page(&quiet.page_token(from_the_top)).await.unwrap().items.len(), 5);
    }
}

async fn said(store: &SqlTaskStore, context: &str, last: Option<usize>) -> Vec<String> {
    store
        .conversation(&TaskQuery::new().context(context), last)
        .map_ok(|task| task.id)
        .try_collect()
        .await
        .unwrap()
}

async fn a_conversation_is_in_order_of_creation(db: &Db) {
    let store = db.store().await;
    let (ann, bo) = (store.for_owner("ann").unwrap(), store.for_owner("bo").unwrap());
    // Neither the ids nor the status times are in that order.
    for (n, id) in ["m", "z", "a"].into_iter().enumerate() {
        ann.put(working(id).at(9 - n as i64).with_history(&[id]).with_chunk(id)).await.unwrap();
    }
    bo.put(working("intruder")).await.unwrap();
    ann.put(working("elsewhere").in_context("other")).await.unwrap();
    ann.set_status("m", status(TaskState::Completed)).await.unwrap();

    assert_eq!(said(&ann, "context", None).await, ["m", "z", "a"]);
    assert_eq!(said(&ann, "context", Some(2)).await, ["z", "a"]);
    assert_eq!(said(&bo, "context", Some(usize::MAX)).await, ["intruder"]);
    for (context, last) in [("context", Some(0)), ("missing", None), ("\0", None)] {
        assert_eq!(said(&ann, context, last).await, [""; 0]);
    }
    let last =
        async |query: TaskQuery| ann.conversation(&query, Some(1)).try_collect::<Vec<_>>().await;
    let query = TaskQuery::new().context("context");
    assert_eq!(last(query.clone()).await.unwrap(), [stored(&store, "a").await]);
    let brief =
        last(query.state(TaskState::Completed).include_artifacts(false).history_length(0)).await;
    assert_eq!(brief.unwrap(), [completed("m").with_history(&[])]);
    assert_mentions(last(TaskQuery::new()).await.unwrap_err(), "needs a context");

    let long = Vec::from_iter((0..600).map(|n| format!("{}", 1000 - n)));
    for id in &long {
        store.put(working(id).in_context("long")).await.unwrap();
    }
    assert_eq!(said(&store, "long", None).await, long);
}
