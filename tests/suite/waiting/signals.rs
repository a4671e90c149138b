//! A signal is kept until a checkpoint consumes it.

use a2a::TaskState::*;
use a2a::error_code::INVALID_REQUEST;
use a2a_sql_store::{Error, Submission};

use super::*;
use crate::resuming::server::*;
use crate::support::wire::*;

on_both!(
    signals_are_consumed_in_order_whenever_they_come,
    a_wait_that_has_timed_out_leaves_a_late_signal_for_the_next,
    a_time_limit_passes_while_no_replica_is_up,
    a_crash_or_a_retry_shows_a_signal_again_until_a_checkpoint,
    a_turn_that_asks_has_consumed_its_signal,
    a_key_counts_once_even_after_the_task_has_ended,
    a_signal_reaches_only_an_open_task_of_its_owner,
    signals_are_limited_in_size_and_number,
    a_signal_that_races_its_wait_is_never_missed,
);

fn go() -> Step {
    Step::wait_for("go", None, &"waiting")
}

fn shown(call: &Call) -> Option<String> {
    call.run.signal().unwrap()
}

async fn pending(db: &Db) -> i64 {
    db.rows_in("a2a_signals WHERE payload IS NOT NULL").await
}

async fn signals_are_consumed_in_order_whenever_they_come(db: &Db) {
    let (mut server, sender) = (Server::start(db).await, db.store().await);
    let mut call = server.work("hello").await;
    let id = call.id().to_owned();
    for (name, payload) in [("go", "early"), ("other", "not this"), ("go", "second")] {
        sender.signal(&id, name, &payload).await.unwrap();
    }
    assert_eq!(shown(&call), None);
    for expected in ["early", "second"] {
        call.step(go()).await;
        call = server.next_call().await;
        assert_eq!(shown(&call).as_deref(), Some(expected));
    }
    let run = server.put_to_sleep(&call, go()).await;
    assert_eq!((run.wait, run.wakes_at), (Some(Wait::Signal("go".into())), None));
    sender.signal(&id, "other", &"nor this").await.unwrap();
    let_claims_run().await;
    assert!(server.is_uncalled());

    server.shut_down().await;
    sender.signal(&id, "go", &"while none is up").await.unwrap();
    let (run, status) = (run_of(&sender, &id).await.unwrap(), sender.status().await.unwrap());
    assert_eq!((run.state, run.wait, run.wakes_at), (RunState::Queued, None, None));
    assert_eq!((status.queue.runs, status.sleepers.for_signal), (1, 0));
    assert_eq!(
        json!(sender.pending_signals(&id).await.unwrap()),
        json!([{"name": "go", "count": 1}, {"name": "other", "count": 2}])
    );
    let mut server = Server::start(db).await;
    let call = server.next_call().await;
    assert_eq!(shown(&call).as_deref(), Some("while none is up"));
    assert_mentions(call.run.signal::<u32>().unwrap_err().message, "payload");
    call.complete().await;
    assert_eq!((server.ending(&id).await, pending(db).await), (Completed, 2));
    sender.delete(&id).await.unwrap();
    assert_eq!(db.rows_in("a2a_signals").await, 0);
}

async fn a_wait_that_has_timed_out_leaves_a_late_signal_for_the_next(db: &Db) {
    let mut server = Server::start(db).await;
    server
        .work("hello")
        .await
        .step(Step::wait_for("go", Duration::from_millis(100), &"limited"))
        .await;
    let call = server.next_call().await;
    assert_eq!((shown(&call), call.checkpoint().as_deref()), (None, Some("limited")));
    server.store.signal(call.id(), "go", &"late").await.unwrap();
    call.save("timed out").await;
    call.step(go()).await;
    assert_eq!(shown(&server.next_call().await).as_deref(), Some("late"));
}

async fn a_time_limit_passes_while_no_replica_is_up(db: &Db) {
    let mut server = Server::start(db).await;
    let (in_time, late) = (server.work("in time").await, server.work("late").await);
    for call in [&in_time, &late] {
        server.put_to_sleep(call, Step::wait_for("go", WEEK, &"limited")).await;
    }
    server.shut_down().await;
    server.store.signal(in_time.id(), "go", &"first").await.unwrap();
    db.execute("UPDATE a2a_jobs SET run_at_ms = 1").await;
    for call in [&in_time, &late] {
        server.store.signal(call.id(), "go", &"second").await.unwrap();
    }
    let mut server = Server::start(db).await;
    for _ in 0..2 {
        let call = server.next_call().await;
        assert_eq!(shown(&call).as_deref(), (call.text() == "in time").then_some("first"));
    }
}

async fn a_crash_or_a_retry_shows_a_signal_again_until_a_checkpoint(db: &Db) {
    let mut server = Server::short_lived(db).await;
    let call = server.work("hello").await;
    for payload in ["first", "second"] {
        server.store.signal(call.id(), "go", &payload).await.unwrap();
    }
    call.step(go()).await;
    let call = server.next_call().await;
    call.status(Working).await;
    server.crash().await;

    let mut server = Server::short_lived(db).await;
    let call = server.next_call().await;
    assert_eq!(shown(&call).as_deref(), Some("first"));
    // Neither the signal that it holds nor a new one cuts a retry's delay short.
    server.put_to_sleep(&call, Step::retry_after(WEEK, "busy")).await;
    server.store.signal(call.id(), "go", &"third").await.unwrap();
    let_claims_run().await;
    let call = server.wake(call.id()).await;
    assert_eq!(shown(&call).as_deref(), Some("first"));
    call.save("got it").await;
    call.save("and more").await;
    server.crash().await;

    let mut server = Server::start(db).await;
    let call = server.next_call().await;
    assert_eq!((shown(&call), pending(db).await), (None, 2));
    call.step(go()).await;
    assert_eq!(shown(&server.next_call().await).as_deref(), Some("second"));
}

