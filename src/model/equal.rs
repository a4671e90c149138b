//! Equality as stored. The SDK's own calls 0.0 and -0.0 equal, which would lose that edit.

use a2a::{Artifact, Message, Part, PartContent, TaskStatus};
use serde_json::Value;

use super::row::Metadata;

pub(super) trait Same {
    fn same(&self, other: &Self) -> bool;
}

impl<T: Same> Same for Option<T> {
    fn same(&self, other: &Self) -> bool {
        match (self, other) {
            (Some(this), Some(other)) => this.same(other),
            (this, other) => this.is_none() && other.is_none(),
        }
    }
}

impl<T: Same> Same for [T] {
    fn same(&self, other: &Self) -> bool {
        self.len() == other.len() && common_prefix(self, other) == self.len()
    }
}

pub(crate) fn starts_with(history: &[Message], start: &[Message]) -> bool {
    common_prefix(history, start) == start.len()
}

pub(super) fn common_prefix<T: Same>(old: &[T], new: &[T]) -> usize {
    old.iter().zip(new).take_while(|(old, new)| old.same(new)).count()
}

impl Same for Value {
    fn same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Number(this), Self::Number(other)) => {
                this == other && this.as_f64().map(f64::to_bits) == other.as_f64().map(f64::to_bits)
            }
            (Self::Array(this), Self::Array(other)) => this.same(other),
            (Self::Object(this), Self::Object(other)) => {
                this.len() == other.len()
                    && this.iter().all(|(key, value)| other.get(key).is_some_and(|v| value.same(v)))
            }
            _ => self == other,
        }
    }
}

impl Same for Metadata {
    fn same(&self, other: &Self) -> bool {
        self.len() == other.len()
            && self.iter().all(|(key, value)| other.get(key).is_some_and(|v| value.same(v)))
    }
}

// Each struct is taken apart in full, so that a field the SDK adds cannot go uncompared.

impl Same for Part {
    fn same(&self, other: &Self) -> bool {
        let Self { content, filename, media_type, metadata } = self;
        let same_content = match (content, &other.content) {
            (PartContent::Data(this), PartContent::Data(other)) => this.same(other),
            (this, other) => this == other,
        };
        same_content
            && (filename, media_type) == (&other.filename, &other.media_type)
            && metadata.same(&other.metadata)
    }
}

impl Same for Message {
    fn same(&self, other: &Self) -> bool {
        let Self {
            message_id,
            context_id,
            task_id,
            role,
            parts,
            metadata,
            extensions,
            reference_task_ids,
        } = self;
        (message_id, context_id, task_id) == (&other.message_id, &other.context_id, &other.task_id)
            && (role, extensions) == (&other.role, &other.extensions)
            && *reference_task_ids == other.reference_task_ids
            && parts.same(&other.parts)
            && metadata.same(&other.metadata)
    }
}

impl Same for TaskStatus {
    fn same(&self, other: &Self) -> bool {
        let Self { state, message, timestamp } = self;
        (state, timestamp) == (&other.state, &other.timestamp) && message.same(&other.message)
    }
}

/// Whether two artifacts are the same apart from their parts.
pub(super) fn same_header(this: &Artifact, other: &Artifact) -> bool {
    let Artifact { artifact_id, name, description, parts: _, metadata, extensions } = this;
    (artifact_id, name) == (&other.artifact_id, &other.name)
        && (description, extensions) == (&other.description, &other.extensions)
        && metadata.same(&other.metadata)
}
