//! Uses the release as its users will, from outside the checkout. It works on what is committed.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::shell::{Run, cargo, command, root, target};
use crate::{python, setup};

const LIBRARIES: [&str; 9] = [
    "pagewell",
    "pagewell-candle",
    "pagewell-cuda",
    "pagewell-ffi",
    "pagewell-testkit",
    "pagewell-trace",
    "pagewell-wgpu",
    "pagewell-wgpu-29",
    "pagewell-wgpu-30",
];

const NEWCOMER: &str = r#"
use pagewell::{MemoryConfiguration, MemoryManagement};
use pagewell_wgpu::{WgpuStorage, wgpu};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let adapter = pollster::block_on(wgpu::Instance::default().request_adapter(&Default::default()))?;
    let (device, queue) = pollster::block_on(adapter.request_device(&Default::default()))?;
    let memory = MemoryManagement::new(WgpuStorage::new(&device, &queue), MemoryConfiguration::new())?;
    let (buffer, mut bytes) = (memory.reserve(4)?, [0; 4]);
    memory.write(&buffer, 0, b"well")?;
    memory.read(&buffer, 0, &mut bytes)?;
    assert_eq!(&bytes, b"well");
    Ok(())
}
"#;

pub fn run() -> Result<()> {
    setup::adapter_and_browser()?;
    let outside = tempfile::tempdir()?;
    let (outside, url) = (outside.path(), format!("file://{}", root().display()));
    let cargo_outside = |words: &str| {
        let mut command = cargo(words);
        command
            .current_dir(outside)
            .env("CARGO_TARGET_DIR", target().join("outside"))
            .env_remove("CUDARC_CUDA_VERSION");
        command
    };

    // Unoptimised builds, so that the three uses below share their dependencies.
    cargo_outside("install --debug --root from-git pagewell-cli --git").arg(&url).run()?;
    replays(&outside.join("from-git"))?;

    cargo("package --workspace --exclude xtask --exclude pagewell-docs --exclude pagewell-burn")
        .run()?;
    let version = cargo("pkgid pagewell")
        .read()?
        .trim()
        .rsplit(['#', '@'])
        .next()
        .unwrap_or_default()
        .to_string();
    let mut patches = Vec::new();
    for name in LIBRARIES.into_iter().chain(["pagewell-cli"]) {
        let (archive, folder) =
            (format!("package/{name}-{version}.crate"), outside.join(format!("{name}-{version}")));
        // With the fixed date that packaged files have, cargo would keep what an earlier run built.
        command("tar", "-xmzf").arg(target().join(archive)).arg("-C").arg(outside).run()?;
        ensure!(folder.join("LICENSE-MIT").is_file(), "{name} is packaged without its licence");
        patches.extend(["--config".into(), format!("patch.crates-io.{name}.path={folder:?}")]);
    }
    cargo_outside(&format!("install --debug --root from-crates --path pagewell-cli-{version}"))
        .args(&patches)
        .run()?;
    replays(&outside.join("from-crates"))?;
    for name in ["pagewell", "pagewell-testkit", "pagewell-trace"] {
        let manifest = format!("{name}-{version}/Cargo.toml");
        cargo_outside(&format!("test -q --tests --manifest-path {manifest}"))
            .args(&patches)
            .run()?;
    }

    for backend in LIBRARIES.into_iter().filter(|name| name.starts_with("pagewell-wgpu")) {
        let packaged =
            |name: &str| format!("{{ path = {:?} }}", outside.join(format!("{name}-{version}")));
        let in_checkout =
            |name: &str| format!("{{ path = {:?} }}", root().join("crates").join(name));
        let sources: [&dyn Fn(&str) -> String; 3] =
            [&|_| format!("{{ git = {url:?} }}"), &in_checkout, &packaged];
        for source in sources {
            let (core, own) = (source("pagewell"), source(backend));
            let manifest = format!(
                "[package]\nname = 'newcomer'\nedition = '2024'\n\n\
                 [dependencies]\npagewell = {core}\n{backend} = {own}\npollster = '0.4'\n\n\
                 [patch.crates-io]\npagewell = {core}\n"
            );
            fs::create_dir_all(outside.join("newcomer/src"))?;
            fs::write(outside.join("newcomer/Cargo.toml"), manifest)?;
            let program = NEWCOMER.replace("pagewell_wgpu", &backend.replace('-', "_"));
            fs::write(outside.join("newcomer/src/main.rs"), program)?;
            cargo_outside("run -q --manifest-path newcomer/Cargo.toml").run()?;
            let lock = fs::read_to_string(outside.join("newcomer/Cargo.lock"))?;
            ensure!(
                lock.matches("name = \"wgpu\"").count() == 1,
                "{backend} needs more than its own wgpu"
            );
        }
    }

    let python = python::environment(&outside.join("venv"))?;
    command(&python, "-m pip install -q")
        .arg(python::wheel(&python, &outside.join("wheel"))?)
        .run()?;
    let imported = command(&python, "-c")
        .arg("import pagewell; print(pagewell.__version__)")
        .current_dir(outside)
        .read()?;
    ensure!(
        imported.trim() == version,
        "the wheel has version {imported:?}, and the crates {version}"
    );
    println!("pagewell {version} installs and runs from git, from its crates and from its wheel");
    Ok(())
}

fn replays(installed: &Path) -> Result<()> {
    let lines = command(installed.join("bin/pagewell"), "replay --preset auto --json")
        .current_dir(installed)
        .read()?;
    ensure!(
        lines.matches("\"failed_allocs\":0,").count() == 8,
        "it did not replay the eight bundled traces:\n{lines}"
    );
    Ok(())
}
