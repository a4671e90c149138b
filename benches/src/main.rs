//! The benchmark. `scripts/bench` runs it, and `docs/performance.md` explains each row.

mod baseline;
mod bulk;
mod contender;
mod data;
mod lists;
mod place;
mod report;
mod streams;
mod writes;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use crate::place::Kind;

#[derive(Parser)]
struct Args {
    /// Which parts to run. Default: all
    sections: Vec<Section>,
    /// Default: both
    #[arg(long)]
    database: Option<Kind>,
    /// How often each contender takes its turn. The median is reported
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Runs one bulk job, so that its memory can be measured alone
    #[arg(long, hide = true, num_args = 1..)]
    job: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Section {
    Lifecycle,
    Chunks,
    Reads,
    Lists,
    Streams,
    Replicas,
    Million,
    Churn,
}

#[tokio::main]
async fn main() -> Result<()> {
    let Args { mut sections, database, rounds, job } = Args::parse();
    if !job.is_empty() {
        return bulk::job(&job).await;
    }
    if sections.is_empty() {
        sections = Section::value_variants().to_vec();
    }
    let kinds = database.map_or(vec![Kind::Sqlite, Kind::Postgres], |kind| vec![kind]);
    println!("The disk: {:.0} fsyncs/s", place::fsync_rate()?);
    for kind in kinds {
        report::heading(kind);
        for section in &sections {
            match section {
                Section::Lifecycle => writes::lifecycle(kind, rounds).await?,
                Section::Chunks => writes::chunks(kind, rounds).await?,
                Section::Reads => lists::reads(kind, rounds).await?,
                Section::Lists => lists::pages(kind, rounds).await?,
                Section::Streams => streams::throughput(kind, rounds).await?,
                Section::Replicas => streams::replicas(kind).await?,
                Section::Million => bulk::million(kind, rounds).await?,
                Section::Churn => bulk::churn(kind).await?,
            }
        }
    }
    Ok(())
}
