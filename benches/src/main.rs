//! The benchmark. `scripts/bench` runs it, and `docs/performance.md` explains each row.

mod bulk;
mod commits;
mod contender;
mod data;
mod lists;
mod naive;
mod place;
mod report;
mod runs;
mod streams;
mod writes;

use std::path::PathBuf;
use std::sync::atomic::Ordering;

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
    /// Which works of `runs` and `sizes` to do. Default: all
    #[arg(long)]
    work: Vec<runs::Work>,
    /// Does one work of `runs` with one variant, and prints its figures
    #[arg(long, hide = true, num_args = 3, value_names = ["WORK", "VARIANT", "URL"])]
    turn: Vec<String>,
    /// Runs one bulk job, so that its memory can be measured alone
    #[arg(long, hide = true, num_args = 1..)]
    job: Vec<String>,
    /// Fills this database with sleeping runs, so that their memory can be measured alone
    #[cfg(feature = "waits")]
    #[arg(long, hide = true, value_name = "URL")]
    sleepers: Option<String>,
    /// Compares this program with the same one built on another commit's library
    #[arg(long, hide = true)]
    baseline_program: Option<PathBuf>,
    /// Leaves the other stores out, and prints only the rows
    #[arg(long, hide = true)]
    alone: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Section {
    Lifecycle,
    Chunks,
    Reads,
    Lists,
    Streams,
    Replicas,
    Runs,
    Sizes,
    Webhooks,
    Backlog,
    Resuming,
    #[cfg(feature = "waits")]
    Waits,
    Million,
    Churn,
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    #[cfg(feature = "waits")]
    if let Some(url) = &args.sleepers {
        return runs::waits::fill_with_sleepers(url).await;
    }
    let Args { mut sections, database, rounds, work, turn, job, baseline_program, alone, .. } =
        args;
    if !job.is_empty() {
        return bulk::job(&job).await;
    }
    if let [work, variant, url] = &turn[..] {
        return runs::take_turn(work, variant, url).await;
    }
    if sections.is_empty() {
        sections = Section::value_variants().to_vec();
    }
    let kinds = database.map_or(vec![Kind::Sqlite, Kind::Postgres], |kind| vec![kind]);
    contender::OURS_ALONE.store(alone, Ordering::Relaxed);
    if !alone {
        println!("The disk: {:.0} fsyncs/s", place::fsync_rate()?);
    }
    if kinds.contains(&Kind::Postgres) {
        place::require_durable_server().await?;
    }
    // Runs have their own table, since they are measured against the SDK and not the peer.
    let mut works = if work.is_empty() { runs::Work::value_variants().to_vec() } else { work };
    works.retain(|work| {
        sections.contains(if work.is_size() { &Section::Sizes } else { &Section::Runs })
    });
    for &kind in kinds.iter().filter(|_| !works.is_empty()) {
        runs::compare(kind, rounds, &works, baseline_program.as_deref()).await?;
    }
    sections.retain(|section| !matches!(section, Section::Runs | Section::Sizes));
    if sections.is_empty() {
        return Ok(());
    }
    for kind in kinds {
        if let Some(program) = &baseline_program {
            commits::heading(kind);
            for &section in sections.iter().filter(|it| commits::name(**it) != "waits") {
                commits::compare(program, section, kind, rounds).await?;
            }
            continue;
        }
        if !alone {
            report::heading(kind);
        }
        for section in &sections {
            match section {
                Section::Lifecycle => writes::lifecycle(kind, rounds).await?,
                Section::Chunks => writes::chunks(kind, rounds).await?,
                Section::Reads => lists::reads(kind, rounds).await?,
                Section::Lists => lists::pages(kind, rounds).await?,
                Section::Streams => streams::throughput(kind, rounds).await?,
                Section::Replicas => streams::replicas(kind).await?,
                Section::Runs | Section::Sizes => {}
                Section::Webhooks => runs::webhooks::streams(kind, rounds).await?,
                Section::Backlog => runs::webhooks::backlog(kind).await?,
                Section::Resuming => runs::resuming::all(kind, rounds).await?,
                #[cfg(feature = "waits")]
                Section::Waits => runs::waits::all(kind, rounds).await?,
                Section::Million => bulk::million(kind, rounds).await?,
                Section::Churn => bulk::churn(kind).await?,
            }
        }
    }
    Ok(())
}
