//! Rows that someone has damaged by hand.

use a2a::TaskState::*;

use crate::resuming::server::*;
use crate::support::wire::*;
use crate::support::*;

on_both!(
    a_damaged_queued_run_is_reported_and_seldom_tried,
    a_damaged_task_stops_no_upkeep,
    many_damaged_tasks_stop_no_pruning,
);

async fn a_damaged_queued_run_is_reported_and_seldom_tried(db: &Db) {
    let requests = db.pick("a2a_job_requests", "a2a_jobs");
    let damages = [
        format!("UPDATE {requests} SET request = '{{' WHERE task_id"),
        db.pick(
            "DELETE FROM a2a_job_requests WHERE task_id",
            "UPDATE a2a_jobs SET request = NULL WHERE task_id",
        )
        .to_owned(),
        "UPDATE a2a_task_bodies SET status = '{' WHERE task_id".to_owned(),
        "UPDATE a2a_tasks SET state = 'bogus' WHERE id".to_owned(),
        "UPDATE a2a_task_bodies SET history = '{' WHERE task_id".to_owned(),
    ];
    let mut server = Server::with(db, |it| it.max_runs(1)).await;
    let running = server.work("running").await;
    let mut damaged = Vec::new();
    for damage in &damages {
        let id = server.queue(say("damaged")).await.unwrap().id;
        db.execute(&format!("{damage} = '{id}'")).await;
        damaged.push(id);
    }
    // This one should fail for its crashes, and cannot.
    db.execute(&format!("UPDATE a2a_jobs SET crashes = 9 WHERE task_id = '{}'", damaged[4])).await;
    server.queue(say("healthy")).await.unwrap();
    running.complete().await;
    let call = server.next_call().await;
    assert_eq!(call.text(), "healthy");
    call.complete().await;

    let before = server.store.stats().statements;
    pause(3000).await;
    let statements = server.store.stats().statements - before;
    assert!(statements < 600, "{statements} statements");
    assert_eq!(db.rows_in("a2a_jobs WHERE refused_since_ms IS NOT NULL AND attempt = 1").await, 5);
    let problems = server.store.verify(|_| {}).await.unwrap().problems;
    for id in &damaged {
        assert!(problems.iter().any(|it| it.task_id.as_ref() == Some(id)), "{problems:?}");
    }

    // A run that someone repairs goes on.
    db.execute("UPDATE a2a_tasks SET state = 'submitted' WHERE state = 'bogus'").await;
    assert_eq!(server.next_call().await.id(), damaged[3]);
}

async fn a_damaged_task_stops_no_upkeep(db: &Db) {
    let start =
        || Server::with(db, |it| it.lease(SHORT_LEASE).deduplicate().await_input_for(PATIENCE));
    let mut doomed = start().await;
    // Each chore gets a damaged task first, and then a healthy one.
    let mut pairs = Vec::new();
    for _ in ["damaged", "healthy"] {
        let (crashed, canceled) = (doomed.work("crashed").await, doomed.work("canceled").await);
        let (ended, waiting) = (doomed.work("ended").await, doomed.ask().await);
        ended.complete().await;
        doomed.client.wait_for_state(ended.id(), Completed).await;
        pairs.push(([crashed, canceled, ended], waiting));
    }
    doomed.crash().await;
    let store = db.store().await;
    for ([_, canceled, _], _) in &pairs {
        store.cancel(canceled.id()).await.unwrap();
    }
    let [(damaged, damaged_wait), ([crashed, canceled, ended], waiting)] = &pairs[..] else {
        unreachable!()
    };
    let damaged = [damaged[0].id(), damaged[1].id(), damaged[2].id(), damaged_wait].join("', '");
    db.execute(&format!(
        "UPDATE a2a_tasks SET state = 'bogus' WHERE id IN ('{damaged}'); \
         UPDATE a2a_tasks SET trim_since = created_at / 2 WHERE trim_since IS NOT NULL; \
         UPDATE a2a_jobs SET deadline_ms = 0 WHERE deadline_ms IS NOT NULL; \
         UPDATE a2a_receipts SET expires_ms = 0"
    ))
    .await;

    let mut heir = start().await;
    let resumed = heir.next_call().await;
    assert_eq!(resumed.id(), crashed.id());
    assert_eq!(heir.failure(waiting).await.unwrap(), "input-deadline");
    let told = [heir.next_cancel().await.task_id, heir.next_cancel().await.task_id];
    assert!(told.contains(waiting) && told.contains(&canceled.id().to_owned()));
    let events = format!("a2a_task_changes WHERE task_id = '{}'", ended.id());
    eventually("events are trimmed", async || db.rows_in(&events).await == 0).await;
    eventually("receipts are swept", async || db.rows_in("a2a_receipts").await == 0).await;
}

async fn many_damaged_tasks_stop_no_pruning(db: &Db) {
    let store = db.store().await;
    put_all(&store, (0..200).map(|n| completed(&n.to_string()))).await;
    db.execute("UPDATE a2a_tasks SET state = 'bogus'").await;
    store.put(completed("healthy")).await.unwrap();
    let retention = a2a_sql_store::Retention::new().ended_for(std::time::Duration::ZERO);
    assert_mentions(store.prune(&retention).await.unwrap_err(), "is damaged");
    assert_eq!(db.rows_in("a2a_tasks").await, 200);
}
