//! Ownership of an allocation.

use alloc::string::String;
use core::fmt;
use core::marker::PhantomData;
use core::ops::{Range, RangeBounds};

use super::{Binding, LikeManager};
use crate::error::Error;
use crate::request::StreamId;
use crate::scope::Scope;
use crate::storage::ComputeStorage;
use crate::stream::Allocation;

/// Owns an allocation. Clones share it, and the last drop returns it to its pool.
///
/// A handle is one pointer. It is `Send` and `Sync` where the storage is, and may outlive its
/// manager.
///
/// ```
/// # use pagewell::{MemoryConfiguration, MemoryManagement, storage::SimStorage};
/// # let memory = MemoryManagement::new(SimStorage::new(), MemoryConfiguration::default())?;
/// let matrix = memory.reserve(4096)?;
/// let second_row = matrix.slice(1024..2048)?;
/// assert_eq!(second_row.bind()?.offset(), matrix.bind().offset() + 1024);
/// assert!(!matrix.is_unique());
/// # Ok::<(), pagewell::Error>(())
/// ```
pub struct Handle<S: ComputeStorage> {
    pub(super) allocation: Allocation<S::Resource>,
    marker: LikeManager<S>,
}

impl<S: ComputeStorage> Handle<S> {
    #[inline]
    pub(super) fn new(allocation: Allocation<S::Resource>) -> Self {
        Self { allocation, marker: PhantomData }
    }

    /// Identifies the allocation. The id never changes, and the manager never gives it to another
    /// allocation.
    #[inline]
    pub fn id(&self) -> u64 {
        self.allocation.id()
    }

    /// The bytes that were asked for.
    #[inline]
    pub fn len(&self) -> u64 {
        self.allocation.len()
    }

    /// Whether no bytes were asked for.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes that the allocation takes, padding included.
    pub fn alloc_len(&self) -> u64 {
        self.allocation
            .lane()
            .lock_untracked()
            .block_size_and_alignment(&self.allocation)
            .0
            .max(self.len())
    }

    /// Whether this is the only handle or slice, so that a runtime may write in place. Bindings do
    /// not count.
    #[inline]
    pub fn is_unique(&self) -> bool {
        self.allocation.is_unique()
    }

    /// Returns the location of the memory, which stays in place for as long as the binding lives.
    ///
    /// On wgpu, do not record this binding in an encoder, since nothing would hold the memory until
    /// the submit. Use the buffers of `WgpuPool`, or bind through an `EncoderScope`.
    pub fn bind(&self) -> Binding<S> {
        Binding::new(&self.allocation, 0, self.len())
    }

    /// Pins the allocation so that it never moves, and returns its resource and offset. Use this to
    /// hand out a raw address. The handle must outlive every use of that address.
    pub fn export(&self) -> (S::Resource, u64) {
        let place = self.allocation.lane().lock_untracked().pin(&self.allocation);
        (place.resource, place.offset)
    }

    /// A sub-range, which shares ownership of the allocation.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] unless the range lies within the length.
    pub fn slice(&self, range: impl RangeBounds<u64>) -> Result<Slice<S>, Error> {
        let Range { start, end } = Error::check_bounds(range, self.len())?;
        Ok(Slice { handle: self.clone(), start, len: end - start })
    }

    /// Declares that work on `stream` uses the memory. After the last handle is dropped, the memory
    /// is not reused until `stream` has finished the work that was submitted to it before the drop.
    ///
    /// This call does not synchronise the streams. Make `stream` wait for the allocation's own
    /// stream before it touches the memory, because earlier work there may still be using those
    /// bytes.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownStream`] if the stream was retired, or belongs to another manager.
    pub fn use_on(&self, stream: StreamId) -> Result<(), Error> {
        let (slot, lane) = (&self.allocation, self.allocation.lane());
        if stream.lane == lane.index() {
            let mut state = lane.lock_untracked();
            state.touch(slot);
            return (state.ledger.serial() == Some(stream.serial))
                .then_some(())
                .ok_or(Error::UnknownStream);
        }
        let manager = lane.lock_untracked().manager().ok_or(Error::UnknownStream)?;
        let graph = manager.capture_of(stream)?;
        let mut state = lane.lock_untracked();
        graph.map_or(Ok(()), |graph| state.use_in(slot, &graph))?;
        if state.use_on(slot, stream.lane) && state.gates.is_recording() {
            drop(state);
            manager.record_use(self.id(), stream.lane);
        }
        Ok(())
    }

