//! Commands that follow, assign or remove tasks.

use a2a_sql_store::{SqlTaskStore, TaskQuery};
use futures::TryStreamExt;
use serde_json::json;

use crate::args::{Assign, Erase};
use crate::conversation;
use crate::failure::{Failure, Outcome};
use crate::terminal::{self, print, print_changed, print_either, print_json, safe};

pub async fn watch(store: &SqlTaskStore, id: &str, json: bool) -> Outcome {
    let (mut events, mut shown) = (store.watch(id).await?, None);
    while let Some(event) = events.try_next().await? {
        if json {
            print_json(&json!(event))?;
        } else {
            conversation::event(event, &mut shown).iter().try_for_each(print)?;
        }
    }
    Ok(())
}

pub async fn assign(store: &SqlTaskStore, assign: &Assign, json: bool) -> Outcome {
    let query = match assign.filters.whose.agent {
        Some(_) => assign.filters.query(),
        None => assign.filters.query().without_agent(),
    };
    let mut tasks = store.count(&query).await?;
    if !assign.dry_run {
        terminal::confirm("Assign", tasks, assign.yes)?;
        let bar = terminal::progress("Assigning", Some(tasks));
        tasks = store.assign_agent(&query, &assign.name, |tasks| bar.set_position(tasks)).await?;
    }
    print_changed(json, tasks, assign.dry_run, ["Would assign", "Assigned"])
}

pub async fn delete(store: &SqlTaskStore, id: &str, json: bool) -> Outcome {
    let existed = store.delete(id).await?;
    // Also for a task that is gone, so that a delete whose wipe failed can be repeated.
    store.wipe().await?;
    if !existed {
        return Err(Failure::NoSuchTask(id.to_owned()));
    }
    print_either(
        json,
        json!({"id": id, "deleted": true}),
        format_args!("Task {} is deleted", safe(id)),
    )
}

pub async fn erase(store: &SqlTaskStore, erase: &Erase, json: bool) -> Outcome {
    let query = erase.context.iter().fold(erase.whose.query(), TaskQuery::context);
    if erase.context.is_some() {
        require_one_owner(store, &query).await?;
    }
    let mut tasks = store.count(&query).await?;
    if !erase.dry_run {
        terminal::confirm("Erase", tasks, erase.yes)?;
        let bar = terminal::progress("Erasing", Some(tasks));
        tasks = store.erase(&query, |tasks| bar.set_position(tasks)).await?;
    }
    print_changed(json, tasks, erase.dry_run, ["Would erase", "Erased"])
}

/// Refuses a query whose context has several owners, unless it chooses one.
pub async fn require_one_owner(store: &SqlTaskStore, query: &TaskQuery) -> Outcome {
    // A conversation makes that check, and this one reads no task.
    store.conversation(query, Some(0)).try_next().await?;
    Ok(())
}
