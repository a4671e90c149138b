//! The parts of a backup's line that hold a task's run, deliveries, receipts, signals, timeline and last
//! error.
//! Each is left out where the task has none.

use std::collections::HashSet;

use chrono::{DateTime, SecondsFormat};
use serde_json::{Value, json};

use crate::model::belongings::{Belongings, CarriedDelivery};
use crate::model::body::to_json;
use crate::model::delivery::DeliveryTrouble;
use crate::model::json::fields::{Fields, Json, Read, expected, flaw, list, string};
use crate::model::json::reader;
use crate::model::limits::{MAX_KEY_BYTES, is_key};
use crate::model::reason::storable_error;
use crate::model::receipt::ReceiptRow;
use crate::model::run::{JobState, RunRow, WholeJob};
use crate::model::signal::SignalRow;
use crate::model::state::state_named;
use crate::model::time;
use crate::model::timeline::{MAX_ENTRIES, TimelineRow};

const NANOS_PER_MS: i64 = 1_000_000;

pub(super) fn time_to_json(nanos: i64) -> String {
    DateTime::from_timestamp_nanos(nanos).to_rfc3339_opts(SecondsFormat::Nanos, true)
}

fn ms_to_json(ms: i64) -> String {
    time_to_json(ms.saturating_mul(NANOS_PER_MS))
}

pub(super) fn write(belongings: &Belongings, record: &mut Value) {
    let Belongings { job, deliveries, receipts, signals, timeline, last_error } = belongings;
    if let Some(text) = last_error {
        record["lastError"] = json!(text);
    }
    if let Some(job) = job {
        let run = &job.row;
        record["run"] = without_nulls(json!({
            "agent": run.agent,
            "agentType": run.agent_type,
            "state": run.state,
            "acceptedAt": time_to_json(run.accepted_at),
            "acceptedVersion": run.accepted_version,
            "attempt": run.attempt,
            "crashes": run.crashes,
            "retries": (run.retries > 0).then_some(run.retries),
            "wakesAt": run.run_at_ms.map(ms_to_json),
            "signal": run.signal,
            "lastError": run.last_error,
            "holdsContext": run.holds_context.then_some(true),
            "hasAsked": run.has_asked,
            "isResumable": run.is_resumable,
            "deadline": job.deadline_ms.map(ms_to_json),
            "request": job.request,
            "keyId": job.key_id,
            "headers": job.headers,
            "prior": job.prior,
            "checkpoint": job.checkpoint,
            "previousCheckpoint": job.previous_checkpoint,
            "checkpointTask": job.checkpoint_task,
            "cancel": job.cancel,
        }));
    }
    let deliveries = deliveries.iter().map(|it| {
        json!({
            "configId": it.config_id,
            "agent": it.agent,
            "behindAt": it.behind_at,
            "givenUpAfter": it.given_up_after,
            "lastStatus": it.trouble.last_status,
            "lastError": it.trouble.last_error,
            "skipped": (it.trouble.skipped > 0).then_some(it.trouble.skipped),
            "goneUrl": it.trouble.gone_url,
            "isFinished": it.is_finished.then_some(true),
        })
    });
    let receipts = receipts.iter().map(|it| {
        json!({
            "key": it.key,
            "content": it.content,
            "version": it.version,
            "expiresAt": ms_to_json(it.expires_ms),
            "replyId": it.reply_id,
        })
    });
    let timeline = timeline.iter().map(|it| {
        json!({"at": time_to_json(it.at), "state": it.state, "cause": it.cause, "replica": it.replica})
    });
    let signals =
        signals.iter().map(|it| json!({"name": it.name, "key": it.key, "payload": it.payload}));
    let lists: [(_, Vec<_>); 4] = [
        ("deliveries", deliveries.collect()),
        ("receipts", receipts.collect()),
        ("signals", signals.collect()),
        ("timeline", timeline.collect()),
    ];
    for (name, items) in lists.into_iter().filter(|(_, items)| !items.is_empty()) {
        record[name] = items.into_iter().map(without_nulls).collect();
    }
}

fn without_nulls(mut object: Value) -> Value {
    object.as_object_mut().into_iter().for_each(|it| it.retain(|_, value| !value.is_null()));
    object
}

pub(super) fn read(record: &mut Fields<'_>, task_id: &str) -> Read<Belongings> {
    let mut timeline = record.or_default("timeline", list(entry))?;
    timeline.drain(..timeline.len().saturating_sub(MAX_ENTRIES as usize));
    let mut deliveries = record.or_default("deliveries", list(delivery))?;
    deliveries.sort_by(|a, b| a.config_id.cmp(&b.config_id));
    if deliveries.windows(2).any(|pair| pair[0].config_id == pair[1].config_id) {
        return Err(flaw("names a config twice").within("deliveries"));
    }
    let mut signals = record.or_default("signals", list(signal))?;
    signals.iter_mut().zip(1..).for_each(|(signal, position)| signal.position = position);
    if HashSet::<_>::from_iter(signals.iter().map(|it| &it.key)).len() < signals.len() {
        return Err(flaw("has a key twice").within("signals"));
    }
    Ok(Belongings {
        signals,
        job: record.optional("run", job)?.map(Box::new),
        deliveries,
        receipts: record.or_default("receipts", list(|json| receipt(json, task_id)))?,
        timeline,
        last_error: record.optional("lastError", string)?.as_deref().map(storable_error),
    })
}

