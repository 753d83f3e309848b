//! The error that a failed check returns.

use std::fmt;

use pagewell::storage::StorageError;

/// Says which check failed, and how. `Debug` prints the same text as `Display`, so that `unwrap`
/// gives a readable report.
#[derive(Clone, PartialEq, Eq)]
pub struct Failure(String);

pub(crate) type Checked<T = ()> = Result<T, Failure>;

impl Failure {
    pub(crate) fn new(what: impl fmt::Display) -> Self {
        Self(what.to_string())
    }

    /// Prefixes the message with the place where the failure happened.
    pub(crate) fn within(self, place: impl fmt::Display) -> Self {
        Self(format!("{place}: {self}"))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Failure {}

impl From<pagewell::Error> for Failure {
    fn from(error: pagewell::Error) -> Self {
        Self::new(format_args!("a call that should succeed failed: {error}"))
    }
}

impl From<StorageError> for Failure {
    fn from(error: StorageError) -> Self {
        pagewell::Error::from(error).into()
    }
}

/// Returns a [`Failure`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::failure::Failure::new(format_args!($($message)*)));
        }
    };
}
pub(crate) use ensure;
