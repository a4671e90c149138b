//! Mutations as the arguments of `a2a_apply_v1`, which the migration defines.

use serde::Serialize;
use sqlx::postgres::PgConnection;

use crate::db::rows::{Head, Labels, Mutation, PushRow, state_name};

/// A commit waits for the disk even on a server whose default is not to, unless `$8` relaxes it.
pub(in crate::db) const APPLY: &str = "SELECT a2a_apply_v1($1::text::json, $2, $3, $4, $5, $6, $7), \
    CASE WHEN $8 THEN set_config('synchronous_commit', 'off', true) \
    WHEN current_setting('synchronous_commit') = 'off' \
    THEN set_config('synchronous_commit', 'on', true) END";

/// Everything but the payloads, which travel as plain text beside it.
#[derive(Serialize)]
struct Write<'a> {
    #[serde(flatten)]
    head: &'a Head,
    action: &'static str,
    was_revision: Option<i64>,
    was_owner: Option<&'a str>,
    was_state: Option<&'static str>,
    lease_ms: Option<i64>,
    body: bool,
    change: bool,
    trim_through: Option<i64>,
    labels: Option<&'a Labels>,
    push: Option<&'a [PushRow]>,
}

impl<'a> Write<'a> {
    fn of(mutation: &'a Mutation) -> Self {
        let before = mutation.before.as_ref();
        Self {
            head: &mutation.head,
            action: match before {
                None => "insert",
                Some(_) if mutation.delete => "delete",
                Some(_) => "update",
            },
            was_revision: before.map(|head| head.revision),
            was_owner: before.and_then(|head| head.owner.as_deref()),
            was_state: before.map(|head| state_name(&head.state)),
            lease_ms: mutation.lease_ms,
            body: mutation.writes_body,
            change: mutation.writes_change,
            trim_through: mutation.trim_through,
            labels: mutation.labels.as_ref(),
            push: mutation.push.as_deref(),
        }
    }
}

/// Returns the ids of the stale mutations.
pub(super) async fn apply(
    connection: &mut PgConnection,
    batch: &[&Mutation],
    relaxed_durability: bool,
) -> sqlx::Result<Vec<String>> {
    let writes: Vec<_> = batch.iter().map(|mutation| Write::of(mutation)).collect();
    let writes =
        serde_json::to_string(&writes).map_err(|error| sqlx::Error::Encode(error.into()))?;
    let mut query = sqlx::query_scalar(APPLY).bind(writes);
    for column in 0..5 {
        let texts: Vec<_> = batch.iter().map(|mutation| mutation.texts.columns()[column]).collect();
        query = query.bind(texts);
    }
    let events: Vec<_> = batch.iter().map(|mutation| mutation.event.as_deref()).collect();
    // Only reading to the end of the reply shows that the commit went through.
    let rows: Vec<Vec<String>> =
        query.bind(events).bind(relaxed_durability).fetch_all(connection).await?;
    Ok(rows.concat())
}
