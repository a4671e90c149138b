//! The official Python and JavaScript SDKs' tables, whose names the user may have changed.
//!
//! Tasks are walked in the order of their primary key, which is the only index that can be counted on.

use std::collections::HashMap;
use std::fmt;

use crate::db::sql::{Sql, quoted};
use crate::db::{Arg, Dialect, Fetch, Row};
use crate::error::Result;

pub(crate) const JSON_COLUMNS: [&str; 4] = ["status", "artifacts", "history", "metadata"];

/// The two SDKs give their tables the same names.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Layout {
    Python,
    Javascript,
}

impl Layout {
    /// The columns that come before the task's id in both tables' keys.
    fn scope(self) -> &'static [&'static str] {
        match self {
            Self::Python => &[],
            Self::Javascript => &["tenant", "owner"],
        }
    }
}

/// The values of a layout's scope, and then the task's id.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct SdkKey {
    scope: Vec<String>,
    id: String,
}

impl SdkKey {
    pub fn id(&self) -> &str {
        &self.id
    }
}

impl fmt::Display for SdkKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.scope[..] {
            [tenant, user] => write!(formatter, "user {user:?} in tenant {tenant:?}"),
            _ => write!(formatter, "{:?}", self.id),
        }
    }
}

/// A column that the table lacks reads as null.
pub(crate) struct SdkTaskRow {
    pub key: SdkKey,
    pub context_id: Option<String>,
    pub tenant: Option<String>,
    pub owner: Option<String>,
    pub protocol_version: Option<String>,
    pub status_state: Option<String>,
    pub status_millis: Option<String>,
    /// The [`JSON_COLUMNS`], in their order.
    pub json: Vec<Option<String>>,
    /// A column that is not UTF-8, which SQLite allows. It reads as null.
    pub unreadable_column: Option<&'static str>,
}

pub(crate) struct SdkConfigRow {
    pub config_id: String,
    pub owner: Option<String>,
    pub data: Vec<u8>,
}

pub(crate) struct Table {
    dialect: Dialect,
    name: String,
    columns: Vec<String>,
}

impl Table {
    /// A table that does not exist has no columns.
    pub async fn describe(mut db: impl Fetch, name: &str) -> Result<Self> {
        let dialect = db.dialect();
        let sql = dialect.pick(
            "SELECT name FROM pragma_table_info($1)",
            "SELECT attname::text FROM pg_attribute \
             WHERE attrelid = to_regclass(quote_ident($1)) AND attnum > 0 AND NOT attisdropped \
             ORDER BY attnum",
        );
        let rows = db.fetch(Sql::Built(sql), &[Arg::Text(name)]).await?;
        let columns = rows.iter().map(|row| row.string(0)).collect::<Result<_>>()?;
        Ok(Self { dialect, name: name.to_owned(), columns })
    }

    /// Whose table of tasks this would be. A user may have added a tenant to the Python SDK's.
    pub fn layout(&self) -> Layout {
        match self.has("tenant") && self.has("status_last_updated") {
            true => Layout::Javascript,
            false => Layout::Python,
        }
    }

