//! ADK-Rust's `TaskStore`.

mod convert;
mod rewrite;

use a2a_protocol_types as adk;
use adk_server::a2a::v1::error::A2aError;
use adk_server::a2a::v1::task_store::{ListTasksParams, TaskStore, TaskStoreEntry};
use async_trait::async_trait;

use self::convert::{from_adk, query_of};
use self::rewrite::Rewrites;
use crate::model::json::reader;
use crate::model::query::Order;
use crate::model::row::FullTask;
use crate::model::write::Snapshot;
use crate::{Error, Result, SqlTaskStore};

/// ADK's handler asks for every match, whatever page size its client gave, and only then picks out
/// the caller's. A list that was cut short would hide tasks, so one past these limits is refused.
const MAX_LISTED_TASKS: i64 = 10_000;
const MAX_LISTED_BYTES: usize = 256 << 20;

/// A task written through either SDK is readable through the other. `metadata["adk.owner"]` is
/// this store's owner, and status times come back in UTC.
///
/// ADK's handler edits push configs by `get_task`, `delete_task` and `create_task`. Only a crash
/// between the last two loses the task: a delete whose caller has gone is undone, a create goes on
/// without its caller, and this process's other writes to the task are kept. So that the create
/// cannot fail, it is outside the task cap, the push config rules and `max_task_bytes` (up to 256 MiB).
#[async_trait]
impl TaskStore for SqlTaskStore {
    async fn create_task(&self, entry: TaskStoreEntry) -> Result<(), A2aError> {
        Ok(Rewrites::of(self).create(entry).await?)
    }

    async fn get_task(&self, task_id: &str) -> Result<TaskStoreEntry, A2aError> {
        let rewrites = Rewrites::of(self);
        let _guard = rewrites.guard(task_id).await?;
        let stored = Vec::from_iter(self.read(task_id).await?);
        let entry = self.entries(stored).await?.pop().ok_or_else(|| Error::not_found(task_id))?;
        rewrites.note_read(&entry);
        Ok(entry)
    }

    async fn update_status(&self, task_id: &str, status: adk::TaskStatus) -> Result<(), A2aError> {
        let _guard = Rewrites::of(self).guard(task_id).await?;
        Ok(self.set_status(task_id, from_adk(&status, reader::status)?).await.map(drop)?)
    }

    async fn add_artifact(&self, task_id: &str, artifact: adk::Artifact) -> Result<(), A2aError> {
        let _guard = Rewrites::of(self).guard(task_id).await?;
        Ok(self.append_artifact(task_id, from_adk(&artifact, reader::artifact)?).await.map(drop)?)
    }

    async fn add_history_message(
        &self,
        task_id: &str,
        message: adk::Message,
    ) -> Result<(), A2aError> {
        let _guard = Rewrites::of(self).guard(task_id).await?;
        Ok(self.append_message(task_id, from_adk(&message, reader::message)?).await.map(drop)?)
    }

    async fn find_task_by_context(
        &self,
        context_id: &str,
    ) -> Result<Option<TaskStoreEntry>, A2aError> {
        let stored = Vec::from_iter(self.read_active(context_id).await?);
        Ok(self.entries(stored).await?.pop())
    }

    /// Lists the oldest tasks first, and every match if there is no page size. More than 10,000 tasks,
    /// or 256 MiB, is refused. ADK gives out no page tokens, so one that is passed is ignored.
    async fn list_tasks(&self, params: ListTasksParams) -> Result<Vec<TaskStoreEntry>, A2aError> {
        let query = query_of(&params)?;
        let too_much = |limit: String| {
            Error::Invalid(format!(
                "the list would hold more than {limit}; narrow it by contextId, status or \
                 statusTimestampAfter"
            ))
        };
        let list = async {
            let (mut entries, mut bytes) = (Vec::new(), 0);
            let Some(mut walk) = self.walk(&query)? else {
                return Ok(entries);
            };
            let wanted = params.page_size.map_or(i64::MAX, i64::from);
            if wanted > MAX_LISTED_TASKS && self.count(&query).await? > MAX_LISTED_TASKS as u64 {
                return Err(too_much(format!("{MAX_LISTED_TASKS} tasks")));
            }
            walk.choose(self.db(), Order::OldestCreated, wanted).await?;
            while let Some(group) = walk.next(self.db()).await? {
                let trimmed = |FullTask { row, task }| FullTask { row, task: query.trim(task) };
                let group: Vec<_> =
                    group.into_iter().map(|stored| stored.map(trimmed)).collect::<Result<_>>()?;
                for stored in &group {
                    bytes += Snapshot::weight_of(&stored.task)?;
                }
                if bytes > MAX_LISTED_BYTES {
                    return Err(too_much(format!("{} MiB", MAX_LISTED_BYTES >> 20)));
                }
                entries.extend(self.entries(group).await?);
            }
            Ok(entries)
        };
        Ok(self.traced("list", list).await?)
    }

    async fn delete_task(&self, task_id: &str) -> Result<(), A2aError> {
        Ok(Rewrites::of(self).delete(task_id).await?)
    }
}
