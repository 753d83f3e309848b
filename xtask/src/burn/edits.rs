//! Fetches cubecl's packages, and applies `cubecl.edits` to them. That file explains its format.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use crate::shell::{Run, cargo, command};

pub struct Package<'a> {
    pub name: &'a str,
    version: &'a str,
    sha256: &'a str,
    edits: Vec<Edit<'a>>,
}

struct Edit<'a> {
    file: &'a str,
    /// The lines that go, counting from zero.
    old: std::ops::Range<usize>,
    new: Vec<&'a str>,
}

pub fn parse(text: &str) -> Result<Vec<Package<'_>>> {
    let mut packages: Vec<Package<'_>> = Vec::new();
    for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let edits = packages.last_mut().map(|package| &mut package.edits);
        match (line.strip_prefix("    "), &line.split(' ').collect::<Vec<_>>()[..], edits) {
            (Some(new), _, Some(edits)) => {
                edits.last_mut().context("a line comes before any edit")?.new.push(new)
            }
            (_, &["crate", name, version, sha256], _) => {
                packages.push(Package { name, version, sha256, edits: Vec::new() })
            }
            (_, &["after", file, at], Some(edits)) => {
                edits.push(Edit { file, old: at.parse()?..at.parse()?, new: Vec::new() })
            }
            (_, &["replace", file, first, last], Some(edits)) => edits.push(Edit {
                file,
                old: first.parse::<usize>()? - 1..last.parse()?,
                new: Vec::new(),
            }),
            _ => bail!("{line:?} is not an edit"),
        }
    }
    Ok(packages)
}

impl Package<'_> {
    /// Its folder in `parent`.
    pub fn folder(&self, parent: &Path) -> PathBuf {
        parent.join(format!("{}-{}", self.name, self.version))
    }

    /// Unpacks it as it was published, over what an earlier run left. Cargo fetches it, from whatever
    /// registry mirror is set up.
    pub fn unpack(&self, parent: &Path) -> Result<()> {
        let Self { name, version, .. } = self;
        cargo(&format!("info -q --registry crates-io {name}@{version}")).read()?;
        let home = std::env::var_os("CARGO_HOME").map(PathBuf::from);
        let home = home
            .or_else(|| Some(std::env::home_dir()?.join(".cargo")))
            .context("cargo has no home")?;
        let mut copies = (fs::read_dir(home.join("registry/cache"))?.flatten())
            .map(|registry| registry.path().join(format!("{name}-{version}.crate")));
        let is_pinned = |path: &PathBuf| {
            fs::read(path).is_ok_and(|bytes| format!("{:x}", Sha256::digest(bytes)) == self.sha256)
        };
        let archive = copies
            .find(is_pinned)
            .with_context(|| format!("{name} {version} does not have the pinned hash"))?;
        fs::create_dir_all(parent)?;
        command("tar", "-xzf").arg(archive).arg("-C").arg(parent).run()
    }

    /// `ours` is the folder of `pagewell-cubecl`.
    pub fn apply(&self, parent: &Path, ours: &Path) -> Result<()> {
        let mut edits: Vec<_> = self.edits.iter().collect();
        // From the end, so that each leaves the numbers of the next as they were.
        edits.sort_by_key(|edit| std::cmp::Reverse(edit.old.start));
        // A file keeps the date of the edits, so that cargo builds it again only when they change.
        let date = fs::metadata(ours.join("cubecl.edits"))?.modified()?;
        for edit in edits {
            let path = self.folder(parent).join(edit.file);
            let text = fs::read_to_string(&path)?;
            let mut lines: Vec<String> = text.lines().map(String::from).collect();
            ensure!(edit.old.end <= lines.len(), "{} is shorter than an edit of it", edit.file);
            lines.splice(
                edit.old.clone(),
                edit.new.iter().map(|line| line.replace("CHECKOUT", &quoted(ours))),
            );
            fs::write(&path, lines.join("\n") + "\n")?;
            fs::File::options().write(true).open(path)?.set_modified(date)?;
        }
        Ok(())
    }
}

/// A path as a TOML string, which a JSON string is too.
pub fn quoted(path: &Path) -> String {
    serde_json::Value::from(path.to_string_lossy()).to_string()
}

#[test]
fn edits_are_numbered_as_in_the_package() {
    let folder = tempfile::tempdir().unwrap();
    let ours = folder.path().join("a \"b\"");
    let edits = "# why\ncrate c 1 0\nafter f 1\n    new\n      deeper\n\nreplace f 3 4\n    path = CHECKOUT\n";
    for (path, text) in
        [(ours.join("cubecl.edits"), edits), (folder.path().join("c-1/f"), "1\n2\n3\n4\n5\n")]
    {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    parse(edits).unwrap()[0].apply(folder.path(), &ours).unwrap();
    let path = format!("\"{}/a \\\"b\\\"\"", folder.path().display());
    assert_eq!(
        fs::read_to_string(folder.path().join("c-1/f")).unwrap(),
        format!("1\nnew\n  deeper\n2\npath = {path}\n5\n")
    );
    assert!(parse("after f 1\n").is_err());
}
