//! Writes the patched crates of cubecl, and those of pagewell that they need, side by side.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use cargo_metadata::Package;
use toml_edit::{DocumentMut, InlineTable, Item, value};

use crate::resolved::{BACKEND, PATCHED, Resolved};
use crate::{carried, edits};

/// The versions of cubecl that the edits are tested on.
pub(crate) const KNOWN: [&str; 2] = ["0.11.4", "0.12.0-pre.1"];
/// The versions of wgpu that `pagewell-wgpu` can be built for.
const WGPU: std::ops::RangeInclusive<u64> = 29..=31;
const ADAPTER: &str = "pagewell-cubecl";

pub(crate) fn write(path: &Path, text: impl AsRef<[u8]>) -> Result<()> {
    let written =
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, text));
    written.with_context(|| format!("cannot write {path:?}"))
}

pub(crate) fn read_manifest(path: &Path) -> Result<DocumentMut> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"))?;
    text.parse().with_context(|| format!("cannot parse {path:?}"))
}

/// A dependency on the crate at `path`.
pub(crate) fn at_path(path: &str) -> Item {
    value(InlineTable::from_iter([("path", path)]))
}

/// Copies a package as it was published into the folder of its name in `folder`.
pub fn copy_crate(package: &Package, folder: &Path) -> Result<()> {
    let source = package.manifest_path.parent().context("a manifest lies in a folder")?;
    for entry in walkdir::WalkDir::new(source) {
        let path = entry?.into_path();
        let name = path.strip_prefix(source)?;
        let is_cargos = ["Cargo.lock", "Cargo.toml.orig"].map(Path::new).contains(&name)
            || name.to_string_lossy().starts_with(".cargo");
        if path.is_file() && !is_cargos {
            write(&folder.join(&*package.name).join(name), fs::read(&path)?)?;
        }
    }
    Ok(())
}

/// Writes all the crates into `folder`. They refer to each other by relative paths.
pub fn write_crates(resolved: &Resolved, folder: &Path) -> Result<()> {
    for name in PATCHED {
        copy_crate(resolved.package(name)?, folder)?;
    }
    for edit in edits::parse(carried::file("crates/pagewell-cubecl/cubecl.edits"))? {
        let (path, version) =
            (folder.join(edit.package).join(edit.file), &resolved.package(edit.package)?.version);
        let edited = fs::read_to_string(&path)
            .map_err(Into::into)
            .and_then(|mut text| edit.apply(&mut text).map(|()| text));
        let text = edited.map_err(|why| {
            anyhow!(
                "an edit of `{}` in {} of {} {version} does not fit: {why:#}. The versions of cubecl that are known to work are {}",
                edit.item,
                edit.file,
                edit.package,
                KNOWN.join(" and ")
            )
        })?;
        write(&path, text)?;
    }
    let path = folder.join(BACKEND).join("Cargo.toml");
    let mut backend = read_manifest(&path)?;
    backend["dependencies"][ADAPTER] = at_path(&format!("../{ADAPTER}"));
    write(&path, backend.to_string())?;
    write_ours(resolved, folder)
}

fn write_ours(resolved: &Resolved, folder: &Path) -> Result<()> {
    let wgpu = resolved.wgpu()?;
    ensure!(WGPU.contains(&wgpu), "this cubecl is built on wgpu {wgpu}, and pagewell on {WGPU:?}");
    let backend = format!("pagewell-wgpu-{wgpu}");
    for name in ["pagewell", "pagewell-wgpu", ADAPTER] {
        let mut manifest = carried::manifest_of(name)?;
        // A lock file cannot list two path packages of one name and version, and the project may
        // use a pagewell of its own too.
        manifest["package"]["version"] = value(concat!(env!("CARGO_PKG_VERSION"), "-burn"));
        match name {
            "pagewell-wgpu" => {
                manifest["package"]["name"] = value(&backend);
                manifest["dependencies"]["pagewell"] = at_path("../pagewell");
                manifest["dependencies"]["wgpu"]["version"] = value(wgpu.to_string());
            }
            ADAPTER => {
                let ours = &mut manifest["dependencies"]["pagewell-wgpu"];
                ours["package"] = value(&backend);
                ours["path"] = value("../pagewell-wgpu");
                let all = manifest["dependencies"]
                    .as_table_mut()
                    .into_iter()
                    .flat_map(|it| it.iter_mut());
                for (name, dependency) in all.filter(|(name, _)| name.starts_with("cubecl")) {
                    dependency["version"] = value(resolved.package(&name)?.version.to_string());
                }
            }
            _ => {}
        }
        // Cargo shows the warnings of a crate that it finds by path, and they are not the project's.
        manifest["lints"]["rust"]["warnings"] = value("allow");
        let licences = ["LICENSE-APACHE", "LICENSE-MIT"].map(|name| (name, carried::file(name)));
        for (path, text) in carried::files_of(name).chain(licences) {
            write(&folder.join(name).join(path), text)?;
        }
        write(&folder.join(name).join("Cargo.toml"), manifest.to_string())?;
    }
    Ok(())
}
