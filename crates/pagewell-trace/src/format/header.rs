//! Finds the header of a table, and from it the format and the delimiter.

use super::error::shown;
use super::rows::{Column, Row, Rows};
use super::{TraceError, TraceErrorKind, limits, minimalloc, native, rmm};

/// The columns of a format. The first `required` must be there.
pub(super) struct Names<const N: usize> {
    pub(super) all: [&'static str; N],
    pub(super) required: usize,
}

pub(super) enum Layout {
    Native([Column; 8]),
    Rmm([Column; 4]),
    Minimalloc([Column; 5]),
}

/// Reads lines up to and including the header.
pub(super) fn find(rows: &mut Rows<'_>) -> Result<Layout, TraceError> {
    let (mut titles, mut first, mut near_miss) = (0, None, None);
    while titles <= limits::TITLE_LINES && rows.next_line()? {
        if rows.line.iter().all(|byte| b" \t\r\n,;".contains(byte)) {
            continue;
        }
        titles += 1;
        first.get_or_insert_with(|| (rows.number, shown(rows.line.trim_ascii())));
        for delimiter in *b",;\t|" {
            let header = &mut rows.header;
            header.clear();
            let line = rows.line.strip_prefix(b"#").unwrap_or(&rows.line);
            if header.split(line, delimiter).is_err() {
                continue;
            }
            header.line = rows.number;
            rows.delimiter = delimiter;
            if let Some(columns) = native::NAMES.find(header, &mut near_miss)? {
                return Ok(Layout::Native(columns));
            }
            if let Some(columns) = rmm::NAMES.find(header, &mut near_miss)? {
                return Ok(Layout::Rmm(columns));
            }
            if let Some(columns) = minimalloc::NAMES.find(header, &mut near_miss)? {
                return Ok(Layout::Minimalloc(columns));
            }
        }
    }
    let unknown = |cause: &str| TraceError::new(TraceErrorKind::UnknownFormat, cause);
    Err(near_miss.unwrap_or_else(|| match first {
        None => unknown("the file is empty"),
        Some((line, text)) => unknown(&format!(
            "this is not a trace: expected the header `op,id,bytes,stream`, a PyTorch memory snapshot, an RMM log or a minimalloc file, but found {text}"
        ))
        .at(line),
    }))
}

impl<const N: usize> Names<N> {
    /// The columns, if `header` has the required ones. If it lacks just one, that is noted.
    fn find(
        &self,
        header: &Row,
        near_miss: &mut Option<TraceError>,
    ) -> Result<Option<[Column; N]>, TraceError> {
        let positions = |name: &'static str| {
            let cells = header.cells().enumerate();
            cells.filter(|(_, cell)| cell.eq_ignore_ascii_case(name.as_bytes())).map(|(at, _)| at)
        };
        let blame = |name, cause| TraceError::invalid(cause).key(name).at(header.line);
        let columns = self.all.map(|name| Column { name, at: positions(name).next() });
        let mut missing = columns[..self.required].iter().filter(|column| column.at.is_none());
        match (missing.next(), missing.next()) {
            (None, _) => match self.all.into_iter().find(|name| positions(name).count() > 1) {
                Some(name) => Err(blame(name, "the header has this column twice")),
                None => Ok(Some(columns)),
            },
            (Some(column), None) => {
                near_miss.get_or_insert_with(|| blame(column.name, "the header lacks this column"));
                Ok(None)
            }
            _ => Ok(None),
        }
    }
}
