//! What A2A 1.0 asks of a server, where the SDK's handler does otherwise.

use a2a::TaskState::*;
use a2a::error_code::*;
use a2a::*;
use a2a_server::{AgentExecutor, ExecutorContext, RequestHandler, ServiceParams};
use a2a_sql_store::{ReplicaHandler, StoreOptions};
use serde_json::json;

use crate::resuming::puppet::{Call, status_event};
use crate::resuming::server::*;
use crate::support::wire::*;
use crate::support::*;

on_both!(
    a_stream_opens_with_the_task_unless_a_message_is_the_whole_reply,
    no_bare_message_follows_a_task,
    an_answer_that_gets_no_status_leaves_the_question_open,
    a_cancel_that_is_committed_is_not_reported_as_an_error,
    return_immediately_does_not_wait_for_a_silent_agent,
    a_blocking_send_returns_at_a_question_whose_stream_stays_open,
    the_commit_that_accepts_an_answer_closes_the_question,
    an_agent_that_repeats_the_task_it_was_shown_does_not_ask_again,
    a_message_ends_a_turn_that_waits_for_one,
    a_message_that_is_refused_ends_no_turn,
    of_two_answers_the_second_ends_no_later_turn,
    a_full_queue_takes_the_answer_that_frees_its_room,
    a_blocking_send_goes_on_waiting_if_the_question_is_withdrawn,
    a_task_event_from_a_stale_history_keeps_the_answer,
    a_task_event_leaves_alone_what_it_leaves_out,
    the_push_configs_of_a_missing_task_are_not_found,
    a_run_from_the_queue_keeps_the_protocols_headers,
    every_event_names_the_clients_context,
    a_request_that_lacks_what_is_required_is_refused,
);

fn kinds(events: &[StreamResponse]) -> Vec<(&'static str, Option<TaskState>)> {
    let kind = |event: &StreamResponse| match event {
        StreamResponse::Task(_) => "task",
        StreamResponse::StatusUpdate(_) => "status",
        StreamResponse::ArtifactUpdate(_) => "chunk",
        StreamResponse::Message(_) => "message",
    };
    events.iter().map(|event| (kind(event), state_of(event))).collect()
}

fn bare(text: &str) -> StreamResponse {
    StreamResponse::Message(Message { role: Role::Agent, ..message(text) })
}

fn whole(call: &Call, state: TaskState) -> Task {
    task(call.id(), state).in_context(&call.context.context_id)
}

/// Sends a blocking message, and returns the agent's call and what the sender will get.
async fn send_blocking(
    server: &mut Server,
    request: SendMessageRequest,
) -> (Call, impl Future<Output = Task> + use<>) {
    let handler = server.handler.clone();
    let sent =
        tokio::spawn(async move { handler.send_message(&Default::default(), request).await });
    (server.next_call().await, async {
        match soon(sent).await.unwrap().unwrap() {
            SendMessageResponse::Task(task) => task,
            other => panic!("expected a task: {other:?}"),
        }
    })
}

async fn a_stream_opens_with_the_task_unless_a_message_is_the_whole_reply(db: &Db) {
    let mut server = Server::start(db).await;
    let asked = server.ask().await;
    for (request, said) in [(say("new"), "new"), (answer(&asked, "yes"), "yes")] {
        let (call, events) = server.send(request).await;
        call.write("chunk").await;
        call.complete().await;
        let events = rest(events).await;
        let expected = [("task", Some(Submitted)), ("chunk", None), ("status", Some(Completed))];
        assert_eq!(kinds(&events), expected);
        let StreamResponse::Task(first) = &events[0] else { unreachable!() };
        assert_eq!((history(first).pop(), &first.artifacts), (Some(said), &None));
    }

    let (call, events) = server.send(say("its own task")).await;
    call.step(StreamResponse::Task(whole(&call, Completed))).await;
    assert_eq!(kinds(&rest(events).await), [("task", Some(Completed))]);

    let (call, events) = server.send(say("a bare reply")).await;
    call.step(bare("hello")).await;
    assert_eq!(kinds(&rest(events).await), [("message", None)]);

    let (call, events) = server.send(say("nothing at all")).await;
    drop(call);
    assert_eq!(kinds(&rest(events).await), [("task", Some(Submitted))]);
}

