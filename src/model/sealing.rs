//! Which of a write's texts are sealed, and the place that each is bound to.

use std::fmt;
use std::sync::Arc;

use super::mutation::{Content, Log, Mutation, Related};
use super::packed::is_count;
use super::receipt::ReceiptEdit;
use super::row::{ChangeRow, Payload};
use super::run::{CheckpointEdit, RunEdit};
use super::signal::{SignalEdit, SignalRow};
use crate::error::Result;

/// Where a text is stored. A sealed one opens only there, so it cannot be moved to another task or row.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub task_id: &'a str,
    pub row: RowName<'a>,
    pub column: &'a str,
}

/// One of a task's rows.
#[derive(Clone, Copy)]
pub(crate) enum RowName<'a> {
    /// The task's last error counts as part of it.
    Body,
    Change(i64),
    Job,
    /// By its key, as is a receipt.
    Signal(&'a str),
    Receipt(&'a str),
    /// The task's line in a backup.
    Backup,
}

impl<'a> RowName<'a> {
    pub fn place(self, task_id: &'a str, column: &'a str) -> Place<'a> {
        Place { task_id, row: self, column }
    }
}

/// This text is part of the stored format. An id holds no NUL, so no two places share it.
impl fmt::Display for Place<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The database itself moves a checkpoint to the other column, when a new turn opens.
        let column = if self.column == "previous_checkpoint" { "checkpoint" } else { self.column };
        write!(formatter, "a2a-task-1\0{}\0{column}\0", self.task_id)?;
        match self.row {
            RowName::Body => write!(formatter, "body"),
            RowName::Change(version) => write!(formatter, "change {version}"),
            RowName::Job => write!(formatter, "job"),
            RowName::Signal(key) => write!(formatter, "signal {key}"),
            RowName::Receipt(key) => write!(formatter, "receipt {key}"),
            RowName::Backup => write!(formatter, "backup"),
        }
    }
}

/// Whether a column's value is task text, and not one of the two marks that the database must read.
pub(crate) fn is_text(column: &str, value: &str) -> bool {
    match column {
        "history" => value != Payload::UNCHANGED,
        "artifact_edits" => !is_count(value),
        _ => true,
    }
}

/// Replaces one task's texts with what `seal` makes of them.
///
/// The structs are taken apart field by field, so that a new field cannot be overlooked.
pub(crate) struct Sealer<'a, F> {
    pub task_id: &'a str,
    pub seal: F,
}

