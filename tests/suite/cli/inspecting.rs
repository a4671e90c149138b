//! Runs, timelines, conversations, `erase`, and `--owner`.

use a2a_server::{RequestHandler, ServiceParams};
use serde_json::json;

use super::{as_json, run, succeed};
use crate::inspecting::{replica, start};
use crate::support::wire::rest;
use crate::support::*;

on_both!(
    list_show_and_status_say_where_a_task_runs,
    a_cancel_gives_its_reason_and_joins_the_timeline,
    an_owner_hides_other_tasks_from_every_command,
    a_conversation_is_shown_exported_and_erased,
);

async fn list_show_and_status_say_where_a_task_runs(db: &Db) {
    let (handler, _) = replica(db, "web\x1b1", |it| it.agent_name("shop").max_runs(1)).await;
    let (id, _queued) = (start(&handler, "hang").await, start(&handler, "hang").await);

    let listed = succeed(db, &["list"]).await;
    assert_mentions(&listed, "running on web\\u{1b}1");
    assert_mentions(&listed, "queued on web");
    let (shown, status) = (succeed(db, &["show", &id]).await, succeed(db, &["status"]).await);
    for fact in
        ["running on web", "Agent     shop", "Lease     until", "(in ", "submitted  message", "█"]
    {
        assert_mentions(&shown, fact);
    }
    assert_mentions(&status, "1 run (the oldest for");
    assert_mentions(&status, "shop   live   1        1");
    assert!(![listed, shown, status].concat().contains('\x1b'));

    let shown = as_json(db, &["show", &id]).await.remove(0);
    let run = &shown["run"];
    assert_eq!(
        json!([run["state"], run["replica"], run["attempt"], shown["webhooksOwed"]]),
        json!(["running", "web\x1b1", 1, 0])
    );
    assert_eq!(shown["timeline"][1]["state"], "TASK_STATE_WORKING");
    assert!(shown["timeline"][1]["durationMs"].as_u64().unwrap() > 0);
    assert_eq!(as_json(db, &["list", "--state", "submitted"]).await[0]["run"]["state"], "queued");
    let status = as_json(db, &["status"]).await.remove(0);
    assert_eq!(json!([status["replicas"][0]["running"], status["queue"]["runs"]]), json!([1, 1]));
    assert_eq!(as_json(db, &["list", "--before", "1h"]).await.len(), 0);
    assert_eq!(as_json(db, &["list", "--before", "0s"]).await.len(), 2);
}

async fn a_cancel_gives_its_reason_and_joins_the_timeline(db: &Db) {
    let (handler, store) = replica(db, "web-1", |it| it).await;
    let id = start(&handler, "hang").await;
    let (params, request) = (ServiceParams::new(), from_json(json!({"id": id})));
    let events = handler.subscribe_to_task(&params, request).await.unwrap();
    succeed(db, &["cancel", &id, "--reason", "Out of stock"]).await;
    assert_mentions(json!(rest(events).await.last()), "Out of stock");
    let reason = stored(&store, &id).await.status.message.unwrap();
    assert_eq!((reason.text(), reason.task_id.as_ref()), (Some("Out of stock"), Some(&id)));
    let last = as_json(db, &["show", &id]).await[0]["timeline"][2].clone();
    assert_eq!(json!([last["cause"], last["durationMs"]]), json!(["cancel", null]));

    db.store().await.put(working("plain")).await.unwrap();
    succeed(db, &["cancel", "plain"]).await;
    assert_eq!(store.timeline("plain").await.unwrap(), []);
}

async fn an_owner_hides_other_tasks_from_every_command(db: &Db) {
    db.store().await.for_owner("ann").unwrap().put(working("t")).await.unwrap();
    for command in ["show", "webhooks", "cancel", "watch", "delete"] {
        assert_eq!(run(db, &[command, "t", "--owner", "bo"]).await.code, 3, "{command}");
        assert_eq!(run(db, &[command, "t", "--owner", ""]).await.code, 2, "{command}");
        succeed(db, &[command, "t", "--owner", "ann"]).await;
    }
}

async fn a_conversation_is_shown_exported_and_erased(db: &Db) {
    let store = db.store().await;
    for (owner, id) in [("ann", "z"), ("ann", "a"), ("bo", "m")] {
        store.for_owner(owner).unwrap().put(completed(id).with_history(&[id])).await.unwrap();
    }
    let listed = async |arguments: &[&str]| {
        String::from_iter(as_json(db, arguments).await.iter().map(|it| it["id"].as_str().unwrap()))
    };
    assert_eq!(listed(&["conversation", "context", "--owner", "ann"]).await, "za");
    assert_eq!(listed(&["conversation", "context", "--last", "1", "--owner", "ann"]).await, "a");
    assert_mentions(
        succeed(db, &["conversation", "context", "--owner", "ann"]).await,
        "== Task z\n\nuser:\n  z\n",
    );
    assert_eq!(listed(&["export", "--format", "v1", "--owner", "ann"]).await, "az");

    for command in ["export", "erase"] {
        let counted = as_json(db, &[command, "--owner", "ann", "--dry-run"]).await;
        assert_eq!(counted, [json!({"tasks": 2, "dryRun": true})]);
        assert_eq!(run(db, &[command, "--owner", ""]).await.code, 2);
    }
    assert_eq!(run(db, &["erase"]).await.code, 2);
    assert_eq!(succeed(db, &["erase", "--owner", "ann"]).await, "Erased 2 tasks\n");
    assert_eq!(ids(&all_tasks(&store).await), ["m"]);
    assert_eq!(succeed(db, &["erase", "--context", "context"]).await, "Erased 1 task\n");
}
