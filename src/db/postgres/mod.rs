//! Postgres. No statement needs session state, prepared statements apart, so poolers work.
//! Only the lock of a replica does, and behind a pooler it is not taken.

pub(super) mod apply;
mod connect;
mod parameters;
mod passfile;
mod records;
mod session_locks;
mod standby;
mod startup;
mod tls;
mod url;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use sqlx::migrate::Migrator;
use sqlx::postgres::{
    PgConnectOptions, PgConnection, PgDatabaseError, PgListener, PgPool, PgPoolOptions, PgSeverity,
};
use sqlx::{AssertSqlSafe, Connection as _};

use self::connect::{Connected, Connector, Facts, guards, marked_direct, setting_ms};
use self::session_locks::SessionLocks;
use self::url::Servers;
use super::driver::{Bounds, Connection, Held, Location, PoolSize, USUAL_LOCK_WAIT, classify};
use super::retry::server_limit;
use super::sql::{CHANNEL, LOCK_CLASS, Sql, durability, quoted};
use super::{Apply, Arg, Begin, Dialect, Driver, Fetch, Row, Settings, warn_of_setup};
use crate::error::{DatabaseError, Error, Fault, Result};
use crate::model::mutation::Mutation;

/// A hung listener looks just like a quiet one, so a long silence starts a new connection.
const LISTENER_SILENCE: Duration = Duration::from_secs(60);

pub(crate) struct Postgres {
    connector: Arc<Connector>,
    /// The application's pool, and whether its connections have the guards.
    pool: Option<(PgPool, OnceLock<bool>)>,
    settings: Settings,
}

impl Postgres {
    pub fn open(url: &str, settings: &mut Settings) -> Result<Self> {
        let servers = url::parse(url, settings)?;
        Ok(Self {
            connector: Connector::new(servers, settings),
            pool: None,
            settings: settings.clone(),
        })
    }

    pub fn on_pool(pool: PgPool, settings: &Settings) -> Self {
        let hosts = vec![PgConnectOptions::clone(&pool.connect_options())];
        let connector = Connector::new(Servers { hosts, ..Servers::default() }, settings);
        Self { connector, pool: Some((pool, OnceLock::new())), settings: settings.clone() }
    }

    fn own(
        &self,
        connection: PgConnection,
        facts: &Facts,
        _counted: Option<Arc<()>>,
    ) -> Box<dyn Connection> {
        Box::new(PostgresConnection {
            held: Held::Own(connection),
            is_guarded: facts.is_guarded,
            settings: self.settings.clone(),
            session_locks: facts.is_direct.then(SessionLocks::default),
            _counted,
        })
    }

    async fn borrow(
        &self,
        pool: &PgPool,
        is_guarded: &OnceLock<bool>,
    ) -> Result<PostgresConnection> {
        let mut connection = pool.acquire().await.map_err(|error| classify(&error, fault_of))?;
        let is_guarded = match is_guarded.get() {
            Some(known) => *known,
            None => {
                let facts = Facts::of(&mut connection).await?;
                *is_guarded.get_or_init(|| facts.is_guarded)
            }
        };
        let (held, settings) = (Held::Borrowed(connection), self.settings.clone());
        Ok(PostgresConnection { held, is_guarded, settings, session_locks: None, _counted: None })
    }
}

#[async_trait]
impl Driver for Postgres {
    fn dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    fn location(&self) -> Location {
        let options = self.connector.current();
        let host = options.get_socket().map(|socket| socket.display().to_string());
        let server = (host.unwrap_or_else(|| options.get_host().to_owned()), options.get_port());
        let name = options.get_database().unwrap_or(options.get_username()).to_owned();
        Location { server: Some(server), name }
    }

    fn hosts(&self) -> u32 {
        self.connector.hosts() as u32
    }

    fn pool_size(&self, max_connections: usize) -> PoolSize {
        let lanes = (max_connections / 4).clamp(1, 8);
        let (writers, reserved) = if max_connections >= 4 { (lanes, 1) } else { (0, 0) };
        let readers = max_connections - writers - reserved;
        PoolSize { readers, writers, lanes, has_reserved: true }
    }

    async fn connect(&self) -> Result<Box<dyn Connection>> {
        let Some((pool, is_guarded)) = &self.pool else {
            let Connected { connection, facts, counted } = self.connector.connect().await?;
            return Ok(self.own(connection, &facts, Some(counted)));
        };
        Ok(Box::new(self.borrow(pool, is_guarded).await?))
    }

