//! Mutations as the arguments of `a2a_apply_v3`, which a migration defines.

use std::fmt::Write;
use std::time::Duration;

use serde::Serialize;
use sqlx::postgres::PgConnection;

use crate::db::random_id;
use crate::db::sql::durability;
use crate::model::delivery::DeliveryEdit;
use crate::model::mutation::{Mutation, RestoredRows};
use crate::model::receipt::ReceiptEdit;
use crate::model::row::TaskRow;
use crate::model::run::RunEdit;
use crate::model::signal::SignalEdit;
use crate::model::state::state_name;
use crate::model::timeline::TimelineRow;

pub(in crate::db) const APPLY: &str = concat!(
    "SELECT a2a_apply_v3(\
    $1::text[]::a2a_head_v3[], $2::text[]::a2a_head_v3[], $3::text[]::a2a_part_v1[], \
    $4::text[]::a2a_part_v1[], $5::text[]::a2a_part_v1[], $6::text[]::a2a_move_v3[], \
    $7::text[]::a2a_extra_v1[], $8, $9, $10::jsonb, $11), ",
    durability!("$12"),
);

/// What is written beside one task.
#[derive(Serialize)]
struct Side<'a> {
    id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    agent: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    run: Option<&'a RunEdit>,
    /// For a new job.
    #[serde(flatten)]
    whose: Option<Whose<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    signal: Option<&'a SignalEdit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    deliveries: Option<&'a DeliveryEdit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    receipt: Option<&'a ReceiptEdit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    restored: Option<&'a RestoredRows>,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_error: Option<&'a Option<String>>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    timeline: &'a [TimelineRow],
}

#[derive(Serialize)]
struct Whose<'a> {
    owner: &'a str,
    context_id: &'a str,
}

/// A composite value in Postgres's text form, which it reads far faster than JSON.
fn record(texts: &[Option<&str>], numbers: &[Option<i64>]) -> String {
    let mut record = String::with_capacity(64 + 16 * (texts.len() + numbers.len()));
    record.push('(');
    for text in texts {
        if let Some(text) = text {
            record.push('"');
            for c in text.chars() {
                if matches!(c, '"' | '\\') {
                    record.push('\\');
                }
                record.push(c);
            }
            record.push('"');
        }
        record.push(',');
    }
    for number in numbers {
        if let Some(number) = number {
            let _ = write!(record, "{number}");
        }
        record.push(',');
    }
    record.pop();
    record + ")"
}

fn task_record(row: &TaskRow, before: Option<&TaskRow>) -> String {
    let (owner, agent, state) =
        (row.owner.as_deref(), row.agent.as_deref(), state_name(&row.state));
    record(
        &[Some(&row.id), owner, agent, Some(&row.context_id), Some(state), Some(&row.status_time)],
        &[
            Some(row.version),
            Some(row.write_id),
            Some(row.revision),
            Some(row.created_at),
            Some(row.updated_at),
            row.ended_at,
            Some(row.size),
            Some(row.status_size),
            row.message_count,
            row.artifact_count,
            Some(row.folded_version),
            Some(row.listed_version),
            Some(row.pending_size),
            row.events_from,
            row.trim_version,
            row.trim_since,
            Some(row.shard),
            row.lease_token,
            before.map(|before| before.revision),
        ],
    )
}

fn json(value: &Option<impl Serialize>) -> sqlx::Result<Option<String>> {
    let text = value.as_ref().map(serde_json::to_string).transpose();
    text.map_err(|error| sqlx::Error::Encode(error.into()))
}

/// What the batch does, by kind of statement. Payloads travel in `texts`, so that they need no
/// escaping.
#[derive(Default)]
struct BatchArguments<'a> {
    inserts: Vec<String>,
    updates: Vec<String>,
    trims: Vec<String>,
    bodies: Vec<String>,
    changes: Vec<String>,
    moves: Vec<String>,
    extras: Vec<String>,
    deletes: Vec<&'a str>,
    texts: Vec<Option<&'a str>>,
    sides: Vec<Side<'a>>,
}

