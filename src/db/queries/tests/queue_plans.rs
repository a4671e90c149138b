//! Queueing, claiming, waking and blocking read only the jobs that they act on.

use super::plans::POPULATE;
use super::*;
use crate::db::queries::job_search::Jobs;
use crate::db::queries::queue::{Due, QueueKey};
use crate::db::{Apply, Begin};
use crate::model::line::{Candidate, Line};
use crate::model::run::{Accept, RunRow, StoredRequest};
use crate::model::scope::Scope;
use crate::model::signal::SignalRow;
use crate::model::tests::message;
use crate::model::write::Op;

/// A quarter each are queued, blocked, due and asleep, for seven owners. One task has many old signals.
const JOBS: &str = "
    INSERT INTO a2a_jobs (task_id, agent, owner, context_id, state, accepted_at, accepted_version, attempt,
        checkpoint_version, round, place, blocked_by, run_at_ms, holds_context)
    SELECT id, '', owner, id, CASE WHEN n % 4 < 2 THEN 'queued' ELSE 'sleeping' END, n, 1, 1, 1,
        CASE n % 4 WHEN 0 THEN n END, CASE WHEN n % 4 < 2 THEN n END, CASE n % 4 WHEN 1 THEN 'o' || owner END,
        CASE n % 4 WHEN 2 THEN n WHEN 3 THEN 9000000000000 END, n % 4 = 3
    FROM (SELECT id, owner, CAST(status_time AS BIGINT) AS n FROM a2a_tasks) t;
    INSERT INTO a2a_signals SELECT 'task-1', CAST(status_time AS BIGINT) - 10000, 'go', id, 0, NULL
    FROM a2a_tasks WHERE status_time < '19000'";

async fn work(store: &SqlTaskStore, db: &mut impl Apply) {
    let queue = QueueKey { jobs: Jobs { owner: None, agent: "" }, tied_to: None };
    let due =
        Due { queue, agent_type: None, skipped_crash_counts: 0..0, attempts: 0..=9, floor: 0 };
    let accept = Accept {
        message: message("hello"),
        new_context: Some("new".to_owned()),
        run: RunRow { is_resumable: true, ..RunRow::default() }.queued(),
        lease_token: 1,
        stored_request: Some(StoredRequest::default()),
        push: Vec::new(),
        receipt: None,
    };
    let accept = store.write("new", Op::Accept(accept.into()));
    store.shared.writer.apply_on(db, &accept).await.unwrap();
    for id in ["new", "task-1"] {
        let signal = store.write(id, Op::Signal(SignalRow::new("go", &0, None, 1).unwrap()));
        store.shared.writer.apply_on(db, &signal).await.ok();
        runs::saved(&mut *db, &[id.to_string()]).await.unwrap();
    }
    queue::peek(&mut *db, &due, 3).await.unwrap();
    queue::lock_due(&mut *db, &due, 3).await.unwrap();
    queue::lengths(&mut *db, queue, "owner-1", 3, 0).await.unwrap();
    for owner in [None, Some("owner-1")] {
        queue::count_messages(&mut *db, queue, owner, &[], 3).await.unwrap();
    }
    queue::wake_due(&mut *db, "", 3).await.unwrap();
    queue::end_sleep(&mut *db, "task-3", &Scope::ALL).await.unwrap();
    let run = Candidate::new("task-8", Some("owner-1"), "task-8", false).unwrap();
    lines::standings(&mut *db, "", std::slice::from_ref(&run)).await.unwrap();
    lines::block(&mut *db, "", &run, Line::Context).await.unwrap();
    let nobodys = Candidate::new("none", Some("nobody"), "none", false).unwrap();
    lines::block(&mut *db, "", &nobodys, Line::Owner).await.unwrap();
    let keys = lines::keys(&mut *db, "", "", 3).await.unwrap();
    lines::firsts(&mut *db, "", &keys).await.unwrap();
    lines::unblock(&mut *db, "", "oowner-1", 3).await.unwrap();
}

/// On an empty table all plans cost alike, and the one that is cached outlives the emptiness.
#[tokio::test]
#[ignore = "needs Postgres: run scripts/test"]
async fn the_queue_goes_by_its_indexes_on_postgres() {
    for statistics in ["SELECT", "ANALYZE a2a_jobs, a2a_signals"] {
        let mut schema = Schema::new().await;
        schema.run(statistics.into()).await;
        let store = StoreOptions::new().schema(&schema.name).connect(&server_url()).await.unwrap();
        let mut session = store.db().writer().await.unwrap();
        let mut rows_read_by_work = async || {
            session.begin(Begin::Write).await.unwrap();
            let before = rows_read(&mut session).await;
            work(&store, &mut session).await;
            let after = rows_read(&mut session).await;
            session.rollback().await;
            after - before
        };
        for _ in 0..8 {
            rows_read_by_work().await;
        }
        schema.run(format!("{} {JOBS}", POPULATE.split("ANALYZE").next().unwrap())).await;
        let planned_empty = rows_read_by_work().await;
        schema.run("ANALYZE a2a_jobs, a2a_signals, a2a_tasks".into()).await;
        let mut planned_full = 0;
        for _ in 0..8 {
            planned_full = planned_full.max(rows_read_by_work().await);
        }
        schema.remove().await;
        assert!(
            planned_empty.max(planned_full) < 500,
            "{statistics}: {planned_empty} and {planned_full} rows"
        );
    }
}

#[tokio::test]
async fn the_queue_goes_by_its_indexes_on_sqlite() {
    let folder = tempfile::tempdir().unwrap();
    let (store, mut connection) = sqlite_file(&folder).await;
    for preparation in
        [format!("{}{JOBS}", POPULATE.split("ANALYZE").next().unwrap()), "ANALYZE".to_owned()]
    {
        sqlx::raw_sql(AssertSqlSafe(preparation)).execute(&mut connection).await.unwrap();
        let steps = std::sync::Arc::new(std::sync::atomic::AtomicU64::new(0));
        let counter = steps.clone();
        // SQLite calls it for every 100 steps of its virtual machine. A scan of the jobs takes 20,000 or more.
        connection.lock_handle().await.unwrap().set_progress_handler(100, move || {
            counter.fetch_add(100, std::sync::atomic::Ordering::Relaxed);
            true
        });
        work(&store, &mut *connection.begin().await.unwrap()).await;
        let steps = steps.load(std::sync::atomic::Ordering::Relaxed);
        assert!((1000..15_000).contains(&steps), "{steps} steps");
    }
}
