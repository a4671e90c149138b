//! The constructors of the usual events, and the run that a unit test makes.

use a2a::StreamResponse;
use a2a::TaskState::*;
use a2a_sql_store::TestRun;

use super::*;
use crate::resuming::puppet::Puppet;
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
async fn a_test_run_follows_its_steps_as_a_real_one_does() {
    let mut run = TestRun::new(SqlTaskStore::connect("sqlite::memory:").await.unwrap(), "hello");
    let (calls, mut called) = tokio::sync::mpsc::unbounded_channel();
    let agent = Puppet { calls, cancels: tokio::sync::mpsc::unbounded_channel().0 };
    let mut seen = |test: &TestRun| {
        drop(test.execute(&agent));
        let call = called.try_recv().unwrap();
        assert_eq!(call.id(), test.task_id());
        let texts =
            [call.run.checkpoint::<String>(), call.run.signal(), call.run.previous_checkpoint()];
        format!(
            "{} {:?} {}",
            call.text(),
            texts.map(|text| text.unwrap().unwrap_or_default()),
            call.run.retries()
        )
    };
    let (wait, retry) = (Step::wait_for("go", WEEK, &"waiting"), Step::retry_after(WEEK, "busy"));
    assert_eq!((wait.as_wait(), wait.delay()), (Some(Wait::Signal("go".into())), Some(WEEK)));
    assert_eq!((retry.as_wait(), retry.as_event()), (Some(Wait::Retry("busy".into())), None));
    assert_eq!(Step::completed().as_event().and_then(state_of), Some(Completed));

    run.record(&wait).unwrap();
    assert_mentions(run.signal("typo", &"no").unwrap_err(), "does not wait for");
    run.signal("go", &"yes").unwrap();
    run.record(&retry).unwrap();
    assert_eq!(seen(&run), r#"hello ["waiting", "yes", ""] 1"#);
    run.record(&Step::checkpoint(&"saved")).unwrap();
    assert_mentions(run.record(&Step::checkpoint(&f64::NAN)).unwrap_err(), "holds NaN");
    assert_eq!(seen(&run), r#"hello ["saved", "", ""] 0"#);
    run.answer("yes");
    assert_eq!(seen(&run), r#"yes ["", "", "saved"] 0"#);
}
