//! Commands on the database as a whole.

use std::time::Duration;

use a2a_sql_store::{
    ReplicaStatus, Retention, SleeperStatus, SqlTaskStore, TaskQuery, WebhookBacklog,
};
use indicatif::HumanBytes;
use serde_json::{Map, Value, json};

use crate::args::{Global, Migrate, Prune, Status};
use crate::failure::{Failure, Outcome};
use crate::terminal::{self, counted, print, print_either};

/// How many agents and owners `status` shows to people. Its JSON has more.
const NAMES_SHOWN: usize = 10;

pub async fn migrate(global: &Global, migrate: &Migrate) -> Outcome {
    let (url, options) = (global.url()?, global.options()?);
    if migrate.sql {
        return print(options.migration_script(url)?.trim_end());
    }
    let pending = options.pending_migrations(url).await?;
    if !migrate.dry_run {
        options.run_migrations(url).await?;
    }
    let verb = if migrate.dry_run { "Would apply" } else { "Applied" };
    let lines: Vec<_> = pending
        .iter()
        .map(|step| format!("{verb} {} ({})", step.version, step.description))
        .collect();
    let versions: Vec<_> = pending.iter().map(|step| step.version).collect();
    let text =
        if lines.is_empty() { "The database is up to date".to_owned() } else { lines.join("\n") };
    print_either(global.json, json!({"dryRun": migrate.dry_run, "migrations": versions}), text)
}

pub async fn status(store: &SqlTaskStore, command: &Status, json: bool) -> Outcome {
    let status = match &command.agent {
        Some(name) => store.status_of_agent(name).await?,
        None => store.status().await?,
    };
    let by_state: Vec<_> =
        status.tasks_by_state.iter().map(|(state, n)| (terminal::state(state), *n)).collect();
    let total: u64 = by_state.iter().map(|(_, tasks)| tasks).sum();
    let facts = [
        ["Format".to_owned(), status.format.to_string()],
        [
            "Encrypting tasks".to_owned(),
            if status.encrypts_tasks { "yes" } else { "no" }.to_owned(),
        ],
        ["Size on disk".to_owned(), HumanBytes(status.bytes_on_disk).to_string()],
        [
            "Turns".to_owned(),
            format!("{} running or queued, {} expired", status.live_leases, status.expired_leases),
        ],
        [
            "Queue".to_owned(),
            format!(
                "{}{}",
                counted(status.queue.runs, "run"),
                oldest(status.queue.runs, status.queue.age_ms)
            ),
        ],
        ["Sleeping".to_owned(), sleepers(&status.sleepers)],
        ["Webhooks".to_owned(), backlog(&status.webhooks)],
        ["Tasks".to_owned(), total.to_string()],
    ];
    let states = by_state
        .iter()
        .filter(|(_, n)| *n > 0)
        .map(|(state, n)| [format!("  {state}"), n.to_string()]);
    let mut text = terminal::table(facts.into_iter().chain(states));
    text.extend(
        [
            tally_text("AGENT", &status.tasks_by_agent, total),
            tally_text("OWNER", &status.tasks_by_owner, total),
        ]
        .into_iter()
        .flatten(),
    );
    if !status.replicas.is_empty() {
        let header = ["REPLICA", "AGENT", "STATE", "RUNNING", "QUEUED"].map(String::from);
        let rows = [header].into_iter().chain(status.replicas.iter().map(replica_row));
        text = format!("{text}\n\n{}", terminal::table(rows));
    }
    let value = json!({
        "format": status.format,
        "bytesOnDisk": status.bytes_on_disk,
        "encryptsTasks": status.encrypts_tasks,
        "liveLeases": status.live_leases,
        "expiredLeases": status.expired_leases,
        "replicas": status.replicas,
        "queue": status.queue,
        "sleepers": {
            "forTime": status.sleepers.for_time,
            "forRetry": status.sleepers.for_retry,
            "forSignal": status.sleepers.for_signal,
            "nextWakeAt": status.sleepers.next_wake_at.map(terminal::rfc3339),
        },
        "webhooks": status.webhooks,
        "tasks": total,
        "tasksByState": by_state.into_iter().map(|(state, n)| (state, n.into())).collect::<Map<_, _>>(),
        "tasksByAgent": tally_json("agent", &status.tasks_by_agent),
        "tasksByOwner": tally_json("owner", &status.tasks_by_owner),
    });
    print_either(json, value, text)
}

/// `None` if no task has such a name.
fn tally_text(heading: &str, tally: &[(Option<String>, u64)], total: u64) -> Option<String> {
    let name = |name: &Option<String>| name.as_deref().map_or("(none)".to_owned(), terminal::agent);
    let mut rows =
        Vec::from_iter(tally.iter().take(NAMES_SHOWN).map(|(it, tasks)| (name(it), *tasks)));
    if tally.len() > NAMES_SHOWN {
        let shown: u64 = rows.iter().map(|(_, tasks)| tasks).sum();
        rows.push(("(others)".to_owned(), total.saturating_sub(shown)));
    }
    let rows = rows.into_iter().map(|(name, tasks)| [name, tasks.to_string()]);
    let table = terminal::table([[heading, "TASKS"].map(String::from)].into_iter().chain(rows));
    tally.iter().any(|(name, _)| name.is_some()).then(|| format!("\n\n{table}"))
}

