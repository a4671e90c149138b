//! The difference between two snapshots of a task.

use std::borrow::Cow;

use a2a::{Artifact, Message, Part, Task, TaskStatus};
use serde::{Deserialize, Serialize};

use super::body::{json_size, key_size, to_json};
use super::equal::{Same, common_prefix, same_header};
use super::limits::Inspection;
use super::row::Metadata;
use super::row::{Payload, TaskRow};
use crate::error::Result;

/// What one write changes, borrowed from its input.
#[derive(Default)]
pub(crate) struct Delta<'a> {
    pub status: Option<&'a TaskStatus>,
    pub metadata: Option<&'a Metadata>,
    pub messages: &'a [Message],
    pub artifacts: &'a [Artifact],
    edits: Vec<ArtifactEdit<'a>>,
    /// What `metadata` and `edits` overwrite, which the task's size loses.
    old_metadata: Option<&'a Metadata>,
    old_artifacts: &'a [Artifact],
}

/// Keeps the first `keep` parts of an artifact and puts `parts` after them.
#[derive(Serialize, Deserialize)]
pub(crate) struct ArtifactEdit<'a> {
    index: usize,
    keep: usize,
    parts: Cow<'a, [Part]>,
    /// The artifact's other fields, if any of them changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    header: Option<Artifact>,
}

/// A delta, checked and encoded.
pub(crate) struct EncodedDelta {
    pub payload: Payload,
    /// How much the task's JSON grows.
    pub growth: i64,
    pub weight: usize,
}

impl<'a> Delta<'a> {
    /// `None` if `new` does more than a delta can say, such as editing or dropping a message.
    pub fn between(old: &'a Task, new: &'a Task) -> Option<Self> {
        let Task { id: _, context_id, status, artifacts, history, metadata } = new;
        let (kept_messages, messages) = split_appended(&old.history, history)?;
        let (kept_artifacts, artifacts) = split_appended(&old.artifacts, artifacts)?;
        if *context_id != old.context_id
            || !old.history.as_deref().unwrap_or_default().same(kept_messages)
            || (metadata.is_none() && old.metadata.is_some())
        {
            return None;
        }
        let old_artifacts = old.artifacts.as_deref().unwrap_or_default();
        let pairs = old_artifacts.iter().zip(kept_artifacts).enumerate();
        Some(Self {
            status: (!old.status.same(status)).then_some(status),
            metadata: metadata.as_ref().filter(|_| !old.metadata.same(metadata)),
            messages,
            artifacts,
            edits: pairs
                .filter_map(|(index, (old, new))| ArtifactEdit::between(index, old, new))
                .collect(),
            old_metadata: old.metadata.as_ref(),
            old_artifacts,
        })
    }

    pub fn adding(artifact: &'a Artifact) -> Self {
        Self { artifacts: std::slice::from_ref(artifact), ..Self::default() }
    }

    pub fn replacing(old_artifacts: &'a [Artifact], index: usize, new: &'a Artifact) -> Self {
        let edits = Vec::from_iter(ArtifactEdit::between(index, &old_artifacts[index], new));
        Self { edits, old_artifacts, ..Self::default() }
    }

    /// Appends the chunk's parts to an artifact, and merges the chunk's metadata into its own.
    pub fn extending(old_artifacts: &'a [Artifact], index: usize, chunk: &'a Artifact) -> Self {
        let old = &old_artifacts[index];
        let header = chunk.metadata.clone().map(|metadata| {
            let mut header = header_of(old);
            header.metadata.get_or_insert_default().extend(metadata);
            header
        });
        let header = header.filter(|header| !same_header(old, header));
        let parts = Cow::Borrowed(chunk.parts.as_slice());
        let edits = vec![ArtifactEdit { index, keep: old.parts.len(), parts, header }];
        Self { edits, old_artifacts, ..Self::default() }
    }

    /// Whether a list without artifacts would see this change.
    pub fn is_listed(&self) -> bool {
        self.status.is_some() || self.metadata.is_some() || !self.messages.is_empty()
    }

    pub fn encode(&self, before: &TaskRow) -> Result<EncodedDelta> {
        let weight = self.inspect()?;
        let payload = Payload {
            status: self.status.map(to_json).transpose()?,
            metadata: self.metadata.map(to_json).transpose()?,
            history: list_to_json(self.messages)?,
            artifacts: list_to_json(self.artifacts)?,
            artifact_edits: list_to_json(&self.edits)?,
        };
        let size = |list: &Option<String>| list.as_ref().map(|list| list.len() as i64);
        let mut growth = appended_size("history", size(&payload.history), before.message_count)
            + self.artifact_growth(size(&payload.artifacts), before)?;
        if let Some(status) = &payload.status {
            growth += status.len() as i64 - before.status_size;
        }
        if let Some(metadata) = &payload.metadata {
            let old = self.old_metadata.map_or(Ok(-key_size("metadata")), json_size)?;
            growth += metadata.len() as i64 - old;
        }
        Ok(EncodedDelta { payload, growth, weight })
    }

