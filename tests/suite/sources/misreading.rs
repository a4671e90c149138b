//! A record is refused, or all that it carries is kept or noted.

use a2a_sql_store::{ExportFormat, v03};
use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::{Value, json};

use super::*;

on_both!(
    a_zone_name_beside_an_offset_changes_nothing,
    half_of_a_surrogate_pair_is_named,
    a_missing_state_is_noted_unless_it_means_unspecified,
    a_repeated_id_is_noted,
    what_is_not_a_task_replaces_nothing,
    a_field_that_is_left_out_is_noted_without_its_value,
    notes_are_counted_and_bounded,
    a_missing_id_is_made_up_unless_it_means_an_empty_one,
    a_dry_run_knows_that_a_running_task_is_not_replaced,
);

async fn what_is_not_a_task_replaces_nothing(db: &Db) {
    let store = db.store().await;
    let good = completed("t").with_chunk("precious");
    store.put(good.clone()).await.unwrap();
    let (status, inner) = (json!({"state": "working"}), json!(good).to_string());
    let table = [
        (json!({"id": "t", "context_id": "c", "state": "failed", "body": inner}), "not a task"),
        (json!({"id": "t", "state": "failed", "updatedAt": 1.8e12, "body": inner}), "not a task"),
        (
            json!({"id": "t", "context_id": "c", "state": "failed", "updated_at": "2026-03-01"}),
            "not a task",
        ),
        (
            json!({"id": "t", "contextId": "c", "state": "failed", "updatedAt": 1.8e12}),
            "not a task",
        ),
        (json!({"id": "t", "state": "failed", "history": [], "updatedAt": 1.8e12}), "not a task"),
        (
            json!({
                "id": "t", "state": "failed", "history": [], "artifacts": [], "updatedAt": 1.8e12,
                "data": inner,
            }),
            "the field \"data\" holds",
        ),
        (json!({"id": "t", "context_id": "c", "status": status, "data": inner}), "\"data\" holds"),
        (json!({"id": "t", "status": status, "data": {"task": good}}), "\"data\" holds"),
        (json!({"id": "t", "status": status, "tenant": "north", "owner": "ann"}), "the database"),
        (json!({"Id": "t", "Status": status}), "id: is missing, beside \"Id\", \"Status\""),
        (json!({"totalSize": 1, "items": [good]}), "id: is missing"),
        (json!({"id": "t", "state": "failed", "status": {}}), "state: is beside the status"),
        (json!({"id": "t", "state": "failed", "updated_at": 1.8e12}), "not a task"),
        (json!({"id": "t", "contextId": "c", "tasks": []}), "neither a status nor a state"),
        (json!({"id": "t", "result": working("t")}), "neither a status nor a state"),
        (json!({"status": status, "tasks": []}), "id: is missing"),
        (json!({"id": "t", "contextId": "c"}), "neither a status nor a state"),
        (json!({"id": "t", "contextId": "c", "status": null}), "neither a status nor a state"),
        (json!({"id": "t", "status": {"phase": "done"}}), "status.state: is missing"),
        (json!({"id": "t", "status": status, "final": false}), "status update"),
        (
            json!({"id": "t", "status": status, "history": [{"text": "hi"}]}),
            "[0].parts: is missing",
        ),
        (json!({"id": "t", "status": status, "artifacts": [{"body": 1}]}), "[0].parts: is missing"),
        (json!({"task": good, "version": 1, "updatedAt": "2026-03-01"}), "backup's first line"),
        (json!({"jsonrpc": "2.0", "id": "t", "error": {"code": -32001}}), "an error"),
        (json!({"jsonrpc": "2.0", "id": 1, "result": {"message": message("m")}}), "not a task"),
    ];
    let mut misread = Vec::new();
    for (record, cause) in table {
        let report = import(&store, &record).await;
        if report.replaced > 0 || !problems(&report).contains(cause) {
            misread.push(format!("{record}: {report:?}"));
        }
    }
    assert!(misread.is_empty(), "{misread:#?}");
    assert_eq!(stored(&store, "t").await, good);
}

#[test]
fn converting_a_row_does_not_make_an_empty_task() {
    let row = json!({"id": "t", "context_id": "c", "state": "completed"});
    assert_mentions(v03::from_json(row).unwrap_err(), "status: is missing");
    // Protobuf's JSON leaves out an empty status.
    assert_eq!(v03::from_json(json!({"id": "t", "contextId": "c"})).unwrap().id, "t");
}

