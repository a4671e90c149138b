//! Each limit, just below and just above.

use std::sync::Arc;

use a2a::error_code::*;
use a2a::{Part, Task, TaskState};
use a2a_server::{DefaultRequestHandler, InMemoryTaskStore, TaskStore};
use a2a_sql_store::{Error, MAX_KEY_BYTES, StoreOptions, TaskQuery};
use serde_json::{Value, json};

use crate::support::wire::Client;
use crate::support::*;

on_both!(
    keys_fit_up_to_their_limit,
    keys_may_hold_any_punctuation,
    an_id_that_cannot_exist_is_not_found,
    a_task_fits_up_to_its_size_and_can_then_still_end,
    a_task_of_the_default_limit_reads_back,
    values_that_could_not_be_read_back_are_refused,
    json_nests_exactly_as_deep_as_a_list_response_allows,
);

fn size(task: &Task) -> usize {
    serde_json::to_string(task).unwrap().len()
}

async fn keys_fit_up_to_their_limit(db: &Db) {
    let store = db.store().await;
    let longest: String = (0..16).map(|_| uuid::Uuid::new_v4().simple().to_string()).collect();
    assert_eq!(longest.len(), MAX_KEY_BYTES);
    let owner = store.for_owner(&longest).unwrap();
    let full = working(&longest).in_context(&longest).with_metadata(json!({&longest: longest}));
    put_all(&owner, [full.clone().at(2), working("second").at(1)]).await;
    assert_eq!(matching(&owner, TaskQuery::new().metadata(&longest, &longest)).await, [full.at(2)]);
    let token = owner.page(&TaskQuery::new().page_size(1)).await.unwrap().next_page_token.unwrap();
    assert_eq!(
        ids(&owner.page(&TaskQuery::new().page_token(token)).await.unwrap().items),
        ["second"]
    );

    for bad in [format!("{longest}x"), "a\0b".to_owned()] {
        assert_eq!(code(store.create(working(&bad)).await), INVALID_PARAMS);
        assert_eq!(code(store.create(working("t").in_context(&bad)).await), INVALID_PARAMS);
        assert_eq!(code(store.update(working("second").in_context(&bad)).await), INVALID_PARAMS);
        assert!(matches!(store.for_owner(&bad), Err(Error::Invalid(_))));
    }
    assert_eq!(db.rows_in("a2a_tasks").await, 2);
}

async fn keys_may_hold_any_punctuation(db: &Db) {
    let store = db.store().await;
    for key in ["\"", "\\", "\\\"\",", "(a,b)", "{}", "NULL", " ", "'; --", "$1 ?", "é\n😀"] {
        let owner = store.for_owner(key).unwrap();
        let task = working(key).in_context(key).with_metadata(json!({key: key}));
        owner.create(task.clone()).await.unwrap();
        owner.update(task.clone().with_chunk(key)).await.unwrap();
        let query = TaskQuery::new().context(key).metadata(key, key);
        assert_eq!(matching(&owner, query).await, [task.with_chunk(key)]);
        owner.cancel(key).await.unwrap();
        assert_verifies(&store).await;
        assert!(owner.delete(key).await.unwrap());
    }
}

async fn an_id_that_cannot_exist_is_not_found(db: &Db) {
    let store = db.store().await;
    store.create(working("a")).await.unwrap();
    for id in ["x".repeat(10_000), "a\0b".to_owned()] {
        assert_eq!(store.get(&id).await.unwrap(), None);
        assert_eq!(code(store.begin_cancel(&id).await), TASK_NOT_FOUND);
        assert!(!store.delete(&id).await.unwrap());
        assert!(matches!(store.watch(&id).await, Err(Error::NotFound { .. })));
        assert_eq!(store.list(&from_json(json!({"contextId": id}))).await.unwrap().total_size, 0);
        assert_eq!(store.push_configs().for_task(&id).await.unwrap(), []);
    }
}

