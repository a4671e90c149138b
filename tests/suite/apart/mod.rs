//! No agent and no owner sees, runs or ends another's task.

mod agents;
mod filters;
mod owners;
mod unnamed;

use a2a::error_code::TASK_NOT_FOUND;
use serde_json::json;

use crate::support::wire::*;
use crate::support::*;

/// The ids that a client can list, sorted. Checks the total too.
async fn listed(client: &Client) -> Vec<String> {
    let page = client.list(json!({"pageSize": 100})).await.unwrap();
    assert_eq!(page.total_size as usize, page.tasks.len());
    sorted(page.tasks.into_iter().map(|task| task.id))
}

fn sorted(ids: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    let mut ids = Vec::from_iter(ids.into_iter().map(|id| id.to_string()));
    ids.sort();
    ids
}

/// Every method that names the task answers as for one that does not exist.
async fn assert_hidden(client: &Client, id: &str) {
    let (sdk, config) = (&client.sdk, json!({"taskId": id, "id": "hook"}));
    let codes = [
        code(client.get(id).await),
        code(client.subscribe(id).await.map(drop)),
        code(client.send(answer(id, "mine now")).await),
        code(sdk.get_push_config(&from_json(config.clone())).await),
        code(sdk.list_push_configs(&from_json(json!({"taskId": id}))).await),
        code(sdk.create_push_config(&push_config(id, "other")).await),
        code(sdk.delete_push_config(&from_json(config)).await),
        code(client.cancel(id).await),
    ];
    assert_eq!(codes, [TASK_NOT_FOUND; 8]);
    assert!(!listed(client).await.contains(&id.to_owned()));
}
