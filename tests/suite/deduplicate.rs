//! Copies of one message, on two replicas.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use a2a::error_code::{INVALID_PARAMS, TASK_NOT_FOUND};
use a2a::{A2AError, SendMessageRequest, SendMessageResponse, StreamResponse, Task, TaskState};
use a2a_server::{AgentExecutor, ExecutorContext};
use a2a_sql_store::{ReplicaHandler, ReplicaHandlerBuilder};
use futures::StreamExt;
use futures::future::{join_all, try_join_all};
use serde_json::json;
use tokio::sync::watch;

use crate::example;
use crate::support::agent::Scripted;
use crate::support::wire::*;
use crate::support::*;
use crate::webhooks::receiver::{Behaviour, Receiver, summary, whole_run};
use crate::webhooks::{Server, unguarded, until_all_delivered, with_owners};

on_both!(
    sixteen_copies_at_once_make_one_task_and_one_turn,
    copies_that_race_fail_no_other_message,
    copies_of_an_answer_make_one_turn,
    a_copy_waits_for_the_turn_or_follows_it_from_a_snapshot,
    a_copy_of_an_earlier_message_does_not_wait_for_a_later_turn,
    a_copy_of_a_queued_message_returns_as_soon_as_the_first,
    copies_get_the_same_bare_reply,
    the_same_id_with_other_content_is_refused,
    an_id_reaches_across_no_owner_tenant_task_or_agent,
    short_ids_are_never_taken_for_copies,
    a_receipt_expires_and_is_swept,
    a_receipt_goes_with_its_task,
    the_example_deduplicates_only_with_its_flag,
);

/// [`Scripted`], but it counts its turns, and holds each event back while `is_held` is true.
#[derive(Clone, Default)]
struct Counted {
    turns: Arc<AtomicUsize>,
    is_held: watch::Sender<bool>,
}

impl AgentExecutor for Counted {
    fn execute(&self, context: ExecutorContext) -> Events {
        self.turns.fetch_add(1, SeqCst);
        let is_held = self.is_held.clone();
        let release = move |event| {
            let mut is_held = is_held.subscribe();
            async move { is_held.wait_for(|it| !it).await.map(|_| event).unwrap() }
        };
        Scripted.execute(context).then(release).boxed()
    }

    fn cancel(&self, context: ExecutorContext) -> Events {
        Scripted.cancel(context)
    }
}

struct Pair {
    agent: Counted,
    servers: [Server; 2],
}

impl Pair {
    async fn start(db: &Db) -> Self {
        Self::built(db, |builder| builder).await
    }

    async fn built(db: &Db, build: fn(ReplicaHandlerBuilder) -> ReplicaHandlerBuilder) -> Self {
        let agent = Counted::default();
        let start = async || {
            let store = db.store().await;
            let builder = ReplicaHandler::builder(agent.clone(), store.clone());
            Server::serving(build(builder.deduplicate()), store).await
        };
        Self { servers: [start().await, start().await], agent }
    }

    fn client(&self, n: usize) -> &Client {
        &self.servers[n % 2].client
    }

    fn turns(&self) -> usize {
        self.agent.turns.load(SeqCst)
    }

    /// Sends 16 copies at once, and expects one answer from all.
    async fn copies(&self, request: &SendMessageRequest) -> SendMessageResponse {
        let sends = (0..16).map(|n| self.client(n).sdk.send_message(request));
        let mut answers = soon(try_join_all(sends)).await.unwrap();
        answers.dedup();
        assert_eq!(answers.len(), 1, "{answers:?}");
        answers.remove(0)
    }

    async fn task_of_copies(&self, request: &SendMessageRequest) -> Task {
        match self.copies(request).await {
            SendMessageResponse::Task(task) => task,
            other => panic!("expected a task: {other:?}"),
        }
    }

    async fn stream(&self, n: usize, request: &SendMessageRequest) -> Events {
        soon(self.client(n).sdk.send_streaming_message(request)).await.unwrap()
    }
}

async fn summaries(events: Events) -> String {
    Vec::from_iter(rest(events).await.iter().map(summary)).join(" ")
}

fn with_id(id: &str, mut request: SendMessageRequest) -> SendMessageRequest {
    request.message.message_id = id.to_owned();
    request
}

fn returning_at_once(request: SendMessageRequest) -> SendMessageRequest {
    SendMessageRequest { configuration: from_json(json!({"returnImmediately": true})), ..request }
}

