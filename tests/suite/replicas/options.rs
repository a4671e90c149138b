//! Each option of the SDK's handler, set through `configure`, does what it does in the SDK.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use a2a::error_code::*;
use a2a::*;
use a2a_server::{
    DefaultRequestHandler, HttpPushSender, InMemoryPushConfigStore, InMemoryTaskStore,
    RequestHandler, ServiceParams,
};
use a2a_sql_store::{ReplicaHandler, SqlTaskStore};
use futures::TryStreamExt;
use serde_json::{Value, json};

use super::receiver::{Receiver, local_sender};
use crate::support::agent::Scripted;
use crate::support::wire::{answer, next, say, state_of};
use crate::support::*;

on_both!(
    the_authorizer_is_asked_once_with_the_sdks_arguments,
    an_authorizers_refusal_stores_nothing,
    capabilities_refuse_what_they_do_not_declare,
    a_required_extension_must_be_activated,
    input_modes_refuse_other_media_types,
    the_extended_card_is_served,
    a_webhook_hears_each_event_in_order,
    a_failing_webhook_fails_no_task_by_default,
    a_push_store_from_configure_is_refused,
    a_handler_that_configure_swaps_in_admits_nothing,
);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Push {
    Off,
    On,
}

const SETUPS: [Push; 2] = [Push::Off, Push::On];

/// The SDK's handler and ours, with the same options.
fn handlers(
    store: &SqlTaskStore,
    push: Push,
    configure: impl Fn(DefaultRequestHandler) -> DefaultRequestHandler + Send + 'static,
) -> [Box<dyn RequestHandler>; 2] {
    let with_push = move |sdk: DefaultRequestHandler| {
        let sender = HttpPushSender::new(Some(local_sender()));
        sdk.with_push_notifications(InMemoryPushConfigStore::new(), sender)
    };
    let sdk = configure(DefaultRequestHandler::new(Scripted, InMemoryTaskStore::new()));
    let ours = ReplicaHandler::builder(Scripted, store.clone()).configure(configure);
    let (sdk, ours) = match push {
        Push::Off => (sdk, ours),
        Push::On => (with_push(sdk), ours.push_notifications(local_sender())),
    };
    [Box::new(sdk), Box::new(ours.build())]
}

fn header(name: &str, value: &str) -> ServiceParams {
    [(name.to_owned(), vec![value.to_owned()])].into()
}

fn with_config(request: SendMessageRequest, webhook: &Receiver) -> SendMessageRequest {
    let configuration = from_json(json!({"taskPushNotificationConfig": webhook.config("")}));
    SendMessageRequest { configuration, ..request }
}

async fn send(
    handler: &dyn RequestHandler,
    params: &ServiceParams,
    request: SendMessageRequest,
) -> Result<Task, A2AError> {
    match soon(handler.send_message(params, request)).await? {
        SendMessageResponse::Task(task) => Ok(task),
        SendMessageResponse::Message(message) => panic!("expected a task: {message:?}"),
    }
}

/// The code and the text of each refusal, by the name of its request.
type Refusals = BTreeMap<&'static str, (i32, String)>;

const REQUESTS: usize = 17;

/// Makes every kind of request. Returns the id of the task that they name, and the refusals.
async fn ask_everything(
    handler: &dyn RequestHandler,
    params: &ServiceParams,
) -> (String, Refusals) {
    let webhook = Receiver::start(None).await;
    let first = send(handler, params, say("ask")).await;
    let id = first.as_ref().map_or("missing".to_owned(), |task| task.id.clone());
    let send = async |request| send(handler, params, request).await.map(drop);
    let stream = async |request| {
        let events = handler.send_streaming_message(params, request).await?;
        soon(events.try_collect::<Vec<_>>()).await.map(drop)
    };
    let mut image = say("done");
    image.message.parts[0].media_type = Some("image/png".to_owned());
    let (task, config) = (json!({"id": id}), json!({"taskId": id, "id": "hook"}));
    let results: [_; REQUESTS] = [
        ("send", first.map(drop)),
        ("send an image", send(image.clone()).await),
        ("send an answer", send(answer(&id, "ask")).await),
        ("send with push", send(with_config(say("done"), &webhook)).await),
        ("stream", stream(say("done")).await),
        ("stream an image", stream(image).await),
        ("stream an answer", stream(answer(&id, "ask")).await),
        ("stream an answer with push", stream(with_config(answer(&id, "ask"), &webhook)).await),
        ("get", handler.get_task(params, from_json(task.clone())).await.map(drop)),
        ("list", handler.list_tasks(params, from_json(json!({}))).await.map(drop)),
        ("subscribe", handler.subscribe_to_task(params, from_json(task.clone())).await.map(drop)),
        ("create push", handler.create_push_config(params, webhook.config(&id)).await.map(drop)),
        ("get push", handler.get_push_config(params, from_json(config.clone())).await.map(drop)),
        (
            "list push",
            handler.list_push_configs(params, from_json(json!({"taskId": id}))).await.map(drop),
        ),
        ("delete push", handler.delete_push_config(params, from_json(config)).await),
        ("card", handler.get_extended_agent_card(params, from_json(json!({}))).await.map(drop)),
        ("cancel", handler.cancel_task(params, from_json(task)).await.map(drop)),
    ];
    let refusal = |(name, result): (_, Result<(), A2AError>)| {
        result.err().map(|error| (name, (error.code, error.message.replace(&id, "ID"))))
    };
    let refusals = results.into_iter().filter_map(refusal).collect();
    (id, refusals)
}