    async fn connect_apart(&self) -> Result<Box<dyn Connection>> {
        let Some((pool, is_guarded)) = &self.pool else {
            return self.connect().await;
        };
        // A connection of the application's pool depends on the threads of the runtime that opened it.
        // A copy of the pool opens one on ours, and still runs the application's hooks.
        let plain = PgConnectOptions::clone(&pool.connect_options());
        for options in [marked_direct(plain.clone()), plain] {
            let copy = pool.options().clone().min_connections(0).max_connections(1);
            let copy = copy.acquire_timeout(self.settings.connect_timeout / 3);
            if let Ok(connection) = copy.connect_lazy_with(options).acquire().await {
                let mut connection = connection.detach();
                let facts = Facts::of(&mut connection).await?;
                return Ok(self.own(connection, &facts, None));
            }
        }
        // The server may have no connection beyond the pool's.
        let borrowed = self.borrow(pool, is_guarded).await?;
        Ok(Box::new(PostgresConnection { held: borrowed.held.into_own(), ..borrowed }))
    }

    fn is_down_to_one_connection(&self) -> bool {
        self.connector.open_connections() == 1
    }

    async fn listen(&self) -> Result<BoxStream<'static, String>> {
        // A listener keeps its connection for good, so it gets a pool of its own.
        let options = self.connector.fresh(self.connector.current()).await;
        let pool = PgPoolOptions::new()
            .max_connections(1)
            .connect_lazy_with(options.application_name("a2a-sql-store listener"));
        let mut listener = PgListener::connect_with(&pool).await.map_err(failed)?;
        listener.eager_reconnect(false);
        listener.listen(CHANNEL).await.map_err(failed)?;
        Ok(Box::pin(futures::stream::unfold(listener, |mut listener| async move {
            let heard = tokio::time::timeout(LISTENER_SILENCE, listener.try_recv()).await;
            let payload = heard.ok()?.ok()??.payload().to_owned();
            Some((payload, listener))
        })))
    }
}

struct PostgresConnection {
    held: Held<sqlx::Postgres>,
    /// Whether the session has the guards. If not, each read takes a transaction that sets them.
    is_guarded: bool,
    settings: Settings,
    /// `None` if a pooler may stand between us and the session.
    session_locks: Option<SessionLocks>,
    _counted: Option<Arc<()>>,
}

impl PostgresConnection {
    async fn run(&mut self, sql: impl sqlx::SqlSafeStr) -> Result<()> {
        sqlx::raw_sql(sql).execute(self.held.get()).await.map(drop).map_err(failed)
    }

    fn begin_sql(&self, mode: &str, limit: Duration) -> String {
        let set = guards(limit, &self.settings)
            .map(|(name, value)| format!("; SET LOCAL {name} = {value}"));
        format!("BEGIN ISOLATION LEVEL {mode}{}", set.concat())
    }

    /// Starts a transaction for one statement if the session's guards will not do for it. A retry
    /// may take longer than they allow.
    async fn guard(&mut self, bounds: Bounds, is_guarded: bool) -> Result<bool> {
        if bounds.in_transaction || (is_guarded && bounds.limit <= self.settings.attempt_timeout) {
            return Ok(false);
        }
        match self.run(AssertSqlSafe(self.begin_sql("READ COMMITTED", bounds.limit))).await {
            Ok(()) => Ok(true),
            Err(error) => Err(self.roll_back(error).await),
        }
    }

    async fn unguard<T>(&mut self, has_begun: bool, result: Result<T>) -> Result<T> {
        let ended = match result {
            Ok(value) if has_begun => self.run("COMMIT").await.map(|()| value),
            result => result,
        };
        match ended {
            Err(error) if has_begun => Err(self.roll_back(error).await),
            ended => ended,
        }
    }

    /// The session knows nothing of this transaction, so a connection that stays in it counts as lost.
    async fn roll_back(&mut self, error: Error) -> Error {
        if error.fault() == Some(Fault::Lost) || self.run("ROLLBACK").await.is_ok() {
            return error;
        }
        DatabaseError::new(Fault::Lost, format!("could not roll back after: {error}")).into()
    }
}

