//! The text of statements, written once for both databases. Users' values never enter it: they are
//! always bound.

mod dialect;
pub(super) mod phrases;

use std::sync::OnceLock;

use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr};

use super::Dialect;

/// The channel on which replicas tell each other that tasks have changed.
pub(super) const CHANNEL: &str = "a2a_tasks";

/// The first key of our Postgres advisory locks: "a2as" in ASCII. A health check uses the next number,
/// and the migrations use the one after that for the shards of the counts.
pub(super) const LOCK_CLASS: i32 = 1_630_691_699;

#[derive(Clone, Copy)]
pub(crate) enum Sql<'a> {
    Fixed(&'static Statement),
    Built(&'a str),
}

impl Sql<'_> {
    pub(super) fn text(self, dialect: Dialect) -> SqlStr {
        match self {
            Self::Fixed(statement) => SqlStr::from_static(statement.text(dialect)),
            Self::Built(text) => AssertSqlSafe(text).into_sql_str(),
        }
    }
}

/// A statement whose text depends only on the database.
pub(crate) struct Statement {
    build: fn(Dialect) -> String,
    texts: [OnceLock<String>; 2],
}

impl Statement {
    pub(super) const fn new(build: fn(Dialect) -> String) -> Self {
        Self { build, texts: [OnceLock::new(), OnceLock::new()] }
    }

    pub(super) fn sql(&'static self) -> Sql<'static> {
        Sql::Fixed(self)
    }

    pub(super) fn text(&self, dialect: Dialect) -> &str {
        self.texts[dialect as usize]
            .get_or_init(|| dialect.hide_parameters((self.build)(dialect), '$'))
    }
}

/// Lists a file's statements for the tests, which prepare each on both databases.
macro_rules! list_statements {
    ($($name:ident),* $(,)?) => {
        #[cfg(all(test, feature = "sqlite", feature = "postgres"))]
        pub(super) static STATEMENTS: &[(&str, &Statement)] = &[$((stringify!($name), &$name)),*];
    };
}
pub(super) use list_statements;

/// A Postgres expression that makes the commit wait for the disk, even on a server whose default is
/// not to, unless `$relaxed` holds.
macro_rules! durability {
    ($relaxed:literal) => {
        concat!(
            "CASE WHEN ",
            $relaxed,
            " THEN set_config('synchronous_commit', 'off', true) \
            WHEN current_setting('synchronous_commit') = 'off' \
            THEN set_config('synchronous_commit', 'on', true) END"
        )
    };
}
pub(super) use durability;

/// A name that a user chose, where SQL cannot bind one.
pub(super) fn quoted(identifier: &str) -> String {
    format!("\"{}\"", identifier.replace('"', "\"\""))
}
