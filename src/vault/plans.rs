//! Sealing a write, between planning it and sending it. The planner and the cache know only plain text.

use super::{Vault, labels, seal};
use crate::error::Result;
use crate::model::mutation::Mutation;
use crate::model::plan::Plan;
use crate::model::sealing::{Place, Sealer};
use crate::model::write::Write;
use crate::options::Series;

impl Vault {
    /// Seals the plan's texts with the write's key or, if it has none, with the task's.
    ///
    /// A store that lacks the task's key may still make a write without text, such as a delete. Any other
    /// would overwrite what it cannot read, or leave a task that nobody can.
    pub fn seal_plan(&self, write: &Write, mut plan: Plan) -> Result<Plan> {
        let Some(mutation) = &mut plan.mutation else {
            return Ok(plan);
        };
        let own_name = mutation.before().and_then(|row| row.sealed_by.clone());
        let Some(name) = write.seal_with.as_ref().or(own_name.as_ref()) else {
            return Ok(plan);
        };
        let key = || {
            own_name.as_ref().map(|name| self.task_key(name, &write.id)).transpose()?;
            self.task_key(name, &write.id)
        };
        let (mut has_text, mut series) = (false, Series::default());
        let seal = |place: Place<'_>, text: &str| {
            has_text = true;
            seal(key()?, &mut series, place, text)
        };
        Sealer { task_id: &write.id, seal }.mutation(mutation)?;
        if let Mutation::Insert { related, .. } | Mutation::Update { related, .. } = mutation
            && let Some(plain) = &mut related.labels
        {
            *plain = labels::hash_all(key()?, plain);
        }
        Ok(match has_text {
            true => plan.amended(|row, _| row.sealed_by = Some(name.clone())),
            false => plan,
        })
    }
}
