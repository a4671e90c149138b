//! Opening a connection: finding the right server, getting settings past a pooler, and leaving
//! connections for others.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use sqlx::postgres::{PgConnectOptions, PgConnection};
use sqlx::{ConnectOptions, Connection, Row};
use tokio::time::Instant;

use super::url::{Servers, Wanted};
use super::{failed, fault_of, passfile, startup};
use crate::db::driver::classify;
use crate::db::retry::server_limit;
use crate::db::sql::quoted;
use crate::db::{Settings, timed_out, warn_of_setup};
use crate::error::{DatabaseError, Error, Fault, Result};

/// A store takes this many connections whatever is left: one for its heartbeats, and one for the rest.
const ALWAYS_TAKEN: usize = 2;

/// A pooler whose sessions are all taken lets a client log in, and then leaves its first statement
/// unanswered. A store that has a connection to share waits only this long for that answer.
const SESSION_WAIT: Duration = Duration::from_secs(1);

/// How long the store then keeps to the connections that it has.
const FULL_FOR: Duration = Duration::from_secs(60);

const NO_SESSION: &str = "the login succeeded and the first statement was not answered, as when a \
    pooler in session mode has no session left; raise its pool_size, or lower `max_connections`";

/// What a connection asks for at its start. A pooler may refuse either setting, or drop it.
#[derive(Clone, Copy, PartialEq)]
enum Startup {
    GuardsAndSchema,
    Schema,
    Nothing,
}

const STARTUPS: [Startup; 3] = [Startup::GuardsAndSchema, Startup::Schema, Startup::Nothing];

pub(super) struct Connector {
    servers: Servers,
    settings: Settings,
    /// The host and the startup that last worked.
    host: AtomicUsize,
    startup: AtomicUsize,
    /// Each open connection holds a clone.
    open: Arc<()>,
    pooler: Mutex<Pooler>,
}

/// What is known of a pooler between the store and the server.
#[derive(Clone, Copy, Default)]
enum Pooler {
    #[default]
    Unseen,
    Seen,
    /// At that time it had no session for the store beyond that many.
    Full(Instant, usize),
}

pub(super) struct Connected {
    pub connection: PgConnection,
    pub facts: Facts,
    pub counted: Arc<()>,
}

/// What a session says of itself.
pub(super) struct Facts {
    is_standby: bool,
    is_read_only: bool,
    /// Its startup settings arrived, so no pooler is known to stand between.
    pub is_direct: bool,
    /// It has the [`guards`] that matter, from the store or from its role.
    pub is_guarded: bool,
    /// Where the tables are found, or else would be made.
    schema: Option<String>,
    search_path: String,
}