async fn a_field_that_is_left_out_is_noted_without_its_value(db: &Db) {
    let store = db.store().await;
    let parts = json!([
        {"kind": "file", "file": {"uri": "u", "size": "secret"}, "text": "secret"},
        {"kind": "markdown", "text": "a"},
    ]);
    let task = json!({
        "id": "t", "contextId": "c", "context_id": "secret", "webhook": {"token": "secret"},
        "empty": [], "status": {"state": "working", "progress": 0},
        "history": [{"messageId": "m", "sender": "secret", "parts": parts}],
    });
    let report = import(&store, &task).await;
    assert_eq!((report.created, report.problem_count), (1, 0));
    let notes = report.notes.join("\n");
    let fields = "context_id webhook status.progress history[].sender history[].parts[].text \
        history[].parts[].file.size history[].parts[].kind";
    fields.split(' ').for_each(|field| assert_mentions(&notes, &format!("{field:?} was left out")));
    assert!(report.notes.len() == 7 && !notes.contains("secret"), "{notes}");

    let twice = r#"{"id":"t","contextId":"c:","status":{"state":"failed","state":"working"}}"#;
    assert_mentions(&import_with(&store, twice, replacing()).await.notes[0], "same key twice");

    let backup =
        export(&store, ExportFormat::Backup).await.replace("\"version\"", "\"x\":1,\"version\"");
    assert_mentions(&import_with(&store, backup, replacing()).await.notes[0], "\"x\" was left out");
}

async fn a_missing_id_is_made_up_unless_it_means_an_empty_one(db: &Db) {
    let store = db.store().await;
    for (state, is_empty, note) in
        [("working", false, "made up"), ("TASK_STATE_WORKING", true, "is empty")]
    {
        let history = json!([{"role": " User", "parts": []}]);
        let task =
            json!({"id": "t", "contextId": "c", "status": {"state": state}, "history": history});
        assert_mentions(&import(&store, &task).await.notes[0], note);
        assert_eq!(stored(&store, "t").await.message_ids()[0].is_empty(), is_empty);
    }
}

async fn a_dry_run_knows_that_a_running_task_is_not_replaced(db: &Db) {
    db.store().await.put(working("t")).await.unwrap();
    db.execute("UPDATE a2a_tasks SET lease_token = 1").await;
    let report = import(&db.store().await, &json!(completed("t"))).await;
    assert_eq!((report.replaced, report.problem_count), (0, 1));
}

async fn notes_are_counted_and_bounded(db: &Db) {
    let store = db.store().await;
    let tasks = (0..150).map(|n| {
        let mut task = json!(working(&n.to_string()));
        (task["common"], task[format!("rare-{n}-{}", "x".repeat(9999))]) = (json!(1), json!(1));
        task
    });
    let report = import(&store, &tasks.collect()).await;
    assert_mentions(&report.notes[0], "(150 records, first at line 1, task \"0\")");
    assert_mentions(report.notes.last().unwrap(), "51 more notes");
    assert!(report.notes.len() == 101 && report.notes.iter().all(|note| note.len() < 200));
}

/// One record of each kind. Every string that starts with `@` is data that must not vanish.
fn valid_records() -> Vec<Value> {
    let v1 = json!({
        "id": "@id", "contextId": "@context", "metadata": {"k": "@meta"},
        "status": {"state": "TASK_STATE_FAILED", "timestamp": "2026-03-01T09:00:00Z",
            "message": {"messageId": "@s", "role": "ROLE_AGENT", "parts": [{"text": "@why"}]}},
        "artifacts": [{"artifactId": "@a", "name": "@name", "description": "@about",
            "parts": [{"url": "@url", "filename": "@file", "mediaType": "@type"}]}],
        "history": [{"messageId": "@m", "taskId": "@task", "role": "ROLE_USER",
            "extensions": ["@extension"], "parts": [{"data": {"k": "@data"}}]}],
    });
    let v01 = json!({
        "id": "@id", "sessionId": "@session", "status": {"state": "failed", "message": "@why"},
        "history": [{"role": "user", "parts": [{"type": "file", "file": {"uri": "@uri"}}]}],
        "artifacts": [
            {"index": 0, "name": "@name", "parts": [{"type": "text", "text": "@one"}]},
            {"index": 0, "append": true, "description": "@about",
                "parts": [{"type": "text", "text": "@two"}]},
        ],
    });
    let pixcode = json!({
        "id": "@id", "contextId": "@context", "state": "failed", "metadata": {"error": "@own"},
        "createdAt": 1_772_355_600_000_i64, "updatedAt": 1_772_355_660_000_i64,
        "error": {"code": "@code", "message": "@why", "details": {"k": "@detail"}},
        "history": [{"messageId": "@m", "role": "user",
            "parts": [{"kind": "file", "name": "@file", "uri": "@uri"}]}],
        "artifacts": [{"artifactId": "@a", "type": "@type", "metadata": {"type": "@other"},
            "parts": [{"kind": "text", "text": "@text"}]}],
    });
    vec![
        v03::to_json(&from_json(v1.clone())),
        json!({"jsonrpc": "2.0", "result": {"tasks": [v1]}}),
        json!({"a2a_tasks": [pixcode]}),
        v1,
        v01,
        pixcode,
    ]
}

/// The JSON pointer of every value.
fn pointers(value: &Value, at: &str) -> Vec<String> {
    let children: Vec<_> = match value {
        Value::Object(fields) => fields.iter().map(|(key, it)| (key.clone(), it)).collect(),
        Value::Array(items) => {
            items.iter().enumerate().map(|(n, it)| (n.to_string(), it)).collect()
        }
        _ => Vec::new(),
    };
    let below = children.into_iter().flat_map(|(key, it)| pointers(it, &format!("{at}/{key}")));
    below.chain([at.to_owned()]).collect()
}

