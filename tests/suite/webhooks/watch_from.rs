//! Following a task from a version, in application code.

use a2a::TaskState;
use a2a_sql_store::{Error, VersionedEvent};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use super::receiver::summary;
use super::*;
use crate::support::wire::*;

on_both!(
    it_gives_the_events_after_any_version,
    it_follows_across_turns_until_the_task_ends,
    it_gives_a_snapshot_where_there_are_no_events,
    a_missing_foreign_or_deleted_task_is_not_found,
);

type Versioned = BoxStream<'static, Result<VersionedEvent, Error>>;

/// Each event as its version, a colon and its summary.
async fn all(events: Versioned) -> String {
    let shown = events.map_ok(|it| format!("{}:{}", it.version, summary(&it.event)));
    soon(shown.try_collect::<Vec<_>>()).await.unwrap().join(" ")
}

async fn it_gives_the_events_after_any_version(db: &Db) {
    let (server, store) = (Server::start(db).await, db.store().await);
    let id = server.client.send(say("burst=2")).await.unwrap().id;
    for (version, expected) in [
        (0, "5:snapshot-completed"),
        (1, "2:working 3:1 4:2 5:completed"),
        (3, "4:2 5:completed"),
        (4, "5:completed"),
        (5, ""),
        (6, "5:snapshot-completed"),
        (u64::MAX, "5:snapshot-completed"),
    ] {
        assert_eq!(all(store.watch_from(&id, version).await.unwrap()).await, expected, "{version}");
    }
}

async fn it_follows_across_turns_until_the_task_ends(db: &Db) {
    let (server, store) = (Server::start(db).await, db.store().await);
    let id = server.client.send(say("ask")).await.unwrap().id;
    let live = tokio::spawn(all(store.watch_from(&id, 2).await.unwrap()));
    server.client.sdk.send_message(&answer(&id, "reply")).await.unwrap();
    server.client.send(answer(&id, "burst=1")).await.unwrap();
    let expected = "3:inputrequired 6:reply 7:inputrequired 10:working 11:1 12:completed";
    assert_eq!(live.await.unwrap(), expected);
    assert_eq!(all(store.watch_from(&id, 2).await.unwrap()).await, expected);

    // A bare reply to a new task is that task's ending.
    server.client.sdk.send_message(&say("reply")).await.unwrap();
    let replied = all_tasks(&store).await.into_iter().find(|it| it.id != id).unwrap();
    assert_eq!(all(store.watch_from(&replied.id, 1).await.unwrap()).await, "2:reply");
}

async fn it_gives_a_snapshot_where_there_are_no_events(db: &Db) {
    let (server, store) = (Server::start(db).await, db.store().await);
    let id = server.client.send(say("burst=2")).await.unwrap().id;
    expire_events(db).await;
    assert_eq!(all(store.watch_from(&id, 2).await.unwrap()).await, "5:snapshot-completed");

    let version = store.put(working("plain")).await.unwrap();
    let events = store.watch_from("plain", version).await.unwrap();
    store.set_status("plain", status(TaskState::Failed)).await.unwrap();
    assert_eq!(all(events).await, "2:snapshot-failed");
}

async fn a_missing_foreign_or_deleted_task_is_not_found(db: &Db) {
    let store = db.store().await;
    let [ann, bo] = ["ann", "bo"].map(|name| store.for_owner(name).unwrap());
    ann.put(working("t")).await.unwrap();
    for (store, id) in [(&ann, "missing"), (&bo, "t")] {
        assert!(matches!(store.watch_from(id, 0).await, Err(Error::NotFound { .. })));
    }
    let mut events = ann.watch_from("t", 1).await.unwrap();
    ann.delete("t").await.unwrap();
    assert!(matches!(soon(events.next()).await, Some(Err(Error::NotFound { .. }))));
}