#[async_trait]
impl Connection for PostgresConnection {
    async fn fetch(&mut self, sql: Sql<'_>, args: &[Arg<'_>], bounds: Bounds) -> Result<Vec<Row>> {
        let has_begun = self.guard(bounds, self.is_guarded).await?;
        let rows = Fetch::fetch(self.held.get(), sql, args).await;
        self.unguard(has_begun, rows).await
    }

    async fn begin(&mut self, kind: Begin, Bounds { limit, lock_wait, .. }: Bounds) -> Result<()> {
        let sql = match kind {
            // The idle limit frees the rows of a process that is paused while it holds them.
            Begin::Write => format!(
                "{}; SET LOCAL lock_timeout = {}; SET LOCAL idle_in_transaction_session_timeout = {}",
                self.begin_sql("READ COMMITTED", limit),
                lock_wait.as_millis(),
                self.settings.idle_in_transaction_ms(),
            ),
            // An export goes at its reader's pace. Only Postgres 17 and later have the second limit.
            Begin::Snapshot => format!(
                "{}; SET LOCAL idle_in_transaction_session_timeout = 0{}",
                self.begin_sql("REPEATABLE READ READ ONLY", limit),
                match self.held.get().server_version_num() {
                    Some(170_000..) => "; SET LOCAL transaction_timeout = 0",
                    _ => "",
                },
            ),
        };
        self.run(AssertSqlSafe(sql)).await
    }

    async fn execute(&mut self, sql: &'static str) -> Result<()> {
        self.run(sql).await
    }

    async fn apply(&mut self, batch: &[&Mutation], bounds: Bounds) -> Result<Vec<String>> {
        // The apply function brings its own guards.
        let (has_begun, relaxed) =
            (self.guard(bounds, true).await?, self.settings.relaxed_durability);
        let stale =
            apply::apply(self.held.get(), batch, bounds.lock_wait, relaxed).await.map_err(failed);
        self.unguard(has_begun, stale).await
    }

    async fn probe(&mut self) -> Result<()> {
        // A commit that waits for a standby outlasts its client, so only one probe may be doing so.
        let one_at_a_time = format!(
            "SELECT pg_advisory_xact_lock({}, 'a2a_tasks'::regclass::oid::int)",
            LOCK_CLASS + 1
        );
        self.run(AssertSqlSafe(one_at_a_time)).await.map_err(|error| match error.cause() {
            Some(cause) if error.fault() == Some(Fault::Locked) => {
                let context =
                    "an earlier check has yet to commit, as when a synchronous standby is away";
                cause.clone().with_context(context).into()
            }
            _ => error,
        })?;
        let apply = format!("a2a_apply_v3({}, NULL, 1000)", ["'{}'"; 14].join(", "));
        // These touch no row, and need the rights that any task's writes do.
        let may_insert = ["a2a_tasks", "a2a_task_bodies", "a2a_task_changes", "a2a_task_counts"]
            .map(|table| format!("INSERT INTO {table} SELECT * FROM {table} WHERE false; "));
        let may_change = "UPDATE a2a_tasks SET shard = shard WHERE false; \
            UPDATE a2a_task_bodies SET status = status WHERE false; \
            UPDATE a2a_task_counts SET tasks = tasks WHERE false; \
            DELETE FROM a2a_task_changes WHERE false";
        let durable = durability!("relaxed")
            .replace("relaxed", &self.settings.relaxed_durability.to_string());
        self.run(AssertSqlSafe(format!(
            "SELECT {apply}, {durable}; {}{may_change}; {}",
            may_insert.concat(),
            standby::WRITE_NOTHING,
        )))
        .await
    }

    async fn await_standbys(&mut self) -> Result<()> {
        // Whatever goes wrong here, the commit before it may or may not last.
        standby::wait(self.held.get()).await.map_err(|error| classify(&error, |_| Fault::Lost))
    }

    async fn adopt(&mut self) -> Result<()> {
        let settings =
            "SELECT current_setting('server_encoding'), current_setting('synchronous_commit')";
        let settings = sqlx::query_as(settings).fetch_one(self.held.get()).await;
        let (encoding, synchronous_commit): (String, String) = settings.map_err(failed)?;
        if synchronous_commit == "local" && !self.settings.relaxed_durability {
            warn_of_setup(
                "synchronous_commit is `local`, so no commit waits for a standby: acknowledged \
                 writes survive a crash of this server, but a failover can lose the last of them",
            );
        }
        match encoding.as_str() {
            "UTF8" | "SQL_ASCII" => Ok(()),
            _ => Err(Error::Config(format!(
                "the database's encoding is {encoding}, which cannot hold every task; use UTF8"
            ))),
        }
    }

    async fn migrate(&mut self, migrator: &Migrator, baseline: i64, limit: Duration) -> Result<()> {
        let begin = format!(
            "{}; SET LOCAL statement_timeout = {}; SET LOCAL lock_timeout = {}; \
             SELECT pg_advisory_xact_lock({LOCK_CLASS}, 0)",
            self.begin_sql("READ COMMITTED", limit),
            setting_ms(server_limit(limit)),
            setting_ms(self.settings.timeout),
        );
        let begun = self.held.get().begin_with(AssertSqlSafe(begin));
        let mut transaction = begun.await.map_err(failed)?;
        if let Some(schema) = &self.settings.schema {
            // `IF NOT EXISTS` would need the right to create schemas even where this one exists.
            let exists = sqlx::query("SELECT 1 FROM pg_namespace WHERE nspname = $1").bind(schema);
            if exists.fetch_optional(&mut *transaction).await.map_err(failed)?.is_none() {
                let create =
                    sqlx::query(AssertSqlSafe(format!("CREATE SCHEMA {}", quoted(schema))));
                create.execute(&mut *transaction).await.map_err(failed)?;
            }
        }
        super::migrate::run(migrator, baseline, &mut *transaction, failed).await?;
        transaction.commit().await.map_err(failed)
    }

    fn is_borrowed(&self) -> bool {
        self.held.is_borrowed()
    }

    async fn hold_lock(&mut self, key: i64) -> Result<Option<i64>> {
        match &mut self.session_locks {
            Some(locks) => locks.hold(self.held.get(), key).await.map_err(failed),
            None => Ok(None),
        }
    }

    async fn release_lock(&mut self, key: i64) -> Result<()> {
        match &mut self.session_locks {
            Some(locks) => locks.release(self.held.get(), key).await.map_err(failed),
            None => Ok(()),
        }
    }

    async fn close(self: Box<Self>) {
        self.held.close().await;
    }

    fn abandon(self: Box<Self>) {
        if let Held::Borrowed(connection) = self.held {
            drop(connection.detach());
        }
    }
}