async fn no_bare_message_follows_a_task(db: &Db) {
    let mut server = Server::with(db, |it| it.max_runs(1)).await;
    let first = server.work("first").await;
    let (id, sender) = server.client.stream(say("queued"), 1).await;
    let (_, subscriber) = server.client.subscribe(&id).await.unwrap();
    first.complete().await;
    server.next_call().await.step(bare("hello")).await;
    for events in [sender, subscriber] {
        let events = rest(events).await;
        assert_eq!(kinds(&events), [("status", Some(Completed))]);
        assert_mentions(json!(events), "hello");
    }
}

async fn an_answer_that_gets_no_status_leaves_the_question_open(db: &Db) {
    let mut server = Server::start(db).await;
    let id = server.ask().await;
    let (_, mut subscriber) = server.client.subscribe(&id).await.unwrap();
    let (call, events) = server.send(answer(&id, "what?")).await;
    call.step(bare("I asked you something")).await;
    assert_eq!(kinds(&rest(events).await), [("message", None)]);
    let heard = [next(&mut subscriber).await, next(&mut subscriber).await];
    assert_eq!(kinds(&heard), [("status", Some(Working)), ("status", Some(InputRequired))]);
    assert_mentions(json!(heard[0]), "I asked you something");
    assert_eq!(server.task(&id).await.status.message.unwrap().text(), Some("question"));
    // The agent's stream is still open, and the client answers again at once.
    let (again, _) = server.send(answer(&id, "oh, yes")).await;
    assert_eq!(again.text(), "oh, yes");
}

struct Unwilling;

impl AgentExecutor for Unwilling {
    fn execute(&self, _: ExecutorContext) -> Events {
        Box::pin(futures::stream::pending())
    }

    fn cancel(&self, context: ExecutorContext) -> Events {
        assert_ne!(context.task_id, "panics");
        Box::pin(futures::stream::iter([Err(A2AError::internal("never"))]))
    }
}

async fn a_cancel_that_is_committed_is_not_reported_as_an_error(db: &Db) {
    let store = db.store().await;
    let handler = ReplicaHandler::new(Unwilling, store.clone());
    for id in ["fails", "panics"] {
        store.put(working(id)).await.unwrap();
        let canceled = handler.cancel_task(&Default::default(), from_json(json!({"id": id}))).await;
        assert_eq!(canceled.unwrap().status.state, Canceled);
    }
}

async fn return_immediately_does_not_wait_for_a_silent_agent(db: &Db) {
    let mut server = Server::start(db).await;
    let task = server.queue(say("take your time")).await.unwrap();
    assert_eq!((&task.status.state, history(&task)), (&Submitted, vec!["take your time"]));
    server.next_call().await.complete().await;
    assert_eq!(server.ending(&task.id).await, Completed);
}

async fn a_blocking_send_returns_at_a_question_whose_stream_stays_open(db: &Db) {
    let mut server = Server::start(db).await;
    let (call, reply) = send_blocking(&mut server, say("ask me")).await;
    call.status(InputRequired).await;
    assert_eq!(reply.await.status.state, InputRequired);
    assert!(!call.is_stopped());
}

async fn the_commit_that_accepts_an_answer_closes_the_question(db: &Db) {
    let mut server = Server::start(db).await;
    let id = server.ask().await;
    let (call, _events) = server.send(answer(&id, "yes")).await;
    let task = server.task(&id).await;
    assert_eq!((&task.status.state, &task.status.message), (&Submitted, &None));
    assert_eq!(history(&task), ["first", "question", "yes"]);
    // The agent can still tell what it is answered.
    assert_eq!(call.task().status.state, InputRequired);
}

async fn an_agent_that_repeats_the_task_it_was_shown_does_not_ask_again(db: &Db) {
    let mut server = Server::start(db).await;
    let (id, streamed) = (server.ask().await, server.ask().await);
    let (call, reply) = send_blocking(&mut server, answer(&id, "yes")).await;
    let (other, _events) = server.send(answer(&streamed, "yes")).await;
    for call in [call, other] {
        call.step(StreamResponse::Task(call.task().clone())).await;
        let task = server.task(call.id()).await;
        assert_eq!((&task.status.state, history(&task).pop()), (&Submitted, Some("yes")));
        call.complete().await;
    }
    assert_eq!(reply.await.status.state, Completed);
}

