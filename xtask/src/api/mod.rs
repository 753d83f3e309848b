//! Compares the public API with the listings in `api/`, which may only grow.

mod c;
mod rust;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use anyhow::{Result, ensure};

use crate::shell::{Run, cargo, command, root};

/// `pagewell-wgpu` stands for the other crates that are built from its source.
const LIBRARIES: [&str; 6] = [
    "pagewell",
    "pagewell-candle",
    "pagewell-cuda",
    "pagewell-testkit",
    "pagewell-trace",
    "pagewell-wgpu",
];
/// Rustdoc's JSON, and the auto traits in it, differ between releases. The listings are from this one.
const TOOLCHAIN: &str = "cargo 1.95.";

type Listing = BTreeSet<String>;

/// Calls `visit` with the path of each listing and its present lines, once none is found missing.
fn each_listing(visit: impl Fn(&str, &Listing, usize) -> Result<()>) -> Result<()> {
    let same_toolchain = cargo("--version").read()?.starts_with(TOOLCHAIN);
    if !same_toolchain {
        ensure!(
            std::env::var_os("CI").is_none(),
            "the Rust API can be checked only with {TOOLCHAIN}x"
        );
        eprintln!("skipped: the Rust API can be checked only with {TOOLCHAIN}x");
    }
    for name in LIBRARIES.into_iter().filter(|_| same_toolchain).chain(["c", "python"]) {
        let present = match name {
            "c" => c::listing()?,
            "python" => command("python3", "xtask/python_api.py")
                .read()?
                .lines()
                .map(String::from)
                .collect(),
            library => rust::listing(library)?,
        };
        let path = format!("api/{name}.txt");
        let recorded = fs::read_to_string(root().join(&path)).unwrap_or_default();
        let present = in_recorded_order(present, &recorded);
        let missing: Vec<&str> = recorded.lines().filter(|line| !present.contains(*line)).collect();
        ensure!(
            missing.is_empty(),
            "this breaks the released API; {path} has:\n{}",
            missing.join("\n")
        );
        visit(&path, &present, recorded.lines().count())?;
    }
    Ok(())
}

/// Rustdoc lists the bounds of an auto trait in the order of a type's private fields. Where only that
/// order differs, a line keeps its recorded form.
fn in_recorded_order(present: Listing, recorded: &str) -> Listing {
    fn unordered(line: &str) -> Option<(&str, BTreeSet<(&str, &str)>)> {
        let (item, bounds) = line.split_once(" where ").filter(|_| line.starts_with("impl"))?;
        let bounds = bounds.split(", ").map(|bound| bound.split_once(": ").unwrap_or((bound, "")));
        Some((
            item,
            bounds.flat_map(|(of, traits)| traits.split(" + ").map(move |it| (of, it))).collect(),
        ))
    }
    let known: BTreeMap<_, _> =
        recorded.lines().filter_map(|line| Some((unordered(line)?, line))).collect();
    let as_recorded = |line: &String| {
        unordered(line).and_then(|key| known.get(&key).copied()).unwrap_or(line).to_string()
    };
    present.iter().map(as_recorded).collect()
}

pub fn check() -> Result<()> {
    each_listing(|path, present, recorded| {
        ensure!(
            present.len() == recorded,
            "the API has grown beyond {path}: review the additions, and run `cargo xtask api`"
        );
        Ok(())
    })
}

pub fn record() -> Result<()> {
    fs::create_dir_all(root().join("api"))?;
    each_listing(|path, present, _| {
        Ok(fs::write(
            root().join(path),
            present.iter().map(|line| format!("{line}\n")).collect::<String>(),
        )?)
    })
}

#[test]
fn only_the_order_of_bounds_is_forgiven() {
    let recorded = "impl Send for A where S: Send + Sync, P: Send";
    let listed =
        |line: &str| in_recorded_order([line.to_string()].into(), recorded).contains(recorded);
    assert!(listed("impl Send for A where P: Send, S: Sync + Send"));
    assert!(!listed("impl Send for A where P: Send + Sync, S: Send + Sync"));
}
