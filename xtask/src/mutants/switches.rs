//! Writes many mutants into one source file, each behind a switch that is read at run time.

use std::ops::Range;

use anyhow::{Context, Result};
use serde_json::Value;
use syn::spanned::Spanned;
use syn::visit::{self, Visit};

/// What the crate's root needs. `MUTANT` holds the number of the one that is on.
pub const SWITCH: &str = r#"
fn mutant(number: usize) -> bool {
    static ON: std::sync::OnceLock<Option<usize>> = std::sync::OnceLock::new();
    *ON.get_or_init(|| std::env::var("MUTANT").ok()?.parse().ok()) == Some(number)
}
"#;

/// Text to put before and after a range of the source.
pub struct Switch {
    pub number: usize,
    range: Range<usize>,
    before: String,
    after: &'static str,
}

/// Where a switch lies in the rewritten file: the text before its range, and all of it.
pub struct Placed {
    pub number: usize,
    pub mutation: Range<usize>,
    pub whole: Range<usize>,
}

/// The parts of a file that a switch can go round.
#[derive(Default)]
pub struct Source {
    text: String,
    /// Binary, unary and struct expressions.
    expressions: Vec<Range<usize>>,
    patterns: Vec<Range<usize>>,
}

impl Visit<'_> for Source {
    fn visit_expr(&mut self, expr: &syn::Expr) {
        if matches!(expr, syn::Expr::Binary(_) | syn::Expr::Unary(_) | syn::Expr::Struct(_)) {
            self.expressions.push(expr.span().byte_range());
        }
        visit::visit_expr(self, expr);
    }

    fn visit_arm(&mut self, arm: &syn::Arm) {
        self.patterns.push(arm.pat.span().byte_range());
        visit::visit_arm(self, arm);
    }
}

impl Source {
    pub fn parse(text: String) -> Result<Self> {
        let (file, mut source) = (syn::parse_file(&text)?, Self { text, ..Self::default() });
        source.visit_file(&file);
        Ok(source)
    }

    fn offset(&self, place: &Value) -> Option<usize> {
        let (line, column) = (place["line"].as_u64()? as usize, place["column"].as_u64()? as usize);
        let start: usize = self.text.split_inclusive('\n').take(line - 1).map(str::len).sum();
        Some(start + self.text[start..].char_indices().nth(column - 1)?.0)
    }

    /// The switch for a mutant as cargo-mutants lists it.
    pub fn switch(&self, number: usize, mutant: &Value) -> Result<Switch> {
        let switch = || {
            let span =
                self.offset(&mutant["span"]["start"])?..self.offset(&mutant["span"]["end"])?;
            let (replacement, on) =
                (mutant["replacement"].as_str()?, format!("crate::mutant({number})"));
            let either = |range: Range<usize>| {
                let (left, right) =
                    (&self.text[range.start..span.start], &self.text[span.end..range.end]);
                (range, format!("(if {on} {{ {left} {replacement} {right} }} else {{ "), " })")
            };
            let (range, before, after) = match mutant["genre"].as_str()? {
                "FnValue" => (span, format!("if {on} {{ return {replacement}; }} "), ""),
                "MatchArmGuard" => either(span.clone()),
                "MatchArm" => {
                    let end = self
                        .patterns
                        .iter()
                        .find(|it| it.start >= span.start && it.end <= span.end)?
                        .end;
                    (end..span.end, format!(" if !{on} "), "")
                }
                _ => {
                    let around = self
                        .expressions
                        .iter()
                        .filter(|it| it.start <= span.start && span.end < it.end);
                    either(around.min_by_key(|it| it.len())?.clone())
                }
            };
            Some(Switch { number, range, before, after })
        };
        switch().with_context(|| format!("cannot place {}", mutant["name"]))
    }

    pub fn rewrite(&self, switches: &[Switch]) -> (String, Vec<Placed>) {
        let mut switches: Vec<&Switch> = switches.iter().collect();
        // The outer of two comes first, and an early return before an expression that is all of a body.
        switches.sort_by_key(|it| (it.range.start, usize::MAX - it.range.end, it.after));
        let (mut text, mut placed) = (String::new(), Vec::new());
        self.write(
            0..self.text.len(),
            &mut switches.into_iter().peekable(),
            &mut text,
            &mut placed,
        );
        (text, placed)
    }

    fn write<'a>(
        &self,
        mut range: Range<usize>,
        switches: &mut std::iter::Peekable<impl Iterator<Item = &'a Switch>>,
        text: &mut String,
        placed: &mut Vec<Placed>,
    ) {
        while let Some(switch) = switches.next_if(|it| it.range.start < range.end) {
            *text += &self.text[range.start..switch.range.start];
            let mutation = text.len()..text.len() + switch.before.len();
            *text += &switch.before;
            self.write(switch.range.clone(), switches, text, placed);
            *text += switch.after;
            placed.push(Placed {
                number: switch.number,
                whole: mutation.start..text.len(),
                mutation,
            });
            range.start = switch.range.end;
        }
        *text += &self.text[range];
    }
}
