//! Postgres URLs, read as libpq reads them, and so that no part of a password can reach an error or
//! a log.

use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use sqlx::ConnectOptions;
use sqlx::postgres::PgConnectOptions;
use url::Url;

use super::parameters::{Parameters, Refusals, Source};
use super::tls::{Tls, libpq_path};
use crate::error::{Error, Result};
use crate::options::{LONGEST_WAIT, POOL_SIZES, Settings};

/// The parameters that sqlx is left to read. It takes their variables from the environment itself.
const FOR_SQLX: [&str; 5] = ["dbname", "user", "password", "options", "statement-cache-capacity"];

#[derive(Default)]
pub(super) struct Servers {
    /// In the order to try them. There is at least one.
    pub hosts: Vec<PgConnectOptions>,
    pub wanted: Wanted,
    pub tls: Tls,
    /// Where to look for the password, if none was given.
    pub passfile: Option<PathBuf>,
    /// The URL's `schema`, and the URL without it and without its password.
    pub schema: Option<(String, String)>,
}

/// libpq's `target_session_attrs`.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Wanted {
    #[default]
    Any,
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
}

/// A URL's text in pieces. A list of hosts, or none after a user, is more than `Url` can read.
struct Pieces<'a> {
    scheme: &'a str,
    /// With the password and the `@`.
    user: &'a str,
    hosts: Vec<&'a str>,
    path: &'a str,
    query: &'a str,
}

fn invalid(cause: impl Display) -> Error {
    Error::Config(format!(
        "the Postgres URL is not valid: {cause}; write postgres://USER:PASSWORD@HOST:PORT/NAME, \
         and percent-encode any of @ / ? # % in the password"
    ))
}

/// Puts the URL's limits in `settings`.
pub(super) fn parse(text: &str, settings: &mut Settings) -> Result<Servers> {
    let pieces = Pieces::of(text)?;
    let urls = pieces.hosts.iter().map(|host| pieces.url_of(host)).collect::<Result<Vec<_>>>()?;
    let in_authority = [
        ("host", pieces.hosts.iter().any(|host| !is_unnamed(host))),
        ("port", urls.iter().any(|url| url.port().is_some())),
        ("password", urls[0].password().is_some_and(|password| !password.is_empty())),
    ];
    let in_authority = Vec::from_iter(in_authority.iter().filter(|it| it.1).map(|it| it.0));
    let parameters = Parameters::read(pieces.query, &in_authority);
    // Each of these means that a password was cut short, and its pieces taken for other parts.
    let has_stray_at = parameters
        .0
        .iter()
        .any(|given| given.name.contains('@') || (!given.is_known() && given.value.contains('@')));
    if has_stray_at || pieces.path.contains('@') || text.contains('#') {
        return Err(invalid("it has a stray @ or #"));
    }

    let mut refusals = Refusals::default();
    parameters.check(&mut refusals);
    let tls = Tls::read(&parameters, &mut refusals);
    take_limits(&parameters, settings, &mut refusals);
    let schema = parameters.get("schema");
    if settings.is_source {
        settings.schema = schema.map(|given| given.value.clone());
    }
    if let Some((given, option)) =
        schema.zip(settings.schema.as_ref()).filter(|it| it.0.value != *it.1)
    {
        let reason =
            format!("it names {:?}, and the option `schema` names {option:?}", given.value);
        refusals.mistyped(given, reason);
    }
    if !refusals.reasons.is_empty() {
        refusals.reasons.dedup();
        let advice = match refusals.is_mistyped {
            true => String::new(),
            false => format!(". Use this URL: {}", pieces.corrected(&parameters, &refusals)),
        };
        return Err(Error::Config(refusals.reasons.join("; ") + &advice));
    }

    let has_password = in_authority.contains(&"password") || parameters.get("password").is_some();
    let hosts = hosts(&pieces, &urls, &parameters, has_password)?;
    let wanted = match parameters.value("target_session_attrs").map(str::to_lowercase).as_deref() {
        Some("read-write") => Wanted::ReadWrite,
        Some("read-only") => Wanted::ReadOnly,
        Some("primary") => Wanted::Primary,
        Some("standby") => Wanted::Standby,
        None if hosts.len() > 1 && !settings.read_only => Wanted::ReadWrite,
        _ => Wanted::Any,
    };
    let passfile = parameters.value("passfile").map(PathBuf::from);
    let without_schema = Refusals { removed: vec!["schema".to_owned()], ..Refusals::default() };
    Ok(Servers {
        hosts: hosts.into_iter().map(|host| tls.apply(host)).collect(),
        wanted,
        tls,
        passfile: passfile
            .or_else(|| libpq_path(".pgpass", "pgpass.conf"))
            .filter(|_| !has_password),
        schema: schema.map(|it| (it.value.clone(), pieces.corrected(&parameters, &without_schema))),
    })
}

