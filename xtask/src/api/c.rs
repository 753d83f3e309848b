//! The API of the C library.

use std::fs;

use anyhow::Result;

use super::Listing;
use crate::header::HEADER;
use crate::shell::root;

/// The declarations of the C header, and each field of its structs with its position.
pub fn listing() -> Result<Listing> {
    let header = fs::read_to_string(root().join(HEADER))?;
    let code: String = header
        .split("/*")
        .map(|part| part.split_once("*/").map_or(part, |(_, code)| code))
        .collect();
    let (directives, rest): (Vec<_>, Vec<_>) = code
        .lines()
        .filter(|line| !line.contains("extern \"C\""))
        .partition(|line| line.starts_with('#'));
    let mut listing: Listing = directives
        .iter()
        .filter(|line| line.starts_with("#define"))
        .map(ToString::to_string)
        .collect();
    let (mut owner, mut position) = (None, 0);
    for piece in rest.join(" ").split_inclusive([';', '{']) {
        let words: Vec<&str> = piece[..piece.len() - 1].split_whitespace().collect();
        let declaration = words.join(" ");
        if piece.ends_with('{') {
            (owner, position) = (words.last().map(ToString::to_string), 0);
        } else if declaration.starts_with('}') {
            owner = None;
        } else if let Some(owner) = &owner {
            position += 1;
            listing.insert(format!("{owner}, field {position:02}: {declaration}"));
        } else if !declaration.is_empty() {
            listing.insert(declaration);
        }
    }
    Ok(listing)
}
