//! The text that a client or a webhook builds from its events, held against the stored task.

use a2a::{StreamResponse, Task, TaskStatus};

use super::agent::{closed_by, is_booked, is_checkpointed, length_of, place_of, turns};
use super::evidence::Evidence;
use crate::support::TaskExt;

pub struct Reader<'a> {
    evidence: &'a Evidence,
    task: &'a Task,
    chunks: Vec<&'a str>,
    /// The turn that the reader began at, if it sent that turn's message or came with it.
    turn: Option<&'a str>,
    /// The reader's text is this many of the stored chunks, and then `doomed`.
    position: usize,
    /// Chunks that the stored task lacks, so that a snapshot has yet to take them back.
    doomed: Vec<&'a str>,
    pub has_seen_its_turn_end: bool,
    pub has_seen_the_ending: bool,
    /// Whether it was given a chunk that a snapshot has since taken back.
    pub was_rewound: bool,
}

impl<'a> Reader<'a> {
    pub fn new(evidence: &'a Evidence, task: &'a Task, turn: Option<&'a str>) -> Self {
        Self {
            evidence,
            task,
            chunks: task.chunks(),
            turn,
            position: turn.map_or(0, |turn| start_of(task, turn)),
            doomed: Vec::new(),
            has_seen_its_turn_end: false,
            has_seen_the_ending: false,
            was_rewound: false,
        }
    }

    pub fn see(&mut self, event: &'a StreamResponse) -> Result<(), String> {
        match event {
            StreamResponse::Task(snapshot) => self.see_snapshot(snapshot),
            StreamResponse::StatusUpdate(update) => self.see_status(&update.status),
            StreamResponse::ArtifactUpdate(update) => update
                .artifact
                .parts
                .iter()
                .try_for_each(|part| self.see_chunk(part.as_text().unwrap())),
            StreamResponse::Message(message) => Err(format!("got {message:?}")),
        }
    }

    fn see_chunk(&mut self, seen: &'a str) -> Result<(), String> {
        let due = self.chunks.get(self.position).copied();
        if self.doomed.is_empty() && due == Some(seen) {
            self.position += 1;
            return Ok(());
        }
        // A resumed run may take back only what came after its last checkpoint.
        let (turn, number) = place_of(seen);
        let last = self.doomed.last().or(self.chunks[..self.position].last());
        let is_next = match last.map(|last| place_of(last)) {
            Some((last_turn, last_number)) if last_turn == turn => number == last_number + 1,
            _ => number == 1,
        };
        let is_saved = is_booked(seen) || self.doomed.last().is_some_and(|it| is_checkpointed(it));
        self.doomed.push(seen);
        match self.evidence.resumes && is_next && (!is_saved || self.evidence.has_lost_commits) {
            true => Ok(()),
            false => Err(format!("got {seen:?} where {due:?} is stored")),
        }
    }

    fn see_snapshot(&mut self, snapshot: &'a Task) -> Result<(), String> {
        let before = std::mem::take(&mut self.position);
        let doomed = std::mem::take(&mut self.doomed);
        let seen = snapshot.chunks().into_iter().try_for_each(|chunk| self.see_chunk(chunk));
        if seen.is_err() || !turns(self.task).starts_with(&turns(snapshot)) {
            return Err("got a snapshot that was never committed".to_owned());
        }
        self.was_rewound |= !self.doomed.starts_with(&doomed);
        if self.position < before && !self.evidence.has_lost_commits {
            return Err("got a snapshot that goes back".to_owned());
        }
        self.has_seen_its_turn_end |= self.turn.is_some_and(|it| length_of(snapshot, it).is_some());
        self.see_status(&snapshot.status)
    }

    fn see_status(&mut self, status: &TaskStatus) -> Result<(), String> {
        let (state, stored) = (&status.state, &self.task.status.state);
        let due = if state.is_terminal() {
            if state != stored {
                return Err(format!("was told {state:?}, and the task is {stored:?}"));
            }
            self.has_seen_the_ending = true;
            self.chunks.len()
        } else if let Some((turn, length)) = status.message.as_ref().and_then(closed_by) {
            self.has_seen_its_turn_end |= self.turn == Some(turn);
            start_of(self.task, turn) + length
        } else {
            return Ok(());
        };
        if let Some(chunk) = self.doomed.first() {
            return Err(format!("was told {state:?}, and {chunk:?} was never taken back"));
        }
        match self.position == due {
            true => Ok(()),
            false => Err(format!("was told {state:?} after {} of {due} chunks", self.position)),
        }
    }
}

/// How many chunks the turns before this one wrote.
fn start_of(task: &Task, turn: &str) -> usize {
    let earlier = turns(task).into_iter().take_while(|earlier| *earlier != turn);
    earlier.filter_map(|earlier| length_of(task, earlier)).sum()
}
