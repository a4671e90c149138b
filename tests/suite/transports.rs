//! `ReplicaHandler` behind each of the SDK's servers, with owners that are looked up in the database.

use std::sync::Arc;

use a2a::error_code::{INVALID_REQUEST, TASK_NOT_FOUND};
use a2a::*;
use a2a_client::auth::AuthInterceptor;
use a2a_client::jsonrpc::JsonRpcTransport;
use a2a_client::rest::RestTransport;
use a2a_client::{A2AClient, Transport, default_reqwest_client};
use a2a_grpc::{GrpcHandler, GrpcTransport};
use a2a_pb::proto::a2a_service_server::A2aServiceServer;
use a2a_server::{RequestHandler, ServiceParams};
use a2a_sql_store::ReplicaHandler;
use serde_json::json;

use crate::support::agent::Scripted;
use crate::support::wire::{Events, Webhook, answer, ending, next, rest, say, serve, state_of};
use crate::support::*;
use crate::webhooks::unguarded;

on_both!(json_rpc, rest_api, grpc);

async fn handler(db: &Db) -> Arc<ReplicaHandler> {
    let store = db.store().await;
    db.execute("CREATE TABLE tokens (token text, name text)").await;
    db.execute("INSERT INTO tokens VALUES ('Bearer a', 'ann'), ('Bearer b', 'bo')").await;
    let pool = sqlx::AnyPool::connect(&db.url).await.unwrap();
    let builder = ReplicaHandler::builder(Scripted, store).push_notifications(unguarded());
    let builder = builder.owners_async(move |mut params, _tenant| {
        let (pool, token) = (pool.clone(), params.remove("authorization").unwrap().concat());
        async move {
            let name = sqlx::query_scalar("SELECT name FROM tokens WHERE token = $1").bind(token);
            let name = name.fetch_optional(&pool).await.unwrap();
            name.ok_or_else(|| A2AError::invalid_request("unknown token"))
        }
    });
    Arc::new(builder.build())
}

async fn json_rpc(db: &Db) {
    let url = serve(a2a_server::jsonrpc::jsonrpc_router(handler(db).await)).await;
    let http = default_reqwest_client(None).unwrap();
    every_method_works(db, async || JsonRpcTransport::new(http.clone(), url.clone())).await;
}

async fn rest_api(db: &Db) {
    let url = serve(a2a_server::rest::rest_router(handler(db).await)).await;
    let http = default_reqwest_client(None).unwrap();
    every_method_works(db, async || RestTransport::new(http.clone(), url.clone())).await;
}

async fn grpc(db: &Db) {
    let service = A2aServiceServer::new(GrpcHandler::new(Arc::new(Bridge(handler(db).await))));
    let incoming = tonic::transport::server::TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = incoming.local_addr().unwrap().to_string();
    tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(service, incoming));
    every_method_works(db, async || GrpcTransport::connect(&address).await.unwrap()).await;
}

async fn every_method_works<T: Transport>(db: &Db, connect: impl AsyncFn() -> T) {
    let client = async |token| {
        let bearer = Arc::new(AuthInterceptor::bearer(token));
        A2AClient::new(connect().await).with_interceptors(vec![bearer])
    };
    let (ann, bo, stranger) = (client("a").await, client("b").await, client("x").await);

    let SendMessageResponse::Task(asked) = ann.send_message(&say("ask")).await.unwrap() else {
        panic!("expected a task");
    };
    assert_eq!(asked.status.state, TaskState::InputRequired);
    let events =
        rest(ann.send_streaming_message(&answer(&asked.id, "burst=3")).await.unwrap()).await;
    assert_eq!(events.len(), 6, "{events:?}");
    let get = from_json(json!({"id": asked.id}));
    assert_eq!(ann.get_task(&get).await.unwrap().chunks(), ["1", "2", "3"]);
    assert_eq!(db.texts("SELECT owner FROM a2a_tasks").await, ["ann"]);
    assert_eq!(code(bo.get_task(&get).await), TASK_NOT_FOUND);
    assert_eq!(code(stranger.get_task(&get).await), INVALID_REQUEST);

    let mut sender = ann.send_streaming_message(&say("hang")).await.unwrap();
    let StreamResponse::Task(Task { id, .. }) = next(&mut sender).await else {
        panic!("expected a task");
    };
    assert_eq!(state_of(&next(&mut sender).await), Some(TaskState::Working));
    let subscriber = ann.subscribe_to_task(&from_json(json!({"id": id}))).await.unwrap();
    let webhook = Webhook::start().await;
    ann.create_push_config(&webhook.config(&id)).await.unwrap();
    let configs = ann.list_push_configs(&from_json(json!({"taskId": id}))).await.unwrap();
    assert_eq!(configs.configs.len(), 1);
    ann.cancel_task(&from_json(json!({"id": id}))).await.unwrap();
    for events in [sender, subscriber] {
        assert_eq!(ending(events).await, Some(TaskState::Canceled));
    }
    webhook.assert_hears_once(db, "TASK_STATE_CANCELED").await;

    for (client, tasks) in [(&ann, 2), (&bo, 0)] {
        assert_eq!(client.list_tasks(&from_json(json!({}))).await.unwrap().total_size, tasks);
    }
}

/// The SDK's gRPC server takes the handler trait of `a2a-server-lf` 0.5, whose methods are the same.
struct Bridge(Arc<ReplicaHandler>);

macro_rules! bridge {
    ($($method:ident($request:ty) -> $response:ty;)*) => {
        #[async_trait::async_trait]
        impl a2a_server_05::RequestHandler for Bridge {$(
            async fn $method(&self, params: &ServiceParams, request: $request) -> Result<$response, A2AError> {
                self.0.$method(params, request).await
            }
        )*}
    };
}

bridge! {
    send_message(SendMessageRequest) -> SendMessageResponse;
    send_streaming_message(SendMessageRequest) -> Events;
    get_task(GetTaskRequest) -> Task;
    list_tasks(ListTasksRequest) -> ListTasksResponse;
    cancel_task(CancelTaskRequest) -> Task;
    subscribe_to_task(SubscribeToTaskRequest) -> Events;
    create_push_config(TaskPushNotificationConfig) -> TaskPushNotificationConfig;
    get_push_config(GetTaskPushNotificationConfigRequest) -> TaskPushNotificationConfig;
    list_push_configs(ListTaskPushNotificationConfigsRequest) -> ListTaskPushNotificationConfigsResponse;
    delete_push_config(DeleteTaskPushNotificationConfigRequest) -> ();
    get_extended_agent_card(GetExtendedAgentCardRequest) -> AgentCard;
}
