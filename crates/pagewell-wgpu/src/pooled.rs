//! Memory for a runtime that has a `wgpu::Buffer` for each tensor, and gives its encoders no scopes.

use std::ops::Deref;
use std::sync::Arc;

use pagewell::{Binding, Error, Request};

use crate::aliases::{WgpuHandle, WgpuMemory};
use crate::binding::WgpuBinding;
use crate::storage::device::WgpuStorage;

/// Like [`reserve_with`](pagewell::MemoryManagement::reserve_with), and zeroes the memory, as wgpu
/// does that of a new buffer. That costs a submit, which
/// [`EncoderScope::reserve_zeroed`](crate::EncoderScope::reserve_zeroed) does not. The kind must have
/// `COPY_DST`.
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
/// wgpu does not say when its encoders and bind groups are done with a buffer. So a buffer from
/// [`new`](Self::new) is counted and limited by the manager, and is never reused. To have memory reused, make
/// the promise of [`recycled`](Self::recycled).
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
        Ok(Self::own(memory, memory.reserve_with(request.into().unpooled())?))
    }

    /// Like [`new`](Self::new), and awaits the device where that would block.
    pub async fn new_async<'a>(
        memory: &WgpuMemory,
        request: impl Into<Request<'a>>,
    ) -> Result<Self, Error> {
        Ok(Self::own(memory, memory.reserve_async(request.into().unpooled()).await?))
    }

    /// Takes a buffer from the pool, which gets it back at the drop.
    ///
    /// # Your promise
    ///
    /// Every command that uses the buffer is submitted before the next reserve or compaction that follows its
    /// drop, on any thread. So you may drop it between recording and submitting. But if you record, drop,
    /// reserve and only then submit, or go on using a bind group of it, you may be using another buffer's
    /// memory. A runtime that does that needs [`new`](Self::new), or scopes.
    pub fn recycled<'a>(
        memory: &WgpuMemory,
        request: impl Into<Request<'a>>,
        contents: Contents,
    ) -> Result<Self, Error> {
        Ok(Self::own(memory, contents.fill(memory, memory.reserve_with(request.into())?)?))
    }

    /// Like [`recycled`](Self::recycled), and awaits the device where that would block.
    pub async fn recycled_async<'a>(
        memory: &WgpuMemory,
        request: impl Into<Request<'a>>,
        contents: Contents,
    ) -> Result<Self, Error> {
        Ok(Self::own(memory, contents.fill(memory, memory.reserve_async(request).await?)?))
    }

    fn own(memory: &WgpuMemory, handle: WgpuHandle) -> Self {
        let _hold = handle.bind();
        // With no room, a request for nothing has no page.
        if handle.alloc_len() > 0 {
            memory.storage().spare(_hold.resource());
        }
        #[cfg_attr(target_family = "wasm", allow(clippy::arc_with_non_send_sync))]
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
