//! The files of the checkout that this program carries, so that a project needs no checkout.

use anyhow::{Context, Result};
use toml_edit::{DocumentMut, Item, TableLike};

/// Each file's path in the checkout, and its text.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/carried.rs"));

pub(crate) fn file(path: &str) -> &'static str {
    FILES.iter().find(|(name, _)| *name == path).expect("build.rs lists the file").1
}

/// The files of one of our crates, by their paths within it.
pub(crate) fn files_of(name: &str) -> impl Iterator<Item = (&'static str, &'static str)> {
    let folder = format!("crates/{name}/");
    FILES.iter().filter_map(move |(path, text)| Some((path.strip_prefix(&folder)?, *text)))
}

/// The manifest of one of our crates, with nothing inherited from our workspace, and nothing that
/// only its tests and examples need.
pub(crate) fn manifest_of(name: &str) -> Result<DocumentMut> {
    let root: DocumentMut = file("Cargo.toml").parse()?;
    let mut manifest: DocumentMut = file(&format!("crates/{name}/Cargo.toml")).parse()?;
    manifest.retain(|key, _| ["package", "features", "dependencies", "target"].contains(&key));
    let package = manifest["package"].as_table_like_mut().context("it has no package")?;
    package.remove("readme");
    inherit(package, &root["workspace"]["package"]);
    let shared = &root["workspace"]["dependencies"];
    manifest["dependencies"].as_table_like_mut().into_iter().for_each(|it| inherit(it, shared));
    let targets = manifest.get_mut("target").and_then(Item::as_table_mut);
    targets.into_iter().for_each(|it| it.retain(|_, target| target.get("dependencies").is_some()));
    Ok(manifest)
}

/// Replaces each `workspace = true` in `table` with the entry of that name in `shared`.
fn inherit(table: &mut dyn TableLike, shared: &Item) {
    for (key, item) in table.iter_mut().filter(|(_, item)| item.get("workspace").is_some()) {
        let own = std::mem::replace(item, shared[key.get()].clone());
        let extras = own.as_table_like().into_iter().flat_map(TableLike::iter);
        for (name, value) in extras.filter(|(name, _)| *name != "workspace") {
            if item.is_str() {
                let version = std::mem::replace(item, toml_edit::InlineTable::new().into());
                item["version"] = version;
            }
            item[name] = value.clone();
        }
    }
}