fn is_unnamed(host: &str) -> bool {
    host.is_empty() || host.starts_with(':')
}

fn hosts(
    pieces: &Pieces<'_>,
    urls: &[Url],
    parameters: &Parameters,
    has_password: bool,
) -> Result<Vec<PgConnectOptions>> {
    // Each has one value for every host, or one for all.
    let lists = ["host", "hostaddr", "port"].into_iter().filter_map(|name| parameters.get(name));
    let lists = Vec::from_iter(lists.map(|given| (given, Vec::from_iter(given.value.split(',')))));
    let lengths = || lists.iter().map(|(_, list)| list.len()).chain([urls.len()]);
    let count = lengths().max().unwrap_or(1);
    if lengths().any(|length| length != 1 && length != count) {
        return Err(invalid("its lists of hosts and ports differ in length"));
    }
    for (given, list) in &lists {
        let is_valid = |item: &&str| match given.name.as_str() {
            "port" => item.is_empty() || item.parse::<u16>().is_ok(),
            "hostaddr" => item.is_empty() || item.parse::<std::net::IpAddr>().is_ok(),
            _ => true,
        };
        if !list.iter().all(is_valid) {
            return Err(Error::Config(format!("{given} is not a valid {}", given.name)));
        }
    }
    let for_sqlx = parameters.0.iter().filter(|given| {
        given.is_in_url()
            && (FOR_SQLX.contains(&&*given.name) || given.name.starts_with("options["))
    });
    let mut shared =
        Vec::from_iter(for_sqlx.map(|given| (given.name.as_str(), given.value.as_str())));
    let name =
        parameters.value("application_name").or(parameters.value("fallback_application_name"));
    shared.push(("application_name", name.unwrap_or("a2a-sql-store")));
    // Given no password at all, sqlx would read the password file its own way.
    shared.extend((!has_password).then_some(("password", "")));

    let default = PgConnectOptions::new_without_pgpass();
    let options_of = |index: usize| {
        let own = lists.iter().map(|(given, list)| (given.name.as_str(), list[index % list.len()]));
        let mut own = Vec::from_iter(own.filter(|(_, value)| !value.is_empty()));
        // sqlx would prefer a socket to the address.
        let address = own.iter().find(|(name, _)| *name == "hostaddr").map(|(_, address)| *address);
        own.retain(|(_, value)| address.is_none() || !value.starts_with('/'));
        if is_unnamed(pieces.hosts[index % urls.len()])
            && own.iter().all(|(name, _)| *name != "host")
        {
            own.push(("host", address.unwrap_or(default.get_host())));
        }
        let mut url = urls[index % urls.len()].clone();
        url.query_pairs_mut().extend_pairs(&shared).extend_pairs(own);
        // PgBouncer refuses `extra_float_digits` by default, and we read no floats.
        let options = PgConnectOptions::from_url(&url).map_err(invalid)?;
        Ok(options.extra_float_digits(None).disable_statement_logging())
    };
    (0..count).map(options_of).collect()
}

fn take_limits(parameters: &Parameters, settings: &mut Settings, refusals: &mut Refusals) {
    fn take<T: PartialEq>(
        (parameters, refusals): (&Parameters, &mut Refusals),
        (name, option, unit): (&str, &str, &str),
        setting: &mut T,
        is_default: bool,
        convert: fn(i32) -> Option<T>,
    ) {
        let Some(given) = parameters.get(name) else {
            return;
        };
        match given.value.trim().parse().ok().and_then(convert) {
            None => refusals.mistyped(given, format_args!("write a number of {unit}")),
            Some(value) if is_default => *setting = value,
            // A variable is only a default, so the program's own option comes first.
            Some(value) if value == *setting || !given.is_in_url() => {}
            Some(_) => refusals.remove(given, format_args!("the option `{option}` says otherwise")),
        }
    }
    // The source of an import borrows the store's settings, and its own URL overrides them.
    let is_borrowed = settings.read_only;
    let is_default = is_borrowed || !settings.has_connect_timeout;
    let names = ("connect_timeout", "connect_timeout", "seconds");
    take((parameters, refusals), names, &mut settings.connect_timeout, is_default, |seconds| {
        Some(if seconds > 0 {
            Duration::from_secs(seconds as u64).min(LONGEST_WAIT)
        } else {
            LONGEST_WAIT
        })
    });
    let is_default = is_borrowed || !settings.has_max_connections;
    let names = ("connection_limit", "max_connections", "connections, from 1 to 10,000");
    take((parameters, refusals), names, &mut settings.max_connections, is_default, |count| {
        usize::try_from(count).ok().filter(|count| POOL_SIZES.contains(count))
    });
}