async fn a_turn_that_asks_has_consumed_its_signal(db: &Db) {
    let mut server = Server::start(db).await;
    let call = server.work("hello").await;
    server.store.signal(call.id(), "go", &"first").await.unwrap();
    call.step(go()).await;
    // Its stream stays open, so it is the answer that ends the turn.
    let asking = server.next_call().await;
    asking.status(InputRequired).await;
    let (answered, _) = server.send(answer(call.id(), "yes")).await;
    assert_eq!((shown(&answered), pending(db).await), (None, 0));
}

async fn a_key_counts_once_even_after_the_task_has_ended(db: &Db) {
    let mut server = Server::start(db).await;
    let (call, store) = (server.work("hello").await, db.store().await);
    let send =
        async |name: &str, payload: &str| store.signal_once(call.id(), name, &payload, "key").await;
    let racing = futures::future::try_join_all((0..8).map(|_| send("go", "first"))).await.unwrap();
    assert_eq!(racing.into_iter().filter(|is_sent| *is_sent).count(), 1);
    assert!(send("other", "with the same key").await.unwrap());
    call.step(go()).await;
    let woken = server.next_call().await;
    woken.save("consumed").await;
    assert!(!send("go", "changed").await.unwrap());
    assert_eq!(pending(db).await, 1);
    woken.complete().await;
    server.ending(call.id()).await;
    assert!(!send("go", "first").await.unwrap());
    assert!(matches!(send("third", "new").await, Err(Error::Ended { .. })));
}

async fn a_signal_reaches_only_an_open_task_of_its_owner(db: &Db) {
    let store = db.store().await;
    let (ann, bob) = (store.for_owner("ann").unwrap(), store.for_owner("bob").unwrap());
    let id = ann.submit(Submission::text("hello")).await.unwrap().id;
    for id in [&*id, "missing", "nul\0"] {
        assert!(matches!(bob.signal(id, "go", &1).await, Err(Error::NotFound { .. })));
        assert!(matches!(bob.pending_signals(id).await, Err(Error::NotFound { .. })));
    }
    ann.signal(&id, "go", &"nul\0 and 'quotes'").await.unwrap();
    ann.cancel(&id).await.unwrap();
    let ended = store.signal(&id, "go", &2).await.unwrap_err();
    assert_mentions(&ended, "has ended as Canceled");
    assert_eq!((A2AError::from(ended).code, pending(db).await), (INVALID_REQUEST, 1));
}

async fn signals_are_limited_in_size_and_number(db: &Db) {
    let store = db.store().await;
    put_all(&store, ["many", "large"].map(working)).await;
    let deep = (0..200).fold(json!(0), |inner, _| json!([inner]));
    for (name, payload, key, cause) in [
        ("", json!(0), "key", "name is empty"),
        (&"n".repeat(513), json!(0), "key", "513 bytes"),
        ("go", json!(0), "", "key is empty"),
        ("go", json!("x".repeat(1 << 20)), "key", "the limit is 1048576"),
        ("go", deep, "key", "nested too deeply"),
    ] {
        assert_mentions(store.signal_once("many", name, &payload, key).await.unwrap_err(), cause);
    }
    assert_mentions(store.signal("many", "go", &f64::NAN).await.unwrap_err(), "holds NaN");
    let payload = "x".repeat((1 << 20) - 2);
    for _ in 0..16 {
        store.signal("large", "go", &payload).await.unwrap();
    }
    assert!(matches!(store.signal("large", "go", &0).await, Err(Error::Full { .. })));

    // 10,000 that were consumed, and then 999 that were not.
    db.execute(
        "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 10999) \
         INSERT INTO a2a_signals SELECT 'many', n, 'go', 'key ' || n, 0, CASE WHEN n > 10000 THEN '0' END FROM numbers",
    )
    .await;
    store.signal("many", "go", &0).await.unwrap();
    assert_mentions(store.signal("many", "go", &0).await.unwrap_err(), "the limit is 1000");
    assert_eq!(db.rows_in("a2a_signals WHERE task_id = 'many'").await, 10_000);
}

async fn a_signal_that_races_its_wait_is_never_missed(db: &Db) {
    let (mut server, sender) = (Server::start(db).await, db.store().await);
    let mut calls = Vec::new();
    for _ in 0..20 {
        calls.push(server.work("hello").await);
    }
    for _ in 0..3 {
        let race = async |call: &Call| {
            tokio::join!(call.step(go()), sender.signal(call.id(), "go", &"now")).1
        };
        futures::future::try_join_all(calls.iter().map(race)).await.unwrap();
        for call in &mut calls {
            *call = server.next_call().await;
            assert_eq!(shown(call).as_deref(), Some("now"));
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres: run scripts/test"]
async fn own_server_a_failover_that_loses_a_checkpoint_shows_its_signal_again() {
    let mut servers = standby::Replicated::start().await;
    let mut server = Server::short_lived(&servers.db).await;
    let call = server.work("hello").await;
    server.store.signal(call.id(), "go", &"once").await.unwrap();
    call.step(go()).await;
    let call = server.next_call().await;
    servers.until_caught_up().await;
    servers.cut_off_standby().await;
    call.write("got it").await;
    call.save("consumed").await;
    servers.fail_over().await;

    // If the run wrote its chunk back, the signal would count for this wait and for the next.
    call.append("more").await;
    let again = server.next_call().await;
    assert_eq!((shown(&again).as_deref(), again.task().chunks()), (Some("once"), vec![]));
}
