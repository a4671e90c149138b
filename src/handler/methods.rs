//! Serves each of A2A's methods: finds the request's owner, asks the gate, and then does the work.

use a2a::*;
use a2a_server::{PushConfigStore, RequestHandler, ServiceParams, TaskStore};
use async_trait::async_trait;

use super::gate::Method;
use super::push_configs;
use super::replica_handler::ReplicaHandler;
use super::reply::{Reply, Until};
use super::send::Sending;
use super::validation::{check_history_length, check_send};
use crate::SqlTaskStore;
use crate::engine::follower::OnGap;
use crate::runs::{Events, RequestInfo, already_ended};

#[async_trait]
impl RequestHandler for ReplicaHandler {
    async fn send_message(
        &self,
        params: &ServiceParams,
        request: SendMessageRequest,
    ) -> Result<SendMessageResponse, A2AError> {
        let configuration = request.configuration.clone();
        send(self, params, request, false).await?.into_response(configuration.as_ref()).await
    }

    async fn send_streaming_message(
        &self,
        params: &ServiceParams,
        request: SendMessageRequest,
    ) -> Result<Events, A2AError> {
        let history_length = request.configuration.as_ref().and_then(|it| it.history_length);
        Ok(send(self, params, request, true).await?.into_stream(history_length))
    }

    async fn get_task(
        &self,
        params: &ServiceParams,
        request: GetTaskRequest,
    ) -> Result<Task, A2AError> {
        let store = admit(self, params, &request.tenant, Method::GetTask(&request)).await?;
        check_history_length(request.history_length)?;
        Ok(store.peek_last(&request.id, request.history_length).await?)
    }

    async fn list_tasks(
        &self,
        params: &ServiceParams,
        request: ListTasksRequest,
    ) -> Result<ListTasksResponse, A2AError> {
        let store = admit(self, params, &request.tenant, Method::ListTasks(&request)).await?;
        check_history_length(request.history_length)?;
        store.list(&request).await
    }

    async fn cancel_task(
        &self,
        params: &ServiceParams,
        request: CancelTaskRequest,
    ) -> Result<Task, A2AError> {
        let store = admit(self, params, &request.tenant, Method::CancelTask(&request)).await?;
        let CancelTaskRequest { id, metadata, tenant } = request;
        let info = RequestInfo { params: params.clone(), tenant, metadata };
        self.background.runs.canceler.cancel(store, id, info).await
    }

    async fn subscribe_to_task(
        &self,
        params: &ServiceParams,
        request: SubscribeToTaskRequest,
    ) -> Result<Events, A2AError> {
        let store = admit(self, params, &request.tenant, Method::Subscribe(&request)).await?;
        let (task, follower) = store.snapshot_and_follower(&request.id, OnGap::Fail).await?;
        if task.status.state.is_terminal() {
            return Err(already_ended(&request.id));
        }
        let first = Some(StreamResponse::Task(task));
        let stopped = self.background.runs.shutdown.stopped.clone();
        let reply = Reply {
            store,
            follower,
            first,
            opening: None,
            until: Until::TaskEnds,
            failure: None,
            stopped,
        };
        Ok(reply.into_stream(None))
    }

    async fn create_push_config(
        &self,
        params: &ServiceParams,
        request: TaskPushNotificationConfig,
    ) -> Result<TaskPushNotificationConfig, A2AError> {
        let store =
            admit(self, params, &request.tenant, Method::CreatePushConfig(&request)).await?;
        push_configs::create(&self.identity, &store, request).await
    }

    async fn get_push_config(
        &self,
        params: &ServiceParams,
        request: GetTaskPushNotificationConfigRequest,
    ) -> Result<TaskPushNotificationConfig, A2AError> {
        let store = admit(self, params, &request.tenant, Method::GetPushConfig(&request)).await?;
        store.push_configs().get(&request.task_id, &request.id).await
    }

    async fn list_push_configs(
        &self,
        params: &ServiceParams,
        request: ListTaskPushNotificationConfigsRequest,
    ) -> Result<ListTaskPushNotificationConfigsResponse, A2AError> {
        let store = admit(self, params, &request.tenant, Method::ListPushConfigs(&request)).await?;
        push_configs::page(store.push_configs().list(&request.task_id).await?, &request)
    }

    async fn delete_push_config(
        &self,
        params: &ServiceParams,
        request: DeleteTaskPushNotificationConfigRequest,
    ) -> Result<(), A2AError> {
        let store =
            admit(self, params, &request.tenant, Method::DeletePushConfig(&request)).await?;
        store.push_configs().delete(&request.task_id, &request.id).await
    }

    async fn get_extended_agent_card(
        &self,
        params: &ServiceParams,
        request: GetExtendedAgentCardRequest,
    ) -> Result<AgentCard, A2AError> {
        // No task is read, but the owner function may refuse the request.
        self.owners.store_for(params, &request.tenant).await?;
        self.gate.extended_card(params, request).await
    }
}

/// Returns the store as the request's owner sees it, if the request may pass.
async fn admit(
    handler: &ReplicaHandler,
    params: &ServiceParams,
    tenant: &Option<String>,
    method: Method<'_>,
) -> Result<SqlTaskStore, A2AError> {
    let store = handler.owners.store_for(params, tenant).await?;
    let only_reads_tasks =
        matches!(method, Method::GetTask(_) | Method::ListTasks(_) | Method::Subscribe(_));
    handler.gate.admit(params, method).await?;
    if !only_reads_tasks {
        handler.background.runs.clearance.admit(store.db().settings.timeout).await?;
    }
    Ok(store)
}

async fn send(
    handler: &ReplicaHandler,
    params: &ServiceParams,
    request: SendMessageRequest,
    is_streaming: bool,
) -> Result<Reply, A2AError> {
    let sending = Sending {
        gate: &handler.gate,
        runs: &handler.background.runs,
        copies: handler.copies.as_ref(),
        store: handler.owners.store_for(params, &request.tenant).await?,
        params,
        is_streaming,
    };
    check_send(&request)?;
    sending.reply_to(request).await
}
