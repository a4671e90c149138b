//! Mutations as the arguments of `a2a_apply_v3`, which a migration defines.

use std::time::Duration;

use serde::Serialize;
use sqlx::postgres::PgConnection;

use super::records::{job_record, job_texts, record, task_record};
use crate::db::job_fields::JobFields;
use crate::db::random_id;
use crate::db::sql::durability;
use crate::model::delivery::DeliveryEdit;
use crate::model::mutation::{Mutation, Related, RestoredRows};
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
    $7::text[]::a2a_extra_v1[], $8::text[]::a2a_job_v3[], $9::text[]::a2a_job_v3[], \
    $10::text[]::a2a_job_v3[], $11::text[]::a2a_receipt_v3[], $12, $13, $14, $15::jsonb, $16), ",
    durability!("$17"),
);

/// What few writes have, for one task.
#[derive(Serialize)]
struct Side<'a> {
    id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    agent: Option<&'a str>,
    /// Whether the job and the signal that it waits for may now both be there.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    may_wake: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    signal: Option<&'a SignalEdit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    deliveries: Option<&'a DeliveryEdit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reply: Option<&'a ReceiptEdit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    restored: Option<&'a RestoredRows>,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_error: Option<&'a Option<String>>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    timeline: &'a [TimelineRow],
}

impl<'a> Side<'a> {
    fn of(row: &'a TaskRow, related: &'a Related) -> Option<Self> {
        let side = Self {
            id: &row.id,
            agent: row.agent.as_deref().filter(|_| related.follows_agent),
            may_wake: related.may_wake_job(),
            signal: related.signal.as_ref(),
            deliveries: related.deliveries.as_ref(),
            reply: related.receipt.as_ref().filter(|it| matches!(it, ReceiptEdit::Reply { .. })),
            restored: related.restored.as_deref(),
            last_error: related.last_error.as_ref(),
            timeline: &related.timeline,
        };
        let is_empty = matches!(
            side,
            Self {
                id: _,
                agent: None,
                may_wake: false,
                signal: None,
                deliveries: None,
                reply: None,
                restored: None,
                last_error: None,
                timeline: []
            }
        );
        (!is_empty).then_some(side)
    }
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
    new_jobs: Vec<String>,
    changed_jobs: Vec<String>,
    closed_jobs: Vec<String>,
    /// Each has its key first, to be sorted by.
    receipts: Vec<(&'a str, String)>,
    deleted_jobs: Vec<&'a str>,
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
        if let Some(edit) = &related.run {
            self.add_job(row, edit);
        }
        if let Some(ReceiptEdit::Put { receipt, version }) = &related.receipt {
            let texts = [id, &receipt.key, &receipt.content].map(Some);
            self.receipts
                .push((&receipt.key, record(&texts, &[*version, receipt.keep_ms].map(Some))));
        }
        self.sides.extend(Side::of(row, related));
        Ok(())
    }

    fn add_job(&mut self, task: &'a TaskRow, edit: &'a RunEdit) {
        if let RunEdit::Delete | RunEdit::Restore(_) = edit {
            self.deleted_jobs.push(&task.id);
        }
        let jobs = match edit {
            RunEdit::Put { .. } | RunEdit::Restore(_) => &mut self.new_jobs,
            RunEdit::Update { .. } => &mut self.changed_jobs,
            RunEdit::Close { .. } => &mut self.closed_jobs,
            RunEdit::Delete => return,
        };
        let fields = JobFields::of(edit);
        jobs.push(job_record(&fields, task, self.texts.len() as i64));
        self.texts.extend(job_texts(&fields));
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
    arguments.receipts.sort_unstable();
    let sides = json(&Some(arguments.sides).filter(|sides| !sides.is_empty()))?;
    let records = [
        arguments.inserts,
        arguments.updates,
        arguments.trims,
        arguments.bodies,
        arguments.changes,
        arguments.moves,
        arguments.extras,
        arguments.new_jobs,
        arguments.changed_jobs,
        arguments.closed_jobs,
        arguments.receipts.into_iter().map(|(_, record)| record).collect(),
    ];
    let query = records.into_iter().fold(sqlx::query_scalar(APPLY), |query, it| query.bind(it));
    let query = query.bind(arguments.deleted_jobs).bind(arguments.deletes);
    let query = query.bind(arguments.texts).bind(sides);
    let query = query.bind(lock_wait.as_millis() as i64).bind(relaxed_durability);
    // Only reading to the end of the reply shows that the commit went through.
    let rows: Vec<Vec<String>> = query.fetch_all(connection).await?;
    Ok(rows.concat())
}
