//! Runs the tests on a random sample of the mutants that cargo-mutants lists.
//!
//! cargo-mutants builds once for each mutant, which takes days on a small machine. Here they are all
//! compiled into one copy of the checkout, and switched on one at a time.

mod switches;
mod trial;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use sha2::{Digest, Sha256};

use self::switches::{Placed, SWITCH, Source, Switch};
use self::trial::{Suites, Verdict};
use crate::shell::{Run, cargo, command, root, target};

/// The share of a sample, in percent, that the tests must catch.
const GOAL: usize = 95;

/// Takes the size of the sample, 300 by default; a seed; and texts, one of which a mutant's name must have.
pub fn run(args: &[String]) -> Result<()> {
    let count: usize = args.first().map_or(Ok(300), |text| text.parse()).context("COUNT")?;
    let (seed, filters) =
        (args.get(1).map_or("1", String::as_str), args.get(2..).unwrap_or_default());
    if !cargo("mutants --version").works() {
        cargo("install --locked cargo-mutants").run()?;
    }
    let mut mutants: Vec<Value> =
        serde_json::from_str(&cargo("mutants -p pagewell --list --json").read()?)?;
    let name = |mutant: &Value| mutant["name"].as_str().unwrap_or_default().to_owned();
    mutants.retain(|it| filters.is_empty() || filters.iter().any(|text| name(it).contains(text)));
    mutants.sort_by_cached_key(|mutant| Sha256::digest(format!("{seed} {}", name(mutant))));
    let listed = mutants.len();
    // Fewer than half of the mutants fail to compile.
    mutants.truncate(2 * count);

    let tree = target().join("mutants");
    copy_checkout(&tree)?;
    let mut sample = write_switches(&tree, &mutants)?;
    sample.truncate(count);
    let drawn = sample.last().context("no mutant compiles")? + 1;
    let verdicts = Suites::build(&tree)?.judge(&sample, |number| name(&mutants[number]))?;
    let tally = |verdict| verdicts.iter().filter(|&&it| it == verdict).count();
    let caught = sample.len() - tally(Verdict::Missed);
    println!(
        "caught {caught} of {}, {} by running out of time; {drawn} were drawn from {listed}, and the others do not compile",
        sample.len(),
        tally(Verdict::TimedOut),
    );
    ensure!(100 * caught >= GOAL * sample.len(), "that is under {GOAL}%");
    Ok(())
}

fn copy_checkout(tree: &Path) -> Result<()> {
    fs::create_dir_all(tree)?;
    for folder in ["crates", "xtask"].map(|name| tree.join(name)).iter().filter(|it| it.exists()) {
        fs::remove_dir_all(folder)?;
    }
    let files = command("git", "ls-files --cached --others --exclude-standard").read()?;
    let copied = command("cp", "--archive --parents -t").arg(tree).args(files.lines()).status()?;
    ensure!(copied.success(), "cannot copy the checkout");
    Ok(())
}

/// Puts the mutants in the copy, and takes out those that do not compile. Returns the numbers of the rest.
fn write_switches(tree: &Path, mutants: &[Value]) -> Result<Vec<usize>> {
    let mut files: BTreeMap<&str, (Source, Vec<Switch>)> = BTreeMap::new();
    for (number, mutant) in mutants.iter().enumerate() {
        let path = mutant["file"].as_str().context("a mutant has no file")?;
        if !files.contains_key(path) {
            files
                .insert(path, (Source::parse(fs::read_to_string(root().join(path))?)?, Vec::new()));
        }
        let (source, switches) = files.get_mut(path).expect("it was just added");
        switches.push(source.switch(number, mutant)?);
    }
    let lib = tree.join("crates/pagewell/src/lib.rs");
    fs::write(&lib, fs::read_to_string(&lib)? + SWITCH)?;
    loop {
        let mut placed = BTreeMap::new();
        for (path, (source, switches)) in &files {
            let (text, places) = source.rewrite(switches);
            fs::write(tree.join(path), text)?;
            placed.insert(*path, places);
        }
        let mut check =
            cargo("check -p pagewell --all-features --message-format=json --target-dir target");
        let output = check.current_dir(tree).output()?;
        if output.status.success() {
            let mut numbers: Vec<_> = placed.values().flatten().map(|it| it.number).collect();
            numbers.sort_unstable();
            return Ok(numbers);
        }
        let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
        let blamed: Vec<_> =
            messages.flatten().filter_map(|it| blame(&it["message"], &placed)).collect();
        ensure!(!blamed.is_empty(), "the copy in {} does not compile", tree.display());
        for (_, switches) in files.values_mut() {
            switches.retain(|switch| !blamed.contains(&switch.number));
        }
    }
}

/// The mutant that a compiler error points into or, failing that, the innermost one around it.
fn blame(message: &Value, placed: &BTreeMap<&str, Vec<Placed>>) -> Option<usize> {
    let spans = message["spans"].as_array().filter(|_| message["level"] == "error")?;
    let near = spans.iter().filter_map(|span| {
        let (places, at) =
            (placed.get(span["file_name"].as_str()?)?, span["byte_start"].as_u64()? as usize);
        let inner =
            places.iter().filter(|it| it.whole.contains(&at)).min_by_key(|it| it.whole.len())?;
        Some((!inner.mutation.contains(&at), span["is_primary"] != true, inner.number))
    });
    near.min().map(|(.., number)| number)
}