async fn a_task_fits_up_to_its_size_and_can_then_still_end(db: &Db) {
    let store = db.store_with(StoreOptions::new().max_task_bytes(1000)).await;
    let of_size = |id, bytes: usize| {
        let start = working(id).with_chunk("first");
        let padding = bytes - size(&start.clone().with_chunk(""));
        start.with_chunk(&"x".repeat(padding))
    };
    assert_eq!(code(store.create(of_size("a", 1001)).await), INVALID_PARAMS);
    store.create(of_size("a", 1000)).await.unwrap();
    store.create(working("b").with_chunk("first")).await.unwrap();
    assert_mentions(store.update(of_size("b", 1001)).await.unwrap_err().message, "1001 bytes");
    assert_eq!(store.update(of_size("b", 1000)).await.unwrap(), 2);
    assert!(matches!(store.append_message("b", message("")).await, Err(Error::Invalid(_))));

    store.begin_cancel("a").await.unwrap();
    let mut failed = of_size("b", 1000).at(1);
    failed.status.state = TaskState::Failed;
    failed.status.message = Some(message("it grew too large"));
    assert_eq!(
        code(store.update(failed.clone().with_chunk(&"x".repeat(99))).await),
        INVALID_PARAMS
    );
    store.update(failed.clone()).await.unwrap();
    assert_eq!(stored(&store, "b").await, failed);
}

async fn a_task_of_the_default_limit_reads_back(db: &Db) {
    let store = db.store_with(StoreOptions::new().timeout(4 * PATIENCE)).await;
    let text = "x".repeat((64 << 20) - size(&working("t").with_chunk("")));
    store.create(working("t").with_chunk(&text)).await.unwrap();
    assert!(matches!(store.append_message("t", message("")).await, Err(Error::Invalid(_))));
    assert!(stored(&store, "t").await.chunks() == [&text]);
}

async fn values_that_could_not_be_read_back_are_refused(db: &Db) {
    let store = db.store().await;
    store.create(working("t")).await.unwrap();
    let reserved = Part::data(json!({"$serde_json::private::RawValue": "1"}));
    for bad in [
        working("t").at(253_402_300_800),
        working("t").at(-62_135_596_801),
        Task { artifacts: Some(vec![artifact("a", vec![reserved])]), ..working("t") },
    ] {
        assert_eq!(code(store.update(bad).await), INVALID_PARAMS);
    }
    assert_eq!(store.record("t").await.unwrap().unwrap().stored.version, 1);
}

/// A task for each place that JSON can sit, holding `value` there.
fn placements(value: &Value) -> Vec<Task> {
    let metadata = || Some([("k".to_owned(), value.clone())].into());
    let parts = [Part::data(value.clone()), Part { metadata: metadata(), ..Part::text("x") }];
    let mut tasks = vec![Task { metadata: metadata(), ..working("t") }];
    let holders = parts.into_iter().map(|part| (vec![part], None));
    for (parts, metadata) in holders.chain([(vec![Part::text("x")], metadata())]) {
        let message =
            a2a::Message { parts: parts.clone(), metadata: metadata.clone(), ..message("m") };
        let artifact = a2a::Artifact { metadata, ..artifact("a", parts) };
        let status = a2a::TaskStatus { message: Some(message.clone()), ..working("t").status };
        tasks.push(Task { artifacts: Some(vec![artifact]), ..working("t") });
        tasks.push(Task { history: Some(vec![message]), ..working("t") });
        tasks.push(Task { status, ..working("t") });
    }
    tasks
}

async fn client_of(store: impl TaskStore) -> Client {
    let handler = DefaultRequestHandler::new(agent::Scripted, store);
    Client::new(&wire::serve(a2a_server::jsonrpc::jsonrpc_router(Arc::new(handler))).await, None)
}

async fn json_nests_exactly_as_deep_as_a_list_response_allows(db: &Db) {
    let store = db.store().await;
    let client = client_of(store.clone()).await;
    let everything = || json!({"includeArtifacts": true});
    let wrappers: [fn(Value) -> Value; 2] = [|it| json!({"k": it}), |it| json!([it])];
    for (wrap, leaf) in [(0, json!(1)), (0, json!({})), (1, json!(1)), (1, json!([]))] {
        let nested = |depth| (0..depth).fold(leaf.clone(), |inner, _| wrappers[wrap](inner));
        for place in 0..placements(&leaf).len() {
            let at_depth = |depth| placements(&nested(depth)).remove(place);
            let mut depth = [28, 43][wrap];
            store.put(at_depth(depth)).await.unwrap();
            while store.put(at_depth(depth + 1)).await.is_ok() {
                depth += 1;
            }
            assert_eq!(code(store.update(at_depth(depth + 1)).await), INVALID_PARAMS);
            assert_eq!(ids(&client.list(everything()).await.unwrap().tasks), ["t"]);

            let unguarded = InMemoryTaskStore::new();
            unguarded.create(at_depth(depth + 1)).await.unwrap();
            let listed = client_of(unguarded).await.list(everything()).await;
            assert!(listed.is_err(), "place {place} could hold more than {depth} levels");
        }
    }
}
