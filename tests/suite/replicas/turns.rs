//! One turn at a time.

use std::time::Duration;

use a2a::error_code::*;
use a2a::{A2AError, SendMessageResponse, TaskState};
use a2a_server::{RequestHandler, ServiceParams};
use a2a_sql_store::{ConflictReason, Error, ReplicaHandler, Retention};
use serde_json::json;

use crate::support::agent::{Replica, Scripted, Settings};
use crate::support::wire::*;
use crate::support::*;

on_both!(
    one_of_two_answers_is_accepted,
    an_answer_right_after_a_turn_is_accepted_anywhere,
    a_leased_task_refuses_edits_and_outlives_retention,
    a_turn_that_goes_wrong_gives_its_lease_back,
    the_sdks_options_stay_reachable,
);

async fn one_of_two_answers_is_accepted(db: &Db) {
    let (first, second) = Replica::pair(&Settings::on(db)).await;
    for other in [&second, &second, &second, &first] {
        let id = first.client.send(say("ask")).await.unwrap().id;
        let send = async |replica: &Replica| {
            let mut request = answer(&id, "hang");
            request.configuration = from_json(json!({"returnImmediately": true}));
            replica.client.send(request).await
        };
        let refusal = match tokio::join!(send(&first), send(other)) {
            (Ok(_), Err(refusal)) | (Err(refusal), Ok(_)) => refusal,
            both => panic!("{both:?}"),
        };
        assert_eq!(refusal.code, INVALID_REQUEST);
        assert_mentions(refusal.message, "already in progress");
        let task = first.client.wait_for_state(&id, TaskState::Working).await;
        assert_eq!(task.history.unwrap().iter().filter(|it| it.text() == Some("hang")).count(), 1);
    }
}

async fn an_answer_right_after_a_turn_is_accepted_anywhere(db: &Db) {
    let (first, second) = Replica::pair(&Settings::on(db)).await;
    let id = first.client.send(say("ask")).await.unwrap().id;
    for replica in [&second, &first, &first].repeat(10) {
        let (_, mut events) = replica.client.stream(answer(&id, "ask"), 1).await;
        while state_of(&next(&mut events).await) != Some(TaskState::InputRequired) {}
    }
    let task = second.client.send(answer(&id, "done")).await.unwrap();
    assert_eq!((task.message_ids().len(), &task.status.state), (32, &TaskState::Completed));
}

async fn a_leased_task_refuses_edits_and_outlives_retention(db: &Db) {
    let (runner, store) = (Replica::start(&Settings::on(db)).await, db.store().await);
    let (id, _events) = runner.client.stream_to_first_chunk(say("chunks=1 hang")).await;
    for result in [
        store.append_message(&id, message("m")).await,
        store.set_status(&id, status(TaskState::Failed)).await,
        store.put(working(&id)).await,
        store.modify(&id, |_| {}).await.map(|stored| stored.version),
    ] {
        assert!(matches!(result, Err(Error::Conflict { reason: ConflictReason::Leased, .. })));
    }
    let everything = Retention::new().idle_for(Duration::ZERO).ended_for(Duration::ZERO);
    assert_eq!(store.prune(&everything).await.unwrap().total(), 0);
    assert_eq!(store.status().await.unwrap().live_leases, 1);
}

async fn a_turn_that_goes_wrong_gives_its_lease_back(db: &Db) {
    let (runner, store) = (Replica::start(&Settings::on(db)).await, db.store().await);
    store.put(working("victim")).await.unwrap();
    let reply = runner.client.sdk.send_message(&say("reply")).await.unwrap();
    assert!(matches!(reply, SendMessageResponse::Message(_)));
    for script in ["panic", "stray"] {
        let (id, _events) = runner.client.stream(say(script), 1).await;
        runner.client.wait_for_state(&id, TaskState::Failed).await;
    }
    let asking = runner.client.send(say("ask")).await.unwrap();
    let mut wrong_context = answer(&asking.id, "done");
    wrong_context.message.context_id = Some("another".to_owned());
    runner.client.send(wrong_context).await.unwrap_err();

    eventually("no lease is left", async || store.status().await.unwrap().live_leases == 0).await;
    assert_eq!(stored(&store, "victim").await, working("victim"));
    assert_eq!(runner.client.get(&asking.id).await.unwrap(), asking);
}

async fn the_sdks_options_stay_reachable(db: &Db) {
    let store = db.store().await;
    store.put(working("t")).await.unwrap();
    let refuse = |_: &ServiceParams, _: Option<&str>| Err(A2AError::invalid_request("refused"));
    let handler = ReplicaHandler::builder(Scripted, store)
        .configure(move |sdk| sdk.with_authorizer(refuse))
        .build();
    let params = ServiceParams::default();
    let subscribed = handler.subscribe_to_task(&params, from_json(json!({"id": "t"}))).await;
    assert_eq!(subscribed.err().unwrap().message, "refused");
    assert_eq!(
        handler.send_message(&params, answer("t", "hi")).await.unwrap_err().message,
        "refused"
    );
}
