//! Keeps disk space in a file beside the database, so that deletes work on a full disk.
//!
//! A delete must be written to the log before it frees anything, and SQLite cannot even open a
//! database without room for the log's index.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use fs4::FileExt;
use parking_lot::Mutex;

use super::file::{for_owner, with_suffix};

/// Enough to move a full log into the file, and then to log a batch of deletes.
const BYTES: u64 = 16 << 20;

/// Enough for the index of a log of 100 MB.
pub(super) const BYTES_TO_OPEN: u64 = 256 << 10;

/// Another process may use the reserve up, so it is checked this often.
const CHECK_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct Reserve {
    path: PathBuf,
    /// `None` until this process has written, so that reading a database makes no file.
    next_check: Mutex<Option<Instant>>,
}

impl Reserve {
    pub(super) fn beside(database: &Path) -> Self {
        Self { path: with_suffix(database, "-reserve"), next_check: Mutex::default() }
    }

    /// Call it before each write.
    pub(super) fn keep_filled(&self) {
        let (mut next_check, now) = (self.next_check.lock(), Instant::now());
        if next_check.is_none_or(|due| due <= now) {
            *next_check = Some(now + CHECK_INTERVAL);
            self.fill();
        }
    }

    /// Call it once the log is gone.
    pub(super) fn close(&self) {
        if self.next_check.lock().is_some() {
            self.fill();
        }
    }

    /// It takes at most half of the room that there is, so it never fills a disk itself.
    fn fill(&self) {
        let fill = || -> io::Result<()> {
            let file = for_owner().write(true).create(true).open(&self.path)?;
            let own = file.metadata()?.len();
            let wanted = BYTES.min(own.saturating_add(fs4::available_space(&self.path)?) / 2);
            if wanted > own { file.allocate(wanted) } else { Ok(()) }
        };
        if let Err(error) = fill() {
            tracing::debug!(%error, "no disk space could be reserved for deletes");
        }
    }

    /// Gives up to this many bytes back to the disk. Returns whether there were any.
    pub(super) fn release(&self, bytes: u64) -> bool {
        *self.next_check.lock() = Some(Instant::now() + CHECK_INTERVAL);
        let release = || -> io::Result<bool> {
            let file = File::options().write(true).open(&self.path)?;
            let own = file.metadata()?.len();
            file.set_len(own.saturating_sub(bytes)).map(|()| own > 0)
        };
        release().unwrap_or(false)
    }
}
