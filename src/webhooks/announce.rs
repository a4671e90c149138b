//! Tells a canceled task's receivers, for the command `a2a-store cancel`. It is no part of the API.

use std::sync::Arc;

use a2a::TaskPushNotificationConfig;
use a2a_server::HttpPushSenderConfig;
use futures::future::join_all;

use super::courier::{Courier, SentBy};
use super::deliver::deliver_with;
use super::options::WebhookOptions;
use super::request::WebhookRequest;
use crate::db::queries::content;
use crate::model::event::status_update;
use crate::model::push::receiver_of;
use crate::model::row::FullTask;
use crate::{Delivery, Result, SqlTaskStore};

/// What became of a task's webhooks.
#[derive(Debug, Default)]
pub struct Announced {
    pub configs: usize,
    /// Why each one failed that did.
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
    let (direct, left) = tokio::join!(join_all(direct), deliver_with(courier.clone(), id));
    announced.failures.extend(direct.into_iter().filter_map(Result::err));
    let rows = store.stored_deliveries(id).await?;
    for delivery in left? {
        let is_its_row = |config_id: &str| {
            serde_json::from_str(config_id).ok().as_ref() == Some(&delivery.config_id)
        };
        match rows.iter().find(|it| is_its_row(&it.row.config_id)).and_then(|it| it.row.status_only)
        {
            Some(_) => announced.failures.push(
                delivery.last_error.unwrap_or_else(|| "a server is still sending".to_owned()),
            ),
            None => announced.left_to_replicas += 1,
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
