//! Making a task's next version: as an appended change where it can be, and whole where it must.

use std::slice;
use std::sync::Arc;

use a2a::{StreamResponse, Task, TaskArtifactUpdateEvent};

use super::body::{Body, labels, to_json};
use super::delta::Delta;
use super::event::status_update;
use super::limits::check_size;
use super::mutation::{Content, Log, Mutation, Related};
use super::plan::{Plan, Planned, Planner, loaded};
use super::restore::completed;
use super::row::{ChangeRow, Payload, TaskRow};
use super::run::RunEdit;
use super::write::{Edit, Op, Restore, Snapshot, TaskView};
use crate::error::Result;

/// A direct edit of a task up to this size keeps the whole task as its event.
const SNAPSHOT_EVENT_BYTES: i64 = 4 << 10;

impl Planner<'_> {
    pub(super) fn replace(self, view: &TaskView, task: &Arc<Task>) -> Planned {
        if !task.status.state.is_terminal()
            && let Some(old) = &view.snapshot
            && let Some(delta) = Delta::between(&old.task, task)
            && let Some((row, payload, weight)) = self.next_with(&view.row, &delta)?
        {
            let new_labels = delta.metadata.map(|metadata| labels(Some(metadata)));
            let labels = new_labels.filter(|new| *new != labels(old.task.metadata.as_ref()));
            let snapshot = Snapshot { task: task.clone(), weight: old.weight + weight };
            let related = Related { labels, ..Related::default() };
            return self.append(&view.row, row, payload, related, Some(snapshot));
        }
        self.rewrite(Some(view), task.clone())
    }

    pub(super) fn edit(self, view: &TaskView, edit: &Edit) -> Planned {
        let mut delta = Delta::default();
        match edit {
            Edit::Status(status) => delta.status = Some(status),
            Edit::Artifact(artifact) => delta.artifacts = slice::from_ref(artifact),
            Edit::Message(message) => delta.messages = slice::from_ref(message),
        }
        let ends = view.row.ended_at.is_none()
            && delta.status.is_some_and(|status| status.state.is_terminal());
        if !ends && let Some((row, payload, _)) = self.next_with(&view.row, &delta)? {
            return self.append(&view.row, row, payload, Related::default(), None);
        }
        let mut task = loaded(view)?.clone();
        match edit {
            Edit::Status(status) => task.status = status.clone(),
            Edit::Artifact(artifact) => {
                task.artifacts.get_or_insert_default().push(artifact.clone())
            }
            Edit::Message(message) => task.history.get_or_insert_default().push(message.clone()),
        }
        self.rewrite(Some(view), Arc::new(task))
    }

    /// Writes the whole task, which folds any pending changes into it.
    pub(super) fn rewrite(self, view: Option<&TaskView>, task: Arc<Task>) -> Planned {
        let before = view.map(|view| &view.row);
        let (mut row, body, snapshot) = self.next_whole(before, task)?;
        check_size(before, &row, self.rules.max_task_bytes)?;
        let mut related = self.relabeling(before, &snapshot.task);
        if let Some(old) = view.and_then(|view| view.snapshot.as_ref()) {
            related.labels.take_if(|new| *new == labels(old.task.metadata.as_ref()));
        }
        let Some(before) = before.cloned() else {
            row.events_from = self.write.keep_events.then_some(row.version + 1);
            return Ok(Plan::applying(Mutation::Insert { row, body, related }, Some(snapshot)));
        };
        let log = if self.keeps_event(&mut row) {
            row.keep_folded_changes(self.write.now);
            Log::Extend([self.change(&row, Payload::default(), Some(&snapshot.task))?].into())
        } else if before.version > before.folded_version {
            Log::Drop { through: row.version }
        } else {
            Log::Empty
        };
        let content = Content::Fold { body: Arc::new(body), log };
        Ok(Plan::applying(Mutation::Update { before, row, content, related }, Some(snapshot)))
    }

    pub(super) fn restore(self, view: Option<&TaskView>, restore: &Restore) -> Planned {
        let task =
            match view.filter(|_| restore.provenance.as_ref().is_some_and(|it| it.is_excerpt)) {
                Some(view) => Arc::new(completed(&restore.task, loaded(view)?)),
                None => restore.task.clone(),
            };
        let before = view.map(|view| &view.row);
        let (mut row, body, snapshot) = self.next_whole(before, task)?;
        check_size(None, &row, restore.max_task_bytes)?;
        let (mut related, now) = (self.relabeling(before, &restore.task), self.write.now);
        if let Some(given) = restore.provenance.as_ref().filter(|given| given.is_partial) {
            given.fill_in(&mut row);
        } else if let Some(given) = &restore.provenance {
            let owners = row.owner.as_ref().zip(given.owner.as_ref());
            let keeps_push = given.lacks_push_configs && owners.is_none_or(|(old, new)| old == new);
            row.owner.clone_from(&given.owner);
            // Receivers drop events that are not above the last version they took, so a version
            // never goes back. It stays only where the task is restored to what it is.
            let is_unchanged = before.is_some_and(|it| {
                (given.version, given.updated_at, row.size)
                    == (Some(it.version), Some(it.updated_at), it.size)
            });
            row.version = given.version.unwrap_or(0).max(row.version - i64::from(is_unchanged));
            (row.folded_version, row.listed_version) = (row.version, row.version);
            row.created_at = given.created_at.unwrap_or(now);
            row.updated_at = given.updated_at.unwrap_or(now);
            row.ended_at = Some(given.ended_at.unwrap_or(now));
            let sets_push = !keeps_push && (before.is_some() || !restore.push.is_empty());
            related.push = sets_push.then(|| restore.push.clone());
        }
        row.ended_at = row.ended_at.filter(|_| row.state.is_terminal());
        (row.events_from, row.trim_version, row.trim_since) = (None, None, None);
        row.lease_token = None;
        related.run = before.and_then(|before| before.lease_token).map(|_| RunEdit::Delete);
        let is_whole = restore.provenance.as_ref().is_some_and(|given| !given.is_partial);
        if before.is_some_and(TaskRow::may_have_error) && (is_whole || !row.may_have_error()) {
            related.last_error = Some(None);
        }
        if let Some(given) = &restore.provenance {
            row.agent = given.agent.clone().or(row.agent).or_else(|| given.default_agent.clone());
            given.belongings.restore(&mut row, &mut related, before.is_none(), now)?;
        }
        let mutation = match before.cloned() {
            None => Mutation::Insert { row, body, related },
            Some(before) => {
                let log = Log::Drop { through: i64::MAX };
                let content = Content::Fold { body: Arc::new(body), log };
                Mutation::Update { before, row, content, related }
            }
        };
        Ok(Plan::applying(mutation, Some(snapshot)))
    }

    fn append(
        self,
        before: &TaskRow,
        mut row: TaskRow,
        payload: Payload,
        related: Related,
        snapshot: Option<Snapshot>,
    ) -> Planned {
        check_size(Some(before), &row, self.rules.max_task_bytes)?;
        // A copy of a large task for each small change would be quadratic. Readers that find no
        // events up to here read the task instead.
        let is_whole = matches!(self.write.op, Op::Put(_) | Op::Update(..) | Op::Modify(..));
        let skips_event = is_whole && row.size > SNAPSHOT_EVENT_BYTES;
        let keeps_event = self.keeps_event(&mut row);
        if keeps_event && skips_event {
            row.events_from = Some(row.version + 1);
        }
        let change = match keeps_event && !skips_event {
            true => self.change(&row, payload, snapshot.as_ref().map(|it| &*it.task))?,
            false => {
                ChangeRow { version: row.version, write_id: row.write_id, payload, event: None }
            }
        };
        let (before, content) = (before.clone(), Content::Append([change].into()));
        Ok(Plan::applying(Mutation::Update { before, row, content, related }, snapshot))
    }

    fn next(self, before: Option<&TaskRow>) -> TaskRow {
        let write = self.write;
        let mut row = before.cloned().unwrap_or_else(|| TaskRow {
            id: write.id.clone(),
            owner: write.scope.owner.name().map(String::from),
            agent: write.scope.agent.name().map(String::from),
            created_at: write.now,
            shard: self.rules.shard,
            ..TaskRow::default()
        });
        row.revision = self.revision;
        row.next_version(write.write_id, write.now);
        row
    }

    /// The row after `delta`, the delta's JSON and its weight. `None` if it is time to fold.
    fn next_with(
        self,
        before: &TaskRow,
        delta: &Delta<'_>,
    ) -> Result<Option<(TaskRow, Payload, usize)>> {
        let (encoded, mut row) = (delta.encode(before)?, self.next(Some(before)));
        row.add_change(delta, &encoded);
        Ok((!row.is_due_to_fold()).then_some((row, encoded.payload, encoded.weight)))
    }

    fn next_whole(
        self,
        before: Option<&TaskRow>,
        task: Arc<Task>,
    ) -> Result<(TaskRow, Payload, Snapshot)> {
        let (body, mut row) = (Body::encode(&task)?, self.next(before));
        row.set_body(&task, &body);
        Ok((row, body.payload, Snapshot { task, weight: body.weight }))
    }

    fn relabeling(self, before: Option<&TaskRow>, task: &Task) -> Related {
        let labels = labels(task.metadata.as_ref());
        let labels = (before.is_some() || !labels.is_empty()).then_some(labels);
        Related { labels, ..Related::default() }
    }

    /// Whether this version keeps an event. Once one has, all later ones do.
    fn keeps_event(self, row: &mut TaskRow) -> bool {
        if self.write.keep_events {
            row.events_from.get_or_insert(row.version);
        }
        row.events_from.is_some()
    }

    fn change(self, row: &TaskRow, payload: Payload, task: Option<&Task>) -> Result<ChangeRow> {
        let event = self.event(row, task)?;
        Ok(ChangeRow { version: row.version, write_id: row.write_id, payload, event })
    }

    fn event(self, row: &TaskRow, task: Option<&Task>) -> Result<Option<String>> {
        let status_event = |status| status_update(&row.id, &row.context_id, status);
        let event = match &self.write.op {
            Op::Edit(edit) => match &**edit {
                Edit::Status(status) => Some(status_event(status)),
                Edit::Artifact(artifact) => {
                    Some(StreamResponse::ArtifactUpdate(TaskArtifactUpdateEvent {
                        task_id: row.id.clone(),
                        context_id: row.context_id.clone(),
                        artifact: artifact.clone(),
                        append: None,
                        last_chunk: None,
                        metadata: None,
                    }))
                }
                Edit::Message(_) => None,
            },
            Op::Accept(_) => None,
            Op::Cancel(_) | Op::Fail { .. } => task.map(|task| status_event(&task.status)),
            _ => task.cloned().map(StreamResponse::Task),
        };
        event.as_ref().map(to_json).transpose()
    }
}
