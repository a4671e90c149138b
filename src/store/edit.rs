//! Reading and writing one task.

use std::hash::BuildHasher;
use std::sync::Arc;

use a2a::{Artifact, Message, Task, TaskStatus};
use a2a_server::task_store::{StoredTask, TaskVersion};
use time::OffsetDateTime;
use tokio::time::Instant;

use super::activity::Activities;
use super::{RunStatus, SqlTaskStore};
use crate::db::queries::{activity, content};
use crate::db::{Backoff, Fetch, Retrying, timed_out};
use crate::engine::bases::Tier;
use crate::error::{ConflictReason, Error, Result};
use crate::model::outline::Outline;
use crate::model::row::FullTask;
use crate::model::run::CancelRequest;
use crate::model::time::instant;
use crate::model::write::{Edit, Expect, Op, Snapshot, TaskView, Write};

/// A task with what the store knows about it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TaskRecord {
    /// The task and its version.
    pub stored: StoredTask,
    /// Whose it is.
    pub owner: Option<String>,
    /// The [name](crate::ReplicaHandlerBuilder::agent_name) of its agent, if it has one.
    pub agent: Option<String>,
    /// When the store first saw it.
    pub created_at: OffsetDateTime,
    /// When its latest version was written.
    pub updated_at: OffsetDateTime,
    /// When the store saw it reach a terminal state.
    pub ended_at: Option<OffsetDateTime>,
    /// Its open turn, if it has one.
    pub run: Option<RunStatus>,
    /// How many of its [deliveries](SqlTaskStore::deliveries) are waiting or being sent.
    pub webhooks_owed: u64,
    /// The first 4 KiB of the error or panic for which a [`ReplicaHandler`](crate::ReplicaHandler) has
    /// failed it. It is for operators, and is no part of the task that clients get.
    pub last_error: Option<String>,
}

impl TaskRecord {
    pub(super) async fn read(mut db: impl Fetch, FullTask { row, task }: FullTask) -> Result<Self> {
        let activities = Activities::read(&mut db, vec![&row]).await?;
        let last_error = match row.may_have_error() {
            true => activity::last_error(db, &row.id).await?,
            false => None,
        };
        Ok(Self {
            run: activities.run(&row.id),
            webhooks_owed: activities.webhooks_owed(&row.id),
            stored: StoredTask { task, version: row.version as TaskVersion },
            owner: row.owner,
            agent: row.agent,
            created_at: instant(row.created_at),
            updated_at: instant(row.updated_at),
            ended_at: row.ended_at.map(instant),
            last_error,
        })
    }
}

/// Single tasks. A task that is leased to a running turn refuses every change but a cancel or a
/// delete with [`Error::Conflict`], since the turn's next snapshot would erase it.
impl SqlTaskStore {
    /// Reads a task with its version, owner and times, and where it runs.
    ///
    /// # Errors
    ///
    /// Only [the common ones](Self#errors). A missing task is `None`.
    pub async fn record(&self, id: &str) -> Result<Option<TaskRecord>> {
        self.record_of(self.read(id).await?).await
    }

    pub(super) async fn record_of(&self, stored: Option<FullTask>) -> Result<Option<TaskRecord>> {
        let Some(stored) = stored else {
            return Ok(None);
        };
        self.note_read(&stored.task, stored.row.stamp());
        TaskRecord::read(self.db(), stored).await.map(Some)
    }

    /// Creates the task or replaces it whole, edits included, and returns its version.
    ///
    /// # Errors
    ///
    /// [`Error::Terminal`] if that would change a terminal state, and [`Error::Capacity`].
    pub async fn put(&self, task: Task) -> Result<TaskVersion> {
        let outline = Outline::of(&task);
        let outcome = self.apply("put", self.write_task(task, Op::Put)).await?;
        Ok(self.note_given(outline, outcome, Tier::Other))
    }

    /// Replaces the task if it is still at `version`, and returns the new version.
    ///
    /// A task that is deleted and created again starts at version 1 again; [`Self::modify`] is not
    /// fooled by that.
    ///
    /// # Errors
    ///
    /// [`Error::Conflict`] if it is at another version, [`Error::NotFound`] and [`Error::Terminal`].
    pub async fn compare_and_swap(&self, task: Task, version: TaskVersion) -> Result<TaskVersion> {
        let write = self.write_task(task, |task| Op::Modify(task, Expect::Version(version as i64)));
        Ok(self.apply("compare_and_swap", write).await?.version())
    }