    /// The error is a column that the table lacks.
    pub fn of_tasks(self, layout: Layout) -> Result<TaskTable, &'static str> {
        self.require(&[&["id", "context_id"], &JSON_COLUMNS, layout.scope()])?;
        Ok(TaskTable { table: self, layout })
    }

    /// The error is a column that the table lacks.
    pub fn of_push_configs(self, layout: Layout) -> Result<ConfigTable, &'static str> {
        self.require(&[&["task_id", "config_id", "config_data"], layout.scope()])?;
        Ok(ConfigTable { table: self, layout })
    }

    fn require(&self, columns: &[&[&'static str]]) -> Result<(), &'static str> {
        columns.concat().into_iter().find(|column| !self.has(column)).map_or(Ok(()), Err)
    }

    fn has(&self, column: &str) -> bool {
        self.columns.iter().any(|name| name == column)
    }

    /// The table's name and each of its columns that is not in `known`.
    fn columns_beyond(&self, known: &[&[&str]]) -> Vec<(&str, &str)> {
        let (known, columns) = (known.concat(), self.columns.iter().map(String::as_str));
        columns.filter(|column| !known.contains(column)).map(|it| (&*self.name, it)).collect()
    }

    /// Selects `columns` of this table, which goes by `alias`, as text.
    fn texts(&self, alias: &str, columns: &[&str]) -> String {
        let text = |column: &&str| match self.has(column) {
            true => format!("CAST({alias}.{column} AS TEXT)"),
            false => "CAST(NULL AS TEXT)".to_owned(),
        };
        Vec::from_iter(columns.iter().map(text)).join(", ")
    }
}

pub(crate) struct TaskTable {
    table: Table,
    layout: Layout,
}

impl TaskTable {
    pub fn unknown_columns(&self) -> Vec<(&str, &str)> {
        // These only repeat what the JSON says.
        let derived: &[&str] = match self.layout {
            Layout::Python => &["kind", "last_updated"],
            Layout::Javascript => &["status_state", "status_last_updated"],
        };
        let shared = ["context_id", "owner", "protocol_version"];
        self.table.columns_beyond(&[&self.key(), &shared, &JSON_COLUMNS, derived])
    }

    pub async fn count(&self, mut db: impl Fetch) -> Result<u64> {
        let sql = format!("SELECT count(*) FROM {}", quoted(&self.table.name));
        Row::count(&db.fetch(Sql::Built(&sql), &[]).await?)
    }

    /// The ids that more than one row has.
    pub async fn shared_ids(&self, mut db: impl Fetch) -> Result<Vec<String>> {
        let (id, table) = (self.table.texts("t", &["id"]), quoted(&self.table.name));
        let sql = format!("SELECT {id} FROM {table} t GROUP BY t.id HAVING count(*) > 1");
        db.fetch(Sql::Built(&sql), &[]).await?.iter().map(|row| row.string(0)).collect()
    }

    /// The key and the size of the next `limit` tasks.
    pub async fn sizes(
        &self,
        mut db: impl Fetch,
        after: Option<&SdkKey>,
        limit: usize,
    ) -> Result<Vec<(SdkKey, usize)>> {
        let sizes = JSON_COLUMNS.map(|column| {
            format!("coalesce(octet_length({}), 0)", self.table.texts("t", &[column]))
        });
        let (key, (next, args)) = (self.key(), self.next(after, limit));
        let columns = self.table.texts("t", &key);
        let sql = format!("SELECT {columns}, CAST({} AS BIGINT) {next}", sizes.join(" + "));
        let decode = |row: &Row| Ok((self.decode_key(row)?, row.int(key.len())? as usize));
        db.fetch(Sql::Built(&sql), &args).await?.iter().map(decode).collect()
    }

    /// The next `limit` tasks.
    pub async fn rows(
        &self,
        mut db: impl Fetch,
        after: Option<&SdkKey>,
        limit: usize,
    ) -> Result<Vec<SdkTaskRow>> {
        let plain = [
            "context_id",
            "tenant",
            "owner",
            "protocol_version",
            "status_state",
            "status_last_updated",
        ];
        let (key, (next, args)) = (self.key(), self.next(after, limit));
        let columns = self.table.texts("t", &[&key[..], &plain, &JSON_COLUMNS].concat());
        let decode = |row: Row| {
            let column = |at: usize| row.optional_string(key.len() + at).unwrap_or(None);
            let mut names = plain.into_iter().chain(JSON_COLUMNS).zip(key.len()..);
            let unreadable = names.find(|(_, at)| row.optional_text(*at).is_err());
            Ok(SdkTaskRow {
                key: self.decode_key(&row)?,
                context_id: column(0),
                tenant: column(1),
                owner: column(2),
                protocol_version: column(3),
                status_state: column(4),
                status_millis: column(5),
                json: (plain.len()..).take(JSON_COLUMNS.len()).map(column).collect(),
                unreadable_column: unreadable.map(|(name, _)| name),
            })
        };
        let sql = format!("SELECT {columns} {next}");
        db.fetch(Sql::Built(&sql), &args).await?.into_iter().map(decode).collect()
    }

    fn key(&self) -> Vec<&'static str> {
        [self.layout.scope(), &["id"]].concat()
    }

    /// The row starts with the columns of [`Self::key`].
    fn decode_key(&self, row: &Row) -> Result<SdkKey> {
        let width = self.layout.scope().len();
        let scope = (0..width).map(|at| row.string(at)).collect::<Result<_>>()?;
        Ok(SdkKey { scope, id: row.string(width)? })
    }

    /// The rest of a `SELECT` from the `limit` tasks `t` that come after a key, and its arguments.
    fn next<'a>(&self, after: Option<&'a SdkKey>, limit: usize) -> (String, Vec<Arg<'a>>) {
        let key = Vec::from_iter(self.key().iter().map(|column| format!("t.{column}"))).join(", ");
        let values = after.into_iter().flat_map(|key| key.scope.iter().chain([&key.id]));
        let mut args = Vec::from_iter(values.map(|value| Arg::Text(value)));
        let parameters = Vec::from_iter((1..=args.len()).map(|n| format!("${n}"))).join(", ");
        let filter = after.map_or(String::new(), |_| format!("WHERE ({key}) > ({parameters})"));
        args.push(Arg::Int(limit as i64));
        let table = quoted(&self.table.name);
        (format!("FROM {table} t {filter} ORDER BY {key} LIMIT ${}", args.len()), args)
    }
}

