//! Tells a canceled task's receivers, for the command `a2a-store cancel`. It is no part of the API.

use std::sync::Arc;

use a2a::TaskPushNotificationConfig;
use a2a_server::HttpPushSenderConfig;
use futures::future::join_all;

use super::courier::{Courier, SentBy};
use super::deliver::deliver_with;
use super::guard::PrivateAddress;
use super::options::WebhookOptions;
use super::request::WebhookRequest;
use crate::db::queries::content;
use crate::model::event::status_update;
use crate::model::push::receiver_of;
use crate::model::row::FullTask;
use crate::{Delivery, Result, SqlTaskStore};

const GONE: &str =
    "it was not called, since it has answered 410; `webhooks ID --retry` starts it again";

/// What became of a task's webhooks.
#[derive(Debug, Default)]
pub struct Announced {
    pub configs: usize,
    /// For each that failed, why, and what comes next.
    pub failures: Vec<String>,
    /// How many only the replicas can send.
    pub left_to_replicas: usize,
}

/// Sends each delivery as the replicas last did. A config without one gets the status directly.
/// `tracked` holds the deliveries from before the cancel, since a replica may have finished them.
#[doc(hidden)]
pub async fn announce_cancel(
    store: &SqlTaskStore,
    id: &str,
    tracked: &[Delivery],
    sender: &HttpPushSenderConfig,
) -> Result<Announced> {
    let mut configs = store.push_configs().for_task(id).await?;
    let mut announced = Announced { configs: configs.len(), ..Announced::default() };
    if configs.is_empty() {
        return Ok(announced);
    }
    let Some(task) = content::full_task(store.db(), id, &store.scope).await? else {
        return Ok(announced);
    };
    configs.retain(|config| tracked.iter().all(|it| it.config_id != config.id));
    let sent_by = SentBy::Operator { copies_replicas: true };
    let courier = Arc::new(Courier::new(store.clone(), sender, WebhookOptions::new(), sent_by));
    let direct = configs.into_iter().map(|config| send_status(&courier, &task, config));
    let (direct, left) =
        tokio::join!(join_all(direct), deliver_with(store, || courier.clone(), id));
    let advised = |error: String, next: &str| match error == PrivateAddress.to_string() {
        true => format!("{error} (see --allow-private-webhooks); {next}"),
        false => format!("{error}; {next}"),
    };
    let direct = direct.into_iter().filter_map(Result::err);
    announced
        .failures
        .extend(direct.map(|error| advised(error, "--resend-webhooks calls it again")));
    for row in left?.into_iter().map(|stored| stored.row) {
        match (row.trouble.gone_url, row.status_only) {
            (Some(_), _) => announced.failures.push(GONE.to_owned()),
            (None, None) => announced.left_to_replicas += 1,
            (None, Some(_)) => {
                let error = row
                    .trouble
                    .last_error
                    .unwrap_or_else(|| "a server is still sending".to_owned());
                announced.failures.push(advised(error, "it stays owed, for a server to send"));
            }
        }
    }
    Ok(announced)
}

async fn send_status(
    courier: &Courier,
    FullTask { row, task }: &FullTask,
    config: TaskPushNotificationConfig,
) -> Result<(), String> {
    let url = receiver_of(&config).map_err(|error| error.to_string())?;
    let event = status_update(&task.id, &task.context_id, &task.status);
    let request = WebhookRequest::new(row, config.into(), &event, row.position())
        .map_err(|error| error.to_string())?;
    courier.sender.send(&url, request).await.map_err(|failure| failure.text)
}