impl<F: FnMut(Place<'_>, &str) -> Result<String>> Sealer<'_, F> {
    /// All but its labels, which are hashed, and its push configs and headers, which come sealed.
    pub fn mutation(&mut self, mutation: &mut Mutation) -> Result<()> {
        match mutation {
            Mutation::Insert { row: _, body, related } => {
                *body = self.payload(RowName::Body, body)?;
                self.related(related)
            }
            Mutation::Update { before: _, row: _, content, related } => {
                self.content(content)?;
                self.related(related)
            }
            Mutation::Delete { .. } => Ok(()),
        }
    }

    fn sealed(&mut self, row: RowName<'_>, column: &str, text: &str) -> Result<String> {
        match is_text(column, text) {
            true => (self.seal)(row.place(self.task_id, column), text),
            false => Ok(text.to_owned()),
        }
    }

    fn replace<'t>(
        &mut self,
        row: RowName<'_>,
        columns: impl IntoIterator<Item = (&'t str, Option<&'t mut String>)>,
    ) -> Result<()> {
        for (column, text) in columns {
            if let Some(text) = text {
                *text = self.sealed(row, column, text)?;
            }
        }
        Ok(())
    }

    fn payload(&mut self, row: RowName<'_>, plain: &Payload) -> Result<Payload> {
        let Payload { status, metadata, history, artifacts, artifact_edits } = plain;
        let mut sealed = |column, text: &Option<String>| {
            text.as_ref().map(|text| self.sealed(row, column, text)).transpose()
        };
        Ok(Payload {
            status: sealed("status", status)?,
            metadata: sealed("metadata", metadata)?,
            history: sealed("history", history)?,
            artifacts: sealed("artifacts", artifacts)?,
            artifact_edits: sealed("artifact_edits", artifact_edits)?,
        })
    }

    fn content(&mut self, content: &mut Content) -> Result<()> {
        if let Content::Fold { body, .. } = content {
            *body = Arc::new(self.payload(RowName::Body, body)?);
        }
        if let Content::Append(changes) | Content::Fold { log: Log::Extend(changes), .. } = content
        {
            *changes = changes.iter().map(|change| self.change(change)).collect::<Result<_>>()?;
        }
        Ok(())
    }

    fn change(&mut self, plain: &ChangeRow) -> Result<ChangeRow> {
        let ChangeRow { version, write_id, ref payload, ref event } = *plain;
        let row = RowName::Change(version);
        let event = event.as_ref().map(|event| self.sealed(row, "event", event)).transpose()?;
        Ok(ChangeRow { version, write_id, payload: self.payload(row, payload)?, event })
    }

    fn related(&mut self, related: &mut Related) -> Result<()> {
        let Related {
            run,
            receipt,
            signal,
            restored,
            last_error,
            labels: _,
            push: _,
            deliveries: _,
            follows_agent: _,
            timeline: _,
        } = related;
        self.replace(
            RowName::Body,
            [("last_error", last_error.as_mut().and_then(Option::as_mut))],
        )?;
        let signals = match signal {
            Some(SignalEdit::Add { row, .. }) => std::slice::from_mut(row),
            Some(SignalEdit::Replace { rows }) => rows,
            Some(SignalEdit::Consume) | None => &mut [],
        };
        for SignalRow { key, payload, .. } in signals {
            self.replace(RowName::Signal(key), [("payload", payload.as_mut())])?;
        }
        // A plain hash of a message would confirm a guess at its words.
        let new_receipt = match receipt {
            Some(ReceiptEdit::Put { receipt, .. }) => Some((&receipt.key, &mut receipt.content)),
            _ => None,
        };
        let restored = restored.iter_mut().flat_map(|restored| &mut restored.receipts);
        for (key, content) in restored.map(|it| (&it.key, &mut it.content)).chain(new_receipt) {
            self.replace(RowName::Receipt(key), [("content", Some(content))])?;
        }
        run.as_mut().map_or(Ok(()), |edit| self.replace(RowName::Job, job_texts(edit)))
    }
}

fn job_texts(edit: &mut RunEdit) -> Vec<(&'static str, Option<&mut String>)> {
    let (row, mut texts) = match edit {
        RunEdit::Put { row, stored_request: Some(it) } => {
            (row, vec![("request", Some(&mut it.request)), ("prior", it.prior.as_mut())])
        }
        RunEdit::Put { row, stored_request: None } => (row, Vec::new()),
        RunEdit::Update { row, checkpoint, request } => {
            let checkpoint = checkpoint.as_mut().map(|edit| match edit {
                CheckpointEdit::Move { checkpoint, .. } => ("checkpoint", checkpoint.as_mut()),
                CheckpointEdit::Keep { checkpoint_task: task } => ("checkpoint_task", Some(task)),
            });
            (row, checkpoint.into_iter().chain([("request", request.as_mut())]).collect())
        }
        RunEdit::Restore(job) => (
            &mut job.row,
            vec![
                ("request", job.request.as_mut()),
                ("prior", job.prior.as_mut()),
                ("checkpoint", job.checkpoint.as_mut()),
                ("previous_checkpoint", job.previous_checkpoint.as_mut()),
                ("checkpoint_task", job.checkpoint_task.as_mut()),
                ("cancel", job.cancel.as_mut()),
            ],
        ),
        RunEdit::Close { cancel, .. } => return vec![("cancel", cancel.as_mut())],
        RunEdit::Delete => return Vec::new(),
    };
    texts.push(("last_error", row.last_error.as_mut()));
    texts
}
