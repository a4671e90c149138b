//! What each event does to a running task, and what the run then commits.

use a2a::TaskArtifactUpdateEvent;

use super::*;
use crate::model::body::Body;
use crate::model::change::apply_changes;
use crate::model::draft::Rejection;
use crate::model::log::{LogRow, Position, Span};
use crate::model::mutation::Log;
use crate::model::reason::Reason;
use crate::model::row::{ChangeRow, Payload};
use crate::model::time::date_time;
use crate::model::write::Progress;

fn named(id: &str, texts: &[&str]) -> Artifact {
    let parts = texts.iter().copied().map(Part::text).collect();
    Artifact { artifact_id: id.to_owned(), parts, ..artifact("") }
}

fn chunk(artifact: Artifact, append: Option<bool>) -> TaskArtifactUpdateEvent {
    let (task_id, context_id) = ("t".to_owned(), "c".to_owned());
    TaskArtifactUpdateEvent {
        task_id,
        context_id,
        artifact,
        append,
        last_chunk: None,
        metadata: None,
    }
}

fn set(artifact: Artifact) -> StreamResponse {
    StreamResponse::ArtifactUpdate(chunk(artifact, None))
}

fn append(artifact: Artifact) -> StreamResponse {
    StreamResponse::ArtifactUpdate(chunk(artifact, Some(true)))
}

fn stamped(state: TaskState, time: i64) -> TaskStatus {
    TaskStatus { timestamp: Some(date_time(time)), ..status(state) }
}

/// The message "reply", as a draft stores it.
fn reply() -> Message {
    Message { context_id: Some("c".to_owned()), ..message("reply") }
}

fn take_progress(draft: &mut Draft) -> Progress {
    draft.take_progress(NEW_WRITE, NOW).unwrap()
}

/// Names how a write stores its content, and gives its change rows.
fn written(progress: &Progress) -> (&'static str, &[ChangeRow]) {
    match &progress.content {
        Content::Append(changes) => ("append", changes),
        Content::Fold { log: Log::Extend(changes), .. } => ("fold", changes),
        Content::Fold { log: Log::Drop { through: i64::MAX }, .. } => ("overwrite", &[]),
        other => panic!("{other:?}"),
    }
}

fn shared_versions(change: &ChangeRow) -> Option<i64> {
    change.payload.artifact_edits.as_ref()?.parse().ok()
}

/// What a follower reads from the write's change rows.
fn logged(progress: &Progress) -> Vec<(Position, Option<StreamResponse>)> {
    let entries = written(progress).1.iter().flat_map(|change| {
        let (last, versions) = (
            Position { version: change.version, write_id: change.write_id },
            shared_versions(change),
        );
        let span = Span { first: last.version + 1 - versions.unwrap_or(1), last };
        let row = LogRow { span, is_shared: versions.is_some(), events: change.event.clone() };
        row.entries(&progress.row).unwrap()
    });
    entries.map(|entry| (entry.position, entry.event)).collect()
}

/// Checks that a reader who had `before` gets `expected` from the write, and that its row agrees.
#[track_caller]
fn assert_stores(before: &Task, progress: &Progress, expected: &Task) {
    let changes = written(progress).1;
    if let Content::Fold { body, .. } = &progress.content {
        let mut body = Payload::clone(body);
        if body.history.as_deref() == Some(Payload::UNCHANGED) {
            body.history = Body::encode(before).unwrap().payload.history;
        }
        assert_eq!(body, Body::encode(expected).unwrap().payload);
    } else {
        let as_read = |change: &ChangeRow| {
            let columns = match (shared_versions(change), &change.event) {
                (Some(versions), Some(events)) => {
                    format!("{}{versions},{events}", "null,".repeat(5))
                }
                _ => change.payload.columns().map(|text| text.unwrap_or("null")).join(","),
            };
            serde_json::from_str(&format!("[{},{columns}]", change.version)).unwrap()
        };
        let (mut read, versions) = (before.clone(), progress.row.version - progress.after.version);
        apply_changes(&mut read, changes.iter().map(as_read).collect(), versions).unwrap();
        assert_eq!(&read, expected);
    }
    assert_eq!(
        (&progress.row.state, progress.row.size),
        (&expected.status.state, json_len(expected))
    );
}

