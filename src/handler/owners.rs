//! Finds who a request is from, and gives it a store that sees only that owner's tasks at this agent.

use std::sync::Arc;

use a2a::A2AError;
use a2a_server::ServiceParams;
use futures::future::BoxFuture;

use crate::SqlTaskStore;
use crate::model::scope::{Among, Scope};

/// The application's function from a request's headers and tenant to its owner.
type OwnerOf = dyn Fn(&ServiceParams, Option<&str>) -> BoxFuture<'static, Result<String, A2AError>>
    + Send
    + Sync;

/// Whose tasks a request sees.
pub(super) enum Serving {
    Unowned,
    All,
    Own(Box<OwnerOf>),
}

pub(super) struct Owners {
    /// All that any request may see.
    pub store: SqlTaskStore,
    serving: Serving,
}

impl Owners {
    /// A `store` that is scoped to an owner stays so.
    pub fn new(store: &SqlTaskStore, agent_name: Arc<str>, serving: Serving) -> Self {
        let owner = match (&serving, &store.scope.owner) {
            (Serving::Unowned, Among::Any) => Among::Nobody,
            (_, owner) => owner.clone(),
        };
        let agent = Among::OneOrNobody(agent_name);
        Self { store: store.with_scope(Scope { owner, agent }), serving }
    }

    pub async fn store_for(
        &self,
        params: &ServiceParams,
        tenant: &Option<String>,
    ) -> Result<SqlTaskStore, A2AError> {
        match &self.serving {
            Serving::Own(owner_of) => {
                Ok(self.store.for_owner(&owner_of(params, tenant.as_deref()).await?)?)
            }
            _ => Ok(self.store.clone()),
        }
    }
}
