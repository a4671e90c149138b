//! Does a chore's work on each task, so that one task's trouble holds up no other. An *errand* that
//! is slow goes on in the background. One that fails is reported, and its task is left alone for a
//! growing time.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::pace::{PATIENCE, TASKS_AT_ONCE};
use crate::Result;

const SHORTEST_DELAY: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(300);

pub(in crate::runs) struct Errands {
    /// Says what has failed, in the log.
    failure: &'static str,
    /// A shutdown waits for errands, so it cannot come between failing a task and telling its agent.
    work: TaskTracker,
    /// Once this is cancelled, no errand starts.
    stop: CancellationToken,
    holds: Arc<Mutex<HashMap<String, Hold>>>,
}

#[derive(Default)]
struct Hold {
    /// `None` while the errand is under way.
    until: Option<Instant>,
    delay: Duration,
}

impl Errands {
    pub fn new(failure: &'static str, work: TaskTracker, stop: CancellationToken) -> Self {
        Self { failure, work, stop, holds: Arc::default() }
    }

    /// The tasks that the next search must leave out.
    pub(super) fn held_back(&self) -> Vec<String> {
        let (mut holds, now) = (self.holds.lock(), Instant::now());
        holds.retain(|_, hold| hold.until.is_none_or(|until| now < until + LONGEST_DELAY));
        let is_held = |(_, hold): &(_, &Hold)| hold.until.is_none_or(|until| now < until);
        holds.iter().filter(is_held).map(|(id, _)| id.clone()).collect()
    }

    /// Each errand comes with its task's id. Returns how many there were.
    pub(super) async fn run<F>(&self, errands: Vec<(String, F)>) -> usize
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let start = |(id, errand): (String, F)| {
            self.holds.lock().entry(id.clone()).or_default().until = None;
            let (holds, failure, stop) = (self.holds.clone(), self.failure, self.stop.clone());
            let errand = self.work.spawn(async move {
                // This is checked once the errand is tracked, so a shutdown either stops it or waits.
                let ended = if stop.is_cancelled() { Ok(()) } else { errand.await };
                let Err(error) = ended else {
                    holds.lock().remove(&id);
                    return;
                };
                tracing::warn!(task_id = id, %error, "{failure}");
                let mut holds = holds.lock();
                let hold = holds.entry(id).or_default();
                hold.delay = match error.is_transient() {
                    true => SHORTEST_DELAY,
                    false => (hold.delay * 2).clamp(SHORTEST_DELAY, LONGEST_DELAY),
                };
                hold.until = Some(Instant::now() + hold.delay);
            });
            timeout(PATIENCE, errand)
        };
        stream::iter(errands).map(start).buffer_unordered(TASKS_AT_ONCE).count().await
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use futures::future::{pending, ready};

    use super::*;
    use crate::Error;

    #[tokio::test(start_paused = true)]
    async fn a_task_is_held_back_while_its_errand_lasts_and_for_longer_after_each_failure() {
        let errands = Errands::new("it failed", TaskTracker::new(), CancellationToken::new());
        let damaged = || ("damaged".to_owned(), ready(Err(Error::corrupt("t", "why"))).boxed());
        let done = ("done".to_owned(), ready(Ok(())).boxed());
        for seconds in [1, 2, 4] {
            errands.run(vec![damaged()]).await;
            tokio::time::sleep(Duration::from_millis(seconds * 1000 - 10)).await;
            assert_eq!(errands.held_back(), ["damaged"]);
            tokio::time::sleep(Duration::from_millis(20)).await;
            assert_eq!(errands.held_back(), [""; 0]);
        }
        errands.run(vec![("slow".to_owned(), pending().boxed()), done]).await;
        assert_eq!(errands.held_back(), ["slow"]);
    }
}
