//! Mutations as SQLite statements.
//!
//! Each call to sqlx is a trip to the connection's thread, so all of a mutation's statements go in
//! one call. The first is conditional on the old revision, and the others on the new one.

use futures::TryStreamExt;
use sqlx::sqlite::SqliteConnection;
use sqlx::{AssertSqlSafe, Executor};

use crate::db::Dialect;
use crate::db::rows::{Head, Mutation, state_name};

/// One statement. All share the parameters that [`apply_one`] binds.
#[derive(Debug, Clone, Copy)]
pub(in crate::db) enum Step {
    Insert,
    Update,
    /// SQLite rewrites the index of every column that is set, so a chunk sets none that has one.
    UpdateUnindexed,
    Delete,
    Trim,
    Body,
    Change,
    EventOnly,
    DropLabels,
    AddLabels,
    DropPush,
    AddPush,
}

impl Step {
    #[cfg(test)]
    pub const ALL: &[Self] = &[
        Self::Insert,
        Self::Update,
        Self::UpdateUnindexed,
        Self::Delete,
        Self::Trim,
        Self::Body,
        Self::Change,
        Self::EventOnly,
        Self::DropLabels,
        Self::AddLabels,
        Self::DropPush,
        Self::AddPush,
    ];

    pub fn text(self) -> String {
        const APPLIED: &str = "EXISTS (SELECT 1 FROM a2a_tasks WHERE id = ?1 AND revision = ?8)";
        let now = Dialect::Sqlite.now_ms();
        let update = |indexed: &str| {
            format!(
                "UPDATE a2a_tasks SET {indexed}version = ?6, write_id = ?7, revision = ?8, \
                 created_at = ?9, updated_at = ?10, size = ?12, status_size = ?13, \
                 message_count = ?14, artifact_count = ?15, folded_version = ?16, \
                 listed_version = ?17, pending_size = ?18, events_from = ?19, trim_version = ?20, \
                 lease_expires_ms = CASE WHEN ?23 IS NOT NULL \
                 THEN coalesce({now} + ?24, lease_expires_ms) END WHERE id = ?1 AND revision = ?25"
            )
        };
        match self {
            Self::Insert => format!(
                "INSERT INTO a2a_tasks VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, \
                 ?13, ?14, ?15, ?16, ?17, ?18, ?19, ?20, ?21, ?22, ?23, {now} + ?24) \
                 ON CONFLICT (id) DO NOTHING"
            ),
            Self::Update => update(
                "owner = ?2, context_id = ?3, state = ?4, status_time = ?5, ended_at = ?11, \
                 trim_since = ?21, lease_token = ?23, ",
            ),
            Self::UpdateUnindexed => update(""),
            Self::Delete => "DELETE FROM a2a_tasks WHERE id = ?1 AND revision = ?25".into(),
            Self::Trim => format!(
                "DELETE FROM a2a_task_changes WHERE task_id = ?1 AND version <= ?26 AND {APPLIED}"
            ),
            Self::Body => format!(
                "INSERT INTO a2a_task_bodies SELECT ?1, ?27, ?28, ?29, ?30 WHERE {APPLIED} \
                 ON CONFLICT (task_id) DO UPDATE SET \
                 status = ?27, metadata = ?28, history = ?29, artifacts = ?30"
            ),
            Self::Change => format!(
                "INSERT INTO a2a_task_changes SELECT ?1, ?6, ?7, ?27, ?28, ?29, ?30, ?31, ?32 \
                 WHERE {APPLIED}"
            ),
            Self::EventOnly => format!(
                "INSERT INTO a2a_task_changes (task_id, version, write_id, event) \
                 SELECT ?1, ?6, ?7, ?32 WHERE {APPLIED}"
            ),
            Self::DropLabels => format!(
                "DELETE FROM a2a_task_labels WHERE task_id = ?1 \
                 AND (key, value) NOT IN (SELECT key, value FROM json_each(?33)) AND {APPLIED}"
            ),
            Self::AddLabels => format!(
                "INSERT INTO a2a_task_labels SELECT ?1, key, value FROM json_each(?33) \
                 WHERE {APPLIED} ON CONFLICT DO NOTHING"
            ),
            Self::DropPush => {
                format!("DELETE FROM a2a_push_configs WHERE task_id = ?1 AND {APPLIED}")
            }
            Self::AddPush => format!(
                "INSERT INTO a2a_push_configs SELECT ?1, key, value ->> 'config_id', \
                 value ->> 'key_id', value ->> 'config' FROM json_each(?34) WHERE {APPLIED}"
            ),
        }
    }
}

