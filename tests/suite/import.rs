//! Export, and import from files.

use std::collections::BTreeMap;

use a2a_server::PushConfigStore;
use a2a_sql_store::{Error, ExportFormat, ImportOptions, ImportReport, SqlTaskStore, StoreOptions};
use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::json;
use tokio::io::AsyncReadExt;

use crate::support::*;

on_both!(
    any_backup_restores_to_an_identical_one,
    an_export_is_one_snapshot_of_a_live_database,
    a_backup_that_is_cut_anywhere_is_reported,
    existing_tasks_stay_unless_replaced_and_a_dry_run_agrees,
    a_plain_task_replaces_only_the_task,
    a_task_that_grows_when_it_is_escaped_still_imports,
    lines_that_are_passed_over_are_named,
    files_as_people_save_them_import_alike,
    long_utf16_keeps_every_character,
    undecodable_utf16_fails_only_its_own_record,
    input_that_is_not_json_is_told_what_is_expected,
    a_bad_record_is_named_and_the_rest_are_imported,
    damaged_input_is_accounted_for,
    a_damaged_task_fails_the_export_and_marks_the_backup,
);

async fn import(store: &SqlTaskStore, input: impl AsRef<[u8]>) -> ImportReport {
    store.import(input.as_ref(), &ImportOptions::new(), |_| {}).await.unwrap()
}

fn line(id: &str) -> String {
    format!("{}\n", json!(working(id)))
}

async fn any_backup_restores_to_an_identical_one(db: &Db) {
    let store = db.store().await;
    arbitrary::check(12, vec((arbitrary::task(), any::<bool>()), 0..6), async |tasks| {
        db.execute("DELETE FROM a2a_tasks").await;
        let tasks: BTreeMap<_, _> = tasks.into_iter().map(|it| (it.0.id.clone(), it)).collect();
        for (id, (task, is_owned)) in tasks {
            let store = if is_owned { store.for_owner("ann").unwrap() } else { store.clone() };
            store.put(task).await.unwrap();
            store.append_message(&id, message("pending")).await.unwrap();
            store.push_configs().save(push_config(&id, "c")).await.unwrap();
        }
        let tasks = exactly(&all_tasks(&store).await);
        let plain = format!("{}[]", export(&store, ExportFormat::V1).await);
        let backup = export(&store, ExportFormat::Backup).await;
        for text in [&plain, &backup] {
            db.execute("DELETE FROM a2a_tasks").await;
            assert_eq!(import(&store, text).await.problems, []);
            assert_eq!(exactly(&all_tasks(&store).await), tasks);
        }
        assert_eq!(export(&store, ExportFormat::Backup).await, backup);
        assert_verifies(&store).await;
    });
}

async fn an_export_is_one_snapshot_of_a_live_database(db: &Db) {
    let store = db.store().await;
    put_all(&store, (0..1500).map(|n| working(&format!("{n:04}")))).await;
    let before = export(&store, ExportFormat::V1).await;

    let (writer, mut reader) = tokio::io::duplex(64);
    let read_slowly = async {
        let mut text = String::from(char::from(reader.read_u8().await.unwrap()));
        store.delete("1499").await.unwrap();
        store.cancel("1400").await.unwrap();
        store.put(working("late")).await.unwrap();
        reader.read_to_string(&mut text).await.unwrap();
        text
    };
    let (count, text) = tokio::join!(store.export(ExportFormat::V1, writer, |_| {}), read_slowly);
    assert!(count.unwrap() == 1500 && text == before);
}

