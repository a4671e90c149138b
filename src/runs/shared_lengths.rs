//! Lets the messages that one owner sends together share one look at the queue.

use std::sync::{Arc, Weak};

use tokio::sync::Mutex;
use tokio::time::Instant;
use weak_table::WeakValueHashMap;

use crate::Result;
use crate::db::queries::queue::Lengths;

/// By owner. An entry goes when no message is using it.
#[derive(Default)]
pub(super) struct SharedLengths(
    parking_lot::Mutex<WeakValueHashMap<String, Weak<Mutex<Option<Look>>>>>,
);

struct Look {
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
        let last = self.0.lock().entry(owner.to_owned()).or_insert_with(Arc::default);
        let mut last = last.lock().await;
        if let Some(last) =
            last.as_ref().filter(|it| it.started > asked && it.ready_limit >= ready_limit)
        {
            return Ok(last.lengths);
        }
        let (started, lengths) = (Instant::now(), look.await?);
        *last = Some(Look { started, ready_limit, lengths });
        Ok(lengths)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    use std::time::Duration;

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