async fn a_message_ends_a_turn_that_waits_for_one(db: &Db) {
    let mut here = Server::with(db, |it| it.max_runs(1)).await;
    let mut there = Server::start(db).await;
    for state in [AuthRequired, InputRequired] {
        let (asking, asked) = here.send(say("first")).await;
        asking.status(state.clone()).await;
        let (call, events) = there.send(answer(asking.id(), "here it is")).await;
        asking.stopped().await;
        call.complete().await;
        assert_eq!(ending(asked).await, Some(state));
        assert_eq!(ending(events).await, Some(Completed));
        assert_eq!(history(&here.task(call.id()).await), ["first", "question", "here it is"]);
    }
    // The turn that is ended may hold the only room.
    there.shut_down().await;
    let (asking, _) = here.send(say("first")).await;
    asking.status(InputRequired).await;
    let (call, _) = here.send(answer(asking.id(), "yes")).await;
    call.status(Working).await;
    assert!(here.client.send(answer(call.id(), "again")).await.is_err());
    assert!(!call.is_stopped() && here.is_uncalled() && there.is_uncalled());
    assert_verifies(&here.store).await;
}

async fn a_message_that_is_refused_ends_no_turn(db: &Db) {
    let store = db.store_with(StoreOptions::new().max_task_bytes(10_000)).await;
    let mut server = Server::on(store, |it| it).await;
    let asking = server.work(&"x".repeat(4000)).await;
    asking.status(AuthRequired).await;
    let too_large = answer(asking.id(), &"x".repeat(7000));
    assert_eq!(code(server.client.send(too_large).await), INVALID_PARAMS);
    assert!(server.store.record(asking.id()).await.unwrap().unwrap().run.is_some());
}

async fn of_two_answers_the_second_ends_no_later_turn(db: &Db) {
    let mut server = Server::start(db).await;
    let first = server.work("first").await;
    first.status(InputRequired).await;
    let send = |text| {
        let (handler, request) = (server.handler.clone(), answer(first.id(), text));
        tokio::spawn(async move {
            handler.send_streaming_message(&Default::default(), request).await.map(drop)
        })
    };
    let sends = [send("one"), send("two")];
    // Both answers are waiting for the first turn by now.
    pause(300).await;
    drop(first);
    let second = server.next_call().await;
    second.status(InputRequired).await;
    let outcomes = soon(futures::future::try_join_all(sends)).await.unwrap();
    assert_eq!(outcomes.iter().filter(|it| it.is_ok()).count(), 1);
    assert!(!second.is_stopped());
}

async fn a_full_queue_takes_the_answer_that_frees_its_room(db: &Db) {
    let mut server = Server::with(db, |it| it.max_runs(1).max_queued(0)).await;
    let asking = server.work("first").await;
    asking.status(InputRequired).await;
    assert_eq!(server.send(answer(asking.id(), "yes")).await.0.text(), "yes");
}

async fn a_blocking_send_goes_on_waiting_if_the_question_is_withdrawn(db: &Db) {
    let store = db.store().await;
    let handler = ReplicaHandler::new(Withdrawing, store.clone());
    let reply = handler.send_message(&Default::default(), say("hello")).await.unwrap();
    // On a machine that stalls, the sender may still get the question.
    assert!(
        matches!(&reply, SendMessageResponse::Task(it) if it.status.state != Working),
        "{reply:?}"
    );
}

struct Withdrawing;

impl AgentExecutor for Withdrawing {
    fn execute(&self, context: ExecutorContext) -> Events {
        Box::pin(async_stream::stream! {
            yield Ok(status_event(&context, InputRequired));
            yield Ok(status_event(&context, Working));
            pause(1000).await;
            yield Ok(status_event(&context, Completed));
        })
    }

    fn cancel(&self, _: ExecutorContext) -> Events {
        Box::pin(futures::stream::empty())
    }
}

async fn a_task_event_from_a_stale_history_keeps_the_answer(db: &Db) {
    let mut server = Server::start(db).await;
    let id = server.ask().await;
    let (call, _events) = server.send(answer(&id, "yes")).await;
    let mut shown = Task { status: status(Working), ..call.task().clone() };
    for expected in [&["first", "question", "yes"][..], &["first", "question", "yes", "thanks"]] {
        call.step(StreamResponse::Task(shown.clone())).await;
        call.save("").await;
        assert_eq!(history(&server.task(&id).await), expected);
        shown.history.as_mut().unwrap().push(Message { role: Role::Agent, ..message("thanks") });
    }
}