fn job(json: Json<'_>) -> Read<WholeJob> {
    let mut fields = Fields::of(json)?;
    let state = |json: Json<'_>| {
        serde_json::from_value::<JobState>(json.value).map_err(|_| flaw("is not a run's state"))
    };
    Ok(WholeJob {
        row: RunRow {
            agent: fields.required("agent", name)?,
            agent_type: fields.optional("agentType", name)?,
            state: fields.required("state", state)?,
            accepted_at: fields.required("acceptedAt", nanos)?,
            accepted_version: fields.required("acceptedVersion", count)?,
            attempt: fields.required("attempt", count)?,
            crashes: fields.or_default("crashes", count)?,
            retries: fields.or_default("retries", count)?,
            run_at_ms: fields.optional("wakesAt", nanos)?.map(|nanos| nanos / NANOS_PER_MS),
            signal: fields.optional("signal", key)?,
            last_error: fields.optional("lastError", string)?.as_deref().map(storable_error),
            holds_context: fields.or_default("holdsContext", flag)?,
            has_asked: fields.or_default("hasAsked", flag)?,
            is_resumable: fields.or_default("isResumable", flag)?,
            ..RunRow::default()
        },
        deadline_ms: fields.optional("deadline", nanos)?.map(|nanos| nanos / NANOS_PER_MS),
        checkpoint_version: None,
        request: fields.optional("request", storable)?,
        key_id: fields.optional("keyId", storable)?,
        headers: fields.optional("headers", storable)?,
        prior: fields.optional("prior", storable)?,
        checkpoint: fields.optional("checkpoint", storable)?,
        previous_checkpoint: fields.optional("previousCheckpoint", storable)?,
        checkpoint_task: fields.optional("checkpointTask", storable)?,
        cancel: fields.optional("cancel", storable)?,
    })
}

fn delivery(json: Json<'_>) -> Read<CarriedDelivery> {
    let mut fields = Fields::of(json)?;
    Ok(CarriedDelivery {
        config_id: fields.required("configId", config_id)?,
        agent: fields.required("agent", name)?,
        behind_at: fields.optional("behindAt", count)?,
        given_up_after: fields.or_default("givenUpAfter", count)?,
        trouble: DeliveryTrouble {
            last_status: fields.optional("lastStatus", count)?,
            last_error: fields.optional("lastError", string)?.as_deref().map(storable_error),
            refusals: 0,
            skipped: fields.or_default("skipped", count)?,
            gone_url: fields.optional("goneUrl", count)?,
        },
        is_finished: fields.or_default("isFinished", flag)?,
    })
}

fn receipt(json: Json<'_>, task_id: &str) -> Read<ReceiptRow> {
    let mut fields = Fields::of(json)?;
    Ok(ReceiptRow {
        key: fields.required("key", name)?,
        content: fields.required("content", name)?,
        task_id: task_id.to_owned(),
        version: fields.required("version", count)?,
        expires_ms: fields.required("expiresAt", nanos)? / NANOS_PER_MS,
        reply_id: fields.optional("replyId", storable)?,
    })
}

/// Its position comes from its place in the list.
fn signal(json: Json<'_>) -> Read<SignalRow> {
    let mut fields = Fields::of(json)?;
    Ok(SignalRow {
        position: 0,
        name: fields.required("name", key)?,
        key: fields.required("key", key)?,
        write_id: 0,
        payload: fields.optional("payload", storable)?,
    })
}

fn entry(json: Json<'_>) -> Read<TimelineRow> {
    let mut fields = Fields::of(json)?;
    let state = |json: Json<'_>| {
        Some(string(json)?)
            .filter(|it| state_named(it).is_some())
            .ok_or_else(|| flaw("is not a state"))
    };
    Ok(TimelineRow {
        at: fields.required("at", nanos)?,
        state: fields.required("state", state)?,
        cause: fields.required("cause", name)?,
        replica: fields.optional("replica", name)?,
    })
}

pub(super) fn nanos(json: Json<'_>) -> Read<i64> {
    time::nanos(reader::time(json)?).map_err(|error| flaw(error.to_string()))
}

/// Postgres cannot store NUL in text.
pub(super) fn storable(json: Json<'_>) -> Read<String> {
    match string(json)? {
        text if text.contains('\0') => Err(flaw("holds a NUL character")),
        text => Ok(text),
    }
}

/// A text that an index may hold. The store writes none that comes near this length.
fn name(json: Json<'_>) -> Read<String> {
    match storable(json)? {
        text if text.len() > 2048 => Err(flaw("is longer than 2,048 bytes")),
        text => Ok(text),
    }
}

/// A signal's name, or the hash of its key.
fn key(json: Json<'_>) -> Read<String> {
    Some(string(json)?)
        .filter(|text| !text.is_empty() && is_key(text))
        .ok_or_else(|| flaw("is empty, holds NUL or is longer than 512 bytes"))
}

/// It stays JSON, as it is stored.
fn config_id(json: Json<'_>) -> Read<String> {
    let text = storable(json)?;
    match serde_json::from_str::<Option<String>>(&text) {
        Ok(id) if id.as_ref().is_none_or(|id| id.len() <= MAX_KEY_BYTES) => {
            to_json(&id).map_err(|error| flaw(error.to_string()))
        }
        _ => Err(flaw("is not a config's id, as JSON")),
    }
}

fn count(json: Json<'_>) -> Read<i64> {
    let count = json.value.as_i64().filter(|count| (0..1 << 62).contains(count));
    count.ok_or_else(|| flaw("is not a whole number from 0 up"))
}

fn flag(json: Json<'_>) -> Read<bool> {
    json.value.as_bool().ok_or_else(|| expected("true or false", &json.value))
}
