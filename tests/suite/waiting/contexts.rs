//! With `one_run_per_context`, a conversation's messages run one at a time, in order.

use a2a::TaskState::*;
use a2a_sql_store::{ResumeOptions, Submission};

use super::turns::next_on;
use super::*;
use crate::resuming::server::SHORT_LEASE;
use crate::support::wire::*;

on_both!(
    messages_run_one_at_a_time_and_in_order_on_all_replicas,
    of_messages_that_race_only_one_starts,
    a_sleeper_keeps_its_context_and_a_question_gives_it_up,
    a_context_goes_on_after_a_cancel_a_delete_or_a_crash,
    blocked_runs_start_once_the_option_is_turned_off,
    an_agent_that_is_renamed_takes_its_blocked_runs_along,
);

fn one_at_a_time(builder: ReplicaHandlerBuilder) -> ReplicaHandlerBuilder {
    builder.one_run_per_context()
}

async fn messages_run_one_at_a_time_and_in_order_on_all_replicas(db: &Db) {
    for (name, resume) in [("resumable", Some(ResumeOptions::new())), ("plain", None)] {
        let start = || {
            Server::with(db, |it| {
                one_at_a_time(by_tenant(it)).agent_name(name).resume(resume.clone())
            })
        };
        let mut servers = [start().await, start().await];
        for n in 0..6 {
            servers[n % 2].send_as("ann", say_in("chat", &n.to_string())).await.unwrap();
        }
        let mut running = next_on(&mut servers).await;
        // Neither another context nor another owner's with the same id has to wait.
        for (owner, context_id) in [("ann", "other"), ("bob", "chat")] {
            servers[0].send_as(owner, say_in(context_id, "beside")).await.unwrap();
            assert_eq!(next_on(&mut servers).await.text(), "beside");
        }
        for n in 1..6 {
            assert!(servers.iter().all(Server::is_uncalled));
            running.complete().await;
            running = next_on(&mut servers).await;
            assert_eq!(running.text(), n.to_string());
        }
    }
}

async fn of_messages_that_race_only_one_starts(db: &Db) {
    let start = || Server::with(db, |it| one_at_a_time(by_tenant(it)));
    let mut servers = [start().await, start().await];
    for race in 0..20 {
        let racing = servers.iter().map(|it| it.send_as("ann", say_in(&race.to_string(), "hello")));
        futures::future::try_join_all(racing).await.unwrap();
    }
    let mut running = Vec::new();
    for _ in 0..20 {
        running.push(next_on(&mut servers).await);
    }
    eventually("the others wait", async || {
        db.rows_in("a2a_jobs WHERE blocked_by IS NOT NULL").await == 20
    })
    .await;
    let contexts =
        std::collections::HashSet::<_>::from_iter(running.iter().map(|it| &it.context.context_id));
    assert!(contexts.len() == 20 && servers.iter().all(Server::is_uncalled));
}

async fn a_sleeper_keeps_its_context_and_a_question_gives_it_up(db: &Db) {
    let mut server = Server::with(db, one_at_a_time).await;
    let (first, _) = server.send(say_in("chat", "first")).await;
    let (id, second) = (first.id().to_owned(), Submission::text("second").context("chat"));
    server.put_to_sleep(&first, Step::sleep(WEEK, &"slept")).await;
    let second = server.store.submit(second).await.unwrap();
    until_it_waits(&server.store, &second.id, Wait::Context).await;

    let first = server.wake(&id).await;
    assert_eq!(first.id(), id);
    first.status(InputRequired).await;
    drop(first);
    let running = server.next_call().await;
    server.queue(answer(&id, "answer")).await.unwrap();
    until_it_waits(&server.store, &id, Wait::Context).await;
    assert_eq!(server.drain(running, 1).await, ["answer"]);
}

async fn a_context_goes_on_after_a_cancel_a_delete_or_a_crash(db: &Db) {
    let start = || Server::with(db, |it| one_at_a_time(it).lease(SHORT_LEASE));
    let (mut server, store) = (start().await, db.store().await);
    let mut ids = Vec::new();
    for n in 0..5 {
        ids.push(store.submit(Submission::text(n.to_string()).context("chat")).await.unwrap().id);
    }
    let call = server.next_call().await;
    server.put_to_sleep(&call, Step::sleep(WEEK, &"slept")).await;
    until_it_waits(&store, &ids[4], Wait::Context).await;
    store.cancel(&ids[1]).await.unwrap();
    store.cancel(&ids[0]).await.unwrap();
    let call = server.next_call().await;
    assert_eq!(call.text(), "2");
    server.put_to_sleep(&call, Step::sleep(WEEK, &"slept")).await;
    store.delete(&ids[2]).await.unwrap();
    let _running = server.next_call().await;
    server.crash().await;

    let mut server = start().await;
    let resumed = server.next_call().await;
    assert_eq!((resumed.text(), resumed.run.attempt()), ("3", 2));
    assert_eq!(server.drain(resumed, 1).await, ["4"]);
}

/// Leaves a sleeper that holds the context "chat", and a run that is blocked behind it.
pub(super) async fn sleeper_and_follower(server: &mut Server) -> (String, String) {
    let (call, _) = server.send(say_in("chat", "sleeper")).await;
    server.put_to_sleep(&call, Step::sleep(WEEK, &"slept")).await;
    let follower = server.queue(say_in("chat", "follower")).await.unwrap().id;
    until_it_waits(&server.store, &follower, Wait::Context).await;
    (call.id().to_owned(), follower)
}

async fn blocked_runs_start_once_the_option_is_turned_off(db: &Db) {
    let mut server = Server::with(db, one_at_a_time).await;
    sleeper_and_follower(&mut server).await;
    server.shut_down().await;
    assert_eq!(Server::start(db).await.next_call().await.text(), "follower");
}

async fn an_agent_that_is_renamed_takes_its_blocked_runs_along(db: &Db) {
    let start = |name| Server::with(db, move |it| one_at_a_time(it).agent_name(name));
    let mut old = start("old").await;
    let (sleeper, follower) = sleeper_and_follower(&mut old).await;
    old.shut_down().await;
    let query = a2a_sql_store::TaskQuery::new().agent("old");
    assert_eq!(old.store.assign_agent(&query, "new", |_| {}).await.unwrap(), 2);

    let mut new = start("new").await;
    let_claims_run().await;
    until_it_waits(&new.store, &follower, Wait::Context).await;
    let woken = new.wake(&sleeper).await;
    assert_eq!(new.drain(woken, 1).await, ["follower"]);
}
