//! Moving tasks in and out: export, backup and import. All of it streams.

mod backup;
mod export;
mod from_database;
mod from_json;
mod from_python;
mod import;
mod splitter;
mod text;

pub use self::export::ExportFormat;
pub use self::import::{ImportOptions, ImportReport};
