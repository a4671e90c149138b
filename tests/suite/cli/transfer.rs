//! `export` and `import`.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use super::{as_json, command, finish, run, succeed};
use crate::support::*;

on_both!(
    a_round_trip_from_sqlite_gives_an_identical_backup,
    every_export_imports_from_standard_input,
    a_backup_file_is_private_and_replaced_only_by_a_whole_one,
    only_an_export_of_a_damaged_database_leaves_a_partial_file,
    an_export_goes_through_links_and_into_pipes,
    a_bad_record_or_source_fails_with_its_cause,
    an_import_that_is_killed_can_be_run_again,
    an_import_names_its_source_and_its_notes_and_gives_an_owner,
    a_dry_run_migrates_nothing_and_reports_what_an_import_would,
);

async fn a_round_trip_from_sqlite_gives_an_identical_backup(db: &Db) {
    let (first, last) = (Db::sqlite(), Db::sqlite());
    first.restore("format-1/database").await;
    let python = Db::sqlite();
    python.restore("python-sdk/python-mixed").await;
    succeed(&first, &["import", python.path("tasks.db").to_str().unwrap()]).await;

    assert_mentions(succeed(db, &["import", &first.url]).await, "20 tasks and 5 push configs");
    succeed(&last, &["import", &db.url]).await;
    let backup = succeed(&first, &["export"]).await;
    assert_eq!(succeed(db, &["export"]).await, backup);
    assert_eq!(succeed(&last, &["export"]).await, backup);
}

async fn every_export_imports_from_standard_input(db: &Db) {
    let store = db.store().await;
    let tasks = [working("a").at(1).with_chunk("x"), completed("b").with_history(&["m"])];
    put_all(&store, tasks.clone()).await;
    for (format, start) in [
        ("backup", "{\"a2aStoreBackup\":3}\n"),
        ("v1", "{\"artifacts\""),
        ("v0.3", "{\"artifacts\""),
    ] {
        let text = succeed(db, &["export", "--format", format]).await;
        assert!(
            text.starts_with(start) && text.contains("\"kind\"") == (format == "v0.3"),
            "{text}"
        );
        db.execute("DELETE FROM a2a_tasks").await;
        let ran = finish(&mut command(&db.url, &["import", "-"]), &text).await;
        assert_eq!((ran.code, ran.err.as_str()), (0, ""));
        assert_eq!(all_tasks(&store).await, tasks);
    }
}

async fn a_backup_file_is_private_and_replaced_only_by_a_whole_one(db: &Db) {
    db.store().await.put(working("t")).await.unwrap();
    let path = db.path("tasks.backup");
    std::fs::write(&path, "readable by all").unwrap();
    let export = ["export", "--output", path.to_str().unwrap()];
    succeed(db, &export).await;
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    let redirected = std::fs::File::create(db.path("redirected")).unwrap();
    finish(command(&db.url, &["export"]).stdout(redirected), "").await;
    assert_eq!(db.path("redirected").metadata().unwrap().permissions().mode() & 0o777, 0o600);

    let good = std::fs::read_to_string(&path).unwrap();
    db.execute("DELETE FROM a2a_task_bodies").await;
    assert_eq!(run(db, &export).await.code, 1);
    assert_eq!(std::fs::read_to_string(&path).unwrap(), good);
}

