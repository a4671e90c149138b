//! An empty database for each turn, on the disk that holds the temporary folder.

use std::io::{Seek, Write};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tempfile::TempDir;

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Kind {
    Sqlite,
    Postgres,
}

pub struct Place {
    pub kind: Kind,
    pub url: String,
    pub folder: TempDir,
    name: String,
}

fn server() -> Result<String> {
    std::env::var("TEST_DATABASE_URL").context("run this through scripts/bench")
}

async fn run(url: &str, sql: &str) -> Result<()> {
    let mut connection = PgConnection::connect(url).await?;
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection).await?;
    Ok(connection.close().await?)
}

/// A server that is set up for tests often skips syncing, which would flatter every figure.
pub async fn require_durable_server() -> Result<()> {
    let mut connection = PgConnection::connect(&server()?).await?;
    let fsync: String = sqlx::query_scalar("SHOW fsync").fetch_one(&mut connection).await?;
    ensure!(fsync == "on", "the server has fsync off. Unset TEST_DATABASE_URL to get a new one");
    Ok(connection.close().await?)
}

impl Place {
    pub async fn new(kind: Kind) -> Result<Self> {
        let (folder, name) = (TempDir::new()?, format!("a2a_bench_{}", rand::random::<u64>()));
        let url = match kind {
            Kind::Sqlite => format!("sqlite:{}", folder.path().join("tasks.db").display()),
            Kind::Postgres => {
                run(&server()?, &format!("CREATE DATABASE {name}")).await?;
                let mut url: url::Url = server()?.parse()?;
                url.set_path(&name);
                url.into()
            }
        };
        Ok(Self { kind, url, folder, name })
    }

    /// Does what autovacuum would soon have done after a load.
    pub async fn settle(&self) -> Result<()> {
        if self.kind == Kind::Postgres {
            run(&self.url, "VACUUM ANALYZE").await?;
            run(&self.url, "CHECKPOINT").await?;
        }
        Ok(())
    }

    pub async fn bytes_written(&self) -> Result<f64> {
        bytes_written(&self.url).await
    }

    pub async fn remove(self) -> Result<()> {
        if self.kind == Kind::Postgres {
            run(&server()?, &format!("DROP DATABASE {} WITH (FORCE)", self.name)).await?;
        }
        Ok(())
    }
}

impl Kind {
    pub fn of(url: &str) -> Self {
        if url.starts_with("sqlite:") { Self::Sqlite } else { Self::Postgres }
    }
}

/// A counter: of Postgres's WAL, or of all that this process has written to files.
pub async fn bytes_written(url: &str) -> Result<f64> {
    if Kind::of(url) == Kind::Sqlite {
        return own_statistic("io", "wchar:");
    }
    let position = sqlx::query_scalar("SELECT (pg_current_wal_lsn() - '0/0')::float8");
    Ok(position.fetch_one(&mut PgConnection::connect(url).await?).await?)
}

/// This process's resident memory: `VmRSS:` for now, and `VmHWM:` for its peak.
pub fn megabytes(name: &str) -> Result<f64> {
    Ok(own_statistic("status", name)? * 1024.0 / 1e6)
}

/// A number from one of Linux's files about this process.
fn own_statistic(file: &str, name: &str) -> Result<f64> {
    let text = std::fs::read_to_string(format!("/proc/self/{file}"))?;
    let value = text.split_whitespace().skip_while(|word| *word != name).nth(1);
    Ok(value.context("no such statistic")?.parse()?)
}

/// How often one page can be overwritten and synced. No single writer commits faster.
pub fn fsync_rate() -> Result<f64> {
    const SYNCS: u32 = 2000;
    let (mut file, started) = (tempfile::tempfile()?, Instant::now());
    for _ in 0..SYNCS {
        file.rewind()?;
        file.write_all(&[1; 4096])?;
        file.sync_data()?;
    }
    Ok(f64::from(SYNCS) / started.elapsed().as_secs_f64())
}