impl<'a> BatchArguments<'a> {
    fn add(&mut self, mutation: &'a Mutation) -> sqlx::Result<()> {
        let (row, related) = match mutation {
            Mutation::Insert { row, related, .. } => {
                self.inserts.push(task_record(row, None));
                self.count(row, 1);
                (row, related)
            }
            Mutation::Update { before, row, related, .. } => {
                self.updates.push(task_record(row, Some(before)));
                if (&before.state, &before.owner, &before.agent)
                    != (&row.state, &row.owner, &row.agent)
                {
                    self.count(before, -1);
                    self.count(row, 1);
                }
                (row, related)
            }
            Mutation::Delete { before } => {
                // The function tells that a guard held by the revision that it leaves.
                let guard = TaskRow { revision: random_id(), ..before.clone() };
                self.updates.push(task_record(&guard, Some(before)));
                // The delete trigger does the counting.
                self.deletes.push(&before.id);
                return Ok(());
            }
        };
        let id = row.id.as_str();
        if let Some(version) = mutation.trim_through() {
            self.trims.push(record(&[Some(id)], &[Some(version), None, None]));
        }
        if let Some(body) = mutation.body() {
            let body = self.part(id, row.version, row.write_id, body.columns());
            self.bodies.push(body);
        }
        for change in mutation.changes() {
            let texts = change.payload.columns().into_iter().chain([change.event.as_deref()]);
            let change = self.part(id, change.version, change.write_id, texts);
            self.changes.push(change);
        }
        if related.labels.is_some() || related.push.is_some() {
            let (labels, push) = (json(&related.labels)?, json(&related.push)?);
            self.extras.push(record(&[Some(id), labels.as_deref(), push.as_deref()], &[]));
        }
        let (run, deliveries) = (related.run.as_ref(), related.deliveries.as_ref());
        let (receipt, timeline) = (related.receipt.as_ref(), &related.timeline[..]);
        let (restored, last_error) = (related.restored.as_deref(), related.last_error.as_ref());
        let agent = row.agent.as_deref().filter(|_| related.follows_agent);
        let whose = matches!(run, Some(RunEdit::Put { .. } | RunEdit::Restore(_))).then(|| Whose {
            owner: row.owner.as_deref().unwrap_or_default(),
            context_id: &row.context_id,
        });
        let signal = related.signal.as_ref();
        let has_rows =
            deliveries.is_some() || receipt.is_some() || restored.is_some() || signal.is_some();
        if agent.is_some()
            || run.is_some()
            || has_rows
            || last_error.is_some()
            || !timeline.is_empty()
        {
            self.sides.push(Side {
                id,
                agent,
                run,
                whose,
                signal,
                deliveries,
                receipt,
                restored,
                last_error,
                timeline,
            });
        }
        Ok(())
    }

    fn count(&mut self, row: &TaskRow, tasks: i64) {
        for owner in [Some(""), row.owner.as_deref()].into_iter().filter(Option::is_some) {
            let key =
                [Some(row.id.as_str()), owner, row.agent.as_deref(), Some(state_name(&row.state))];
            self.moves
                .push(record(&key, &[row.owner.is_some().into(), row.shard, tasks].map(Some)));
        }
    }

    fn part(
        &mut self,
        id: &str,
        version: i64,
        write_id: i64,
        texts: impl IntoIterator<Item = Option<&'a str>>,
    ) -> String {
        let at = self.texts.len() as i64;
        self.texts.extend(texts);
        record(&[Some(id)], &[version, write_id, at].map(Some))
    }
}

/// Returns the ids of the stale mutations.
pub(super) async fn apply(
    connection: &mut PgConnection,
    batch: &[&Mutation],
    lock_wait: Duration,
    relaxed_durability: bool,
) -> sqlx::Result<Vec<String>> {
    let mut arguments = BatchArguments::default();
    batch.iter().try_for_each(|mutation| arguments.add(mutation))?;
    let BatchArguments {
        inserts,
        updates,
        trims,
        bodies,
        changes,
        moves,
        extras,
        deletes,
        texts,
        sides,
    } = arguments;
    let sides = json(&Some(sides).filter(|sides| !sides.is_empty()))?;
    let records = [inserts, updates, trims, bodies, changes, moves, extras];
    let query = records.into_iter().fold(sqlx::query_scalar(APPLY), |query, it| query.bind(it));
    let query = query.bind(deletes).bind(texts).bind(sides);
    let query = query.bind(lock_wait.as_millis() as i64).bind(relaxed_durability);
    // Only reading to the end of the reply shows that the commit went through.
    let rows: Vec<Vec<String>> = query.fetch_all(connection).await?;
    Ok(rows.concat())
}
