//! What a replica needs in order to show that it is alive: a thread and a connection that no agent can
//! block, and a lock that dies with its process.
//!
//! On Postgres that is an advisory lock of the connection's session. On SQLite it is a lock on an empty
//! file, in a folder beside the database.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use super::queries::heartbeats::{self, HeartbeatRow, RollCall};
use super::{Begin, Database, Dialect, PoolPermit, Session};
use crate::error::Result;

/// A thread with a runtime of its own, which ends when this is dropped.
pub(super) struct OwnThread {
    runtime: Handle,
    _stop: oneshot::Sender<()>,
}

impl OwnThread {
    fn start() -> io::Result<Self> {
        let ((_stop, stopped), (started, handle)) =
            (oneshot::channel(), std::sync::mpsc::channel());
        std::thread::Builder::new().name("a2a-heartbeat".to_owned()).spawn(move || {
            match Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    let _ = started.send(Ok(runtime.handle().clone()));
                    let _ = runtime.block_on(stopped);
                }
                Err(error) => _ = started.send(Err(error)),
            }
        })?;
        Ok(Self { runtime: handle.recv().map_err(io::Error::other)??, _stop })
    }
}

/// What a committed heartbeat has found.
pub(crate) struct Beat {
    /// The id of the session that holds the replica's lock, if one does.
    pub lock_session: Option<i64>,
    pub rival: Option<String>,
}

/// One replica's use of the reserved connection, and its lock.
pub(crate) struct Lifeline {
    db: Arc<Database>,
    replica_id: i64,
    lock_file: Option<File>,
    /// False while the connection cannot hold the lock, so that it is not asked between beats.
    has_session: bool,
}

impl Lifeline {
    pub fn new(db: Arc<Database>, replica_id: i64) -> Self {
        Self { db, replica_id, lock_file: None, has_session: false }
    }

    /// Commits the heartbeat. With `may_have_rival`, it first looks for another type than the row's. If
    /// there is one, the row is written as that of a replica that has no type and resumes nothing.
    pub async fn beat(&mut self, mut row: HeartbeatRow, may_have_rival: bool) -> Result<Beat> {
        let _permit = self.turn_to_write(Duration::from_millis(row.period_ms as u64 / 8)).await;
        let mut session = self.session().await?;
        let lock_session = self.hold_lock(&mut session).await?;
        row.has_lock = lock_session.is_some();
        session.begin(Begin::Write).await?;
        let written = async {
            let mut rival = None;
            if let Some(own) = row.agent_type.as_ref().filter(|_| may_have_rival) {
                rival = heartbeats::rival_type(&mut session, own).await?;
            }
            if rival.is_some() {
                (row.agent_type, row.resumes) = (None, false);
            }
            heartbeats::beat(&mut session, &row, self.db.settings.relaxed_durability).await?;
            Ok(Beat { lock_session, rival })
        };
        match written.await {
            Ok(beat) => session.commit().await.map(|()| beat),
            Err(error) => {
                session.rollback().await;
                Err(error)
            }
        }
    }

    /// Whether a lost connection could take the lock with it, so that it must be checked often.
    pub fn has_session(&self) -> bool {
        self.has_session
    }

    /// The id of the session that holds the lock now.
    pub async fn check(&mut self) -> Result<Option<i64>> {
        let mut session = self.session().await?;
        self.hold_lock(&mut session).await
    }

    async fn session(&self) -> Result<Session> {
        match &self.db.reserved {
            Some(pool) => Session::reserved(&self.db, pool).await,
            None => self.db.writer().await,
        }
    }

    async fn hold_lock(&mut self, session: &mut Session) -> Result<Option<i64>> {
        let id = self.replica_id;
        if self.db.dialect() == Dialect::Sqlite {
            if let (None, Some(path)) = (&self.lock_file, self.db.lock_path(id)) {
                self.lock_file = lock(path)
                    .inspect_err(|error| tracing::debug!(%error, "no lock file could be made"))
                    .ok();
            }
            return Ok(self.lock_file.as_ref().map(|_| id));
        }
        // The server is refusing the rest of the store, which can do nothing without this connection.
        if self.db.is_crowded() && self.db.driver.is_down_to_one_connection() {
            session.share();
        }
        // A shared connection may be closed at any time, which would look like our death.
        let holder = match self.db.reserved.as_ref().is_some_and(|pool| session.is_of(pool)) {
            true => session.run(|connection| connection.hold_lock(id)).await?,
            false => None,
        };
        self.has_session = holder.is_some();
        Ok(holder)
    }

    /// Deletes the heartbeat, and gives up the lock.
    pub async fn leave(self) -> Result<()> {
        {
            let _permit = self.turn_to_write(Duration::MAX).await;
            heartbeats::leave(self.session().await?, self.replica_id).await?;
        }
        self.db.remove_lock_file(self.replica_id);
        self.release().await
    }

    /// Gives up the lock, which tells other replicas that this one has died.
    pub async fn release(self) -> Result<()> {
        match self.has_session {
            true => self.session().await?.run(|it| it.release_lock(self.replica_id)).await,
            false => Ok(()),
        }
    }

    /// On SQLite a busy lane would always take the write lock first, so we wait in line with it. Its
    /// thread may be blocked, though, so we do not wait for long.
    async fn turn_to_write(&self, limit: Duration) -> Option<PoolPermit> {
        // Without a connection of our own we take the writer's, and so its turn.
        self.db.reserved.as_ref()?;
        let limit = limit.min(Duration::from_secs(1));
        tokio::time::timeout(limit, self.db.write_permit()).await.ok()?.ok()?
    }
}

fn lock(path: PathBuf) -> io::Result<File> {
    path.parent().map(fs::create_dir_all).transpose()?;
    let file = File::create(path)?;
    file.try_lock()?;
    Ok(file)
}

impl Database {
    /// Runs `work` on the heartbeats' thread. If there can be none, it shares the caller's runtime.
    pub fn spawn_apart(&self, work: impl Future<Output = ()> + Send + 'static) {
        let start = || {
            let warn = |error: &_| tracing::warn!(%error, "heartbeats have no thread of their own");
            OwnThread::start().inspect_err(warn).ok()
        };
        match self.heartbeat_thread.get_or_init(start) {
            Some(thread) => drop(thread.runtime.spawn(work)),
            None => drop(tokio::spawn(work)),
        }
    }

    pub async fn roll_call(self: &Arc<Self>) -> Result<RollCall> {
        let mut roll = heartbeats::roll_call(self).await?;
        let look = |id| match File::open(self.lock_path(id)?).ok()?.try_lock_shared() {
            Err(TryLockError::Error(_)) => None,
            taken => Some((id, taken.is_ok())),
        };
        let with_locks = roll.heartbeats.iter().filter(|it| it.has_lock);
        roll.is_lock_free.extend(with_locks.filter_map(|it| look(it.id)));
        Ok(roll)
    }

    /// Call it once the replica's heartbeat is deleted.
    pub fn remove_lock_file(&self, replica_id: i64) {
        // An empty file that stays does no harm.
        let _ = self.lock_path(replica_id).map(fs::remove_file);
    }

    fn lock_path(&self, replica_id: i64) -> Option<PathBuf> {
        Some(self.driver.lock_folder()?.join(format!("{replica_id:x}")))
    }
}
