//! An agent that submits two child tasks, and waits for both with a time limit.
//!
//! Kill it at any moment and start it again: no child is started twice, and no result is lost or doubled.

use std::time::{Duration, SystemTime};

use a2a::{Message, Part, Role, TaskState};
use a2a_server::ExecutorContext;
use a2a_sql_store::{
    DurableAgent, Error, ReplicaHandler, RunContext, SqlTaskStore, Step, Steps, Submission,
    transient,
};
use futures::TryStreamExt;

const TOPICS: [&str; 2] = ["flights", "hotels"];
const TIME_LIMIT: Duration = Duration::from_secs(60);

struct Planner;

impl DurableAgent for Planner {
    fn execute(&self, ctx: ExecutorContext, run: RunContext) -> Steps {
        let message = ctx.message.as_ref();
        let text = message.and_then(Message::text).unwrap_or_default().to_owned();
        match message.and_then(|message| message.reference_task_ids.as_ref()?.first()) {
            Some(parent_id) => child(text, ctx.task_id.clone(), parent_id.clone(), run),
            None => parent(text, ctx.task_id, run),
        }
    }
}

fn parent(city: String, id: String, run: RunContext) -> Steps {
    Box::pin(async_stream::try_stream! {
        let (mut missing, deadline) = match run.checkpoint::<(usize, SystemTime)>()? {
            Some(state) => state,
            None => {
                // A crash may repeat this part. The keys make each submission count once.
                for topic in TOPICS {
                    let mut message = Message::new(Role::User, vec![Part::text(format!("{topic} for {city}"))]);
                    message.reference_task_ids = Some(vec![id.clone()]);
                    let submission = Submission::new(message).key(format!("{id}/{topic}"));
                    run.store().submit(submission).await.map_err(transient)?;
                }
                (TOPICS.len(), SystemTime::now() + TIME_LIMIT)
            }
        };
        let result = run.signal::<String>()?;
        let time_left = deadline.duration_since(SystemTime::now()).unwrap_or_default();
        if let Some(result) = &result {
            missing -= 1;
            yield Step::chunk("plan", format!("{result}\n"));
        }
        yield match missing {
            0 => Step::completed(),
            _ if result.is_none() && time_left.is_zero() => Step::status(TaskState::Failed, "It took too long."),
            // The commit of this wait also consumes the signal above, so its chunk is stored once.
            _ => Step::wait_for("result", time_left, &(missing, deadline)),
        };
    })
}

fn child(topic: String, id: String, parent_id: String, run: RunContext) -> Steps {
    Box::pin(async_stream::try_stream! {
        yield Step::working();
        tokio::time::sleep(Duration::from_secs(1)).await;
        match run.store().signal_once(&parent_id, "result", &format!("Found {topic}"), &id).await {
            // The parent may have given up.
            Ok(_) | Err(Error::Ended { .. }) => yield Step::completed(),
            Err(error) => Err(transient(error))?,
        }
    })
}

/// Takes a database URL and a city, both optional. It plans one trip to each city, however often it is run.
#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let argument = |n, default: &str| std::env::args().nth(n).unwrap_or(default.to_owned());
    let store = SqlTaskStore::connect(&argument(1, "sqlite:children.db")).await?;
    let handler =
        ReplicaHandler::durable_builder(Planner, store.clone()).agent_name("planner").build();

    let city = argument(2, "Lisbon");
    let id = store.submit(Submission::text(&city).agent("planner").key(&city)).await?.id;
    println!("Planning as task {id}");
    // The events end when the task does.
    let mut events = store.watch(&id).await?;
    while events.try_next().await?.is_some() {}

    let task = store.record(&id).await?.ok_or("the task was deleted")?.stored.task;
    let parts = task.artifacts.iter().flatten().flat_map(|artifact| &artifact.parts);
    println!("{}{:?}", String::from_iter(parts.filter_map(Part::as_text)), task.status.state);
    handler.shutdown(Duration::from_secs(5)).await;
    Ok(())
}
