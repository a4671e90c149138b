//! Owners take turns, and each has limits of their own.

use a2a::TaskState::*;
use a2a_sql_store::{ResumeOptions, Submission};

use super::*;
use crate::support::wire::*;

on_both!(
    owners_are_served_in_turn,
    a_stream_of_newcomers_does_not_starve_a_backlog,
    runs_that_wake_together_take_turns_too,
    a_run_that_wakes_does_not_wait_for_its_owners_backlog,
    a_full_queue_refuses_only_its_owner_and_never_an_answer,
    an_owner_has_only_so_many_runs_on_all_replicas,
    a_sleeper_gives_up_its_seat_and_waits_for_one,
    a_run_that_cannot_start_holds_up_none_of_its_owners_others,
    an_owners_line_moves_in_order_while_more_keep_coming,
    a_backlog_on_one_replica_costs_no_turn_on_another,
    submitted_tasks_fill_no_queue_for_clients,
    the_database_refuses_a_second_run_in_a_seat_or_a_context,
);

/// Runs `test` with resuming and without.
async fn each_way(
    db: &Db,
    configure: impl Fn(ReplicaHandlerBuilder) -> ReplicaHandlerBuilder,
    test: impl AsyncFn(&mut Server),
) {
    for (name, resume) in [("resumable", Some(ResumeOptions::new())), ("plain", None)] {
        let mut server =
            Server::with(db, |it| configure(by_tenant(it).agent_name(name).resume(resume))).await;
        test(&mut server).await;
        server.shut_down().await;
    }
}

/// Sends each text as the owner that its first letter names.
async fn send_all(server: &Server, texts: &str) {
    for text in texts.split(' ') {
        server.send_as(&text[..1], say(text)).await.unwrap();
    }
}

async fn owners_are_served_in_turn(db: &Db) {
    each_way(
        db,
        |it| it.max_runs(1),
        async |server| {
            send_all(server, "a0 a1 a2 a3 a4 b1 b2 c1").await;
            let running = server.next_call().await;
            assert_eq!(server.drain(running, 7).await.join(" "), "a1 b1 c1 a2 b2 a3 a4");
        },
    )
    .await;
}

async fn a_stream_of_newcomers_does_not_starve_a_backlog(db: &Db) {
    let mut server = Server::with(db, |it| by_tenant(it).max_runs(1)).await;
    send_all(&server, "a0 a1 a2 a3 b1 c1").await;
    let mut served = Vec::new();
    while served.last().is_none_or(|text| text != "a3") {
        let call = server.next_call().await;
        served.push(call.text().to_owned());
        server.send_as(&format!("new{}", served.len()), say("new")).await.unwrap();
        call.complete().await;
        assert!(served.len() < 20, "{served:?}");
    }
}

async fn runs_that_wake_together_take_turns_too(db: &Db) {
    let store = db.store().await;
    for text in ["a1", "a2", "a3", "b1", "b2"] {
        let submission = Submission::text(text).at(std::time::UNIX_EPOCH);
        store.for_owner(&text[..1]).unwrap().submit(submission).await.unwrap();
    }
    let mut server = Server::with(db, |it| by_tenant(it).max_runs(1)).await;
    let first = server.next_call().await;
    let mut served = vec![first.text().to_owned()];
    served.extend(server.drain(first, 4).await);
    served[..2].sort();
    served[2..4].sort();
    assert_eq!(served, ["a1", "b1", "a2", "b2", "a3"]);
}

async fn a_run_that_wakes_does_not_wait_for_its_owners_backlog(db: &Db) {
    let mut server = Server::with(db, |it| by_tenant(it).max_runs(1)).await;
    send_all(&server, "a-sleeper a0 a1 a2 a3").await;
    let sleeper = server.next_call().await;
    server.put_to_sleep(&sleeper, Step::sleep(WEEK, &"slept")).await;
    let running = server.next_call().await;
    server.store.wake(sleeper.id()).await.unwrap();
    eventually("it is queued", async || db.rows_in("a2a_jobs WHERE state = 'sleeping'").await == 0)
        .await;
    assert_eq!(server.drain(running, 4).await.join(" "), "a1 a-sleeper a2 a3");
}

async fn a_full_queue_refuses_only_its_owner_and_never_an_answer(db: &Db) {
    each_way(
        db,
        |it| it.max_runs(1).max_queued(2).max_queued_total(3),
        async |server| {
            let asked = server.send_as("a", say("ask")).await.unwrap().id;
            server.next_call().await.status(InputRequired).await;
            eventually("the turn ends", async || run_of(&server.store, &asked).await.is_none())
                .await;
            // Neither a task for later nor one that runs is in the queue, though both show SUBMITTED.
            let agent = server.store.record(&asked).await.unwrap().unwrap().agent.unwrap();
            let later =
                Submission::text("later").agent(agent).at(std::time::SystemTime::now() + WEEK);
            server.store.for_owner("a").unwrap().submit(later).await.unwrap();
            send_all(server, "a0 a1 a2").await;
            assert_mentions(
                server.send_as("a", say("a3")).await.unwrap_err().message,
                "queue of 2 messages for this user",
            );
            send_all(server, "b1").await;
            assert_mentions(
                server.send_as("c", say("c1")).await.unwrap_err().message,
                "queue of 3 messages",
            );
            server.send_as("a", answer(&asked, "answer")).await.unwrap();
            let running = server.next_call().await;
            assert_eq!(server.drain(running, 4).await.join(" "), "a1 b1 answer a2");
        },
    )
    .await;
}

