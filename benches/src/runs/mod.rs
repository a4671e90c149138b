//! Whole runs, from `send_streaming_message` to a client that checks every event.

mod agent;
pub mod resuming;
mod server;
#[cfg(feature = "waits")]
pub mod waits;
pub mod webhooks;
mod work;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use tokio::process::Command;

pub use self::agent::{Client, Events, status_event};
pub use self::server::Variant;
use self::work::Load;
use crate::commits::name;
use crate::place::{Kind, Place};
use crate::report::{figure, median, turns};

/// A rival that has spent this long on one work sits out its remaining rounds. The SDK's handler
/// copies the task for each chunk, so it would take minutes over the long answers.
const ENOUGH: Duration = Duration::from_secs(4);

pub const MANY_STREAMS: Load = Load { clients: 200, tasks_each: 1, chunks: 100 };

#[derive(Clone, Copy, ValueEnum)]
pub enum Work {
    ManyStreams,
    LongStreams,
    OneStream,
    ShortTasks,
    LoneClient,
    Delay,
    Memory,
}

impl Work {
    fn rows(self) -> &'static [&'static str] {
        match self {
            Self::ManyStreams => &["200 streams of 100 chunks (chunks/s)"],
            Self::LongStreams => &["50 streams of 1,000 chunks (chunks/s)"],
            Self::OneStream => &[
                "One stream of 5,000 chunks (chunks/s)",
                "... a chunk's cost, against one in a stream of 500",
            ],
            Self::ShortTasks => &["Tasks of one chunk, 64 clients (tasks/s)"],
            Self::LoneClient => &["Tasks of one chunk, 1 client (tasks/s)"],
            Self::Delay => &[
                "Paced chunk to a client on the same replica, p50 (ms)",
                "... p99",
                "Paced chunk to a client on another replica, p50 (ms)",
                "... p99",
            ],
            Self::Memory => &["Resident memory with 2,000 open runs (MB)"],
        }
    }

    /// A figure for each row. The last rows are left out if they do not apply to the variant.
    async fn measure(self, variant: Variant, url: &str) -> Result<Vec<f64>> {
        let rate = |clients, tasks_each, chunks| {
            Load { clients, tasks_each, chunks }.chunks_per_second(variant, url)
        };
        Ok(match self {
            Self::ManyStreams => vec![MANY_STREAMS.chunks_per_second(variant, url).await?],
            Self::LongStreams => vec![rate(50, 1, 1000).await?],
            Self::OneStream => {
                let (short, long) = (rate(1, 10, 500).await?, rate(1, 1, 5000).await?);
                vec![long, short / long]
            }
            Self::ShortTasks => vec![rate(64, 40, 1).await?],
            Self::LoneClient => vec![rate(1, 300, 1).await?],
            Self::Delay => work::delays(variant, url).await?,
            Self::Memory => vec![work::megabytes(variant, url).await?],
        })
    }
}

/// A column of the table.
struct Contender {
    name: &'static str,
    program: PathBuf,
    variant: Variant,
}

impl Contender {
    /// Today's build comes first.
    fn all(baseline: Option<&Path>) -> Result<Vec<Self>> {
        let today = std::env::current_exe()?;
        let new = |name, program: &Path, variant| Self { name, program: program.into(), variant };
        let mut all = vec![
            new("This crate", &today, Variant::Replica),
            new("SDK in memory", &today, Variant::InMemory),
        ];
        all.extend(baseline.map(|program| new("Baseline", program, Variant::Replica)));
        Ok(all)
    }

    /// Each turn has a new process, so that none inherits another's memory.
    async fn measure(&self, work: Work, kind: Kind) -> Result<Vec<f64>> {
        let (place, work) = (Place::new(kind).await?, name(work));
        let mut command = Command::new(&self.program);
        let output =
            command.args(["--turn", &work, &name(self.variant), &place.url]).output().await?;
        place.remove().await?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{} failed at {work}: {errors}", self.name);
        Ok(serde_json::from_slice(&output.stdout)?)
    }
}

/// What the process that [`Contender::measure`] starts does.
pub async fn take_turn(work: &str, variant: &str, url: &str) -> Result<()> {
    let work = Work::from_str(work, false).map_err(anyhow::Error::msg)?;
    let variant = Variant::from_str(variant, false).map_err(anyhow::Error::msg)?;
    println!("{}", serde_json::to_string(&work.measure(variant, url).await?)?);
    Ok(())
}

/// With no `works`, it runs them all.
pub async fn compare(
    kind: Kind,
    rounds: usize,
    works: &[Work],
    baseline: Option<&Path>,
) -> Result<()> {
    let contenders = Contender::all(baseline)?;
    heading(kind, &contenders);
    for &work in if works.is_empty() { Work::value_variants() } else { works } {
        let mut results = vec![(Duration::ZERO, Vec::new()); contenders.len()];
        for n in turns(contenders.len(), rounds) {
            let ((spent, figures), started) = (&mut results[n], Instant::now());
            if contenders[n].variant == Variant::Replica || *spent < ENOUGH {
                figures.push(contenders[n].measure(work, kind).await?);
                *spent += started.elapsed();
            }
        }
        for (at, label) in work.rows().iter().enumerate() {
            let medians = results.iter().map(|(_, rounds)| {
                let figures: Option<Vec<_>> = rounds.iter().map(|it| it.get(at).copied()).collect();
                Some(median(&figures?))
            });
            row(label, &Vec::from_iter(medians));
        }
    }
    Ok(())
}

fn heading(kind: Kind, contenders: &[Contender]) {
    let names = contenders.iter().map(|it| it.name.to_owned());
    let ratios = contenders[1..].iter().map(|it| format!("{} / {}", contenders[0].name, it.name));
    let columns = Vec::from_iter(names.chain(ratios));
    println!("\n| Runs on {kind:?} | {} |", columns.join(" | "));
    println!("|---|{}", "--:|".repeat(columns.len()));
}

fn row(label: &str, medians: &[Option<f64>]) {
    let ratios = medians[1..].iter().map(|other| Some(medians[0]? / (*other)?));
    let cells = medians.iter().copied().chain(ratios).map(|it| it.map(figure).unwrap_or_default());
    println!("| {label} | {} |", Vec::from_iter(cells).join(" | "));
}
