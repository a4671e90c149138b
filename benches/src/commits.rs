//! Today's library against another commit's. Each is in its own build of this program.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use tokio::process::Command;

use crate::Section;
use crate::place::Kind;
use crate::report::{figure, median, turns};

pub fn heading(kind: Kind) {
    println!("\n| {kind:?} | Today, each round | Baseline, each round | Today / baseline |");
    println!("|---|--:|--:|--:|");
}

/// The builds take turns at the section, so that a change in the machine's speed reaches both.
pub async fn compare(baseline: &Path, section: Section, kind: Kind, rounds: usize) -> Result<()> {
    let programs = [&std::env::current_exe()?, baseline];
    let mut rows: Vec<(String, [Vec<String>; 2])> = Vec::new();
    for n in turns(programs.len(), rounds) {
        for (at, (work, result)) in run(programs[n], section, kind).await?.into_iter().enumerate() {
            if at == rows.len() {
                rows.push((work.clone(), Default::default()));
            }
            ensure!(rows[at].0 == work, "only one build has the row {work:?}");
            rows[at].1[n].push(result);
        }
    }
    for (work, [today, old]) in rows {
        let ratio = middle(&today).zip(middle(&old)).map(|(today, old)| figure(today / old));
        let (today, old) = (today.join("; "), old.join("; "));
        println!("| {work} | {today} | {old} | {} |", ratio.unwrap_or_default());
    }
    Ok(())
}

/// Runs one round, and returns each row's label and result.
async fn run(program: &Path, section: Section, kind: Kind) -> Result<Vec<(String, String)>> {
    let mut command = Command::new(program);
    command.args([&name(section), "--database", &name(kind), "--rounds", "1", "--alone"]);
    let output = command.stdout(Stdio::piped()).spawn()?.wait_with_output().await?;
    ensure!(output.status.success(), "{} failed", program.display());
    let row = |line: &str| {
        let mut cells = line.split('|').skip(1).map(|cell| cell.trim().to_owned());
        cells.next().zip(cells.next())
    };
    Ok(String::from_utf8(output.stdout)?.lines().filter_map(row).collect())
}

pub fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("every value has a name").get_name().to_owned()
}

/// The median of the results, if each starts with one number and not with a list.
fn middle(results: &[String]) -> Option<f64> {
    let number = |result: &String| result.split(' ').next()?.parse().ok();
    let numbers: Vec<f64> = results.iter().map(number).collect::<Option<_>>()?;
    (!numbers.is_empty()).then(|| median(&numbers))
}
