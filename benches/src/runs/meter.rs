//! Measures a stretch of a server's work, and what the database alone needs for the same commits.

use std::time::Instant;

use a2a_sql_store::{SqlTaskStore, Stats};
use anyhow::Result;
use sqlx::{AnyConnection, Connection};

use super::server::Server;
use crate::data;
use crate::place::{Kind, bytes_written};

pub struct Meter<'a> {
    url: &'a str,
    /// `None` for a server without a database.
    store: Option<(SqlTaskStore, Stats)>,
    bytes_written: f64,
    started: Instant,
}

impl<'a> Meter<'a> {
    pub async fn start(server: &Server, url: &'a str) -> Result<Self> {
        let store = server.store.clone().map(|store| (store.clone(), store.stats()));
        Ok(Self { url, store, bytes_written: bytes_written(url).await?, started: Instant::now() })
    }

    pub async fn bytes_for_each(&self, units: usize) -> Result<f64> {
        Ok((bytes_written(self.url).await? - self.bytes_written) / units as f64)
    }

    /// The units a second, the database's limit, and the bytes written for each unit. A server without a
    /// database has only the first.
    pub async fn rates(self, units: usize) -> Result<Vec<f64>> {
        let rate = units as f64 / self.started.elapsed().as_secs_f64();
        let Some((store, before)) = &self.store else {
            return Ok(vec![rate]);
        };
        let (bytes, after) = (self.bytes_for_each(units).await?, store.stats());
        let (commits, rows) = (after.commits - before.commits, after.writes - before.writes);
        let row_bytes = (after.bytes_written - before.bytes_written) / rows;
        let seconds = commit_bare(self.url, commits, rows, row_bytes as usize).await?;
        Ok(vec![rate, units as f64 / seconds, bytes])
    }
}

/// The seconds that one connection takes to append the rows to a table without an index. Both databases
/// sync each commit by default.
async fn commit_bare(url: &str, commits: u64, rows: u64, row_bytes: usize) -> Result<f64> {
    sqlx::any::install_default_drivers();
    let mut connection = AnyConnection::connect(url).await?;
    sqlx::query("CREATE TABLE bare (body text)").execute(&mut connection).await?;
    let insert = match Kind::of(url) {
        Kind::Sqlite => {
            "WITH RECURSIVE s (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < $2) \
             INSERT INTO bare SELECT $1 FROM s"
        }
        Kind::Postgres => "INSERT INTO bare SELECT $1 FROM generate_series(1, $2)",
    };
    let (body, started) = (data::text(row_bytes), Instant::now());
    for n in 0..commits {
        let share = (rows + n) / commits;
        sqlx::query(insert).bind(&body).bind(share as i64).execute(&mut connection).await?;
    }
    Ok(started.elapsed().as_secs_f64())
}
