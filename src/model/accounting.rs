//! Keeping a task's row in step with its content, and deciding when to fold.

use a2a::{Task, TaskStatus};

use super::body::Body;
use super::delta::{Delta, EncodedDelta};
use super::row::{ChangeRow, Payload, TaskRow};
use super::time;

/// What a change row costs beyond its text, so that many tiny ones are folded too.
const CHANGE_ROW_BYTES: i64 = 64;

/// Below this, pending changes are cheaper to read than to fold.
const FOLD_FLOOR_BYTES: i64 = 16 << 10;

impl TaskRow {
    pub(super) fn next_version(&mut self, write_id: i64, now: i64) {
        (self.version, self.write_id, self.updated_at) = (self.version + 1, write_id, now);
    }

    /// Records that the latest version is a change row.
    pub(super) fn add_change(&mut self, delta: &Delta<'_>, encoded: &EncodedDelta) {
        self.size += encoded.growth;
        self.pending_size += encoded.payload.len() as i64 + CHANGE_ROW_BYTES;
        if let Some(status) = delta.status {
            self.set_status(status, &encoded.payload);
        }
        if delta.is_listed() {
            self.listed_version = self.version;
        }
        let add = |count: &mut Option<i64>, added: usize| {
            if added > 0 {
                *count.get_or_insert(0) += added as i64;
            }
        };
        add(&mut self.message_count, delta.messages.len());
        add(&mut self.artifact_count, delta.artifacts.len());
    }

    /// Records that the latest version is a chunk. It is pending once it has its shared row.
    pub(super) fn add_chunk(&mut self, growth: i64, is_new_artifact: bool) {
        self.size += growth;
        *self.artifact_count.get_or_insert(0) += i64::from(is_new_artifact);
    }

    pub(super) fn add_shared_row(&mut self, shared: &ChangeRow) {
        self.pending_size += shared.len() as i64 + CHANGE_ROW_BYTES;
    }

    /// Records that the latest version is in the body.
    pub(super) fn set_body(&mut self, task: &Task, body: &Body) {
        self.set_status(&task.status, &body.payload);
        self.context_id.clone_from(&task.context_id);
        self.size = body.size;
        self.message_count = task.history.as_ref().map(|list| list.len() as i64);
        self.artifact_count = task.artifacts.as_ref().map(|list| list.len() as i64);
        self.note_folded();
    }

    /// The same, where the row is in step with the task already.
    pub(super) fn note_folded(&mut self) {
        (self.folded_version, self.listed_version) = (self.version, self.version);
        self.pending_size = 0;
    }

    /// Folding once the changes outweigh the task keeps the bytes written linear.
    pub(super) fn is_due_to_fold(&self) -> bool {
        self.pending_size > self.size.max(FOLD_FLOOR_BYTES)
    }

    /// A resumable run puts a fold off until its next checkpoint, but not past this.
    pub(super) fn is_overdue_to_fold(&self) -> bool {
        self.pending_size > 8 * self.size.max(FOLD_FLOOR_BYTES)
    }

    /// Starts the time for which the change rows just folded stay for subscribers.
    pub(super) fn keep_folded_changes(&mut self, now: i64) {
        if self.trim_since.is_none() {
            (self.trim_version, self.trim_since) = (Some(self.version), Some(now));
        }
    }

    fn set_status(&mut self, status: &TaskStatus, payload: &Payload) {
        self.state = status.state.clone();
        self.status_time = time::status_time(status.timestamp);
        self.status_size = payload.status.as_ref().map_or(0, |text| text.len() as i64);
        if status.state.is_terminal() {
            self.ended_at.get_or_insert(self.updated_at);
            self.lease_token = None;
        }
    }
}
