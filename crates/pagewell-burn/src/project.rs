//! Changes a project's manifests, and undoes that on failure.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use cargo_metadata::MetadataCommand;
use cargo_metadata::camino::{Utf8Path, Utf8PathBuf};
use toml_edit::{Array, DocumentMut, Item, Table, TableLike, value};

use crate::folder::{KNOWN, at_path, write, write_crates};
use crate::resolved::{CUDA, PATCHED, RUNTIME, Resolved, WGPU};

/// The folder that the crates are written to, in the root of the workspace.
const FOLDER: &str = "pagewell-burn";
const GUARD: &str = "pagewell-guard";
const README: &str = include_str!("../template/README.md");

/// Puts the project that `folder` lies in on pagewell, and returns a line for each change. If it
/// fails, the project is left as it was.
pub fn install(folder: &Path) -> Result<Vec<String>> {
    ensure!(folder.is_dir(), "{folder:?} is not a folder");
    let workspace = MetadataCommand::new().current_dir(folder).no_deps().exec()?;
    let root = &workspace.workspace_root;
    let manifests: Vec<Utf8PathBuf> =
        workspace.packages.iter().map(|member| member.manifest_path.clone()).collect();
    let files =
        manifests.iter().cloned().chain(["Cargo.toml", "Cargo.lock"].map(|it| root.join(it)));
    let originals: Vec<_> = files.map(|path| (fs::read(&path).ok(), path)).collect();

    let outcome = prepare(root, &manifests);
    if outcome.is_err() {
        for (original, path) in originals {
            let _ = original.map_or_else(|| fs::remove_file(&path), |text| fs::write(&path, text));
        }
    }
    outcome
}

fn prepare(root: &Utf8Path, manifests: &[Utf8PathBuf]) -> Result<Vec<String>> {
    let folder = root.join(FOLDER);
    let title = README.lines().next().unwrap_or_default();
    let is_ours =
        fs::read_to_string(folder.join("README.md")).is_ok_and(|it| it.starts_with(title));
    ensure!(is_ours || !folder.exists(), "{folder:?} exists, and this program did not write it");

    // An earlier run's guard stays, so that the project cannot be built if this run is interrupted.
    if !is_ours {
        manifests
            .iter()
            .try_for_each(|path| edit(path, |it| remove(it, &["dependencies"], GUARD)))?;
    }
    edit(&root.join("Cargo.toml"), |manifest| {
        PATCHED.into_iter().for_each(|name| remove(manifest, &["patch", "crates-io"], name))
    })?;
    let resolved = Resolved::of(root.as_std_path())?;
    let built = resolved.built()?;
    ensure!(
        built.contains(WGPU) || built.contains(CUDA),
        "the project uses no backend of cubecl that pagewell can go under; turn on burn's feature `wgpu` or `cuda`"
    );

    let new = tempfile::tempdir_in(root).context("cannot write to the project")?;
    let staged = new.path().join(FOLDER);
    write_crates(&resolved, &staged)?;
    write(&staged.join("README.md"), README)?;
    write(&staged.join("guard/Cargo.toml"), include_str!("../template/guard.toml"))?;
    write(&staged.join("guard/build.rs"), include_str!("../template/guard.rs"))?;
    write(&staged.join("guard/src/lib.rs"), "#![no_std]\n")?;
    let earlier = new.path().join("earlier");
    if is_ours {
        fs::rename(&folder, &earlier)?;
    }
    let changes = fs::rename(&staged, &folder)
        .map_err(Into::into)
        .and_then(|()| point_at_folder(root, &resolved));
    let mut changes = changes.inspect_err(|_| {
        let _ = fs::remove_dir_all(&folder);
        let _ = fs::rename(&earlier, &folder);
    })?;

    let version = resolved.package(RUNTIME)?.version.to_string();
    if !KNOWN.contains(&&*version) {
        changes.push(format!(
            "note: the edits fit cubecl {version}, but have been tested only on {}",
            KNOWN.join(" and ")
        ));
    }
    let others = ["cubecl-hip", "cubecl-metal", "cubecl-cpu"];
    let others = others.into_iter().filter(|&name| built.contains(name));
    changes.extend(
        others.map(|name| format!("note: the project also uses {name}, which keeps its own pools")),
    );
    Ok(changes)
}

