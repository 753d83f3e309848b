//! Splits text into rows and cells.
//!
//! The `csv` crate cannot bound a row, report a quote that is never closed or allow spaces before
//! a quote, and all three matter here.

use std::io::{BufRead, BufReader};
use std::ops::Range;

use super::error::shown;
use super::source::Source;
use super::{TraceError, TraceErrorKind, limits};
use crate::warning::Warning;

/// A column that a format knows, and its position if the header has it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Column {
    pub(super) name: &'static str,
    pub(super) at: Option<usize>,
}

/// The cells of one row.
#[derive(Debug, Default)]
pub(super) struct Row {
    /// The line that it starts on.
    pub(super) line: u64,
    /// False for the last row of a file that ends with no line break.
    pub(super) terminated: bool,
    text: Vec<u8>,
    cells: Vec<Range<usize>>,
    /// Where the open cell starts in `text`.
    start: usize,
    in_quotes: bool,
}

impl Row {
    pub(super) fn clear(&mut self) {
        self.text.clear();
        self.cells.clear();
        (self.start, self.in_quotes) = (0, false);
    }

    /// Adds the cells of a line. If that ends inside quotes, the next line goes on with the cell.
    pub(super) fn split(&mut self, mut line: &[u8], delimiter: u8) -> Result<(), TraceError> {
        loop {
            if self.in_quotes {
                let Some(rest) = self.take_quoted(line) else { return Ok(()) };
                line = rest;
            }
            let end = line.iter().position(|&byte| byte == delimiter).unwrap_or(line.len());
            let bare = trim(&line[..end]);
            match (self.in_quotes, bare) {
                (true, [_, ..]) => {
                    return Err(TraceError::invalid(format_args!(
                        "{} follows a closing quote; inside quotes, write a quote twice",
                        shown(bare)
                    )));
                }
                (false, [b'"', ..]) => {
                    line = &line[line.iter().take_while(|&&byte| byte != b'"').count() + 1..];
                    self.in_quotes = true;
                    continue;
                }
                _ => self.text.extend_from_slice(bare),
            }
            self.cells.push(self.start..self.text.len());
            (self.start, self.in_quotes) = (self.text.len(), false);
            let Some(rest) = line.get(end + 1..) else { return Ok(()) };
            line = rest;
        }
    }

    /// Takes text up to the closing quote, and returns what follows it, if there is one.
    fn take_quoted<'a>(&mut self, mut line: &'a [u8]) -> Option<&'a [u8]> {
        while let Some(quote) = line.iter().position(|&byte| byte == b'"') {
            let doubled = line.get(quote + 1) == Some(&b'"');
            self.text.extend_from_slice(&line[..quote + usize::from(doubled)]);
            if !doubled {
                return Some(&line[quote + 1..]);
            }
            line = &line[quote + 2..];
        }
        self.text.extend_from_slice(line);
        None
    }

    pub(super) fn cells(&self) -> impl Iterator<Item = &[u8]> {
        self.cells.iter().map(|cell| trim(&self.text[cell.clone()]))
    }

    /// A cell with any spaces that its quotes hold; empty if the row has none in this column.
    pub(super) fn exact(&self, column: Column) -> &[u8] {
        column.at.and_then(|at| self.cells.get(at)).map_or(&[], |cell| &self.text[cell.clone()])
    }

    pub(super) fn text(&self, column: Column) -> &[u8] {
        trim(self.exact(column))
    }

    /// Reads a cell, unless it is empty.
    pub(super) fn optional<T>(
        &self,
        column: Column,
        parse: impl FnOnce(&[u8]) -> Result<T, &'static str>,
    ) -> Result<Option<T>, TraceError> {
        let text = self.text(column);
        if text.is_empty() {
            return Ok(None);
        }
        parse(text).map(Some).map_err(|why| {
            TraceError::invalid(format_args!("{} {why}", shown(text))).key(column.name)
        })
    }

    pub(super) fn required<T>(
        &self,
        column: Column,
        parse: impl FnOnce(&[u8]) -> Result<T, &'static str>,
    ) -> Result<T, TraceError> {
        self.optional(column, parse)?
            .ok_or_else(|| TraceError::invalid("the value is missing").key(column.name))
    }
}

/// Takes off white space, no-break spaces and the byte-order mark of a file that was appended.
fn trim(mut text: &[u8]) -> &[u8] {
    loop {
        text = match text.trim_ascii() {
            [0xc2, 0xa0, rest @ ..] | [rest @ .., 0xc2, 0xa0] | [0xef, 0xbb, 0xbf, rest @ ..] => {
                rest
            }
            trimmed => return trimmed,
        };
    }
}

