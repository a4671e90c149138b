//! Export and import.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use a2a_sql_store::{Error, ExportFormat, ImportOptions, ImportReport, SqlTaskStore, TaskQuery};
use serde_json::json;
use tokio::fs::{self, File, OpenOptions};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::args::{Export, Format, Global, Import};
use crate::failure::{Failure, Outcome};
use crate::terminal::{self, counted, print_either, safe, warn};

const SQLITE_MAGIC: &[u8] = b"SQLite format 3\0";

pub async fn export(store: &SqlTaskStore, export: &Export, json: bool) -> Outcome {
    let format = match export.format {
        Format::Backup => ExportFormat::Backup,
        Format::V1 => ExportFormat::V1,
        Format::V03 => ExportFormat::V03,
    };
    let path = export.output.as_deref().filter(|path| *path != "-");
    let bar = match path.is_none() && io::stdout().is_terminal() {
        true => indicatif::ProgressBar::hidden(),
        false => terminal::progress("Exporting", Some(store.count(&TaskQuery::new()).await?)),
    };
    let progress = |tasks| bar.set_position(tasks);
    let Some(path) = path else {
        return Ok(store.export(format, tokio::io::stdout(), progress).await.map(drop)?);
    };
    let mut output = Output::create(path).await.map_err(|cause| at(path, &cause))?;
    let tasks = match store.export(format, &mut output.file, progress).await {
        Ok(tasks) => tasks,
        Err(damage @ Error::Corrupt { .. }) => {
            let kept = output.temporary.take().unwrap_or_else(|| path.to_owned());
            return Err(Failure::Incomplete(format!(
                "{damage}; the tasks that could be read are in {}, and `verify` names the rest",
                kept.display()
            )));
        }
        Err(error) => return Err(error.into()),
    };
    output.put_in_place(path).await.map_err(|cause| at(path, &cause))?;
    drop(bar);
    let text = format!("Exported {} to {}", counted(tasks, "task"), safe(&path.to_string_lossy()));
    print_either(json, json!({"tasks": tasks}), text)
}

/// A file that takes its name only once it is whole, so a failed export spares the last good one.
struct Output {
    file: File,
    temporary: Option<PathBuf>,
}

impl Output {
    async fn create(path: &Path) -> io::Result<Self> {
        let existing = fs::metadata(path).await.ok();
        if existing.as_ref().is_some_and(|it| !it.is_file()) {
            // A pipe or a device must be written to, not replaced.
            return Ok(Self {
                file: OpenOptions::new().write(true).open(path).await?,
                temporary: None,
            });
        }
        if existing.is_some() && is_sqlite(path).await? {
            return Err(io::Error::other("this is a SQLite database, and will not be overwritten"));
        }
        let temporary = path.with_added_extension(format!("{}.partial", std::process::id()));
        let mut options = OpenOptions::new();
        #[cfg(unix)]
        options.mode(0o600);
        let file = options.write(true).create_new(true).open(&temporary).await?;
        Ok(Self { file, temporary: Some(temporary) })
    }

    async fn put_in_place(&mut self, path: &Path) -> io::Result<()> {
        let Some(temporary) = &self.temporary else {
            return Ok(());
        };
        self.file.sync_all().await?;
        fs::rename(temporary, path).await?;
        self.temporary = None;
        #[cfg(unix)]
        if let Some(folder) = std::path::absolute(path)?.parent() {
            File::open(folder).await?.sync_all().await?;
        }
        Ok(())
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.temporary.iter().for_each(|temporary| _ = std::fs::remove_file(temporary));
    }
}

enum Source {
    Database(String),
    Text(Box<dyn AsyncRead + Unpin>),
}

impl Source {
    async fn open(source: &Path) -> Result<Self, Failure> {
        let text = source.to_string_lossy();
        if text == "-" {
            return Ok(Self::Text(Box::new(tokio::io::stdin())));
        }
        if text.starts_with("sqlite:") || text.contains("://") {
            return Ok(Self::Database(text.into_owned()));
        }
        let opened = async {
            let kind = fs::metadata(source).await?;
            if kind.is_dir() {
                return Err(io::ErrorKind::IsADirectory.into());
            }
            if kind.is_file() && is_sqlite(source).await? {
                return Ok(Self::Database(format!(
                    "sqlite:{}",
                    text.replace('%', "%25").replace('?', "%3F")
                )));
            }
            Ok(Self::Text(Box::new(File::open(source).await?)))
        };
        opened.await.map_err(|cause| at(source, &cause))
    }
}

pub async fn import(global: &Global, import: &Import) -> Outcome {
    let (url, options) = (global.url()?, global.options()?);
    let source = Source::open(&import.source).await?;
    // A dry run creates nothing, so an empty database in memory stands in for a missing one.
    let is_missing = import.dry_run && !options.pending_migrations(url).await?.is_empty();
    let store = options.connect(if is_missing { "sqlite::memory:" } else { url }).await?;

    let mut how = ImportOptions::new().replace(import.replace).dry_run(import.dry_run);
    how = import.tasks_table.iter().fold(how, ImportOptions::tasks_table);
    how = import.push_configs_table.iter().fold(how, ImportOptions::push_configs_table);
    let bar = terminal::progress("Importing", None);
    let progress = |records| bar.set_position(records);
    let report = match source {
        Source::Database(url) => store.import_database(&url, &how, progress).await,
        Source::Text(text) => store.import(text, &how, progress).await,
    };
    drop(bar);
    store.close().await;
    print_report(&report?, import.dry_run, global.json)
}

fn print_report(report: &ImportReport, dry_run: bool, json: bool) -> Outcome {
    if !json {
        report.notes.iter().for_each(|note| warn(format_args!("note: {note}")));
        terminal::warn_of(&report.problems, report.problem_count);
    }
    let text = format!(
        "{} {} and {}: {} new, {} replaced, {} already there, {}",
        if dry_run { "Would import" } else { "Imported" },
        counted(report.created + report.replaced, "task"),
        counted(report.push_configs, "push config"),
        report.created,
        report.replaced,
        report.skipped,
        counted(report.problem_count, "problem"),
    );
    let mut value = json!(report);
    value["dryRun"] = dry_run.into();
    let printed = print_either(json, value, text);
    if report.is_clean() {
        printed
    } else {
        Err(Failure::Incomplete("not everything could be imported".to_owned()))
    }
}

async fn is_sqlite(path: &Path) -> io::Result<bool> {
    let mut start = Vec::new();
    File::open(path).await?.take(SQLITE_MAGIC.len() as u64).read_to_end(&mut start).await?;
    Ok(start == SQLITE_MAGIC)
}

fn at(path: &Path, cause: &io::Error) -> Failure {
    Failure::Incomplete(format!("{}: {cause}", path.display()))
}
