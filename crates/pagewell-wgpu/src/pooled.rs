//! Memory for a runtime that has a `wgpu::Buffer` for each tensor, and gives its encoders no scopes.

use std::ops::Deref;
use std::sync::Arc;

use pagewell::{Binding, Error, Request};

use crate::aliases::{WgpuHandle, WgpuMemory};
use crate::binding::WgpuBinding;
use crate::storage::device::WgpuStorage;

/// Like [`reserve_with`](pagewell::MemoryManagement::reserve_with), but the memory is zeroed, as a
/// new wgpu buffer is. The zeroing costs a submit;
/// [`EncoderScope::reserve_zeroed`](crate::EncoderScope::reserve_zeroed) avoids that cost. The kind
/// of memory must have `COPY_DST`.
pub fn reserve_zeroed<'a>(
    memory: &WgpuMemory,
    request: impl Into<Request<'a>>,
) -> Result<WgpuHandle, Error> {
    Contents::Zeros.fill(memory, memory.reserve_with(request.into())?)
}

/// What a [recycled](PooledBuffer::recycled) buffer holds at first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// Zeros, as in a new `wgpu::Buffer`. That costs a submit, and the kind must have `COPY_DST`.
    Zeros,
    /// Whatever was there before, for a buffer that is written whole before it is read.
    Uninitialised,
}

impl Contents {
    fn fill(self, memory: &WgpuMemory, handle: WgpuHandle) -> Result<WgpuHandle, Error> {
        if self == Self::Uninitialised {
            return Ok(handle);
        }
        if handle.is_in_open_scope() {
            return Err(Error::InvalidState(
                "a temporary is zeroed by its own encoder: use `EncoderScope::reserve_zeroed`",
            ));
        }
        let binding = handle.bind();
        memory.storage().submit(|encoder| WgpuBinding::new(&binding).clear(encoder))??;
        Ok(handle)
    }
}

/// Stands in for a `wgpu::Buffer`, and needs no [`EncoderScope`](crate::EncoderScope). Clones share
/// the memory, and the last drop returns it. It derefs to its [`WgpuBinding`], which has
/// `binding_resource`, `size`, `buffer` and `offset`.
///
/// wgpu does not say when its encoders and bind groups are done with a buffer. So the manager
/// counts a buffer from [`new`](Self::new) against its limit, but never reuses the memory. To reuse
/// memory, call [`recycled`](Self::recycled) and keep the promise that is described there. Either
/// kind may be used after its drop, so the [check mode](pagewell::check) leaves both alone.
///
/// ```no_run
/// # use pagewell_wgpu::{PooledBuffer, WgpuMemory, wgpu};
/// # fn run(memory: WgpuMemory, mut encoder: wgpu::CommandEncoder) -> Result<(), pagewell::Error> {
/// let (from, to) = (PooledBuffer::new(&memory, 4096)?, PooledBuffer::new(&memory, 4096)?);
/// encoder.copy_buffer_to_buffer(from.buffer(), from.offset(), to.buffer(), to.offset(), to.size());
/// drop(from);
/// memory.storage().queue().submit([encoder.finish()]);
/// memory.read(to.handle(), 0, &mut [0; 4096])?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct PooledBuffer(Arc<Owned>);

#[derive(Debug)]
struct Owned {
    handle: WgpuHandle,
    range: WgpuBinding,
    /// Keeps a compaction from moving the memory away from `range`.
    _hold: Binding<WgpuStorage>,
}

impl PooledBuffer {
    /// Makes a buffer of zeros, which behaves as a `wgpu::Buffer` does: after the drop, it lasts for as long
    /// as any encoder or bind group uses it.
    pub fn new<'a>(memory: &WgpuMemory, request: impl Into<Request<'a>>) -> Result<Self, Error> {
        Self::own_new(memory, memory.reserve_with(request.into().unpooled().unchecked())?)
    }

    /// Like [`new`](Self::new), and awaits the device where that would block.
    pub async fn new_async<'a>(
        memory: &WgpuMemory,
        request: impl Into<Request<'a>>,
    ) -> Result<Self, Error> {
        Self::own_new(memory, memory.reserve_async(request.into().unpooled().unchecked()).await?)
    }

    /// Takes a buffer from the pool. Dropping the last clone returns the buffer to the pool.
    ///
    /// # Your promise
    ///
    /// After you drop the buffer, submit every command that uses it before any thread next reserves
    /// or compacts memory.
    ///
    /// So the order "record, drop, submit, reserve" is safe. The order "record, drop, reserve,
    /// submit" is not, because the reserve may give the same memory to another buffer. Nor is it
    /// safe to go on using a bind group of the dropped buffer. A runtime that does either needs
    /// [`new`](Self::new), or scopes.
    pub fn recycled<'a>(
        memory: &WgpuMemory,
        request: impl Into<Request<'a>>,
        contents: Contents,
    ) -> Result<Self, Error> {
        Ok(Self::own(
            memory,
            contents.fill(memory, memory.reserve_with(request.into().unchecked())?)?,
        ))
    }

    /// Like [`recycled`](Self::recycled), and awaits the device where that would block.
    pub async fn recycled_async<'a>(
        memory: &WgpuMemory,
        request: impl Into<Request<'a>>,
        contents: Contents,
    ) -> Result<Self, Error> {
        Ok(Self::own(
            memory,
            contents.fill(memory, memory.reserve_async(request.into().unchecked()).await?)?,
        ))
    }

    fn own_new(memory: &WgpuMemory, handle: WgpuHandle) -> Result<Self, Error> {
        let is_zeroed = memory.storage().starts_zeroed(handle.bind().resource());
        let handle = if is_zeroed { handle } else { Contents::Zeros.fill(memory, handle)? };
        Ok(Self::own(memory, handle))
    }

    fn own(memory: &WgpuMemory, handle: WgpuHandle) -> Self {
        let _hold = handle.bind();
        // When memory is full, a request for zero bytes gets no page, so there is none to spare.
        if handle.alloc_len() > 0 {
            memory.storage().spare(_hold.resource());
        }
        Self(Arc::new(Owned { range: WgpuBinding::new(&_hold), handle, _hold }))
    }

    /// The allocation, for the manager's `read` and `write` and for [`Staging`](crate::Staging).
    pub fn handle(&self) -> &WgpuHandle {
        &self.0.handle
    }
}

impl Deref for PooledBuffer {
    type Target = WgpuBinding;

    fn deref(&self) -> &WgpuBinding {
        &self.0.range
    }
}
