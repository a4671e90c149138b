//! Keeps each open task as this process last wrote it. The next write is compared with that, so that
//! only the difference is stored.
//!
//! Reads never use it, since another process may have changed the task.

use hashlink::LinkedHashMap;

use crate::model::write::TaskView;

/// What an entry costs without its snapshot.
const ENTRY_BYTES: usize = 768;

pub(super) struct Cache {
    /// Least recently written first.
    entries: LinkedHashMap<String, TaskView>,
    bytes: usize,
    max_bytes: usize,
}

impl Cache {
    pub fn new(max_bytes: usize) -> Self {
        Self { entries: LinkedHashMap::new(), bytes: 0, max_bytes }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn get(&self, id: &str) -> Option<TaskView> {
        self.entries.get(id).cloned()
    }

    /// Stores `view`, or forgets the task if it is gone, has ended or is too large. Returns the views
    /// that were pushed out.
    #[must_use]
    pub fn set(&mut self, id: &str, view: Option<&TaskView>) -> Vec<TaskView> {
        let mut displaced = Vec::from_iter(self.entries.remove(id));
        self.bytes -= displaced.iter().map(weight).sum::<usize>();
        let open = view.filter(|view| view.row.ended_at.is_none());
        if let Some(view) = open.filter(|view| weight(view) <= self.max_bytes) {
            self.bytes += weight(view);
            self.entries.insert(id.to_owned(), view.clone());
        }
        while self.bytes > self.max_bytes
            && let Some((_, oldest)) = self.entries.pop_front()
        {
            self.bytes -= weight(&oldest);
            displaced.push(oldest);
        }
        displaced
    }
}

fn weight(view: &TaskView) -> usize {
    ENTRY_BYTES + view.snapshot.as_ref().map_or(0, |snapshot| snapshot.weight)
}

#[cfg(test)]
mod tests {
    use a2a::TaskState::{Completed, Working};

    use super::*;
    use crate::model::tests::{stored, task};

    #[test]
    fn it_keeps_the_open_tasks_that_were_written_last() {
        let (open, ended, mut huge) =
            (stored(task(Working)), stored(task(Completed)), stored(task(Working)));
        huge.snapshot.as_mut().unwrap().weight = 1 << 20;
        let mut cache = Cache::new(2 * weight(&open));
        for (id, view, kept) in [
            ("a", Some(&open), "a"),
            ("b", Some(&open), "ab"),
            ("a", Some(&open), "ba"),
            ("c", Some(&open), "ac"),
            ("d", Some(&huge), "ac"),
            ("a", Some(&ended), "c"),
            ("c", None, ""),
        ] {
            drop(cache.set(id, view));
            assert_eq!(String::from_iter(cache.entries.keys().cloned()), kept);
            assert_eq!(cache.bytes(), kept.len() * weight(&open));
        }
    }
}
