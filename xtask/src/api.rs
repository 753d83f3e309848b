//! Compares the public API with the listings in `api/`, which may only grow.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Result, ensure};

use crate::header::HEADER;
use crate::shell::{Run, cargo, root, target};

const LIBRARIES: [&str; 5] =
    ["pagewell", "pagewell-cuda", "pagewell-testkit", "pagewell-trace", "pagewell-wgpu"];
/// Rustdoc's JSON, and the auto traits in it, differ between releases. The listings are from this one.
const TOOLCHAIN: &str = "cargo 1.95.";

type Listing = BTreeSet<String>;

fn rust(library: &str) -> Result<Listing> {
    // Only this crate may use unstable options, so that its dependencies are not built again.
    let name = library.replace('-', "_");
    let flags = "-Z unstable-options --output-format json --cap-lints allow";
    cargo(&format!("rustdoc -q --lib -p {library} -- {flags}"))
        .env("RUSTC_BOOTSTRAP", &name)
        .run()?;
    let json = target().join(format!("doc/{name}.json"));
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    // Of the auto traits, only these two are promised. Gaining one is no break.
    let promised = |item: &String| {
        !["Freeze", "Unpin", "UnwindSafe", "StructuralPartialEq"]
            .iter()
            .any(|name| item.contains(name))
            && !item.contains(" !core::")
    };
    Ok(api.items().map(ToString::to_string).filter(promised).collect())
}

/// The declarations of the C header, and each field of its struct with its position.
fn c() -> Result<Listing> {
    let header = fs::read_to_string(root().join(HEADER))?;
    let code: String = header
        .split("/*")
        .map(|part| part.split_once("*/").map_or(part, |(_, code)| code))
        .collect();
    let (directives, rest): (Vec<_>, Vec<_>) = code
        .lines()
        .filter(|line| !line.contains("extern \"C\""))
        .partition(|line| line.starts_with('#'));
    let mut listing: Listing = directives
        .iter()
        .filter(|line| line.starts_with("#define"))
        .map(ToString::to_string)
        .collect();
    let mut position = 0;
    for declaration in rest
        .join(" ")
        .split([';', '{'])
        .map(|text| text.split_whitespace().collect::<Vec<_>>().join(" "))
    {
        let is_field = declaration.starts_with("uint64_t ") && !declaration.contains('(');
        position = if is_field { position + 1 } else { 0 };
        listing.extend(
            Some(if is_field {
                format!("field {position:02}: {declaration}")
            } else {
                declaration
            })
            .filter(|line| !line.is_empty()),
        );
    }
    Ok(listing)
}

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
    for name in LIBRARIES.into_iter().filter(|_| same_toolchain).chain(["c"]) {
        let (path, present) =
            (format!("api/{name}.txt"), if name == "c" { c()? } else { rust(name)? });
        let recorded = fs::read_to_string(root().join(&path)).unwrap_or_default();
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
