//! Memory for a runtime that submits what it records before it reserves again.

use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pagewell::{Binding, Error, Request, Scope};

use crate::{WgpuBinding, WgpuHandle, WgpuMemory, WgpuStorage};

/// Like [`reserve_with`](pagewell::MemoryManagement::reserve_with), and zeroes the memory, as wgpu
/// does that of a new buffer. That costs a submit, which
/// [`EncoderScope::reserve_zeroed`](crate::EncoderScope::reserve_zeroed) does not. The kind must have
/// `COPY_DST`.
pub fn reserve_zeroed<'a>(
    memory: &WgpuMemory,
    request: impl Into<Request<'a>>,
) -> Result<WgpuHandle, Error> {
    let handle = memory.reserve_with(request.into())?;
    if handle.is_in_open_scope() {
        return Err(Error::InvalidState(
            "a temporary is zeroed by its own encoder: use `EncoderScope::reserve_zeroed`",
        ));
    }
    let binding = handle.bind();
    memory.storage().submit(|encoder| WgpuBinding::new(&binding).clear(encoder))??;
    Ok(handle)
}

/// The scope of the commands that were recorded since the last reserve, once a [`PooledBuffer`] has
/// been dropped. It keeps that drop from releasing a buffer that they use.
#[derive(Clone, Debug, Default)]
pub(crate) struct Recording(Arc<Mutex<Option<Scope>>>);

impl Recording {
    fn lock(&self) -> MutexGuard<'_, Option<Scope>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The runtime is reserving or trimming, so it has submitted.
    pub(crate) fn end(&self) {
        *self.lock() = None;
    }
}

/// Stands in for a `wgpu::Buffer`, and needs no [`EncoderScope`](crate::EncoderScope). Clones share
/// the memory, and the last drop returns it. It derefs to its [`WgpuBinding`], which has
/// `binding_resource`, `size`, `buffer` and `offset`.
///
/// # What it assumes
///
/// Commands that use the buffer are submitted before the next reserve, trim, cleanup or change of a
/// limit that follows its drop, on any thread. So you may drop it between recording and submitting, but
/// not record, drop, reserve and only then submit: the new buffer could be the same memory, and a
/// `write_buffer` to it would overtake the commands. A runtime that does that needs scopes.
///
/// ```no_run
/// # use pagewell_wgpu::{PooledBuffer, WgpuMemory, wgpu};
/// # fn run(memory: WgpuMemory, mut encoder: wgpu::CommandEncoder) -> Result<(), pagewell::Error> {
/// let (from, to) = (PooledBuffer::zeroed(&memory, 4096)?, PooledBuffer::new(&memory, 4096)?);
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
    recording: Recording,
}

impl Drop for Owned {
    fn drop(&mut self) {
        // This fails only for a temporary of an open encoder, which holds the memory anyway.
        let _ = self.handle.use_in(self.recording.lock().get_or_insert_default());
    }
}

impl PooledBuffer {
    /// Reserves a buffer, whose contents are whatever was there before.
    pub fn new<'a>(memory: &WgpuMemory, request: impl Into<Request<'a>>) -> Result<Self, Error> {
        memory.storage().recording.end();
        Ok(Self::own(memory, memory.reserve_with(request.into())?))
    }

    /// Reserves a buffer of zeros, by [`reserve_zeroed`].
    pub fn zeroed<'a>(memory: &WgpuMemory, request: impl Into<Request<'a>>) -> Result<Self, Error> {
        memory.storage().recording.end();
        Ok(Self::own(memory, reserve_zeroed(memory, request)?))
    }

    /// Like [`new`](Self::new), and awaits the device where that would block.
    pub async fn new_async<'a>(
        memory: &WgpuMemory,
        request: impl Into<Request<'a>>,
    ) -> Result<Self, Error> {
        memory.storage().recording.end();
        Ok(Self::own(memory, memory.reserve_async(request).await?))
    }

    fn own(memory: &WgpuMemory, handle: WgpuHandle) -> Self {
        let (_hold, recording) = (handle.bind(), memory.storage().recording.clone());
        #[cfg_attr(target_family = "wasm", allow(clippy::arc_with_non_send_sync))]
        Self(Arc::new(Owned { range: WgpuBinding::new(&_hold), handle, _hold, recording }))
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
