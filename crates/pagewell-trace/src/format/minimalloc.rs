//! Reads a table of lifetimes, as minimalloc has them. A buffer lives from `lower` up to but not
//! including `upper`, or up to and including `end`.

use super::builder::{Builder, Id};
use super::names::Names;
use super::rows::{Column, Rows};
use super::{TraceError, limits, number};
use crate::trace::{Details, Trace};

const INCLUSIVE: &str = "end";

pub(super) const NAMES: Names<5> = Names {
    all: ["id", "lower", "upper", "size", "alignment"],
    required: 4,
    aliases: &[
        ("id", "buffer"),
        ("id", "buffer_id"),
        ("lower", "begin"),
        ("lower", "start"),
        ("upper", INCLUSIVE),
    ],
};

struct Buffer {
    id: Id,
    bytes: u64,
    align: u64,
    line: u64,
}

/// The order in which events with the same time take effect.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Edge {
    Upper,
    Start,
    InclusiveEnd,
}

fn parse_time(text: &[u8]) -> Result<i64, &'static str> {
    number::signed(text)?.try_into().map_err(|_| "does not fit in 64 bits")
}

pub(super) fn read(rows: &mut Rows<'_>, columns: [Column; 5]) -> Result<Trace, TraceError> {
    let [id, lower, upper, size, alignment] = columns;
    let mut builder = Builder::new(id.name);
    let (mut buffers, mut edges) = (Vec::new(), Vec::new());
    let closing = if upper.name == INCLUSIVE { Edge::InclusiveEnd } else { Edge::Upper };
    rows.for_each(|row| {
        let (start, end) = (row.required(lower, parse_time)?, row.required(upper, parse_time)?);
        let buffer = Buffer {
            id: row.required(id, Id::parse)?,
            bytes: row.required(size, number::size)?,
            align: row.optional(alignment, number::alignment)?.unwrap_or(1),
            line: row.line,
        };
        if end < start {
            let cause = format!("the buffer ends at {end}, before it starts at {start}");
            return Err(TraceError::invalid(cause).key(upper.name));
        }
        if edges.len() >= limits::EVENTS {
            return Err(TraceError::limit("a trace may have at most 250 million events"));
        }
        if end == start && closing == Edge::Upper {
            builder.warn(Some(row.line), "buffers that end when they start are left out");
        } else {
            let index = buffers.len() as u32;
            edges.extend([(start, Edge::Start, index), (end, closing, index)]);
            buffers.push(buffer);
        }
        Ok(())
    })?;
    refuse_totals(&buffers).map_err(|error| error.key(id.name))?;
    edges.sort_unstable();
    for (_, edge, index) in edges {
        let Buffer { ref id, bytes, align, line } = buffers[index as usize];
        match edge {
            Edge::Start => builder
                .details(Details { align, ..Details::default() })
                .and_then(|details| builder.alloc(id.clone(), bytes, 0, details)),
            Edge::Upper | Edge::InclusiveEnd => builder.free(id),
        }
        .map_err(|error| error.at(line))?;
    }
    Ok(builder.finish())
}

/// Refuses a last row that is a spreadsheet's total. It looks like a buffer, and would double the
/// peak.
fn refuse_totals(buffers: &[Buffer]) -> Result<(), TraceError> {
    let Some((Buffer { id: Id::Text(name), bytes, line, .. }, others)) = buffers.split_last()
    else {
        return Ok(());
    };
    let name = name.to_ascii_lowercase();
    let sum: u128 = others.iter().map(|buffer| u128::from(buffer.bytes)).sum();
    if (name.starts_with(b"total") || name.starts_with(b"sum")) && sum == u128::from(*bytes) {
        return Err(
            TraceError::invalid("this is a row of totals, not a buffer; remove it").at(*line)
        );
    }
    Ok(())
}
