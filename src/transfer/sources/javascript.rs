//! The official JavaScript SDK's `DatabaseTaskStore`, whose key is tenant, user and id.

use a2a::TaskPushNotificationConfig;
use chrono::DateTime;
use serde_json::json;

use super::ImportSource;
use super::sdk_rows::{Sdk, config_json, task_json};
use crate::db::queries::sdk_tables::{Layout, SdkConfigRow, SdkTaskRow};
use crate::error::Result;
use crate::model::json::fields::{Fields, Json, Notes, string};
use crate::model::json::reader;
use crate::model::write::Provenance;
use crate::transfer::backup::Record;

/// The SDK's name for a caller who is not signed in.
const NO_USER: &str = "unknown";

pub(in crate::transfer) const SDK: Sdk =
    Sdk { source: ImportSource::JavascriptSdk, layout: Layout::Javascript, record, push_config };

fn record(row: &SdkTaskRow, notes: &mut Notes) -> Result<Record> {
    let mut task = task_json(row, notes)?;
    // The state and time columns repeat the status, so they count only where that is missing.
    if let Some(status) = task.get_mut("status").filter(|status| status.is_null())
        && let Some(state) = &row.status_state
    {
        let millis = row.status_millis.as_deref().and_then(|millis| millis.parse().ok());
        let time = millis.filter(|millis| *millis != 0).and_then(DateTime::from_timestamp_millis);
        *status = json!({"state": state, "timestamp": time});
    }
    let task = reader::task(Json::new(task.into(), notes))?;
    let owner = owner(row.tenant.as_deref().unwrap_or(""), row.owner.as_deref().unwrap_or(NO_USER));
    Ok(Record {
        provenance: Some(Provenance { owner, ..Provenance::default() }),
        ..Record::plain(task)
    })
}

/// No two pairs get the same owner, since the only slash that is not escaped follows a tenant.
fn owner(tenant: &str, user: &str) -> Option<String> {
    let escaped = |name: &str| name.replace('%', "%25").replace('/', "%2F");
    match (tenant, user) {
        ("", NO_USER | "") => None,
        ("", user) => Some(escaped(user)),
        (tenant, user) => Some(format!("{}/{}", escaped(tenant), escaped(user))),
    }
}

fn push_config(
    row: &SdkConfigRow,
    task: &SdkTaskRow,
    notes: &mut Notes,
) -> Result<TaskPushNotificationConfig> {
    let mut fields = Fields::of(config_json(row, notes)?)?;
    // The SDK takes a config without a version for 0.3.
    if !fields.optional("wireVersion", string)?.is_some_and(|version| version.starts_with('1')) {
        fields.notes.add("a webhook was registered for A2A 0.3, and will be sent A2A 1.0");
    }
    let mut config = reader::push_config_from(&mut fields)?;
    config.tenant.take_if(|own| own.is_empty());
    if let Some(tenant) = task.tenant.as_ref().filter(|tenant| !tenant.is_empty())
        && config.tenant.replace(tenant.clone()).is_some_and(|own| own != *tenant)
    {
        fields.notes.leave_out("tenant");
    }
    Ok(config)
}
