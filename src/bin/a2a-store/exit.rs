//! Prints a failure, and picks the exit code that says what kind it is.

use std::io;
use std::process::ExitCode;

use a2a_sql_store::Error;

use crate::failure::Failure;
use crate::terminal;

pub fn report(failure: Failure) -> ExitCode {
    let (code, message) = match failure {
        // A reader that closes the pipe, such as `head`, has all that it wanted.
        Failure::Store(Error::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
            return ExitCode::SUCCESS;
        }
        Failure::Arguments(error) => return report_arguments(&error),
        Failure::Incomplete(message) => (1, message),
        Failure::Usage(message) => (2, message),
        Failure::NoSuchTask(id) => (3, format!("task {id:?} was not found")),
        Failure::Store(error) => (exit_code(&error), error.to_string()),
    };
    terminal::warn(format_args!("error: {message}"));
    ExitCode::from(code)
}

fn exit_code(error: &Error) -> u8 {
    match error {
        Error::Config(_) => 2,
        Error::NotFound { .. } => 3,
        Error::NotCancelable { .. }
        | Error::Conflict { .. }
        | Error::Terminal { .. }
        | Error::Ended { .. } => 4,
        Error::Schema(_) | Error::Database(_) => 5,
        _ if error.is_transient() => 5,
        _ => 1,
    }
}

/// clap repeats an argument that it does not expect, which may be a URL with its password, or
/// hold control characters.
fn report_arguments(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() {
        let _ = error.print();
        return ExitCode::SUCCESS;
    }
    let mut message = error.to_string();
    for argument in std::env::args_os() {
        let argument = argument.to_string_lossy();
        if let Some((_, rest)) = argument.split_once("://").filter(|(_, rest)| !rest.is_empty()) {
            message = message.replace(rest, "...");
        }
    }
    message.lines().for_each(terminal::warn);
    ExitCode::from(2)
}
