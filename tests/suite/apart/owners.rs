//! Owners beside a handler that has none, and owners who choose the same context id.

use a2a::TaskState::*;
use a2a_sql_store::{Error, SqlTaskStore, TaskQuery};
use futures::TryStreamExt;

use super::*;
use crate::resuming::server::*;

on_both!(
    a_handler_without_owners_serves_only_tasks_that_have_none,
    a_context_with_several_owners_is_refused_until_one_is_chosen,
    a_runs_store_sees_only_its_owners_tasks_at_its_agent,
);

async fn a_handler_without_owners_serves_only_tasks_that_have_none(db: &Db) {
    let mut guarded = Server::with(db, |it| it.owners(|_, _| Ok("ann".to_owned()))).await;
    let mut open = Server::start(db).await;
    let (anns, nobodys) = (guarded.ask().await, open.ask().await);
    open.store.for_owner("bo").unwrap().put(task("bos", InputRequired)).await.unwrap();
    assert_hidden(&open.client, &anns).await;
    assert_hidden(&open.client, "bos").await;
    assert_eq!(listed(&open.client).await, [nobodys.as_str()]);
    assert_eq!(listed(&guarded.client).await, [anns.as_str()]);

    let foreign = Server::with(db, |it| it.agent_name("other")).await.ask().await;
    let mut operators = Server::with(db, |it| it.serve_all_owners()).await;
    assert_hidden(&operators.client, &foreign).await;
    assert_eq!(listed(&operators.client).await, sorted([&anns, "bos", &nobodys]));
    let (call, _) = operators.send(answer(&anns, "on her behalf")).await;
    assert_eq!(call.context.user.unwrap().name, "ann");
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
    store.put(completed("nobodys")).await.unwrap();
    let nobodys = shared.clone().without_owner();
    assert_eq!(conversation(&store, &nobodys).await.unwrap(), ["nobodys"]);
    assert_eq!(store.erase(&nobodys, |_| {}).await.unwrap(), 1);
    assert_eq!(store.erase(&shared, |_| {}).await.unwrap(), 1);
}

async fn a_runs_store_sees_only_its_owners_tasks_at_its_agent(db: &Db) {
    let (store, everything) = (db.store().await, TaskQuery::new());
    for (agent, owner) in [
        ("billing", Some("ann")),
        ("billing", Some("bo")),
        ("billing", None),
        ("search", Some("ann")),
    ] {
        let mut server = Server::with(db, |it| match owner {
            Some(owner) => it.agent_name(agent).owners(move |_, _| Ok(owner.to_owned())),
            None => it.agent_name(agent),
        })
        .await;
        let mut request = say("hello");
        request.message.context_id = Some("context".to_owned());
        let webhook = push_config("", "hook");
        let webhook =
            a2a::TaskPushNotificationConfig { url: "http://127.0.0.1:1".to_owned(), ..webhook };
        request.configuration = from_json(json!({"taskPushNotificationConfig": webhook}));
        let (call, _) = server.send(request).await;
        call.status(InputRequired).await;

        let (own, made) = (call.run.store(), format!("made by {}", call.id()));
        own.put(completed(&made)).await.unwrap();
        let record = store.record(&made).await.unwrap().unwrap();
        assert_eq!((record.agent.as_deref(), record.owner.as_deref()), (Some(agent), owner));
        let context = TaskQuery::new().context("context");
        assert_eq!(conversation(own, &context).await.unwrap(), [call.id(), &made]);
        assert_eq!(own.count(&everything).await.unwrap(), 2);
        assert_eq!(own.count(&everything.clone().owner("cy")).await.unwrap(), 0);
        assert!(own.for_owner("cy").is_err() && own.status().await.is_err());
        for task in all_tasks(&store).await.iter().filter(|it| !it.id.ends_with(call.id())) {
            assert!(own.record(&task.id).await.unwrap().is_none());
            assert!(own.deliveries(&task.id).await.unwrap().is_empty());
            assert!(!own.delete(&task.id).await.unwrap());
        }
        let owed: Vec<_> =
            own.owed_deliveries().map_ok(|it| it.task_id).try_collect().await.unwrap();
        assert_eq!(owed, [call.id()]);
    }
}
