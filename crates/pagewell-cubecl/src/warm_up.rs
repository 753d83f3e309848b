//! The requests that cubecl refuses while it records a graph.
//!
//! cubecl forbids new pages then, in order to detect a recording that had no warm-up run. pagewell
//! keeps a graph's memory apart from other memory, so it may need new pages even after a warm-up.
//! It therefore refuses only a request that no page of cubecl's own could have held.

use cubecl_environment::backtrace::BackTrace;
use cubecl_server::memory_management::PageUpdate;
use cubecl_server::server::IoError;

/// cubecl makes a page this much larger than the largest allocation, rounded up to a multiple of it.
const PAGE_SLACK: u64 = 1 << 20;
const SMALLEST_PAGE: u64 = 2 << 20;

/// The largest request that one stream has made.
#[derive(Debug, Default)]
pub(crate) struct Largest(u64);

impl Largest {
    pub(crate) fn bytes(&self) -> u64 {
        self.0
    }

    /// Notes a request that has been served.
    pub(crate) fn note(&mut self, size: u64) {
        self.0 = self.0.max(size);
    }

    pub(crate) fn check(&self, size: u64, update: PageUpdate) -> Result<(), IoError> {
        let page = (self.0 + PAGE_SLACK).next_multiple_of(PAGE_SLACK).max(SMALLEST_PAGE);
        if update == PageUpdate::Forbidden && size > page {
            return Err(IoError::PageUpdateForbidden { size, backtrace: BackTrace::capture() });
        }
        Ok(())
    }
}
