//! Writer processes under faults, and a check of all that they were told. `cluster` does the same
//! for replicas and their clients.
//!
//! `FAULTS` is how many faults each run injects, and `SEED` picks them. `scripts/faults` is the
//! long run.

mod checker;
mod cluster;
mod lost_replies;
mod outages;
mod workload;

use rand::prelude::*;

use self::checker::check;
pub use self::cluster::Server;
pub use self::workload::Writer;
use self::workload::{Entry, Outcome};
use crate::support::child::{Child, Role};
use crate::support::proxy::{Mishap, Proxy, WRITE};
use crate::support::*;

on_both!(writers_are_killed_at_random_moments, the_checker_notices_each_kind_of_loss);

struct Run<'a> {
    db: &'a Db,
    template: Writer,
    writers: Vec<Child>,
    log: Vec<Entry>,
    random: StdRng,
}

impl<'a> Run<'a> {
    async fn start(db: &'a Db, template: Writer) -> Self {
        workload::prepare(&db.store().await).await;
        let random = StdRng::seed_from_u64(setting("SEED", 1));
        let mut run = Self { db, template, writers: Vec::new(), log: Vec::new(), random };
        for _ in 0..3 {
            run.add_writer().await;
        }
        run
    }

    async fn add_writer(&mut self) {
        let writer = Writer { seed: self.random.random(), ..self.template.clone() };
        let writer = Child::start(Role::Writer(writer));
        writer.wait_for("").await;
        self.writers.push(writer);
    }

    /// Lets every writer have a new write acknowledged, then a random while pass.
    async fn work(&mut self) {
        let done = |writer: &Child| writer.reports("{\"outcome\":{\"Done\"").len();
        let before: Vec<_> = self.writers.iter().map(done).collect();
        for (writer, before) in self.writers.iter().zip(before) {
            eventually("a writer recovers", async || done(writer) > before).await;
        }
        pause(self.random.random_range(0..150)).await;
    }

    async fn kill_one(&mut self) {
        let victim = self.writers.swap_remove(self.random.random_range(0..self.writers.len()));
        self.log.extend(
            victim
                .kill()
                .await
                .iter()
                .map(|it| serde_json::from_str(it).unwrap())
                .collect::<Vec<Entry>>(),
        );
    }

    async fn stop(mut self) -> Vec<Entry> {
        self.work().await;
        while !self.writers.is_empty() {
            self.kill_one().await;
        }
        self.log
    }

    /// Nothing may be lost, and no call may have given up.
    async fn finish(self, faults: u64, kind: &str) {
        let (db, log) = (self.db, self.stop().await);
        let count = |is: fn(&Outcome) -> bool| log.iter().filter(|it| is(&it.outcome)).count();
        println!(
            "{}: {faults} {kind}, {} writes acknowledged, {} of unknown outcome",
            db.pick("SQLite", "Postgres"),
            count(|outcome| matches!(outcome, Outcome::Done(_))),
            count(|outcome| matches!(outcome, Outcome::Unknown)),
        );
        assert_eq!(check(&db.store().await, &log).await, [""; 0]);
        assert_eq!(log.iter().find(|entry| matches!(entry.outcome, Outcome::Failed(_))), None);
    }
}

async fn writers_are_killed_at_random_moments(db: &Db) {
    let (mut run, faults) = (Run::start(db, Writer::on(&db.url)).await, setting("FAULTS", 10));
    for _ in 0..faults {
        run.work().await;
        run.kill_one().await;
        run.add_writer().await;
    }
    run.finish(faults, "kills").await;
}

