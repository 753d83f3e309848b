//! What is wrong with a file, and where.

use std::{fmt, io};

/// The sort of fault that a file has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TraceErrorKind {
    /// It could not be read.
    Io,
    /// It is in none of the formats.
    UnknownFormat,
    /// It is cut off, or its compression or pickling is broken.
    Damaged,
    /// A value is missing, wrong or ambiguous.
    Invalid,
    /// Its events contradict each other, as a free with no alloc does.
    Inconsistent,
    /// It is past one of the stated limits.
    Limit,
    /// It holds several devices and none was picked, or lacks the one that was.
    Device,
}

/// Why a file is not a trace.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct TraceError {
    /// The sort of fault.
    pub kind: TraceErrorKind,
    /// The line, from one, if the file is text.
    pub line: Option<u64>,
    /// The column or, in PyTorch's files, a path such as `device_traces[0][17].size`.
    pub key: Option<String>,
    /// What is wrong.
    pub cause: String,
}

impl TraceError {
    #[cold]
    pub(super) fn new(kind: TraceErrorKind, cause: impl fmt::Display) -> Self {
        Self { kind, line: None, key: None, cause: cause.to_string() }
    }

    pub(super) fn invalid(cause: impl fmt::Display) -> Self {
        Self::new(TraceErrorKind::Invalid, cause)
    }

    pub(super) fn invalid_text() -> Self {
        Self::new(
            TraceErrorKind::UnknownFormat,
            "this is not valid text; if it is a trace, save the file as UTF-8",
        )
    }

    pub(super) fn limit(cause: impl fmt::Display) -> Self {
        Self::new(TraceErrorKind::Limit, cause)
    }

    /// Names the line, unless one is named already.
    pub(super) fn at(self, line: u64) -> Self {
        Self { line: self.line.or(Some(line)), ..self }
    }

    pub(super) fn key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }
}

impl From<io::Error> for TraceError {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::new(TraceErrorKind::Io, error))
    }
}

impl fmt::Display for TraceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        if let Some(key) = &self.key {
            write!(f, "`{key}`: ")?;
        }
        f.write_str(&self.cause)
    }
}

/// A file's text as a message shows it: short, in quotes, and with nothing that a terminal acts on.
pub(super) fn shown(text: &[u8]) -> String {
    const SHOWN: usize = 60;
    let more = if text.len() > SHOWN { "..." } else { "" };
    format!("{:?}{more}", String::from_utf8_lossy(&text[..text.len().min(SHOWN)]))
}
