//! Which file a SQLite URL opens, and whether it is safe to.

use std::ffi::OsString;
use std::fs::OpenOptions;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::db::warn_of_setup;
use crate::error::{Error, Result};

pub(super) fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = OsString::from(path);
    name.push(suffix);
    name.into()
}

/// Refuses to open `path` while a file beside it has the same name plus white space: a newline, or
/// `trailing`, which followed the URL. That file may hold the tasks, and `path` would start empty.
pub(super) fn check_has_no_lookalike(path: &Path, trailing: &str) -> Result<()> {
    let suffixes = [trailing, "\n", "\r\n"].into_iter().filter(|suffix| !suffix.is_empty());
    let Some(lookalike) = suffixes.map(|it| with_suffix(path, it)).find(|it| it.exists()) else {
        return Ok(());
    };
    let new_name = match path.exists() {
        false => format!("{path:?}"),
        true => format!("a new name, and then merge that into {path:?} with `a2a-store import`"),
    };
    Err(Error::Config(format!(
        "there is a database {lookalike:?}, whose name ends in white space; stop every server, and \
         rename it, with its -wal file, to {new_name}"
    )))
}

/// `immutable=true` makes SQLite pass over the log, where a crash leaves the latest commits.
pub(super) fn check_has_no_log(path: &Path) -> Result<()> {
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let logs = ["-wal", "-journal"].map(|suffix| with_suffix(&path, suffix));
    match logs.iter().find(|log| log.metadata().is_ok_and(|log| log.len() > 0)) {
        None => Ok(()),
        Some(log) => Err(Error::Config(format!(
            "immutable=true would ignore the commits in {log:?}; leave it out, and if the folder \
             cannot be written, copy both files to one that can"
        ))),
    }
}

/// The file will hold task text and credentials, and SQLite gives its log the same mode. If this
/// fails, SQLite's own attempt says why.
pub(super) fn create_for_owner(path: &Path) {
    // Closing any handle to a file drops the process's locks on it, so none may be taken meanwhile.
    static CREATING: Mutex<()> = Mutex::new(());
    let _creating = CREATING.lock();
    if !path.exists() {
        drop(for_owner().append(true).create(true).open(path));
    }
}

/// A file that is created with these options can be used only by its owner.
pub(super) fn for_owner() -> OpenOptions {
    #[cfg_attr(not(unix), expect(unused_mut))]
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options
}

/// An empty file, as `touch` or a volume mount leaves, becomes a new database too.
pub(super) fn restrict_if_empty(path: &Path) {
    #[cfg(unix)]
    if let Ok(file) = path.metadata()
        && file.is_file()
        && file.len() == 0
        && std::os::unix::fs::MetadataExt::mode(&file) & 0o077 != 0
        && let Err(cause) =
            std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o600))
    {
        warn_of_setup(format_args!(
            "others can read {path:?}, and its mode cannot be changed: {cause}"
        ));
    }
}

/// Whether this version of SQLite can damage a database when two connections write and checkpoint
/// at the same instant. Its notes call that the WAL-reset bug.
pub(super) fn has_wal_reset_bug(version: &str) -> bool {
    match Vec::from_iter(version.split('.').map_while(|part| part.parse::<u32>().ok()))[..] {
        [3, 44, patch, ..] => patch < 6,
        [3, 50, patch, ..] => patch < 7,
        [3, minor, patch, ..] => (minor, patch) < (51, 3),
        _ => false,
    }
}

#[test]
fn the_versions_with_the_wal_reset_bug_are_known() {
    let fixed = ["3.44.6", "3.50.7", "3.51.3", "3.54.1", "4.0.0"];
    assert_eq!(fixed.map(has_wal_reset_bug), [false; 5]);
    assert_eq!(["3.44.5", "3.46.0", "3.50.6", "3.51.2"].map(has_wal_reset_bug), [true; 4]);
}
