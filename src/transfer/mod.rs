//! Moving tasks in and out: export, backup and import. Each holds a bounded part of the data at a time.

mod advanced;
mod backup;
mod backup_belongings;
mod export;
mod from_database;
mod from_json;
mod from_sdk_tables;
mod import;
mod report;
mod sources;
mod splitter;
mod text;

pub use self::export::ExportFormat;
pub use self::import::ImportOptions;
pub use self::report::ImportReport;
pub use self::sources::ImportSource;