#[async_trait]
impl Fetch for PgConnection {
    fn dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    async fn fetch(&mut self, sql: Sql<'_>, args: &[Arg<'_>]) -> Result<Vec<Row>> {
        let query =
            args.iter().fold(sqlx::query(sql.text(Dialect::Postgres)), |query, arg| match *arg {
                Arg::Int(value) => query.bind(value),
                Arg::Text(value) => query.bind(value),
                Arg::Texts(values) => query.bind(values),
            });
        let rows = query.fetch_all(self).await.map_err(failed)?;
        Ok(rows.into_iter().map(Row::new).collect())
    }
}

#[async_trait]
impl Apply for PgConnection {
    async fn apply(&mut self, batch: &[&Mutation]) -> Result<Vec<String>> {
        apply::apply(self, batch, USUAL_LOCK_WAIT, false).await.map_err(failed)
    }
}

/// An error that ends the session says nothing of what it had committed, whatever its code.
pub(super) fn failed(error: sqlx::Error) -> Error {
    let reported = error.as_database_error().and_then(|it| it.try_downcast_ref());
    // A prepared statement is there twice, or not at all, only on a session that others share.
    if let Some(code @ ("42P05" | "26000")) = reported.map(PgDatabaseError::code) {
        let reason = "a pooler in transaction mode has mixed up the store's prepared statements; \
            use session mode, or PgBouncer 1.21 or later with max_prepared_statements above 0";
        return DatabaseError::new(Fault::Refused, reason).with_code(Some(code.to_owned())).into();
    }
    match reported.map(PgDatabaseError::severity) {
        Some(PgSeverity::Fatal | PgSeverity::Panic) => classify(&error, |_| Fault::Lost),
        _ => classify(&error, fault_of),
    }
}

fn fault_of(sqlstate: &str) -> Fault {
    match sqlstate {
        // Serialization failure, deadlock, lock timeout, statement timeout.
        "40001" | "40P01" | "55P03" | "57014" => Fault::Locked,
        // Too many connections.
        "53300" => Fault::Busy,
        // Out of disk or memory, or not in a state to write, which hosts report during maintenance.
        "53000" | "53100" | "53200" | "55000" => Fault::Exhausted,
        "25006" => Fault::Standby,
        // Statement completion unknown.
        "40003" => Fault::Lost,
        // Connection exceptions, and shutdowns.
        _ if sqlstate.starts_with("08") || sqlstate.starts_with("57P") => Fault::Lost,
        _ => Fault::Refused,
    }
}
