//! However a task ends without its agent, the agent's `cancel` is called once.

use a2a::TaskState::*;
use a2a_sql_store::{ResumeOptions, TaskQuery};

use crate::resuming::server::*;
use crate::support::wire::*;
use crate::support::*;

on_both!(
    too_many_attempts_tell_the_agent,
    an_erase_tells_the_agent_on_the_replica_that_holds_the_run,
    a_cancel_through_the_store_tells_the_agent_wherever_the_run_stands,
    a_cancel_through_the_handler_tells_the_agent_wherever_the_run_stands,
);

/// Every chore has looked again after this.
async fn assert_none_is_called_again(servers: &[&Server]) {
    pause(1500).await;
    assert!(servers.iter().all(|server| server.is_uncalled()));
}

async fn too_many_attempts_tell_the_agent(db: &Db) {
    let start = || {
        Server::with(db, |it| it.lease(SHORT_LEASE).resume(ResumeOptions::new().max_attempts(1)))
    };
    let mut doomed = start().await;
    let call = doomed.work("hello").await;
    call.save("job 7").await;
    doomed.crash().await;
    let mut heir = start().await;
    heir.assert_told(call.id(), Some("job 7")).await;
    assert_eq!(heir.task(call.id()).await.status.state, Failed);
    assert_none_is_called_again(&[&heir]).await;
}

async fn an_erase_tells_the_agent_on_the_replica_that_holds_the_run(db: &Db) {
    let (mut holder, other) = (Server::start(db).await, Server::start(db).await);
    let call = holder.work("hello").await;
    call.save("job 7").await;
    other.store.erase(&TaskQuery::new().context(&call.context.context_id), |_| {}).await.unwrap();
    let context = holder.assert_told(call.id(), Some("job 7")).await;
    assert_eq!((context.stored_task, context.context_id), (None, call.context.context_id));
    assert_none_is_called_again(&[&holder, &other]).await;
    db.assert_no_task_rows().await;
}

/// Cancels a run that awaits input, one that was handed over, one that is queued, and a running one.
async fn cancel_in_each_state(db: &Db, cancel: impl AsyncFn(&Server, &str)) {
    let mut old = Server::start(db).await;
    let (asking, events) = old.send(say("asking")).await;
    asking.save("asked").await;
    asking.status(InputRequired).await;
    let asked = asking.id().to_owned();
    drop(asking);
    rest(events).await;
    let mut server = Server::with(db, |it| it.max_runs(1)).await;
    let (handed_over, running) = (old.work("handed over").await, server.work("running").await);
    handed_over.save("handed over").await;
    running.save("running").await;
    old.shut_down().await;
    let queued = server.queue(say("queued")).await.unwrap();

    let table = [
        (&*asked, Some("asked")),
        (handed_over.id(), Some("handed over")),
        (&queued.id, None),
        (running.id(), Some("running")),
    ];
    for (id, checkpoint) in table {
        cancel(&server, id).await;
        let context = server.assert_told(id, checkpoint).await;
        assert_eq!(context.stored_task.unwrap().status.state, Canceled);
    }
    assert_none_is_called_again(&[&old, &server]).await;
    assert_eq!(db.rows_in("a2a_jobs").await, 0);
}

async fn a_cancel_through_the_store_tells_the_agent_wherever_the_run_stands(db: &Db) {
    let store = db.store().await;
    cancel_in_each_state(db, async |_, id| drop(store.cancel(id).await.unwrap())).await;
}

async fn a_cancel_through_the_handler_tells_the_agent_wherever_the_run_stands(db: &Db) {
    cancel_in_each_state(db, async |server, id| drop(server.client.cancel(id).await.unwrap()))
        .await;
}
