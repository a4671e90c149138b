//! Creates and lists push configs for clients. Getting and deleting one need only the plain store.

use a2a::{
    A2AError, ListTaskPushNotificationConfigsRequest, ListTaskPushNotificationConfigsResponse,
    TaskPushNotificationConfig,
};
use a2a_server::pagination::resolve_page_size;

use crate::SqlTaskStore;
use crate::model::push::PushEdit;
use crate::model::write::Op;
use crate::runs::Identity;

/// Saves the config as this replica's write, which also gives it a delivery for the outbox to send.
pub(super) async fn create(
    identity: &Identity,
    store: &SqlTaskStore,
    mut config: TaskPushNotificationConfig,
) -> Result<TaskPushNotificationConfig, A2AError> {
    let row = store.push_configs().row_to_deliver(&mut config, false).await?;
    let write = identity.write(store, &config.task_id, Op::Push(PushEdit::Save(row)));
    store.apply("save_push_config", write).await?;
    Ok(config)
}

/// One page of a task's configs. As in the SDK, they are in id order and a page token is an offset.
pub(super) fn page(
    mut configs: Vec<TaskPushNotificationConfig>,
    request: &ListTaskPushNotificationConfigsRequest,
) -> Result<ListTaskPushNotificationConfigsResponse, A2AError> {
    let token = request.page_token.as_deref().filter(|token| !token.is_empty());
    let offset = token.map_or(Ok(0), str::parse::<usize>);
    let offset = offset.map_err(|_| A2AError::invalid_params("invalid page token"))?;
    let end = offset.saturating_add(resolve_page_size(request.page_size));
    let next_page_token = (end < configs.len()).then(|| end.to_string());
    configs.sort_by(|a, b| a.id.cmp(&b.id));
    let configs = configs.into_iter().take(end).skip(offset).collect();
    Ok(ListTaskPushNotificationConfigsResponse { configs, next_page_token })
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn pages_go_by_id_and_offset() {
        let config = |id| from_value(json!({"id": id, "taskId": "t", "url": "u"})).unwrap();
        let listed = |size: Option<i32>, token: Option<&str>| {
            let request = json!({"taskId": "t", "pageSize": size, "pageToken": token});
            let page = page(["c", "a", "b"].map(config).into(), &from_value(request).unwrap())?;
            let ids = String::from_iter(page.configs.into_iter().filter_map(|it| it.id));
            Ok::<_, A2AError>((ids, page.next_page_token))
        };
        let largest = usize::MAX.to_string();
        for (size, token, ids, next) in [
            (None, None, "abc", None),
            (Some(2), None, "ab", Some("2")),
            (Some(2), Some(""), "ab", Some("2")),
            (Some(2), Some("2"), "c", None),
            (Some(2), Some("1"), "bc", None),
            (Some(2), Some(&largest), "", None),
        ] {
            assert_eq!(listed(size, token).unwrap(), (ids.to_owned(), next.map(String::from)));
        }
        assert_eq!(listed(None, Some("-1")).unwrap_err().code, a2a::error_code::INVALID_PARAMS);
    }
}
