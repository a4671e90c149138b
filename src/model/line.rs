//! The limits on one owner's and one context's runs.
//!
//! A run that starts *holds its context*, and takes one of its owner's numbered *seats*. Unique indexes
//! keep two runs from having the same. A queued run that cannot have both is *blocked*: it leaves the
//! queue's rounds, so that no claim reads it, and waits in the *line* of its context or its owner.

use std::collections::BTreeSet;

use serde::Serialize;

use super::body::hash;
use super::row::TaskRow;
use super::wait::Wait;
use crate::error::Result;

/// How many runs leave a line at once, at most.
const MOST_UNBLOCKED: usize = 128;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct LineLimits {
    pub one_run_per_context: bool,
    pub max_runs_per_owner: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Line {
    Context,
    Owner,
}

/// A run that wants to start.
#[derive(Debug, Clone, Serialize)]
pub(crate) struct Candidate {
    pub task_id: String,
    /// Empty if its task has none. Such tasks count as one owner's.
    pub owner: String,
    pub context_id: String,
    /// It has run before, and has kept its context since.
    pub holds_context: bool,
    /// What `blocked_by` holds for each of its lines.
    pub owner_line: String,
    pub context_line: String,
}

/// What a candidate finds among its agent's other runs.
#[derive(Debug, Clone, Default)]
pub(crate) struct Standing {
    /// Another run holds its context, or is ahead of it there.
    pub is_context_taken: bool,
    /// An earlier run of its owner is blocked.
    pub is_behind_in_line: bool,
    /// Its owner has a run in the queue's rounds.
    pub has_owner_a_round: bool,
    pub taken_seats: BTreeSet<i64>,
}

impl Candidate {
    pub fn new(
        task_id: &str,
        owner: Option<&str>,
        context_id: &str,
        holds_context: bool,
    ) -> Result<Self> {
        let owner = owner.unwrap_or_default();
        Ok(Self {
            task_id: task_id.to_owned(),
            owner: owner.to_owned(),
            context_id: context_id.to_owned(),
            holds_context,
            owner_line: format!("o{}", hash(&owner)?),
            context_line: format!("c{}", hash(&(owner, context_id))?),
        })
    }

    pub fn of(task: &TaskRow, holds_context: bool) -> Result<Self> {
        Self::new(&task.id, task.owner.as_deref(), &task.context_id, holds_context)
    }

    pub fn key_of(&self, line: Line) -> &str {
        match line {
            Line::Context => &self.context_line,
            Line::Owner => &self.owner_line,
        }
    }
}

impl Line {
    pub fn of_key(key: &str) -> Self {
        if key.starts_with('c') { Self::Context } else { Self::Owner }
    }
}

impl From<Line> for Wait {
    fn from(line: Line) -> Self {
        match line {
            Line::Context => Self::Context,
            Line::Owner => Self::Owner,
        }
    }
}

impl LineLimits {
    pub fn are_off(self) -> bool {
        self == Self::default()
    }

    /// The seat that a run may start in, or the line that it must wait in. The seat is picked at random,
    /// so that two replicas seldom want the same.
    pub fn admit(
        self,
        run: &Candidate,
        found: &Standing,
        random: u64,
    ) -> Result<Option<i64>, Line> {
        if self.one_run_per_context && found.is_context_taken && !run.holds_context {
            return Err(Line::Context);
        }
        let Some(seats) = self.max_runs_per_owner else {
            return Ok(None);
        };
        if found.is_behind_in_line || found.taken_seats.len() >= seats {
            return Err(Line::Owner);
        }
        let first = (random % seats as u64) as i64;
        Ok((first..seats as i64).chain(0..first).find(|seat| !found.taken_seats.contains(seat)))
    }

    /// How many runs may leave a line, whose first run has this standing.
    pub fn may_leave(self, line: Line, found: &Standing) -> usize {
        match (line, self.max_runs_per_owner) {
            (Line::Context, _) if self.one_run_per_context => usize::from(!found.is_context_taken),
            (Line::Owner, Some(seats)) => {
                seats.saturating_sub(found.taken_seats.len()).min(MOST_UNBLOCKED)
            }
            // The limit that blocked them has been turned off.
            _ => MOST_UNBLOCKED,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BOTH: LineLimits = LineLimits { one_run_per_context: true, max_runs_per_owner: Some(3) };

    fn seated(seats: &[i64]) -> Standing {
        Standing { taken_seats: seats.iter().copied().collect(), ..Standing::default() }
    }

    #[test]
    fn a_run_starts_only_with_its_context_and_a_free_seat() {
        let taken = Standing { is_context_taken: true, ..seated(&[0, 1, 2]) };
        let behind = Standing { is_behind_in_line: true, ..seated(&[]) };
        let table = [
            (BOTH, false, seated(&[]), Ok(Some(2))),
            (BOTH, false, seated(&[2, 0]), Ok(Some(1))),
            (BOTH, false, seated(&[0, 1, 7]), Err(Line::Owner)),
            (BOTH, false, behind, Err(Line::Owner)),
            (BOTH, false, taken.clone(), Err(Line::Context)),
            (BOTH, true, taken.clone(), Err(Line::Owner)),
            (LineLimits::default(), false, taken, Ok(None)),
        ];
        for (case, (limits, holds_context, found, expected)) in table.into_iter().enumerate() {
            let run = Candidate::new("t", None, "c", holds_context).unwrap();
            assert_eq!(limits.admit(&run, &found, 2), expected, "case {case}");
        }
    }

    #[test]
    fn as_many_leave_a_line_as_can_start() {
        let taken = Standing { is_context_taken: true, ..seated(&[]) };
        let table = [
            (BOTH, Line::Context, seated(&[]), 1),
            (BOTH, Line::Context, taken.clone(), 0),
            (BOTH, Line::Owner, seated(&[1]), 2),
            (BOTH, Line::Owner, seated(&[0, 1, 2]), 0),
            (LineLimits::default(), Line::Context, taken, MOST_UNBLOCKED),
        ];
        for (case, (limits, line, found, expected)) in table.into_iter().enumerate() {
            assert_eq!(limits.may_leave(line, &found), expected, "case {case}");
        }
    }
}
