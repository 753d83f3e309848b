//! Asks cargo what a project resolves to.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use cargo_metadata::{CargoOpt, Metadata, MetadataCommand, Package, PackageId};

/// The crates of cubecl that are edited.
pub(crate) const PATCHED: [&str; 4] = [RUNTIME, "cubecl-server", CUDA, WGPU];
pub(crate) const RUNTIME: &str = "cubecl-runtime";
pub(crate) const CUDA: &str = "cubecl-cuda";
pub(crate) const WGPU: &str = "cubecl-wgpu";

/// The packages of a project that has no patch of ours, with all its features on.
#[derive(Debug)]
pub struct Resolved(Metadata);

fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8(output.stdout)?)
}

impl Resolved {
    /// Resolves the project that `folder` lies in. Cargo downloads the packages for this machine.
    pub fn of(folder: &Path) -> Result<Self> {
        let host = output(Command::new("rustc").args(["--print", "host-tuple"]))?;
        let mut cargo = MetadataCommand::new();
        cargo.current_dir(folder).features(CargoOpt::AllFeatures);
        Ok(Self(cargo.other_options(["--filter-platform".into(), host.trim().into()]).exec()?))
    }

    /// The packages that the project really builds. Its lock file also lists some that only an
    /// unused feature would need.
    pub(crate) fn built(&self) -> Result<BTreeSet<String>> {
        let arguments = "tree --workspace --all-features --edges no-build --prefix none";
        let mut tree = Command::new(MetadataCommand::new().cargo_command().get_program());
        let tree = output(tree.args(arguments.split(' ')).current_dir(&self.0.workspace_root))?;
        Ok(tree.lines().filter_map(|line| Some(line.split_once(' ')?.0.into())).collect())
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.0.packages.iter().any(|it| *it.name == name)
    }

    /// The crates to edit. They include a backend that only an unused feature needs, so that it has
    /// pagewell as soon as that feature is turned on.
    pub fn patched(&self) -> impl Iterator<Item = &'static str> {
        PATCHED.into_iter().filter(|name| self.has(name))
    }

    /// The one package of this name.
    pub fn package(&self, name: &str) -> Result<&Package> {
        let found: Vec<_> = self.0.packages.iter().filter(|it| *it.name == name).collect();
        let [package] = found[..] else {
            let versions: Vec<_> = found.iter().map(|it| it.version.to_string()).collect();
            ensure!(!found.is_empty(), "the project does not use {name}");
            bail!("the project uses {name} in the versions {}; keep one", versions.join(" and "))
        };
        ensure!(
            package.source.as_ref().is_some_and(|source| source.is_crates_io()),
            "the project's {name} does not come from crates.io; remove its git or path dependency, or its `[patch]`"
        );
        Ok(package)
    }

    fn dependencies(&self, id: &PackageId) -> &[PackageId] {
        let mut nodes = self.0.resolve.iter().flat_map(|resolve| &resolve.nodes);
        nodes.find(|node| node.id == *id).map_or(&[], |node| &node.dependencies)
    }

    /// The major version of the wgpu that cubecl is built on.
    pub(crate) fn wgpu(&self) -> Result<u64> {
        let mut all = self.dependencies(&self.package(WGPU)?.id).iter().map(|id| &self.0[id]);
        Ok(all.find(|it| *it.name == "wgpu").context("cubecl-wgpu has no wgpu")?.version.major)
    }

    /// The members of the workspace that depend on one of the backends, directly or not.
    pub(crate) fn users(&self) -> Vec<&Package> {
        let is_user = |member: &&Package| {
            let (mut seen, mut next) = (BTreeSet::new(), vec![&member.id]);
            while let Some(id) = next.pop() {
                next.extend(self.dependencies(id).iter().filter(|id| seen.insert(*id)));
            }
            seen.iter().any(|id| [CUDA, WGPU].contains(&&**self.0[id].name))
        };
        self.0.workspace_packages().into_iter().filter(is_user).collect()
    }
}
