//! Another session's old snapshot, which keeps Postgres from removing dead rows.

use a2a_server::RequestHandler;
use a2a_sql_store::{ReplicaHandler, ResumeOptions, SqlTaskStore, Submission};

use crate::resuming::server::Server;
use crate::support::agent::Scripted;
use crate::support::wire::say;
use crate::support::*;

on_postgres!(
    the_queue_goes_past_what_an_old_snapshot_keeps,
    owners_take_turns_above_a_floor_however_their_runs_are_queued
);

/// Runs short tasks through the queue, and returns the entries of its indexes that were read for each.
async fn index_entries_for_each(db: &Db, handler: &ReplicaHandler) -> i64 {
    let read = async || {
        // A connection reports its counts up to a second late, and only when it next does something.
        for _ in 0..12 {
            let params = Default::default();
            futures::future::try_join_all((0..8).map(|_| handler.send_message(&params, say(""))))
                .await
                .unwrap();
            pause(100).await;
        }
        let entries = "SELECT sum(idx_tup_read)::bigint FROM pg_stat_user_indexes WHERE \
            indexrelid IN ('a2a_jobs_queued'::regclass, 'a2a_jobs_by_owner'::regclass)";
        db.number(entries).await
    };
    let before = read().await;
    (read().await - before) / 96
}

const DEAD: i64 = 100_000;

/// Fills the first rounds with dead entries, which stay while the connection does.
async fn hold_dead_entries(db: &Db) -> sqlx::AnyConnection {
    let mut holder = db.connection().await;
    sqlx::raw_sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        .execute(&mut holder)
        .await
        .unwrap();
    db.execute(&format!(
        "INSERT INTO a2a_jobs (task_id, agent, state, accepted_at, accepted_version, attempt, \
         checkpoint_version, round, place, is_new_message) \
         SELECT n, '', 'queued', n, 1, 1, 1, n % 20, n, true FROM generate_series(1, {DEAD}) n"
    ))
    .await;
    db.execute("DELETE FROM a2a_jobs").await;
    holder
}

async fn the_queue_goes_past_what_an_old_snapshot_keeps(db: &Db) {
    let store = db.store().await;
    let _holder = hold_dead_entries(db).await;
    let handler =
        ReplicaHandler::builder(Scripted, store).resume(ResumeOptions::new()).max_runs(1).build();
    index_entries_for_each(db, &handler).await;
    let entries = index_entries_for_each(db, &handler).await;
    assert!(entries < DEAD / 4, "{entries} entries for each run");
}

async fn owners_take_turns_above_a_floor_however_their_runs_are_queued(db: &Db) {
    let mut server = Server::with(db, |it| it.serve_all_owners().max_runs(1)).await;
    let _holder = hold_dead_entries(db).await;
    let submit = async |store: &SqlTaskStore, owner: &str| {
        store.for_owner(owner).unwrap().submit(Submission::text(owner)).await.unwrap()
    };
    while db.number("SELECT max(queue_floor) FROM a2a_heartbeats").await < 4 {
        submit(&server.store, "warm").await;
        server.next_call().await.complete().await;
        pause(100).await;
    }
    let (mut running, other) = (server.work("busy").await, db.store().await);
    for _ in 0..12 {
        submit(&other, "flood").await;
    }
    server.queue(say("message")).await.unwrap();
    assert_eq!(db.rows_in("a2a_jobs WHERE round < 4").await, 0);
    let mut order = Vec::new();
    for _ in 0..5 {
        running.complete().await;
        running = server.next_call().await;
        order.push(running.text().to_owned());
    }
    // A floor that rises meanwhile can cost the message a round or two, but never the whole flood.
    assert!(order.contains(&"message".to_owned()), "{order:?}");
}
