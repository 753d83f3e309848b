//! The options of an allocation, in a C struct that later releases can extend.

use std::ffi::c_char;
use std::{mem, ptr, slice};

use pagewell::{Lifetime, Request};

use super::arguments::text;
use crate::failure::{Failure, Result};

/// The options of `pagewell_alloc_with`. Zero is the default of each, so start from `{0}`. Later
/// releases may add fields at the end.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// An alignment, which is a power of two.
    pub align: u64,
    /// Set to 1 for memory that outlives many steps, such as weights. Such memory shares no page
    /// with other allocations.
    pub persistent: u64,
    /// Names the allocation in errors, snapshots and traces.
    pub label: *const c_char,
    /// Set to 1 for memory that `pagewell_share` can send. Such memory has pages of its own, and is
    /// never cached.
    pub shareable: u64,
}

/// The size of the struct when it was first released.
const LEAST_SIZE: usize = mem::offset_of!(Options, shareable);

fn flag(name: &str, value: u64) -> Result<bool> {
    (value <= 1)
        .then_some(value == 1)
        .ok_or_else(|| Failure::argument(format!("`{name}` is {value}, not 0 or 1")))
}

impl Options {
    /// Reads the struct of a caller who may have been built against another release.
    ///
    /// # Safety
    ///
    /// `from` is null, or has `size` initialised bytes.
    #[inline]
    pub(super) unsafe fn read(from: *const Self, size: usize) -> Result<Self> {
        let mut options = Self { align: 0, persistent: 0, label: ptr::null(), shareable: 0 };
        if from.is_null() {
            return Ok(options);
        }
        if size < LEAST_SIZE {
            return Err(Failure::argument("`options_size` is less than any `pagewell_options`"));
        }
        // SAFETY: the caller vouches for `size` bytes, and any bytes are valid for the fields.
        let unknown = unsafe {
            let (known, unknown) = slice::from_raw_parts(from.cast::<u8>(), size)
                .split_at(size.min(size_of::<Self>()));
            (&raw mut options).cast::<u8>().copy_from(known.as_ptr(), known.len());
            unknown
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
        let lifetime = if flag("persistent", self.persistent)? {
            Lifetime::Persistent
        } else {
            Lifetime::Transient
        };
        let mut request = Request::new(size as u64).align(self.align.max(1)).lifetime(lifetime);
        if flag("shareable", self.shareable)? {
            request = crate::sharing::shareable(request)?;
        }
        // SAFETY: the caller's promise is the same.
        Ok(unsafe { text(self.label) }?.map_or(request, |label| request.label(label)))
    }
}
