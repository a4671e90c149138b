//! Rotating the keys of push configs.

use futures::future::try_join_all;

use super::SqlTaskStore;
use crate::db::queries::push;
use crate::error::{Error, Result};
use crate::model::push::{PushEdit, PushRow};
use crate::model::scope::Scope;
use crate::model::write::Op;

const TASKS_PER_ROUND: i64 = 128;

/// Key rotation.
impl SqlTaskStore {
    /// Encrypts with the current key every push config that is plain or under another key, and
    /// returns how many that was. The call is safe on a live database, and to repeat.
    ///
    /// # Errors
    ///
    /// [`Error::Key`] if the store has no keys, or a config's key is missing or wrong.
    pub async fn reencrypt_push_configs(&self) -> Result<u64> {
        self.require_unscoped()?;
        let no_keys = || Error::Key("there is no key to encrypt with".to_owned());
        let current = self.shared.options.keys.as_ref().ok_or_else(no_keys)?.current_id();
        self.traced("reencrypt", async {
            let (mut first_id, mut count) = (String::new(), 0);
            loop {
                let ids = push::tasks_with_configs(self.db(), &first_id, TASKS_PER_ROUND).await?;
                let by_task = push::configs(self.db(), &ids, &Scope::ALL).await?;
                let tasks =
                    by_task.into_iter().map(|(id, rows)| self.reencrypt_task(id, rows, current));
                count += try_join_all(tasks).await?.into_iter().sum::<u64>();
                match ids.last() {
                    // Each round starts with the task that the last one ended on.
                    Some(last) if ids.len() as i64 == TASKS_PER_ROUND => first_id.clone_from(last),
                    _ => return self.db().wipe().await.map(|()| count),
                }
            }
        })
        .await
    }

    async fn reencrypt_task(
        &self,
        id: String,
        rows: Vec<PushRow>,
        current_key: &str,
    ) -> Result<u64> {
        let vault = &self.shared.vault;
        let mut swaps = Vec::new();
        for row in rows.into_iter().filter(|row| row.key_id.as_deref() != Some(current_key)) {
            let sealed = vault.seal(&id, &vault.open(&id, &row)?)?;
            swaps.push((row, sealed));
        }
        let count = swaps.len() as u64;
        if count == 0 {
            return Ok(0);
        }
        match self.shared.writer.submit(self.write(&id, Op::Push(PushEdit::Swap(swaps)))).await {
            Ok(outcome) if outcome.changed => Ok(count),
            Ok(_) | Err(Error::NotFound { .. }) => Ok(0),
            Err(error) => Err(error),
        }
    }
}
