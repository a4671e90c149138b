//! The commands that go by agent, and a cancel of many tasks.

use a2a::TaskState::*;
use a2a_sql_store::TaskQuery;
use serde_json::json;

use super::*;
use crate::resuming::server::*;
use crate::support::wire::*;

on_both!(
    tasks_are_assigned_listed_counted_exported_and_erased_by_agent,
    a_context_with_several_owners_is_refused,
    cancel_takes_the_filters_of_list,
    show_gives_the_agent_and_the_last_error,
);

async fn ids_of(db: &Db, arguments: &[&str]) -> String {
    let rows = as_json(db, arguments).await;
    let mut ids = Vec::from_iter(rows.iter().map(|it| it["id"].as_str().unwrap()));
    ids.sort();
    ids.concat()
}

async fn tasks_are_assigned_listed_counted_exported_and_erased_by_agent(db: &Db) {
    let store = db.store().await;
    put_all(&store, [working("a"), completed("b")]).await;
    store.for_owner("ann").unwrap().put(working("c")).await.unwrap();
    let assign = ["assign", "billing", "--state", "working"];
    assert_eq!(
        succeed(db, &[&assign[..], &["--dry-run"]].concat()).await,
        "Would assign 2 tasks\n"
    );
    assert_eq!(ids_of(db, &["list", "--no-agent"]).await, "abc");
    assert_eq!(succeed(db, &assign).await, "Assigned 2 tasks\n");
    let line = json!(working("d")).to_string();
    assert_eq!(finish(&mut command(&db.url, &["import", "-", "--agent", ""]), &line).await.code, 0);

    assert_eq!(ids_of(db, &["list", "--agent", "billing"]).await, "ac");
    assert_eq!(ids_of(db, &["list", "--agent", "billing", "--no-owner"]).await, "a");
    assert_eq!(ids_of(db, &["export", "--format", "v1", "--agent", ""]).await, "d");
    assert_eq!(as_json(db, &["list", "--owner", "ann"]).await[0]["agent"], "billing");
    let status = as_json(db, &["status"]).await.remove(0);
    let tally = |key: &str, name: Option<&str>, tasks: u64| json!({key: name, "tasks": tasks});
    let agents =
        [(Some("billing"), 2), (Some(""), 1), (None, 1)].map(|(it, n)| tally("agent", it, n));
    assert_eq!(status["tasksByAgent"], json!(agents));
    assert_eq!(
        status["tasksByOwner"],
        json!([tally("owner", None, 3), tally("owner", Some("ann"), 1)])
    );
    assert_eq!(as_json(db, &["status", "--agent", "billing"]).await[0]["tasks"], 2);
    let words = Vec::from_iter(succeed(db, &["status"]).await.split_whitespace().map(String::from));
    assert_mentions(
        words.join(" "),
        "AGENT TASKS billing 2 '' 1 (none) 1 OWNER TASKS (none) 3 ann 1",
    );

    assert_eq!(
        succeed(db, &["assign", "renamed", "--agent", "billing"]).await,
        "Assigned 2 tasks\n"
    );
    assert_eq!(succeed(db, &["erase", "--agent", "renamed"]).await, "Erased 2 tasks\n");
    assert_eq!(run(db, &["erase", "--no-agent"]).await.code, 2);
    assert_eq!(ids(&all_tasks(&store).await), ["b", "d"]);
}

async fn a_context_with_several_owners_is_refused(db: &Db) {
    let store = db.store().await;
    store.put(working("a")).await.unwrap();
    store.for_owner("ann").unwrap().put(working("b")).await.unwrap();
    for arguments in [
        &["conversation", "context"][..],
        &["erase", "--context", "context"],
        &["erase", "--context", "context", "--dry-run"],
        &["cancel", "--context", "context"],
    ] {
        let ran = run(db, arguments).await;
        assert_eq!((ran.code, &*ran.out), (1, ""));
        assert_mentions(ran.err, "--owner");
    }
    assert_eq!(ids_of(db, &["conversation", "context", "--no-owner"]).await, "a");
    assert_eq!(
        succeed(db, &["erase", "--context", "context", "--owner", "ann"]).await,
        "Erased 1 task\n"
    );
}

async fn cancel_takes_the_filters_of_list(db: &Db) {
    let mut server = Server::with(db, |it| it.agent_name("billing")).await;
    let (store, webhook) = (server.store.clone(), Webhook::start().await);
    let (asked, running) = (server.ask().await, server.work("running").await);
    server.client.sdk.create_push_config(&webhook.config(&asked)).await.unwrap();
    let done = server.work("done").await;
    done.complete().await;
    server.ending(done.id()).await;
    put_all(&store, (0..100).map(|n| working(&n.to_string()))).await;
    let canceled = async || store.count(&TaskQuery::new().state(Canceled)).await.unwrap();

    for wrong in
        [&["cancel"][..], &["cancel", "--state", "completed"], &["cancel", "7", "--agent", "x"]]
    {
        assert_eq!(run(db, wrong).await.code, 2, "{wrong:?}");
    }
    assert_eq!(succeed(db, &["cancel", "7", "--dry-run"]).await, "Would cancel 1 task\n");
    let dry_run = as_json(db, &["cancel", "--agent", "billing", "--dry-run"]).await;
    assert_eq!((dry_run, canceled().await), (vec![json!({"tasks": 2, "dryRun": true})], 0));

    let by_agent = ["cancel", "--agent", "billing", "--reason", "why", "--allow-private-webhooks"];
    assert_eq!(succeed(db, &by_agent).await, "Canceled 2 tasks\n");
    running.stopped().await;
    webhook.assert_hears_once(db, "why").await;
    assert_eq!(succeed(db, &["cancel", "--state", "working,failed"]).await, "Canceled 100 tasks\n");
    assert_eq!(canceled().await, 102);
}

async fn show_gives_the_agent_and_the_last_error(db: &Db) {
    let mut server = Server::with(db, |it| it.agent_name("billing")).await;
    let call = server.work("fails").await;
    call.error().await;
    server.ending(call.id()).await;
    let text = succeed(db, &["show", call.id()]).await;
    assert_mentions(&text, "Agent     billing\n");
    assert_mentions(&text, "Error     the test says so\n");
    let shown = as_json(db, &["show", call.id()]).await.remove(0);
    assert_eq!(
        (&shown["agent"], &shown["lastError"]),
        (&json!("billing"), &json!("the test says so"))
    );
}
