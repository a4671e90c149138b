//! The `list` command.

use a2a_sql_store::{SqlTaskStore, TaskSummary};
use futures::TryStreamExt;
use serde_json::{Value, json};

use crate::args::List;
use crate::failure::Outcome;
use crate::terminal::{self, print, print_json, warn};
use crate::{conversation, show};

const PAGE_SIZE: u64 = 500;
const EXCERPT_CHARS: usize = 40;

pub async fn list(store: &SqlTaskStore, list: &List, json: bool) -> Outcome {
    let (limit, mut shown, mut total) = (if list.all { u64::MAX } else { list.limit }, 0, 0);
    let query = list.filters.query().page_size(limit.min(PAGE_SIZE) as usize);
    let mut pages = store.summary_pages(&query);
    while shown < limit
        && let Some(mut page) = pages.try_next().await?
    {
        page.items.truncate((limit - shown).min(PAGE_SIZE) as usize);
        if json {
            page.items.iter().try_for_each(|summary| print_json(&summary_json(summary)))?;
        } else if !page.items.is_empty() {
            let header = [
                "ID",
                "STATE",
                "UPDATED",
                "OWNER",
                "AGENT",
                "RUN",
                "OWED",
                "MESSAGES",
                "ARTIFACTS",
                "LAST MESSAGE",
            ];
            let header = (shown == 0).then(|| header.map(String::from));
            print(terminal::table(header.into_iter().chain(page.items.iter().map(summary_row))))?;
        }
        (shown, total) = (shown + page.items.len() as u64, page.total);
    }
    if shown == limit && total > shown {
        warn(format_args!("{shown} of {total} tasks; --all lists the rest"));
    } else if shown == 0 && !json {
        warn("no tasks match");
    }
    Ok(())
}

fn summary_row(summary: &TaskSummary) -> [String; 10] {
    let last_part = summary.last_message.as_ref().and_then(|message| message.parts.first());
    let text = last_part.map(conversation::part).unwrap_or_default();
    let mut excerpt: String = text.chars().take(EXCERPT_CHARS).collect();
    if excerpt.len() < text.len() {
        excerpt.push('…');
    }
    [
        summary.id.clone(),
        terminal::state(&summary.status.state),
        terminal::ago(summary.updated_at),
        summary.owner.clone().unwrap_or_else(|| "-".to_owned()),
        summary.agent.as_deref().map_or("-".to_owned(), terminal::agent),
        summary.run.as_ref().map_or("-".to_owned(), show::run_text),
        summary.webhooks_owed.to_string(),
        summary.message_count.to_string(),
        summary.artifact_count.to_string(),
        excerpt.replace(['\n', '\t'], " "),
    ]
}

fn summary_json(summary: &TaskSummary) -> Value {
    json!({
        "id": summary.id,
        "contextId": summary.context_id,
        "owner": summary.owner,
        "agent": summary.agent,
        "status": summary.status,
        "metadata": summary.metadata,
        "version": summary.version,
        "createdAt": terminal::rfc3339(summary.created_at),
        "updatedAt": terminal::rfc3339(summary.updated_at),
        "messageCount": summary.message_count,
        "artifactCount": summary.artifact_count,
        "lastMessage": summary.last_message,
        "run": summary.run.as_ref().map(show::run_json),
        "webhooksOwed": summary.webhooks_owed,
    })
}
