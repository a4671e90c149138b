//! Random operations, against the SDK's in-memory store and against the snapshots themselves.

use a2a::{A2AError, Task};
use a2a_server::{InMemoryTaskStore, TaskStore};
use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::json;

use crate::support::arbitrary::{self, Edit};
use crate::support::*;

on_both!(two_handles_act_as_the_in_memory_store, every_snapshot_reads_back_after_its_diff);

#[derive(Debug, Clone)]
enum Op {
    Create(Box<Task>),
    Update(Vec<Edit>),
    Cancel,
    List { context: Option<&'static str>, state: Option<usize>, history: Option<i32> },
}

fn op() -> impl Strategy<Value = Op> {
    use proptest::option::of as maybe;
    prop_oneof![
        3 => arbitrary::task().prop_map(|task| Op::Create(task.into())),
        16 => vec(arbitrary::edit(), 1..3).prop_map(Op::Update),
        1 => Just(Op::Cancel),
        3 => (maybe(Just("x")), maybe(1..9usize), maybe(-1..3))
            .prop_map(|(context, state, history)| Op::List { context, state, history }),
    ]
}

fn by_code<T>(result: Result<T, A2AError>) -> Result<T, i32> {
    result.map_err(|error| error.code)
}

async fn compare(ours: &dyn TaskStore, model: &InMemoryTaskStore, id: &str, op: Op) {
    match op {
        Op::Create(task) => {
            let task = Task { id: id.to_owned(), ..*task };
            assert_eq!(by_code(ours.create(task.clone()).await), by_code(model.create(task).await));
        }
        Op::Update(edits) => {
            let mut task = model.get(id).await.unwrap().unwrap_or_else(|| working(id));
            edits.into_iter().for_each(|edit| edit.apply(&mut task));
            assert_eq!(by_code(ours.update(task.clone()).await), by_code(model.update(task).await));
        }
        // Each store would read its own clock, so the model is given our time.
        Op::Cancel => match ours.begin_cancel(id).await {
            Ok(canceled) => {
                let mut task = model.get(id).await.unwrap().unwrap();
                assert!(!task.status.state.is_terminal());
                task.status.state = a2a::TaskState::Canceled;
                task.status.timestamp = canceled.status.timestamp;
                assert_eq!(canceled, task);
                model.update(task).await.unwrap();
            }
            Err(error) => assert_eq!(error.code, code(model.begin_cancel(id).await)),
        },
        Op::List { context, state, history } => {
            let request = from_json(json!({
                "contextId": context,
                "status": state.map(|state| &arbitrary::STATES[state]),
                "historyLength": history,
                "includeArtifacts": true,
            }));
            let mut expected = model.list(&request).await.unwrap();
            expected
                .tasks
                .sort_by_key(|it| std::cmp::Reverse((it.status.timestamp, it.id.clone())));
            assert_eq!(exactly(&ours.list(&request).await.unwrap()), exactly(&expected));
        }
    }
}

async fn two_handles_act_as_the_in_memory_store(db: &Db) {
    let stores = [db.store().await, db.store().await];
    let steps = vec((prop::bool::weighted(0.25), "[a-c]", op()), 1..60);
    arbitrary::check(24, steps, async |steps| {
        // This leaves both caches stale, too.
        db.execute("DELETE FROM a2a_tasks").await;
        let model = InMemoryTaskStore::new();
        for (use_second, id, op) in steps {
            compare(&stores[usize::from(use_second)], &model, &id, op).await;
            let read = stores[usize::from(!use_second)].get(&id).await.unwrap();
            assert_eq!(exactly(&read), exactly(&model.get(&id).await.unwrap()));
        }
        assert_verifies(&stores[0]).await;
    });
}

async fn every_snapshot_reads_back_after_its_diff(db: &Db) {
    let store = db.store().await;
    arbitrary::check(
        48,
        (arbitrary::task(), vec(arbitrary::edit(), 1..25)),
        async |(first, edits)| {
            let mut task = Task { id: "t".to_owned(), ..first };
            store.delete("t").await.unwrap();
            for edit in edits {
                edit.apply(&mut task);
                task.status.state = a2a::TaskState::Working;
                store.put(task.clone()).await.unwrap();
                assert_eq!(exactly(&stored(&store, "t").await), exactly(&task));
            }
            let size = db.number("SELECT size FROM a2a_tasks").await;
            assert_eq!(size as usize, exactly(&task).len());
        },
    );
}
