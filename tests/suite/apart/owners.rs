//! Owners beside a handler that has none, and owners who choose the same context id.

use a2a::TaskState::*;
use a2a_sql_store::{Error, SqlTaskStore, TaskQuery};
use futures::TryStreamExt;

use super::*;
use crate::resuming::server::*;

on_both!(
    a_handler_without_owners_serves_only_tasks_that_have_none,
    a_context_with_several_owners_is_refused_until_one_is_chosen,
);

async fn a_handler_without_owners_serves_only_tasks_that_have_none(db: &Db) {
    let mut guarded = Server::with(db, |it| it.owners(|_, _| Ok("ann".to_owned()))).await;
    let mut open = Server::start(db).await;
    let (anns, nobodys) = (guarded.ask().await, open.ask().await);
    open.store.for_owner("bo").unwrap().put(task("bos", InputRequired)).await.unwrap();
    assert_hidden(&open.client, &anns).await;
    assert_hidden(&open.client, "bos").await;
    assert_eq!(listed(&open.client).await, [nobodys]);
    assert_eq!(listed(&guarded.client).await, [anns]);
}

async fn conversation(store: &SqlTaskStore, query: &TaskQuery) -> Result<Vec<String>, Error> {
    store.conversation(query, None).map_ok(|task| task.id).try_collect().await
}

async fn a_context_with_several_owners_is_refused_until_one_is_chosen(db: &Db) {
    let (store, shared) = (db.store().await, TaskQuery::new().context("context"));
    let (ann, bo) = (store.for_owner("ann").unwrap(), store.for_owner("bo").unwrap());
    ann.put(working("anns")).await.unwrap();
    assert_eq!(conversation(&store, &shared).await.unwrap(), ["anns"]);

    // Tasks without an owner are somebody's too.
    for other in [&bo, &store] {
        other.put(completed("other")).await.unwrap();
        for refusal in [
            conversation(&store, &shared).await.unwrap_err(),
            store.find_active("context").await.unwrap_err(),
            store.erase(&shared, |_| {}).await.unwrap_err(),
        ] {
            assert!(matches!(refusal, Error::Invalid(_)), "{refusal:?}");
            assert_mentions(&refusal, "several owners");
            assert_mentions(&refusal, "--owner");
        }
        assert_eq!(conversation(&store, &shared.clone().owner("ann")).await.unwrap(), ["anns"]);
        assert_eq!(ann.find_active("context").await.unwrap().unwrap().stored.task.id, "anns");
        assert!(store.delete("other").await.unwrap());
    }
    assert_eq!(store.erase(&shared, |_| {}).await.unwrap(), 1);
}
