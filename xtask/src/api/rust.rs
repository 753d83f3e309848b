//! The API of a Rust crate.

use std::fs;

use anyhow::Result;
use serde_json::Value;

use super::Listing;
use crate::shell::{Run, cargo, target};

/// The items and features of a crate, and the methods that each of its traits requires.
pub fn listing(library: &str) -> Result<Listing> {
    // Only this crate may use unstable options, so that its dependencies are not built again.
    let name = library.replace('-', "_");
    let flags = "-Z unstable-options --output-format json --cap-lints allow";
    cargo(&format!("rustdoc -q --lib -p {library} -- {flags}"))
        .env("RUSTC_BOOTSTRAP", &name)
        .run()?;
    let json = target().join(format!("doc/{name}.json"));
    let api = public_api::Builder::from_rustdoc_json(&json).omit_blanket_impls(true).build()?;
    // Of the auto traits, only these two are promised. Gaining one is no break.
    let promised = |item: &String| {
        !["Freeze", "Unpin", "UnwindSafe", "StructuralPartialEq"]
            .iter()
            .any(|name| item.contains(name))
            && !item.contains(" !core::")
    };
    let items = api.items().map(|item| without_modules(&item.to_string(), &name)).filter(promised);
    let required = required_methods(&serde_json::from_slice(&fs::read(json)?)?);
    Ok(items.chain(required).chain(features(library)?).collect())
}

/// Rustdoc names another crate's types by the private modules that define them, which may move.
fn without_modules(item: &str, own: &str) -> String {
    let is_in_path = |c: char| c.is_alphanumeric() || "_:".contains(c);
    let shorten = |word: &str| {
        let parts: Vec<&str> = word.split("::").collect();
        match parts.iter().position(|part| part.starts_with(char::is_uppercase)) {
            Some(at) if at > 1 && parts[0] != own => {
                format!("{}::{}", parts[0], parts[at..].join("::"))
            }
            _ => word.to_string(),
        }
    };
    item.split_inclusive(|c| !is_in_path(c)).map(shorten).collect()
}

/// One line for each trait, so that a method which becomes required is a break.
fn required_methods(rustdoc: &Value) -> Vec<String> {
    let index = &rustdoc["index"];
    let line = |item: &Value| {
        let members =
            item["inner"]["trait"]["items"].as_array().filter(|_| item["crate_id"] == 0)?;
        let mut names: Vec<&str> = (members.iter().map(|id| &index[id.to_string()]))
            .filter(|member| member["inner"]["function"]["has_body"] != true)
            .filter_map(|member| member["name"].as_str())
            .collect();
        names.sort_unstable();
        Some(format!("trait {} requires: {}", item["name"].as_str()?, names.join(", ")))
    };
    index.as_object().into_iter().flat_map(|items| items.values()).filter_map(line).collect()
}

fn features(library: &str) -> Result<Vec<String>> {
    let metadata: Value =
        serde_json::from_str(&cargo("metadata --no-deps --format-version 1").read()?)?;
    let packages = metadata["packages"].as_array().into_iter().flatten();
    let features = packages
        .filter(|package| package["name"] == library)
        .filter_map(|package| package["features"].as_object());
    Ok(features
        .flat_map(|features| features.keys())
        .map(|name| format!("feature {name}"))
        .collect())
}