async fn a_backup_that_is_cut_anywhere_is_reported(db: &Db) {
    let store = db.store().await;
    put_all(&store, ["a", "b"].map(working)).await;
    let backup = export(&store, ExportFormat::Backup).await;
    let dry_run = ImportOptions::new().dry_run(true);
    for length in 1..backup.len() - 1 {
        let report = store.import(&backup.as_bytes()[..length], &dry_run, |_| {}).await.unwrap();
        assert_mentions(report.problems.last().unwrap(), "cut short");
    }
    let lines: Vec<_> = backup.split_inclusive('\n').collect();
    let report = import(&store, [lines[0], lines[2], lines[3]].concat()).await;
    assert_mentions(&report.problems[0], "should hold 2 tasks, and holds 1");
    let later = store.import(&b"{\"a2aStoreBackup\":999}"[..], &dry_run, |_| {}).await;
    assert_mentions(later.unwrap_err(), "upgrade");
    let mangled = store.import(&b"{\"a2aStoreBackup\":\"1\"}"[..], &dry_run, |_| {}).await;
    assert_mentions(mangled.unwrap_err(), "not a whole number");
}

async fn existing_tasks_stay_unless_replaced_and_a_dry_run_agrees(db: &Db) {
    let store = db.store().await;
    store.put(completed("old")).await.unwrap();
    let input = [line("old"), line("new"), line("new")].concat();
    for (replace, counts, old) in
        [(false, (1, 0, 2), completed("old")), (true, (0, 3, 0), working("old"))]
    {
        let (options, before) = (ImportOptions::new().replace(replace), all_tasks(&store).await);
        let dry = store.import(input.as_bytes(), &options.clone().dry_run(true), |_| {}).await;
        assert_eq!(all_tasks(&store).await, before);

        let report = store.import(input.as_bytes(), &options, |_| {}).await.unwrap();
        assert_eq!((report.created, report.replaced, report.skipped), counts);
        assert_eq!(dry.unwrap(), report);
        assert_eq!(stored(&store, "old").await, old);
    }
    assert_verifies(&store).await;
}

async fn a_plain_task_replaces_only_the_task(db: &Db) {
    let store = db.store().await;
    store.for_owner("ann").unwrap().put(completed("t").with_chunk("secret")).await.unwrap();
    store.push_configs().save(push_config("t", "c")).await.unwrap();
    let before = store.record("t").await.unwrap().unwrap();
    let redacted = export(&store, ExportFormat::V1).await.replace("secret", "xxx");
    let options = ImportOptions::new().replace(true);
    assert_eq!(store.import(redacted.as_bytes(), &options, |_| {}).await.unwrap().replaced, 1);

    let after = store.record("t").await.unwrap().unwrap();
    assert_eq!(after.stored.task.chunks(), ["xxx"]);
    assert_eq!(
        (after.owner, after.created_at, after.ended_at),
        (before.owner, before.created_at, before.ended_at)
    );
    assert_eq!(store.push_configs().for_task("t").await.unwrap(), [push_config("t", "c")]);
    assert_verifies(&store).await;
}

async fn a_task_that_grows_when_it_is_escaped_still_imports(db: &Db) {
    let store = db.store_with(StoreOptions::new().max_task_bytes(1 << 20)).await;
    store.put(working("t").with_chunk(&"\u{7f}".repeat(1_000_000))).await.unwrap();
    let report = import(&store, export(&store, ExportFormat::Backup).await).await;
    assert_eq!((report.skipped, report.problems), (1, vec![]));
}

async fn lines_that_are_passed_over_are_named(db: &Db) {
    let store = db.store().await;
    let behind_a_banner = format!("Tasks:\n[\n  {}]\n", line("lost"));
    for (input, created) in [(behind_a_banner.clone(), 0), (behind_a_banner + &line("t"), 1)] {
        let report = import(&store, input).await;
        assert_eq!((report.created, report.problem_count), (created, 1));
        assert_mentions(&report.problems[0], "nothing was read from here through line 4");
    }
}