/// Adds the patches and the guard to the manifests, and checks that cargo then uses them.
fn point_at_folder(root: &Utf8Path, resolved: &Resolved) -> Result<Vec<String>> {
    let mut changes = Vec::new();
    for name in resolved.patched() {
        changes.push(format!(
            "wrote {FOLDER}/{name}: version {}, edited",
            resolved.package(name)?.version
        ));
    }
    changes.push("wrote pagewell's own crates, and a README, beside them".into());
    for member in resolved.users() {
        let (manifest, guard) = (&member.manifest_path, root.join(FOLDER).join("guard"));
        let path = manifest.parent().and_then(|parent| pathdiff::diff_utf8_paths(&guard, parent));
        let path = path.context("a member is on another drive")?.as_str().replace('\\', "/");
        edit(manifest, |it| table(it.as_item_mut(), "dependencies")[GUARD] = at_path(&path))?;
        let shown = manifest.strip_prefix(root).unwrap_or(manifest);
        changes.push(format!("{shown}: added {GUARD}, which stops a build that has lost pagewell"));
    }
    edit(&root.join("Cargo.toml"), |manifest| {
        let patches = table(table(manifest.as_item_mut(), "patch"), "crates-io");
        resolved.patched().for_each(|name| patches[name] = at_path(&format!("{FOLDER}/{name}")));
        // Cargo would otherwise make the crates members of the workspace.
        if let Some(workspace) = manifest.get_mut("workspace") {
            let excluded = workspace["exclude"].or_insert(value(Array::new())).as_array_mut();
            let lacking = excluded.filter(|all| all.iter().all(|it| it.as_str() != Some(FOLDER)));
            lacking.into_iter().for_each(|all| all.push(FOLDER));
        }
    })?;
    changes.push("Cargo.toml: pointed `[patch.crates-io]` at the edited crates".into());

    let is_used = Resolved::of(root.as_std_path())?.built()?.contains("pagewell-cubecl");
    ensure!(is_used, "cargo does not use the patches; look for a `[patch]` in .cargo/config.toml");
    changes.push(format!("Cargo.lock: updated. Commit it, the manifests and {FOLDER}/"));
    Ok(changes)
}

fn edit(path: &Utf8Path, change: impl FnOnce(&mut DocumentMut)) -> Result<()> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"))?;
    let mut manifest: DocumentMut =
        text.parse().with_context(|| format!("cannot parse {path:?}"))?;
    let before = manifest.to_string();
    change(&mut manifest);
    let after = manifest.to_string();
    if after == before {
        return Ok(());
    }
    let line_end = if text.contains("\r\n") { "\r\n" } else { "\n" };
    write(path.as_std_path(), after.lines().flat_map(|line| [line, line_end]).collect::<String>())
}

/// The table `key` of `parent`, which is added if it is missing.
fn table<'a>(parent: &'a mut Item, key: &str) -> &'a mut Item {
    let mut new = Table::new();
    new.set_implicit(true);
    parent[key].or_insert(Item::Table(new))
}

/// Removes a dependency or a patch from the table at `keys`, if it points into our folder.
fn remove(manifest: &mut DocumentMut, keys: &[&str], name: &str) {
    let table =
        keys.iter().try_fold(manifest.as_table_mut() as &mut dyn TableLike, |table, key| {
            table.get_mut(key)?.as_table_like_mut()
        });
    let is_ours = |table: &&mut dyn TableLike| {
        let path = table.get(name).and_then(|entry| entry.get("path")?.as_str());
        path.is_some_and(|path| path.split('/').rev().nth(1) == Some(FOLDER))
    };
    table.filter(is_ours).into_iter().for_each(|table| _ = table.remove(name));
}
