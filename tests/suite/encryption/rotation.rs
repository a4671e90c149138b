//! `reencrypt`, while servers run.

use a2a::CancelTaskRequest;
use a2a::TaskState::*;
use a2a_server::{PushConfigStore, RequestHandler};
use a2a_sql_store::{Error, ExportFormat};
use futures::FutureExt;
use serde_json::json;

use super::planted::*;
use super::*;

on_both!(
    it_converts_what_was_written_in_the_clear,
    it_rotates_every_text_and_then_the_old_key_may_go,
    it_rotates_a_cancel_that_the_agent_has_yet_to_hear,
    it_can_be_dropped_and_leaves_what_it_cannot_read,
    it_waits_for_replicas_and_changes_no_run,
);

async fn it_converts_what_was_written_in_the_clear(db: &Db) {
    let mut server = replica(with_keys(db, old()).await).await;
    let _running = plant(&mut server).await;
    server.shut_down().await;
    let before = export(&server.store, ExportFormat::V1).await;
    let report = server.store.reencrypt(|_| {}).await.unwrap();
    assert_eq!((report.tasks, report.plain_tasks), (0, 5));
    assert!(holds_word(&at_rest(db)));

    let store = encrypting(db, old()).await;
    let report = store.reencrypt(|_| {}).await.unwrap();
    assert_eq!((report.tasks, report.plain_tasks, report.old_keys_may_go()), (5, 0, true));
    assert!(!holds_word(&at_rest(db)));
    assert_eq!(export(&store, ExportFormat::V1).await, before);
    assert_eq!(store.reencrypt(|_| {}).await.unwrap().tasks, 0);
    assert_all_goes_on(replica(with_keys(db, old()).await).await).await;
    assert!(!holds_word(&at_rest(db)));
}

async fn it_rotates_every_text_and_then_the_old_key_may_go(db: &Db) {
    let mut server = replica(encrypting(db, old()).await).await;
    let _running = plant(&mut server).await;
    server.shut_down().await;
    // It needs no option to rotate what is sealed.
    let report = with_keys(db, new_and_old()).await.reencrypt(|_| {}).await.unwrap();
    assert_eq!((report.tasks, report.old_keys_may_go()), (5, true));
    assert!(!String::from_utf8_lossy(&at_rest(db)).contains("sealed:old"));
    assert_all_goes_on(replica(encrypting(db, new()).await).await).await;
}

async fn it_rotates_a_cancel_that_the_agent_has_yet_to_hear(db: &Db) {
    let old_and_new = || old().with_old_key("new", [2; 32]).unwrap();
    let mut near = replica(encrypting(db, old_and_new()).await).await;
    let far = replica(encrypting(db, old_and_new()).await).await;
    let (call, why) = (near.work("hello").await, json!({"why": WORD}));
    near.crash().await;
    let request = CancelTaskRequest {
        id: call.id().to_owned(),
        metadata: from_json(why.clone()),
        tenant: None,
    };
    far.handler.cancel_task(&Default::default(), request).await.unwrap();
    far.crash().await;
    assert_eq!(db.rows_in("a2a_jobs WHERE cancel LIKE '%sealed:old%'").await, 1);

    assert_eq!(with_keys(db, new_and_old()).await.reencrypt(|_| {}).await.unwrap().tasks, 1);
    // As when the dead replica's lease has run out.
    db.execute("UPDATE a2a_jobs SET replica_id = NULL").await;
    let mut next = replica(encrypting(db, new()).await).await;
    assert_eq!(next.assert_told(call.id(), None).await.metadata, from_json(why));
}

