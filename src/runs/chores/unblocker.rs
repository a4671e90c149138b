//! Finds the lines whose blocked runs may go on. A run that ends here names its lines. No run does after
//! a cancel, a crash or a change of settings, so all lines are also gone through in turn.

use std::collections::HashSet;
use std::sync::Arc;

use tokio::time::Instant;

use super::pace::SEARCH_INTERVAL;
use crate::Result;
use crate::db::Database;
use crate::db::queries::lines;
use crate::runs::lines::Lines;

const LINES_PER_SEARCH: usize = 256;

pub(in crate::runs) struct Unblocker {
    db: Arc<Database>,
    agent: Arc<str>,
    lines: Arc<Lines>,
    /// The next search goes on after this key.
    last_key: String,
    next_search: Instant,
}

impl Unblocker {
    pub fn new(db: Arc<Database>, agent: Arc<str>, lines: Arc<Lines>) -> Self {
        Self { db, agent, lines, last_key: String::new(), next_search: Instant::now() }
    }

    /// Returns how many runs it has given a round.
    pub(super) async fn round(&mut self, mut keys: HashSet<String>) -> Result<usize> {
        if Instant::now() >= self.next_search {
            let found =
                lines::keys(&self.db, &self.agent, &self.last_key, LINES_PER_SEARCH).await?;
            self.last_key = found.get(LINES_PER_SEARCH - 1).cloned().unwrap_or_default();
            self.next_search = Instant::now() + SEARCH_INTERVAL;
            keys.extend(found);
        }
        match keys.is_empty() {
            true => Ok(0),
            false => self.lines.unblock(&Vec::from_iter(keys)).await,
        }
    }
}
