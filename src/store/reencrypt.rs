//! Bringing everything under the current key, and finding out whether the old ones may go.

use std::time::Duration;

use serde::Serialize;

use super::keys::check_keys;
use super::reseal::Resealer;
use super::{Problem, SqlTaskStore};
use crate::db::queries::heartbeats::HeartbeatRow;
use crate::db::queries::{listing, resealing};
use crate::db::while_busy;
use crate::error::{Error, Result};
use crate::model::query::{Filter, Order};
use crate::options::Key;

const IDS_PER_SEARCH: i64 = 256;

/// A group holds SQLite's write lock, or its tasks' rows, so it is kept short.
const GROUP_BYTES: i64 = 2 << 20;

/// A pass that finds nothing shows that all is done. If none of these does, something is in the way.
const MOST_PASSES: usize = 4;
const WAIT_FOR_LOCKS: Duration = Duration::from_secs(1);

/// What [`SqlTaskStore::reencrypt`] did, and what is left.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ReencryptReport {
    /// Tasks whose text or stored headers it has encrypted with the current key.
    pub tasks: u64,
    /// Push configs that it has encrypted with the current key.
    pub push_configs: u64,
    /// Tasks that stay in the clear, since the store does not [encrypt tasks](crate::StoreOptions::encrypt_tasks).
    pub plain_tasks: u64,
    /// Tasks that its last pass still found locked, or newly written without the current key.
    pub unsettled_tasks: u64,
    /// The [names](crate::ReplicaHandlerBuilder::replica_name) of the live replicas whose current key is another.
    pub replicas_behind: Vec<String>,
    /// Whether Postgres's row security may have hidden tasks from the store's role.
    pub may_have_missed_tasks: bool,
    /// How many tasks could not be read, and were left as they are.
    pub problem_count: u64,
    /// The first 1,000 of those.
    pub problems: Vec<Problem>,
}

impl ReencryptReport {
    /// Whether nothing in the database needs an old key, and no replica writes with one.
    ///
    /// Earlier backups still need their keys, and a process without a
    /// [`ReplicaHandler`](crate::ReplicaHandler) is noticed only if it writes meanwhile.
    pub fn old_keys_may_go(&self) -> bool {
        self.unsettled_tasks + self.problem_count == 0
            && self.replicas_behind.is_empty()
            && !self.may_have_missed_tasks
    }
}

/// Key rotation.
impl SqlTaskStore {
    /// Encrypts with the current key all that is under another, and all push configs and stored headers.
    /// With [`encrypt_tasks`](crate::StoreOptions::encrypt_tasks), it also encrypts the tasks that are in
    /// the clear. `progress` hears how many tasks its first pass has looked at.
    ///
    /// It is safe while servers run, and makes no new versions. It commits in small groups, so it can be
    /// dropped at any point, and called again.
    ///
    /// # Errors
    ///
    /// [`Error::Key`] if the store has no keys, or a live replica lacks the current one. [`Error::Invalid`]
    /// on a scoped handle. A task whose key is missing is in the report, not an error.
    pub async fn reencrypt(&self, progress: impl FnMut(u64)) -> Result<ReencryptReport> {
        self.traced("reencrypt", self.reencrypt_some(true, progress)).await
    }

    /// As [`Self::reencrypt`], for push configs and stored headers alone. Returns how many configs that was.
    ///
    /// # Errors
    ///
    /// As [`Self::reencrypt`]. Also [`Error::Key`], once the rest are done, if any could not be read or
    /// stayed locked.
    pub async fn reencrypt_push_configs(&self) -> Result<u64> {
        let report = self.traced("reencrypt", self.reencrypt_some(false, |_| {})).await?;
        match (report.problems.first(), report.unsettled_tasks) {
            (Some(problem), _) => Err(Error::Key(problem.to_string())),
            (None, 0) => Ok(report.push_configs),
            (None, tasks) => Err(Error::Key(format!(
                "{tasks} tasks stayed locked, or were written with another key meanwhile; keep the old keys"
            ))),
        }
    }

