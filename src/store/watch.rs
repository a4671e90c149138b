//! Following one task from any process.

use a2a::{StreamResponse, Task};
use a2a_server::task_store::TaskVersion;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::SqlTaskStore;
use crate::db::queries::{log, tasks};
use crate::engine::feed::Watcher;
use crate::engine::follower::{Follower, OnGap};
use crate::error::{Error, Result};
use crate::model::event::is_last_event;
use crate::model::limits::is_key;
use crate::model::log::{Entry, Position};
use crate::model::row::{FullTask, TaskRow};

/// An event, and the version of its task that it made.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct VersionedEvent {
    /// What to give [`SqlTaskStore::watch_from`] to go on after this event.
    pub version: TaskVersion,
    /// The event. A `Task` replaces all that came before.
    pub event: StreamResponse,
}

/// Subscriptions.
impl SqlTaskStore {
    /// The task as it is now, then what happens to it, from any process, until it ends.
    ///
    /// For a task that a [`ReplicaHandler`](crate::ReplicaHandler) runs, that is every event, once
    /// and in order, as the agent emitted it. Other tasks keep no events, so their watchers get the
    /// whole task again when it has changed. So does any watcher after a failover that lost commits.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`], at once or, if the task is deleted, as the stream's last item. The
    /// stream ends with [`Error::Lagged`] if it is read so late that events have expired.
    pub async fn watch(&self, id: &str) -> Result<BoxStream<'static, Result<StreamResponse>>> {
        let (task, follower) = self.snapshot_and_follower(id, OnGap::Fail).await?;
        let has_ended = task.status.state.is_terminal();
        let rest =
            (!has_ended).then(|| self.events(follower, i64::MAX, true).map_ok(|it| it.event));
        let snapshot = stream::iter([Ok(StreamResponse::Task(task))]);
        Ok(snapshot.chain(stream::iter(rest).flatten()).boxed())
    }

    /// The task's events after `version`, each with its own version, until the task ends.
    ///
    /// Where they are no longer kept, a snapshot (a `Task` event) takes their place. So a consumer
    /// that saves the last version it handled can stop, and go on from there. Versions rise, but
    /// skip the writes that made no event. Version 0 always starts with a snapshot.
    ///
    /// A version can be used again after a failover that lost commits, a restore, or a delete and a
    /// create. An open stream notices and gives a snapshot, but a saved version cannot: start from 0.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`], at once or, if the task is deleted, as the stream's last item.
    pub async fn watch_from(
        &self,
        id: &str,
        version: TaskVersion,
    ) -> Result<BoxStream<'static, Result<VersionedEvent>>> {
        let (row, follower) = self.row_and_follower(id).await?;
        let version = version.min(row.version as u64 + 1) as i64;
        let write_id = match version == row.version {
            true if row.ended_at.is_some() => return Ok(stream::empty().boxed()),
            true => row.write_id,
            false => log::write_id(self.db(), id, version).await?.unwrap_or_default(),
        };
        let last_version = row.ended_at.map_or(i64::MAX, |_| row.version);
        Ok(self.events(follower.from(Position { version, write_id }), last_version, false))
    }

    /// The stream holds the store, which would otherwise stop when its last handle is dropped.
    fn events(
        &self,
        follower: Follower,
        last_version: i64,
        ends_at_reply: bool,
    ) -> BoxStream<'static, Result<VersionedEvent>> {
        let start = Some((self.clone(), follower, last_version));
        let events = stream::try_unfold(start, move |state| async move {
            let Some((store, mut follower, mut last_version)) = state else {
                return Ok(None);
            };
            loop {
                let Entry { position: Position { version, .. }, event } = follower.next().await?;
                let mut is_last = event.as_ref().is_some_and(is_last_event);
                // A bare reply ends a new task, but not one that it continues.
                if !ends_at_reply && matches!(event, Some(StreamResponse::Message(_))) {
                    let row = tasks::row(store.db(), follower.task_id()).await?;
                    let ended = row.filter(|row| row.ended_at.is_some());
                    (last_version, is_last) = (ended.map_or(i64::MAX, |row| row.version), false);
                }
                is_last |= version >= last_version;
                match event.map(|event| VersionedEvent { version: version as u64, event }) {
                    Some(event) => {
                        return Ok(Some((
                            event,
                            (!is_last).then_some((store, follower, last_version)),
                        )));
                    }
                    None if is_last => return Ok(None),
                    None => {}
                }
            }
        });
        events.boxed()
    }

    /// The task's row, and a follower from there that bridges a gap with a snapshot.
    async fn row_and_follower(&self, id: &str) -> Result<(TaskRow, Follower)> {
        if !is_key(id) {
            return Err(Error::not_found(id));
        }
        let watcher = self.shared.feed.watch_events(id);
        let row = self.traced("get", tasks::row(self.db(), id)).await?;
        let row = row.filter(|row| row.is_visible_to(&self.scope));
        let row = row.ok_or_else(|| Error::not_found(id))?;
        let follower = self.follower(watcher, &row, OnGap::Snapshot);
        Ok((row, follower))
    }

    pub(crate) async fn snapshot_and_follower(
        &self,
        id: &str,
        on_gap: OnGap,
    ) -> Result<(Task, Follower)> {
        if !is_key(id) {
            return Err(Error::not_found(id));
        }
        let watcher = self.shared.feed.watch_events(id);
        let FullTask { row, task } = self.read(id).await?.ok_or_else(|| Error::not_found(id))?;
        Ok((task, self.follower(watcher, &row, on_gap)))
    }

    pub(crate) fn follower(&self, watcher: Watcher, row: &TaskRow, on_gap: OnGap) -> Follower {
        Follower::new(self.db().clone(), watcher, row, self.scope.clone(), on_gap)
    }
}