async fn sixteen_copies_at_once_make_one_task_and_one_turn(db: &Db) {
    let pair = Pair::built(db, |it| it.push_notifications(unguarded())).await;
    let hook = Receiver::start(Behaviour::Up);
    let request = hook.with("chunks=3");
    let task = pair.task_of_copies(&request).await;
    assert_eq!((task.chunks(), &task.status.state), (vec!["1", "2", "3"], &TaskState::Completed));
    assert_eq!(task.message_ids(), [&request.message.message_id]);

    // The task has ended by now.
    assert_eq!(pair.task_of_copies(&request).await, task);
    assert_eq!(rest(pair.stream(1, &request).await).await, [StreamResponse::Task(task)]);
    assert_eq!((pair.turns(), db.rows_in("a2a_tasks").await), (1, 1));
    until_all_delivered(db).await;
    assert_eq!(hook.heard(), whole_run(3));
}

/// The loser of a race fails a commit that other messages share.
async fn copies_that_race_fail_no_other_message(db: &Db) {
    let (pair, requests) = (Pair::start(db).await, Vec::from_iter((0..40).map(|_| say("done"))));
    let on_replica = |n| try_join_all(requests.iter().map(|it| pair.client(n).send(it.clone())));
    let (first, second) = tokio::try_join!(on_replica(0), on_replica(1)).unwrap();
    assert_eq!(first, second);
    assert_eq!((pair.turns(), db.rows_in("a2a_tasks").await), (40, 40));
    assert_verifies(&pair.servers[0].store).await;
}

async fn copies_of_an_answer_make_one_turn(db: &Db) {
    let pair = Pair::start(db).await;
    let id = pair.client(0).send(say("ask")).await.unwrap().id;
    let (again, last) = (answer(&id, "chunks=2 ask"), answer(&id, "chunks=2"));
    for (request, state, turns) in [
        (&again, TaskState::InputRequired, 2),
        (&again, TaskState::InputRequired, 2),
        (&last, TaskState::Completed, 3),
        (&last, TaskState::Completed, 3),
        (&again, TaskState::Completed, 3),
    ] {
        let task = pair.task_of_copies(request).await;
        assert_eq!((task.message_ids().len(), pair.turns()), (turns, turns));
        assert_eq!(task.status.state, state);
    }
}

async fn a_copy_waits_for_the_turn_or_follows_it_from_a_snapshot(db: &Db) {
    let (pair, request) = (Pair::start(db).await, say("burst=2"));
    pair.agent.is_held.send_replace(true);
    let first = pair.stream(0, &request).await;
    let blocking = pair.client(1).send(request.clone());
    let streaming = async {
        let copies = [pair.stream(0, &request).await, pair.stream(1, &request).await];
        pair.agent.is_held.send_replace(false);
        join_all(copies.map(summaries)).await
    };
    let (task, streamed) = tokio::join!(blocking, streaming);
    assert_eq!(task.unwrap().status.state, TaskState::Completed);
    let whole = "snapshot-submitted working 1 2 completed";
    assert_eq!(streamed, [whole; 2]);
    assert_eq!((&*summaries(first).await, pair.turns()), (whole, 1));

    let request = returning_at_once(say("hang"));
    let tasks =
        soon(try_join_all((0..16).map(|n| pair.client(n).send(request.clone())))).await.unwrap();
    assert!(tasks.iter().all(|task| task.id == tasks[0].id));
}

async fn a_copy_of_an_earlier_message_does_not_wait_for_a_later_turn(db: &Db) {
    let (pair, request) = (Pair::start(db).await, say("ask"));
    let id = pair.client(0).send(request.clone()).await.unwrap().id;
    let _later = pair.client(0).stream(answer(&id, "hang"), 1).await;
    assert_eq!(pair.client(1).send(request.clone()).await.unwrap().id, id);
    assert_eq!(summaries(pair.stream(1, &request).await).await, "snapshot-working");
    assert_eq!(pair.turns(), 2);
}

async fn a_copy_of_a_queued_message_returns_as_soon_as_the_first(db: &Db) {
    let pair = Pair::built(db, |it| it.max_runs(1)).await;
    let _running = pair.client(0).stream(say("hang"), 1).await;
    let request = returning_at_once(say("done"));
    let queued = pair.client(0).send(request.clone()).await.unwrap();
    assert_eq!(queued.status.state, TaskState::Submitted);
    assert_eq!(pair.task_of_copies(&request).await, queued);
}

async fn copies_get_the_same_bare_reply(db: &Db) {
    let pair = Pair::start(db).await;
    let id = pair.client(0).send(say("ask")).await.unwrap().id;
    for request in [say("reply"), answer(&id, "reply")] {
        let first = pair.copies(&request).await;
        assert_eq!(pair.copies(&request).await, first);
        let SendMessageResponse::Message(reply) = first else {
            panic!("expected a message: {first:?}");
        };
        assert_eq!(rest(pair.stream(1, &request).await).await, [StreamResponse::Message(reply)]);
    }
    assert_eq!(pair.turns(), 3);
}

