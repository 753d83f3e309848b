//! Splits text into rows and cells.
//!
//! `csv-core` splits the cells. It is fed a line at a time, so that a row can be bounded, comments can be skipped and
//! the header can be searched for.

use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::str::Utf8Error;

use csv_core::{ReadFieldResult, Reader, ReaderBuilder, Terminator};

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
    /// The length of the open cell so far as it stands in the file, with its quotes.
    source_len: usize,
    in_quotes: bool,
}

/// The splitter for one delimiter.
pub(super) struct Splitter {
    reader: Reader,
    delimiter: u8,
}

impl Splitter {
    pub(super) fn new(delimiter: u8) -> Self {
        // Lines are found before this sees them. No UTF-8 text has this byte, so only a delimiter ends a cell.
        let reader =
            ReaderBuilder::new().delimiter(delimiter).terminator(Terminator::Any(0xff)).build();
        Self { reader, delimiter }
    }
}

impl Row {
    pub(super) fn clear(&mut self) {
        self.text.clear();
        self.cells.clear();
        self.start = 0;
        self.in_quotes = false;
    }

    /// Adds the cells of a line. If the line ends inside quotes, the next one goes on with that cell.
    pub(super) fn split(
        &mut self,
        mut line: &[u8],
        splitter: &mut Splitter,
    ) -> Result<(), TraceError> {
        let Splitter { reader, delimiter } = splitter;
        let mut end = self.text.len();
        self.text.resize(end + line.len(), 0);
        let mut has_more = true;
        while has_more {
            if !self.in_quotes {
                // A quote may follow spaces, and must be the first byte that the reader sees.
                let before_delimiter =
                    line.iter().position(|byte| byte == delimiter).unwrap_or(line.len());
                line = &line[before_delimiter - trim_start(&line[..before_delimiter]).len()..];
                self.source_len = 0;
            }
            let is_quoted = self.in_quotes || line.starts_with(b"\"");
            let (result, read, copied) = match line {
                [] => (ReadFieldResult::InputEmpty, 0, 0),
                _ => reader.read_field(line, &mut self.text[end..]),
            };
            has_more = result != ReadFieldResult::InputEmpty;
            let source = &line[..read - usize::from(has_more)];
            line = &line[read..];
            end += copied;
            self.source_len += source.len();
            // A delimiter ends the line's last cell, unless that is inside quotes.
            self.in_quotes = !has_more
                && reader.read_field(&[*delimiter], &mut [0]).0 == ReadFieldResult::InputEmpty;
            if !self.in_quotes {
                let spaces = source.len() - trim_end(source).len();
                end -= spaces;
                let cell = &self.text[self.start..end];
                // The reader takes text after a closing quote as part of the cell, which would hide a mistake.
                let is_closed = || {
                    trim_end(source).ends_with(b"\"")
                        && self.source_len - spaces == quoted_len(cell)
                };
                if is_quoted && !is_closed() {
                    return Err(TraceError::invalid(format_args!(
                        "text follows a closing quote in {}; inside quotes, write a quote twice",
                        shown(trim(source))
                    )));
                }
                self.cells.push(self.start..end);
                self.start = end;
            }
        }
        self.text.truncate(end);
        Ok(())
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

/// The length of a cell once it has quotes around it, and its own quotes are doubled.
fn quoted_len(cell: &[u8]) -> usize {
    cell.len() + 2 + cell.iter().filter(|&&byte| byte == b'"').count()
}

/// Takes off white space, no-break spaces and the byte-order mark of a file that was appended.
fn trim_start(mut text: &[u8]) -> &[u8] {
    while let [0xc2, 0xa0, rest @ ..] | [0xef, 0xbb, 0xbf, rest @ ..] = text.trim_ascii_start() {
        text = rest;
    }
    text.trim_ascii_start()
}

fn trim_end(mut text: &[u8]) -> &[u8] {
    while let [rest @ .., 0xc2, 0xa0] = text.trim_ascii_end() {
        text = rest;
    }
    text.trim_ascii_end()
}

fn trim(text: &[u8]) -> &[u8] {
    trim_end(trim_start(text))
}

/// The lines of a text, and after its header the rows.
pub(super) struct Rows<'a> {
    input: BufReader<Source<'a>>,
    /// The last line read, with its line break.
    pub(super) line: Vec<u8>,
    /// Its number.
    pub(super) number: u64,
    pub(super) splitter: Splitter,
    pub(super) header: Row,
    /// Whether a row has left its last cells out, which shows that the file was typed.
    ragged: bool,
    /// The next line continues a quoted cell.
    is_within_row: bool,
    pub(super) warning: Option<Warning>,
}

impl<'a> Rows<'a> {
    pub(super) fn new(text: Source<'a>) -> Self {
        Self {
            input: BufReader::with_capacity(64 << 10, text),
            line: Vec::new(),
            number: 0,
            splitter: Splitter::new(b','),
            header: Row::default(),
            ragged: false,
            is_within_row: false,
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
                return self.check_text().map(|()| !self.line.is_empty());
            }
        }
    }

    /// A recording that was cut off may end within a character of a quoted label, and its row is then dropped as
    /// unfinished. UTF-16 with no byte-order mark shows itself by its zeros.
    fn check_text(&self) -> Result<(), TraceError> {
        let is_cut = |error: Utf8Error| {
            error.error_len().is_none() && (self.is_within_row || self.line.contains(&b'"'))
        };
        let is_valid = str::from_utf8(&self.line).map_or_else(is_cut, |_| true);
        if !is_valid || self.number == 1 && self.line.contains(&0) {
            return Err(TraceError::invalid_text().at(self.number));
        }
        Ok(())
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
        line.split(|&byte| byte == self.splitter.delimiter).count() >= self.header.cells.len()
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
            row.split(&self.line, &mut self.splitter)?;
            len += self.line.len();
            if len > limits::ROW_BYTES {
                return Err(TraceError::limit("a quote is not closed within 1 MiB"));
            }
            self.is_within_row = row.in_quotes;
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
                char::from(self.splitter.delimiter),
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
