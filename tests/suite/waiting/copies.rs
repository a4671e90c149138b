//! Backups and moves carry waits and signals.

use std::time::SystemTime;

use a2a::TaskState::*;
use a2a_sql_store::{ExportFormat, ImportOptions, Submission};

use super::contexts::sleeper_and_follower;
use super::*;
use crate::support::wire::*;

on_both!(
    a_copy_waits_for_the_same_things,
    a_copy_keeps_a_contexts_order,
    a_second_import_notices_a_signal_and_replace_takes_the_sources
);

/// One from a backup, and one from the database itself.
async fn copies_of(db: &Db, source: &Server) -> [Db; 2] {
    source.shut_down().await;
    let (copies, options) = ([db.sibling().await, Db::sqlite()], ImportOptions::new());
    let backup = export(&source.store, ExportFormat::Backup).await;
    assert!(
        copies[0]
            .store()
            .await
            .import(backup.as_bytes(), &options, |_| {})
            .await
            .unwrap()
            .is_clean()
    );
    assert!(
        copies[1]
            .store()
            .await
            .import_database(&db.url, &options, |_| {})
            .await
            .unwrap()
            .is_clean()
    );
    copies
}

async fn a_copy_waits_for_the_same_things(db: &Db) {
    let mut source = Server::start(db).await;
    let asking = source.work("asking").await;
    asking.save("asked").await;
    asking.status(InputRequired).await;
    let (sleeper, _) = source.send(answer(asking.id(), "yes")).await;
    let (retried, waiter) = (source.work("retried").await, source.work("waiter").await);
    source.put_to_sleep(&sleeper, Step::sleep(WEEK, &"slept")).await;
    source.put_to_sleep(&retried, Step::retry_after(WEEK, "busy")).await;
    source.store.signal_once(waiter.id(), "go", &"consumed", "key").await.unwrap();
    waiter.step(Step::wait_for("go", None, &"first")).await;
    let waiter = source.next_call().await;
    source.put_to_sleep(&waiter, Step::wait_for("go", WEEK, &"second")).await;
    source.store.signal(waiter.id(), "next", &"pending").await.unwrap();
    let later = || Submission::text("later").at(SystemTime::now() + WEEK).key("key");
    let later_id = source.store.submit(later()).await.unwrap().id;

    for copy in copies_of(db, &source).await {
        let mut server = Server::start(&copy).await;
        for id in [sleeper.id(), retried.id(), waiter.id(), &later_id] {
            let wait = |run: Option<RunStatus>| {
                run.map(|run| (run.state, run.wait, run.wakes_at, run.retries))
            };
            assert_eq!(
                wait(run_of(&server.store, id).await),
                wait(run_of(&source.store, id).await)
            );
        }
        assert_verifies(&server.store).await;
        assert_eq!(server.store.submit(later()).await.unwrap().id, later_id);
        assert!(!server.store.signal_once(waiter.id(), "go", &"again", "key").await.unwrap());
        server.wake(waiter.id()).await.step(Step::wait_for("next", None, &"third")).await;
        assert_eq!(server.next_call().await.run.signal().unwrap(), Some("pending".to_owned()));
        let woken = server.wake(sleeper.id()).await;
        assert_eq!(woken.run.previous_checkpoint().unwrap(), Some("asked".to_owned()));
    }
}

async fn a_copy_keeps_a_contexts_order(db: &Db) {
    let mut source = Server::with(db, |it| it.one_run_per_context()).await;
    let (sleeper, follower) = sleeper_and_follower(&mut source).await;
    source.queue(say_in("chat", "last")).await.unwrap();
    for copy in copies_of(db, &source).await {
        let mut server = Server::with(&copy, |it| it.one_run_per_context()).await;
        until_it_waits(&server.store, &follower, Wait::Context).await;
        let woken = server.wake(&sleeper).await;
        assert_eq!(server.drain(woken, 2).await, ["follower", "last"]);
    }
}

async fn a_second_import_notices_a_signal_and_replace_takes_the_sources(db: &Db) {
    let (source, copy) = (db.store().await, db.sibling().await);
    let (id, store) =
        (source.submit(Submission::text("hello")).await.unwrap().id, copy.store().await);
    let import = async |backup: &str, replaces| {
        store
            .import(backup.as_bytes(), &ImportOptions::new().replace(replaces), |_| {})
            .await
            .unwrap()
            .is_clean()
    };
    let before = export(&source, ExportFormat::Backup).await;
    assert!(import(&before, false).await);
    source.signal(&id, "go", &"new").await.unwrap();
    let after = export(&source, ExportFormat::Backup).await;
    assert!(!import(&after, false).await);
    assert!(import(&after, true).await && import(&after, false).await);
    assert_eq!(copy.rows_in("a2a_signals").await, 1);
    assert!(import(&before, true).await);
    assert_eq!(copy.rows_in("a2a_signals").await, 0);
}
