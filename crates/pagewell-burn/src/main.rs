//! The `pagewell-burn` program.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

/// Puts a project that uses burn, or cubecl itself, on pagewell. The project's code does not change.
///
/// It copies the versions of cubecl that the project resolves to into the folder `pagewell-burn`,
/// edits the copies, and points the project's manifest at them. Commit that folder. Run the command
/// again after you upgrade burn.
#[derive(Parser)]
#[command(version)]
struct Cli {
    /// A folder of the project
    #[arg(default_value = ".")]
    project: PathBuf,
}

fn main() -> ExitCode {
    match pagewell_burn::install(&Cli::parse().project) {
        Ok(changes) => {
            let _ = writeln!(std::io::stdout(), "{}", changes.join("\n"));
            ExitCode::SUCCESS
        }
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