#[test]
fn each_event_changes_the_task_and_the_database_alike() {
    let old = || named("a", &["1"]);
    let with = |artifacts: &[Artifact]| Task {
        artifacts: Some(artifacts.into()),
        ..with_history(&["hi"])
    };
    let before = with(&[old()]);
    let with_status = |status| Task { status, ..before.clone() };
    let tagged = |tags: Value, artifact| Artifact {
        metadata: serde_json::from_value(tags).unwrap(),
        ..artifact
    };
    let whole = |task: &Task| StreamResponse::Task(task.clone());
    let grown = Task { status: stamped(Working, THEN), ..with(&[old(), named("b", &["2"])]) };
    let other = Task {
        status: stamped(Working, THEN),
        artifacts: Some(vec![]),
        ..with_history(&["other"])
    };
    let table = [
        (vec![status_event(InputRequired)], with_status(stamped(InputRequired, NOW)), "append"),
        (vec![status_event(Completed)], with_status(stamped(Completed, NOW)), "fold"),
        (
            vec![status_update("t", "c", &stamped(Working, THEN))],
            with_status(stamped(Working, THEN)),
            "append",
        ),
        (
            vec![StreamResponse::Message(message("reply"))],
            Task { history: Some(vec![message("hi"), reply()]), ..before.clone() },
            "append",
        ),
        (vec![set(named("a", &["2"]))], with(&[named("a", &["2"])]), "append"),
        (
            vec![StreamResponse::ArtifactUpdate(chunk(named("a", &["2"]), Some(false)))],
            with(&[named("a", &["2"])]),
            "append",
        ),
        (vec![append(named("a", &["2"]))], with(&[named("a", &["1", "2"])]), "append"),
        (
            vec![set(named("b", &["2"])), append(named("b", &["3"]))],
            with(&[old(), named("b", &["2", "3"])]),
            "append",
        ),
        (
            vec![
                append(tagged(json!({"x": 1, "y": 1}), named("a", &["2"]))),
                append(tagged(json!({"y": 2}), named("a", &["3"]))),
            ],
            with(&[tagged(json!({"x": 1, "y": 2}), named("a", &["1", "2", "3"]))]),
            "append",
        ),
        (vec![whole(&before)], with_status(stamped(Working, NOW)), "append"),
        (vec![whole(&grown)], grown.clone(), "append"),
        (vec![whole(&other)], other.clone(), "fold"),
        // The artifact went with the old task, so its id is new again.
        (vec![whole(&other), set(old())], Task { artifacts: Some(vec![old()]), ..other }, "fold"),
    ];
    for (case, (events, expected, how)) in table.into_iter().enumerate() {
        let (mut draft, version) = (draft_of(&running(before.clone())), 1 + events.len() as i64);
        events.into_iter().for_each(|event| draft.apply(event, NOW).unwrap());
        assert_eq!((&**draft.task(), draft.version()), (&expected, version), "case {case}");
        let progress = take_progress(&mut draft);
        assert_eq!(written(&progress).0, how, "case {case}");
        assert_stores(&before, &progress, &expected);
    }
}

#[test]
fn a_chunk_extends_the_first_artifact_with_its_id() {
    let twice = vec![named("a", &["1"]), named("a", &["2"])];
    let mut draft = draft_of(&running(Task { artifacts: Some(twice), ..task(Working) }));
    draft.apply(append(named("a", &["3"])), NOW).unwrap();
    assert_eq!(draft.task().artifacts, Some(vec![named("a", &["1", "3"]), named("a", &["2"])]));
}

#[test]
fn a_rejected_event_leaves_the_draft_as_it_was() {
    let (view, long) = (running(with_history(&["hi"])), "x".repeat(MAX_TASK_BYTES));
    let foreign =
        TaskArtifactUpdateEvent { task_id: "other".to_owned(), ..chunk(artifact("1"), None) };
    let table = [
        (StreamResponse::Task(Task { id: "other".to_owned(), ..task(Working) }), "protocol"),
        (status_update("other", "c", &status(Working)), "protocol"),
        (StreamResponse::ArtifactUpdate(foreign), "protocol"),
        (append(artifact("there is nothing to append to")), "protocol"),
        (set(artifact(&long)), "invalid"),
        (StreamResponse::Message(message(&long)), "invalid"),
        (StreamResponse::Task(with_history(&["hi", &long])), "invalid"),
        (StreamResponse::Task(with_history(&[&long])), "invalid"),
    ];
    for (case, (event, expected)) in table.into_iter().enumerate() {
        let mut draft = draft_of(&view);
        let reason = match draft.apply(event, NOW).unwrap_err() {
            Rejection::InvalidResponse(_) => "protocol",
            Rejection::Refused(error) => error.label(),
        };
        assert_eq!((reason, &**draft.task()), (expected, content(&view)), "case {case}");
        let progress = take_progress(&mut draft);
        assert_eq!((&progress.row, written(&progress)), (&view.row, ("append", &[][..])));
    }
}

