//! The SDK's `list`, as A2A 1.0 specifies it.

use a2a::error_code::INVALID_PARAMS;
use a2a::{ListTasksRequest, ListTasksResponse, TaskState};
use a2a_server::TaskStore;
use a2a_sql_store::{SqlTaskStore, TaskQuery};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::*;

on_both!(
    pages_run_newest_first_with_exact_totals,
    a_token_outlives_its_task,
    a_task_updated_during_a_walk_moves_to_the_front,
    filters_combine_and_empty_ones_mean_none,
    the_time_filter_is_inclusive_to_the_nanosecond,
    history_artifacts_and_page_size_follow_the_request,
    any_token_continues_after_its_task,
    a_damaged_token_is_refused_or_is_a_place,
);

async fn list(store: &SqlTaskStore, request: Value) -> ListTasksResponse {
    store.list(&from_json(request)).await.unwrap()
}

async fn pages_run_newest_first_with_exact_totals(db: &Db) {
    let store = db.store().await;
    let dated = [completed("old").at(-5), working("B").at(9), completed("a").at(9)];
    put_all(&store, dated.into_iter().chain([working("é").at(9), working("x"), completed("y")]))
        .await;
    let (mut token, mut pages) = (String::new(), Vec::new());
    for _ in 0..3 {
        let page = list(&store, json!({"pageSize": 2, "pageToken": token})).await;
        assert_eq!((page.total_size, page.page_size), (6, 2));
        pages.push(ids(&page.tasks).join(" "));
        token = page.next_page_token;
    }
    assert_eq!(pages, ["é a", "B old", "y x"]);
    assert_eq!(token, "");
}

async fn a_token_outlives_its_task(db: &Db) {
    let store = db.store().await;
    put_all(&store, [working("c").at(3), working("b").at(2), working("a").at(1)]).await;
    let token = list(&store, json!({"pageSize": 2})).await.next_page_token;
    store.delete("b").await.unwrap();
    assert_eq!(ids(&list(&store, json!({"pageToken": token})).await.tasks), ["a"]);
    store.delete("a").await.unwrap();
    let empty = list(&store, json!({"pageToken": token})).await;
    assert_eq!((empty.tasks.len(), empty.total_size), (0, 1));
}

async fn a_task_updated_during_a_walk_moves_to_the_front(db: &Db) {
    let store = db.store().await;
    put_all(&store, [working("c").at(3), working("b").at(2), working("a").at(1)]).await;
    let token = list(&store, json!({"pageSize": 1})).await.next_page_token;
    store.update(working("a").at(4)).await.unwrap();
    assert_eq!(ids(&list(&store, json!({"pageToken": token})).await.tasks), ["b"]);
    assert_eq!(ids(&list(&store, json!({})).await.tasks), ["a", "c", "b"]);
}

async fn filters_combine_and_empty_ones_mean_none(db: &Db) {
    let store = db.store().await;
    let elsewhere = [working("c").at(2).in_context("other"), task("d", TaskState::Unspecified)];
    put_all(&store, [working("a").at(4), completed("b").at(3)].into_iter().chain(elsewhere)).await;
    let since = "1970-01-01T00:00:03Z";
    for (request, expected) in [
        (json!({"contextId": "", "pageToken": "", "status": "TASK_STATE_UNSPECIFIED"}), "a b c d"),
        (json!({"contextId": "other"}), "c"),
        (json!({"status": "TASK_STATE_WORKING"}), "a c"),
        (json!({"status": "TASK_STATE_WORKING", "contextId": "context"}), "a"),
        (json!({"statusTimestampAfter": since}), "a b"),
        (json!({"statusTimestampAfter": since, "status": "TASK_STATE_COMPLETED"}), "b"),
        (json!({"statusTimestampAfter": since, "contextId": "other"}), ""),
    ] {
        let page = list(&store, request.clone()).await;
        assert_eq!(ids(&page.tasks).join(" "), expected, "{request}");
        assert_eq!(page.total_size as usize, page.tasks.len(), "{request}");
    }
}

