//! A task as hashes of its pieces: enough to tell what has changed, without keeping its text.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};
use std::mem::discriminant;

use a2a::{Artifact, Message, Part, PartContent, Task, TaskStatus};
use foldhash::quality::FixedState;

use super::row::Metadata;

/// The hashes of one item of a list.
#[derive(Debug, Clone, Copy, PartialEq, Hash)]
pub(super) struct Mark {
    /// Of its id or its key, which stays when the item is changed.
    pub name: u64,
    pub content: u64,
}

/// The *pieces* of a task are its context, its status, each metadata entry, each message, each
/// artifact's header, and each part and metadata entry of an artifact.
#[derive(Debug, Hash)]
pub(crate) struct Outline {
    pub(super) context: u64,
    pub(super) status: u64,
    /// In the order of [`sorted`].
    pub(super) metadata: Vec<Mark>,
    pub(super) history: Vec<Mark>,
    pub(super) artifacts: Vec<ArtifactOutline>,
    /// About how much memory it takes.
    pub weight: usize,
}

#[derive(Debug, Hash)]
pub(super) struct ArtifactOutline {
    pub mark: Mark,
    pub header: u64,
    pub metadata: Vec<Mark>,
    pub parts: Vec<u64>,
}

impl Outline {
    pub fn of(task: &Task) -> Self {
        let Task { id: _, context_id, status, artifacts, history, metadata } = task;
        let message = |it: &Message| Mark { name: hash(&it.message_id), content: of_message(it) };
        let metadata = of_entries(0, metadata);
        let history = Vec::from_iter(history.as_deref().unwrap_or_default().iter().map(message));
        let artifacts = artifacts.as_deref().unwrap_or_default().iter().map(of_artifact);
        let artifacts = Vec::from_iter(artifacts);
        let weight = size_of::<Self>()
            + size_of_val(&*metadata)
            + size_of_val(&*history)
            + size_of_val(&*artifacts)
            + artifacts
                .iter()
                .map(|it| size_of_val(&*it.parts) + size_of_val(&*it.metadata))
                .sum::<usize>();
        let (context, status) = (hash(context_id), of_status(status));
        Self { context, status, metadata, history, artifacts, weight }
    }

    /// One hash for the whole task.
    pub fn digest(&self) -> u64 {
        hash(self)
    }

    fn pieces(&self) -> impl Iterator<Item = u64> {
        let entries = self.artifacts.iter().flat_map(|it| &it.metadata).chain(&self.metadata);
        let items = entries.chain(&self.history).map(|mark| mark.content);
        let artifacts = self.artifacts.iter().flat_map(|it| it.parts.iter().chain([&it.header]));
        [self.context, self.status].into_iter().chain(items).chain(artifacts.copied())
    }
}

/// How many more of each piece a task has after some changes than before them.
#[derive(Debug, Clone, Default)]
pub(crate) struct Difference(HashMap<u64, i32, FixedState>);

impl Difference {
    pub fn between(before: &Outline, after: &Outline) -> Self {
        let mut difference = Self::default();
        difference.add(before.pieces().map(|it| (it, -1)).chain(after.pieces().map(|it| (it, 1))));
        difference
    }

    /// Takes in changes that came later.
    pub fn extend(&mut self, later: &Self) {
        self.add(later.0.iter().map(|(piece, count)| (*piece, *count)));
    }

    fn add(&mut self, counts: impl Iterator<Item = (u64, i32)>) {
        counts.for_each(|(piece, count)| *self.0.entry(piece).or_default() += count);
        self.0.retain(|_, count| *count != 0);
        self.0.shrink_to_fit();
    }

    pub fn adds(&self, piece: u64) -> bool {
        self.0.get(&piece).is_some_and(|count| *count > 0)
    }

    pub fn adds_any(&self) -> bool {
        self.0.values().any(|count| *count > 0)
    }

    pub fn removes(&self, piece: u64) -> bool {
        self.0.get(&piece).is_some_and(|count| *count < 0)
    }

    /// How many pieces it adds or removes.
    pub fn size(&self) -> usize {
        self.0.values().map(|count| count.unsigned_abs() as usize).sum()
    }

    pub fn weight(&self) -> usize {
        self.0.capacity() * size_of::<(u64, i32)>()
    }
}

/// A map's entries in the order of their keys.
pub(super) fn sorted(metadata: &Option<Metadata>) -> Vec<(&String, &serde_json::Value)> {
    let mut entries = Vec::from_iter(metadata.iter().flatten());
    entries.sort_unstable_by_key(|(key, _)| *key);
    entries
}

pub(crate) fn hash(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}

// Each struct is taken apart in full, so that a field the SDK adds cannot be left out.

fn of_status(TaskStatus { state, message, timestamp }: &TaskStatus) -> u64 {
    hash((discriminant(state), message.as_ref().map(of_message), timestamp))
}

fn of_message(message: &Message) -> u64 {
    let Message {
        message_id,
        context_id,
        task_id,
        role,
        parts,
        metadata,
        extensions,
        reference_task_ids,
    } = message;
    let ids = hash((message_id, context_id, task_id, extensions, reference_task_ids));
    parts.iter().fold(hash((ids, discriminant(role), of_metadata(metadata))), of_part)
}

fn of_artifact(artifact: &Artifact) -> ArtifactOutline {
    let Artifact { artifact_id, name, description, parts, metadata, extensions } = artifact;
    let id = hash(artifact_id);
    let (header, metadata) = (hash((id, name, description, extensions)), of_entries(id, metadata));
    let parts = Vec::from_iter(parts.iter().map(|part| of_part(id, part)));
    let mark = Mark { name: id, content: hash((header, &metadata, &parts)) };
    ArtifactOutline { mark, header, metadata, parts }
}

fn of_entries(within: u64, metadata: &Option<Metadata>) -> Vec<Mark> {
    let entry = |(key, value)| Mark { name: hash(key), content: hash((within, key, value)) };
    sorted(metadata).into_iter().map(entry).collect()
}

/// `within` keeps equal parts of two artifacts apart.
fn of_part(within: u64, Part { content, filename, media_type, metadata }: &Part) -> u64 {
    let content = match content {
        PartContent::Text(text) => hash((within, 0u8, text)),
        PartContent::Raw(bytes) => hash((within, 1u8, bytes)),
        PartContent::Url(url) => hash((within, 2u8, url)),
        PartContent::Data(data) => hash((within, 3u8, data)),
    };
    match (filename, media_type, metadata) {
        (None, None, None) => content,
        _ => hash((content, filename, media_type, of_metadata(metadata))),
    }
}

fn of_metadata(metadata: &Option<Metadata>) -> Option<u64> {
    Some(metadata.as_ref()?.iter().map(hash).fold(0, u64::wrapping_add))
}
