//! Lists the files of the checkout that the program copies into a project, for `include!`.

use std::fmt::Write;
use std::path::Path;

const CARRIED: [&str; 13] = [
    "Cargo.toml",
    "LICENSE-APACHE",
    "LICENSE-MIT",
    "crates/pagewell/Cargo.toml",
    "crates/pagewell/src",
    "crates/pagewell-cubecl/Cargo.toml",
    "crates/pagewell-cubecl/cubecl.edits",
    "crates/pagewell-cubecl/src",
    "crates/pagewell-cuda/Cargo.toml",
    "crates/pagewell-cuda/src",
    "crates/pagewell-wgpu/Cargo.toml",
    "crates/pagewell-wgpu/build.rs",
    "crates/pagewell-wgpu/src",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let root = Path::new(&std::env::var("CARGO_MANIFEST_DIR")?).join("../..");
    let mut list = String::new();
    for carried in CARRIED.map(|path| root.join(path)) {
        println!("cargo::rerun-if-changed={}", carried.display());
        for entry in walkdir::WalkDir::new(carried).sort_by_file_name() {
            let path = entry?.into_path();
            let name = path.strip_prefix(&root)?.to_string_lossy().replace('\\', "/");
            let extension = path.extension().and_then(|extension| extension.to_str());
            if path.is_file()
                && extension.is_none_or(|it| ["rs", "toml", "edits", "ptx"].contains(&it))
            {
                writeln!(list, "({name:?}, include_str!({path:?})),")?;
            }
        }
    }
    let output = Path::new(&std::env::var("OUT_DIR")?).join("carried.rs");
    Ok(std::fs::write(output, format!("&[\n{list}]"))?)
}
