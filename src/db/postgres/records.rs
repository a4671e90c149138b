//! Rows as values of the composite types that `a2a_apply_v3` takes. Their fields are in those types' order.

use std::fmt::Write;

use crate::model::row::TaskRow;
use crate::model::run::{CheckpointEdit, RunEdit, RunRow, StoredRequest};
use crate::model::state::state_name;

/// A composite value in Postgres's text form, which it reads far faster than JSON.
pub(super) fn record(texts: &[Option<&str>], numbers: &[Option<i64>]) -> String {
    let mut record = String::with_capacity(64 + 16 * (texts.len() + numbers.len()));
    record.push('(');
    for text in texts {
        if let Some(text) = text {
            record.push('"');
            for c in text.chars() {
                if matches!(c, '"' | '\\') {
                    record.push('\\');
                }
                record.push(c);
            }
            record.push('"');
        }
        record.push(',');
    }
    for number in numbers {
        if let Some(number) = number {
            let _ = write!(record, "{number}");
        }
        record.push(',');
    }
    record.pop();
    record + ")"
}

pub(super) fn task_record(row: &TaskRow, before: Option<&TaskRow>) -> String {
    let (owner, agent, state) =
        (row.owner.as_deref(), row.agent.as_deref(), state_name(&row.state));
    record(
        &[Some(&row.id), owner, agent, Some(&row.context_id), Some(state), Some(&row.status_time)],
        &[
            Some(row.version),
            Some(row.write_id),
            Some(row.revision),
            Some(row.created_at),
            Some(row.updated_at),
            row.ended_at,
            Some(row.size),
            Some(row.status_size),
            row.message_count,
            row.artifact_count,
            Some(row.folded_version),
            Some(row.listed_version),
            Some(row.pending_size),
            row.events_from,
            row.trim_version,
            row.trim_since,
            Some(row.shard),
            row.lease_token,
            before.map(|before| before.revision),
        ],
    )
}

/// What an edit writes to a job. Its statement reads only the fields that it needs.
#[derive(Default)]
pub(super) struct JobFields<'a> {
    row: RunRow,
    is_restored: bool,
    deadline_ms: Option<i64>,
    checkpoint_version: Option<i64>,
    key_id: Option<&'a str>,
    request: Option<&'a str>,
    headers: Option<&'a str>,
    prior: Option<&'a str>,
    checkpoint: Option<&'a str>,
    previous_checkpoint: Option<&'a str>,
    checkpoint_task: Option<&'a str>,
    cancel: Option<&'a str>,
}

impl<'a> JobFields<'a> {
    pub fn of(edit: &'a RunEdit) -> Self {
        let row = edit.row().cloned().unwrap_or_default();
        let fields = Self { row, request: edit.request(), ..Self::default() };
        match edit {
            RunEdit::Put { stored_request: Some(stored), .. } => {
                let StoredRequest { request: _, key_id, headers, prior, checkpoint_version } =
                    stored;
                let [key_id, headers, prior] = [key_id, headers, prior].map(Option::as_deref);
                Self { key_id, headers, prior, checkpoint_version: *checkpoint_version, ..fields }
            }
            RunEdit::Update { checkpoint: Some(edit), .. } => match edit {
                CheckpointEdit::Move { checkpoint_version, checkpoint } => Self {
                    checkpoint_version: Some(*checkpoint_version),
                    checkpoint: checkpoint.as_deref(),
                    ..fields
                },
                CheckpointEdit::Keep { checkpoint_task } => {
                    Self { checkpoint_task: Some(checkpoint_task), ..fields }
                }
            },
            RunEdit::Restore(job) => Self {
                is_restored: true,
                deadline_ms: job.deadline_ms,
                checkpoint_version: job.checkpoint_version,
                key_id: job.key_id.as_deref(),
                headers: job.headers.as_deref(),
                prior: job.prior.as_deref(),
                checkpoint: job.checkpoint.as_deref(),
                previous_checkpoint: job.previous_checkpoint.as_deref(),
                checkpoint_task: job.checkpoint_task.as_deref(),
                cancel: job.cancel.as_deref(),
                ..fields
            },
            RunEdit::Close { state, deadline_in_ms, cancel, teller } => {
                let row = RunRow {
                    state: *state,
                    deadline_in_ms: *deadline_in_ms,
                    agent: teller.as_ref().map_or(String::new(), |it| it.agent.clone()),
                    replica_id: teller.as_ref().map(|it| it.replica_id),
                    ..RunRow::default()
                };
                Self { row, cancel: cancel.as_deref(), ..fields }
            }
            RunEdit::Put { .. } | RunEdit::Update { .. } | RunEdit::Delete => fields,
        }
    }

    pub fn texts(&self) -> [Option<&'a str>; 7] {
        let Self {
            request,
            headers,
            prior,
            checkpoint,
            previous_checkpoint,
            checkpoint_task,
            cancel,
            ..
        } = *self;
        [request, headers, prior, checkpoint, previous_checkpoint, checkpoint_task, cancel]
    }

    /// Its [`Self::texts`] follow the position `at`.
    pub fn record(&self, task: &TaskRow, at: i64) -> String {
        let run = &self.row;
        record(
            &[
                Some(&task.id),
                Some(run.state.name()),
                Some(&run.agent),
                run.agent_type.as_deref(),
                Some(task.owner.as_deref().unwrap_or_default()),
                Some(&task.context_id),
                run.signal.as_deref(),
                run.last_error.as_deref(),
                self.key_id,
            ],
            &[
                run.replica_id,
                Some(run.accepted_at),
                Some(run.accepted_version),
                Some(run.attempt),
                Some(run.crashes),
                Some(run.retries),
                Some(run.has_asked.into()),
                run.deadline_in_ms,
                run.run_at_ms,
                run.delay_ms,
                Some(run.is_new_message.into()),
                Some(run.holds_context.into()),
                run.seat,
                Some(run.refused_for_ms.is_some().into()),
                Some(run.is_resumable.into()),
                Some(self.is_restored.into()),
                self.deadline_ms,
                self.checkpoint_version,
                Some(at),
            ],
        )
    }
}
