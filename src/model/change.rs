//! Applying a task's pending change rows to its body, as every read does.

use a2a::{Artifact, Message, StreamResponse, Task, TaskStatus};
use serde::{Deserialize, Deserializer};

use super::chunks::ArtifactIndex;
use super::delta::ArtifactEdit;
use super::packed::PackedEvents;
use super::row::Metadata;

/// A change row as it is read back: an array of these fields, in this order.
#[derive(Deserialize)]
pub(crate) struct Change {
    version: i64,
    status: Option<TaskStatus>,
    metadata: Option<Metadata>,
    messages: Option<Vec<Message>>,
    artifacts: Option<Vec<Artifact>>,
    edits: Option<Vec<ArtifactEdit<'static>>>,
    /// How many versions a shared row stands for.
    #[serde(default)]
    versions: Option<i64>,
    /// Its chunks, unless the read leaves artifacts out.
    #[serde(default, deserialize_with = "not_null")]
    chunks: Option<PackedEvents>,
}

fn not_null<'de, D: Deserializer<'de>>(json: D) -> Result<Option<PackedEvents>, D::Error> {
    PackedEvents::deserialize(json).map(Some)
}

/// The changes must stand for exactly `versions`. The error says what is damaged.
pub(crate) fn apply_changes(
    task: &mut Task,
    mut changes: Vec<Change>,
    versions: i64,
) -> Result<(), String> {
    let found = changes.iter().map(|it| it.versions.unwrap_or(1)).fold(0, i64::saturating_add);
    if found != versions {
        return Err(format!("it has {found} of its {versions} pending changes"));
    }
    changes.sort_unstable_by_key(|change| change.version);
    let mut index = None;
    for change in changes {
        let version = change.version;
        let applied = change.apply(task, &mut index);
        applied.ok_or_else(|| format!("its change to version {version} does not fit it"))?;
    }
    Ok(())
}

impl Change {
    /// `None` if it edits an artifact or a part that the task does not have.
    fn apply(self, task: &mut Task, index: &mut Option<ArtifactIndex>) -> Option<()> {
        if let Some(status) = self.status {
            task.status = status;
        }
        if self.metadata.is_some() {
            task.metadata = self.metadata;
        }
        if let Some(messages) = self.messages {
            task.history.get_or_insert_default().extend(messages);
        }
        index.take_if(|_| self.edits.is_some() || self.artifacts.is_some());
        for edit in self.edits.into_iter().flatten() {
            edit.apply(task.artifacts.as_mut()?)?;
        }
        if let Some(artifacts) = self.artifacts {
            task.artifacts.get_or_insert_default().extend(artifacts);
        }
        let Some(chunks) = self.chunks else {
            return Some(());
        };
        let index = index.get_or_insert_with(|| ArtifactIndex::of(task));
        chunks.unpack(self.versions?, "", "")?.into_iter().try_for_each(|event| match event? {
            StreamResponse::ArtifactUpdate(chunk) => {
                index.apply(task, chunk.artifact, chunk.append == Some(true))
            }
            _ => None,
        })
    }
}
