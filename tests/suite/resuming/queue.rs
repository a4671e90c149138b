//! The cap on runs. With resuming a message waits in the database, and without it on its replica.

use a2a::TaskState::*;
use a2a::error_code::INTERNAL_ERROR;
use a2a::{Message, Part, Role, StreamResponse};
use a2a_sql_store::ResumeOptions;

use super::server::*;
use crate::support::wire::*;
use crate::support::*;

on_both!(
    queued_messages_start_in_order,
    a_full_queue_refuses_and_stores_nothing,
    a_canceled_message_never_starts_and_frees_its_place,
    a_refused_message_frees_its_room,
    a_queued_answer_shows_submitted_and_its_agent_sees_the_question,
    a_queued_answer_without_a_status_leaves_the_question_standing,
    any_replica_with_room_takes_a_queued_message,
    a_damaged_task_does_not_hold_up_the_queue,
);

/// Runs `test` with resuming and without, on a server with room for one run and `queued` messages.
async fn each_way(db: &Db, queued: usize, test: impl AsyncFn(&mut Server)) {
    for resume in [Some(ResumeOptions::new()), None] {
        let name = if resume.is_some() { "resumable" } else { "plain" };
        let mut server = Server::with(db, |it| {
            it.agent_name(name).resume(resume).max_runs(1).max_queued(queued)
        })
        .await;
        test(&mut server).await;
    }
}

async fn queued_messages_start_in_order(db: &Db) {
    each_way(db, 10, async |server| {
        let mut running = server.work("0").await;
        let texts = ["1", "2", "3", "4", "5"];
        for text in texts {
            let queued = server.queue(say(text)).await.unwrap();
            assert_eq!((&queued.status.state, history(&queued)), (&Submitted, vec![text]));
            assert_eq!(server.task(&queued.id).await, queued);
        }
        for text in texts {
            assert!(server.is_uncalled());
            let (_, next) = tokio::join!(running.complete(), async {
                let next = server.next_call().await;
                assert!(running.is_stopped());
                next
            });
            running = next;
            assert_eq!((running.text(), running.run.attempt()), (text, 1));
        }
    })
    .await;
}

async fn a_full_queue_refuses_and_stores_nothing(db: &Db) {
    each_way(db, 3, async |server| {
        let before = db.rows_in("a2a_tasks").await;
        let _running = server.work("running").await;
        let sends = futures::future::join_all((0..12).map(|_| server.queue(say("more")))).await;
        let mut queued = sends.iter().flatten().count();
        // Messages that are refused at the same moment may have counted each other.
        while server.queue(say("more")).await.is_ok() {
            queued += 1;
            assert!(queued <= 3);
        }
        let refusal = server.queue(say("more")).await.unwrap_err();
        assert_eq!(refusal.code, INTERNAL_ERROR);
        assert_mentions(refusal.message, "queue of 3 messages is full");
        assert_eq!((queued, db.rows_in("a2a_tasks").await - before), (3, 4));
        server.shut_down().await;
    })
    .await;
}

async fn a_canceled_message_never_starts_and_frees_its_place(db: &Db) {
    each_way(db, 1, async |server| {
        let running = server.work("running").await;
        let (id, own) = server.client.stream(say("canceled"), 1).await;
        assert_eq!(server.client.cancel(&id).await.unwrap().status.state, Canceled);
        assert_eq!(ending(own).await, Some(Canceled));
        eventually("it has room", async || server.queue(say("next")).await.is_ok()).await;
        running.complete().await;
        assert_eq!(server.next_call().await.text(), "next");
    })
    .await;
}

async fn a_refused_message_frees_its_room(db: &Db) {
    each_way(db, 0, async |server| {
        for _ in 0..3 {
            let (call, own) = server.send(say("hello")).await;
            assert_mentions(server.queue(say("more")).await.unwrap_err().message, "is full");
            let (_, state) = tokio::join!(call.complete(), ending(own));
            assert_eq!(state, Some(Completed));
            assert_mentions(
                server.queue(answer(call.id(), "late")).await.unwrap_err().message,
                "terminal",
            );
        }
    })
    .await;
}

