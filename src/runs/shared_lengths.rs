//! Lets the messages that one owner sends together share one look at the queue.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;
use weak_table::WeakValueHashMap;

use crate::Result;
use crate::db::queries::queue::Lengths;

const TOTAL_KEPT_FOR: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct SharedLengths {
    /// By owner. An entry goes when no message is using it.
    looks: parking_lot::Mutex<WeakValueHashMap<String, Weak<Mutex<Option<Reading>>>>>,
    /// The last look's count of SUBMITTED tasks, with the messages since, and when that look ended.
    total: parking_lot::Mutex<Option<(usize, Instant)>>,
}

struct Reading {
    started: Instant,
    ready_limit: usize,
    lengths: Lengths,
}

impl SharedLengths {
    /// The result of `look`, or of another caller's that began after this call and counted as far.
    pub async fn get(
        &self,
        owner: &str,
        ready_limit: usize,
        look: impl Future<Output = Result<Lengths>>,
    ) -> Result<Lengths> {
        let asked = Instant::now();
        let last = self.looks.lock().entry(owner.to_owned()).or_insert_with(Arc::default);
        let mut last = last.lock().await;
        if let Some(last) =
            last.as_ref().filter(|it| it.started > asked && it.ready_limit >= ready_limit)
        {
            return Ok(last.lengths);
        }
        let (started, lengths) = (Instant::now(), look.await?);
        *last = Some(Reading { started, ready_limit, lengths });
        *self.total.lock() = Some((lengths.submitted, Instant::now()));
        Ok(lengths)
    }

    /// The recent total with one more message. It misses what other replicas have queued in the last moment.
    pub fn count_one_more(&self) -> Option<usize> {
        let mut total = self.total.lock();
        let (total, _) = total.as_mut().filter(|(_, at)| at.elapsed() < TOTAL_KEPT_FOR)?;
        *total += 1;
        Some(*total)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use futures::future::try_join_all;

    use super::*;

    #[tokio::test]
    async fn a_look_serves_those_who_asked_before_it_began_and_for_no_more() {
        let (shared, looks) = (SharedLengths::default(), AtomicUsize::new(0));
        let look = async || {
            let submitted = looks.fetch_add(1, SeqCst);
            tokio::time::sleep(Duration::from_millis(2)).await;
            Ok(Lengths { submitted, ..Lengths::default() })
        };
        let asks = [("a", 1), ("b", 1), ("a", 1), ("a", 0), ("a", 2)];
        let got = try_join_all(asks.map(|(owner, limit)| shared.get(owner, limit, look()))).await;
        assert_eq!(Vec::from_iter(got.unwrap().iter().map(|it| it.submitted)), [0, 1, 2, 2, 3]);
    }
}
