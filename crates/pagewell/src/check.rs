//! The check mode, which finds the bugs that a pool hides.
//!
//! Turn it on with `PAGEWELL_CHECK=1` in the environment, or with
//! [`MemoryConfiguration::check`](crate::MemoryConfiguration::check). New and freed memory is then
//! filled with [NaNs](crate::storage::POISON), each allocation gets margins, and freed memory is held
//! back for a while. A write to a margin or to freed memory is a [`Finding`], and so is a leak.
//!
//! ```
//! use pagewell::storage::HostStorage;
//! use pagewell::{MemoryConfiguration, MemoryManagement};
//!
//! let memory = MemoryManagement::new(HostStorage::new(), MemoryConfiguration::new().check(true))?;
//! memory.on_finding(|finding| assert_eq!(finding.offset, Some(1000)));
//! let scores = memory.reserve(1000)?;
//! let (page, start) = scores.export();
//! // SAFETY: in this mode the byte behind an allocation exists.
//! unsafe { page.as_ptr().add(start as usize + 1000).write(0) };
//! assert_eq!(memory.check()?, 1);
//! # Ok::<(), pagewell::Error>(())
//! ```

use alloc::string::String;
use core::fmt;
use std::sync::OnceLock;

use crate::size::ByteSize;

/// What the check mode has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Fault {
    /// Something wrote past the end of an allocation.
    Overrun,
    /// Something wrote before the start of an allocation.
    Underrun,
    /// Something wrote to an allocation after it was freed.
    WriteAfterFree,
    /// Allocations were still live when the manager was dropped, or the process ended.
    Leak,
    /// At that time, an encoder or a graph still held allocations that had been dropped.
    HeldByScope,
}

/// One fault, or the leaks of one place. `Display` gives a report of several lines.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// The kind of fault.
    pub fault: Fault,
    /// The first byte that was wrongly written, from the start of the allocation. A leak has none.
    pub offset: Option<i64>,
    /// The bytes of the allocation, or of all the leaked ones.
    pub size: u64,
    /// How many allocations the finding is about. Only leaks come several at a time.
    pub number_allocs: u64,
    /// The label of the request.
    pub label: Option<String>,
    /// Where the allocation was made: a line for each call, innermost first.
    pub made_at: String,
    /// Where it was freed, if it has been.
    pub freed_at: Option<String>,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (size, count) = (self.size, self.number_allocs);
        f.write_str(match self.fault {
            Fault::Overrun => "a write past the end",
            Fault::Underrun => "a write before the start",
            Fault::WriteAfterFree => "a write after the free",
            Fault::Leak => "never freed",
            Fault::HeldByScope => "freed, but still held by an encoder or a graph",
        })?;
        match self.offset {
            Some(offset) => write!(f, ": at offset {offset} of an allocation of {size} bytes")?,
            None if count == 1 => write!(f, ": {} in 1 allocation", ByteSize(size))?,
            None => write!(f, ": {} in {count} allocations", ByteSize(size))?,
        }
        if let Some(label) = &self.label {
            write!(f, ", labelled {label:?}")?;
        }
        for (event, site) in [("made", Some(&self.made_at)), ("freed", self.freed_at.as_ref())] {
            if let Some(site) = site {
                write!(f, "\n  {event} at")?;
                site.lines().try_for_each(|line| write!(f, "\n    {line}"))?;
            }
        }
        Ok(())
    }
}

pub(crate) static LOCATOR: OnceLock<fn() -> Option<String>> = OnceLock::new();

/// Lets an interpreter say where its program is, in place of the native call stack. `locate` returns
/// a line for each call, innermost first, or `None` to leave it to the native stack. It runs at each
/// reserve and each free, with no lock held. Only the first call of this function has an effect.
#[doc(hidden)]
pub fn locate_with(locate: fn() -> Option<String>) {
    let _ = LOCATOR.set(locate);
}
