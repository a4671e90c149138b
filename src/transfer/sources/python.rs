//! The official Python SDK's `DatabaseTaskStore`. Each row may be in 0.3 or 1.x format.

use a2a::TaskPushNotificationConfig;
use serde_json::json;

use super::ImportSource;
use super::sdk_rows::{Sdk, config_json, task_json};
use crate::db::queries::sdk_tables::{Layout, SdkConfigRow, SdkTaskRow};
use crate::error::{Error, Result};
use crate::model::json::fields::{Json, Notes};
use crate::model::json::reader;
use crate::model::write::Provenance;
use crate::transfer::backup::Record;

/// The Python SDK's upgrade gives this owner to rows that had none.
const NO_OWNER: &str = "legacy_v03_no_user_info";

/// The Python SDK encrypts push configs as Fernet tokens, which all start this way.
const FERNET_PREFIX: &[u8] = b"gAAAA";

pub(in crate::transfer) const SDK: Sdk =
    Sdk { source: ImportSource::PythonSdk, layout: Layout::Python, record, push_config };

fn record(row: &SdkTaskRow, notes: &mut Notes) -> Result<Record> {
    let mut task = task_json(row, notes)?;
    // Without their tenants, two users of one name would see each other's tasks.
    if row.tenant.as_ref().is_some_and(|tenant| !tenant.is_empty()) {
        return Err(Error::Invalid(
            "it has a tenant, which the Python SDK's table does not; in a copy of the source, make \
             the tenant a part of the owner and empty its column"
                .to_owned(),
        ));
    }
    // The 1.x SDK cannot tell an absent list from an empty one, and stores both as empty.
    if row.protocol_version.as_deref() == Some("1.0") {
        task.retain(|_, value| *value != json!([]));
    }
    // It also stores a task that was never given a status.
    if let Some(status) = task.get_mut("status").filter(|status| status.is_null()) {
        *status = json!({});
        notes.add("a task has no status, so its state is unspecified");
    }
    let task = reader::task(Json::new(task.into(), notes))?;
    let owner = owner(&row.owner).map(String::from);
    Ok(Record {
        provenance: Some(Provenance { owner, ..Provenance::default() }),
        ..Record::plain(task)
    })
}

fn owner(column: &Option<String>) -> Option<&str> {
    column.as_deref().filter(|owner| !["", NO_OWNER].contains(owner))
}

fn push_config(
    row: &SdkConfigRow,
    task: &SdkTaskRow,
    notes: &mut Notes,
) -> Result<TaskPushNotificationConfig> {
    let refused = |reason: &str| Err(Error::Invalid(reason.to_owned()));
    if owner(&row.owner).zip(owner(&task.owner)).is_some_and(|(own, of_task)| own != of_task) {
        return refused("it belongs to another owner than its task");
    }
    if row.data.starts_with(FERNET_PREFIX) {
        return refused("the Python SDK encrypted it; its client must register it again");
    }
    Ok(reader::push_config(config_json(row, notes)?)?)
}
