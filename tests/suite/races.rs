//! Writers that meet on one task.

use a2a::TaskState;
use a2a::error_code::*;
use a2a_server::TaskStore;
use a2a_sql_store::{Error, TaskQuery};
use futures::future::join_all;
use rand::prelude::*;

use crate::support::*;

on_both!(
    one_of_racing_creates_wins,
    one_of_racing_cancels_and_completions_wins,
    a_cancel_keeps_every_acknowledged_chunk,
    a_stale_cache_never_corrupts_a_task,
    totals_match_the_rows_after_a_storm,
);

async fn one_of_racing_creates_wins(db: &Db) {
    let stores = [db.store().await, db.store().await];
    let create = |n: usize| stores[n % 2].create(working("t").with_chunk(&n.to_string()));
    let results = join_all((0..16).map(create)).await;
    let winners: Vec<_> = (0..16).filter(|n| results[*n].is_ok()).map(|n| n.to_string()).collect();
    assert_eq!(stored(&stores[0], "t").await.chunks(), winners);
}

async fn one_of_racing_cancels_and_completions_wins(db: &Db) {
    let (first, second) = (db.store().await, db.store().await);
    let race = async |n: usize| {
        let id = n.to_string();
        [&first, &second][n % 2].create(working(&id)).await.unwrap();
        let (a, b, c, d) = tokio::join!(
            first.begin_cancel(&id),
            second.update(completed(&id)),
            second.begin_cancel(&id),
            first.update(task(&id, TaskState::Failed)),
        );
        let results = [
            (a.map(drop), TaskState::Canceled, TASK_NOT_CANCELABLE),
            (b.map(drop), TaskState::Completed, INVALID_REQUEST),
            (c.map(drop), TaskState::Canceled, TASK_NOT_CANCELABLE),
            (d.map(drop), TaskState::Failed, INVALID_REQUEST),
        ];
        let mut winners = Vec::new();
        for (result, state, refusal) in results {
            result.map_or_else(|error| assert_eq!(error.code, refusal), |()| winners.push(state));
        }
        let record = first.record(&id).await.unwrap().unwrap().stored;
        assert_eq!((vec![record.task.status.state], record.version), (winners, 2));
    };
    join_all((0..40).map(race)).await;
}

async fn a_cancel_keeps_every_acknowledged_chunk(db: &Db) {
    let (writer, canceler) = (db.store().await, db.store().await);
    let race = async |n: u64| {
        let id = n.to_string();
        canceler.create(working(&id)).await.unwrap();
        let stream = async {
            let mut acknowledged = working(&id);
            loop {
                let next = acknowledged.clone().with_chunk("x");
                match writer.update(next.clone()).await {
                    Ok(_) => acknowledged = next,
                    Err(error) => break (acknowledged, error.code),
                }
            }
        };
        let cancel = async {
            pause(n * 5).await;
            canceler.begin_cancel(&id).await.unwrap()
        };
        let ((acknowledged, refusal), canceled) = tokio::join!(stream, cancel);
        assert_eq!((canceled.chunks(), refusal), (acknowledged.chunks(), INVALID_REQUEST));
        assert_eq!(stored(&writer, &id).await, canceled);
    };
    join_all((0..16).map(race)).await;
}

async fn a_stale_cache_never_corrupts_a_task(db: &Db) {
    let (stale, other) = (db.store().await, db.store().await);
    let mut mine = working("t").with_chunk("mine");
    stale.create(mine.clone()).await.unwrap();

    // The same id at the same version, with other content.
    other.delete("t").await.unwrap();
    other.create(working("t").with_chunk("theirs").with_history(&["theirs"])).await.unwrap();
    mine.push_chunk("second");
    assert_eq!(stale.update(mine.clone()).await.unwrap(), 2);
    assert_eq!(stored(&other, "t").await, mine);

    other.update(working("t").with_chunk("edited").with_chunk("second")).await.unwrap();
    mine.push_chunk("third");
    assert_eq!(stale.update(mine.clone()).await.unwrap(), 4);
    assert_eq!(stored(&other, "t").await, mine);

    other.delete("t").await.unwrap();
    assert_eq!(stale.get("t").await.unwrap(), None);
    assert_eq!(code(stale.update(mine).await), TASK_NOT_FOUND);
}

async fn totals_match_the_rows_after_a_storm(db: &Db) {
    let stores = [db.store().await, db.store().await, db.store().await];
    let storm = async |seed: u64| {
        let mut random = StdRng::seed_from_u64(seed);
        for _ in 0..40 {
            let n = random.random_range(0..30);
            let store =
                stores.choose(&mut random).unwrap().for_owner(["ann", "bo"][n % 2]).unwrap();
            let (id, state) = (n.to_string(), arbitrary::STATES.choose(&mut random).unwrap());
            let result = match random.random_range(0..5) {
                0 => store.delete(&id).await.map(drop),
                1 => store.cancel(&id).await.map(drop),
                2 => store.set_status(&id, status(state.clone())).await.map(drop),
                _ => store.put(task(&id, state.clone())).await.map(drop),
            };
            use Error::*;
            let is_expected = matches!(
                result,
                Ok(()) | Err(NotFound { .. } | Terminal { .. } | NotCancelable { .. })
            );
            assert!(is_expected, "{result:?}");
        }
    };
    join_all((0..24).map(storm)).await;

    for (query, condition) in [
        (TaskQuery::new(), "1 = 1"),
        (TaskQuery::new().owner("ann"), "owner = 'ann'"),
        (TaskQuery::new().state(TaskState::Canceled), "state = 'canceled'"),
    ] {
        let rows = db.rows_in(&format!("a2a_tasks WHERE {condition}")).await;
        assert_eq!(stores[0].page(&query).await.unwrap().total, rows as u64);
    }
    assert_verifies(&stores[0]).await;
}
