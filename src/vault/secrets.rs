//! Push configs and stored headers to and from their rows. They are sealed whenever there are keys.

use a2a::TaskPushNotificationConfig;

use super::{NO_KEYS, NOT_IN_RING, Vault, no_randomness};
use crate::error::{Error, Result};
use crate::model::body::to_json;
use crate::model::push::PushRow;
use crate::options::Series;

impl Vault {
    pub fn seal_config(
        &self,
        task_id: &str,
        config: &TaskPushNotificationConfig,
    ) -> Result<PushRow> {
        let config_id = to_json(&config.id)?;
        let (key_id, config) = self.seal_secret(to_json(config)?, &binding(task_id, &config_id))?;
        Ok(PushRow { config_id, key_id, config })
    }

    pub fn open_config(&self, task_id: &str, row: &PushRow) -> Result<TaskPushNotificationConfig> {
        let PushRow { config_id, key_id, config } = row;
        let json = self.open_secret(key_id.as_deref(), config, &binding(task_id, config_id));
        let json =
            json.map_err(|why| Error::Key(format!("a push config of task {task_id:?} {why}")))?;
        // serde's message could quote a credential.
        serde_json::from_str(&json).map_err(|_| {
            Error::corrupt(task_id, format_args!("its push config {config_id} does not decode"))
        })
    }

    /// Returns the key's id, if there is a key, and the text to store.
    pub fn seal_headers(&self, task_id: &str, json: String) -> Result<(Option<String>, String)> {
        self.seal_secret(json, &headers_binding(task_id))
    }

    pub fn open_headers(
        &self,
        task_id: &str,
        key_id: Option<&str>,
        stored: &str,
    ) -> Result<String> {
        let json = self.open_secret(key_id, stored, &headers_binding(task_id));
        json.map_err(|why| Error::Key(format!("a header of task {task_id:?} {why}")))
    }

    fn seal_secret(&self, plain: String, binding: &str) -> Result<(Option<String>, String)> {
        let Some(key) = self.keys.first() else {
            return Ok((None, plain));
        };
        let sealed = key.seal(&mut Series::default(), &plain, binding, (&[], ""));
        Ok((Some(key.id().to_owned()), sealed.ok_or_else(no_randomness)?))
    }

    /// The error finishes a sentence about the secret.
    fn open_secret(
        &self,
        key_id: Option<&str>,
        stored: &str,
        binding: &str,
    ) -> Result<String, String> {
        let Some(key_id) = key_id else {
            return Ok(stored.to_owned());
        };
        let failed = |why| format!("is encrypted with key {key_id:?}, {why}");
        match self.keys.iter().find(|key| key.id() == key_id) {
            Some(key) => key.open(stored, binding).ok_or_else(|| {
                failed("and does not decrypt: the key is wrong, or the row was altered")
            }),
            None => Err(failed(if self.keys.is_empty() { NO_KEYS } else { NOT_IN_RING })),
        }
    }
}

/// Ties a sealed config to its row. A task id holds no NUL, so no two rows share a binding.
fn binding(task_id: &str, config_id: &str) -> String {
    format!("a2a-push-config-1\0{task_id}\0{config_id}")
}

fn headers_binding(task_id: &str) -> String {
    format!("a2a-run-headers-1\0{task_id}")
}
