//! `list`, `show`, `watch`, `cancel` and `delete`.

use a2a::TaskState;
use a2a_server::PushConfigStore;
use serde_json::json;

use super::{as_json, command, run, succeed};
use crate::support::agent::{Replica, Settings};
use crate::support::child::Child;
use crate::support::wire::{Webhook, ending, say};
use crate::support::*;

on_both!(
    list_filters_and_pages,
    show_is_a_conversation_without_secrets,
    task_text_cannot_command_the_terminal,
    watch_follows_a_running_task_and_cancel_stops_it,
    webhooks_that_a_cancel_misses_fail_it_and_can_be_called_again,
    exit_codes_tell_missing_from_ended,
    a_closed_pipe_is_no_error,
);

async fn list_filters_and_pages(db: &Db) {
    let store = db.store().await;
    put_all(&store, (0..600).map(|n| completed(&n.to_string()).at(n))).await;
    let recent = working("recent").at(chrono::Utc::now().timestamp() - 3600).in_context("c");
    let recent = recent.with_metadata(json!({"k": "a=b"})).with_history(&["the last words"]);
    store.for_owner("ann").unwrap().put(recent).await.unwrap();

    for filter in [
        ["--since", "2h"],
        ["--since", "2001-01-01"],
        ["--state", "working,input-required"],
        ["--context", "c"],
        ["--owner", "ann"],
        ["--metadata", "k=a=b"],
    ] {
        let listed = as_json(db, &[&["list"], &filter[..]].concat()).await;
        assert_eq!((listed.len(), &listed[0]["id"]), (1, &json!("recent")), "{filter:?}");
    }
    assert_eq!(as_json(db, &["list", "--all"]).await.len(), 601);
    let table = run(db, &["list", "-n", "2"]).await;
    assert_eq!(table.out.lines().count(), 3);
    assert_mentions(table.out, "the last words");
    assert_mentions(table.err, "2 of 601 tasks");
}

async fn show_is_a_conversation_without_secrets(db: &Db) {
    let store = db.store().await;
    store
        .put(completed("t").with_history(&["Hi?"]).with_chunk("Hel").with_chunk("lo"))
        .await
        .unwrap();
    store.push_configs().save(push_config("t", "c")).await.unwrap();
    let shown = succeed(db, &["show", "t"]).await;
    assert_mentions(&shown, "user:\n  Hi?\n\nartifact: stream\n  Hello\n\nstatus: completed\n");
    for output in [shown, succeed(db, &["show", "t", "--json"]).await] {
        assert_mentions(&output, "hooks.example");
        assert!(!output.contains("secret"), "{output}");
    }
}

async fn task_text_cannot_command_the_terminal(db: &Db) {
    let text = "\x1b[2J\x07\r\u{9b}31m\u{202e}\x7f";
    let task = completed(text).in_context(text).with_history(&[text]).with_chunk(text);
    let store = db.store().await.for_owner(text).unwrap();
    store.put(task.with_metadata(json!({text: text}))).await.unwrap();
    let missing = format!("{text}?");
    for arguments in [
        &["list"][..],
        &["list", "--json"],
        &["show", text],
        &["show", text, "--json"],
        &["show", &missing],
        &["watch", text],
        &["export"],
        &["cancel", text],
        &["list", "--state", text],
        &["delete", text],
    ] {
        let ran = run(db, arguments).await;
        let output = ran.out + &ran.err;
        let is_obeyed = |c: char| c != '\n' && c != '[' && !c.is_alphanumeric() && text.contains(c);
        assert!(!output.is_empty() && !output.contains(is_obeyed), "{arguments:?}: {output:?}");
    }
}

async fn watch_follows_a_running_task_and_cancel_stops_it(db: &Db) {
    let replica = Replica::start(&Settings::on(db)).await;
    let (id, own) = replica.client.stream_to_first_chunk(say("chunks=1 hang")).await;
    let webhook = Webhook::start().await;
    replica.client.sdk.create_push_config(&webhook.config(&id)).await.unwrap();
    let watcher = Child::run(&mut command(&db.url, &["watch", &id]), "status: ");
    watcher.wait_for("working").await;
    assert_eq!(as_json(db, &["status"]).await[0]["liveLeases"], 1);

    succeed(db, &["cancel", &id, "--allow-private-webhooks"]).await;
    assert_eq!(ending(own).await, Some(TaskState::Canceled));
    replica.process.wait_for("canceled").await;
    webhook.assert_hears_once(db, "TASK_STATE_CANCELED").await;
    let (succeeded, statuses) = watcher.finish().await;
    assert!(succeeded && statuses[1].starts_with("canceled"), "{statuses:?}");
}

async fn webhooks_that_a_cancel_misses_fail_it_and_can_be_called_again(db: &Db) {
    let (store, webhook) = (db.store().await, Webhook::start().await);
    store.put(working("t")).await.unwrap();
    store.push_configs().save(webhook.config("t")).await.unwrap();
    let ran = run(db, &["cancel", "t"]).await;
    assert_eq!((ran.code, ran.out.as_str()), (1, "Task t is canceled\n"));
    assert_mentions(ran.err, "--resend-webhooks");

    succeed(db, &["cancel", "t", "--allow-private-webhooks"]).await;
    succeed(db, &["cancel", "t", "--allow-private-webhooks", "--resend-webhooks"]).await;
    webhook.assert_hears_once(db, "TASK_STATE_CANCELED").await;
}

async fn exit_codes_tell_missing_from_ended(db: &Db) {
    db.store().await.put(completed("t")).await.unwrap();
    assert_eq!(run(db, &["cancel", "t"]).await.code, 4);
    assert_eq!(succeed(db, &["delete", "t"]).await, "Task t is deleted\n");
    for verb in ["show", "watch", "cancel", "delete"] {
        assert_eq!(run(db, &[verb, "t"]).await.code, 3, "{verb}");
    }
}

async fn a_closed_pipe_is_no_error(db: &Db) {
    db.store().await.put(working("t")).await.unwrap();
    for arguments in [&["list"][..], &["export"], &["show", "t"], &["completions", "zsh"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let ran = super::finish(command(&db.url, arguments).stdout(writer), "").await;
        assert_eq!((ran.code, ran.err.as_str()), (0, ""), "{arguments:?}");
    }
}
