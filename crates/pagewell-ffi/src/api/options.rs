//! What C can say about an allocation, in a struct that can grow.

use std::ffi::c_char;
use std::slice;

use pagewell::{Lifetime, Request};

use super::python::LABEL;
use super::text;
use crate::failure::{Failure, Result};

/// The options of `pagewell_alloc_with`. Zero is the default of each, so start from `{0}`. Later
/// releases may add fields at the end.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// An alignment, which is a power of two.
    pub align: u64,
    /// One for memory that outlives many steps, such as weights. It shares no page with the rest.
    pub persistent: u64,
    /// Names the allocation in errors, snapshots and traces.
    pub label: *const c_char,
}

impl Options {
    /// Reads the struct of a caller who may have been built against another release.
    ///
    /// # Safety
    ///
    /// `from` is null, or has `size` initialised bytes.
    #[inline]
    pub(super) unsafe fn read(from: *const Self, size: usize) -> Result<Self> {
        if from.is_null() {
            return Ok(Self { align: 0, persistent: 0, label: LABEL.get() });
        }
        if size < size_of::<Self>() {
            return Err(Failure::argument("`options_size` is less than any `pagewell_options`"));
        }
        // SAFETY: the caller vouches for `size` bytes, of which the struct is the first.
        let (options, unknown) = unsafe {
            (from.read(), slice::from_raw_parts(from.add(1).cast::<u8>(), size - size_of::<Self>()))
        };
        if unknown.iter().any(|&byte| byte != 0) {
            return Err(Failure::argument("an option is set that this release does not have"));
        }
        Ok(options)
    }

    /// # Safety
    ///
    /// The label is null, or a C string that outlives `'a`.
    #[inline]
    pub(super) unsafe fn request<'a>(self, size: usize) -> Result<Request<'a>> {
        let lifetime = match self.persistent {
            0 => Lifetime::Transient,
            1 => Lifetime::Persistent,
            other => return Err(Failure::argument(format!("`persistent` is {other}, not 0 or 1"))),
        };
        let request = Request::new(size as u64).align(self.align.max(1)).lifetime(lifetime);
        // SAFETY: the caller's promise is the same.
        Ok(unsafe { text(self.label) }?.map_or(request, |label| request.label(label)))
    }
}
