//! Compares what is stored with what the writers were told.

use std::collections::{BTreeMap, HashSet};

use a2a::{Task, TaskState};
use a2a_server::task_store::StoredTask;
use a2a_sql_store::SqlTaskStore;

use super::workload::{Action, Entry, Outcome, SHARED, stream_with};
use crate::support::TaskExt;

/// Returns what is wrong.
pub async fn check(store: &SqlTaskStore, log: &[Entry]) -> Vec<String> {
    let report = store.verify(|_| {}).await.unwrap();
    let mut findings: Vec<_> = report.problems.iter().map(ToString::to_string).collect();
    let mut by_task = BTreeMap::<&str, Vec<_>>::new();
    log.iter().for_each(|entry| by_task.entry(&entry.id).or_default().push(entry));

    for (id, entries) in by_task {
        let was_acknowledged = entries.iter().any(|it| matches!(it.outcome, Outcome::Done(_)));
        let is_pruned = entries[0].action == Action::Prune;
        let found = match store.record(id).await.map(|record| record.map(|it| it.stored)) {
            Err(error) => vec![error.to_string()],
            Ok(Some(_)) if is_pruned && was_acknowledged => vec!["survived a prune".to_owned()],
            Ok(None) if !is_pruned && was_acknowledged => vec!["is missing".to_owned()],
            Ok(Some(stored)) if SHARED.contains(&id) => check_shared(&stored, &entries),
            Ok(Some(stored)) if !is_pruned => check_stream(&stored, &entries),
            Ok(_) => Vec::new(),
        };
        findings.extend(found.into_iter().map(|finding| format!("{id}: {finding}")));
    }
    findings
}

fn check_stream(StoredTask { task, version }: &StoredTask, entries: &[&Entry]) -> Vec<String> {
    let mut findings = Vec::new();
    let (state, chunks) = (&task.status.state, task.chunks().len() as u64);
    if (Task { status: task.status.clone(), ..stream_with(&task.id, chunks) }) != *task {
        findings.push("is torn".to_owned());
    }
    if *version != chunks + 1 + u64::from(*state == TaskState::Canceled) {
        findings.push(format!("has a gap: {chunks} chunks at version {version}"));
    }
    for Entry { action, outcome, .. } in entries {
        match (action, outcome) {
            (Action::Stream { version: sent, is_last }, Outcome::Done(told)) => {
                if told != sent || told > version || chunks + 1 < *told {
                    findings
                        .push(format!("is at {version}, and {sent} was acknowledged as {told}"));
                }
                if *is_last && *state != TaskState::Completed {
                    findings.push(format!("ended as completed, and is {state:?}"));
                }
            }
            (Action::Stream { version: sent, .. }, Outcome::Refused | Outcome::Failed(_))
                if chunks + 1 >= *sent =>
            {
                findings.push(format!("holds version {sent}, which was refused"));
            }
            (Action::Cancel, Outcome::Done(kept))
                if (state, *kept) != (&TaskState::Canceled, chunks) =>
            {
                findings.push(format!("ended as canceled with {kept} chunks, and has changed"));
            }
            _ => {}
        }
    }
    let is_cancel =
        |it: &&&Entry| matches!((&it.action, &it.outcome), (Action::Cancel, Outcome::Done(_)));
    if entries.iter().filter(is_cancel).count() > 1 {
        findings.push("was canceled twice".to_owned());
    }
    findings
}

fn check_shared(StoredTask { task, version }: &StoredTask, entries: &[&Entry]) -> Vec<String> {
    let mut findings = Vec::new();
    let tokens = task.message_ids();
    let distinct: HashSet<_> = tokens.iter().copied().collect();
    if distinct.len() < tokens.len() {
        findings.push("has a message that was applied twice".to_owned());
    }
    if *version != tokens.len() as u64 + 1 {
        findings.push(format!("has a gap: {} messages at version {version}", tokens.len()));
    }
    for Entry { action, outcome, .. } in entries {
        let Action::Append { token } = action else { continue };
        match outcome {
            Outcome::Done(told) if tokens.get(*told as usize - 2) != Some(&token.as_str()) => {
                findings.push(format!("lacks {token}, which was acknowledged as {told}"));
            }
            Outcome::Refused | Outcome::Failed(_) if distinct.contains(token.as_str()) => {
                findings.push(format!("holds {token}, which was refused"));
            }
            _ => {}
        }
    }
    findings
}