pub(crate) struct ConfigTable {
    table: Table,
    layout: Layout,
}

impl ConfigTable {
    pub fn unknown_columns(&self) -> Vec<(&str, &str)> {
        let shared = ["task_id", "config_id", "config_data", "owner", "protocol_version"];
        self.table.columns_beyond(&[self.layout.scope(), &shared])
    }

    /// The push configs of the next `limit` tasks.
    pub async fn of_tasks(
        &self,
        mut db: impl Fetch,
        tasks: &TaskTable,
        after: Option<&SdkKey>,
        limit: usize,
    ) -> Result<HashMap<SdkKey, Vec<SdkConfigRow>>> {
        let (dialect, table, on) = (self.table.dialect, quoted(&self.table.name), self.belongs());
        let data = match self.layout {
            Layout::Python => "encode(c.config_data, 'hex')",
            Layout::Javascript => "encode(convert_to(CAST(c.config_data AS TEXT), 'UTF8'), 'hex')",
        };
        let (key, (next, args)) = (tasks.key(), tasks.next(after, limit));
        let sql = format!(
            "SELECT {}, {}, {} FROM (SELECT {} {next}) t CROSS JOIN {} ORDER BY c.config_id",
            tasks.table.texts("t", &key),
            self.table.texts("c", &["config_id", "owner"]),
            dialect.pick("hex(c.config_data)", data),
            key.join(", "),
            dialect.pick(
                format!("{table} c ON {on}"),
                format!("LATERAL (SELECT * FROM {table} c WHERE {on} OFFSET 0) c"),
            ),
        );
        let mut configs = HashMap::<SdkKey, Vec<SdkConfigRow>>::new();
        for row in db.fetch(Sql::Built(&sql), &args).await? {
            let data = row.optional_text(key.len() + 2)?.unwrap_or("");
            configs.entry(tasks.decode_key(&row)?).or_default().push(SdkConfigRow {
                config_id: row.string(key.len())?,
                owner: row.optional_string(key.len() + 1)?,
                // Data that is null is empty here, and then refused as not being JSON.
                data: hex::decode(data).unwrap_or_default(),
            });
        }
        Ok(configs)
    }

    /// The task id and the config id of each push config whose task is not in `tasks`.
    pub async fn orphans(
        &self,
        mut db: impl Fetch,
        tasks: &TaskTable,
    ) -> Result<Vec<(String, String)>> {
        let sql = format!(
            "SELECT {} FROM {} c WHERE NOT EXISTS (SELECT 1 FROM {} t WHERE {}) ORDER BY 1, 2",
            self.table.texts("c", &["task_id", "config_id"]),
            quoted(&self.table.name),
            quoted(&tasks.table.name),
            self.belongs(),
        );
        let rows = db.fetch(Sql::Built(&sql), &[]).await?;
        rows.iter().map(|row| Ok((row.string(0)?, row.string(1)?))).collect()
    }

    /// Whether the config `c` is the task `t`'s.
    fn belongs(&self) -> String {
        let scope = self.layout.scope().iter().map(|it| format!("c.{it} = t.{it} AND "));
        String::from_iter(scope) + "c.task_id = t.id"
    }
}
