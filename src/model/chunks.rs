//! Applying chunks to a task's artifacts. A run does it as they come, and a reader does it again.

use std::collections::HashMap;

use a2a::{Artifact, Task};

/// Where the first artifact with each id is.
pub(super) struct ArtifactIndex(HashMap<String, usize>);

impl ArtifactIndex {
    pub fn of(task: &Task) -> Self {
        let artifacts = task.artifacts.as_deref().unwrap_or_default().iter().enumerate();
        Self(artifacts.rev().map(|(at, artifact)| (artifact.artifact_id.clone(), at)).collect())
    }

    pub fn find(&self, id: &str) -> Option<usize> {
        self.0.get(id).copied()
    }

    /// `None` if the chunk is appended to an artifact that does not exist.
    pub fn apply(&mut self, task: &mut Task, chunk: Artifact, append: bool) -> Option<()> {
        let Some(at) = self.find(&chunk.artifact_id) else {
            return (!append).then(|| {
                let artifacts = task.artifacts.get_or_insert_default();
                self.0.insert(chunk.artifact_id.clone(), artifacts.len());
                artifacts.push(chunk);
            });
        };
        let old = task.artifacts.as_mut()?.get_mut(at)?;
        if append {
            old.parts.extend(chunk.parts);
            if let Some(metadata) = chunk.metadata {
                old.metadata.get_or_insert_default().extend(metadata);
            }
        } else {
            *old = chunk;
        }
        Some(())
    }
}
