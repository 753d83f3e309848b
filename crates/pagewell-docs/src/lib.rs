//! Makes a doctest of each Rust snippet in the README and docs/, and tests their TOML and links.

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {
        $(
            #[cfg(doctest)]
            #[doc = include_str!(concat!("../../../", $path))]
            mod $name {}
        )*

        #[cfg(test)]
        const PAGES: &[(&str, &str)] = &[$(($path, include_str!(concat!("../../../", $path)))),*];
    };
}

pages! {
    readme: "README.md",
    architecture: "docs/architecture.md",
    benchmarks: "docs/benchmarks.md",
    checking: "docs/checking.md",
    cli: "docs/cli.md",
    configuration: "docs/configuration.md",
    extending: "docs/extending.md",
    formats: "docs/formats.md",
    frameworks: "docs/frameworks.md",
    migrating: "docs/migrating.md",
    python: "docs/python.md",
    runtimes: "docs/runtimes.md",
    servers: "docs/servers.md",
    strategies: "docs/strategies.md",
    testing: "docs/testing.md",
    wgpu: "docs/wgpu.md",
}

#[cfg(test)]
mod tests {
    use std::path::{Path, PathBuf};

    use pagewell::storage::SimStorage;
    use pagewell::{MemoryConfiguration, MemoryManagement};

    use super::PAGES;

    fn in_checkout(path: &str) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
    }

    /// The parts of every page between `start` and the next `end`.
    fn between(start: &'static str, end: &'static str) -> Vec<(&'static str, &'static str)> {
        let parts = |&(path, text): &(&'static str, &'static str)| {
            text.split(start).skip(1).filter_map(move |rest| Some((path, rest.split_once(end)?.0)))
        };
        let found: Vec<_> = PAGES.iter().flat_map(parts).collect();
        assert!(!found.is_empty(), "no page has {start:?}");
        found
    }

    #[test]
    fn every_page_is_listed_here_and_in_the_readme() {
        let names = std::fs::read_dir(in_checkout("docs"))
            .unwrap()
            .map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
        for page in names.filter(|name| name.ends_with(".md")) {
            assert!(
                PAGES.iter().any(|(path, _)| *path == page) && PAGES[0].1.contains(&page),
                "{page}"
            );
        }
    }

    #[test]
    fn every_toml_snippet_makes_a_manager() {
        for (path, toml) in between("```toml\n", "```") {
            let config = MemoryConfiguration::from_toml(toml)
                .unwrap_or_else(|error| panic!("{path}: {error}"));
            MemoryManagement::new(SimStorage::new(), config)
                .unwrap_or_else(|error| panic!("{path}: {error}"));
        }
    }

    #[test]
    fn every_link_leads_to_a_file() {
        for (path, link) in between("](", ")").into_iter().filter(|(_, link)| !link.contains("://"))
        {
            let target = in_checkout(path).with_file_name(link.split('#').next().unwrap());
            assert!(target.exists(), "{path}: {link}");
        }
    }

    #[test]
    fn the_sample_error_is_what_the_manager_says() {
        let memory =
            MemoryManagement::new(SimStorage::new(), MemoryConfiguration::new().limit(64 << 20))
                .unwrap();
        let _weights =
            memory.reserve_with(pagewell::Request::new(40 << 20).label("weights")).unwrap();
        let error = memory.reserve(40 << 20).unwrap_err().to_string();
        assert!(between("```text\n", "\n```").contains(&("docs/runtimes.md", &error)), "{error}");
    }
}
