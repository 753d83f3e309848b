//! Reads pagewell's own CSV.

use pagewell::{Lifetime, MemoryKind};

use super::builder::{Builder, Id};
use super::names::Names;
use super::rows::{Column, Row, Rows};
use super::{TraceError, number};
use crate::trace::{Details, Event, Trace};
use crate::warning::Warning;

pub(super) const NAMES: Names<8> = Names {
    all: ["op", "id", "bytes", "stream", "label", "kind", "align", "lifetime"],
    required: 3,
    aliases: &[],
};

const LIFETIMES: [Lifetime; 2] = [Lifetime::Transient, Lifetime::Persistent];

#[derive(Clone, Copy)]
enum Op {
    Alloc,
    Use,
    Free,
    Mark(Event),
}

fn parse_op(text: &[u8]) -> Result<Op, &'static str> {
    const OPS: [(&[u8], Op); 5] = [
        (b"alloc", Op::Alloc),
        (b"free", Op::Free),
        (b"use", Op::Use),
        (b"step", Op::Mark(Event::Step)),
        (b"trim", Op::Mark(Event::Trim)),
    ];
    let known = OPS.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    known.map(|(_, op)| *op).ok_or("is not alloc, use, free, step or trim")
}

fn parse_lifetime(text: &[u8]) -> Result<Lifetime, &'static str> {
    let known = |lifetime: &Lifetime| lifetime.name().as_bytes().eq_ignore_ascii_case(text);
    LIFETIMES.into_iter().find(known).ok_or("is not transient or persistent")
}

fn parse_kind(text: &[u8]) -> Result<MemoryKind, &'static str> {
    number::whole(text)?.try_into().map(MemoryKind::new).map_err(|_| "does not fit in 32 bits")
}

pub(super) fn read(rows: &mut Rows<'_>, columns: [Column; 8]) -> Result<Trace, TraceError> {
    let [op, id, bytes, stream, label, kind, align, lifetime] = columns;
    let (mut builder, mut unfinished) = (Builder::new(id.name), None);
    rows.for_each(|row| match row.required(op, parse_op)? {
        Op::Alloc if !row.terminated && is_cut_lifetime(row.text(lifetime)) => {
            unfinished = Some(Warning::unfinished(row.line));
            Ok(())
        }
        Op::Alloc => {
            let details = Details {
                label: read_label(row, label),
                kind: row.optional(kind, parse_kind)?.unwrap_or_default(),
                align: row.optional(align, number::alignment)?.unwrap_or(1),
                lifetime: row.optional(lifetime, parse_lifetime)?.unwrap_or_default(),
            };
            let details = builder.details(details)?;
            builder.alloc(
                row.required(id, Id::parse)?,
                row.required(bytes, number::size)?,
                row.optional(stream, number::whole)?.unwrap_or(0),
                details,
            )
        }
        Op::Use => {
            builder.use_on(&row.required(id, Id::parse)?, row.required(stream, number::whole)?)
        }
        Op::Free => builder.free(&row.required(id, Id::parse)?),
        Op::Mark(event) => builder.push(event),
    })?;
    let mut trace = builder.finish();
    trace.warnings.extend(unfinished);
    Ok(trace)
}

/// Whether `text` is the truncated name of a lifetime. The lifetime is a recording's last column,
/// so a row that was cut off there still has all its cells.
fn is_cut_lifetime(text: &[u8]) -> bool {
    let names = LIFETIMES.map(|lifetime| lifetime.name().as_bytes());
    !text.is_empty() && names.iter().any(|name| name.starts_with(text) && *name != text)
}

fn read_label(row: &Row, column: Column) -> Option<String> {
    // Each line has been checked as UTF-8, so this can drop only a character that the end of the
    // file has truncated.
    let mut label = String::from(row.exact(column).utf8_chunks().next()?.valid());
    if label.strip_prefix('\'').is_some_and(needs_guard) {
        label.remove(0);
    }
    Some(label)
}

/// Whether a spreadsheet would run `label` as a formula, or a reader would trim it. Such a label is
/// written with an apostrophe in front.
pub(super) fn needs_guard(label: &str) -> bool {
    label.starts_with(|c: char| "=+-@'".contains(c) || c.is_whitespace())
}
