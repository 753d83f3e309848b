//! Writes the patched crates of cubecl, and those of pagewell that they need, side by side.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use cargo_metadata::Package;
use toml_edit::{Array, DocumentMut, InlineTable, Item, value};

use crate::resolved::{CUDA, Resolved, WGPU};
use crate::{carried, edits};

/// The versions of cubecl that the edits are tested on.
pub(crate) const KNOWN: [&str; 2] = ["0.11.4", "0.12.0-pre.1"];
/// The versions of wgpu that `pagewell-wgpu` can be built for.
const WGPU_VERSIONS: std::ops::RangeInclusive<u64> = 29..=31;
const ADAPTER: &str = "pagewell-cubecl";

/// The contents of files, by their paths within the folder.
type Files = BTreeMap<PathBuf, Vec<u8>>;

/// Leaves a file alone if it has these contents already, so that cargo does not rebuild it.
pub(crate) fn write(path: &Path, text: impl AsRef<[u8]>) -> Result<()> {
    if fs::read(path).is_ok_and(|old| old == text.as_ref()) {
        return Ok(());
    }
    let written =
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, text));
    written.with_context(|| format!("cannot write {path:?}"))
}

fn write_all(files: Files, folder: &Path) -> Result<()> {
    files.into_iter().try_for_each(|(path, bytes)| write(&folder.join(path), bytes))
}

/// A dependency on the crate at `path`.
pub(crate) fn at_path(path: &str) -> Item {
    value(InlineTable::from_iter([("path", path)]))
}

/// Copies a package as it was published into the folder of its name in `folder`.
pub fn copy_crate(package: &Package, folder: &Path) -> Result<()> {
    write_all(published(package)?, folder)
}

fn published(package: &Package) -> Result<Files> {
    let source = package.manifest_path.parent().context("a manifest lies in a folder")?;
    let mut files = Files::new();
    for entry in walkdir::WalkDir::new(source) {
        let path = entry?.into_path();
        let name = path.strip_prefix(source)?;
        let is_cargos = ["Cargo.lock", "Cargo.toml.orig"].map(Path::new).contains(&name)
            || name.to_string_lossy().starts_with(".cargo");
        if path.is_file() && !is_cargos {
            files.insert(Path::new(&*package.name).join(name), fs::read(&path)?);
        }
    }
    Ok(files)
}

/// Writes all the crates into `folder`. They refer to each other by relative paths.
pub fn write_crates(resolved: &Resolved, folder: &Path) -> Result<()> {
    let mut files = Files::new();
    for name in resolved.patched() {
        files.append(&mut published(resolved.package(name)?)?);
    }
    let edits = edits::parse(carried::file("crates/pagewell-cubecl/cubecl.edits"))?;
    for edit in edits.iter().filter(|edit| resolved.has(edit.package)) {
        let version = &resolved.package(edit.package)?.version;
        change(&mut files, edit.package, edit.file, |text| edit.apply(text)).map_err(|why| {
            anyhow!(
                "an edit of `{}` in {} of {} {version} does not fit: {why:#}. The versions of cubecl that are known to work are {}",
                edit.item,
                edit.file,
                edit.package,
                KNOWN.join(" and ")
            )
        })?;
    }
    for (backend, feature) in [(CUDA, "cuda"), (WGPU, "wgpu")] {
        let depend = |text: &mut String| {
            let mut manifest: DocumentMut = text.parse()?;
            let mut adapter = at_path(&format!("../{ADAPTER}"));
            adapter["features"] = value(Array::from_iter([feature]));
            manifest["dependencies"][ADAPTER] = adapter;
            *text = manifest.to_string();
            Ok(())
        };
        if resolved.has(backend) {
            change(&mut files, backend, "Cargo.toml", depend)?;
        }
    }
    files.append(&mut ours(resolved)?);
    write_all(files, folder)
}

fn change(
    files: &mut Files,
    package: &str,
    file: &str,
    edit: impl FnOnce(&mut String) -> Result<()>,
) -> Result<()> {
    let bytes = files.get_mut(&Path::new(package).join(file)).context("there is no such file")?;
    let mut text = String::from_utf8(std::mem::take(bytes))?;
    edit(&mut text).map(|()| *bytes = text.into_bytes())
}

fn ours(resolved: &Resolved) -> Result<Files> {
    let wgpu = if resolved.has(WGPU) { resolved.wgpu()? } else { *WGPU_VERSIONS.end() };
    ensure!(
        WGPU_VERSIONS.contains(&wgpu),
        "this cubecl is built on wgpu {wgpu}, and pagewell on {WGPU_VERSIONS:?}"
    );
    let (backend, mut files) = (format!("pagewell-wgpu-{wgpu}"), Files::new());
    for name in ["pagewell", "pagewell-cuda", "pagewell-wgpu", ADAPTER] {
        let mut manifest = carried::manifest_of(name)?;
        // A lock file cannot list two path packages of one name and version, and the project may
        // use a pagewell of its own too.
        manifest["package"]["version"] = value(concat!(env!("CARGO_PKG_VERSION"), "-burn"));
        if let Some(core) = manifest["dependencies"]["pagewell"].as_table_like_mut() {
            core.remove("version");
            core.insert("path", value("../pagewell"));
        }
        match name {
            "pagewell-wgpu" => {
                manifest["package"]["name"] = value(&backend);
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
            files.insert(Path::new(name).join(path), text.into());
        }
        files.insert(Path::new(name).join("Cargo.toml"), manifest.to_string().into());
    }
    Ok(files)
}
