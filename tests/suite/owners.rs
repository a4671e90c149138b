//! One owner never sees another's tasks, through a scoped handle or through the handler.

use a2a::error_code::*;
use a2a::{A2AError, TaskState};
use a2a_server::{PushConfigStore, TaskStore};
use a2a_sql_store::{Error, ExportFormat, Retention, TaskQuery};
use serde_json::json;

use crate::support::agent::{Replica, Settings};
use crate::support::wire::*;
use crate::support::*;

on_both!(
    a_scoped_handle_sees_only_its_own,
    a_scoped_handle_cannot_reach_past_its_scope,
    a_foreign_task_looks_exactly_like_a_missing_one,
    lists_and_webhooks_work_within_an_owner,
);

async fn a_scoped_handle_sees_only_its_own(db: &Db) {
    let store = db.store().await;
    let (ann, bo) = (store.for_owner("ann").unwrap(), store.for_owner("bo").unwrap());
    ann.put(working("anns")).await.unwrap();
    ann.push_configs().save(push_config("anns", "c")).await.unwrap();
    store.put(working("ownerless")).await.unwrap();
    let before = export(&store, ExportFormat::Backup).await;

    for id in ["anns", "ownerless", "missing"] {
        assert_eq!(bo.get(id).await.unwrap(), None);
        assert!(!bo.delete(id).await.unwrap());
        let configs = bo.push_configs();
        for result in [
            bo.update(working(id)).await.map(drop),
            bo.begin_cancel(id).await.map(drop),
            bo.append_message(id, message("m")).await.map(drop).map_err(Into::into),
            bo.modify(id, |_| {}).await.map(drop).map_err(Into::into),
            bo.watch(id).await.map(drop).map_err(Into::into),
            configs.save(push_config(id, "c")).await.map(drop),
            configs.get(id, "c").await.map(drop),
            configs.list(id).await.map(drop),
            configs.delete(id, "c").await,
            configs.delete_all(id).await,
        ] {
            assert_eq!(code(result), TASK_NOT_FOUND);
        }
    }
    assert!(matches!(bo.put(working("anns")).await, Err(Error::AlreadyExists { .. })));
    assert!(bo.find_active("context").await.unwrap().is_none());
    assert_eq!(bo.page(&TaskQuery::new()).await.unwrap().total, 0);
    assert_eq!(export(&store, ExportFormat::Backup).await, before);

    store.update(completed("anns")).await.unwrap();
    assert_eq!(all_tasks(&ann).await, [completed("anns")]);
}

async fn a_scoped_handle_cannot_reach_past_its_scope(db: &Db) {
    let store = db.store().await;
    store.for_owner("ann").unwrap().put(working("t")).await.unwrap();
    let bo = store.for_owner("bo").unwrap();
    assert_eq!(bo.count(&TaskQuery::new().owner("ann")).await.unwrap(), 0);
    assert_eq!(store.count(&TaskQuery::new().owner("")).await.unwrap(), 0);
    for result in [
        store.for_owner("").map(drop),
        bo.for_owner("ann").map(drop),
        bo.prune(&Retention::new()).await.map(drop),
        bo.status().await.map(drop),
        bo.verify(|_| {}).await.map(drop),
        bo.export(ExportFormat::V1, Vec::new(), |_| {}).await.map(drop),
        bo.import(&b"[]"[..], &Default::default(), |_| {}).await.map(drop),
    ] {
        assert!(matches!(result, Err(Error::Invalid(_))), "{result:?}");
    }
}

/// Each method's refusal, with the id taken out.
async fn refusals(client: &Client, id: &str) -> Vec<(i32, String)> {
    let config = json!({"taskId": id, "id": "c"});
    let streamed = async {
        let mut events = client.sdk.send_streaming_message(&answer(id, "hi")).await?;
        futures::StreamExt::next(&mut events).await.unwrap()
    };
    let results: [Result<(), A2AError>; 9] = [
        client.get(id).await.map(drop),
        client.cancel(id).await.map(drop),
        client.subscribe(id).await.map(drop),
        client.send(answer(id, "hi")).await.map(drop),
        streamed.await.map(drop),
        client.sdk.create_push_config(&push_config(id, "c")).await.map(drop),
        client.sdk.get_push_config(&from_json(config.clone())).await.map(drop),
        client.sdk.list_push_configs(&from_json(json!({"taskId": id}))).await.map(drop),
        client.sdk.delete_push_config(&from_json(config)).await,
    ];
    results.map(Result::unwrap_err).map(|it| (it.code, it.message.replace(id, "ID"))).into()
}

async fn a_foreign_task_looks_exactly_like_a_missing_one(db: &Db) {
    let replica = Replica::start(&Settings { owners: true, ..Settings::on(db) }).await;
    let [ann, bo] = ["ann", "bo"].map(|name| Client::new(&replica.url, Some(name)));
    let waiting = ann.send(say("ask")).await.unwrap();
    let ended = ann.send(say("done")).await.unwrap();
    let (running, _events) = ann.stream_to_first_chunk(say("chunks=1 hang")).await;
    ann.sdk.create_push_config(&push_config(&ended.id, "c")).await.unwrap();
    db.store().await.put(working("ownerless")).await.unwrap();

    let missing = refusals(&bo, "missing").await;
    assert!(missing.iter().all(|(code, _)| *code == TASK_NOT_FOUND), "{missing:?}");
    for id in [&waiting.id, &ended.id, &running, "ownerless"] {
        assert_eq!(refusals(&bo, id).await, missing);
    }
    assert!(refusals(&replica.client, &waiting.id).await.iter().all(|it| it.1 == "who are you?"));
    assert_eq!(ann.get(&waiting.id).await.unwrap(), waiting);
    assert_eq!(ann.get(&running).await.unwrap().status.state, TaskState::Working);
    assert_eq!(db.rows_in("a2a_push_configs").await, 1);
}

async fn lists_and_webhooks_work_within_an_owner(db: &Db) {
    let replica = Replica::start(&Settings { owners: true, ..Settings::on(db) }).await;
    let [ann, bo] = ["ann", "bo"].map(|name| Client::new(&replica.url, Some(name)));
    let bos = bo.send(say("done")).await.unwrap();
    ann.send(say("done")).await.unwrap();
    let asking = ann.send(say("ask")).await.unwrap();

    let page = ann.list(json!({"pageSize": 1})).await.unwrap();
    assert_eq!((page.total_size, ids(&page.tasks)), (2, vec![asking.id.as_str()]));
    let with_anns_token = bo.list(json!({"pageToken": page.next_page_token})).await.unwrap();
    assert_eq!(
        (with_anns_token.total_size, ids(&with_anns_token.tasks)),
        (1, vec![bos.id.as_str()])
    );

    let webhook = Webhook::start().await;
    ann.sdk.create_push_config(&webhook.config(&asking.id)).await.unwrap();
    ann.send(answer(&asking.id, "done")).await.unwrap();
    webhook.assert_hears_once(db, "TASK_STATE_COMPLETED").await;
}
