//! Finds the bindings that wgpu would refuse to have in one dispatch.
//!
//! wgpu tracks the use of whole buffers. A buffer that a dispatch binds writable cannot also be
//! bound read-only there, even if the two ranges are apart.

use pagewell::{Error, PageId};
use wgpu::BufferBindingType;

use super::buffer::Buffer;
use crate::storage::device::IN_BROWSER;

/// One binding of a dispatch.
pub(super) struct Use<'a> {
    pub(super) buffer: &'a Buffer,
    pub(super) page: PageId,
    /// `None` if the layout is one that wgpu derived.
    pub(super) ty: Option<BufferBindingType>,
}

impl Use<'_> {
    fn is_writable(&self) -> Option<bool> {
        self.ty.map(|ty| ty == BufferBindingType::Storage { read_only: false })
    }

    fn is_same_allocation(&self, other: &Self) -> bool {
        self.buffer.handle.id() == other.buffer.handle.id()
    }

    fn overlaps(&self, other: &Self) -> bool {
        let ([mine, theirs], end) =
            ([self.buffer, other.buffer], |it: &Buffer| it.start + it.len());
        self.is_same_allocation(other) && mine.start < end(theirs) && theirs.start < end(mine)
    }
}

const REMEDY: &str = "Declare both `read_write`, or use a preset that gives each allocation a wgpu buffer of its own, such as `auto`";

fn pairs<'a, 'b>(uses: &'a [Use<'b>]) -> impl Iterator<Item = (&'a Use<'b>, &'a Use<'b>)> {
    let with_earlier = |(at, one)| uses[..at].iter().map(move |other| (other, one));
    uses.iter().enumerate().flat_map(with_earlier).filter(|(a, b): &(&Use, &Use)| a.page == b.page)
}

/// Fails if two of the bindings are known to conflict.
pub(super) fn check(uses: &[Use<'_>]) -> Result<(), Error> {
    for (a, b) in pairs(uses) {
        let why = match (a.is_writable(), b.is_writable()) {
            (Some(true), Some(false)) => read_and_written(b, a),
            (Some(false), Some(true)) => read_and_written(a, b),
            (Some(true), Some(true)) if IN_BROWSER && a.overlaps(b) => format!(
                "a dispatch binds the same bytes of {} twice as writable, which a browser refuses; bind them once",
                a.buffer.describe()
            ),
            _ => continue,
        };
        return Err(Error::InvalidCommand(why));
    }
    Ok(())
}

fn read_and_written(read: &Use<'_>, written: &Use<'_>) -> String {
    let (input, output) = (read.buffer.describe(), written.buffer.describe());
    if read.is_same_allocation(written) {
        format!(
            "a dispatch binds {input} both read-only and writable, which wgpu refuses. Bind it once, as `read_write`, or copy it first"
        )
    } else {
        format!(
            "a dispatch binds {input} read-only and {output} writable, but they share one wgpu buffer, so wgpu would refuse it. {REMEDY}"
        )
    }
}

/// Describes the allocations that share a buffer in a dispatch whose layout is not known. If wgpu
/// then finds a conflict, this is the likely cause.
pub(super) fn suspects(uses: &[Use<'_>]) -> Option<String> {
    let is_suspect = |(a, b): &(&Use, &Use)| a.ty.and(b.ty).is_none() && !a.is_same_allocation(b);
    let names =
        |(a, b): (&Use, &Use)| format!("{} and {}", a.buffer.describe(), b.buffer.describe());
    let list: Vec<String> = pairs(uses).filter(is_suspect).map(names).collect();
    (!list.is_empty()).then(|| {
        format!(
            "In the first dispatch whose allocations share a wgpu buffer, these do: {}. One cannot be read-only while the other is writable. {REMEDY}",
            list.join("; ")
        )
    })
}
