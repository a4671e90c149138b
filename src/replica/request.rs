//! What the wrapped stores and executor need to know of the request that they serve.
//!
//! The SDK passes its stores no caller, so this travels as a task-local. It is absent in the task
//! that the SDK spawns for a run, whose writes find their turn by task id.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use a2a::SendMessageRequest;
use a2a_server::ServiceParams;
use serde_json::Value;

use super::turn::Turn;
use crate::SqlTaskStore;

tokio::task_local! {
    static CURRENT: Arc<Request>;
}

pub(super) struct Request {
    /// Scoped to the request's owner.
    pub store: SqlTaskStore,
    pub kind: Kind,
}

pub(super) enum Kind {
    Send(Sending),
    Cancel {
        /// Cleared when a running turn calls the executor's `cancel` in this request's place.
        calls_executor: AtomicBool,
    },
    Other,
}

pub(super) struct Sending {
    /// Whether the message names a task, as opposed to starting one.
    pub continues: bool,
    pub caller: Caller,
    pub turn: OnceLock<Arc<Turn>>,
}

/// What a turn keeps of its request, to call the executor's `cancel` with. It is never stored.
#[derive(Clone)]
pub(super) struct Caller {
    pub message_id: String,
    pub params: ServiceParams,
    pub tenant: Option<String>,
    pub metadata: Option<HashMap<String, Value>>,
}

impl Sending {
    pub fn new(params: &ServiceParams, request: &SendMessageRequest) -> Self {
        Self {
            continues: request.message.task_id.is_some(),
            caller: Caller {
                message_id: request.message.message_id.clone(),
                params: params.clone(),
                tenant: request.tenant.clone(),
                metadata: request.metadata.clone(),
            },
            turn: OnceLock::new(),
        }
    }
}

impl Request {
    pub fn current() -> Option<Arc<Self>> {
        CURRENT.try_with(Arc::clone).ok()
    }

    pub async fn scope<T>(self: &Arc<Self>, work: impl Future<Output = T>) -> T {
        CURRENT.scope(self.clone(), work).await
    }
}