    /// Changes the task atomically. If another writer gets in first, `change` runs again on the
    /// newer task.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let store = a2a_sql_store::SqlTaskStore::connect("sqlite::memory:").await?;
    /// # let json = r#"{"id":"t1","contextId":"c1","status":{"state":"TASK_STATE_WORKING"}}"#;
    /// # store.put(serde_json::from_str(json)?).await?;
    /// let stored = store
    ///     .modify("t1", |task| {
    ///         task.history = None;
    ///         task.metadata.get_or_insert_default().insert("redacted".into(), true.into());
    ///     })
    ///     .await?;
    /// assert_eq!(stored.version, 2);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`], [`Error::Terminal`], [`Error::Invalid`] if `change` alters the id, and
    /// [`Error::Conflict`] if other writers kept winning for the whole timeout.
    pub async fn modify(&self, id: &str, mut change: impl FnMut(&mut Task)) -> Result<StoredTask> {
        let timeout = self.db().settings.timeout;
        let deadline = Instant::now() + timeout;
        let (hasher, locks) = &self.shared.modify_locks;
        let lock = locks[hasher.hash_one(id) as usize % locks.len()].lock();
        self.traced("modify", async {
            let lock = tokio::time::timeout_at(deadline, lock).await;
            let _lock = lock.map_err(|_| timed_out(timeout, None))?;
            let mut backoff = Backoff::default();
            loop {
                let modified = self.modify_once(id, &mut change, deadline).await;
                let retry_at = backoff.next();
                match modified {
                    Err(Error::Conflict { reason: ConflictReason::Version { .. }, .. })
                        if retry_at < deadline =>
                    {
                        tokio::time::sleep_until(retry_at).await
                    }
                    done => return done,
                }
            }
        })
        .await
    }

    async fn modify_once(
        &self,
        id: &str,
        change: impl FnOnce(&mut Task),
        deadline: Instant,
    ) -> Result<StoredTask> {
        let read = content::full_task(Retrying { db: self.db(), deadline }, id, &self.scope);
        let FullTask { row, task: old } =
            self.traced("get", read).await?.ok_or_else(|| Error::not_found(id))?;
        let mut task = old.clone();
        change(&mut task);
        if task.id != id {
            return Err(Error::Invalid("a task's id cannot be changed".to_owned()));
        }
        let expect = Expect::Write { version: row.version, write_id: row.write_id };
        let view = TaskView { row, snapshot: Some(Snapshot::of(old)?) };
        let task = Arc::new(task);
        let write = self.write(id, Op::Modify(task.clone(), expect));
        let version =
            self.shared.writer.submit_against(write, Some(view), deadline).await?.version();
        Ok(StoredTask { task: Arc::unwrap_or_clone(task), version })
    }

    /// Sets the status and returns the new version. Only the status that ends a task rewrites it.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] and [`Error::Terminal`].
    pub async fn set_status(&self, id: &str, status: TaskStatus) -> Result<TaskVersion> {
        self.edit("set_status", id, Edit::Status(status)).await
    }

    /// Adds an artifact after the others, even if one has the same id, and returns the new version.
    /// The cost does not grow with the task, and it works on one that has ended.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`].
    pub async fn append_artifact(&self, id: &str, artifact: Artifact) -> Result<TaskVersion> {
        self.edit("append_artifact", id, Edit::Artifact(artifact)).await
    }

    /// Adds a message to the history and returns the new version.
    /// The cost does not grow with the task, and it works on one that has ended.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`].
    pub async fn append_message(&self, id: &str, message: Message) -> Result<TaskVersion> {
        self.edit("append_message", id, Edit::Message(message)).await
    }

    /// Marks the task CANCELED and returns it as committed. A
    /// [`ReplicaHandler`](crate::ReplicaHandler) that is running it, anywhere, stops its agent.
    /// The webhooks that were registered through one are told by its replicas.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`], and [`Error::NotCancelable`] if it has already ended.
    pub async fn cancel(&self, id: &str) -> Result<Task> {
        self.apply("cancel", self.write(id, Op::Cancel(CancelRequest::default())))
            .await?
            .into_task(id)
    }

    /// As [`Self::cancel`], with `reason` as the message of the status, which clients see.
    ///
    /// # Errors
    ///
    /// As [`Self::cancel`].
    pub async fn cancel_with(&self, id: &str, reason: Message) -> Result<Task> {
        self.apply("cancel", self.write(id, Op::Cancel(reason.into()))).await?.into_task(id)
    }

    /// Deletes the task with its push configs, and says whether it existed.
    ///
    /// On SQLite it also overwrites the text, and empties the log. If a long read is open, such as an
    /// export, that happens in the background once the read ends. SQLite can keep a stray copy of a
    /// row, which only [`Self::wipe`] removes.
    ///
    /// # Errors
    ///
    /// Only [the common ones](Self#errors).
    pub async fn delete(&self, id: &str) -> Result<bool> {
        let existed = self.apply("delete", self.write(id, Op::Delete)).await?.changed;
        if existed {
            self.db().wipe_soon().await;
        }
        Ok(existed)
    }

    async fn edit(&self, operation: &'static str, id: &str, edit: Edit) -> Result<TaskVersion> {
        Ok(self.apply(operation, self.write(id, Op::Edit(Box::new(edit)))).await?.version())
    }

    pub(crate) fn write_task(&self, task: Task, op: impl FnOnce(Arc<Task>) -> Op) -> Write {
        let task = Arc::new(task);
        self.write(&task.id, op(task.clone()))
    }
}
