//! Finds items and code in a Rust file, whatever its spacing and comments.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use proc_macro2::{Delimiter, TokenStream, TokenTree};
use quote::ToTokens;
use syn::{ImplItem, Item, Type};

/// A token, and the bytes of the file that it covers.
type Token = (String, Range<usize>);

/// The tokens of an item, from its first attribute to its end.
#[derive(Debug)]
pub(crate) struct Found(Vec<Token>);

fn flatten(stream: TokenStream, tokens: &mut Vec<Token>) {
    for tree in stream {
        let TokenTree::Group(group) = tree else {
            tokens.push((tree.to_string(), tree.span().byte_range()));
            continue;
        };
        let [open, close] = match group.delimiter() {
            Delimiter::Parenthesis => ["(", ")"],
            Delimiter::Brace => ["{", "}"],
            Delimiter::Bracket => ["[", "]"],
            Delimiter::None => ["", ""],
        };
        tokens.push((open.into(), group.span_open().byte_range()));
        flatten(group.stream(), tokens);
        tokens.push((close.into(), group.span_close().byte_range()));
    }
}

fn is_named(ty: &Type, name: &str) -> bool {
    matches!(ty, Type::Path(ty) if ty.path.segments.last().is_some_and(|it| it.ident == name))
}

/// The code of every item in `item` that `name` stands for.
fn matches(item: &Item, name: &str) -> Vec<TokenStream> {
    match (item, name.split_once("::")) {
        (Item::Impl(block), Some((owner, method))) if is_named(&block.self_ty, owner) => {
            let is_it = |it: &&ImplItem| matches!(it, ImplItem::Fn(it) if it.sig.ident == method);
            block.items.iter().filter(is_it).map(ToTokens::to_token_stream).collect()
        }
        (Item::Struct(it), None) if it.ident == name => vec![it.to_token_stream()],
        (Item::Fn(it), None) if it.sig.ident == name => vec![it.to_token_stream()],
        (Item::Use(it), None) if name == "use" => vec![it.to_token_stream()],
        _ => Vec::new(),
    }
}

impl Found {
    /// Finds a struct, a function, a `Type::method`, or with `use` all the imports together.
    pub(crate) fn item(text: &str, name: &str) -> Result<Self> {
        let file: syn::File = syn::parse_str(text).context("the file cannot be parsed")?;
        let found: Vec<_> = file.items.iter().flat_map(|item| matches(item, name)).collect();
        ensure!(!found.is_empty(), "there is no such item");
        ensure!(found.len() == 1 || name == "use", "there are {} such items", found.len());
        let mut tokens = Vec::new();
        found.into_iter().for_each(|item| flatten(item, &mut tokens));
        Ok(Self(tokens))
    }

    /// Where the item ends.
    pub(crate) fn end(&self) -> usize {
        self.0.last().map_or(0, |(_, bytes)| bytes.end)
    }

    /// The bytes between the braces that end the item: a function's body, or a struct's fields.
    pub(crate) fn body(&self) -> Result<Range<usize>> {
        let mut depth = 0;
        let is_opening = |(token, _): &&Token| {
            depth += i32::from(token == "}") - i32::from(token == "{");
            depth == 0
        };
        let opening = self.0.iter().rev().find(is_opening).filter(|(token, _)| token == "{");
        Ok(opening.context("it has no body in braces")?.1.end..self.end() - 1)
    }

    /// The bytes of `code`, which must occur once in the item. `A ... B` stands for all from `A` to
    /// the first `B` after it.
    pub(crate) fn code(&self, code: &str) -> Result<Range<usize>> {
        let (first, last) = code.split_once(" ... ").map_or((code, None), |(a, b)| (a, Some(b)));
        let start = match &self.occurrences(first).collect::<Vec<_>>()[..] {
            [only] => only.clone(),
            [] => bail!("it does not contain `{first}`"),
            several => bail!("it contains `{first}` {} times", several.len()),
        };
        let Some(last) = last else { return Ok(start) };
        let end = self.occurrences(last).find(|bytes| bytes.start >= start.end);
        Ok(start.start..end.with_context(|| format!("no `{last}` follows `{first}`"))?.end)
    }

    /// Each run of whole tokens that spells `code`, apart from spaces.
    fn occurrences(&self, code: &str) -> impl Iterator<Item = Range<usize>> {
        let wanted: String = code.split_whitespace().collect();
        (0..self.0.len()).filter_map(move |at| {
            let mut rest = wanted.as_str();
            for (token, bytes) in &self.0[at..] {
                rest = rest.strip_prefix(token)?;
                if rest.is_empty() {
                    return Some(self.0[at].1.start..bytes.end);
                }
            }
            None
        })
    }
}