/// The refusals, on which both handlers must agree.
async fn refusals([sdk, ours]: &[Box<dyn RequestHandler>; 2], params: &ServiceParams) -> Refusals {
    let expected = ask_everything(&**sdk, params).await.1;
    assert_eq!(ask_everything(&**ours, params).await.1, expected);
    expected
}

fn refused_with(refusals: &Refusals, code: i32) -> Vec<&'static str> {
    refusals.iter().filter(|(_, it)| it.0 == code).map(|(name, _)| *name).collect()
}

async fn the_authorizer_is_asked_once_with_the_sdks_arguments(db: &Db) {
    let (store, params) = (db.store().await, header("authorization", "Bearer ann"));
    for push in SETUPS {
        let calls = Arc::<Mutex<Vec<_>>>::default();
        let sink = calls.clone();
        let record = move |params: &ServiceParams, id: Option<&str>| {
            sink.lock().unwrap().push((params.clone(), id.map(String::from)));
            Ok(())
        };
        let mut seen = Vec::new();
        for handler in handlers(&store, push, move |it| it.with_authorizer(record.clone())) {
            let (id, refusals) = ask_everything(&*handler, &params).await;
            let calls = std::mem::take(&mut *calls.lock().unwrap()).into_iter();
            let calls =
                Vec::from_iter(calls.map(|(params, named)| (params, named.map(|it| it == id))));
            assert_eq!(calls.len(), REQUESTS, "{push:?}");
            seen.push((calls, refusals));
        }
        assert_eq!(seen[1], seen[0], "{push:?}");
    }
}

async fn an_authorizers_refusal_stores_nothing(db: &Db) {
    let store = db.store().await;
    let refuse = |_: &ServiceParams, _: Option<&str>| Err(A2AError::invalid_request("refused"));
    for push in SETUPS {
        let both = handlers(&store, push, move |sdk| sdk.with_authorizer(refuse));
        let refusals = refusals(&both, &Default::default()).await;
        assert_eq!(Vec::from_iter(refusals.values().map(|it| &it.1)), ["refused"; REQUESTS]);
    }
    db.assert_no_task_rows().await;
}

fn declaring(capabilities: Value) -> impl Fn(DefaultRequestHandler) -> DefaultRequestHandler {
    move |sdk| sdk.with_capabilities(from_json(capabilities.clone()))
}

async fn capabilities_refuse_what_they_do_not_declare(db: &Db) {
    let (store, params) = (db.store().await, ServiceParams::default());
    for push in SETUPS {
        let declared = declaring(json!({"streaming": false, "extendedAgentCard": false}));
        let refused = refusals(&handlers(&store, push, declared), &params).await;
        assert_eq!(
            refused_with(&refused, UNSUPPORTED_OPERATION),
            [
                "card",
                "stream",
                "stream an answer",
                "stream an answer with push",
                "stream an image",
                "subscribe"
            ]
        );
        let unsupported = refused_with(&refused, PUSH_NOTIFICATION_NOT_SUPPORTED);
        assert_eq!(unsupported.is_empty(), push != Push::Off);

        let declared = declaring(json!({"pushNotifications": false}));
        let refused = refusals(&handlers(&store, push, declared), &params).await;
        assert_eq!(
            refused_with(&refused, PUSH_NOTIFICATION_NOT_SUPPORTED),
            [
                "create push",
                "delete push",
                "get push",
                "list push",
                "send with push",
                "stream an answer with push"
            ]
        );
    }
    assert_eq!(store.status().await.unwrap().live_leases, 0);
}

async fn a_required_extension_must_be_activated(db: &Db) {
    let store = db.store().await;
    for push in SETUPS {
        let declared = declaring(json!({"extensions": [{"uri": "urn:needed", "required": true}]}));
        let both = handlers(&store, push, declared);
        for (activated, refused) in [("urn:other", REQUESTS), ("urn:other, urn:needed", 0)] {
            let refusals = refusals(&both, &header("a2a-extensions", activated)).await;
            assert_eq!(refused_with(&refusals, EXTENSION_SUPPORT_REQUIRED).len(), refused);
        }
    }
}

async fn input_modes_refuse_other_media_types(db: &Db) {
    let store = db.store().await;
    for push in SETUPS {
        let text_only =
            |sdk: DefaultRequestHandler| sdk.with_default_input_modes(["text/plain".to_owned()]);
        let refusals = refusals(&handlers(&store, push, text_only), &Default::default()).await;
        let refused = refused_with(&refusals, CONTENT_TYPE_NOT_SUPPORTED);
        assert_eq!(refused, ["send an image", "stream an image"]);
    }
}

