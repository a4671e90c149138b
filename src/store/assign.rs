//! Giving tasks that have no agent to one.

use std::sync::Arc;

use futures::future::join_all;

use super::retention::TASKS_PER_ROUND;
use super::{SqlTaskStore, TaskQuery};
use crate::db::queries::listing;
use crate::error::{Error, Result};
use crate::model::limits::check_agent;
use crate::model::query::Order;
use crate::model::scope::{Among, Scope};
use crate::model::write::{Op, Write};

/// Assigning.
impl SqlTaskStore {
    /// Gives each match that has no agent to the agent with this
    /// [name](crate::ReplicaHandlerBuilder::agent_name), and returns how many. No other agent sees them
    /// from then on. `progress` hears the count so far.
    ///
    /// For a dry run, [count](Self::count) the same query [without agent](TaskQuery::without_agent).
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] on a scoped handle, or for a name that no agent can have. [`Error::Corrupt`],
    /// once the rest are done, for a task whose row is damaged. Tasks that were given before an error stay
    /// given, and the call can be repeated.
    pub async fn assign_agent(
        &self,
        query: &TaskQuery,
        name: &str,
        mut progress: impl FnMut(u64),
    ) -> Result<u64> {
        self.require_unscoped()?;
        check_agent(name)?;
        let Some(filter) = query.filter(&Scope { agent: Among::Nobody, ..Scope::ALL })? else {
            return Ok(0);
        };
        let name = Arc::<str>::from(name);
        let assign = |(id, _): &(String, i64)| {
            let scope = filter.scope.clone();
            self.shared.writer.submit(Write { scope, ..self.write(id, Op::Assign(name.clone())) })
        };
        self.traced("assign_agent", async {
            let (mut assigned, mut damage, mut last_id) = (0, None, None);
            loop {
                let after = Order::IdAfter(last_id.as_deref());
                let mut keys = listing::keys(self.db(), &filter, after, TASKS_PER_ROUND).await?;
                for outcome in join_all(keys.iter().map(assign)).await {
                    match outcome {
                        Err(error @ Error::Corrupt { .. }) => damage = Some(error),
                        outcome => assigned += u64::from(outcome?.changed),
                    }
                }
                progress(assigned);
                match keys.pop() {
                    Some((id, _)) => last_id = Some(id),
                    None => return damage.map_or(Ok(assigned), Err),
                }
            }
        })
        .await
    }
}