async fn files_as_people_save_them_import_alike(db: &Db) {
    let store = db.store().await;
    let tasks = [working("a").at(1_772_355_600).with_chunk("é😀\n{"), completed("b")];
    let clean = format!("{}\n{}\n", json!(tasks[0]), json!(tasks[1]));
    let utf16 =
        |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let mut files: Vec<Vec<u8>> = vec![
        utf16(&windows, u16::to_le_bytes),
        utf16(&windows, u16::to_be_bytes),
        utf16(&windows.repeat(2), u16::to_le_bytes),
        windows.into(),
        format!("\n  \n{}", clean.replace('\n', "\n\n").trim_end()).into(),
        format!("{:#}\n{:#}", json!(tasks[0]), json!(tasks[1])).into(),
        format!("{:#}", json!(tasks)).into(),
        json!(tasks.each_ref().map(a2a_sql_store::v03::to_json)).to_string().into(),
    ];
    let standard = "2026-03-01T09:00:00Z";
    assert_mentions(&clean, standard);
    for spelling in [
        "2026-03-01T11:00:00+02:00",
        "2026-03-01 09:00:00",
        "2026-03-01 04:00:00.000000-05",
        "2026-03-01 09:00:00 UTC",
        "20260301T090000Z",
        "Sun, 01 Mar 2026 09:00:00 GMT",
        "\\/Date(1772355600000)\\/",
    ] {
        files.push(clean.replace(standard, spelling).into());
    }
    for file in files {
        assert_eq!(import(&store, &file).await.problems, []);
        assert_eq!(all_tasks(&store).await, tasks, "{}", String::from_utf8_lossy(&file));
        db.execute("DELETE FROM a2a_tasks").await;
    }
    for ambiguous in ["\"03/01/2026 09:00\"", "1772355600"] {
        let report = import(&store, clean.replace(&format!("\"{standard}\""), ambiguous)).await;
        assert_mentions(&report.problems[0], "line 1: task \"a\": status.timestamp");
    }
}

async fn long_utf16_keeps_every_character(db: &Db) {
    let store = db.store().await;
    // The letter shifts the second run by one unit, so some read ends inside a surrogate pair.
    let task = working("t").with_chunk(&format!("{0}x{0}", "😀".repeat(40_000)));
    let file = format!("\u{feff}{}", json!(task))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect::<Vec<_>>();
    assert_eq!(import(&store, file).await.problems, []);
    assert!(stored(&store, "t").await == task);
}

async fn undecodable_utf16_fails_only_its_own_record(db: &Db) {
    let store = db.store().await;
    let text = ["\u{feff}".to_owned(), line("a"), line("bad?"), line("b")].concat();
    for bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        for lone_surrogate in [0xd83d, 0xde00] {
            let spoil = |unit| if unit == u16::from(b'?') { lone_surrogate } else { unit };
            let mut file: Vec<_> = text.encode_utf16().map(spoil).flat_map(bytes).collect();
            // The file ends in half a unit.
            file.push(b' ');
            let report = import(&store, file).await;
            let lines = Vec::from_iter(report.problems.iter().map(|problem| problem.line));
            assert_eq!(lines, [Some(2), Some(4)], "{report:?}");
            assert_mentions(&report.problems[0], "not valid UTF-8 or UTF-16");
            assert_eq!(ids(&all_tasks(&store).await), ["a", "b"]);
            db.execute("DELETE FROM a2a_tasks").await;
        }
    }
}

async fn input_that_is_not_json_is_told_what_is_expected(db: &Db) {
    let store = db.store().await;
    let utf32 = format!("\u{feff}{}", line("t"));
    let utf32: Vec<_> = utf32.chars().flat_map(|it| u32::from(it).to_le_bytes()).collect();
    let unmarked = |bytes: fn(u16) -> [u8; 2]| line("t").encode_utf16().flat_map(bytes).collect();
    for input in [utf32, unmarked(u16::to_le_bytes), unmarked(u16::to_be_bytes)] {
        let refusal = store.import(&input[..], &ImportOptions::new(), |_| {}).await.unwrap_err();
        assert_mentions(refusal, "without a byte order mark and UTF-32 do; save it as UTF-8");
    }
    for input in [&b"\x1f\x8b\x08\0"[..], b"SQLite format 3\0", b"\0\0\0\0"] {
        let report = import(&store, input).await;
        assert_mentions(&report.problems[0], "uncompressed and in UTF-8 or UTF-16");
    }
    db.assert_no_task_rows().await;
}