async fn the_same_id_with_other_content_is_refused(db: &Db) {
    let (pair, mut request) = (Pair::start(db).await, say("done"));
    request.message.metadata = Some((0..20).map(|n| (n.to_string(), json!("value"))).collect());
    let task = pair.task_of_copies(&request).await;

    let mut other_metadata = request.clone();
    other_metadata.message.metadata = None;
    for other in [with_id(&request.message.message_id, say("other")), other_metadata] {
        assert_eq!(code(pair.client(1).send(other).await), INVALID_PARAMS);
    }
    assert_eq!((pair.client(0).send(request).await.unwrap(), pair.turns()), (task, 1));
}

async fn an_id_reaches_across_no_owner_tenant_task_or_agent(db: &Db) {
    let (pair, request) = (Pair::built(db, with_owners).await, say("ask"));
    let other = Pair::built(db, |it| with_owners(it).agent_name("other")).await;
    let user = |pair: &Pair, name| Client::new(&pair.servers[0].url, Some(name));
    let (ann, bo, ann_elsewhere) = (user(&pair, "ann"), user(&pair, "bo"), user(&other, "ann"));
    let of_tenant =
        |name: &str| SendMessageRequest { tenant: Some(name.into()), ..request.clone() };
    for _ in 0..2 {
        for client in [&ann, &bo, &ann_elsewhere] {
            client.send(request.clone()).await.unwrap();
        }
        for tenant in ["x", "y"] {
            ann.send(of_tenant(tenant)).await.unwrap();
        }
        assert_eq!(db.rows_in("a2a_tasks").await, 5);
    }

    let id = ann.send(request.clone()).await.unwrap().id;
    let reusing_id = with_id(&request.message.message_id, answer(&id, "done"));
    assert_eq!(ann.send(reusing_id.clone()).await.unwrap().status.state, TaskState::Completed);
    assert_eq!(code(bo.send(reusing_id).await), TASK_NOT_FOUND);
}

async fn short_ids_are_never_taken_for_copies(db: &Db) {
    let pair = Pair::start(db).await;
    for text in ["done", "done", "other"] {
        pair.client(0).send(with_id("msg-001", say(text))).await.unwrap();
    }
    assert_eq!((pair.turns(), db.rows_in("a2a_receipts").await), (3, 0));
}

async fn a_receipt_expires_and_is_swept(db: &Db) {
    let (pair, request) = (Pair::start(db).await, say("done"));
    let first = pair.client(0).send(request.clone()).await.unwrap();
    let kept_ms = "SELECT expires_ms - created_at / 1000000 FROM a2a_receipts, a2a_tasks";
    assert_eq!((db.number(kept_ms).await + 1_800_000) / 3_600_000, 24);

    db.execute("UPDATE a2a_receipts SET expires_ms = 1").await;
    assert_ne!(pair.task_of_copies(&request).await.id, first.id);
    assert_eq!((pair.turns(), db.rows_in("a2a_receipts").await), (2, 1));

    let brief = |it: ReplicaHandlerBuilder| {
        it.agent_name("").deduplicate_for(Duration::from_millis(1)).lease(Duration::from_secs(2))
    };
    let sweeping = Server::built(db, brief).await;
    sweeping.client.send(say("done")).await.unwrap();
    eventually("it is swept", async || db.rows_in("a2a_receipts").await == 1).await;
    pair.client(0).send(request).await.unwrap();
    assert_eq!(pair.turns(), 2);
}

async fn a_receipt_goes_with_its_task(db: &Db) {
    let (pair, request) = (Pair::start(db).await, say("done"));
    let first = pair.client(0).send(request.clone()).await.unwrap();
    pair.servers[1].store.delete(&first.id).await.unwrap();
    db.assert_no_task_rows().await;
    assert_ne!(pair.task_of_copies(&request).await.id, first.id);
}

async fn the_example_deduplicates_only_with_its_flag(db: &Db) {
    for (flags, tasks) in [(&["--deduplicate"][..], 1), (&[], 17)] {
        let (_server, url) = example::start(db, flags).await;
        let (client, request) = (Client::new(&url, None), say("count 1"));
        let sent: Result<_, A2AError> =
            try_join_all((0..16).map(|_| client.send(request.clone()))).await;
        assert!(sent.unwrap().iter().all(|task| task.chunks() == ["1"]));
        assert_eq!(db.rows_in("a2a_tasks").await, tasks);
    }
}