#[test]
fn an_event_may_be_twice_the_largest_of_the_limit_the_task_and_a_mebibyte() {
    const MIB: usize = 1 << 20;
    // An event's own metadata never reaches the task, so the task's limit does not bound it.
    let padded = |bytes: usize| {
        let metadata = Some([("pad".to_owned(), "x".repeat(bytes).into())].into());
        StreamResponse::ArtifactUpdate(TaskArtifactUpdateEvent {
            metadata,
            ..chunk(artifact("1"), None)
        })
    };
    let of_length = |bytes: usize| padded(bytes - json_len(&padded(0)) as usize);
    for (limit, size, longest) in
        [(1_000, 100, 2 * MIB), (MIB + 1, 100, 2 * MIB + 2), (MIB, MIB + 2, 2 * MIB + 4)]
    {
        // The event replaces a longer artifact, which brings even an oversized task under its limit.
        let task = Arc::new(Task { artifacts: Some(vec![artifact("longer")]), ..task(Working) });
        let row = TaskRow { size: size as i64, ..running((*task).clone()).row };
        let accepts = |bytes| {
            Draft::new(row.clone(), task.clone(), limit).apply(of_length(bytes), NOW).is_ok()
        };
        assert_eq!(
            [longest, longest + 1].map(accepts),
            [true, false],
            "limit {limit}, size {size}"
        );
    }
}

#[test]
fn progress_has_each_version_once_with_its_event() {
    let mut draft = draft_of(&running(task(Working)));
    let mut after = Position { version: 1, write_id: OLD_WRITE };
    for (write_id, texts) in [(61, ["1", "2"]), (62, ["3", "4"])] {
        assert_eq!((draft.has_unsaved(), draft.unsaved_weight()), (false, 0));
        let events = texts.map(|text| set(artifact(&text.repeat(5_000))));
        events.iter().for_each(|event| draft.apply(event.clone(), THEN).unwrap());
        let weight = draft.unsaved_weight();
        assert!(draft.has_unsaved() && (10_000..14_000).contains(&weight), "{weight}");

        let progress = draft.take_progress(write_id, NOW).unwrap();
        assert_eq!((progress.after, progress.lease_token), (after, Some(TOKEN)));
        assert_eq!((progress.row.updated_at, progress.row.events_from), (NOW, Some(2)));
        let positions = (after.version + 1..).map(|version| Position { version, write_id });
        assert_eq!(logged(&progress), Vec::from_iter(positions.zip(events.clone().map(Some))));
        let segment = progress.segment.unwrap();
        assert_eq!((segment.after, segment.write_id, segment.weight), (after, write_id, weight));
        assert_eq!(segment.events, events.map(Some));

        after = Position { version: after.version + 2, write_id };
        assert_eq!(progress.row.position(), after);
    }
}

#[test]
fn chunks_share_a_row_and_read_back_as_they_were_emitted() {
    let tags = || serde_json::from_value(json!({"k": 1})).unwrap();
    let more = |text| chunk(named("a", &[text]), Some(true));
    let chunks = [
        chunk(named("a", &["once"]), None),
        more("2"),
        chunk(named("b", &["3"]), Some(false)),
        more("4"),
        TaskArtifactUpdateEvent { last_chunk: Some(false), ..more("5") },
        TaskArtifactUpdateEvent { metadata: tags(), ..more("6") },
        chunk(Artifact { name: Some("n".to_owned()), ..named("a", &["7"]) }, Some(true)),
        chunk(Artifact { metadata: tags(), ..named("a", &["8"]) }, Some(true)),
        chunk(named("b", &["9"]), None),
        chunk(named("b", &["10"]), None),
    ];
    // An ending folds, so every event of its commit shares one row.
    for (state, rows) in [(Working, 3), (Completed, 1)] {
        let mut events = Vec::from(chunks.clone().map(StreamResponse::ArtifactUpdate));
        events.insert(0, status_update("t", "c", &stamped(Working, THEN)));
        events.push(status_update("t", "c", &stamped(state, THEN)));
        let mut draft = draft_of(&running(task(Submitted)));
        events.iter().for_each(|event| draft.apply(event.clone(), NOW).unwrap());
        let progress = take_progress(&mut draft);
        assert_stores(&task(Submitted), &progress, draft.task());
        assert_eq!(Vec::from_iter(logged(&progress).into_iter().filter_map(|it| it.1)), events);
        let changes = written(&progress).1;
        assert_eq!((changes.len(), format!("{changes:?}").matches("once").count()), (rows, 1));
    }
}

#[test]
fn changes_are_folded_once_they_outweigh_the_task() {
    let mut draft = draft_of(&running(task(Working)));
    let writes = ["1", "2", "3"].map(|text| {
        draft.apply(set(artifact(&text.repeat(10_000))), NOW).unwrap();
        written(&take_progress(&mut draft)).0
    });
    assert_eq!(writes, ["append", "fold", "append"]);
}

