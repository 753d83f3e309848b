//! Puts a project that uses burn on pagewell, by patching the cubecl that it resolves to.
//!
//! Each file uses only the files that are listed below it.
//!
//! ```text
//! project   changes a project's manifests, and undoes that on failure
//! folder    writes the patched crates and pagewell's own
//! resolved  asks cargo what a project resolves to
//! edits     reads `cubecl.edits`, and applies an edit
//! source    finds items and code in a Rust file
//! carried   the files of the checkout that this program carries
//! ```

mod carried;
mod edits;
mod folder;
mod project;
mod resolved;
mod source;

pub use folder::{copy_crate, write_crates};
pub use project::install;
pub use resolved::Resolved;
