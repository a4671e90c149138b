//! The real `a2a-store` binary.

mod admin;
mod agents;
mod inspecting;
mod safeguards;
mod tasks;
mod transfer;
mod waiting;
mod webhooks;

use std::process::Stdio;

use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::support::*;

pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

pub fn command(url: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_a2a-store"));
    command.env("DATABASE_URL", url).env_remove("A2A_STORE_KEYS").env_remove("A2A_STORE_KEYS_FILE");
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub async fn finish(command: &mut Command, input: &str) -> Ran {
    let mut process = command.spawn().unwrap();
    process.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
    let output = soon(process.wait_with_output()).await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran { code: output.status.code().unwrap(), out: text(output.stdout), err: text(output.stderr) }
}

pub async fn run(db: &Db, arguments: &[&str]) -> Ran {
    finish(&mut command(&db.url, arguments), "").await
}

/// Its standard output.
pub async fn succeed(db: &Db, arguments: &[&str]) -> String {
    let ran = run(db, arguments).await;
    assert_eq!(ran.code, 0, "{arguments:?}: {}", ran.err);
    ran.out
}

async fn as_json(db: &Db, arguments: &[&str]) -> Vec<Value> {
    json_lines(&succeed(db, &[arguments, &["--json"]].concat()).await)
}

#[tokio::test]
async fn help_has_examples_and_completions_need_no_database() {
    for (arguments, expected) in [
        (&["--help"][..], "Exit codes:"),
        (&["import", "--help"], "Examples:"),
        (&["completions", "bash"], "complete -F"),
    ] {
        let ran = finish(&mut command("", arguments), "").await;
        assert_eq!(ran.code, 0);
        assert_mentions(ran.out, expected);
    }
}

#[tokio::test]
async fn wrong_usage_is_exit_code_2_and_repeats_no_password() {
    let url = "mysql://app:hunter2@127.0.0.1/db";
    for arguments in
        [&["status"][..], &["status", url], &[url], &["list", "--since", "soon"], &["prune"]]
    {
        let ran = finish(&mut command(url, arguments), "").await;
        assert_eq!(ran.code, 2, "{arguments:?}");
        assert!(!ran.err.is_empty() && !ran.err.contains("hunter2"), "{}", ran.err);
    }
    assert!(!finish(&mut command(url, &["--help"]), "").await.out.contains("hunter2"));
}
