//! Follows the README's steps in an empty folder, against what the registry has today.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

/// Runs a program in `folder`, and returns its output, or its errors if it fails.
fn run(folder: &Path, program: &str, words: &str) -> Result<String, String> {
    let mut command = Command::new(program);
    let output = command.args(words.split_whitespace()).current_dir(folder).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn cargo(folder: &Path, words: &str) -> Result<String, String> {
    run(folder, env!("CARGO"), words)
}

fn install(folder: &Path) -> Result<String, String> {
    run(folder, env!("CARGO_BIN_EXE_pagewell-burn"), "")
}

fn project_with(dependency: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    cargo(folder.path(), "init --vcs none --name trial").unwrap();
    cargo(folder.path(), &format!("add {dependency}")).unwrap();
    let _ = fs::remove_file(folder.path().join("Cargo.lock"));
    folder
}

/// The path and the bytes of every file in `folder`.
fn files(folder: &Path) -> Vec<(String, Vec<u8>)> {
    let entries = walkdir::WalkDir::new(folder).sort_by_file_name().into_iter().flatten();
    let file = |path: &Path| Some((path.to_str()?.to_string(), fs::read(path).ok()?));
    entries.filter_map(|entry| file(entry.path())).collect()
}

fn uses_pagewell_on(backend: &str, folder: &Path) -> bool {
    let tree = cargo(folder, "tree --locked --prefix none").unwrap();
    tree.lines().any(|line| line.starts_with(&format!("pagewell-{backend}")))
}

#[test]
fn a_new_project_resolves_to_pagewell_wherever_it_is_moved() {
    let versions = ["burn@0.22", "burn@=0.23.0-pre.1"];
    for (burn, backend) in versions.into_iter().flat_map(|it| [(it, "wgpu"), (it, "cuda")]) {
        let project = project_with(&format!("{burn} --features {backend}"));
        let said = install(project.path()).unwrap();
        assert!(said.contains(&format!("wrote pagewell-burn/cubecl-{backend}")), "{burn}: {said}");

        let written = files(project.path());
        let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap();
        for (name, bytes) in written.iter().filter(|(name, _)| name.ends_with("Cargo.toml")) {
            let names =
                |path: &Path| str::from_utf8(bytes).unwrap().contains(path.to_str().unwrap());
            assert!(!names(project.path()) && !names(checkout), "{burn}: {name}");
        }
        install(project.path()).unwrap();
        assert!(files(project.path()) == written, "{burn}: a second run changes the project");

        let elsewhere = tempfile::tempdir().unwrap();
        let moved = elsewhere.path().join("another name");
        fs::rename(project.path(), &moved).unwrap();
        assert!(uses_pagewell_on(backend, &moved), "{burn}");
    }
}

#[test]
fn a_project_that_loses_pagewell_does_not_build_until_it_has_it_again() {
    let project = project_with("cubecl-wgpu@0.11");
    let (folder, build) = (project.path(), "check -p pagewell-guard --target-dir target");
    install(folder).unwrap();
    cargo(folder, build).unwrap();

    cargo(folder, "add cubecl-wgpu@=0.12.0-pre.1").unwrap();
    let error = cargo(folder, build).unwrap_err();
    assert!(error.contains("Run `pagewell-burn` again"), "{error}");

    install(folder).unwrap();
    cargo(folder, build).unwrap();
    assert!(uses_pagewell_on("wgpu", folder));
}

#[test]
fn a_backend_that_is_turned_on_later_has_pagewell_or_does_not_build() {
    let project = project_with("burn@0.22 --features wgpu");
    let folder = project.path();
    install(folder).unwrap();
    cargo(folder, "add burn@0.22 --features cuda").unwrap();
    let is_stopped = cargo(folder, "check -p pagewell-guard --target-dir target").is_err();
    assert!(is_stopped != uses_pagewell_on("cuda", folder));
}

#[test]
fn a_manifest_keeps_its_line_ends() {
    let project = project_with("cubecl-wgpu@0.11");
    let manifest = project.path().join("Cargo.toml");
    fs::write(&manifest, fs::read_to_string(&manifest).unwrap().replace('\n', "\r\n")).unwrap();
    install(project.path()).unwrap();
    let text = fs::read_to_string(&manifest).unwrap();
    assert!(text.contains("pagewell-guard"));
    assert_eq!(text.matches('\n').count(), text.matches("\r\n").count());
}

#[test]
fn a_project_that_cannot_have_pagewell_is_told_why_and_left_as_it_was() {
    for (dependency, why) in [
        ("cfg-if", "turn on burn's feature `wgpu`"),
        ("cubecl-wgpu@0.9", "`ManagedMemoryDescriptor` in src/memory_management/handle.rs"),
        ("cubecl-wgpu@0.9", "known to work are 0.11.4 and 0.12.0-pre.1"),
    ] {
        let project = project_with(dependency);
        let before = files(project.path());
        let error = install(project.path()).unwrap_err();
        assert!(error.contains(why), "{dependency}: {error}");
        assert!(files(project.path()) == before, "{dependency}");
    }
}

#[test]
fn a_folder_of_the_users_own_is_not_replaced() {
    let project = project_with("cubecl-wgpu@0.11");
    fs::create_dir(project.path().join("pagewell-burn")).unwrap();
    fs::write(project.path().join("pagewell-burn/README.md"), "my notes").unwrap();
    let before = files(project.path());
    assert!(install(project.path()).unwrap_err().contains("did not write it"));
    assert!(files(project.path()) == before);
}
