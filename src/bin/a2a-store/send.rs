//! Commands that start a task, or send one a signal.

use a2a_sql_store::{SqlTaskStore, Submission};
use serde_json::json;
use serde_json::value::RawValue;

use crate::args::{SendTask, Signal};
use crate::failure::{Failure, Outcome};
use crate::terminal::{self, print_either, safe};

pub async fn task(store: &SqlTaskStore, send: &SendTask, json: bool) -> Outcome {
    let mut submission = Submission::text(&send.text);
    submission = send.agent.iter().fold(submission, Submission::agent);
    submission = send.context.iter().fold(submission, Submission::context);
    submission = send.key.iter().fold(submission, Submission::key);
    submission = send.at.or(send.after).into_iter().fold(submission, Submission::at);
    let task = store.submit(submission).await?;
    let text = format!("Task {} is {}", safe(&task.id), terminal::state(&task.status.state));
    print_either(json, json!(task), text)
}

pub async fn signal(store: &SqlTaskStore, signal: &Signal, json: bool) -> Outcome {
    let Signal { id, name, payload, key, .. } = signal;
    // The text is passed on as it is, so that no number loses a digit.
    let payload = serde_json::from_str::<&RawValue>(payload).map_err(|cause| {
        Failure::Usage(format!("the payload is not JSON: {cause}; write a string as '\"yes\"'"))
    })?;
    let is_sent = match key {
        Some(key) => store.signal_once(id, name, &payload, key).await?,
        None => store.signal(id, name, &payload).await.map(|()| true)?,
    };
    let verb = if is_sent { "has been sent" } else { "had already been sent" };
    let text = format!("Task {} {verb} the signal {}", safe(id), safe(name));
    print_either(json, json!({"id": id, "name": name, "sent": is_sent}), text)
}