/// The lines of a text, and after its header the rows.
pub(super) struct Rows<'a> {
    input: BufReader<Source<'a>>,
    /// The last line read, with its line break.
    pub(super) line: Vec<u8>,
    /// Its number.
    pub(super) number: u64,
    pub(super) delimiter: u8,
    pub(super) header: Row,
    /// Whether a row has left its last cells out, which shows that the file was typed.
    ragged: bool,
    pub(super) warning: Option<Warning>,
}

impl<'a> Rows<'a> {
    pub(super) fn new(text: Source<'a>) -> Self {
        Self {
            input: BufReader::with_capacity(64 << 10, text),
            line: Vec::new(),
            number: 0,
            delimiter: b',',
            header: Row::default(),
            ragged: false,
            warning: None,
        }
    }

    /// Reads up to LF, CRLF or CR. Returns false at the end.
    pub(super) fn next_line(&mut self) -> Result<bool, TraceError> {
        self.line.clear();
        self.number += 1;
        loop {
            let ahead =
                self.input.fill_buf().map_err(|error| TraceError::from(error).at(self.number))?;
            let len = match self.line.last() {
                Some(b'\r') => usize::from(ahead.first() == Some(&b'\n')),
                _ => (ahead.iter().position(|byte| matches!(byte, b'\n' | b'\r')))
                    .map_or(ahead.len(), |at| at + 1),
            };
            self.line.extend_from_slice(&ahead[..len]);
            self.input.consume(len);
            if self.line.len() > limits::ROW_BYTES {
                return Err(TraceError::limit("a line may have at most 1 MiB").at(self.number));
            }
            if len == 0 || self.line.ends_with(b"\n") {
                return Ok(!self.line.is_empty());
            }
        }
    }

    /// Calls `visit` with each row that holds data, and adds the line to its errors.
    pub(super) fn for_each(
        &mut self,
        mut visit: impl FnMut(&Row) -> Result<(), TraceError>,
    ) -> Result<(), TraceError> {
        let mut row = Row::default();
        while self.next_line()? {
            if self.is_comment() {
                continue;
            }
            row.line = self.number;
            let visited = self.gather(&mut row).and_then(|()| match self.holds_data(&row)? {
                true => visit(&row),
                false => Ok(()),
            });
            visited.map_err(|error| error.at(row.line))?;
        }
        Ok(())
    }

    /// A first cell may start with `#` too, so a line with a cell for each column is data.
    fn is_comment(&self) -> bool {
        match self.line[..] {
            [b'#', b' ', ..] | [b'`', b'`', b'`', ..] => true,
            [b'#', ..] => !self.fills_a_row(&self.line),
            _ => false,
        }
    }

    fn fills_a_row(&self, line: &[u8]) -> bool {
        line.split(|&byte| byte == self.delimiter).count() >= self.header.cells.len()
    }

    /// A cut inside a label leaves its quote open, but so does a stray quote, which swallows the
    /// rows below it.
    fn has_swallowed_rows(&self, row: &Row) -> bool {
        let lines = row.text[row.start..].split(|byte| matches!(byte, b'\n' | b'\r'));
        lines.skip(1).any(|line| self.fills_a_row(line) || (row.terminated && !line.is_empty()))
    }

    /// Reads the row that starts with the present line.
    fn gather(&mut self, row: &mut Row) -> Result<(), TraceError> {
        row.clear();
        let mut len = 0;
        loop {
            row.terminated = matches!(self.line.last(), Some(b'\n' | b'\r'));
            row.split(&self.line, self.delimiter)?;
            len += self.line.len();
            if len > limits::ROW_BYTES {
                return Err(TraceError::limit("a quote is not closed within 1 MiB"));
            }
            if !row.in_quotes || !self.next_line()? {
                return Ok(());
            }
        }
    }

    fn holds_data(&mut self, row: &Row) -> Result<bool, TraceError> {
        let width = self.header.cells.len();
        let short = row.cells.len() < width;
        if row.in_quotes && self.has_swallowed_rows(row) {
            return Err(TraceError::new(TraceErrorKind::Damaged, "a quote is never closed"));
        }
        if !row.in_quotes && row.cells().all(<[u8]>::is_empty) {
            return Ok(false);
        }
        if row.in_quotes || (short && !row.terminated && !self.ragged) {
            self.warning = Some(Warning::unfinished(row.line));
            return Ok(false);
        }
        self.ragged |= short;
        if row.cells.len() > width && row.cells().skip(width).any(|cell| !cell.is_empty()) {
            return Err(TraceError::invalid(format_args!(
                "the row has {} cells and the header {width}; put quotes around a value that holds {:?}",
                row.cells.len(),
                char::from(self.delimiter),
            )));
        }
        // Files that were joined repeat their header.
        Ok(!row.cells().eq(self.header.cells()))
    }
}

impl Warning {
    pub(super) fn unfinished(line: u64) -> Self {
        Self::new(Some(line), "the last line is unfinished, and is dropped")
    }
}
