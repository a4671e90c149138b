//! The examples as real servers, with the official client.

use a2a::error_code::TASK_NOT_FOUND;
use a2a::{Task, TaskState};
use a2a_sql_store::REASON_KEY;
use serde_json::{Value, json};

use crate::support::child::Child;
use crate::support::wire::*;
use crate::support::*;

on_both!(
    a_killed_server_has_lost_nothing,
    it_serves_rest_a_card_and_users_and_stops_cleanly,
    with_resume_a_count_outlives_a_kill_and_a_sigterm,
    it_takes_a_cap_on_runs_and_both_deadlines,
    it_sleeps_retries_and_waits_across_a_kill,
    the_planner_gets_each_childs_result_once_wherever_it_is_killed,
);

fn example(name: &str) -> tokio::process::Command {
    // `cargo test` builds it; `cargo test --test suite` alone does not.
    let program = std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples");
    tokio::process::Command::new(program.join(name))
}

async fn serve(command: &mut tokio::process::Command) -> (Child, String) {
    let server = Child::run(command, "Listening on ");
    let url = server.wait_for("").await;
    (server, url)
}

pub async fn start(db: &Db, flags: &[&str]) -> (Child, String) {
    start_with(db, flags, &[]).await
}

pub async fn start_with(db: &Db, flags: &[&str], variables: &[(&str, &str)]) -> (Child, String) {
    let arguments = ["--database", &db.url, "--listen", "127.0.0.1:0"];
    serve(example("agent").args(arguments).args(flags).envs(variables.iter().copied())).await
}

async fn a_killed_server_has_lost_nothing(db: &Db) {
    let (server, url) = start(db, &["--lease", "2"]).await;
    let client = Client::new(&url, None);
    let echoed = client.send(say("hello")).await.unwrap();
    let asking = client.send(say("ask")).await.unwrap();
    let config = client.sdk.create_push_config(&push_config(&echoed.id, "c")).await.unwrap();
    let (counting, mut events) = client.stream_to_first_chunk(say("count 1000")).await;
    next(&mut events).await;
    next(&mut events).await;
    server.kill().await;

    let (_server, url) = start(db, &["--lease", "2"]).await;
    let client = Client::new(&url, None);
    assert_eq!(client.get(&echoed.id).await.unwrap(), echoed);
    assert_eq!(client.list(json!({})).await.unwrap().total_size, 3);
    let which = from_json(json!({"taskId": echoed.id, "id": "c"}));
    assert_eq!(client.sdk.get_push_config(&which).await.unwrap().url, config.url);

    let failed = client.wait_for_state(&counting, TaskState::Failed).await;
    assert_eq!(failed.chunks()[..3], ["1", "2", "3"]);
    assert_eq!(client.get(&asking.id).await.unwrap(), asking);
    let answered = client.send(answer(&asking.id, "count 2")).await.unwrap();
    assert_eq!(
        (answered.chunks(), &answered.status.state),
        (vec!["1", "2"], &TaskState::Completed)
    );
}

async fn it_serves_rest_a_card_and_users_and_stops_cleanly(db: &Db) {
    let (server, url) = start(db, &["--user", "ann:a", "--user", "bo:b"]).await;
    let task = Client::new(&url, Some("a")).send(say("mine")).await.unwrap();
    assert_eq!(code(Client::new(&url, Some("b")).get(&task.id).await), TASK_NOT_FOUND);
    assert!(Client::new(&url, Some("wrong")).list(json!({})).await.is_err());

    let get = async |path: &str| -> Value {
        let request = a2a_client::default_reqwest_client(None).unwrap().get(format!("{url}{path}"));
        let response = request.bearer_auth("a").header("A2A-Version", "1.0").send().await;
        response.unwrap().json().await.unwrap()
    };
    assert_eq!(get("/tasks").await["tasks"][0]["id"], task.id);
    assert_eq!(get("/.well-known/agent-card.json").await["name"], "Counter");
    server.signal("TERM");
    assert!(server.finish().await.0);
}

async fn with_resume_a_count_outlives_a_kill_and_a_sigterm(db: &Db) {
    let store = db.store().await;
    let (killed, url) = start(db, &["--resume", "--lease", "2"]).await;
    let (id, _events) = Client::new(&url, None).stream_to_first_chunk(say("count 40")).await;
    killed.kill().await;

    let counted = stored(&store, &id).await.chunks().len();
    let (stopped, _) = start(db, &["--resume", "--lease", "2"]).await;
    eventually("it goes on", async || stored(&store, &id).await.chunks().len() > counted).await;
    stopped.signal("TERM");
    assert!(stopped.finish().await.0);
    assert_eq!(db.rows_in("a2a_jobs WHERE replica_id IS NULL AND attempt = 2").await, 1);

    // With this lease it recovers nothing, so it can only have been handed the run.
    let (_last, url) = start(db, &["--resume", "--lease", "3600"]).await;
    let task = Client::new(&url, None).wait_for_state(&id, TaskState::Completed).await;
    assert_eq!(task.chunks(), Vec::from_iter((1..=40).map(|n| n.to_string())));
    assert_eq!(task.message_ids().len(), 1);
}

