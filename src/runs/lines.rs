//! Applies `max_runs_per_owner` and `one_run_per_context`: says whether a run may start, and lets blocked
//! runs go on. `model/line.rs` has the terms and the rules.
//!
//! The database's unique indexes have the last word. What is looked up here only keeps them from being hit.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::Result;
use crate::db::queries::lines;
use crate::db::{Database, Fetch};
use crate::engine::clock::random_id;
use crate::model::line::{Candidate, Line, LineLimits, Standing};
use crate::model::row::TaskRow;
use crate::model::run::RunRow;

pub(super) struct Lines {
    pub limits: LineLimits,
    db: Arc<Database>,
    agent: Arc<str>,
    /// What this replica's runs hold, from before the commit that the database would show it by.
    holdings: Arc<Mutex<Holdings>>,
    /// The keys of lines that may be able to move.
    hints: Mutex<HashSet<String>>,
    may_claim: Arc<Notify>,
}

/// Each has the id of the task that holds it.
#[derive(Default)]
struct Holdings {
    /// By the key of the context's line.
    contexts: HashMap<String, String>,
    /// By the key of the owner's line, and the seat.
    seats: BTreeMap<(String, i64), String>,
}

/// A run's right to start. No other run of this replica gets its context or its seat until it is dropped.
#[derive(Default)]
pub(super) struct Admission {
    holdings: Option<Arc<Mutex<Holdings>>>,
    context: Option<String>,
    seat: Option<(String, i64)>,
}

impl Lines {
    pub fn new(
        db: Arc<Database>,
        agent: Arc<str>,
        limits: LineLimits,
        may_claim: Arc<Notify>,
    ) -> Arc<Self> {
        Arc::new(Self {
            limits,
            db,
            agent,
            holdings: Arc::default(),
            hints: Mutex::default(),
            may_claim,
        })
    }

    /// By each task's id. With the limits off it asks nothing, and gives none.
    pub async fn standings(
        &self,
        db: impl Fetch,
        runs: &[Candidate],
    ) -> Result<HashMap<String, Standing>> {
        match self.limits.are_off() || runs.is_empty() {
            true => Ok(HashMap::new()),
            false => lines::standings(db, &self.agent, runs).await,
        }
    }

    /// For a message that is not stored yet. `None` if it must go through the queue.
    pub async fn admit_message(&self, run: Candidate) -> Result<Option<Admission>> {
        let mut found = self.standings(&self.db, std::slice::from_ref(&run)).await?;
        let mut found = found.remove(&run.task_id).unwrap_or_default();
        found.is_behind_in_line |= found.has_owner_a_round;
        Ok(self.admit(&run, found).ok())
    }

    /// The error is the line that the run must wait in.
    pub fn admit(&self, run: &Candidate, found: Standing) -> Result<Admission, Line> {
        let mut holdings = self.holdings.lock();
        let seat = self.limits.admit(run, &holdings.added_to(found, run), random_id() as u64)?;
        let seat = seat.map(|seat| (run.owner_line.clone(), seat));
        let context = self.limits.one_run_per_context.then(|| run.context_line.clone());
        holdings.seats.extend(seat.clone().map(|seat| (seat, run.task_id.clone())));
        holdings.contexts.extend(context.clone().map(|line| (line, run.task_id.clone())));
        Ok(Admission { holdings: Some(self.holdings.clone()), context, seat })
    }

    /// The keys of the lines that a run of this task can hold up.
    pub fn keys_of(&self, task: &TaskRow) -> Vec<String> {
        let run = (!self.limits.are_off()).then(|| Candidate::of(task, false).ok()).flatten();
        run.map(|run| vec![run.owner_line, run.context_line]).unwrap_or_default()
    }

    /// Call it after a commit that may have let these lines move. The claimer also goes through all lines
    /// in turn, so a hint that is never given is only a delay.
    pub fn look_again(&self, keys: Vec<String>) {
        if !keys.is_empty() {
            self.hints.lock().extend(keys);
            self.may_claim.notify_one();
        }
    }

    pub fn take_hints(&self) -> HashSet<String> {
        std::mem::take(&mut self.hints.lock())
    }

    /// Gives a round to the runs of these lines that could start now. Returns how many there were.
    pub async fn unblock(&self, keys: &[String]) -> Result<usize> {
        let (keys, firsts): (Vec<_>, Vec<_>) =
            lines::firsts(&self.db, &self.agent, keys).await?.into_iter().unzip();
        let mut standings = self.standings(&self.db, &firsts).await?;
        let mut moving = Vec::new();
        for (key, first) in keys.iter().zip(&firsts) {
            let found = standings.remove(&first.task_id).unwrap_or_default();
            let found = self.holdings.lock().added_to(found, first);
            match self.limits.may_leave(Line::of_key(key), &found) {
                0 => {}
                runs => moving.push((key, first, runs, found.has_owner_a_round)),
            }
        }
        if moving.is_empty() {
            return Ok(0);
        }
        let (mut transaction, mut unblocked) = (self.db.transaction().await?, 0);
        for (key, first, runs, has_owner_a_round) in moving {
            // Runs that came later and still have a round would otherwise start before those that leave.
            if has_owner_a_round && Line::of_key(key) == Line::Owner {
                lines::block(&mut transaction, &self.agent, first, Line::Owner).await?;
            }
            unblocked += lines::unblock(&mut transaction, &self.agent, key, runs).await?;
        }
        transaction.commit().await.map(|()| unblocked)
    }
}

impl Holdings {
    /// What a task's open turn holds does not count against its answer, which ends that turn.
    fn added_to(&self, mut found: Standing, run: &Candidate) -> Standing {
        let seat = |number| (run.owner_line.clone(), number);
        let seats = self.seats.range(seat(i64::MIN)..=seat(i64::MAX));
        found
            .taken_seats
            .extend(seats.filter(|(_, id)| **id != run.task_id).map(|(seat, _)| seat.1));
        found.is_context_taken |=
            self.contexts.get(&run.context_line).is_some_and(|id| *id != run.task_id);
        found
    }
}

impl Admission {
    /// The row of a run that starts with it.
    pub fn granted_to(&self, run: RunRow) -> RunRow {
        let seat = self.seat.as_ref().map(|(_, seat)| *seat);
        RunRow { holds_context: run.holds_context || self.context.is_some(), seat, ..run }
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        if let Some(mut holdings) = self.holdings.as_ref().map(|it| it.lock()) {
            self.context.iter().for_each(|line| _ = holdings.contexts.remove(line));
            self.seat.iter().for_each(|seat| _ = holdings.seats.remove(seat));
        }
    }
}