async fn the_checker_notices_each_kind_of_loss(db: &Db) {
    let mut run = Run::start(db, Writer::on(&db.url)).await;
    let ended = "a2a_tasks WHERE id LIKE 'stream%' AND state = 'completed' AND version > 3";
    while db.rows_in(ended).await < 40 {
        run.work().await;
    }
    let (log, store) = (run.stop().await, db.store().await);
    assert_eq!(check(&store, &log).await, [""; 0]);

    let mut victims =
        db.texts(&format!("SELECT id FROM {ended} ORDER BY ended_at")).await.into_iter();
    let replace = |column: &str, old: &str, new: &str| {
        format!(
            "UPDATE a2a_task_bodies SET {column} = replace({column}, '{old}', '{new}') WHERE task_id"
        )
    };
    for (sabotage, finding) in [
        ("DELETE FROM a2a_tasks WHERE id".to_owned(), "is missing"),
        ("UPDATE a2a_tasks SET version = 2 WHERE id".to_owned(), "was acknowledged"),
        ("UPDATE a2a_tasks SET version = 999, folded_version = 999 WHERE id".to_owned(), "gap"),
        (replace("artifacts", "chunk 2", "chunk 1"), "is torn"),
        (replace("status", "COMPLETED", "FAILED"), "ended as"),
        (replace("status", "{", "["), "does not decode"),
    ] {
        let id = victims.next().unwrap();
        db.execute(&format!("{sabotage} = '{id}'")).await;
        let findings = check(&store, &log).await;
        assert!(findings.iter().any(|it| it.contains(&id) && it.contains(finding)), "{findings:?}");
    }
    let first = stored(&store, "shared-0").await.history.unwrap().remove(0);
    store.append_message("shared-0", first).await.unwrap();
    assert_mentions(check(&store, &log).await.concat(), "applied twice");
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn sqlite_reaches_a_file_size_limit_and_recovers() {
    let db = Db::sqlite();
    // A write waits for room until its timeout.
    let timeout = Some(std::time::Duration::from_secs(2));
    let mut run = Run::start(&db, Writer { timeout, ..Writer::on(&db.url) }).await;
    let failures = |writer: &Child| writer.reports("{\"outcome\":{\"Failed\"");
    for _ in 0..setting("FAULTS", 10).div_ceil(4) {
        let bytes = run.random.random_range(1..100_000);
        let before = failures(&run.writers[0]).len();
        run.writers.iter().for_each(|writer| writer.limit_file_size(Some(bytes)));
        eventually("a write fails", async || failures(&run.writers[0]).len() > before).await;
        run.writers.iter().for_each(|writer| writer.limit_file_size(None));
        run.work().await;
    }
    assert_mentions(&failures(&run.writers[0])[0], "disk");
    assert_eq!(check(&db.store().await, &run.stop().await).await, [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres: run scripts/test"]
async fn own_server_crashes_and_restarts() {
    let server = OwnServer::new("");
    let mut run = Run::start(&server.db, Writer::on(&server.db.url)).await;
    let faults = setting("FAULTS", 10).div_ceil(4);
    for _ in 0..faults {
        run.work().await;
        server.crash();
        server.restart();
    }
    run.finish(faults, "server crashes").await;
}

/// The store itself is broken here, by acknowledging writes before they are on disk.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres: run scripts/test"]
async fn own_server_loses_relaxed_writes_and_only_those() {
    let server = OwnServer::new("-c synchronous_commit=off -c wal_writer_delay=10s");
    let losses = async |relaxed| {
        server.db.store().await;
        server.db.execute("DELETE FROM a2a_tasks").await;
        let run = Run::start(&server.db, Writer { relaxed, ..Writer::on(&server.db.url) }).await;
        let log = run.stop().await;
        server.crash();
        server.restart();
        check(&server.db.store().await, &log).await
    };
    assert_eq!(losses(false).await, [""; 0]);
    // The server may happen to flush just before it crashes.
    eventually("a relaxed write is lost", async || !losses(true).await.is_empty()).await;
}

mod on_a_server {
    use super::*;

    on_postgres!(backends_are_terminated, connections_are_cut_or_left_hanging);

    async fn backends_are_terminated(db: &Db) {
        let (mut run, faults) = (Run::start(db, Writer::on(&db.url)).await, setting("FAULTS", 10));
        for _ in 0..faults {
            run.work().await;
            let terminate = async || db.terminate_backends("a2a-sql-store").await > 0;
            eventually("a backend is terminated", terminate).await;
        }
        run.finish(faults, "rounds of terminated backends").await;
    }

    async fn connections_are_cut_or_left_hanging(db: &Db) {
        let proxy = Proxy::start(&db.url).await;
        let (mut run, faults) =
            (Run::start(db, Writer::on(&proxy.url)).await, setting("FAULTS", 10));
        for _ in 0..faults {
            let mishaps =
                [Mishap::CutRequest, Mishap::CutReply, Mishap::CutReply, Mishap::HangReply];
            let trigger = [WRITE, "COMMIT\0"].choose(&mut run.random).unwrap();
            proxy.plan(*mishaps.choose(&mut run.random).unwrap(), trigger);
            eventually("the proxy strikes", async || proxy.has_struck()).await;
            run.work().await;
        }
        run.finish(faults, "cut or hung connections").await;
    }
}
