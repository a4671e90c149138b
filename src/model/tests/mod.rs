//! The model's rules, tested by tables. This file holds the builders that the tables share.

mod accounting;
mod cursor;
mod delivery;
mod draft;
mod events;
mod fate;
mod limits;
mod lost_reply;
mod merge;
mod plan;
mod push;
mod receipt;
mod restore;
mod time;
mod timeline;
mod turn;
mod version;

use std::sync::Arc;

use a2a::TaskState::{self, *};
use a2a::{Artifact, Message, Part, Role, StreamResponse, Task, TaskStatus};
use serde_json::{Value, json};

use super::draft::Draft;
use super::event::status_update;
use super::mutation::{Content, Mutation};
use super::plan::{Extras, PlanError, Planned, Planner, Rules};
use super::push::PushRow;
use super::row::TaskRow;
use super::scope::{Among, Scope};
use super::write::{Edit, Expect, Op, Restore, TaskView, Write};
use crate::error::{ConflictReason, Error};

/// The time, write id and revision of a stored task.
const THEN: i64 = 1_000;
const OLD_WRITE: i64 = 41;
const OLD_REVISION: i64 = 42;

/// The time, write id and revision of the write under test.
const NOW: i64 = 2_000;
const NEW_WRITE: i64 = 51;
const NEW_REVISION: i64 = 52;

const MAX_TASK_BYTES: usize = 100_000;
const SHARD: i64 = 3;
const RULES: Rules = Rules { max_task_bytes: MAX_TASK_BYTES, max_tasks: None, shard: SHARD };

/// The lease token of the turn under test.
const TOKEN: i64 = 9;

fn write(op: Op) -> Write {
    Write::new("t", op, Scope::ALL, NEW_WRITE, NOW)
}

fn plan_write(write: &Write, view: Option<&TaskView>, push: Option<&[PushRow]>) -> Planned {
    Planner { write, rules: RULES, revision: NEW_REVISION }
        .plan(view, &Extras { push: push.map(<[_]>::to_vec), signals: None })
}

fn plan(op: Op, view: &TaskView) -> Planned {
    plan_write(&write(op), Some(view), None)
}

/// Names what a plan does, or why there is none.
fn summary(planned: &Planned) -> &'static str {
    match planned.as_ref().map(|plan| &plan.mutation) {
        Ok(None) => "nothing",
        Ok(Some(Mutation::Insert { .. })) => "insert",
        Ok(Some(Mutation::Delete { .. })) => "delete",
        Ok(Some(Mutation::Update { content, .. })) => match content {
            Content::Unchanged => "touch",
            Content::Append(_) => "append",
            Content::Fold { .. } => "fold",
            Content::Trim { .. } => "trim",
        },
        Err(PlanError::NeedsTask) => "needs_task",
        Err(PlanError::NeedsPushConfigs) => "needs_push",
        Err(PlanError::NeedsSignals(_)) => "needs signals",
        Err(PlanError::Refused(Error::Conflict { reason: ConflictReason::Leased, .. })) => "leased",
        Err(PlanError::Refused(error)) => error.label(),
    }
}

#[track_caller]
fn mutation(planned: Planned) -> Mutation {
    let summary = summary(&planned);
    planned.ok().and_then(|plan| plan.mutation).expect(summary)
}

#[track_caller]
fn view_after(planned: Planned) -> TaskView {
    let summary = summary(&planned);
    planned.ok().and_then(|plan| plan.outcome.view).expect(summary)
}

/// The task at version 1, as an earlier write left it.
pub(crate) fn stored(task: Task) -> TaskView {
    let create = Write { write_id: OLD_WRITE, now: THEN, ..write(Op::Create(task.into())) };
    with_row(view_after(plan_write(&create, None, None)), |row| row.revision = OLD_REVISION)
}

fn with_row(mut view: TaskView, change: impl FnOnce(&mut TaskRow)) -> TaskView {
    change(&mut view.row);
    view
}

/// The view of a task whose content has not been read.
fn unread(view: TaskView) -> TaskView {
    TaskView { snapshot: None, ..view }
}

/// The task while a turn is open.
pub(crate) fn running(task: Task) -> TaskView {
    with_row(stored(task), |row| row.lease_token = Some(TOKEN))
}

fn draft_of(view: &TaskView) -> Draft {
    Draft::new(view.row.clone(), content(view).clone().into(), MAX_TASK_BYTES)
}

pub(crate) fn status_event(state: TaskState) -> StreamResponse {
    status_update("t", "c", &status(state))
}

pub(crate) fn chunk_event(text: &str) -> StreamResponse {
    let update = json!({"taskId": "t", "contextId": "c", "artifact": artifact(text)});
    StreamResponse::ArtifactUpdate(serde_json::from_value(update).unwrap())
}

pub(crate) fn content(view: &TaskView) -> &Task {
    &view.snapshot.as_ref().expect("a snapshot").task
}

pub(crate) fn task(state: TaskState) -> Task {
    let (id, context_id) = ("t".to_owned(), "c".to_owned());
    Task { id, context_id, status: status(state), artifacts: None, history: None, metadata: None }
}

fn with_history(texts: &[&str]) -> Task {
    Task { history: Some(texts.iter().copied().map(message).collect()), ..task(Working) }
}

fn with_metadata(state: TaskState, metadata: Value) -> Task {
    Task { metadata: serde_json::from_value(metadata).unwrap(), ..task(state) }
}

/// A working task whose JSON is exactly this long.
fn of_size(bytes: usize) -> Task {
    with_history(&[&"x".repeat(bytes - json_len(&with_history(&[""])) as usize)])
}

fn json_len(value: &impl serde::Serialize) -> i64 {
    serde_json::to_string(value).unwrap().len() as i64
}

pub(crate) fn status(state: TaskState) -> TaskStatus {
    TaskStatus { state, message: None, timestamp: None }
}

pub(crate) fn message(text: &str) -> Message {
    Message { message_id: "m".to_owned(), ..Message::new(Role::User, vec![Part::text(text)]) }
}

pub(crate) fn artifact(text: &str) -> Artifact {
    serde_json::from_value(json!({"artifactId": "a", "parts": [{"text": text}]})).unwrap()
}

fn config(id: &str, config: &str) -> PushRow {
    PushRow { config_id: id.to_owned(), key_id: None, config: config.to_owned() }
}

fn put(task: Task) -> Op {
    Op::Put(Arc::new(task))
}

fn set_status(state: TaskState) -> Op {
    Op::Edit(Edit::Status(status(state)).into())
}

fn add_message(text: &str) -> Op {
    Op::Edit(Edit::Message(message(text)).into())
}

fn add_artifact(text: &str) -> Op {
    Op::Edit(Edit::Artifact(artifact(text)).into())
}

fn restoring(task: Task) -> Restore {
    let (task, max_task_bytes) = (Arc::new(task), MAX_TASK_BYTES);
    Restore { task, provenance: None, push: Vec::new(), replace: true, max_task_bytes }
}

fn write_as(owner: Option<&str>, op: Op) -> Write {
    let mut write = write(op);
    write.scope.owner = owner.map_or(Among::Any, |owner| Among::One(owner.into()));
    write
}
