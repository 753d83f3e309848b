//! The names of a format's columns, and where a header has them.

use super::TraceError;
use super::rows::{Column, Row};

/// The columns of a format. The first `required` must be there.
pub(super) struct Names<const N: usize> {
    pub(super) all: [&'static str; N],
    pub(super) required: usize,
    /// Pairs of a column's name and an alias. The alias is used only if the header lacks the name.
    pub(super) aliases: &'static [(&'static str, &'static str)],
}

impl<const N: usize> Names<N> {
    /// Finds the columns, if `header` has all the required ones. If exactly one is missing,
    /// `near_miss` gets an error that says so.
    pub(super) fn find(
        &self,
        header: &Row,
        near_miss: &mut Option<TraceError>,
    ) -> Result<Option<[Column; N]>, TraceError> {
        let blame = |name, cause: String| TraceError::invalid(cause).key(name).at(header.line);
        let found = self.all.map(|name| self.candidates(header, name));
        let mut missing = (0..self.required).filter(|&at| found[at].is_empty());
        match (missing.next(), missing.next()) {
            (None, _) => {}
            (Some(at), None) => {
                let lacking = || blame(self.all[at], "the header lacks this column".into());
                near_miss.get_or_insert_with(lacking);
                return Ok(None);
            }
            _ => return Ok(None),
        }
        let mut columns = self.all.map(|name| Column { name, at: None });
        for (column, found) in columns.iter_mut().zip(found) {
            match found[..] {
                [] => {}
                [only] => *column = only,
                [first, second, ..] if first.name == second.name => {
                    return Err(blame(first.name, "the header has this column twice".into()));
                }
                [first, second, ..] => {
                    let cause = format!("`{}` names the same column; remove one", second.name);
                    return Err(blame(first.name, cause));
                }
            }
        }
        Ok(Some(columns))
    }

    /// The cells of `header` that have this name or, if there are none, one of its aliases.
    fn candidates(&self, header: &Row, name: &'static str) -> Vec<Column> {
        let named = |name: &'static str| {
            let cells = header.cells().enumerate();
            let matching =
                cells.filter(move |(_, cell)| cell.eq_ignore_ascii_case(name.as_bytes()));
            matching.map(move |(at, _)| Column { name, at: Some(at) })
        };
        let own: Vec<Column> = named(name).collect();
        let aliases = self.aliases.iter().filter(|(column, _)| *column == name);
        if own.is_empty() { aliases.flat_map(|(_, alias)| named(alias)).collect() } else { own }
    }
}