async fn the_extended_card_is_served(db: &Db) {
    let store = db.store().await;
    let card = |name: &str| -> AgentCard {
        from_json(
            json!({"name": name, "version": "1", "supportedInterfaces": [], "capabilities": {}}),
        )
    };
    let for_caller = move |params: &ServiceParams| Ok(card(&params["x-user"][0]));
    let builder = || ReplicaHandler::builder(Scripted, store.clone());
    for (handler, expected) in [
        (builder(), Err(UNSUPPORTED_OPERATION)),
        (builder().configure(|sdk| sdk), Err(EXTENDED_CARD_NOT_CONFIGURED)),
        (
            builder().configure(move |sdk| sdk.with_extended_agent_card(card("all"))),
            Ok(card("all")),
        ),
        (
            builder().configure(move |sdk| sdk.with_extended_agent_card_resolver(for_caller)),
            Ok(card("ann")),
        ),
    ] {
        let (handler, params) = (handler.build(), header("x-user", "ann"));
        let served = handler.get_extended_agent_card(&params, from_json(json!({}))).await;
        assert_eq!(served.map_err(|error| error.code), expected);
    }
}

/// An event's state, or its chunk's text.
fn gist(event: &StreamResponse) -> String {
    match event {
        StreamResponse::ArtifactUpdate(it) => it.artifact.parts[0].as_text().unwrap().to_owned(),
        event => format!("{:?}", state_of(event).unwrap()),
    }
}

/// What the webhook hears, up to and with `last`.
async fn heard_until(webhook: &Receiver, last: &str) -> Vec<String> {
    let mut heard = Vec::new();
    eventually(last, async || {
        heard.extend(webhook.take().iter().map(gist));
        heard.iter().any(|it| it == last)
    })
    .await;
    heard
}

async fn a_webhook_hears_each_event_in_order(db: &Db) {
    let (store, params) = (db.store().await, ServiceParams::default());
    for handler in handlers(&store, Push::On, |sdk| sdk) {
        let webhook = Receiver::start(None).await;
        let first = with_config(say("burst=2 ask"), &webhook);
        let id = send(&*handler, &params, first).await.unwrap().id;
        let heard = heard_until(&webhook, "InputRequired").await;
        assert_eq!(heard, ["Working", "1", "2", "InputRequired"]);

        let mut events =
            handler.send_streaming_message(&params, answer(&id, "hang")).await.unwrap();
        next(&mut events).await;
        handler.cancel_task(&params, from_json(json!({"id": id}))).await.unwrap();
        assert_eq!(heard_until(&webhook, "Canceled").await, ["Working", "Canceled"],);
    }
}

async fn a_failing_webhook_fails_no_task_by_default(db: &Db) {
    let store = db.store().await;
    let [_, ours] = handlers(&store, Push::On, |sdk| sdk);
    let webhook = Receiver::start(Some("taskId")).await;
    let task =
        send(&*ours, &Default::default(), with_config(say("burst=2"), &webhook)).await.unwrap();
    assert_eq!((task.chunks(), &task.status.state), (vec!["1", "2"], &TaskState::Completed));
    heard_until(&webhook, "Working").await;
}

async fn a_push_store_from_configure_is_refused(db: &Db) {
    let (store, params) = (db.store().await, ServiceParams::default());
    let builder = || ReplicaHandler::builder(Scripted, store.clone());
    let (configs, sender) = (store.push_configs(), HttpPushSender::new(Some(local_sender())));
    let in_memory =
        |sdk: DefaultRequestHandler| sdk.with_push_config_store(InMemoryPushConfigStore::new());
    for builder in [
        builder().configure(in_memory),
        builder().configure(|sdk| sdk.with_push_notifications(configs, sender)),
        builder().configure(in_memory).push_notifications(local_sender()),
    ] {
        let handler = builder.build();
        assert_mentions(handler.health().await.unwrap_err(), "`push_notifications`");
        let mut refusals = ask_everything(&handler, &params).await.1;
        refusals.retain(|_, (_, text)| !text.contains("`push_notifications`"));
        // The others are served. They name a task that does not exist, and a card that is not set.
        assert_eq!(Vec::from_iter(refusals.into_keys()), ["cancel", "card", "get", "subscribe"]);
    }
    db.assert_no_task_rows().await;
    builder().configure(|sdk| sdk).build().health().await.unwrap();
}

async fn a_handler_that_configure_swaps_in_admits_nothing(db: &Db) {
    let swap = |_| DefaultRequestHandler::new(Scripted, InMemoryTaskStore::new());
    let handler = ReplicaHandler::builder(Scripted, db.store().await).configure(swap).build();
    let refusal = handler.list_tasks(&Default::default(), from_json(json!({}))).await.unwrap_err();
    assert_mentions(refusal.message, "must return the handler that it is given");
}