async fn it_takes_a_cap_on_runs_and_both_deadlines(db: &Db) {
    let (_server, url) =
        start(db, &["--max-runs", "1", "--run-for", "3", "--await-input-for", "0.5"]).await;
    let client = Client::new(&url, None);
    let (counting, _events) = client.stream(say("count 1000"), 1).await;
    let asking = client.send(say("ask")).await.unwrap();

    let reason = |task: Task| task.status.message.unwrap().metadata.unwrap()[REASON_KEY].clone();
    // The question had to wait for the count's room, so the count is over or about to be.
    let counted = client.wait_for_state(&counting, TaskState::Failed).await;
    assert!(counted.status.timestamp <= asking.status.timestamp);
    assert_eq!(reason(counted), "run-deadline");
    assert_eq!(
        reason(client.wait_for_state(&asking.id, TaskState::Failed).await),
        "input-deadline"
    );
}

async fn it_sleeps_retries_and_waits_across_a_kill(db: &Db) {
    let (killed, url) = start(db, &["--resume", "--one-run-per-context"]).await;
    let client = Client::new(&url, None);
    assert_eq!(client.send(say("flaky 2")).await.unwrap().chunks(), ["attempt 3"]);
    let mut ids = Vec::new();
    for text in ["wait go", "sleep 0.5 and more words"] {
        let mut request = say(text);
        request.message.context_id = Some("chat".to_owned());
        ids.push(client.stream(request, 1).await.0);
    }
    eventually("one is blocked", async || {
        db.rows_in("a2a_jobs WHERE blocked_by IS NOT NULL").await == 1
    })
    .await;
    killed.kill().await;

    db.store().await.signal(&ids[0], "go", &"payload").await.unwrap();
    let (_server, url) = start(db, &["--resume", "--one-run-per-context"]).await;
    let slept = Client::new(&url, None).wait_for_state(&ids[1], TaskState::Completed).await;
    assert_eq!((slept.message_ids().len(), slept.chunks().len()), (1, 0));
    assert_eq!(Client::new(&url, None).get(&ids[0]).await.unwrap().chunks(), ["payload"]);
}

async fn the_planner_gets_each_childs_result_once_wherever_it_is_killed(db: &Db) {
    let plan = |city: &str| Child::run(example("children").args([&db.url, city]), "");
    // Each city's trip is killed at another point, and the next process finds all that came before.
    let cities = [0, 10, 30, 300, 1000, 1030, 1100].map(|ms| (ms, format!("city {ms}")));
    for (ms, city) in &cities {
        let killed = plan(city);
        killed.wait_for("Planning").await;
        pause(*ms).await;
        killed.kill().await;
    }
    for (_, city) in &cities {
        let (has_succeeded, mut lines) = plan(city).finish().await;
        lines.retain(|line| !line.starts_with("Planning"));
        lines.sort();
        let found = |topic| format!("Found {topic} for {city}");
        assert_eq!(
            (has_succeeded, lines),
            (true, vec!["Completed".to_owned(), found("flights"), found("hotels")])
        );
    }
    assert_eq!(db.rows_in("a2a_tasks").await, 3 * cities.len() as i64);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_shop_books_each_order_once_across_a_kill() {
    let db = Db::sqlite();
    let (killed, url) = serve(example("orders").args([&db.url, "127.0.0.1:0"])).await;
    let request =
        a2a_client::default_reqwest_client(None).unwrap().post(format!("{url}/message:stream"));
    let request = request.header("A2A-Version", "1.0").json(&say("tea milk jam oats figs"));
    let _events = request.send().await.unwrap().error_for_status().unwrap();
    eventually("it books", async || db.rows_in("orders").await > 0).await;
    killed.kill().await;

    let (_server, store) =
        (serve(example("orders").args([&db.url, "127.0.0.1:0"])).await, db.store().await);
    let task = async || all_tasks(&store).await.remove(0);
    eventually("it completes", async || task().await.status.state == TaskState::Completed).await;
    let items = ["tea", "milk", "jam", "oats", "figs"];
    assert_eq!(db.texts("SELECT item FROM orders ORDER BY id").await, items);
    assert_eq!(task().await.chunks(), items);
}

#[tokio::test(flavor = "multi_thread")]
async fn it_leaves_the_shells_database_alone() {
    let db = Db::sqlite();
    let mut command = example("agent");
    command.env("DATABASE_URL", &db.url).current_dir(db.path("")).args(["--listen", "127.0.0.1:0"]);
    Child::run(&mut command, "Listening on ").wait_for("").await;
    assert!(db.path("a2a-tasks.db").exists() && !db.path("tasks.db").exists());
}
