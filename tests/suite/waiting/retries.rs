//! A retry goes back to the last checkpoint, a limited number of times.

use std::time::SystemTime;

use a2a::TaskState::*;
use a2a_sql_store::{ResumeOptions, transient};

use super::*;
use crate::resuming::server::*;
use crate::resuming::witness::Witness;
use crate::support::wire::*;

on_both!(
    a_retry_takes_back_the_chunks_since_the_checkpoint,
    a_retry_from_the_start_leaves_the_task_working,
    the_delay_grows_and_past_the_limit_the_task_fails_with_the_last_error,
    a_new_checkpoint_starts_the_count_again,
    a_retry_rolls_back_nothing_that_an_answer_needs,
);

fn at_most(retries: u32) -> impl FnOnce(ReplicaHandlerBuilder) -> ReplicaHandlerBuilder {
    move |it| it.resume(ResumeOptions::new().max_retries(retries).retry_delays(WEEK, 3 * WEEK))
}

async fn a_retry_takes_back_the_chunks_since_the_checkpoint(db: &Db) {
    let mut server = Server::start(db).await;
    let call = server.work("hello").await;
    let mut witness = Witness::of(&server, call.id()).await;
    call.write("kept").await;
    call.save("one").await;
    call.append("lost").await;
    witness.sees("lost").await;
    let run = server.put_to_sleep(&call, Step::retry_after(WEEK, "429 from the model")).await;
    assert_eq!((run.wait, run.retries), (Some(Wait::Retry("429 from the model".into())), 1));
    assert_eq!(server.task(call.id()).await.chunks(), ["kept"]);

    let again = server.wake(call.id()).await;
    assert_eq!((again.checkpoint().as_deref(), again.task().chunks()), (Some("one"), vec!["kept"]));
    assert_eq!((again.run.retries(), again.run.attempt()), (1, 1));
    again.append("second").await;
    again.complete().await;
    assert_eq!(witness.agreed_ending(&server).await.chunks(), ["kept", "second"]);
    assert_eq!(server.store.record(call.id()).await.unwrap().unwrap().last_error, None);
}

async fn a_retry_from_the_start_leaves_the_task_working(db: &Db) {
    let mut server = Server::start(db).await;
    for has_written in [false, true] {
        let (call, own) = server.send(say("hello")).await;
        if has_written {
            call.write("lost").await;
        }
        server.put_to_sleep(&call, Step::retry_after(WEEK, "busy")).await;
        let task = server.task(call.id()).await;
        assert_eq!((&task.status.state, task.chunks().len()), (&Working, 0));
        let again = server.wake(call.id()).await;
        assert_eq!((again.checkpoint(), server.task(call.id()).await), (None, task));
        again.complete().await;
        assert_eq!(ending(own).await, Some(Completed));
    }
}

async fn the_delay_grows_and_past_the_limit_the_task_fails_with_the_last_error(db: &Db) {
    let mut server = Server::with(db, at_most(3)).await;
    let (mut call, own) = server.send(say("hello")).await;
    for (n, weeks) in [(1, 1), (2, 2), (3, 3)] {
        call.give(Err(transient(format!("error {n}")))).await;
        until_it_waits(&server.store, call.id(), Wait::Retry(format!("error {n}"))).await;
        let delay =
            run_of(&server.store, call.id()).await.unwrap().wakes_at.unwrap() - SystemTime::now();
        assert!(
            delay > weeks * WEEK / 2 - PATIENCE && delay < weeks * WEEK + PATIENCE,
            "{n}: {delay}"
        );
        call = server.wake(call.id()).await;
    }
    call.step(Step::retry_after(WEEK, "the last")).await;
    assert_eq!(ending(own).await, Some(Failed));
    let record = server.store.record(call.id()).await.unwrap().unwrap();
    assert_eq!(reason(&record.stored.task.status).as_deref(), Some("too-many-retries"));
    assert_eq!(record.last_error.as_deref(), Some("the last"));
    server.assert_told(call.id(), None).await;

    let call = server.work("other").await;
    call.error().await;
    assert_eq!(server.failure(call.id()).await.as_deref(), Some("agent-error"));
}

async fn a_new_checkpoint_starts_the_count_again(db: &Db) {
    let mut server = Server::with(db, at_most(1)).await;
    let mut call = server.work("hello").await;
    for state in ["one", "two"] {
        call.save(state).await;
        assert_eq!(server.put_to_sleep(&call, Step::retry_after(WEEK, "busy")).await.retries, 1);
        call = server.wake(call.id()).await;
    }
    // A loop that polls saves the same state each time, and has still got past its error.
    assert_eq!(server.put_to_sleep(&call, Step::sleep(WEEK, &"two")).await.retries, 0);
    call = server.wake(call.id()).await;
    server.put_to_sleep(&call, Step::retry_after(WEEK, "busy")).await;
    call = server.wake(call.id()).await;
    call.save("two").await;
    call.step(Step::retry_after(WEEK, "busy")).await;
    assert_eq!(server.failure(call.id()).await.as_deref(), Some("too-many-retries"));
}

async fn a_retry_rolls_back_nothing_that_an_answer_needs(db: &Db) {
    let mut server = Server::start(db).await;
    let id = server.ask().await;
    let (call, _) = server.send(answer(&id, "what?")).await;
    server.put_to_sleep(&call, Step::retry_after(WEEK, "busy")).await;
    // An agent that ends its stream without a status leaves the question standing.
    drop(server.wake(&id).await);
    let task = server.client.wait_for_state(&id, InputRequired).await;
    assert_eq!(history(&task), ["first", "question", "what?"]);
}
