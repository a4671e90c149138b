//! A2A 0.3 JSON, against the `a2a-types` crate and what the Python SDK writes.

use a2a::{PartContent, Task, TaskState};
use a2a_sql_store::v03;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::python::comparable;
use crate::support::*;

/// Drops what 0.3 cannot express.
fn expressible(mut task: Task) -> Task {
    let messages = task.history.iter_mut().flatten().chain(&mut task.status.message);
    let lists = messages.map(|it| &mut it.parts);
    for part in lists.chain(task.artifacts.iter_mut().flatten().map(|it| &mut it.parts)).flatten() {
        match &part.content {
            PartContent::Raw(_) | PartContent::Url(_) => continue,
            PartContent::Data(data) if !data.is_object() => {
                part.metadata.take_if(|metadata| metadata.is_empty());
            }
            _ => {}
        }
        (part.filename, part.media_type) = (None, None);
    }
    task
}

#[tokio::test(flavor = "multi_thread")]
async fn any_task_converts_there_and_back() {
    arbitrary::check(300, arbitrary::task(), async |task| {
        let back = v03::from_json(v03::to_json(&task)).unwrap();
        assert_eq!(exactly(&back), exactly(&expressible(task)));
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn a2a_types_reads_what_we_write_and_we_read_what_it_writes() {
    arbitrary::check(300, arbitrary::task(), async |task| {
        let theirs: a2a_types::Task = from_json(v03::to_json(&task));
        let back = v03::from_json(json!(theirs)).unwrap();
        assert_eq!(comparable(json!(back)), comparable(json!(expressible(task))));
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn damaged_json_is_refused_or_is_a_task_that_converts_again() {
    let text = arbitrary::task().prop_map(|task| v03::to_json(&task).to_string().into_bytes());
    arbitrary::check(1000, arbitrary::damaged(text), async |text| {
        if let Ok(Ok(task)) = serde_json::from_slice(&text).map(v03::from_json) {
            assert_eq!(
                v03::from_json(v03::to_json(&task)).unwrap().status.state,
                task.status.state
            );
        }
    });
}

#[test]
fn the_python_sdks_tasks_convert_as_it_converts_them() {
    let old = json_lines(&fixture_text("python-sdk/python-03.wire.jsonl"));
    let new = json_lines(&fixture_text("python-sdk/python-03.jsonl"));
    assert_eq!((old.len(), new.len()), (12, 12));
    for (old, new) in old.into_iter().zip(new) {
        let task = v03::from_json(old.clone()).unwrap();
        assert_eq!(comparable(json!(task)), comparable(new));

        let without_time = |mut task: Value| {
            task["status"]["timestamp"].take();
            comparable(task)
        };
        assert_eq!(without_time(v03::to_json(&task)), without_time(old));
    }
}

#[test]
fn nulls_are_absent_and_a_time_without_a_zone_is_utc() {
    let old = json!({
        "kind": "task", "id": "t", "contextId": "context", "history": null, "metadata": null,
        "status": {"state": "input-required", "message": null, "timestamp": "1970-01-01T00:00:07"},
    });
    assert_eq!(v03::from_json(old).unwrap(), task("t", TaskState::InputRequired).at(7));
}

#[test]
fn an_error_names_the_field() {
    let with_part = |part| json!({"id": "t", "status": {}, "history": [{"parts": [part]}]});
    for (old, expected) in [
        (json!({"kind": "message", "id": "t", "status": {}}), "kind is not \"task\""),
        (json!({"id": "t", "status": {"state": "done"}}), "status.state: done is not a task state"),
        (
            with_part(json!({"kind": "text", "text": 7})),
            "history[0].parts[0].text: expected a string",
        ),
        (with_part(json!({"kind": "file", "file": {"bytes": "!"}})), "file.bytes: is not base64"),
    ] {
        assert_mentions(v03::from_json(old).unwrap_err(), expected);
    }
}
