//! One reader for each kind of source. All of them yield a [`Record`](super::backup::Record).

mod a2a;
mod a2a_01;
pub(super) mod javascript;
mod pixcode;
pub(super) mod python;
pub(super) mod saved;
pub(super) mod sdk_rows;

use std::collections::HashSet;
use std::fmt;

use serde::Serialize;

/// A kind of source that an import recognised.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ImportSource {
    /// This store's backup.
    Backup,
    /// This store's database.
    Database,
    /// The official Python SDK's database.
    PythonSdk,
    /// The official JavaScript SDK's database.
    JavascriptSdk,
    /// A JSON-RPC reply.
    JsonRpcReply,
    /// A page that `ListTasks` returned.
    ListTasksPage,
    /// pixcode's tasks.
    Pixcode,
    /// Tasks in A2A 1.0 JSON.
    #[serde(rename = "a2a-1.0")]
    TasksV1_0,
    /// Tasks in A2A 0.3 JSON.
    #[serde(rename = "a2a-0.3")]
    TasksV0_3,
    /// Tasks in A2A 0.1 JSON.
    #[serde(rename = "a2a-0.1")]
    TasksV0_1,
}

pub(super) type Sources = HashSet<ImportSource>;

impl fmt::Display for ImportSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Backup => "an a2a-sql-store backup",
            Self::Database => "an a2a-sql-store database",
            Self::PythonSdk => "the Python SDK's database",
            Self::JavascriptSdk => "the JavaScript SDK's database",
            Self::JsonRpcReply => "a JSON-RPC reply",
            Self::ListTasksPage => "a ListTasks page",
            Self::Pixcode => "pixcode's tasks",
            Self::TasksV1_0 => "A2A 1.0 tasks",
            Self::TasksV0_3 => "A2A 0.3 tasks",
            Self::TasksV0_1 => "A2A 0.1 tasks",
        })
    }
}
