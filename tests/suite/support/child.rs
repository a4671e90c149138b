//! Real processes. A child is this test binary, run again with a role.

use std::io::BufRead;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use a2a_sql_store::SqlTaskStore;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStdin, Command};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::{agent, eventually, message, soon};
use crate::{faults, observability};

const ROLE: &str = "A2A_TEST_ROLE";
const ENTRY: &str = "support::child::a_child_process_takes_orders_and_reports_back";
/// Tells a child's reports from the test harness's own output.
const MARK: &str = "report: ";
const SIGXFSZ: i32 = 25;

#[derive(Serialize, Deserialize)]
pub enum Role {
    Echo,
    /// Opens the store when told to.
    Opener {
        url: String,
    },
    /// Appends `each` messages to the task `shared` from each of `writers` tasks, when told to.
    Appender {
        url: String,
        name: String,
        writers: usize,
        each: usize,
    },
    /// Uses the store, and reports all that any thread logs.
    Logger {
        url: String,
    },
    Failing {
        url: String,
    },
    /// A replica whose agent's steps are the orders.
    Doomed {
        url: String,
    },
    Replica(agent::Settings),
    Server(faults::Server),
    Writer(faults::Writer),
}

pub type Orders = mpsc::UnboundedReceiver<String>;

/// Called in a child. The line has left the process when this returns.
pub fn report(line: impl std::fmt::Display) {
    println!("{MARK}{line}");
}

pub struct Child {
    process: tokio::process::Child,
    input: ChildStdin,
    reports: Arc<Mutex<Vec<String>>>,
    reader: JoinHandle<()>,
}

impl Child {
    pub fn start(role: Role) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([ENTRY, "--exact", "--nocapture"]);
        Self::run(command.env(ROLE, serde_json::to_string(&role).unwrap()), MARK)
    }

    /// Any program. Its reports are what follows `mark` on a line.
    pub fn run(command: &mut Command, mark: &'static str) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut process = command.spawn().unwrap_or_else(|cause| panic!("{command:?}: {cause}"));
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let reports = Arc::<Mutex<Vec<_>>>::default();
        let sink = reports.clone();
        let reader = tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                sink.lock().unwrap().extend(line.split_once(mark).map(|(_, it)| it.to_owned()));
            }
        });
        Self { input: process.stdin.take().unwrap(), process, reports, reader }
    }

    pub fn id(&self) -> u32 {
        self.process.id().unwrap()
    }

    pub async fn order(&mut self, line: &str) {
        self.input.write_all(format!("{line}\n").as_bytes()).await.unwrap();
    }

    /// What follows `prefix` in each report that starts with it.
    pub fn reports(&self, prefix: &str) -> Vec<String> {
        let reports = self.reports.lock().unwrap();
        reports.iter().filter_map(|line| line.strip_prefix(prefix)).map(String::from).collect()
    }

    pub async fn wait_for(&self, prefix: &str) -> String {
        eventually(prefix, async || !self.reports(prefix).is_empty()).await;
        self.reports(prefix).remove(0)
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.id());
        assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// Makes its writes past this offset of any file fail. `None` lifts the limit.
    pub fn limit_file_size(&self, bytes: Option<u64>) {
        let bytes = bytes.map_or("unlimited".to_owned(), |bytes| bytes.to_string());
        let mut prlimit = std::process::Command::new("prlimit");
        prlimit.arg(format!("--pid={}", self.id())).arg(format!("--fsize={bytes}:"));
        assert!(prlimit.status().unwrap().success());
    }

    /// `kill -9`. Returns all that it reported.
    pub async fn kill(mut self) -> Vec<String> {
        self.process.start_kill().unwrap();
        self.finish().await.1
    }

    /// Whether it succeeded, and all that it reported.
    pub async fn finish(mut self) -> (bool, Vec<String>) {
        let status = soon(self.process.wait()).await.unwrap();
        (&mut self.reader).await.unwrap();
        (status.success(), self.reports(""))
    }
}

async fn play(role: Role) {
    // So that a write past the file-size limit fails as one to a full disk does.
    let _ignored = signal(SignalKind::from_raw(SIGXFSZ)).unwrap();
    let (sender, mut orders) = mpsc::unbounded_channel();
    std::thread::spawn(move || {
        std::io::stdin().lock().lines().map_while(Result::ok).for_each(|it| drop(sender.send(it)));
        // The parent has gone.
        std::process::exit(1);
    });
    match role {
        Role::Echo => report(orders.recv().await.unwrap()),
        Role::Opener { url } => {
            report("ready");
            orders.recv().await;
            SqlTaskStore::connect(&url).await.unwrap().health().await.unwrap();
        }
        Role::Appender { url, name, writers, each } => {
            let store = SqlTaskStore::connect(&url).await.unwrap();
            report("ready");
            orders.recv().await;
            let write = async |writer| {
                for n in 0..each {
                    let message = message(&format!("{name}-{writer}-{n}"));
                    store.append_message("shared", message).await.unwrap();
                }
            };
            futures::future::join_all((0..writers).map(write)).await;
        }
        Role::Logger { url } => observability::work_and_log(&url).await,
        Role::Failing { url } => crate::failures::fail_and_log(&url).await,
        Role::Doomed { url } => crate::resuming::doomed::obey(&url, orders).await,
        Role::Replica(settings) => agent::serve(settings, orders).await,
        Role::Server(server) => server.run(orders).await,
        Role::Writer(writer) => writer.run(orders).await,
    }
}

/// Starts the children's work at one moment, and expects it to succeed.
pub async fn run_together(roles: impl IntoIterator<Item = Role>) {
    let mut children: Vec<_> = roles.into_iter().map(Child::start).collect();
    for child in &children {
        child.wait_for("ready").await;
    }
    for child in &mut children {
        child.order("go").await;
    }
    for child in children {
        assert!(child.finish().await.0, "a child failed");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_child_process_takes_orders_and_reports_back() {
    if let Ok(role) = std::env::var(ROLE) {
        return play(serde_json::from_str(&role).unwrap()).await;
    }
    let mut child = Child::start(Role::Echo);
    child.order("hello").await;
    assert_eq!(child.finish().await, (true, vec!["hello".to_owned()]));
}
