//! What has happened to a task.

use a2a::TaskState;
use time::OffsetDateTime;

use super::SqlTaskStore;
use crate::db::queries::timeline;
use crate::error::{Error, Result};
use crate::model::limits::is_key;
use crate::model::state::state_named;
use crate::model::time::instant;
use crate::model::timeline::TimelineRow;

/// A change of a task's state, or a move of its turn that leaves the state alone.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct TimelineEntry {
    /// When it was written, by its writer's clock.
    pub at: OffsetDateTime,
    /// The task's state from then on.
    pub state: TaskState,
    /// What made it. Later versions may add causes.
    ///
    /// | Cause | What happened |
    /// |---|---|
    /// | `message` | A client's message was accepted, or the task was submitted |
    /// | `agent` | The agent gave a status |
    /// | `claim` | A replica took the turn from the queue, to start or resume it |
    /// | `sleep`, `wait`, `retry` | The run began to wait for a time, a signal or its next try |
    /// | `rewind` | The task went back to the state that it had at its checkpoint |
    /// | `cancel` | Someone canceled the task |
    /// | `edit` | Someone wrote to the store, as the SDK's own handler does |
    /// | `import` | The task was imported |
    /// | A [reason's code](crate::REASON_KEY) | The handler failed the task, or queued its turn to be resumed |
    /// | `unrecorded` | The task's present state came from a process that keeps no timeline, by then at the latest |
    pub cause: String,
    /// The [replica](crate::ReplicaHandlerBuilder::replica_name) that wrote it, if one did.
    pub replica: Option<String>,
}

/// The timeline.
impl SqlTaskStore {
    /// What has happened to a task, oldest first, as far as stores with the
    /// [option](crate::StoreOptions::timeline) have recorded it. It keeps its last 1,000 entries.
    ///
    /// # Errors
    ///
    /// Only [the common ones](Self#errors). A missing task has no entries.
    pub async fn timeline(&self, id: &str) -> Result<Vec<TimelineEntry>> {
        if !is_key(id) {
            return Ok(Vec::new());
        }
        let stored = self.traced("timeline", timeline::entries(self.db(), id)).await?;
        let Some((task, rows)) = stored.filter(|(task, _)| task.is_visible_to(&self.scope)) else {
            return Ok(Vec::new());
        };
        let entry = |TimelineRow { at, state, cause, replica }| {
            let unknown =
                || Error::corrupt(id, format_args!("its timeline has the state {state:?}"));
            let state = state_named(&state).ok_or_else(unknown)?;
            Ok(TimelineEntry { at: instant(at), state, cause, replica })
        };
        let mut entries = rows.into_iter().map(entry).collect::<Result<Vec<_>>>()?;
        if entries.last().is_some_and(|last| last.state != task.state) {
            let (at, cause) =
                (instant(task.ended_at.unwrap_or(task.updated_at)), "unrecorded".into());
            entries.push(TimelineEntry { at, state: task.state, cause, replica: None });
        }
        Ok(entries)
    }
}