fn damage(record: &mut Value, (place, field, kind): (Index, Index, u8), serial: usize) {
    let names = "id status state parts text file data uri name kind type metadata error message \
        context_id sessionId index append history stranger";
    let name = *field.get(&Vec::from_iter(names.split(' ')));
    let pointer = place.get(&pointers(record, "")).clone();
    let (value, new) = (record.pointer_mut(&pointer).unwrap(), json!(format!("@new{serial}")));
    match (kind, value) {
        (0 | 1, Value::Object(fields)) => drop(fields.insert(name.to_owned(), new)),
        (2, Value::Object(fields)) if !fields.is_empty() => {
            let old = field.get(&Vec::from_iter(fields.keys().cloned())).clone();
            let moved = fields.remove(&old).unwrap();
            fields.insert(name.to_owned(), moved);
        }
        (0, value) => *value = Value::Null,
        (3, value) => *value = json!([value.take()]),
        (4, value) => *value = json!({name: value.take()}),
        (_, value) => *value = new,
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_record_is_refused_or_loses_nothing_in_silence() {
    let store = SqlTaskStore::connect("sqlite::memory:").await.unwrap();
    let records = valid_records();
    for record in &records {
        assert_eq!(problems(&import(&store, record).await), "");
    }
    let damages = proptest::collection::vec((any::<Index>(), any::<Index>(), 0..6u8), 1..3);
    arbitrary::check(1500, (any::<Index>(), damages), async |(which, damages)| {
        for task in all_tasks(&store).await {
            store.delete(&task.id).await.unwrap();
        }
        let mut record = which.get(&records).clone();
        damages.into_iter().enumerate().for_each(|(n, it)| damage(&mut record, it, n));
        let text = record.to_string();
        let report = store.import(text.as_bytes(), &replacing(), |_| {}).await.unwrap();
        let kept = json!(all_tasks(&store).await).to_string();
        // A reply's own fields are no part of its task.
        let is_protocol = |pointer: &str| {
            record.get("result").is_some()
                && ["/jsonrpc", "/id"].iter().any(|it| pointer.starts_with(it))
        };
        for pointer in pointers(&record, "").iter().filter(|it| !is_protocol(it)) {
            let value = record.pointer(pointer).unwrap().to_string();
            let names_it = |note: &String| {
                let field = note.split('"').nth(1).and_then(|path| path.rsplit('.').next());
                note.contains("left out") && pointer.split('/').any(|step| Some(step) == field)
            };
            let is_told = !report.is_clean() || report.notes.iter().any(names_it);
            let is_lost = value.starts_with("\"@") && !kept.contains(&value);
            assert!(!is_lost || is_told, "{pointer} of {text} is not in {kept} or {report:?}");
        }
    });
}

async fn a_repeated_id_is_noted(db: &Db) {
    let (store, file) = (db.store().await, json!([working("t"), working("u"), completed("t")]));
    for options in [ImportOptions::new(), replacing()] {
        let notes = import_with(&store, file.to_string(), options).await.notes;
        assert_eq!(notes.len(), 1);
        assert_mentions(&notes[0], "an earlier record has the same id");
        assert_mentions(&notes[0], "task \"t\"");
    }
}

async fn a_missing_state_is_noted_unless_it_means_unspecified(db: &Db) {
    let store = db.store().await;
    for (task, is_noted) in [
        (json!({"id": "t", "kind": "task", "contextId": "c", "status": {}}), true),
        (json!({"id": "t", "sessionId": "c", "status": {}}), true),
        (json!({"id": "t", "contextId": "c", "status": {}}), false),
    ] {
        assert_eq!(import(&store, &task).await.notes.concat().contains("no state"), is_noted);
    }
}

async fn half_of_a_surrogate_pair_is_named(db: &Db) {
    let store = db.store().await;
    for text in [r"cut \ud83d", r"\ud83d\n", r"\ude00"] {
        let task = format!(r#"{{"id":"t","status":{{"state":"failed","message":"{text}"}}}}"#);
        assert_mentions(problems(&import_with(&store, task, replacing()).await), "half of a");
    }
}

async fn a_zone_name_beside_an_offset_changes_nothing(db: &Db) {
    let store = db.store().await;
    for (time, is_read) in [
        ("1970-01-01T01:00:07+01:00[Europe/Paris]", true),
        ("1970-01-01 01:00:07 +0100 CET", true),
        ("/Date(7000+0100)/", true),
        ("/Date(7000-0500)/", true),
        ("1970-01-01T01:00:07[Europe/Paris]", false),
        ("1970-01-01 01:00:07 CET", false),
        ("1970-01-01 01:00:07 +0100 PM", false),
    ] {
        let task = json!({"id": "t", "status": {"state": "completed", "timestamp": time}});
        assert_eq!(import(&store, &task).await.is_clean(), is_read, "{time}");
        assert_eq!(stored(&store, "t").await.status, completed("t").at(7).status);
    }
}
