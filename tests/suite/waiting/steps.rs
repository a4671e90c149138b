//! The constructors of the usual events, and the context that a unit test makes.

use a2a::StreamResponse;
use a2a::TaskState::*;
use a2a_sql_store::RunContext;

use super::*;
use crate::support::wire::*;

on_both!(a_chunk_starts_its_artifact_or_appends_to_it);

async fn a_chunk_starts_its_artifact_or_appends_to_it(db: &Db) {
    let mut server = Server::start(db).await;
    let (call, own) = server.send(say_in("chat", "hello")).await;
    for step in [Step::working(), Step::chunk("a", "1"), Step::chunk("b", "2")] {
        call.step(step).await;
    }
    server.put_to_sleep(&call, Step::sleep(WEEK, &"slept")).await;
    let call = server.wake(call.id()).await;
    call.step(Step::last_chunk("a", "3")).await;
    call.step(Step::status(Completed, "Done.")).await;

    let flags = rest(own).await.into_iter().filter_map(|event| match event {
        StreamResponse::ArtifactUpdate(it) => {
            assert_eq!((&*it.task_id, &*it.context_id), (call.id(), "chat"));
            it.append.zip(it.last_chunk)
        }
        _ => None,
    });
    assert_eq!(Vec::from_iter(flags), [(false, false), (false, false), (true, true)]);
    let task = server.task(call.id()).await;
    assert_eq!(task.chunks(), ["1", "3", "2"]);
    assert_eq!(task.status.message.unwrap().text(), Some("Done."));
}

#[tokio::test]
async fn a_test_context_follows_its_steps_as_a_real_one_does() {
    let run = RunContext::for_test(SqlTaskStore::connect("sqlite::memory:").await.unwrap());
    let seen = |run: &RunContext| {
        let texts = [run.checkpoint::<String>(), run.signal(), run.previous_checkpoint()];
        (texts.map(|text| text.unwrap().unwrap_or_default()), run.retries(), run.attempt())
    };
    let (wait, retry) = (Step::wait_for("go", WEEK, &"waiting"), Step::retry_after(WEEK, "busy"));
    assert_eq!((wait.wait(), wait.delay()), (Some(Wait::Signal("go".into())), Some(WEEK)));
    assert_eq!((retry.wait(), retry.event()), (Some(Wait::Retry("busy".into())), None));
    assert_eq!(Step::completed().event().and_then(state_of), Some(Completed));

    let run = run.after(&wait).with_signal(&"yes").after(&retry).after(&Step::working());
    assert_eq!(seen(&run), (["waiting", "yes", ""].map(String::from), 1, 1));
    let run = run.after(&Step::checkpoint(&"saved"));
    assert_eq!(seen(&run), (["saved", "", ""].map(String::from), 0, 1));
    assert_eq!(seen(&run.next_turn()), (["", "", "saved"].map(String::from), 0, 1));
}
