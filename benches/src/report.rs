//! Medians, and the table that they go in.

use crate::place::Kind;

/// For each contender, a figure from each round.
pub type Samples = Vec<Vec<f64>>;

pub fn percentile(values: &[f64], percent: usize) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent / 100).min(sorted.len() - 1)]
}

pub fn median(values: &[f64]) -> f64 {
    percentile(values, 50)
}

/// Contenders take turns, and a different one goes first in each round.
pub fn turns(contenders: usize, rounds: usize) -> impl Iterator<Item = usize> {
    (0..rounds).flat_map(move |round| (0..contenders).map(move |n| (n + round) % contenders))
}

pub fn heading(kind: Kind) {
    println!("\n| {kind:?} | This crate | Peer | Naive | Times better than the peer |");
    println!("|---|--:|--:|--:|--:|");
}

#[derive(Clone, Copy)]
pub enum Better {
    Higher,
    Lower,
}

/// `samples` are in the order of `Contender::all`.
pub fn compare(work: &str, better: Better, samples: &Samples) {
    let medians: Vec<_> = samples.iter().map(|values| median(values)).collect();
    if let [ours] = medians[..] {
        return note(work, figure(ours));
    }
    let ratio = |peer: f64| match better {
        Better::Higher => figure(medians[0] / peer),
        Better::Lower => figure(peer / medians[0]),
    };
    let [ours, peer, naive] = [0, 1, 2].map(|n| figure(medians[n]));
    println!("| {work} | {ours} | {peer} | {naive} | {} |", ratio(medians[1]));
    if let Some(&unsynced) = medians.get(3) {
        let label = "... against the peer's default, which does not sync";
        println!("| {label} | {ours} | {} | | {} |", figure(unsynced), ratio(unsynced));
    }
}

/// A row that has no counterpart in the peer.
pub fn note(work: &str, result: impl std::fmt::Display) {
    println!("| {work} | {result} | | | |");
}

pub fn figure(value: f64) -> String {
    let decimals = match value {
        ..10.0 => 2,
        10.0..100.0 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}")
}

pub fn milliseconds(since: std::time::Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1000.0
}