    async fn reencrypt_some(
        &self,
        includes_tasks: bool,
        mut progress: impl FnMut(u64),
    ) -> Result<ReencryptReport> {
        self.require_unscoped()?;
        let no_keys = || Error::Key("there is no key to encrypt with".to_owned());
        let key = self.vault().keys().first().ok_or_else(no_keys)?;
        let resealer = Resealer { store: self, key, includes_tasks };
        let mut report = ReencryptReport::default();
        for pass in 0..MOST_PASSES {
            // The replicas are looked at first, since one that leaves during a pass may have written behind it.
            let replicas_behind = self.replicas_behind(key).await?;
            let ReencryptReport { tasks, push_configs, .. } = report;
            report = ReencryptReport { tasks, push_configs, replicas_behind, ..Default::default() };
            let progress = |tasks| {
                if pass == 0 {
                    progress(tasks)
                }
            };
            let has_met_locks = make_pass(resealer, &mut report, progress).await?;
            if report.unsettled_tasks == 0 {
                break;
            } else if has_met_locks {
                tokio::time::sleep(WAIT_FOR_LOCKS).await;
            }
        }
        report.may_have_missed_tasks = resealing::is_row_security_active(self.db()).await?;
        self.db().wipe().await?;
        Ok(report)
    }

    async fn replicas_behind(&self, key: &Key) -> Result<Vec<String>> {
        let roll = self.db().roll_call().await?;
        let mut behind = Vec::new();
        for HeartbeatRow { name: replica, keys, .. } in roll.live() {
            match keys.iter().position(|name| *name == *key.name) {
                Some(0) => {}
                Some(_) => behind.push(replica.clone()),
                None => {
                    return Err(Error::Key(format!(
                        "the replica {replica:?} lacks the key {:?}, and could not read what that \
                         encrypts; give every server the key first",
                        key.id(),
                    )));
                }
            }
        }
        Ok(behind)
    }
}

/// Goes through all tasks once. Returns whether any was locked.
async fn make_pass(
    resealer: Resealer<'_>,
    report: &mut ReencryptReport,
    mut progress: impl FnMut(u64),
) -> Result<bool> {
    let (db, key) = (resealer.store.db(), resealer.key);
    let (mut last_id, mut seen, mut has_met_locks, mut is_key_listed) = (None, 0, false, false);
    loop {
        let order = Order::IdAfter(last_id.as_deref());
        let next = listing::keys(db, &Filter::default(), order, IDS_PER_SEARCH).await?;
        let mut ids = Vec::from_iter(next.into_iter().map(|(id, _)| id));
        if ids.is_empty() {
            return Ok(has_met_locks);
        }
        let (mut groups, mut bytes) = (Vec::<Vec<String>>::new(), 0);
        for task in resealing::staleness(db, &ids, key).await? {
            let is_covered = resealer.covers(task.is_sealed);
            let text_bytes = if is_covered { task.text_bytes } else { 0 };
            report.plain_tasks += u64::from(!is_covered);
            if text_bytes > 0 && !is_key_listed {
                check_keys(db, Some(key)).await?;
                is_key_listed = true;
            }
            if text_bytes > 0 || task.has_secrets {
                bytes += text_bytes;
                match groups.last_mut().filter(|_| bytes <= GROUP_BYTES) {
                    Some(group) => group.push(task.id),
                    None => {
                        groups.push(vec![task.id]);
                        bytes = text_bytes;
                    }
                }
            }
        }
        for group in groups {
            let resealed = while_busy(db.settings.timeout, || resealer.reseal(&group)).await?;
            report.tasks += resealed.tasks;
            report.push_configs += resealed.push_configs;
            report.unsettled_tasks += (group.len() - resealed.unreadable.len()) as u64;
            has_met_locks |= resealed.locked > 0;
            for (id, error) in resealed.unreadable {
                Problem::from_error(Some(&id), error)
                    .add_to(&mut report.problems, &mut report.problem_count);
            }
        }
        seen += ids.len() as u64;
        last_id = ids.pop();
        progress(seen);
    }
}
