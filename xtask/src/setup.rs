//! Installs what the checks need, where it is missing.

use std::fs;

use anyhow::{Result, ensure};

use crate::shell::{Run, command};

pub fn is_root() -> bool {
    command("id", "-u").read().is_ok_and(|id| id.trim() == "0")
}

/// Installs Debian packages, each given with whether it is already there.
fn packages(wanted: &[(&str, bool)]) -> Result<()> {
    let missing: Vec<&str> =
        wanted.iter().filter(|(_, present)| !present).map(|(name, _)| *name).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let missing = missing.join(" ");
    ensure!(
        command("apt-get", "--version").works(),
        "install this system's equivalent of these Debian packages: {missing}"
    );
    let apt = |words: &str| {
        command(
            if is_root() { "env" } else { "sudo" },
            &format!("DEBIAN_FRONTEND=noninteractive apt-get -qq {words}"),
        )
        .run()
    };
    apt("update").and_then(|()| apt(&format!("install -y --no-install-recommends {missing}")))
}

/// A software Vulkan device for wgpu, and a browser.
pub fn adapter_and_browser() -> Result<()> {
    // Other systems bring their own adapter.
    let needs_vulkan = cfg!(target_os = "linux");
    let drivers = fs::read_dir("/usr/share/vulkan/icd.d").into_iter().flatten().flatten();
    let lavapipe = drivers
        .map(|entry| entry.file_name())
        .any(|name| name.to_string_lossy().starts_with("lvp"));
    let loader =
        || command("sh", "-c").arg("PATH=$PATH:/sbin ldconfig -p | grep -q libvulkan.so.1").works();
    packages(&[
        ("mesa-vulkan-drivers", !needs_vulkan || lavapipe),
        ("libvulkan1", !needs_vulkan || loader()),
        ("chromium", !needs_vulkan || command("chromium", "--version").works()),
    ])
}

pub fn compilers() -> Result<()> {
    packages(&[
        ("gcc", command("cc", "--version").works()),
        ("g++", command("c++", "--version").works()),
    ])
}

pub fn python() -> Result<()> {
    packages(&[("python3-venv", command("python3", "-c").arg("import ensurepip").works())])
}

/// Adds rustup's `target`s or `component`s.
pub fn rustup(kind: &str, names: &[&str]) -> Result<()> {
    let installed = command("rustup", &format!("{kind} list --installed")).read()?;
    let missing = names.iter().filter(|name| !installed.contains(**name));
    missing.into_iter().try_for_each(|name| command("rustup", &format!("{kind} add {name}")).run())
}