async fn a_task_event_leaves_alone_what_it_leaves_out(db: &Db) {
    let mut server = Server::start(db).await;
    let (call, events) = server.send(say("hello")).await;
    call.step(StreamResponse::Task(whole(&call, Working).with_metadata(json!({"k": "v"})))).await;
    call.write("chunk").await;
    call.step(StreamResponse::Task(whole(&call, Completed))).await;
    let (last, task) = (rest(events).await.pop(), server.task(call.id()).await);
    assert_eq!((history(&task), task.chunks()), (vec!["hello"], vec!["chunk"]));
    assert_eq!(json!(task.metadata), json!({"k": "v"}));
    assert_eq!(last, Some(StreamResponse::Task(task)));
}

async fn the_push_configs_of_a_missing_task_are_not_found(db: &Db) {
    let server = Server::start(db).await;
    let (sdk, request) = (&server.client.sdk, json!({"taskId": "missing", "id": "hook"}));
    assert_eq!(code(sdk.list_push_configs(&from_json(request.clone())).await), TASK_NOT_FOUND);
    assert_eq!(code(sdk.delete_push_config(&from_json(request)).await), TASK_NOT_FOUND);
}

async fn a_run_from_the_queue_keeps_the_protocols_headers(db: &Db) {
    let mut old = Server::with(db, |it| it.max_runs(1)).await;
    let kept = json!({"a2a-extensions": ["https://example.com/dry-run"], "A2A-Version": ["1.0"]});
    let mut params: ServiceParams = from_json(kept.clone());
    params.insert("authorization".to_owned(), vec!["secret".to_owned()]);
    for text in ["resumed", "queued"] {
        drop(old.handler.send_streaming_message(&params, say(text)).await.unwrap());
    }
    let _running = old.next_call().await;
    old.shut_down().await;
    let mut new = Server::start(db).await;
    for _ in 0..2 {
        assert_eq!(json!(new.next_call().await.context.service_params), kept);
    }
}

async fn every_event_names_the_clients_context(db: &Db) {
    let mut server = Server::start(db).await;
    let in_context = |text| {
        let mut request = say(text);
        request.message.context_id = Some("chosen".to_owned());
        request
    };
    let (mut call, events) = server.send(in_context("a task")).await;
    call.context.context_id = "the agent's own".to_owned();
    call.step(StreamResponse::Task(whole(&call, Working))).await;
    call.write("chunk").await;
    call.status(InputRequired).await;
    let id = call.id().to_owned();
    drop(call);
    let events = json!(rest(events).await).to_string();
    assert_eq!((events.matches("chosen").count(), events.contains("own")), (5, false), "{events}");
    let task = server.task(&id).await;
    assert_eq!((&*task.context_id, task.status.message.unwrap().task_id), ("chosen", Some(id)));

    // The task of a bare reply has ended, so a client must not be led to continue it.
    let (call, events) = server.send(in_context("a bare reply")).await;
    call.step(bare("hello")).await;
    let [StreamResponse::Message(reply)] = &rest(events).await[..] else { panic!("no reply") };
    assert_eq!((reply.context_id.as_deref(), &reply.task_id), (Some("chosen"), &None));
}

async fn a_request_that_lacks_what_is_required_is_refused(db: &Db) {
    let mut server = Server::start(db).await;
    let (mut no_id, mut no_parts, mut negative) = (say("a"), say("b"), say("c"));
    no_id.message.message_id.clear();
    no_parts.message.parts.clear();
    negative.configuration = from_json(json!({"historyLength": -1}));
    for request in [no_id, no_parts, negative] {
        assert_eq!(
            code(server.client.sdk.send_streaming_message(&request).await.map(drop)),
            INVALID_PARAMS
        );
    }
    assert_eq!(db.rows_in("a2a_tasks").await, 0);
    let request = from_json(json!({"id": server.ask().await, "historyLength": -1}));
    assert_eq!(code(server.client.sdk.get_task(&request).await), INVALID_PARAMS);
    assert_eq!(code(server.client.list(json!({"historyLength": -1})).await), INVALID_PARAMS);
    let card = server.client.sdk.get_extended_agent_card(&from_json(json!({}))).await;
    assert_eq!(code(card), UNSUPPORTED_OPERATION);
}
