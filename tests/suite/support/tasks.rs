//! Short ways to make tasks and to read them back.

use a2a::*;
use a2a_server::TaskStore;
use a2a_sql_store::{ExportFormat, SqlTaskStore, TaskQuery};
use chrono::{DateTime, Utc};
use futures::{StreamExt, TryStreamExt};
use serde_json::Value;

pub fn task(id: &str, state: TaskState) -> Task {
    Task {
        id: id.to_owned(),
        context_id: "context".to_owned(),
        status: status(state),
        artifacts: None,
        history: None,
        metadata: None,
    }
}

pub fn working(id: &str) -> Task {
    task(id, TaskState::Working)
}

pub fn completed(id: &str) -> Task {
    task(id, TaskState::Completed)
}

pub fn status(state: TaskState) -> TaskStatus {
    TaskStatus { state, message: None, timestamp: None }
}

/// Its id is its text.
pub fn message(text: &str) -> Message {
    Message { message_id: text.to_owned(), ..Message::new(Role::User, vec![Part::text(text)]) }
}

pub fn artifact(id: &str, parts: Vec<Part>) -> Artifact {
    let artifact_id = id.to_owned();
    Artifact { artifact_id, name: None, description: None, parts, metadata: None, extensions: None }
}

pub fn push_config(task_id: &str, id: &str) -> TaskPushNotificationConfig {
    let credentials = Some("secret-credentials".to_owned());
    TaskPushNotificationConfig {
        url: "https://hooks.example/secret-path".to_owned(),
        id: Some(id.to_owned()),
        task_id: task_id.to_owned(),
        token: Some("secret-token".to_owned()),
        authentication: Some(AuthenticationInfo { scheme: "Bearer".to_owned(), credentials }),
        tenant: None,
    }
}

pub fn time(text: &str) -> DateTime<Utc> {
    text.parse().unwrap()
}

/// Any request or other value, from its JSON.
#[track_caller]
pub fn from_json<T: serde::de::DeserializeOwned>(json: Value) -> T {
    serde_json::from_value(json).unwrap()
}

pub trait TaskExt: Sized {
    fn at(self, second: i64) -> Self;
    fn in_context(self, context_id: &str) -> Self;
    fn with_metadata(self, metadata: Value) -> Self;
    fn with_history(self, texts: &[&str]) -> Self;
    /// Appends to the first artifact, as a streamed chunk does.
    fn push_chunk(&mut self, text: &str);
    fn chunks(&self) -> Vec<&str>;
    fn message_ids(&self) -> Vec<&str>;

    fn with_chunk(mut self, text: &str) -> Self {
        self.push_chunk(text);
        self
    }
}

impl TaskExt for Task {
    fn at(mut self, second: i64) -> Self {
        self.status.timestamp = DateTime::from_timestamp(second, 0);
        self
    }

    fn in_context(self, context_id: &str) -> Self {
        Self { context_id: context_id.to_owned(), ..self }
    }

    fn with_metadata(self, metadata: Value) -> Self {
        Self { metadata: from_json(metadata), ..self }
    }

    fn with_history(self, texts: &[&str]) -> Self {
        Self { history: Some(texts.iter().copied().map(message).collect()), ..self }
    }

    fn push_chunk(&mut self, text: &str) {
        let artifacts = self.artifacts.get_or_insert_with(|| vec![artifact("stream", Vec::new())]);
        artifacts[0].parts.push(Part::text(text));
    }

    fn chunks(&self) -> Vec<&str> {
        let parts = self.artifacts.iter().flatten().flat_map(|artifact| &artifact.parts);
        parts.filter_map(Part::as_text).collect()
    }

    fn message_ids(&self) -> Vec<&str> {
        self.history.iter().flatten().map(|message| message.message_id.as_str()).collect()
    }
}

pub fn ids(tasks: &[Task]) -> Vec<&str> {
    tasks.iter().map(|task| task.id.as_str()).collect()
}

/// Stricter than `==`, which calls 0.0 and -0.0 equal.
pub fn exactly(value: &impl serde::Serialize) -> String {
    let mut json = serde_json::to_value(value).unwrap();
    json.sort_all_objects();
    json.to_string()
}

pub async fn stored(store: &SqlTaskStore, id: &str) -> Task {
    store.get(id).await.unwrap().unwrap_or_else(|| panic!("{id} is missing"))
}

/// A few batches at a time: a write's timeout runs while it is queued.
pub async fn put_all(store: &SqlTaskStore, tasks: impl IntoIterator<Item = Task>) {
    let writes = futures::stream::iter(tasks).map(|task| store.put(task)).buffered(512);
    writes.try_collect::<Vec<_>>().await.unwrap();
}

/// In id order.
pub async fn matching(store: &SqlTaskStore, query: TaskQuery) -> Vec<Task> {
    store.stream(&query).try_collect().await.unwrap()
}

pub async fn all_tasks(store: &SqlTaskStore) -> Vec<Task> {
    matching(store, TaskQuery::new()).await
}

pub async fn export(store: &SqlTaskStore, format: ExportFormat) -> String {
    let mut text = Vec::new();
    store.export(format, &mut text, |_| {}).await.unwrap();
    String::from_utf8(text).unwrap()
}

pub async fn assert_verifies(store: &SqlTaskStore) {
    assert_eq!(store.verify(|_| {}).await.unwrap().problems, []);
}
