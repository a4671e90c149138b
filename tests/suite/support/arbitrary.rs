//! Seeded random tasks and edits. `PROPTEST_CASES` and `SEED` change how many, and which.

use std::collections::HashMap;
use std::fmt::Debug;

use a2a::*;
use chrono::DateTime;
use proptest::collection::{hash_map, vec};
use proptest::option::of as maybe;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::Value;

use super::setting;

pub const STATES: [TaskState; 9] = [
    TaskState::Unspecified,
    TaskState::Submitted,
    TaskState::Working,
    TaskState::InputRequired,
    TaskState::AuthRequired,
    TaskState::Completed,
    TaskState::Failed,
    TaskState::Canceled,
    TaskState::Rejected,
];

/// Runs `test` on random values, and shrinks one that fails.
pub fn check<T: Debug>(cases: u64, values: impl Strategy<Value = T>, test: impl AsyncFn(T)) {
    let mut runner = TestRunner::new(Config {
        cases: setting("PROPTEST_CASES", cases) as u32,
        rng_seed: RngSeed::Fixed(setting("SEED", 1)),
        failure_persistence: None,
        max_shrink_time: 20_000,
        ..Config::default()
    });
    let runtime = tokio::runtime::Handle::current();
    let run = |value| {
        runtime.block_on(test(value));
        Ok(())
    };
    if let Err(failure) = tokio::task::block_in_place(|| runner.run(&values, run)) {
        panic!("{failure}");
    }
}

pub fn text() -> impl Strategy<Value = String> {
    let awkward = ["", "\0", "'\"\\", "\u{2028}\r\n", "\u{1b}[2J\u{9b}", "null", "{\"a\":[", "😀é"];
    prop_oneof![
        select(awkward.to_vec()).prop_map(String::from),
        vec(any::<char>(), 0..12).prop_map(String::from_iter),
    ]
}

pub fn json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<u64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        select(vec![0.0, -0.0, 1e18]).prop_map(Value::from),
        text().prop_map(Value::from),
    ];
    leaf.prop_recursive(2, 6, 3, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..3).prop_map(Value::from),
            hash_map(text(), inner, 0..3).prop_map(Value::from_iter),
        ]
    })
}

fn metadata() -> impl Strategy<Value = Option<HashMap<String, Value>>> {
    proptest::option::weighted(0.3, hash_map(text(), json(), 0..3))
}

fn part() -> BoxedStrategy<Part> {
    let content = prop_oneof![
        text().prop_map(PartContent::Text),
        text().prop_map(PartContent::Url),
        vec(any::<u8>(), 0..9).prop_map(PartContent::Raw),
        json().prop_map(PartContent::Data),
    ];
    (content, maybe(text()), maybe(text()), metadata())
        .prop_map(|(content, filename, media_type, metadata)| Part {
            content,
            filename,
            media_type,
            metadata,
        })
        .boxed()
}

fn message() -> BoxedStrategy<Message> {
    let role = select(vec![Role::User, Role::Agent]);
    (text(), maybe(text()), role, vec(part(), 0..3), metadata(), maybe(vec(text(), 0..2)))
        .prop_map(|(message_id, task_id, role, parts, metadata, extensions)| Message {
            context_id: task_id.clone(),
            reference_task_ids: extensions.clone(),
            message_id,
            task_id,
            role,
            parts,
            metadata,
            extensions,
        })
        .boxed()
}

fn artifact() -> BoxedStrategy<Artifact> {
    ("[ab]", maybe(text()), vec(part(), 0..3), metadata())
        .prop_map(|(id, name, parts, metadata)| Artifact {
            name,
            metadata,
            ..super::artifact(&id, parts)
        })
        .boxed()
}

fn status() -> BoxedStrategy<TaskStatus> {
    let state = prop_oneof![4 => select(&STATES[..5]), 1 => select(&STATES[5..])];
    let second = prop_oneof![0..3i64, -62_135_596_800..253_402_300_800i64];
    let time = (second, prop_oneof![Just(0), 0..1_000_000_000u32])
        .prop_map(|(second, nanos)| DateTime::from_timestamp(second, nanos).unwrap());
    (state, maybe(message()), maybe(time))
        .prop_map(|(state, message, timestamp)| TaskStatus { state, message, timestamp })
        .boxed()
}

