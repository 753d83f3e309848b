//! Why a call with a raw stream or a raw address has failed.

use std::fmt;

/// The error of a [`RawPool`](crate::raw::RawPool).
#[derive(Debug)]
pub enum RawError {
    /// The manager's own error.
    Manager(pagewell::Error),
    /// An argument is wrong, for this reason.
    Argument(String),
    /// No live allocation starts at this address.
    UnknownAddress(u64),
}

pub(crate) type Result<T> = std::result::Result<T, RawError>;

impl<E: Into<pagewell::Error>> From<E> for RawError {
    fn from(error: E) -> Self {
        Self::Manager(error.into())
    }
}

impl fmt::Display for RawError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Manager(error) => error.fmt(f),
            Self::Argument(why) => f.write_str(why),
            Self::UnknownAddress(address) => write!(
                f,
                "{address:#x} is not a live allocation of this manager: it was freed already, or never came from here"
            ),
        }
    }
}
