//! Giving and reading whole tasks, as the SDK's trait does. Each call notes what its caller now has,
//! so that the caller's next update can be told from edits that it has not seen.

use std::sync::Arc;

use a2a::Task;
use a2a_server::task_store::TaskVersion;

use super::{SqlTaskStore, TaskQuery};
use crate::db::queries::content;
use crate::engine::bases::{Caller, Tier};
use crate::error::{Error, Result};
use crate::model::outline::Outline;
use crate::model::row::{Stamp, StampedTask};
use crate::model::write::{Op, Outcome, TaskView};

impl SqlTaskStore {
    pub(crate) fn caller(&self) -> Caller {
        Caller::current(self.handle)
    }

    /// `None` if the caller's last update found this task deleted. The SDK's handler answers that
    /// with a create, which would bring the task back.
    pub(crate) async fn create_whole(&self, task: Task) -> Result<Option<TaskVersion>> {
        let outline = Outline::of(&task);
        if self.shared.bases.take_missed(&task.id, self.caller(), &outline) {
            return Ok(None);
        }
        let outcome = self.apply("create", self.write_task(task, Op::Create)).await?;
        Ok(Some(self.note_given(outline, outcome, Tier::Open)))
    }

    /// Replaces the task, but for what edits have written since the caller last gave or read it.
    pub(crate) async fn update_whole(&self, task: Task) -> Result<TaskVersion> {
        let (bases, outline) = (&self.shared.bases, Outline::of(&task));
        let base = bases.find(&task.id, self.caller(), &outline);
        match self.apply("update", self.write_task(task, |task| Op::Update(task, base))).await {
            Ok(outcome) => Ok(self.note_given(outline, outcome, Tier::Open)),
            Err(Error::NotFound { id }) => {
                bases.note_missed(&id, self.caller(), &outline);
                Err(Error::NotFound { id })
            }
            Err(error) => Err(error),
        }
    }

    pub(crate) async fn get_whole(&self, id: &str) -> Result<Option<Task>> {
        Ok(self.read_stamped(id, true).await?.map(|StampedTask { task, stamp }| {
            self.note_read(&task, stamp);
            task
        }))
    }

    /// A read that no update is made from. A missing task is [`Error::NotFound`].
    pub(crate) async fn peek(&self, id: &str) -> Result<Task> {
        self.peek_last(id, None).await
    }

    /// The same, with only as much history as A2A's `historyLength` asks for.
    pub(crate) async fn peek_last(&self, id: &str, history_length: Option<i32>) -> Result<Task> {
        let query = TaskQuery::new().sdk_history_length(history_length);
        let read = self.read_stamped(id, query.parts().reads_history()).await?;
        read.map(|read| query.trim(read.task)).ok_or_else(|| Error::not_found(id))
    }

    async fn read_stamped(&self, id: &str, reads_history: bool) -> Result<Option<StampedTask>> {
        self.traced("get", content::task(self.db(), id, &self.scope, reads_history)).await
    }

    pub(crate) fn note_read(&self, task: &Task, stamp: Stamp) {
        self.shared.bases.note_read(self.caller(), task, stamp, Tier::Open);
    }

    /// For the task that a write returns, such as a cancel.
    pub(crate) fn note_returned(&self, outcome: &Outcome) {
        if let Some(TaskView { row, snapshot: Some(snapshot) }) = &outcome.view {
            self.note_read(&snapshot.task, row.stamp());
        }
    }

    /// For one of many tasks that a query has read. It has a stamp only if nothing was left out.
    pub(super) fn note_listed(&self, task: &Task, stamp: Option<Stamp>) {
        match stamp {
            Some(stamp) => self.shared.bases.note_read(self.caller(), task, stamp, Tier::Other),
            None => self.shared.bases.note_partial_read(self.caller(), task),
        }
    }

    pub(super) fn note_given(&self, given: Outline, outcome: Outcome, tier: Tier) -> TaskVersion {
        let version = outcome.version();
        if let Some(TaskView { row, snapshot: Some(snapshot) }) = outcome.view {
            let stored = (&*snapshot.task, row.stamp());
            self.shared.bases.note_given(
                self.caller(),
                Arc::new(given),
                outcome.merged,
                stored,
                tier,
            );
        }
        version
    }
}