async fn a_queued_answer_shows_submitted_and_its_agent_sees_the_question(db: &Db) {
    each_way(db, 1, async |server| {
        let id = server.ask().await;
        let asking = server.task(&id).await;
        let running = server.work("running").await;
        let queued = server.queue(answer(&id, "second")).await.unwrap();
        assert_eq!(
            (&queued.status.state, history(&queued)),
            (&Submitted, vec!["first", "question", "second"])
        );

        running.complete().await;
        let call = server.next_call().await;
        assert_eq!((&call.task().status, &call.task().history), (&asking.status, &queued.history));
        call.complete().await;
        assert_eq!(server.client.wait_for_state(&id, Completed).await.history, queued.history);
    })
    .await;
}

async fn a_queued_answer_without_a_status_leaves_the_question_standing(db: &Db) {
    each_way(db, 1, async |server| {
        let id = server.ask().await;
        let running = server.work("running").await;
        server.queue(answer(&id, "what?")).await.unwrap();
        running.complete().await;
        let reply = Message::new(Role::Agent, vec![Part::text("a hint")]);
        server.next_call().await.step(StreamResponse::Message(reply)).await;

        let task = server.client.wait_for_state(&id, InputRequired).await;
        assert_eq!(task.status.message.as_ref().unwrap().text(), Some("question"));
        assert_eq!(history(&task), ["first", "question", "what?", "a hint"]);
    })
    .await;
}

async fn any_replica_with_room_takes_a_queued_message(db: &Db) {
    let mut busy = Server::with(db, |it| it.max_runs(1)).await;
    let _running = busy.work("running").await;
    let (id, own) = busy.client.stream(say("first"), 1).await;
    busy.queue(say("second")).await.unwrap();

    let mut other = Server::with(db, |it| it.max_runs(1)).await;
    let call = other.next_call().await;
    assert_eq!(call.id(), id);
    call.write("a").await;
    assert_eq!(db.rows_in("a2a_jobs WHERE state = 'queued'").await, 1);
    call.complete().await;
    assert_eq!(rest(own).await.iter().map(state_of).collect::<Vec<_>>(), [None, Some(Completed)]);
    assert_eq!(other.next_call().await.text(), "second");
    assert!(busy.is_uncalled());
}

async fn a_damaged_task_does_not_hold_up_the_queue(db: &Db) {
    let mut server = Server::with(db, |it| it.max_runs(1)).await;
    let running = server.work("running").await;
    let id = server.queue(say("damaged")).await.unwrap().id;
    server.queue(say("next")).await.unwrap();
    db.execute(&format!("UPDATE a2a_task_bodies SET status = '{{' WHERE task_id = '{id}'")).await;
    running.complete().await;
    assert_eq!(server.next_call().await.text(), "next");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres: run scripts/test"]
async fn a_message_does_not_wait_where_there_is_room_for_all() {
    let db = &Db::postgres().await;
    let mut server = Server::with(db, |it| it.max_runs(3).max_queued(1)).await;
    let calls = [server.work("1").await, server.work("2").await, server.work("3").await];
    let queued = server.queue(say("queued")).await.unwrap();
    // While its row is locked, the queued run cannot be claimed, and stays at the queue's head.
    let mut locker = db.connection().await;
    let lock = format!("BEGIN; SELECT FROM a2a_tasks WHERE id = '{}' FOR UPDATE", queued.id);
    sqlx::raw_sql(sqlx::AssertSqlSafe(lock)).execute(&mut locker).await.unwrap();
    for call in &calls {
        call.complete().await;
    }
    let (call, mut own) = server.send(say("next")).await;
    // The sender of a message that had been queued would have its task already.
    assert!(futures::FutureExt::now_or_never(futures::StreamExt::next(&mut own)).is_none());
    call.complete().await;
    assert_eq!(ending(own).await, Some(Completed));
}
