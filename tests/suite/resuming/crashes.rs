//! Turns whose replica dies or pauses.

use a2a::TaskState::*;
use a2a_sql_store::ResumeOptions;

use super::doomed::{Doomed, expire_leases};
use super::server::*;
use super::witness::Witness;
use crate::support::wire::*;
use crate::support::*;

on_both!(
    a_killed_run_goes_on_from_its_checkpoint,
    a_task_event_after_the_checkpoint_is_taken_back,
    a_fold_past_the_checkpoint_is_taken_back,
    a_killed_answer_starts_again_and_is_not_asked_again,
    a_paused_replica_writes_nothing_when_it_wakes,
    too_many_crashes_fail_the_task,
    only_the_same_agent_resumes_a_run,
    without_resuming_a_crash_fails_the_task,
    a_crash_after_a_question_leaves_the_task_waiting,
);

/// Kills a run that has checkpointed `a b` and then taken `steps`, which end with the chunk `lost`.
/// Returns whether the task at the checkpoint had to be kept with the run.
async fn resumes_after(db: &Db, steps: &[&str]) -> bool {
    let (mut doomed, mut heir) = tokio::join!(Doomed::start(db), Server::short_lived(db));
    let id = doomed.does(&["start"]).await;
    let mut witness = Witness::of(&heir, &id).await;
    doomed.does(&["write a", "save one", "append b", "save two"]).await;
    doomed.does(steps).await;
    witness.sees("lost").await;
    let was_kept = db.rows_in("a2a_jobs WHERE checkpoint_task IS NOT NULL").await == 1;
    doomed.process.kill().await;
    expire_leases(db).await;

    let call = heir.next_call().await;
    assert_eq!((call.id(), call.text(), call.run.attempt()), (&*id, "hello", 2));
    assert_eq!((call.checkpoint().as_deref(), call.task().chunks()), (Some("two"), vec!["a", "b"]));
    assert_eq!(call.task(), &heir.task(&id).await);
    call.append("c").await;
    call.complete().await;

    let task = witness.agreed_ending(&heir).await;
    assert_eq!((task.chunks(), history(&task)), (vec!["a", "b", "c"], vec!["hello"]));
    assert_eq!((task.status.state, db.rows_in("a2a_jobs").await), (Completed, 0));
    was_kept
}

async fn a_killed_run_goes_on_from_its_checkpoint(db: &Db) {
    assert!(!resumes_after(db, &["append lost"]).await);
}

async fn a_task_event_after_the_checkpoint_is_taken_back(db: &Db) {
    assert!(resumes_after(db, &["replace other", "append x", "replace lost"]).await);
}

async fn a_fold_past_the_checkpoint_is_taken_back(db: &Db) {
    let [x, y] = ["x", "y"].map(|text| format!("write {}", text.repeat(10_000)));
    let steps = [[&*x, &*y].repeat(10), vec!["working", "flood 50", "append lost"]].concat();
    assert!(resumes_after(db, &steps).await);
}

async fn a_killed_answer_starts_again_and_is_not_asked_again(db: &Db) {
    for (steps, checkpoint) in
        [(&["working"][..], None), (&["save early", "working"], Some("early"))]
    {
        let (mut doomed, mut heir) = tokio::join!(Doomed::start(db), Server::short_lived(db));
        let id = heir.ask().await;
        let mut witness = Witness::of(&heir, &id).await;
        doomed.does(&[&[&*format!("answer {id}")], steps, &["write lost"]].concat()).await;
        witness.sees("lost").await;
        doomed.process.kill().await;
        expire_leases(db).await;

        let call = heir.next_call().await;
        assert_eq!((call.text(), call.checkpoint().as_deref()), ("hello", checkpoint));
        assert_eq!(heir.task(&id).await.status.state, Submitted);
        if checkpoint.is_none() {
            assert_eq!(
                (&call.task().status.state, history(call.task())),
                (&InputRequired, vec!["first"])
            );
        }
        call.write("kept").await;
        call.complete().await;
        let task = witness.agreed_ending(&heir).await;
        assert_eq!(
            (task.chunks(), history(&task)),
            (vec!["kept"], vec!["first", "question", "hello"])
        );
        heir.shut_down().await;
    }
}

