//! Importing what other stores wrote, and what people saved by hand.

mod javascript;
mod misreading;
mod owner;
mod pixcode;
mod saved;

use a2a_sql_store::{ImportOptions, ImportReport, SqlTaskStore};
use serde_json::{Value, json};

use crate::support::*;

/// Imports after a dry run, which must give the same report.
async fn import_with(
    store: &SqlTaskStore,
    input: impl AsRef<[u8]>,
    options: ImportOptions,
) -> ImportReport {
    let dry = store.import(input.as_ref(), &options.clone().dry_run(true), |_| {}).await.unwrap();
    let report = store.import(input.as_ref(), &options, |_| {}).await.unwrap();
    assert_eq!(dry, report);
    report
}

async fn import(store: &SqlTaskStore, input: &Value) -> ImportReport {
    import_with(store, input.to_string(), replacing()).await
}

fn replacing() -> ImportOptions {
    ImportOptions::new().replace(true)
}

fn problems(report: &ImportReport) -> String {
    Vec::from_iter(report.problems.iter().map(ToString::to_string)).join("\n")
}

fn sources(report: &ImportReport) -> Value {
    json!(report)["sources"].take()
}

async fn stored_json(store: &SqlTaskStore, id: &str) -> Value {
    json!(stored(store, id).await)
}

async fn owner_of(store: &SqlTaskStore, id: &str) -> Option<String> {
    store.record(id).await.unwrap().unwrap().owner
}

/// However it is saved, `file` gives the same tasks from the same sources.
async fn assert_imports_however_saved(db: &Db, store: &SqlTaskStore, file: &Value) {
    let windows = format!("\u{feff}{file:#}\n").replace('\n', "\r\n");
    let files: [Vec<u8>; 6] = [
        file.to_string().into(),
        format!("{file:#}").into(),
        String::from_iter(format!("{file:#}").split_inclusive('\n').map(str::trim_start)).into(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        format!("\u{feff}{file}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
        windows.into(),
    ];
    let mut clean = None;
    for file in files {
        db.execute("DELETE FROM a2a_tasks").await;
        let report = import_with(store, file, ImportOptions::new()).await;
        assert!(report.is_clean() && report.created > 0, "{report:?}");
        let result = (all_tasks(store).await, sources(&report), report.notes.len());
        assert_eq!(*clean.get_or_insert_with(|| result.clone()), result);
    }
}
