//! Finds who a request is from, and gives it a store that sees only that owner's tasks.

use a2a::A2AError;
use a2a_server::ServiceParams;
use futures::future::BoxFuture;

use crate::SqlTaskStore;

/// The application's function from a request's headers and tenant to its owner.
pub(super) type OwnerOf = dyn Fn(&ServiceParams, Option<&str>) -> BoxFuture<'static, Result<String, A2AError>>
    + Send
    + Sync;

pub(super) struct Owners {
    pub store: SqlTaskStore,
    /// `None` if the handler has no owners, and every request sees the whole store.
    pub owner_of: Option<Box<OwnerOf>>,
}

impl Owners {
    pub async fn store_for(
        &self,
        params: &ServiceParams,
        tenant: &Option<String>,
    ) -> Result<SqlTaskStore, A2AError> {
        match &self.owner_of {
            Some(owner_of) => {
                Ok(self.store.for_owner(&owner_of(params, tenant.as_deref()).await?)?)
            }
            None => Ok(self.store.clone()),
        }
    }
}
