//! Runs the test programs with one mutant switched on.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::{Run, cargo, command};

/// The package and target of each test program. The recorded figures come last, so that the output shows
/// which mutants only they catch.
const SUITES: [(&str, &str); 6] = [
    ("pagewell", "pagewell"),
    ("pagewell", "suite"),
    ("pagewell-testkit", "suite"),
    ("pagewell-trace", "replay"),
    ("pagewell-trace", "scenarios"),
    ("pagewell-trace", "figures"),
];
/// A mutant may take this many times as long as the true code, and a little more, before it counts as hung.
const SLOWDOWN: u32 = 6;
const GRACE: Duration = Duration::from_secs(10);
/// A mutant may allocate without end.
const LIMIT_HEAP: &str = "ulimit -d 6000000; exec \"$0\"";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Caught,
    TimedOut,
    Missed,
}

struct Suite {
    program: PathBuf,
    folder: PathBuf,
    patience: Duration,
}

impl Suite {
    /// It stops at the first test that fails.
    fn run(&self, mutant: Option<usize>) -> Result<Verdict> {
        let mut child = command("sh", "-c")
            .arg(LIMIT_HEAP)
            .arg(&self.program)
            .current_dir(&self.folder)
            .env("MUTANT", mutant.map_or(String::new(), |number| number.to_string()))
            .env("RUST_BACKTRACE", "0")
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let (output, (send, receive)) = (child.stdout.take().context("no pipe")?, mpsc::channel());
        thread::spawn(move || {
            let mut lines = BufReader::new(output).lines().map_while(Result::ok);
            let end =
                lines.find(|line| line.ends_with("FAILED") || line.starts_with("test result"));
            send.send(end.is_some_and(|line| line.starts_with("test result: ok")))
        });
        let verdict = match receive.recv_timeout(self.patience) {
            Ok(true) => Verdict::Missed,
            Ok(false) => Verdict::Caught,
            Err(_) => Verdict::TimedOut,
        };
        child.kill()?;
        child.wait()?;
        Ok(verdict)
    }
}

pub struct Suites(Vec<Suite>);

impl Suites {
    /// Builds the tests, and checks that they pass with no mutant on.
    pub fn build(tree: &Path) -> Result<Self> {
        let mut build = cargo(
            "test --no-run -p pagewell -p pagewell-testkit -p pagewell-trace --lib --test suite --test replay \
             --test scenarios --test figures --message-format=json-render-diagnostics --target-dir target",
        );
        let output = build.current_dir(tree).env("RUSTFLAGS", "-A warnings").read()?;
        let messages: Vec<Value> =
            output.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
        let suite = |(package, target): (&str, &str)| {
            let folder = tree.join("crates").join(package);
            let of_package = messages
                .iter()
                .filter(|it| it["manifest_path"].as_str() == folder.join("Cargo.toml").to_str());
            let program = of_package
                .filter(|it| it["target"]["name"] == target)
                .find_map(|it| it["executable"].as_str());
            let program =
                program.with_context(|| format!("{package} has no tests named {target}"))?.into();
            let (suite, start) =
                (Suite { program, folder, patience: Duration::MAX }, Instant::now());
            ensure!(
                suite.run(None)? == Verdict::Missed,
                "{package}: {target} fails with no mutant on"
            );
            Ok(Suite { patience: SLOWDOWN * start.elapsed() + GRACE, ..suite })
        };
        SUITES.into_iter().map(suite).collect::<Result<_>>().map(Self)
    }

    /// Tries each mutant, on every core, and prints what became of it.
    pub fn judge(
        &self,
        mutants: &[usize],
        name: impl Fn(usize) -> String + Sync,
    ) -> Result<Vec<Verdict>> {
        let queue = Mutex::new(mutants.iter().copied());
        let judge = |number| {
            for (suite, (package, target)) in self.0.iter().zip(SUITES) {
                if let verdict @ (Verdict::Caught | Verdict::TimedOut) = suite.run(Some(number))? {
                    println!("{verdict:?} in {package}/{target}: {}", name(number));
                    return Ok(verdict);
                }
            }
            println!("Missed: {}", name(number));
            Ok(Verdict::Missed)
        };
        let work =
            || std::iter::from_fn(|| queue.lock().ok()?.next()).map(judge).collect::<Vec<_>>();
        let cores = thread::available_parallelism()?.get();
        thread::scope(|scope| {
            let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
            workers
                .into_iter()
                .flat_map(|worker| worker.join().expect("no worker panics"))
                .collect()
        })
    }
}