impl<'a> Pieces<'a> {
    fn of(text: &'a str) -> Result<Self> {
        let (scheme, rest) = text.split_once("://").ok_or_else(|| invalid("it has no ://"))?;
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let (user, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        Ok(Self { scheme, user, hosts: hosts.split(',').collect(), path, query })
    }

    /// One host's URL, without the query.
    fn url_of(&self, host: &str) -> Result<Url> {
        let Self { scheme, user, path, .. } = self;
        let stand_in = if is_unnamed(host) { "localhost" } else { "" };
        Url::parse(&format!("{scheme}://{user}{stand_in}{host}{path}")).map_err(invalid)
    }

    /// The URL with the refusals' changes, and its password masked.
    fn corrected(&self, parameters: &Parameters, refusals: &Refusals) -> String {
        let is_replaced =
            |name: &str| refusals.needs_verify_full && ["sslmode", "ssl"].contains(&name);
        let kept = parameters.0.iter().filter_map(|given| match &given.source {
            _ if refusals.removed.contains(&given.name) || is_replaced(&given.name) => None,
            Source::Url(_) if given.name == "password" => Some("password=***"),
            Source::Url(_) if given.value.contains("-----BEGIN") => None,
            Source::Url(spelled) => Some(spelled.as_str()),
            Source::Variable(_) => None,
        });
        let added = refusals.added.iter().map(String::as_str);
        let mode = refusals.needs_verify_full.then_some("sslmode=verify-full");
        let query = Vec::from_iter(kept.chain(added).chain(mode)).join("&");
        let user =
            self.user.split_once(':').map_or(self.user.to_owned(), |it| format!("{}:***@", it.0));
        // Supabase has no prepared statements on its transaction port, and has them on its session port.
        let hosts = self.hosts.join(",").replace(".supabase.com:6543", ".supabase.com:5432");
        let hosts = hosts.replace(".supabase.co:6543", ".supabase.co:5432");
        let mark = if query.is_empty() { "" } else { "?" };
        format!("{}://{user}{hosts}{}{mark}{query}", self.scheme, self.path)
    }
}

#[test]
fn a_refusal_shows_a_url_that_works_and_no_part_of_a_secret() {
    let refusal = |url: &str| {
        parse(url, &mut crate::options::StoreOptions::new().settings).err().unwrap().to_string()
    };
    for (url, corrected) in [
        (
            "postgres://postgres.ref:hunter2@aws-0.pooler.supabase.com:6543/postgres?pgbouncer=true",
            Some("postgres://postgres.ref:***@aws-0.pooler.supabase.com:5432/postgres"),
        ),
        (
            "postgresql://a,b/db?sslpassword=hunter2&user=ann&password=hunter2",
            Some("postgresql://a,b/db?user=ann&password=***"),
        ),
        ("postgres://ann@a/db?password=x&hunter2", None),
        ("postgres://ann@a/db?password=x&y&hunter2", None),
        ("postgres://ann@a/db?sslpassword=x&tlshunter2", None),
        ("postgres://ann@a/db?PASSWORD=hunter2", None),
        ("postgres://ann@a/db?currentSchema=staging", None),
        ("postgres://ann@a/db?verify=full", None),
        ("postgres://ann@a/db?useSSL=true", None),
        ("postgres://ann:1?hunter2=x@a/db", None),
    ] {
        let refusal = refusal(url);
        assert!(!refusal.contains("hunter2"), "{refusal}");
        assert_eq!(refusal.split_once("Use this URL: ").map(|it| it.1), corrected);
    }
}
