//! The edits of a job in one shape, which both databases bind.

use crate::model::run::{CheckpointEdit, RunEdit, RunRow, StoredRequest};

/// What an edit writes to a job. Its statement reads only the fields that it needs.
#[derive(Default)]
pub(in crate::db) struct JobFields<'a> {
    pub row: RunRow,
    #[cfg_attr(not(feature = "postgres"), allow(dead_code))]
    pub is_restored: bool,
    pub deadline_ms: Option<i64>,
    pub checkpoint_version: Option<i64>,
    pub key_id: Option<&'a str>,
    pub request: Option<&'a str>,
    pub headers: Option<&'a str>,
    pub prior: Option<&'a str>,
    pub checkpoint: Option<&'a str>,
    pub previous_checkpoint: Option<&'a str>,
    pub checkpoint_task: Option<&'a str>,
    pub cancel: Option<&'a str>,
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
}
