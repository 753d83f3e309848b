//! `pagewell tune`.

mod score;
mod search;
mod space;
mod summary;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use pagewell::storage::Sharing;
use pagewell::{MemoryConfiguration, Preset};

use self::score::{Goal, Score};
use self::search::Search;
use self::space::Space;
use crate::input::Input;
use crate::output::Output;
use crate::target::{Target, presets};
use crate::terminal::progress_bar;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Traces in any format, names of bundled ones, or - for standard input
    #[arg(value_name = "TRACE", required = true)]
    traces: Vec<PathBuf>,
    /// The file to write the configuration to; with none, standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Tune this preset's type of pool alone
    #[arg(long, value_name = "NAME")]
    preset: Option<Preset>,
    /// The most driver calls for a hundred allocations [default: 25, or twice the best preset's]
    #[arg(long, value_name = "PERCENT", value_parser = percentage)]
    max_calls: Option<f64>,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    input: Input,
}

fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().trim_end_matches('%').parse::<f64>().ok();
    number.filter(|&percent| percent >= 0.0).ok_or("expected a percentage, such as 5 or 5%")
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let output = Output::new(args.output.as_deref(), &args.traces)?;
    let traces = args.input.traces(&args.traces)?;
    let limits = args.target.limits(traces.iter().map(|(_, trace)| trace))?;
    for (name, trace) in &traces {
        crate::fit::warn_if_too_large(name, trace, &limits)?;
    }
    let measure = |config| Score::measure(&traces, limits, &args.target.limited(config));

    let bar = progress_bar(1);
    bar.set_message("presets");
    let presets = presets(args.preset, &limits);
    let scores = presets.iter().map(|&preset| Ok((preset, measure(preset.into())?)));
    let scores = scores.collect::<Result<Vec<_>>>()?;
    let leanest = |direct_too: bool| {
        let rank = |score: &Score| (score.failed(), score.memory(), score.calls());
        (scores.iter().filter(|(preset, _)| direct_too || *preset != Preset::Direct))
            .reduce(|best, next| if rank(&next.1) < rank(&best.1) { next } else { best })
    };
    // `direct` pays two calls for each allocation, so it sets a goal for memory but none for calls.
    let leanest_of_all = leanest(true).context("the backend serves no preset")?;
    let baseline = leanest(false).unwrap_or(leanest_of_all);
    let share = |percent: f64| (baseline.1.allocs() as f64 * percent / 100.0) as u64;
    let goal = Goal {
        max_calls: args.max_calls.map_or(share(25.0).max(2 * baseline.1.calls()), share),
        memory: leanest_of_all.1.memory(),
    };

    let space = Space::new(limits, &presets);
    let mut search = Search { space, goal, measure: &measure, tried: Vec::new() };
    let found = search.run(&bar)?.map(|(candidate, score)| (candidate.configuration(), score));
    drop(bar);
    let of_preset =
        |(preset, score): &(Preset, Score)| (MemoryConfiguration::from(*preset), score.clone());
    let (config, best) =
        (scores.iter().map(of_preset).chain(found)).fold(of_preset(baseline), |best, next| {
            if goal.prefers(&next.1, &best.1) { next } else { best }
        });

    let toml = args.target.limited(config).to_toml();
    output.write(|file| file.write_all(toml.as_bytes()))?;
    let mut text = summary::render(&traces, baseline, &best, search.tried.len());
    if best.failed() == 0 && best.memory() > goal.memory {
        text += &format!("`{}` holds less, but makes too many driver calls.\n", leanest_of_all.0);
    }
    if best.calls() > goal.max_calls {
        text += "Nothing that serves as many requests stays within --max-calls.\n";
    }
    if limits.sharing == Sharing::Restricted && toml.contains(Preset::Sliced.name()) {
        text += "Allocations share buffers here, and wgpu cannot bind one buffer read-only and writable at once; if your kernels need that, tune with --preset exclusive.\n";
    }
    io::stderr().write_all(text.as_bytes())?;
    Ok(if best.failed() > 0 { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