#[test]
fn between_checkpoints_a_fold_is_put_off_but_not_for_ever() {
    let mut draft = draft_of(&running(task(Working)));
    let writes = (0..14).map(|n| {
        draft.apply(set(artifact(&(n % 10).to_string().repeat(10_000))), NOW).unwrap();
        written(&draft.take_progress_between_checkpoints(NEW_WRITE, NOW).unwrap()).0
    });
    assert_eq!(Vec::from_iter(writes), [vec!["append"; 12], vec!["fold", "append"]].concat());
}

#[test]
fn labels_are_written_only_when_the_metadata_changes() {
    let labeled = |value: &str| with_metadata(Working, json!({"k": value}));
    for (tasks, expected) in [
        (vec![labeled("old")], json!(null)),
        (vec![labeled("new")], json!({"k": "new"})),
        (vec![labeled("new"), labeled("new")], json!({"k": "new"})),
        (vec![task(Working)], json!(null)),
        (vec![with_metadata(Working, json!({}))], json!({})),
    ] {
        let mut draft = draft_of(&running(labeled("old")));
        tasks.into_iter().for_each(|task| draft.apply(StreamResponse::Task(task), NOW).unwrap());
        assert_eq!(json!(take_progress(&mut draft).labels), expected);
    }
}

#[test]
fn each_way_of_closing_a_turn_gives_up_the_lease() {
    let view = running(task(Working));
    let with_status = |status| Task { status, ..task(Working) };
    let replied =
        Task { status: stamped(Completed, NOW), history: Some(vec![reply()]), ..task(Working) };
    let (task_id, context_id) = (Some("t".to_owned()), Some("c".to_owned()));
    let reason = Message { task_id, context_id, ..Reason::Shutdown.message("m".to_owned()) };
    let failed = TaskStatus { message: Some(reason), ..stamped(Failed, NOW) };
    let table: [(fn(&mut Draft), _, _); 4] = [
        (
            |draft| draft.apply(status_event(Rejected), NOW).unwrap(),
            with_status(stamped(Rejected, NOW)),
            Some(status_update("t", "c", &stamped(Rejected, NOW))),
        ),
        (
            |draft| draft.complete_with(message("reply"), NOW).unwrap(),
            replied,
            Some(StreamResponse::Message(reply())),
        ),
        (
            |draft| draft.fail(Reason::Shutdown, "m".to_owned(), NOW).unwrap(),
            with_status(failed.clone()),
            Some(status_update("t", "c", &failed)),
        ),
        (|draft| draft.release(NOW).unwrap(), task(Working), None),
    ];
    for (close, expected, event) in table {
        let mut draft = draft_of(&view);
        assert!(draft.is_leased());
        close(&mut draft);
        assert!(!draft.is_leased() && draft.has_unsaved());
        let progress = take_progress(&mut draft);
        assert_stores(content(&view), &progress, &expected);
        assert_eq!((progress.lease_token, progress.row.lease_token), (Some(TOKEN), None));
        assert_eq!(progress.segment.unwrap().events, [event]);
        assert_eq!(progress.snapshot.map(|it| it.task), Some(expected.into()));
    }
}

#[test]
fn a_task_over_its_limit_can_still_be_released_or_failed() {
    let view = running(of_size(50_000));
    let draft = || Draft::new(view.row.clone(), content(&view).clone().into(), 1_000);
    assert!(draft().apply(status_event(InputRequired), NOW).is_err());
    draft().release(NOW).unwrap();
    draft().fail(Reason::Shutdown, "m".to_owned(), NOW).unwrap();
}

#[test]
fn an_overwrite_writes_the_whole_task_at_a_version_that_no_reader_has_seen() {
    for (stored_version, version) in [(1, 4), (3, 4), (8, 9)] {
        let view = running(task(Working));
        let mut draft = draft_of(&view);
        draft.apply(set(artifact("lost")), NOW).unwrap();
        assert!(take_progress(&mut draft).snapshot.is_none());
        draft.apply(append(artifact("unsaved")), NOW).unwrap();

        let stored = TaskRow { version: stored_version, ..view.row.clone() };
        draft.overwrite(&stored);
        let progress = take_progress(&mut draft);
        let artifacts = Some(vec![named("a", &["lost", "unsaved"])]);
        assert_stores(content(&view), &progress, &Task { artifacts, ..task(Working) });
        assert_eq!((written(&progress).0, progress.after), ("overwrite", stored.position()));
        assert_eq!((progress.row.version, progress.row.events_from), (version, Some(version + 1)));
        assert!(progress.segment.is_none() && progress.labels.is_some());
    }
}
