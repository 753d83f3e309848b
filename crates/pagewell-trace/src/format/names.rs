//! The names of a format's columns, and where a header has them.

use super::TraceError;
use super::rows::{Column, Row};

/// The columns of a format. The first `required` must be there.
pub(super) struct Names<const N: usize> {
    pub(super) all: [&'static str; N],
    pub(super) required: usize,
}

impl<const N: usize> Names<N> {
    /// The columns, if `header` has the required ones. If it lacks just one, that is noted.
    pub(super) fn find(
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
