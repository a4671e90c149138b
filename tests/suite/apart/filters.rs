//! Finding, counting, moving and erasing tasks by their agent.

use a2a::TaskState::*;
use a2a_sql_store::{Error, ExportFormat, ImportOptions, SqlTaskStore, TaskQuery};

use super::*;
use crate::resuming::server::*;

on_both!(
    every_page_and_total_agrees_with_the_tasks,
    only_tasks_without_an_agent_are_given_to_one,
    a_backup_and_a_move_carry_each_tasks_agent,
    an_agent_that_gets_a_name_is_given_its_tasks_runs_and_webhooks,
    an_agents_tasks_can_be_erased,
);

const AGENTS: [Option<&str>; 3] = [None, Some(""), Some("o'brien")];
const OWNERS: [Option<&str>; 3] = [None, Some("ann"), Some("bo")];

/// Two tasks for each agent and owner, whose ids are those two indexes and then 0 or 1.
async fn fill(store: &SqlTaskStore) {
    for (a, agent) in AGENTS.iter().enumerate().rev() {
        for (o, owner) in OWNERS.iter().enumerate() {
            let handle = owner.map_or(store.clone(), |it| store.for_owner(it).unwrap());
            for (n, state) in [Working, Completed].into_iter().enumerate() {
                let task = task(&format!("{a}{o}{n}"), state).at((n * 7 + o * 2 + a) as i64 % 5);
                handle.put(task.with_metadata(json!({"k": "v"}))).await.unwrap();
            }
        }
        if let Some(agent) = agent {
            assert_eq!(store.assign_agent(&TaskQuery::new(), agent, |_| {}).await.unwrap(), 6);
        }
    }
}

async fn agent_of(store: &SqlTaskStore, id: &str) -> Option<String> {
    store.record(id).await.unwrap().unwrap().agent
}

async fn every_page_and_total_agrees_with_the_tasks(db: &Db) {
    let store = db.store().await;
    fill(&store).await;
    assert!(store.delete("221").await.unwrap());
    db.execute("DELETE FROM a2a_tasks WHERE id = '100'").await;
    let mut all = all_tasks(&store).await;
    all.sort_by(|a, b| (b.status.timestamp, &b.id).cmp(&(a.status.timestamp, &a.id)));
    let digit = |task: &a2a::Task, at: usize| (task.id.as_bytes()[at] - b'0') as usize;
    let choices = [None, Some(0), Some(1), Some(2)];
    for (a, o) in choices.into_iter().flat_map(|a| choices.map(|o| (a, o))) {
        let mut whose = TaskQuery::new().page_size(2);
        whose = a.iter().fold(whose, |it, a| {
            AGENTS[*a].iter().fold(it.without_agent(), |it, name| it.agent(*name))
        });
        whose = o.iter().fold(whose, |it, o| {
            OWNERS[*o].iter().fold(it.without_owner(), |it, name| it.owner(*name))
        });
        for (query, n) in [
            (whose.clone(), None),
            (whose.clone().state(Working), Some(0)),
            (whose.clone().status_since(time("1970-01-01T00:00:00Z")), None),
            (whose.clone().context("context"), None),
            (whose.clone().metadata("k", "v"), None),
        ] {
            let is_match = |task: &&a2a::Task| {
                [a, o, n]
                    .into_iter()
                    .enumerate()
                    .all(|(at, it)| it.is_none_or(|it| digit(task, at) == it))
            };
            let expected = Vec::from_iter(all.iter().filter(is_match).map(|it| it.id.clone()));
            let (mut paged, mut token) = (Vec::new(), Some(String::new()));
            while let Some(after) = token {
                let page = store.page(&query.clone().page_token(after)).await.unwrap();
                assert_eq!(page.total as usize, expected.len(), "{query:?}");
                paged.extend(page.items.into_iter().map(|it| it.id));
                token = page.next_page_token;
            }
            assert_eq!(paged, expected, "{query:?}");
            assert_eq!(ids(&matching(&store, query).await), sorted(expected));
        }
    }
    assert_verifies(&store).await;

    let named = |name: Option<&str>, tasks| (name.map(String::from), tasks);
    let status = store.status().await.unwrap();
    assert_eq!(status.tasks_by_agent, [named(None, 6), named(AGENTS[1], 5), named(AGENTS[2], 5)]);
    assert_eq!(status.tasks_by_owner, [named(OWNERS[1], 6), named(OWNERS[2], 5), named(None, 5)]);
    let _other = Server::with(db, |it| it.agent_name("other")).await.work("busy").await;
    let status = store.status_of_agent("").await.unwrap();
    assert_eq!(status.tasks_by_owner, [named(OWNERS[1], 2), named(OWNERS[2], 2), named(None, 1)]);
    assert!(status.tasks_by_state.contains(&(Working, 2)) && status.replicas.is_empty());
    assert_eq!((status.live_leases, store.status().await.unwrap().live_leases), (0, 1));
}