async fn the_time_filter_is_inclusive_to_the_nanosecond(db: &Db) {
    let store = db.store().await;
    let mut task = working("t");
    let at = time("2026-03-01T09:00:00.000000005Z");
    task.status.timestamp = Some(at);
    put_all(&store, [task, working("undated")]).await;
    let nanosecond = chrono::Duration::nanoseconds(1);
    let (dawn, dusk) =
        (chrono::DateTime::<chrono::Utc>::MIN_UTC, chrono::DateTime::<chrono::Utc>::MAX_UTC);
    for (since, total) in
        [(dawn, 1), (at - nanosecond, 1), (at, 1), (at + nanosecond, 0), (dusk, 0)]
    {
        let request =
            ListTasksRequest { status_timestamp_after: Some(since), ..from_json(json!({})) };
        assert_eq!(store.list(&request).await.unwrap().total_size, total, "{since}");
    }
}

async fn history_artifacts_and_page_size_follow_the_request(db: &Db) {
    let store = db.store().await;
    put_all(&store, (0..120).map(|n| working(&n.to_string()))).await;
    store.update(working("0").at(1).with_history(&["a", "b", "c"]).with_chunk("x")).await.unwrap();
    let first = async |request| list(&store, request).await.tasks.remove(0);
    assert_eq!(first(json!({})).await.message_ids(), ["a", "b", "c"]);
    assert_eq!(first(json!({"historyLength": 2})).await.message_ids(), ["b", "c"]);
    assert_eq!(first(json!({"historyLength": 0})).await.message_ids(), [""; 0]);
    assert_eq!(first(json!({})).await.artifacts, None);
    assert_eq!(first(json!({"includeArtifacts": true})).await.chunks(), ["x"]);
    for size in [None, Some(-1), Some(0), Some(7), Some(i32::MAX)] {
        let expected = a2a_server::pagination::resolve_page_size(size);
        assert_eq!(list(&store, json!({"pageSize": size})).await.tasks.len(), expected);
    }
}

async fn any_token_continues_after_its_task(db: &Db) {
    let store = db.store().await;
    arbitrary::check(20, prop::collection::vec(arbitrary::task(), 1..8), async |tasks| {
        db.execute("DELETE FROM a2a_tasks").await;
        for task in tasks {
            let _duplicate = store.create(task).await;
        }
        let mut expected = all_tasks(&store).await;
        expected.sort_by_key(|task| std::cmp::Reverse((task.status.timestamp, task.id.clone())));
        let mut token = Some(String::new());
        for task in expected {
            let query = TaskQuery::new().page_size(1).page_token(token.unwrap());
            let page = store.page(&query).await.unwrap();
            assert_eq!(page.items, [task]);
            token = page.next_page_token;
        }
        assert_eq!(token, None);
    });
}

async fn a_damaged_token_is_refused_or_is_a_place(db: &Db) {
    let store = db.store().await;
    put_all(&store, [working("b").at(2), working("a").at(1)]).await;
    let token = list(&store, json!({"pageSize": 1})).await.next_page_token;
    let cut_short = (1..token.len()).map(|length| token[..length].to_owned());
    for bad in cut_short.chain(["5".to_owned(), "\0".to_owned(), "A".repeat(100_000)]) {
        assert_eq!(code(store.list(&from_json(json!({"pageToken": bad}))).await), INVALID_PARAMS);
    }
    arbitrary::check(500, arbitrary::damaged(Just(token.into_bytes())), async |token| match store
        .list(&from_json(json!({"pageToken": String::from_utf8_lossy(&token)})))
        .await
    {
        Ok(page) => assert_eq!(page.total_size, 2),
        Err(error) => assert_eq!(error.code, INVALID_PARAMS),
    });
}