async fn a_paused_replica_writes_nothing_when_it_wakes(db: &Db) {
    let (mut paused, mut heir) = tokio::join!(Doomed::start(db), Server::short_lived(db));
    let id = paused.does(&["start", "write a", "save one"]).await;
    paused.process.signal("STOP");
    // A process that is paused inside a SQLite write stops every other, so it is let out of one.
    while tokio::time::timeout(PATIENCE / 60, heir.store.put(working("probe"))).await.is_err() {
        paused.process.signal("CONT");
        paused.process.signal("STOP");
    }
    expire_leases(db).await;
    let call = heir.next_call().await;
    let before = heir.store.record(&id).await.unwrap().unwrap().stored;

    // The order is there as it wakes, so its chunk races its noticing.
    paused.process.order("0 append stale").await;
    paused.process.signal("CONT");
    paused.does(&["save stale", "complete", "stopped"]).await;
    let after = heir.store.record(&id).await.unwrap().unwrap().stored;
    assert_eq!((after.task, after.version), (before.task, before.version));
    assert_eq!(db.texts("SELECT checkpoint FROM a2a_jobs").await, [r#""one""#]);
    call.append("b").await;
    call.complete().await;
    assert_eq!(heir.client.wait_for_state(&id, Completed).await.chunks(), ["a", "b"]);
}

async fn too_many_crashes_fail_the_task(db: &Db) {
    let start = || {
        Server::with(db, |it| it.lease(SHORT_LEASE).resume(ResumeOptions::new().max_attempts(2)))
    };
    let mut first = start().await;
    let call = first.work("hello").await;
    assert_eq!(call.run.attempt(), 1);
    first.crash().await;

    let mut second = start().await;
    let resumed = second.next_call().await;
    assert_eq!(resumed.run.attempt(), 2);
    second.crash().await;

    let mut third = start().await;
    assert_eq!(third.failure(call.id()).await.unwrap(), "too-many-attempts");
    third.assert_told(call.id(), None).await;
    assert!(third.is_uncalled());
    assert_eq!(db.rows_in("a2a_jobs").await, 0);
}

async fn only_the_same_agent_resumes_a_run(db: &Db) {
    let named = |name| Server::with(db, move |it| it.lease(SHORT_LEASE).agent_name(name));
    let (mut doomed, mut stranger) = (named("poet").await, named("clerk").await);
    let poem = doomed.work("poem").await;
    poem.save("verse").await;
    doomed.crash().await;
    eventually("it is queued", async || db.rows_in("a2a_jobs WHERE state = 'queued'").await == 1)
        .await;

    // The stranger takes a later run of its own agent, so it has passed over the earlier one.
    let mut clerk = named("clerk").await;
    let _call = clerk.work("form").await;
    clerk.shut_down().await;
    assert_eq!(stranger.next_call().await.text(), "form");
    assert_eq!(stranger.task(poem.id()).await.status.state, Working);

    let resumed = named("poet").await.next_call().await;
    assert_eq!((resumed.id(), resumed.checkpoint().as_deref()), (poem.id(), Some("verse")));
    assert!(stranger.is_uncalled());
}

async fn without_resuming_a_crash_fails_the_task(db: &Db) {
    let mut doomed = Server::with(db, |it| it.lease(SHORT_LEASE).resume(None)).await;
    let call = doomed.work("hello").await;
    call.save("ignored").await;
    assert_eq!(db.rows_in("a2a_jobs WHERE checkpoint IS NULL").await, 1);
    assert_eq!(
        db.rows_in(db.pick("a2a_job_requests", "a2a_jobs WHERE request IS NOT NULL")).await,
        0
    );
    doomed.crash().await;

    let heir = Server::short_lived(db).await;
    assert_eq!(heir.failure(call.id()).await.unwrap(), "replica-lost");
    assert!(heir.is_uncalled());
}

async fn a_crash_after_a_question_leaves_the_task_waiting(db: &Db) {
    let mut doomed = Server::short_lived(db).await;
    let call = doomed.work("first").await;
    call.status(InputRequired).await;
    let asking = doomed.task(call.id()).await;
    doomed.crash().await;

    let mut heir = Server::short_lived(db).await;
    eventually("its turn is closed", async || {
        db.rows_in("a2a_jobs WHERE state = 'awaiting-input'").await == 1
    })
    .await;
    assert_eq!(heir.task(call.id()).await, asking);
    let (answered, _) = heir.send(answer(call.id(), "second")).await;
    assert_eq!((answered.text(), answered.run.attempt()), ("second", 1));
}
