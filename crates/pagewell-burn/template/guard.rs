//! Stops the build if the project would use a cubecl that has no pagewell in it.
//!
//! Cargo only warns when a patch no longer applies, as after an upgrade of burn. The lock file shows
//! it: a package has a `source` there unless it comes from a folder.

const PATCHED: [&str; 4] = ["cubecl-runtime", "cubecl-server", "cubecl-cuda", "cubecl-wgpu"];
const LOCK_FILE: &str = "../../Cargo.lock";

fn main() {
    println!("cargo::rerun-if-changed={LOCK_FILE}");
    let Ok(lock) = std::fs::read_to_string(LOCK_FILE) else {
        return println!("cargo::error=pagewell needs the project's Cargo.lock, beside the folder pagewell-burn");
    };
    for package in lock.split("[[") {
        let value = |key: &str| package.lines().find_map(|line| line.strip_prefix(key));
        let name = value("name = ").filter(|name| PATCHED.contains(&name.trim_matches('"')));
        if let (Some(name), Some(version), Some(_)) = (name, value("version = "), value("source = ")) {
            println!(
                "cargo::error=the project now uses {name} {version}, which has no pagewell in it. Run `pagewell-burn` again"
            );
        }
    }
}