fn steps(mutation: &Mutation) -> impl Iterator<Item = Step> {
    let guard = match &mutation.before {
        None => Step::Insert,
        Some(_) if mutation.delete => Step::Delete,
        Some(before) if indexed(before) == indexed(&mutation.head) => Step::UpdateUnindexed,
        Some(_) => Step::Update,
    };
    let Mutation { writes_body, writes_change, .. } = *mutation;
    let steps = [
        (guard, true),
        (Step::Trim, mutation.trim_through.is_some()),
        (Step::Body, writes_body),
        (Step::Change, writes_change && !writes_body),
        (Step::EventOnly, writes_change && writes_body),
        (Step::DropLabels, mutation.labels.is_some()),
        (Step::AddLabels, mutation.labels.is_some()),
        (Step::DropPush, mutation.push.is_some()),
        (Step::AddPush, mutation.push.is_some()),
    ];
    steps.into_iter().filter_map(|(step, needed)| needed.then_some(step))
}

fn indexed(head: &Head) -> impl PartialEq {
    let Head { owner, context_id, state, status_time, ended_at, trim_since, lease_token, .. } =
        head;
    (owner, context_id, state, status_time, ended_at, trim_since, lease_token)
}

/// Returns the ids of the stale mutations. With `commit`, the batch is its own transaction.
pub(super) async fn apply(
    connection: &mut SqliteConnection,
    batch: &[&Mutation],
    commit: bool,
) -> sqlx::Result<Vec<String>> {
    let mut stale = Vec::new();
    for (index, mutation) in batch.iter().enumerate() {
        let (begins, commits) = (commit && index == 0, commit && index + 1 == batch.len());
        if !apply_one(connection, mutation, begins, commits).await? {
            stale.push(mutation.head.id.clone());
        }
    }
    Ok(stale)
}

async fn apply_one(
    connection: &mut SqliteConnection,
    mutation: &Mutation,
    begins: bool,
    commits: bool,
) -> sqlx::Result<bool> {
    let statements = (begins.then(|| "BEGIN IMMEDIATE".to_owned()).into_iter())
        .chain(steps(mutation).map(Step::text))
        .chain(commits.then(|| "COMMIT".to_owned()));
    let head = &mutation.head;
    let mut query = sqlx::query(AssertSqlSafe(statements.collect::<Vec<_>>().join(";")))
        .bind(&head.id) // 1
        .bind(&head.owner)
        .bind(&head.context_id)
        .bind(state_name(&head.state))
        .bind(&head.status_time) // 5
        .bind(head.version)
        .bind(head.write_id)
        .bind(head.revision)
        .bind(head.created_at)
        .bind(head.updated_at) // 10
        .bind(head.ended_at)
        .bind(head.size)
        .bind(head.status_size)
        .bind(head.message_count)
        .bind(head.artifact_count) // 15
        .bind(head.folded_version)
        .bind(head.listed_version)
        .bind(head.pending_size)
        .bind(head.events_from)
        .bind(head.trim_version) // 20
        .bind(head.trim_since)
        .bind(head.shard)
        .bind(head.lease_token)
        .bind(mutation.lease_ms)
        .bind(mutation.before.as_ref().map(|before| before.revision)) // 25
        .bind(mutation.trim_through);
    for text in mutation.texts.columns() {
        query = query.bind(text); // 27 to 31
    }
    let query =
        query.bind(&mutation.event).bind(json(&mutation.labels)?).bind(json(&mutation.push)?);
    let results: Vec<_> = connection.execute_many(query).try_collect().await?;
    let guard = results.get(usize::from(begins));
    Ok(guard.is_some_and(|result| result.rows_affected() > 0))
}

fn json(value: &Option<impl serde::Serialize>) -> sqlx::Result<Option<String>> {
    let text = value.as_ref().map(serde_json::to_string).transpose();
    text.map_err(|error| sqlx::Error::Encode(error.into()))
}
