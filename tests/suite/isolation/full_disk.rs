//! A database that is out of disk or memory for a while.

use a2a::TaskState::*;

use crate::support::agent::{Replica, Settings};
use crate::support::wire::*;
use crate::support::*;

on_both!(runs_wait_for_a_full_disk_and_then_complete);

async fn runs_wait_for_a_full_disk_and_then_complete(db: &Db) {
    let replica = Replica::start(&Settings { lease_ms: 1000, ..Settings::on(db) }).await;
    for code in db.pick(&["SQLite has no code"][..], &["53100", "53200", "55000"]) {
        let (id, events) = replica.client.stream_to_first_chunk(say("chunks=150")).await;
        match db.is_postgres() {
            true => db.refuse_writes(Some(code)).await,
            false => replica.process.limit_file_size(Some(1)),
        }
        pause(2000).await;
        assert_eq!(replica.client.get(&id).await.unwrap().status.state, Working);
        match db.is_postgres() {
            true => db.refuse_writes(None).await,
            false => replica.process.limit_file_size(None),
        }
        assert_eq!(ending(events).await, Some(Completed), "{code}");
        assert_eq!(replica.client.get(&id).await.unwrap().chunks().len(), 150);
    }
}

/// These run on a real file system of 32 MiB, which needs `unshare` and user namespaces.
#[cfg(all(target_os = "linux", feature = "cli"))]
mod own_disk {
    use std::io::Write;
    use std::time::Duration;

    use a2a_sql_store::{Retention, StoreOptions};

    use super::*;
    use crate::cli::succeed;

    const INSIDE: &str = "A2A_TEST_SMALL_DISK";

    /// In a test's first call, it runs that test again with the small disk as its temporary folder.
    async fn small_disk(test: &str) -> Option<Db> {
        if std::env::var_os(INSIDE).is_some() {
            return Some(Db::sqlite());
        }
        let folder = tempfile::tempdir().unwrap();
        let mount = r#"mount -t tmpfs -o size=32m tmpfs "$TMPDIR" && exec "$@""#;
        let mut command = tokio::process::Command::new("unshare");
        command.args(["-rm", "sh", "-c", mount, "sh"]).arg(std::env::current_exe().unwrap());
        command.args([&format!("own_disk::{test}"), "--include-ignored"]);
        let ran = command.env(INSIDE, "1").env("TMPDIR", folder.path()).output().await.unwrap();
        let output = String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat()).into_owned();
        assert_mentions(output, "test result: ok. 1 passed");
        None
    }

    fn large(n: usize) -> a2a::Task {
        completed(&n.to_string()).with_chunk(&"x".repeat(100_000))
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs a small file system: run scripts/test"]
    async fn a_store_that_has_filled_its_disk_can_make_room() {
        let Some(db) = small_disk("a_store_that_has_filled").await else { return };
        let store = db.store_with(StoreOptions::new().timeout(Duration::from_secs(5))).await;
        let mut stored = 0;
        let refusal = loop {
            match store.put(large(stored)).await {
                Ok(_) => stored += 1,
                Err(error) => break error,
            }
        };
        assert_mentions(refusal, "full");
        assert!(store.delete("0").await.unwrap());
        let pruned = store.prune(&Retention::new().ended_for(Duration::ZERO)).await.unwrap();
        assert_eq!(pruned.ended as usize, stored - 1);
        for n in 0..stored / 2 {
            store.put(large(n)).await.unwrap();
        }
        assert_verifies(&store).await;
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs a small file system: run scripts/test"]
    async fn the_command_line_makes_room_on_a_disk_that_others_have_filled() {
        let Some(db) = small_disk("the_command_line_makes_room").await else { return };
        let store = db.store().await;
        put_all(&store, (0..50).map(large)).await;
        store.close().await;
        let mut filler = std::fs::File::create(db.path("filler")).unwrap();
        let prune = ["prune", "--older-than", "0s", "--yes"];
        for (command, done) in [(&["delete", "0"][..], "is deleted"), (&prune, "49 tasks")] {
            while filler.write_all(&[1; 4096]).is_ok() {}
            assert_mentions(succeed(&db, command).await, done);
        }
        put_all(&db.store().await, (0..5).map(large)).await;
    }
}
