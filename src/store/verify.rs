//! Checking that everything stored can be read, and agrees with everything else.

use std::fmt;

use serde::Serialize;
use serde::de::IgnoredAny;

use super::SqlTaskStore;
use crate::db::Session;
use crate::db::queries::integrity::{self, Orphan, WrongCount};
use crate::db::queries::{push, runs};
use crate::engine::walk::{Walk, readable_ids};
use crate::error::{Error, Result};
use crate::model::body::labels;
use crate::model::query::{Filter, Parts};
use crate::model::row::{FullTask, Labels, TaskRow};
use crate::model::run::{JobState, RequestJson, decode};
use crate::model::scope::Scope;
use crate::model::time::status_time;
use crate::vault::Vault;

/// A report counts every problem but lists only this many, so that its memory is bounded.
const MAX_LISTED_PROBLEMS: usize = 1000;

/// Something wrong with one record or row.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Problem {
    /// The task, where that is known.
    pub task_id: Option<String>,
    /// The line that the record starts on, in an import from a file.
    pub line: Option<u64>,
    /// What is wrong.
    pub reason: String,
}

impl Problem {
    pub(crate) fn new(task_id: Option<&str>, reason: impl fmt::Display) -> Self {
        Self { task_id: task_id.map(String::from), line: None, reason: reason.to_string() }
    }

    pub(crate) fn from_error(task_id: Option<&str>, error: Error) -> Self {
        match error {
            Error::Corrupt { id, reason } => Self::new(Some(&id), reason),
            other => Self::new(task_id, other),
        }
    }

    pub(crate) fn add_to(self, listed: &mut Vec<Self>, count: &mut u64) {
        *count += 1;
        if listed.len() < MAX_LISTED_PROBLEMS {
            listed.push(self);
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(line) = self.line {
            write!(formatter, "line {line}: ")?;
        }
        if let Some(id) = &self.task_id {
            write!(formatter, "task {id:?}: ")?;
        }
        formatter.write_str(&self.reason)
    }
}

/// What [`SqlTaskStore::verify`] found.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct VerifyReport {
    /// Tasks checked.
    pub tasks: u64,
    /// Encrypted tasks that went unchecked, because the store has no keys.
    pub unchecked_tasks: u64,
    /// Encrypted push configs that went unchecked, because the store has no keys.
    pub unchecked_push_configs: u64,
    /// How many problems there are.
    pub problem_count: u64,
    /// The first 1,000 problems.
    pub problems: Vec<Problem>,
}

impl VerifyReport {
    /// Whether nothing is wrong.
    pub fn is_clean(&self) -> bool {
        self.problem_count == 0
    }

    fn add(&mut self, problem: Problem) {
        problem.add_to(&mut self.problems, &mut self.problem_count);
    }
}

/// Verification.
impl SqlTaskStore {
    /// Reads every task, run and push config from one snapshot, and checks that change rows, counts and
    /// indexed columns agree with them. `progress` hears how many tasks have been read.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] on a scoped handle. Damage is in the report, not an error.
    pub async fn verify(&self, mut progress: impl FnMut(u64)) -> Result<VerifyReport> {
        self.require_unscoped()?;
        self.traced("verify", async {
            let mut report = VerifyReport::default();
            let mut snapshot = self.db().snapshot().await?;
            let mut walk = Walk::new(Filter::default(), Parts::ALL);
            while let Some(group) = walk.next(&mut snapshot).await? {
                self.verify_group(&mut snapshot, group, &mut report).await?;
                progress(report.tasks);
            }
            for WrongCount { owner, state, excess } in
                integrity::wrong_counts(&mut snapshot).await?
            {
                let whose = if owner.is_empty() { String::new() } else { format!(" of {owner:?}") };
                let reason = format!("the count of {state} tasks{whose} is off by {excess:+}");
                report.add(Problem::new(None, reason));
            }
            for Orphan { table, task_id } in integrity::orphans(&mut snapshot).await? {
                let reason = format!("{table} has rows for a task or version that does not exist");
                report.add(Problem::new(Some(&task_id), reason));
            }
            snapshot.commit().await?;
            Ok(report)
        })
        .await
    }