pub fn task() -> BoxedStrategy<Task> {
    let lists = (maybe(vec(artifact(), 0..3)), maybe(vec(message(), 0..3)));
    ("[a-zA-Zé😀 '\"]{1,8}", "[xy]", status(), lists, metadata())
        .prop_map(|(id, context_id, status, (artifacts, history), metadata)| Task {
            id,
            context_id,
            status,
            artifacts,
            history,
            metadata,
        })
        .boxed()
}

/// What an agent might do to its task between two snapshots.
#[derive(Debug, Clone)]
pub enum Edit {
    Nothing,
    Status(TaskStatus),
    Metadata(Option<HashMap<String, Value>>),
    AddMessage(Message),
    ReplaceMessage(Index, Message),
    AddArtifact(Artifact),
    ReplaceArtifact(Index, Artifact),
    AddPart(Index, Part),
    CutParts(Index),
    Reverse,
    Everything(Task),
}

pub fn edit() -> BoxedStrategy<Edit> {
    let index = any::<Index>;
    prop_oneof![
        1 => Just(Edit::Nothing),
        3 => status().prop_map(Edit::Status),
        2 => metadata().prop_map(Edit::Metadata),
        3 => message().prop_map(Edit::AddMessage),
        1 => (index(), message()).prop_map(|(at, new)| Edit::ReplaceMessage(at, new)),
        3 => artifact().prop_map(Edit::AddArtifact),
        2 => (index(), artifact()).prop_map(|(at, new)| Edit::ReplaceArtifact(at, new)),
        6 => (index(), part()).prop_map(|(at, new)| Edit::AddPart(at, new)),
        2 => index().prop_map(Edit::CutParts),
        1 => Just(Edit::Reverse),
        1 => task().prop_map(Edit::Everything),
    ]
    .boxed()
}

impl Edit {
    pub fn apply(self, task: &mut Task) {
        fn change<T>(list: &mut Option<Vec<T>>, at: Index, change: impl FnOnce(&mut T)) {
            if let Some(list) = list.as_mut().filter(|list| !list.is_empty()) {
                change(at.get_mut(list));
            }
        }
        match self {
            Self::Nothing => {}
            Self::Status(status) => task.status = status,
            Self::Metadata(metadata) => task.metadata = metadata,
            Self::AddMessage(new) => task.history.get_or_insert_default().push(new),
            Self::ReplaceMessage(at, new) => change(&mut task.history, at, |old| *old = new),
            Self::AddArtifact(new) => task.artifacts.get_or_insert_default().push(new),
            Self::ReplaceArtifact(at, new) => change(&mut task.artifacts, at, |old| *old = new),
            Self::AddPart(at, new) => change(&mut task.artifacts, at, |old| old.parts.push(new)),
            Self::CutParts(at) => change(&mut task.artifacts, at, |old| drop(old.parts.pop())),
            Self::Reverse => task.artifacts.iter_mut().for_each(|list| list.reverse()),
            Self::Everything(new) => *task = Task { id: task.id.clone(), ..new },
        }
    }
}

/// `bytes`, with a few of them replaced, removed or cut off.
pub fn damaged(bytes: impl Strategy<Value = Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![any::<u8>(), select(b"{}[]\",:\\\n\r0".to_vec())];
    (bytes, vec((any::<Index>(), 0..7u8, byte), 1..4)).prop_map(|(mut bytes, damage)| {
        for (at, kind, byte) in damage {
            let at = at.index(bytes.len() + 1);
            match kind {
                0 => bytes.truncate(at),
                1 | 2 if at < bytes.len() => drop(bytes.remove(at)),
                3 | 4 if at < bytes.len() => bytes[at] = byte,
                _ => bytes.insert(at, byte),
            }
        }
        bytes
    })
}
