//! What names a page to another process.

use alloc::vec::Vec;
use std::os::fd::OwnedFd;

/// Identifies a page or a frame to the storage of another process, which can open the memory with
/// it. The storage defines its contents.
#[derive(Debug)]
#[non_exhaustive]
pub struct PageToken {
    /// At most [`MAX_BYTES`](Self::MAX_BYTES).
    pub bytes: Vec<u8>,
    /// A file descriptor that travels with them.
    pub descriptor: Option<OwnedFd>,
}

impl PageToken {
    /// The most bytes that a token can have.
    pub const MAX_BYTES: usize = 96;

    /// Makes a token.
    pub fn new(bytes: impl Into<Vec<u8>>, descriptor: Option<OwnedFd>) -> Self {
        Self { bytes: bytes.into(), descriptor }
    }
}
