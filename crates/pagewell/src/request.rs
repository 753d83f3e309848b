//! What a caller asks for.

use serde::{Deserialize, Serialize};

use crate::scope::Scope;
use crate::storage::MemoryKind;

/// A stream that is registered with a manager.
///
/// It comes from [`register_stream`](crate::MemoryManagement::register_stream), and other managers
/// refuse it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamId {
    pub(crate) lane: u32,
    /// Tells apart the streams that have had the same lane. It is unique in the process, except
    /// that every default stream has zero.
    pub(crate) serial: u32,
}

impl StreamId {
    /// The storage's default stream. Every manager has it.
    pub const DEFAULT: Self = Self { lane: 0, serial: 0 };

    /// The stream's number in snapshots and recorded traces.
    pub fn index(self) -> u32 {
        self.lane
    }
}

/// How long an allocation is expected to live. Allocations of different lifetimes share no page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Lifetime {
    /// Scratch and activations.
    #[default]
    Transient,
    /// Weights, and whatever else outlives many steps.
    Persistent,
}

impl Lifetime {
    /// The name in configurations and traces.
    pub fn name(self) -> &'static str {
        match self {
            Self::Transient => "transient",
            Self::Persistent => "persistent",
        }
    }
}

/// Which pages a request may be placed in. Each placement has pools of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Placement {
    Pooled,
    Unpooled,
    Shareable,
}

/// How the check mode treats a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Checking {
    Allowed,
    Refused,
    /// The size includes the margins. See [`Margins`].
    #[cfg_attr(not(feature = "std"), expect(dead_code))]
    WithMargins {
        keeps_page_starts: bool,
    },
}

/// The bytes before and behind a checked allocation. The first keep the start aligned.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Margins {
    pub(crate) front: u64,
    pub(crate) back: u64,
    /// An allocation with a page of its own leaves out the margin in front.
    #[cfg_attr(not(feature = "std"), expect(dead_code))]
    pub(crate) keeps_page_starts: bool,
}

impl Margins {
    /// `align` is the request's, and `alignment` the storage's.
    pub(crate) fn new(align: u64, alignment: u64) -> Self {
        const LEAST: u64 = 256;
        let back = alignment.max(LEAST);
        Self { front: align.max(back), back, keeps_page_starts: false }
    }

    pub(crate) fn total(self) -> u64 {
        self.front + self.back
    }
}

/// A request for memory: a size, and options such as the alignment, stream and label.
///
/// ```
/// # use pagewell::{MemoryManagement, Preset, storage::SimStorage};
/// # let memory = MemoryManagement::new(SimStorage::new(), Preset::Auto)?;
/// use pagewell::{Lifetime, Request};
///
/// let request = Request::new(1 << 20).align(4096).lifetime(Lifetime::Persistent).label("weights");
/// assert_eq!(memory.reserve_with(request)?.bind().offset() % 4096, 0);
/// # Ok::<(), pagewell::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Request<'a> {
    pub(crate) size: u64,
    pub(crate) align: u64,
    pub(crate) stream: StreamId,
    pub(crate) kind: MemoryKind,
    pub(crate) lifetime: Lifetime,
    pub(crate) placement: Placement,
    pub(crate) checking: Checking,
    pub(crate) label: Option<&'a str>,
    pub(crate) scope: Option<&'a Scope>,
}

impl<'a> Request<'a> {
    /// Asks for `size` bytes of the default kind, on the default stream. Zero is valid.
    #[inline]
    pub fn new(size: u64) -> Self {
        Self {
            size,
            align: 1,
            stream: StreamId::DEFAULT,
            kind: MemoryKind::DEFAULT,
            lifetime: Lifetime::Transient,
            placement: Placement::Pooled,
            checking: Checking::Allowed,
            label: None,
            scope: None,
        }
    }

    /// The bytes that are asked for.
    #[inline]
    pub fn bytes(&self) -> u64 {
        self.size
    }

    /// Aligns the start to a power of two. The storage's own alignment always applies.
    #[inline]
    pub fn align(self, align: u64) -> Self {
        Self { align, ..self }
    }

    /// Names the stream whose work will use the memory.
    #[inline]
    pub fn on(self, stream: StreamId) -> Self {
        Self { stream, ..self }
    }

    /// Names the kind of memory.
    #[inline]
    pub fn kind(self, kind: MemoryKind) -> Self {
        Self { kind, ..self }
    }

    /// Says how long the memory will be kept.
    #[inline]
    pub fn lifetime(self, lifetime: Lifetime) -> Self {
        Self { lifetime, ..self }
    }

    /// Names the allocation in errors, snapshots and traces.
    #[inline]
    pub fn label(self, label: &'a str) -> Self {
        Self { label: Some(label), ..self }
    }

    /// Changes the bytes that are asked for.
    #[inline]
    pub fn size(self, size: u64) -> Self {
        Self { size, ..self }
    }

    /// Asks for a new page that no other allocation ever uses. The page goes back to the storage
    /// after the allocation is dropped.
    #[inline]
    pub fn unpooled(self) -> Self {
        Self { placement: Placement::Unpooled, ..self }
    }

    /// Asks for memory that can be [shared](crate::MemoryManagement::share) with another process. It is
    /// [unpooled](Self::unpooled), so that the other process sees no other allocation, then or later.
    #[cfg(all(feature = "share", unix))]
    #[inline]
    pub fn shareable(self) -> Self {
        Self { placement: Placement::Shareable, ..self }
    }

    /// Exempts the memory from the [check mode](crate::check), which then neither poisons it nor gives
    /// it margins. This is for code that rightly uses its padding, or uses it after the drop.
    #[inline]
    pub fn unchecked(self) -> Self {
        Self { checking: Checking::Refused, ..self }
    }

    /// Asks for a temporary of `scope`. The allocation may reuse memory that earlier commands of
    /// the scope use, so until the scope ends, only later commands of the same scope may touch it.
    #[inline]
    pub fn within(self, scope: &'a Scope) -> Self {
        Self { scope: Some(scope), ..self }
    }
}

#[cfg(feature = "std")]
impl Request<'_> {
    pub(crate) fn with_margins(self, margins: Margins) -> Self {
        let size = self.size.saturating_add(margins.total());
        let checking = Checking::WithMargins { keeps_page_starts: margins.keeps_page_starts };
        Self { size, checking, ..self }
    }
}

impl From<u64> for Request<'_> {
    #[inline]
    fn from(size: u64) -> Self {
        Self::new(size)
    }
}