    /// How much a chunk makes the task's JSON grow. Its event is what is stored, so it is not encoded.
    pub fn chunk_growth(&self, before: &TaskRow) -> Result<i64> {
        let added = (!self.artifacts.is_empty()).then(|| json_size(self.artifacts));
        self.artifact_growth(added.transpose()?, before)
    }

    /// `added` is the size of the new artifacts as a JSON array.
    fn artifact_growth(&self, added: Option<i64>, before: &TaskRow) -> Result<i64> {
        let edited = self.edits.iter().map(|edit| edit.growth(&self.old_artifacts[edit.index]));
        Ok(appended_size("artifacts", added, before.artifact_count)
            + edited.sum::<Result<i64>>()?)
    }

    fn inspect(&self) -> Result<usize> {
        let mut inspection = Inspection::default();
        self.status.iter().try_for_each(|status| inspection.status(status))?;
        inspection.task_metadata(self.metadata)?;
        inspection.history(self.messages)?;
        let headers = self.edits.iter().filter_map(|edit| edit.header.as_ref());
        headers.chain(self.artifacts).try_for_each(|artifact| inspection.artifact(artifact))?;
        self.edits.iter().try_for_each(|edit| inspection.artifact_parts(&edit.parts))?;
        Ok(inspection.weight)
    }
}

/// Splits `new` at the length of `old`, unless it is shorter or has only turned from absent to empty.
fn split_appended<'a, T>(
    old: &Option<Vec<T>>,
    new: &'a Option<Vec<T>>,
) -> Option<(&'a [T], &'a [T])> {
    match (old, new) {
        (None, None) => Some((&[], &[])),
        (None, Some(new)) if !new.is_empty() => Some((&[], new)),
        (Some(old), Some(new)) => new.split_at_checked(old.len()),
        _ => None,
    }
}

fn list_to_json<T: Serialize>(items: &[T]) -> Result<Option<String>> {
    (!items.is_empty()).then(|| to_json(items)).transpose()
}

/// What appending a JSON array of this `size` adds to a field that has `count` items.
fn appended_size(field: &str, size: Option<i64>, count: Option<i64>) -> i64 {
    let Some(size) = size else {
        return 0;
    };
    match count {
        None => size + key_size(field),
        Some(0) => size - 2,
        Some(_) => size - 1,
    }
}

impl<'a> ArtifactEdit<'a> {
    fn between(index: usize, old: &Artifact, new: &'a Artifact) -> Option<Self> {
        let keep = common_prefix(&old.parts, &new.parts);
        let header = (!same_header(old, new)).then(|| header_of(new));
        let changed = header.is_some() || keep < old.parts.len().max(new.parts.len());
        changed.then(|| Self { index, keep, parts: Cow::Borrowed(&new.parts[keep..]), header })
    }

    fn growth(&self, old: &Artifact) -> Result<i64> {
        // A run of parts is its array without the brackets, and a comma if others come before it.
        let run_size = |parts: &[Part]| -> Result<i64> {
            Ok(json_size(parts)? - 2 + i64::from(self.keep > 0 && !parts.is_empty()))
        };
        let header = match &self.header {
            Some(header) => json_size(header)? - json_size(&header_of(old))?,
            None => 0,
        };
        Ok(header + run_size(&self.parts)? - run_size(&old.parts[self.keep..])?)
    }

    pub(super) fn apply(self, artifacts: &mut [Artifact]) -> Option<()> {
        let artifact = artifacts.get_mut(self.index).filter(|it| it.parts.len() >= self.keep)?;
        let mut parts = std::mem::take(&mut artifact.parts);
        parts.truncate(self.keep);
        parts.extend(self.parts.into_owned());
        if let Some(header) = self.header {
            *artifact = header;
        }
        artifact.parts = parts;
        Some(())
    }
}

pub(super) fn header_of(artifact: &Artifact) -> Artifact {
    Artifact {
        artifact_id: artifact.artifact_id.clone(),
        name: artifact.name.clone(),
        description: artifact.description.clone(),
        parts: Vec::new(),
        metadata: artifact.metadata.clone(),
        extensions: artifact.extensions.clone(),
    }
}
