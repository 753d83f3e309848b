//! The `pagewell` program.

mod backend;
mod convert;
mod fit;
mod input;
mod output;
mod replay;
mod report;
mod table;
mod target;
mod terminal;
mod tune;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Replays GPU allocation traces through pagewell's memory manager, and shows where the bytes went.
///
/// A trace is pagewell's CSV, a PyTorch memory snapshot, an RMM log or a minimalloc file, plain or gzip.
///
/// Exit status: 0; 1 if a request or a check failed; 2 for a wrong call or a bad file.
#[derive(Debug, Parser)]
#[command(name = "pagewell", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Replay traces, and show the memory, driver calls and time that each strategy takes
    Replay(replay::Args),
    /// Draw a trace or a snapshot as one HTML page that needs no network
    Report(report::Args),
    /// Search for the configuration that suits some traces best, and print it as TOML
    Tune(tune::Args),
    /// Write a trace of any format as pagewell's CSV
    Convert(convert::Args),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Replay(args) => replay::run(&args),
        Command::Report(args) => report::run(&args),
        Command::Tune(args) => tune::run(&args),
        Command::Convert(args) => convert::run(&args),
    };
    outcome.unwrap_or_else(|error| {
        // A broken pipe is not a failure: a reader such as `head` has just seen enough.
        if error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
        {
            return ExitCode::SUCCESS;
        }
        let _ = writeln!(io::stderr(), "error: {}", terminal::plain(&format!("{error:#}")));
        ExitCode::from(2)
    })
}
