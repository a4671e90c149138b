//! Joins chunks of one artifact into one event, where that loses nothing that they say.

use a2a::{Artifact, StreamResponse, TaskArtifactUpdateEvent};

use crate::Result;
use crate::model::body::json_size;

/// Well under the 100 KB that common web frameworks accept by default. One chunk may be larger.
const MOST_MERGED_BYTES: i64 = 64 << 10;

/// The same chunks always give the same event, which a retry relies on.
pub(super) struct MergedChunks<'a> {
    event: &'a mut TaskArtifactUpdateEvent,
    /// The size of its parts as JSON. It is measured only once a second chunk could join.
    bytes: Option<i64>,
}

impl<'a> MergedChunks<'a> {
    pub fn starting_with(event: &'a mut StreamResponse) -> Option<Self> {
        match event {
            StreamResponse::ArtifactUpdate(event) => Some(Self { event, bytes: None }),
            _ => None,
        }
    }

    /// Moves the parts of `next` in, if it can join. Returns whether it did.
    pub fn take(&mut self, next: &mut StreamResponse) -> Result<bool> {
        let StreamResponse::ArtifactUpdate(next) = next else { return Ok(false) };
        if !continues(self.event, next) {
            return Ok(false);
        }
        let bytes = self.bytes.map_or_else(|| json_size(&self.event.artifact.parts), Ok)?;
        if *self.bytes.insert(bytes + json_size(&next.artifact.parts)?) > MOST_MERGED_BYTES {
            return Ok(false);
        }
        self.event.artifact.parts.append(&mut next.artifact.parts);
        self.event.last_chunk = next.last_chunk;
        Ok(true)
    }
}

/// Whether `next` only appends parts to `first`'s artifact. A chunk that says more than `first` does,
/// such as a number in its metadata, would lose that.
fn continues(first: &TaskArtifactUpdateEvent, next: &TaskArtifactUpdateEvent) -> bool {
    fn adds_nothing<T: PartialEq>(next: &Option<T>, first: &Option<T>) -> bool {
        next.is_none() || next == first
    }
    let Artifact { artifact_id, name, description, parts: _, metadata, extensions } =
        &next.artifact;
    next.append == Some(true)
        && first.last_chunk != Some(true)
        && next.metadata == first.metadata
        && *artifact_id == first.artifact.artifact_id
        && adds_nothing(name, &first.artifact.name)
        && adds_nothing(description, &first.artifact.description)
        && adds_nothing(metadata, &first.artifact.metadata)
        && adds_nothing(extensions, &first.artifact.extensions)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// A chunk that appends the text, with `more` in its artifact or, failing that, beside it.
    fn chunk(texts: &[&str], more: &Value) -> StreamResponse {
        let parts = Vec::from_iter(texts.iter().map(|text| json!({"text": text})));
        let artifact = json!({"artifactId": "a", "parts": parts});
        let mut event =
            json!({"taskId": "t", "contextId": "c", "append": true, "artifact": artifact});
        for (key, value) in more.as_object().unwrap() {
            match key.strip_prefix("artifact.") {
                Some(key) => event["artifact"][key] = value.clone(),
                None => event[key] = value.clone(),
            }
        }
        serde_json::from_value(json!({"artifactUpdate": event})).unwrap()
    }

    #[test]
    fn chunks_are_joined_unless_that_would_lose_something() {
        let (named, numbered) =
            (json!({"append": false, "artifact.name": "n"}), |n| json!({"metadata": {"n": n}}));
        let last = json!({"lastChunk": true});
        for (first, next, merged) in [
            (json!({}), json!({}), Some(json!({}))),
            (named.clone(), json!({}), Some(named.clone())),
            (named.clone(), json!({"artifact.name": "n"}), Some(named.clone())),
            (json!({}), last.clone(), Some(last.clone())),
            (numbered(1), numbered(1), Some(numbered(1))),
            (numbered(1), numbered(2), None),
            (numbered(1), json!({}), None),
            (last, json!({}), None),
            (json!({}), json!({"append": false}), None),
            (json!({}), json!({"artifact.artifactId": "b"}), None),
            (named, json!({"artifact.name": "another"}), None),
            (json!({}), json!({"artifact.description": "d"}), None),
            (json!({}), json!({"artifact.metadata": {"n": 2}}), None),
            (json!({}), json!({"artifact.extensions": ["e"]}), None),
        ] {
            let (mut event, mut second) = (chunk(&["1"], &first), chunk(&["2"], &next));
            let is_taken =
                MergedChunks::starting_with(&mut event).unwrap().take(&mut second).unwrap();
            match merged {
                Some(merged) => assert_eq!((is_taken, event), (true, chunk(&["1", "2"], &merged))),
                None => assert_eq!(
                    (is_taken, event, second),
                    (false, chunk(&["1"], &first), chunk(&["2"], &next))
                ),
            }
        }
    }

    #[test]
    fn merged_chunks_stay_under_the_limit() {
        let kilobyte = || chunk(&[&"x".repeat(1024 - r#"[{"text":""}]"#.len())], &json!({}));
        let mut event = kilobyte();
        let mut merged = MergedChunks::starting_with(&mut event).unwrap();
        assert_eq!((0..100).take_while(|_| merged.take(&mut kilobyte()).unwrap()).count(), 63);
    }
}