fn tally_json(key: &str, tally: &[(Option<String>, u64)]) -> Value {
    tally.iter().map(|(name, tasks)| json!({key: name, "tasks": tasks})).collect()
}

fn replica_row(replica: &ReplicaStatus) -> [String; 5] {
    let state = if replica.is_live { "live" } else { "lost" };
    let (running, queued) = (replica.running.to_string(), replica.queued.to_string());
    [replica.name.clone(), terminal::agent(&replica.agent), state.to_owned(), running, queued]
}

fn sleepers(
    SleeperStatus { for_time, for_retry, for_signal, next_wake_at, .. }: &SleeperStatus,
) -> String {
    let next = next_wake_at.map(|time| format!("; the next wakes at {}", terminal::when(time)));
    format!(
        "{for_time} for a time, {for_retry} for a retry, {for_signal} for a signal{}",
        next.unwrap_or_default()
    )
}

fn backlog(backlog: &WebhookBacklog) -> String {
    let age = oldest(backlog.owed, backlog.age_ms);
    format!("{} owed{age}, {} given up", backlog.owed, backlog.given_up)
}

fn oldest(count: u64, age_ms: u64) -> String {
    let age = terminal::duration(Duration::from_secs(age_ms / 1000));
    if count > 0 { format!(" (the oldest for {age})") } else { String::new() }
}

pub async fn prune(store: &SqlTaskStore, prune: &Prune, json: bool) -> Outcome {
    let mut retention = prune.older_than.into_iter().fold(Retention::new(), Retention::ended_for);
    retention = prune.idle_for.into_iter().fold(retention, Retention::idle_for);
    retention = prune.max_tasks.into_iter().fold(retention, Retention::max_tasks);
    let mut report = store.prune_dry_run(&retention).await?;
    if !prune.dry_run {
        terminal::confirm("Delete", report.total(), prune.yes)?;
        let (bar, before) =
            (terminal::progress("Pruning", Some(report.total())), store.stats().writes);
        let follow = async {
            loop {
                bar.set_position(store.stats().writes - before);
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        tokio::select! { pruned = store.prune(&retention) => report = pruned?, () = follow => {} }
    }
    let text = format!(
        "{} {}: {} ended, {} idle, {} over the cap",
        if prune.dry_run { "Would delete" } else { "Deleted" },
        counted(report.total(), "task"),
        report.ended,
        report.idle,
        report.over_cap,
    );
    let mut value = json!(report);
    value["dryRun"] = prune.dry_run.into();
    print_either(json, value, text)
}

pub async fn reencrypt(store: &SqlTaskStore, json: bool) -> Outcome {
    let bar = terminal::progress("Encrypting", Some(store.count(&TaskQuery::new()).await?));
    let report = store.reencrypt(|tasks| bar.set_position(tasks)).await?;
    drop(bar);
    if !json {
        terminal::warn_of(&report.problems, report.problem_count);
    }
    if report.plain_tasks > 0 {
        let tasks = counted(report.plain_tasks, "task");
        terminal::warn(format_args!(
            "note: left {tasks} in the clear; --encrypt would encrypt those too"
        ));
    }
    let (tasks, configs) =
        (counted(report.tasks, "task"), counted(report.push_configs, "push config"));
    let verdict = "\nThe database needs no old key now. Backups from before still do";
    let text = format!(
        "Encrypted {tasks} and {configs}{}",
        if report.old_keys_may_go() { verdict } else { "" }
    );
    let mut value = json!(report);
    value["reencrypted"] = (report.tasks + report.push_configs).into();
    value["oldKeysMayGo"] = report.old_keys_may_go().into();
    let printed = print_either(json, value, text);
    let obstacle = if !report.replicas_behind.is_empty() {
        format!("restart {} with the new key first in the ring", report.replicas_behind.join(", "))
    } else if report.problem_count > 0 {
        format!("{} could not be read; mend that", counted(report.problem_count, "task"))
    } else if report.may_have_missed_tasks {
        "row security may hide tasks from this role; take one that bypasses it".to_owned()
    } else if report.unsettled_tasks > 0 {
        let tasks = counted(report.unsettled_tasks, "task");
        format!(
            "{tasks} stayed locked, or came from a process that does not encrypt with the new key; end that"
        )
    } else {
        return printed;
    };
    Err(Failure::Incomplete(format!("keep the old keys: {obstacle}, and run this again")))
}

pub async fn verify(store: &SqlTaskStore, json: bool) -> Outcome {
    let bar = terminal::progress("Verifying", Some(store.count(&TaskQuery::new()).await?));
    let report = store.verify(|tasks| bar.set_position(tasks)).await?;
    drop(bar);
    if !json {
        terminal::warn_of(&report.problems, report.problem_count);
    }
    let unchecked = [
        (report.unchecked_tasks, "encrypted task"),
        (report.unchecked_push_configs, "encrypted push config"),
    ];
    for (count, noun) in unchecked.into_iter().filter(|(count, _)| *count > 0) {
        let things = counted(count, noun);
        terminal::warn(format_args!("note: {things} went unchecked, since no keys were given"));
    }
    let problems = counted(report.problem_count, "problem");
    let text = format!("Checked {}: {problems}", counted(report.tasks, "task"));
    let printed = print_either(json, json!(report), text);
    if report.is_clean() {
        printed
    } else {
        Err(Failure::Incomplete("the database is damaged".to_owned()))
    }
}