async fn a_bad_record_is_named_and_the_rest_are_imported(db: &Db) {
    let store = db.store_with(StoreOptions::new().max_task_bytes(1000)).await;
    let bad: [(Vec<u8>, _); 9] = [
        (format!("{{\"id\": \"{}\"}}", "\\u".repeat(13 << 20)).into(), "longer than"),
        (
            br#"{"id": "x", "status": {"message": {"content": [{"text": "hi"}]}}}"#.into(),
            "status.message: has \"content\"",
        ),
        (b"{\"id\": \"cut\", \"status\": {".into(), "cut short"),
        (b"not json".into(), "expected a JSON object"),
        (b"{\"id\": \"x\"}".into(), "task \"x\": status: is missing"),
        (b"{\"id\": \"caf\xe9\"}".into(), "save it as UTF-8"),
        (
            format!("{{\"id\": {}{}}}", "[".repeat(9999), "]".repeat(9999)).into(),
            "nested more than",
        ),
        (
            json!(working("big").with_chunk(&"x".repeat(1000))).to_string().into(),
            "the limit is 1000",
        ),
        (format!("{{\"id\": \"{}\"}}", "x".repeat(5 << 20)).into(), "longer than"),
    ];
    let input = bad.iter().enumerate().flat_map(|(n, (record, _))| {
        [record, &b"\n"[..], line(&n.to_string()).as_bytes()].concat()
    });
    let report = import(&store, Vec::from_iter(input)).await;
    assert_eq!((report.created, report.problem_count), (9, 9), "{report:?}");
    for (n, (problem, (_, cause))) in report.problems.iter().zip(bad).enumerate() {
        assert_eq!(problem.line, Some(2 * n as u64 + 1));
        assert_mentions(problem, cause);
    }
}

/// Nothing of it reaches the database, so one kind is enough.
#[tokio::test(flavor = "multi_thread")]
async fn an_endless_record_is_refused_without_being_read_whole() {
    let db = Db::sqlite();
    let store = db.store_with(StoreOptions::new().max_task_bytes(1000)).await;
    for (start, filler, cause) in
        [("{\"id\": \"", b'x', "longer than"), ("{\"id\": ", b'[', "nested")]
    {
        let endless = start.as_bytes().chain(tokio::io::repeat(filler));
        let report = store.import(endless, &ImportOptions::new(), |_| {}).await.unwrap();
        assert_mentions(&report.problems[0], cause);
    }
}

async fn damaged_input_is_accounted_for(db: &Db) {
    let store = db.store().await;
    let lines = vec(arbitrary::task(), 3).prop_map(|tasks| {
        let line =
            |(n, task)| format!("{}\n", json!(a2a::Task { id: format!("task-{n}"), ..task }));
        tasks.into_iter().enumerate().map(line).collect::<String>().into_bytes()
    });
    arbitrary::check(200, arbitrary::damaged(lines), async |input| {
        let options = ImportOptions::new().replace(true);
        match store.import(&input[..], &options, |_| {}).await {
            Ok(report) if report.is_clean() => {
                let records = String::from_utf8_lossy(&input).matches("\"status\":{").count();
                assert!((report.created + report.replaced) as usize >= records);
            }
            Ok(report) => assert!(report.problems.iter().all(|problem| problem.line.is_some())),
            Err(error) => assert!(matches!(error, Error::Invalid(_)), "{error}"),
        }
    });
    assert_verifies(&store).await;
}

async fn a_damaged_task_fails_the_export_and_marks_the_backup(db: &Db) {
    let store = db.store().await;
    put_all(&store, ["a", "b"].map(working)).await;
    db.execute("UPDATE a2a_task_bodies SET status = '' WHERE task_id = 'a'").await;
    let mut backup = Vec::new();
    let exported = store.export(ExportFormat::Backup, &mut backup, |_| {}).await;
    assert!(matches!(exported, Err(Error::Corrupt { id, .. }) if id == "a"));
    let report = import(&store, backup).await;
    assert_eq!(report.skipped, 1);
    assert_mentions(&report.problems[0], "lacks 1 tasks");
}
