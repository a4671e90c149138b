//! The obvious store: a row of JSON for each task, rewritten by every update, and well indexed.

use a2a::{A2AError, ListTasksRequest, ListTasksResponse, Task};
use a2a_server::TaskStore;
use async_trait::async_trait;
use sqlx::{AssertSqlSafe, Pool};

pub const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS tasks (id TEXT PRIMARY KEY, context_id TEXT, state TEXT,
        status_time BIGINT, version BIGINT, task TEXT);
    CREATE INDEX IF NOT EXISTS by_time ON tasks (status_time);
    CREATE INDEX IF NOT EXISTS by_state ON tasks (state, status_time);
    CREATE INDEX IF NOT EXISTS by_context ON tasks (context_id, status_time)";

pub struct Naive<DB: sqlx::Database>(pub Pool<DB>);

fn failed(error: impl ToString) -> A2AError {
    A2AError::internal(error.to_string())
}

fn status_time(task: &Task) -> i64 {
    task.status.timestamp.and_then(|time| time.timestamp_nanos_opt()).unwrap_or(0)
}

macro_rules! naive {
    ($database:ty) => {
        impl Naive<$database> {
            async fn write(&self, sql: &'static str, task: Task) -> Result<u64, A2AError> {
                let query = sqlx::query_scalar(sql).bind(&task.id).bind(&task.context_id);
                let query = query.bind(format!("{:?}", task.status.state)).bind(status_time(&task));
                let query = query.bind(serde_json::to_string(&task).map_err(failed)?);
                let versions: Vec<i64> = query.fetch_all(&self.0).await.map_err(failed)?;
                Ok(*versions.first().ok_or_else(|| A2AError::task_not_found(&task.id))? as u64)
            }
        }

        #[async_trait]
        impl TaskStore for Naive<$database> {
            async fn create(&self, task: Task) -> Result<u64, A2AError> {
                let sql = "INSERT INTO tasks VALUES ($1, $2, $3, $4, 1, $5) RETURNING version";
                self.write(sql, task).await
            }

            async fn update(&self, task: Task) -> Result<u64, A2AError> {
                let sql = "UPDATE tasks SET context_id = $2, state = $3, status_time = $4, \
                    task = $5, version = version + 1 WHERE id = $1 RETURNING version";
                self.write(sql, task).await
            }

            async fn get(&self, id: &str) -> Result<Option<Task>, A2AError> {
                let query = sqlx::query_scalar("SELECT task FROM tasks WHERE id = $1").bind(id);
                let text: Option<String> = query.fetch_optional(&self.0).await.map_err(failed)?;
                text.map(|text| serde_json::from_str(&text).map_err(failed)).transpose()
            }

            async fn begin_cancel(&self, _: &str) -> Result<Task, A2AError> {
                Err(failed("the benchmark cancels nothing in the naive store"))
            }

            async fn list(&self, asked: &ListTasksRequest) -> Result<ListTasksResponse, A2AError> {
                let (filter, value) = match (&asked.context_id, &asked.status) {
                    (Some(context_id), _) => ("WHERE context_id = $1", context_id.clone()),
                    (_, Some(state)) => ("WHERE state = $1", format!("{state:?}")),
                    _ => ("", String::new()),
                };
                let count = AssertSqlSafe(format!("SELECT count(*) FROM tasks {filter}"));
                let total = sqlx::query_scalar(count).bind(&value).fetch_one(&self.0).await;
                let total: i64 = total.map_err(failed)?;

                let before = asked.page_token.as_ref().map_or(Ok(i64::MAX), |token| token.parse());
                let page = format!(
                    "SELECT task FROM tasks {filter} {} status_time < $2 \
                     ORDER BY status_time DESC LIMIT $3",
                    if filter.is_empty() { "WHERE" } else { "AND" }
                );
                let page_size = asked.page_size.unwrap_or(50);
                let page = sqlx::query_scalar(AssertSqlSafe(page)).bind(&value);
                let page = page.bind(before.map_err(failed)?).bind(i64::from(page_size));
                let texts: Vec<String> = page.fetch_all(&self.0).await.map_err(failed)?;
                let tasks = texts.iter().map(|text| {
                    Ok(Task { artifacts: None, ..serde_json::from_str(text).map_err(failed)? })
                });
                let tasks = tasks.collect::<Result<Vec<_>, A2AError>>()?;
                let next_page_token = tasks.last().map_or(0, status_time).to_string();
                Ok(ListTasksResponse {
                    tasks,
                    next_page_token,
                    page_size,
                    total_size: total as i32,
                })
            }
        }
    };
}

naive!(sqlx::Sqlite);
naive!(sqlx::Postgres);
