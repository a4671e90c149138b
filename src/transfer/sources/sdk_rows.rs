//! What the rows of the official SDKs' databases have in common.

use a2a::TaskPushNotificationConfig;
use serde_json::{Map, Value};

use super::ImportSource;
use crate::db::queries::sdk_tables::{JSON_COLUMNS, Layout, SdkConfigRow, SdkTaskRow};
use crate::error::{Error, Result};
use crate::model::json::fields::{self, Json, Notes};
use crate::transfer::backup::Record;

/// How one SDK's rows are read.
pub(in crate::transfer) struct Sdk {
    pub source: ImportSource,
    pub layout: Layout,
    pub record: fn(&SdkTaskRow, &mut Notes) -> Result<Record>,
    pub push_config:
        fn(&SdkConfigRow, &SdkTaskRow, &mut Notes) -> Result<TaskPushNotificationConfig>,
}

/// The row as a task's JSON, with a null for each empty column.
pub(super) fn task_json(row: &SdkTaskRow, notes: &mut Notes) -> Result<Map<String, Value>> {
    if let Some(column) = row.unreadable_column {
        return Err(Error::Invalid(format!("{column}: not valid UTF-8")));
    }
    let mut task = Map::new();
    task.insert("id".to_owned(), row.key.id().into());
    task.insert("contextId".to_owned(), row.context_id.clone().into());
    for (column, text) in JSON_COLUMNS.into_iter().zip(&row.json) {
        let text = text.as_deref().filter(|text| !text.is_empty()).unwrap_or("null");
        let value = fields::parse(text, notes).map_err(|error| {
            Error::Invalid(format!("{column}: not valid JSON: {}", fields::cause(&error)))
        })?;
        task.insert(column.to_owned(), value);
    }
    Ok(task)
}

/// The parser's message is left out, since it could quote a credential.
pub(super) fn config_json<'a>(row: &SdkConfigRow, notes: &'a mut Notes) -> Result<Json<'a>> {
    let value = str::from_utf8(&row.data).ok().and_then(|text| fields::parse(text, notes).ok());
    let value = value.ok_or_else(|| Error::Invalid("it is not valid JSON".to_owned()))?;
    Ok(Json::new(value, notes))
}