    /// Says that the commands of `scope` use the memory, which is then held until the scope ends.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidState`] if the scope has ended, or if the allocation is a temporary of another
    /// scope that is still open.
    pub fn use_in(&self, scope: &Scope) -> Result<(), Error> {
        if !scope.is_open() {
            return Err(Error::InvalidState(
                "the scope has ended: its commands were submitted or dropped",
            ));
        }
        let mut state = self.allocation.lane().lock_untracked();
        state.use_in(&self.allocation, scope.state())?;
        if let Some(manager) = state.closed_manager() {
            drop(state);
            manager.outlive(scope.state());
        }
        Ok(())
    }

    /// The label that the request had.
    pub fn label(&self) -> Option<String> {
        self.allocation.lane().lock_untracked().label(&self.allocation).as_deref().map(Into::into)
    }

    /// Whether the memory was reserved [within](crate::Request::within) a scope that is still open.
    /// If so, earlier commands of that scope may use the same bytes for something else.
    pub fn is_temporary(&self) -> bool {
        self.allocation.lane().lock_untracked().holds.is_temporary(self.id())
    }

    /// Whether a scope that is still open uses the memory. If so, a write that is submitted
    /// directly to the stream would run before that scope's commands.
    pub fn is_in_open_scope(&self) -> bool {
        self.allocation.lane().lock_untracked().holds.open_scopes(self.id()).next().is_some()
    }
}

impl<S: ComputeStorage> Clone for Handle<S> {
    #[inline]
    fn clone(&self) -> Self {
        Self::new(self.allocation.clone())
    }
}

impl<S: ComputeStorage> fmt::Debug for Handle<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("id", &self.id()).field("len", &self.len()).finish()
    }
}

/// A sub-range of an allocation. It keeps the whole allocation alive.
pub struct Slice<S: ComputeStorage> {
    handle: Handle<S>,
    start: u64,
    len: u64,
}

impl<S: ComputeStorage> Slice<S> {
    /// The whole allocation.
    pub fn handle(&self) -> &Handle<S> {
        &self.handle
    }

    /// Where the range starts in the allocation.
    pub fn start(&self) -> u64 {
        self.start
    }

    /// The bytes of the range.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether the range has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A sub-range of this range.
    pub fn slice(&self, range: impl RangeBounds<u64>) -> Result<Self, Error> {
        let Range { start, end } = Error::check_bounds(range, self.len)?;
        Ok(Self { handle: self.handle.clone(), start: self.start + start, len: end - start })
    }

    /// Binds the range, which must start at a multiple of the storage's alignment.
    ///
    /// # Errors
    ///
    /// [`Error::Misaligned`] if it does not.
    pub fn bind(&self) -> Result<Binding<S>, Error> {
        let slot = &self.handle.allocation;
        let (_, alignment) = slot.lane().lock_untracked().block_size_and_alignment(slot);
        Error::check_aligned(self.start, alignment)?;
        Ok(Binding::new(slot, self.start, self.len))
    }
}

impl<S: ComputeStorage> From<Handle<S>> for Slice<S> {
    fn from(handle: Handle<S>) -> Self {
        Self { start: 0, len: handle.len(), handle }
    }
}

impl<S: ComputeStorage> Clone for Slice<S> {
    fn clone(&self) -> Self {
        Self { handle: self.handle.clone(), ..*self }
    }
}

impl<S: ComputeStorage> fmt::Debug for Slice<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slice")
            .field("id", &self.handle.id())
            .field("start", &self.start)
            .field("len", &self.len)
            .finish()
    }
}
