//! What a reader let pass, and its user should know.

use std::fmt;

/// Something that the reader left out or had to assume.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Warning {
    /// The line, from one, if it is about one line.
    pub line: Option<u64>,
    /// What was done, and why.
    pub cause: String,
}

impl Warning {
    pub(crate) fn new(line: Option<u64>, cause: impl fmt::Display) -> Self {
        Self { line, cause: cause.to_string() }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        f.write_str(&self.cause)
    }
}