async fn only_an_export_of_a_damaged_database_leaves_a_partial_file(db: &Db) {
    put_all(&db.store().await, ["damaged", "sound"].map(working)).await;
    let folder = db.path("backups");
    std::fs::create_dir(&folder).unwrap();
    let export = async || {
        let mut command = command(&db.url, &["export", "--output", "tasks.backup"]);
        let ran = finish(command.current_dir(&folder), "").await;
        let mut files = Vec::from_iter(folder.read_dir().unwrap().map(|it| it.unwrap().path()));
        files.sort();
        (ran, files)
    };
    let (ran, files) = export().await;
    assert_eq!((ran.code, files), (0, vec![folder.join("tasks.backup")]));

    db.execute("DELETE FROM a2a_task_bodies WHERE task_id = 'damaged'").await;
    let (ran, files) = export().await;
    assert_eq!((ran.code, files.len()), (1, 2), "{files:?}");
    let partial = &files[1];
    assert_eq!(partial.extension().unwrap(), "partial");
    assert_mentions(ran.err, partial.file_name().unwrap().to_str().unwrap());
    assert_mentions(std::fs::read_to_string(partial).unwrap(), "\"sound\"");
    assert_eq!(partial.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    db.execute("DROP TABLE a2a_push_configs").await;
    let (ran, files_after_failure) = export().await;
    assert_eq!((ran.code, files_after_failure), (5, files));
}

async fn an_export_goes_through_links_and_into_pipes(db: &Db) {
    db.store().await.put(working("t")).await.unwrap();
    let (link, backup) = (db.path("latest"), succeed(db, &["export"]).await);
    std::os::unix::fs::symlink("target", &link).unwrap();
    for _ in ["no target yet", "a target"] {
        succeed(db, &["export", "--output", link.to_str().unwrap()]).await;
        assert_eq!(std::fs::read_to_string(db.path("target")).unwrap(), backup);
        assert!(link.is_symlink());
    }
    assert_eq!(succeed(db, &["export", "--output", "/dev/stdout"]).await, backup);
}

async fn a_bad_record_or_source_fails_with_its_cause(db: &Db) {
    let input = format!("{}\n{{\"id\": \"x\", \"status\": 5}}\n", json!(working("t")));
    let ran = finish(&mut command(&db.url, &["import", "-"]), &input).await;
    assert_eq!(ran.code, 1);
    assert_mentions(ran.err, "line 2: task \"x\": status: expected an object");
    assert_mentions(ran.out, "1 new, 0 replaced, 0 already there, 1 problem");

    let missing = db.path("missing");
    for source in
        [missing.display().to_string(), format!("sqlite:{}", missing.display()), "-".into()]
    {
        assert_eq!(run(db, &["import", &source]).await.code, 1, "{source}");
        assert!(!missing.exists());
    }
}

async fn an_import_names_its_source_and_its_notes_and_gives_an_owner(db: &Db) {
    let input = json!({"tasks": [working("t")], "totalSize": 1, "savedBy": "me"}).to_string();
    let ran = finish(&mut command(&db.url, &["import", "-", "--owner", "ann"]), &input).await;
    assert_eq!((ran.code, &*ran.err), (0, "note: the field \"savedBy\" was left out (line 1)\n"));
    assert_mentions(ran.out, "0 problems\nRecognised a ListTasks page, A2A 1.0 tasks\n");
    assert_eq!(all_tasks(&db.store().await.for_owner("ann").unwrap()).await, [working("t")]);
    assert_eq!(run(db, &["import", "-", "--owner", ""]).await.code, 2);
}

async fn a_dry_run_migrates_nothing_and_reports_what_an_import_would(db: &Db) {
    db.restore("format-1/database").await;
    let (tables, backup) = (db.tables().await, fixture("format-1/sqlite.backup"));
    let import = ["import", backup.to_str().unwrap(), "--replace"];
    let dry_run = [&import[..], &["--dry-run"]].concat();
    assert_mentions(run(db, &dry_run).await.err, "a2a-store migrate");
    assert_eq!(db.tables().await, tables);

    succeed(db, &["migrate"]).await;
    let dry = run(db, &dry_run).await;
    // One of the tasks is running.
    assert_mentions(&dry.out, "0 new, 3 replaced, 0 already there, 1 problem");
    let real = run(db, &import).await;
    assert_eq!((dry.out.replace("Would import", "Imported"), dry.err), (real.out, real.err));
}

async fn an_import_that_is_killed_can_be_run_again(db: &Db) {
    let store = db.store().await;
    let lines: String =
        (0..3000).map(|n| format!("{}\n", json!(working(&n.to_string())))).collect();
    let mut first = child::Child::run(&mut command(&db.url, &["import", "-"]), "");
    first.order(&lines).await;
    eventually("it has begun", async || db.rows_in("a2a_tasks").await > 0).await;
    first.kill().await;

    std::fs::write(db.path("tasks.jsonl"), lines).unwrap();
    let report = as_json(db, &["import", db.path("tasks.jsonl").to_str().unwrap()]).await.remove(0);
    assert!(report["created"] != 0 && report["skipped"] != 0, "{report}");
    assert_eq!(db.rows_in("a2a_tasks").await, 3000);
    assert_verifies(&store).await;
}