/// The next call on either.
pub(super) async fn next_on([first, second]: &mut [Server; 2]) -> Call {
    tokio::select! { call = first.next_call() => call, call = second.next_call() => call }
}

async fn an_owner_has_only_so_many_runs_on_all_replicas(db: &Db) {
    for (name, resume) in [("resumable", Some(ResumeOptions::new())), ("plain", None)] {
        let start = || {
            Server::with(db, |it| {
                by_tenant(it).agent_name(name).resume(resume.clone()).max_runs_per_owner(2)
            })
        };
        let mut servers = [start().await, start().await];
        let racing = (0..8).map(|n| servers[n % 2].send_as("a", say("racing")));
        futures::future::try_join_all(racing).await.unwrap();
        let last = servers[0].send_as("a", say("last")).await.unwrap();
        let mut running = vec![next_on(&mut servers).await, next_on(&mut servers).await];
        until_it_waits(&servers[0].store, &last.id, Wait::Owner).await;

        servers[1].send_as("b", say("other")).await.unwrap();
        assert_eq!(next_on(&mut servers).await.text(), "other");
        for left in (0..7).rev() {
            assert!(servers.iter().all(Server::is_uncalled));
            running.remove(0).complete().await;
            running.push(next_on(&mut servers).await);
            // Two replicas may each let a run out of the line at once, and either of those may get the seat.
            assert!(running[1].text() == "racing" || left < 2 || resume.is_none());
        }
    }
}

async fn a_sleeper_gives_up_its_seat_and_waits_for_one(db: &Db) {
    let mut server = Server::with(db, |it| it.max_runs_per_owner(1)).await;
    let sleeper = server.work("sleeper").await;
    server.queue(say("next")).await.unwrap();
    server.put_to_sleep(&sleeper, Step::sleep(WEEK, &"slept")).await;
    let next = server.next_call().await;
    server.store.wake(sleeper.id()).await.unwrap();
    until_it_waits(&server.store, sleeper.id(), Wait::Owner).await;
    assert_eq!(server.drain(next, 1).await, ["sleeper"]);
}

async fn the_database_refuses_a_second_run_in_a_seat_or_a_context(db: &Db) {
    let mut server = Server::with(db, |it| it.max_runs_per_owner(2).one_run_per_context()).await;
    let _running = [server.work("first").await, server.work("second").await];
    for (change, index) in [("seat = 0", "seat"), ("context_id = 'same'", "context")] {
        let sql = sqlx::AssertSqlSafe(format!("UPDATE a2a_jobs SET {change}"));
        assert_mentions(
            sqlx::raw_sql(sql).execute(&mut db.connection().await).await.unwrap_err(),
            index,
        );
    }
}

async fn a_run_that_cannot_start_holds_up_none_of_its_owners_others(db: &Db) {
    let mut server = Server::with(db, |it| it.max_runs_per_owner(1)).await;
    let running = server.work("running").await;
    let put_back = server.queue(say("put back")).await.unwrap().id;
    until_it_waits(&server.store, &put_back, Wait::Owner).await;
    let soon = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() + 59_000;
    db.execute(&format!("UPDATE a2a_jobs SET run_at_ms = {soon}, round = -1, blocked_by = NULL WHERE task_id = '{put_back}'")).await;
    let mut locked = None;
    if db.is_postgres() {
        let id = server.queue(say("locked")).await.unwrap().id;
        until_it_waits(&server.store, &id, Wait::Owner).await;
        locked = Some(
            db.hold_open(&format!("SELECT FROM a2a_tasks WHERE id = '{id}' FOR UPDATE")).await,
        );
    }
    let next = server.queue(say("next")).await.unwrap().id;
    until_it_waits(&server.store, &next, Wait::Owner).await;
    assert_eq!(server.drain(running, 1).await, ["next"]);
    drop(locked);
}

async fn an_owners_line_moves_in_order_while_more_keep_coming(db: &Db) {
    let (mut server, store) =
        (Server::with(db, |it| it.max_runs_per_owner(1)).await, db.store().await);
    let running = server.work("running").await;
    let flood = async {
        for n in 0.. {
            store.submit(Submission::text(n.to_string())).await.unwrap();
        }
    };
    let served = tokio::select! { () = flood => unreachable!(), served = server.drain(running, 10) => served };
    assert_eq!(served, Vec::from_iter((0..10).map(|n| n.to_string())));
}

async fn a_backlog_on_one_replica_costs_no_turn_on_another(db: &Db) {
    let start = || Server::with(db, |it| by_tenant(it).resume(None).max_runs(1));
    let (busy, mut server) = (start().await, start().await);
    send_all(&busy, "b0 b1 b2 b3 b4 b5").await;
    send_all(&server, "a0 a1 a2 a3 b6").await;
    let running = server.next_call().await;
    assert_eq!(server.drain(running, 4).await.join(" "), "a1 b6 a2 a3");
}

async fn submitted_tasks_fill_no_queue_for_clients(db: &Db) {
    let mut server = Server::with(db, |it| it.max_runs(1).max_queued(1).max_queued_total(1)).await;
    let _running = server.work("running").await;
    for _ in 0..3 {
        server.store.submit(Submission::text("child")).await.unwrap();
    }
    server.queue(say("admitted")).await.unwrap();
    assert_mentions(server.queue(say("refused")).await.unwrap_err().message, "is full");
}