async fn only_tasks_without_an_agent_are_given_to_one(db: &Db) {
    let store = db.store().await;
    fill(&store).await;
    let before = store.record("010").await.unwrap().unwrap();
    let assign =
        async |query: TaskQuery, name: &str| store.assign_agent(&query, name, |_| {}).await;
    assert_eq!(assign(TaskQuery::new().owner("ann").state(Working), "007").await.unwrap(), 1);
    let after = store.record("010").await.unwrap().unwrap();
    assert_eq!(
        (after.agent.as_deref(), after.stored.version),
        (Some("007"), before.stored.version)
    );
    // No plain write takes the agent away.
    store.put(completed("010")).await.unwrap();
    assert_eq!(agent_of(&store, "010").await.as_deref(), Some("007"));
    for name in ["a\0b", &"x".repeat(257)] {
        assert!(matches!(assign(TaskQuery::new(), name).await, Err(Error::Invalid(_))));
    }
    put_all(&store, (0..1200).map(|n| completed(&format!("many-{n}")))).await;
    assert_eq!(assign(TaskQuery::new(), &"é".repeat(256)).await.unwrap(), 1205);
    assert_verifies(&store).await;
}

async fn a_backup_and_a_move_carry_each_tasks_agent(db: &Db) {
    let store = db.store().await;
    fill(&store).await;
    let backup = export(&store, ExportFormat::Backup).await;
    let (moved, restored) = (db.sibling().await, db.sibling().await);
    let (moved, restored) = (moved.store().await, restored.store().await);
    assert!(
        moved.import_database(&db.url, &ImportOptions::new(), |_| {}).await.unwrap().is_clean()
    );
    assert_eq!(export(&moved, ExportFormat::Backup).await, backup);

    let given = ImportOptions::new().agent("given");
    assert!(restored.import(backup.as_bytes(), &given, |_| {}).await.unwrap().is_clean());
    for (id, agent) in [("000", "given"), ("100", ""), ("210", "o'brien")] {
        assert_eq!(agent_of(&restored, id).await.as_deref(), Some(agent));
    }
    // A task that is replaced by one without an agent keeps its own.
    let plain = export(&store, ExportFormat::V1).await;
    for source in [backup, plain] {
        let options = ImportOptions::new().agent("later").replace(true);
        assert_eq!(
            restored.import(source.as_bytes(), &options, |_| {}).await.unwrap().replaced,
            18
        );
        assert_eq!(restored.count(&TaskQuery::new().agent("given")).await.unwrap(), 6);
    }
    assert_verifies(&restored).await;
}

async fn an_agent_that_gets_a_name_is_given_its_tasks_runs_and_webhooks(db: &Db) {
    let (mut old, webhook) = (Server::start(db).await, Webhook::start().await);
    let (asked, running, store) = (old.ask().await, old.work("running").await, old.store.clone());
    old.client.sdk.create_push_config(&webhook.config(&asked)).await.unwrap();
    store.put(working("nobodys")).await.unwrap();
    let assign = async || store.assign_agent(&TaskQuery::new().agent(""), "billing", |_| {}).await;
    assert_mentions(assign().await.unwrap_err(), "stop its servers first");
    old.shut_down().await;
    store.cancel(&asked).await.unwrap();
    assert_eq!(assign().await.unwrap(), 2);

    let mut named = Server::with(db, |it| it.agent_name("billing")).await;
    assert_eq!(named.next_call().await.id(), running.id());
    named.assert_told(&asked, None).await;
    webhook.assert_hears_once(db, "TASK_STATE_CANCELED").await;
    assert_eq!(agent_of(&store, "nobodys").await, None);
    assert_verifies(&store).await;
}

async fn an_agents_tasks_can_be_erased(db: &Db) {
    let store = db.store().await;
    fill(&store).await;
    let erase = async |query| store.erase(&query, |_| {}).await;
    assert!(matches!(erase(TaskQuery::new().without_agent()).await, Err(Error::Invalid(_))));
    assert_eq!(erase(TaskQuery::new().agent("").owner("ann")).await.unwrap(), 2);
    assert_eq!(erase(TaskQuery::new().agent("o'brien")).await.unwrap(), 6);
    assert_eq!(erase(TaskQuery::new().owner("bo")).await.unwrap(), 4);
    assert_eq!(ids(&all_tasks(&store).await), ["000", "001", "010", "011", "100", "101"]);
    assert_eq!(db.rows_in("a2a_task_counts WHERE owner = 'bo'").await, 0);
    assert_verifies(&store).await;
}
