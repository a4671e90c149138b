//! Agents with different names on one database.

use a2a::TaskState::*;
use a2a_server::PushConfigStore;

use super::*;
use crate::resuming::server::*;

on_both!(
    an_agent_sees_nothing_of_another_agents_tasks,
    a_task_without_an_agent_is_everyones_until_one_accepts_a_message,
);

async fn named(db: &Db, name: &str) -> Server {
    Server::with(db, |it| it.agent_name(name)).await
}

async fn an_agent_sees_nothing_of_another_agents_tasks(db: &Db) {
    // The empty name is a name too.
    let mut servers = [named(db, "billing").await, named(db, "1").await, named(db, "").await];
    let mut ids = Vec::new();
    for server in &mut servers {
        let id = server.ask().await;
        server.store.push_configs().save(push_config(&id, "hook")).await.unwrap();
        ids.push(id);
    }
    for (server, own) in servers.iter().zip(&ids) {
        for other in ids.iter().filter(|id| *id != own) {
            assert_hidden(&server.client, other).await;
        }
        assert_eq!(listed(&server.client).await, [own.as_str()]);
        let context_id = server.task(&ids[0]).await.context_id;
        let in_context = server.client.list(json!({"contextId": context_id})).await.unwrap();
        assert_eq!(in_context.total_size, i32::from(*own == ids[0]));
    }
    assert!(servers.iter().all(Server::is_uncalled));
    assert_verifies(&servers[0].store).await;
}

async fn a_task_without_an_agent_is_everyones_until_one_accepts_a_message(db: &Db) {
    let (mut billing, search) = (named(db, "billing").await, named(db, "search").await);
    billing.store.put(task("old", InputRequired)).await.unwrap();
    assert_eq!(listed(&billing.client).await, ["old"]);
    let (_, watched) = search.client.subscribe("old").await.unwrap();

    let (call, _) = billing.send(answer("old", "go on")).await;
    call.complete().await;
    assert_hidden(&search.client, "old").await;
    assert_eq!(
        code(soon(futures::TryStreamExt::try_collect::<Vec<_>>(watched)).await),
        TASK_NOT_FOUND
    );
    assert_eq!(listed(&billing.client).await, ["old"]);
    assert_verifies(&billing.store).await;
}