async fn it_can_be_dropped_and_leaves_what_it_cannot_read(db: &Db) {
    let task =
        |n: usize| working(&format!("{n:03}")).with_chunk(WORD).with_metadata(json!({"k": WORD}));
    put_all(&encrypting(db, old()).await, (0..600).map(task)).await;
    encrypting(db, ring("lost", 3)).await.put(task(600)).await.unwrap();
    let store = encrypting(db, new_and_old()).await;
    let (stop, stopped) = tokio::sync::oneshot::channel();
    let mut stop = Some(stop);
    let first = store.reencrypt(|_| _ = stop.take().map(|stop| stop.send(()))).boxed_local();
    drop(futures::future::select(stopped, first).await);
    assert_eq!(stored(&store, "000").await, task(0));

    let report = store.reencrypt(|_| {}).await.unwrap();
    assert!((1..600).contains(&report.tasks), "{report:?}");
    assert_eq!((report.problem_count, report.old_keys_may_go()), (1, false));
    assert_mentions(&report.problems[0], "key \"lost\"");
    assert_eq!(stored(&with_keys(db, ring("lost", 3)).await, "600").await, task(600));
    store.delete("600").await.unwrap();
    assert!(store.reencrypt(|_| {}).await.unwrap().old_keys_may_go());
    assert_eq!(all_tasks(&with_keys(db, new()).await).await, Vec::from_iter((0..600).map(task)));
}

async fn it_waits_for_replicas_and_changes_no_run(db: &Db) {
    let operator = with_keys(db, new_and_old()).await;
    let is_up = async || operator.status().await.unwrap().replicas.len() == 1;
    let unready = replica(encrypting(db, old()).await).await;
    eventually("it is up", is_up).await;
    let refused = operator.reencrypt(|_| {}).await.unwrap_err();
    assert!(matches!(refused, Error::Key(_)));
    assert_mentions(refused, "lacks the key \"new\"");
    unready.shut_down().await;

    let old_first = old().with_old_key("new", [2; 32]).unwrap();
    let mut server = replica(encrypting(db, old_first).await).await;
    let (call, events) = server.send(wire::say("hello")).await;
    call.write("0").await;
    eventually("it is up", is_up).await;
    for n in 1..4 {
        let report = operator.reencrypt(|_| {}).await.unwrap();
        assert_eq!((report.replicas_behind.len(), report.old_keys_may_go()), (1, false));
        call.append(&n.to_string()).await;
        call.save("state").await;
    }
    call.complete().await;
    assert_eq!(wire::rest(events).await.len(), 6);
    let task = server.task(call.id()).await;
    assert_eq!((task.chunks(), &task.status.state), (vec!["0", "1", "2", "3"], &Completed));
    server.shut_down().await;
    assert!(operator.reencrypt(|_| {}).await.unwrap().old_keys_may_go());
    assert_eq!(stored(&with_keys(db, new()).await, call.id()).await, task);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres: run scripts/test"]
async fn a_locked_task_keeps_the_old_key_and_holds_up_no_other() {
    let db = &Db::postgres().await;
    let before = encrypting(db, old()).await;
    put_all(&before, ["free", "locked"].map(working)).await;
    before.push_configs().save(push_config("locked", "c")).await.unwrap();
    let store = with_keys(db, new_and_old()).await;
    let lock = db.hold_open("SELECT 1 FROM a2a_tasks WHERE id = 'locked' FOR UPDATE").await;
    let report = store.reencrypt(|_| {}).await.unwrap();
    assert_eq!((report.tasks, report.unsettled_tasks, report.old_keys_may_go()), (1, 1, false));
    assert_mentions(store.reencrypt_push_configs().await.unwrap_err(), "stayed locked");
    drop(lock);
    assert!(store.reencrypt(|_| {}).await.unwrap().old_keys_may_go());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres: run scripts/test"]
async fn a_role_that_may_not_see_every_task_cannot_let_a_key_go() {
    let db = &Db::postgres().await;
    put_all(&encrypting(db, old()).await, ["seen", "hidden"].map(working)).await;
    let role = role::Role::granted(db, role::READ_AND_WRITE).await;
    db.execute("ALTER TABLE a2a_tasks ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON a2a_tasks USING (id = 'seen')").await;
    let report = with_keys(&role.db, new_and_old()).await.reencrypt(|_| {}).await.unwrap();
    assert_eq!((report.tasks, report.old_keys_may_go()), (1, false));
}