/// The settings that the store's statements run under. The server ends one that its client has
/// given up on. And a plan is cached, so one made while a table was empty must not scan it.
pub(super) fn guards(limit: Duration, settings: &Settings) -> [(&'static str, String); 3] {
    [
        ("statement_timeout", setting_ms(server_limit(limit.min(settings.timeout)))),
        ("enable_seqscan", "off".into()),
        ("jit", "off".into()),
    ]
}

/// A time as Postgres takes it, where zero would mean no limit.
pub(super) fn setting_ms(time: Duration) -> String {
    time.as_millis().clamp(1, i32::MAX as u128).to_string()
}

/// Adds a setting that reaches the session only if no pooler drops it. See [`Facts::is_direct`].
pub(super) fn marked_direct(options: PgConnectOptions) -> PgConnectOptions {
    options.options([("a2a.direct", "on")])
}

impl Connector {
    pub fn new(servers: Servers, settings: &Settings) -> Arc<Self> {
        let (host, startup, open, pooler) = Default::default();
        Arc::new(Self { servers, settings: settings.clone(), host, startup, open, pooler })
    }

    pub fn hosts(&self) -> usize {
        self.servers.hosts.len()
    }

    /// The server that last answered.
    pub fn current(&self) -> &PgConnectOptions {
        &self.servers.hosts[self.host.load(Relaxed)]
    }

    /// A host's options for one connection, so that a rotated password or certificate is picked up.
    pub async fn fresh(&self, host: &PgConnectOptions) -> PgConnectOptions {
        // Setting any TLS option makes sqlx read the files again.
        let options = host.clone().ssl_mode(host.get_ssl_mode());
        match &self.servers.passfile {
            Some(path) => {
                options.password(&passfile::password(path, host).await.unwrap_or_default())
            }
            None => options,
        }
    }

    pub fn open_connections(&self) -> usize {
        Arc::strong_count(&self.open) - 1
    }

    /// A search among hosts outlives its caller. Otherwise callers that give up sooner than a silent
    /// host times out, as a health check does, would never get past it.
    pub async fn connect(self: &Arc<Self>) -> Result<Connected> {
        if let Pooler::Full(since, sessions) = *self.pooler.lock()
            && since.elapsed() < FULL_FOR
            && self.open_connections() >= sessions
        {
            return Err(Error::out_of_connections());
        }
        if self.hosts() == 1 {
            return self.search().await;
        }
        let connector = self.clone();
        tokio::spawn(async move { connector.search().await }).await.unwrap_or(Err(Error::Closed))
    }

    /// Tries each host in turn, from the one that last answered.
    async fn search(&self) -> Result<Connected> {
        let (first, limit) = (self.host.load(Relaxed), self.settings.connect_timeout);
        let mut failures = Vec::new();
        for index in (first..first + self.hosts()).map(|index| index % self.hosts()) {
            let options = &self.servers.hosts[index];
            let tried = tokio::time::timeout(limit, self.connect_to(options)).await;
            match tried.unwrap_or_else(|_| Err(timed_out(limit, None).into())) {
                Ok(connected) => {
                    self.host.store(index, Relaxed);
                    return Ok(connected);
                }
                // As in libpq, a server that refuses the user ends the search.
                Err(error) if self.hosts() == 1 || !error.is_transient() => return Err(error),
                Err(error) if error.is_out_of_connections() => return Err(error),
                Err(error) => {
                    let cause = error.cause().map(ToString::to_string).unwrap_or_default();
                    failures.push(format!(
                        "{}:{}: {cause}",
                        options.get_host(),
                        options.get_port()
                    ));
                }
            }
        }
        Err(DatabaseError::new(Fault::Lost, format!("no host will do ({})", failures.join("; ")))
            .into())
    }

    async fn connect_to(&self, options: &PgConnectOptions) -> Result<Connected> {
        // This is just before the connect timeout, whose error could not name the cause.
        let deadline = Instant::now() + server_limit(self.settings.connect_timeout);
        let mut connection = self.start(&self.fresh(options).await).await?;
        let facts = self.first_answer(&mut connection, deadline).await?;
        match self.check(&mut connection, &facts).await {
            Ok(counted) => Ok(Connected { connection, facts, counted }),
            Err(error) => {
                let _ = connection.close().await;
                Err(error)
            }
        }
    }

    async fn first_answer(
        &self,
        connection: &mut PgConnection,
        deadline: Instant,
    ) -> Result<Facts> {
        let can_share =
            self.open_connections() > 0 && !matches!(*self.pooler.lock(), Pooler::Unseen);
        let deadline =
            if can_share { deadline.min(Instant::now() + SESSION_WAIT) } else { deadline };
        match tokio::time::timeout_at(deadline, Facts::of(connection)).await {
            Ok(facts) => facts.inspect(|facts| {
                *self.pooler.lock() = if facts.is_direct { Pooler::Unseen } else { Pooler::Seen };
            }),
            Err(_) if can_share => {
                let full = Pooler::Full(Instant::now(), self.open_connections().max(1));
                if let Pooler::Seen = std::mem::replace(&mut *self.pooler.lock(), full) {
                    warn_of_setup(format_args!(
                        "sharing the connections that are open: {NO_SESSION}"
                    ));
                }
                Err(Error::out_of_connections())
            }
            Err(_) => Err(DatabaseError::new(Fault::Lost, NO_SESSION).into()),
        }
    }

    /// Asks for less each time that it is refused, and remembers what was accepted.
    async fn start(&self, options: &PgConnectOptions) -> Result<PgConnection> {
        let mut index = self.startup.load(Relaxed);
        loop {
            match self.with(STARTUPS[index], options.clone()).connect().await {
                Ok(connection) => {
                    self.startup.store(index, Relaxed);
                    return Ok(connection);
                }
                Err(error) if refuses_startup(&error) && index + 1 < STARTUPS.len() => index += 1,
                Err(error) if is_pooler_full(&error) => return Err(Error::out_of_connections()),
                Err(error) => {
                    return Err(match self.servers.tls.explain(&error) {
                        Some(cause) => {
                            DatabaseError::new(Fault::Lost, format!("{cause} ({error})")).into()
                        }
                        None => classify(&error, fault_of),
                    });
                }
            }
        }
    }

    fn with(&self, startup: Startup, mut options: PgConnectOptions) -> PgConnectOptions {
        if startup == Startup::GuardsAndSchema {
            // What the URL's own options set stays.
            let given = options.get_options().unwrap_or_default().to_owned();
            let guards = guards(self.settings.attempt_timeout, &self.settings);
            options = options.options(guards.into_iter().filter(|(name, _)| !given.contains(name)));
            options = marked_direct(options);
        }
        match &self.settings.schema {
            Some(schema) if startup != Startup::Nothing => {
                options.options([("search_path", quoted(schema))])
            }
            _ => options,
        }
    }

    async fn check(&self, connection: &mut PgConnection, facts: &Facts) -> Result<Arc<()>> {
        let unfit = match self.servers.wanted {
            Wanted::ReadWrite if facts.is_read_only => Some("the server is read-only"),
            Wanted::ReadOnly if !facts.is_read_only => Some("the server is not read-only"),
            Wanted::Primary if facts.is_standby => Some("the server is a standby"),
            Wanted::Standby if !facts.is_standby => Some("the server is not a standby"),
            _ => None,
        };
        if let Some(reason) = unfit {
            return Err(DatabaseError::new(Fault::Standby, reason).into());
        }
        if let Some(schema) = self.settings.schema.as_ref().filter(|schema| !facts.is_in(schema)) {
            return Err(Error::Config(format!(
                "the schema {schema:?} did not reach the server, whose search_path is {:?}: a pooler \
                 has dropped it. Run `ALTER ROLE ... SET search_path = {}`, and have the pooler \
                 reconnect. Tasks that were stored through it before are in {:?}: to stay with \
                 them, leave the `schema` option out",
                facts.search_path,
                quoted(schema),
                facts.schema.as_deref().unwrap_or_default(),
            )));
        }
        // Moving to the URL's schema would hide the tasks that are stored where the connection leads.
        if let Some((schema, corrected)) =
            self.servers.schema.as_ref().filter(|it| !facts.is_in(&it.0))
        {
            return Err(Error::Config(format!(
                "the parameter \"schema\" names {schema:?}, but any tasks that were stored under \
                 this URL are in {:?}. To use {schema:?}, also give it as the `schema` option \
                 (--schema). To stay with them, use this URL: {corrected}",
                facts.schema.as_deref().unwrap_or_default(),
            )));
        }
        if facts.is_direct {
            // It ends the statement of a client that has gone. Not every platform has it.
            let watch_client = sqlx::raw_sql("SET client_connection_check_interval = '1s'");
            let _ = sqlx::Executor::execute(&mut *connection, watch_client).await;
        } else if let Some(options) = self.current().get_options() {
            startup::check_arrived(connection, options).await?;
        }
        // A store takes at most half of what it could, so a replica that starts later gets some.
        let own = || self.open_connections() + 1;
        if facts.is_direct
            && own() > ALWAYS_TAKEN
            && spare_connections(connection).await < own() as i64
        {
            return Err(Error::out_of_connections());
        }
        Ok(self.open.clone())
    }
}

impl Facts {
    pub async fn of(connection: &mut PgConnection) -> Result<Self> {
        const FACTS: &str = "SELECT pg_is_in_recovery(), \
            current_setting('transaction_read_only') = 'on', \
            coalesce(current_setting('a2a.direct', true) = 'on', false), \
            current_setting('enable_seqscan') = 'off' AND current_setting('statement_timeout') <> '0', \
            coalesce((SELECT nspname FROM pg_namespace WHERE oid = \
                (SELECT relnamespace FROM pg_class WHERE oid = to_regclass('a2a_format'))), \
                current_schema())::text, current_setting('search_path')";
        let row =
            sqlx::Executor::fetch_one(connection, sqlx::raw_sql(FACTS)).await.map_err(failed)?;
        let decode = || {
            Ok(Self {
                is_standby: row.try_get(0)?,
                is_read_only: row.try_get(1)?,
                is_direct: row.try_get(2)?,
                is_guarded: row.try_get(3)?,
                schema: row.try_get(4)?,
                search_path: row.try_get(5)?,
            })
        };
        decode().map_err(failed)
    }

    /// The schema may not exist yet.
    fn is_in(&self, schema: &str) -> bool {
        self.schema.as_deref() == Some(schema)
            || [quoted(schema), schema.into()].contains(&self.search_path)
    }
}

/// How many more the server, the database and the role allow. A server that will not say has room.
async fn spare_connections(connection: &mut PgConnection) -> i64 {
    const SPARE: &str = "SELECT least(\
        current_setting('max_connections')::int \
            - current_setting('superuser_reserved_connections')::int - count(datid), \
        (SELECT nullif(datconnlimit, -1) FROM pg_database WHERE datname = current_database()) \
            - count(*) FILTER (WHERE datname = current_database()), \
        (SELECT nullif(rolconnlimit, -1) FROM pg_roles WHERE rolname = session_user) \
            - count(datid) FILTER (WHERE usename = session_user)) FROM pg_stat_activity";
    let row = sqlx::Executor::fetch_one(connection, sqlx::raw_sql(SPARE)).await;
    row.and_then(|row| row.try_get(0)).unwrap_or(i64::MAX)
}

/// Poolers have no code of their own for this, but all name what they refuse.
fn refuses_startup(error: &sqlx::Error) -> bool {
    let names_it =
        |message: &str| message.contains("startup parameter") || message.contains("option");
    // A refused login, an unknown database and a full server quote a name, which may be any word.
    let quotes_a_name =
        |code: &str| ["28", "3D", "42", "53"].iter().any(|class| code.starts_with(class));
    error.as_database_error().is_some_and(|error| {
        names_it(error.message()) && !error.code().is_some_and(|code| quotes_a_name(&code))
    })
}

fn is_pooler_full(error: &sqlx::Error) -> bool {
    error.as_database_error().is_some_and(|error| error.message().contains("max_client_conn"))
}