    async fn verify_group(
        &self,
        snapshot: &mut Session,
        group: Vec<Result<FullTask>>,
        report: &mut VerifyReport,
    ) -> Result<()> {
        let ids = readable_ids(&group);
        let mut stored_labels = integrity::labels(&mut *snapshot, &ids).await?;
        let push = push::configs(&mut *snapshot, &ids, &Scope::ALL).await?;
        let with_jobs = runs::among(&mut *snapshot, &ids).await?;
        let vault = self.vault();
        for stored in group {
            report.tasks += 1;
            let stored = match stored {
                Ok(stored) => stored,
                Err(Error::Key(_)) if vault.keys().is_empty() => {
                    report.unchecked_tasks += 1;
                    continue;
                }
                Err(corrupt) => {
                    report.add(Problem::from_error(None, corrupt));
                    continue;
                }
            };
            let id = stored.row.id.as_str();
            if stored.row.sealed_by.is_some() && vault.keys().is_empty() {
                report.unchecked_tasks += 1;
                continue;
            }
            for column in
                disagreements(&stored, &stored_labels.remove(id).unwrap_or_default(), vault)
            {
                report.add(Problem::new(
                    Some(id),
                    format_args!("{column} disagrees with its content"),
                ));
            }
            if stored.row.lease_token.is_some() || with_jobs.contains(id) {
                match check_job(snapshot, &stored.row).await {
                    Err(damage) if damage.is_unreadable() => {
                        report.add(Problem::from_error(None, damage))
                    }
                    checked => checked?,
                }
            }
            for row in push.get(id).into_iter().flatten() {
                if row.key_id.is_some() && vault.keys().is_empty() {
                    report.unchecked_push_configs += 1;
                } else if let Err(error) = vault.open_config(id, row) {
                    report.add(Problem::from_error(Some(id), error));
                }
            }
        }
        Ok(())
    }
}

async fn check_job(snapshot: &mut Session, task: &TaskRow) -> Result<()> {
    let (id, gone) =
        (&task.id, |what| Error::corrupt(&task.id, format_args!("its {what} is gone")));
    let run = runs::row(&mut *snapshot, id).await?.ok_or_else(|| gone("run's row"))?;
    run.check_against(task)?;
    if run.state == JobState::Queued || run.state.is_open() && run.is_resumable {
        let read =
            runs::saved(&mut *snapshot, std::slice::from_ref(id)).await?.remove(id).transpose()?;
        let (FullTask { task, .. }, saved) = read.ok_or_else(|| gone("row"))?;
        let saved = saved.ok_or_else(|| gone("run's request"))?;
        decode::<RequestJson>(id, "request", saved.stored_request.request.as_bytes())?
            .take_message(&task, saved.stored_request.decode_prior(id)?.as_ref())?;
        saved
            .checkpoint
            .map(|it| decode::<IgnoredAny>(id, "checkpoint", it.as_bytes()))
            .transpose()?;
    }
    Ok(())
}

/// Names each column or table whose copy of a fact differs from the task's content.
fn disagreements(
    FullTask { row, task }: &FullTask,
    stored_labels: &Labels,
    vault: &Vault,
) -> Vec<&'static str> {
    let checks = [
        ("state", row.state == task.status.state),
        ("status_time", row.status_time == status_time(task.status.timestamp)),
        ("ended_at", row.ended_at.is_some() == task.status.state.is_terminal()),
        ("message_count", row.message_count == task.history.as_ref().map(|it| it.len() as i64)),
        ("artifact_count", row.artifact_count == task.artifacts.as_ref().map(|it| it.len() as i64)),
        ("a2a_task_labels", vault.labels_agree(stored_labels, &labels(task.metadata.as_ref()))),
    ];
    checks.into_iter().filter_map(|(column, agrees)| (!agrees).then_some(column)).collect()
}
