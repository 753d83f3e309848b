//! `pagewell convert`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;

use crate::input::Input;
use crate::output::Output;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A trace in any format, the name of a bundled one, or - for standard input
    trace: PathBuf,
    /// The file to write, packed if its name ends in .gz; with none, standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    input: Input,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let output = Output::new(args.output.as_deref(), [&args.trace])?;
    let trace = args.input.trace(&args.trace)?;
    let extension = args.output.as_ref().and_then(|path| path.extension());
    output.write(|file| {
        if !extension.is_some_and(|extension| extension.eq_ignore_ascii_case("gz")) {
            return trace.write(file);
        }
        let mut packed = GzEncoder::new(file, Compression::default());
        trace.write(&mut packed)?;
        packed.try_finish()
    })?;
    Ok(ExitCode::SUCCESS)
}
