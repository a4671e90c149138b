//! Reads any number of tasks in bounded memory, for exports, streams and checks.
//!
//! It first *chooses* tasks, by reading only their ids and sizes. It then reads them in groups whose
//! total size is limited.

use std::collections::VecDeque;

use crate::db::Fetch;
use crate::db::queries::listing;
use crate::error::Result;
use crate::model::query::{Filter, Order, Parts};
use crate::model::row::FullTask;

const KEYS_PER_FETCH: i64 = 1024;
const FEW_MATCHES: usize = 8192;
const GROUP_TASKS: usize = 256;
const GROUP_BYTES: i64 = 2 << 20;

pub(crate) struct Walk {
    filter: Filter,
    parts: Parts,
    /// The id and size of each task that is chosen and not yet read.
    chosen: VecDeque<(String, i64)>,
    last_chosen: Option<String>,
    exhausted: bool,
}

impl Walk {
    /// Goes in the order of ids. No write changes that order, so each task is met exactly once.
    pub fn new(filter: Filter, parts: Parts) -> Self {
        let chosen = VecDeque::new();
        Self { filter, parts, chosen, last_chosen: None, exhausted: false }
    }

    /// Reads the tasks that have these ids and sizes.
    pub fn of(keys: impl Iterator<Item = (String, i64)>) -> Self {
        Self { chosen: keys.collect(), exhausted: true, ..Self::new(Filter::default(), Parts::ALL) }
    }

    /// Chooses the first `limit` matches in `order`, and no others.
    pub async fn choose(&mut self, source: impl Fetch, order: Order<'_>, limit: i64) -> Result<()> {
        self.chosen.extend(listing::keys(source, &self.filter, order, limit).await?);
        self.exhausted = true;
        Ok(())
    }

    /// Reverses the order in which the chosen tasks are read.
    pub fn reverse(&mut self) {
        self.chosen.make_contiguous().reverse();
    }

    /// No index holds an owner's or a state's tasks in the order of ids. If there are only a few, it
    /// is quicker to choose them all and sort them here than to go through every id in the table.
    async fn choose_all_if_few(&mut self, source: impl Fetch) -> Result<()> {
        self.choose(source, Order::Any, FEW_MATCHES as i64 + 1).await?;
        if self.chosen.len() > FEW_MATCHES {
            (self.chosen, self.exhausted) = (VecDeque::new(), false);
        }
        self.chosen.make_contiguous().sort_unstable();
        Ok(())
    }

    /// The next group, or `None` at the end. A damaged task is an error among the others.
    pub async fn next(&mut self, mut source: impl Fetch) -> Result<Option<Vec<Result<FullTask>>>> {
        if self.last_chosen.is_none() && !self.exhausted && self.filter.narrows_by_state() {
            self.choose_all_if_few(&mut source).await?;
        }
        if self.chosen.is_empty() && !self.exhausted {
            let after = self.last_chosen.clone();
            self.choose(&mut source, Order::IdAfter(after.as_deref()), KEYS_PER_FETCH).await?;
            self.exhausted = (self.chosen.len() as i64) < KEYS_PER_FETCH;
            self.last_chosen = self.chosen.back().map(|(id, _)| id.clone());
        }
        let (mut ids, mut bytes) = (Vec::new(), 0i64);
        while ids.len() < GROUP_TASKS
            && bytes < GROUP_BYTES
            && let Some((id, size)) = self.chosen.pop_front()
        {
            ids.push(id);
            bytes = bytes.saturating_add(size);
        }
        if ids.is_empty() {
            return Ok(None);
        }
        listing::tasks(source, &self.filter, &ids, self.parts).await.map(Some)
    }
}

/// The ids of the readable tasks of a group.
pub(crate) fn readable_ids(group: &[Result<FullTask>]) -> Vec<String> {
    group.iter().flatten().map(|stored| stored.row.id.clone()).collect()
}
