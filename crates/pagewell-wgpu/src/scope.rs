//! Binds memory for one encoder.

use pagewell::{Binding, Error, GrowableBuffer, PageId, Request, Scope, Slice};

use crate::storage::WORD;
use crate::{WgpuHandle, WgpuMemory, WgpuStorage};

/// Stands for one command encoder. What is bound through it is held until the encoder has been
/// submitted or dropped, so encoders can be submitted in any order.
///
/// wgpu tells of a submission only once its work is done and the device has been polled. Call
/// [`submitted`](Self::submitted) to free the memory sooner.
#[derive(Clone, Debug)]
pub struct EncoderScope(Scope);

/// wgpu drops a callback after running it, or unrun along with its encoder.
struct EndOnDrop(Scope);

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        self.0.end();
    }
}

impl EncoderScope {
    /// Makes the scope of `encoder`.
    pub fn new(encoder: &wgpu::CommandEncoder) -> Self {
        let scope = Scope::new();
        let end = EndOnDrop(scope.clone());
        encoder.on_submitted_work_done(move || drop(end));
        Self(scope)
    }

    /// Reserves a temporary, which may be memory that this encoder's earlier commands use. Until the
    /// encoder is submitted, no other encoder can bind it, and `queue.write_buffer` must not write it.
    pub fn reserve<'a>(
        &'a self,
        memory: &WgpuMemory,
        request: impl Into<Request<'a>>,
    ) -> Result<WgpuHandle, Error> {
        memory.reserve_with(request.into().within(&self.0))
    }

    /// Binds an allocation for this encoder's commands.
    pub fn bind(&self, handle: &WgpuHandle) -> Result<WgpuBinding, Error> {
        handle.use_in(&self.0).map(|()| WgpuBinding::new(&handle.bind()))
    }

    /// Binds a sub-range, which must start at a multiple of the device's offset alignment.
    pub fn bind_slice(&self, slice: &Slice<WgpuStorage>) -> Result<WgpuBinding, Error> {
        // The word that an empty binding shows must lie in the allocation, even at its very end.
        let binding =
            if slice.is_empty() { slice.handle().slice(..0)?.bind()? } else { slice.bind()? };
        slice.handle().use_in(&self.0).map(|()| WgpuBinding::new(&binding))
    }

    /// Binds the present length of a growable buffer.
    pub fn bind_growable(
        &self,
        buffer: &GrowableBuffer<WgpuStorage>,
    ) -> Result<WgpuBinding, Error> {
        buffer.use_in(&self.0).map(|()| WgpuBinding::new(&buffer.bind()))
    }

    /// Says that the encoder's commands have been passed to `queue.submit`. Calling it earlier
    /// would let their memory be reused under them.
    pub fn submitted(self) {
        self.0.end();
    }
}

/// A range of a buffer, for the commands of the encoder that it was bound for.
#[derive(Clone, Debug)]
pub struct WgpuBinding {
    buffer: wgpu::Buffer,
    page: PageId,
    offset: u64,
    size: u64,
}

impl WgpuBinding {
    fn new(binding: &Binding<WgpuStorage>) -> Self {
        Self {
            buffer: binding.resource().clone(),
            page: binding.page_id(),
            offset: binding.offset(),
            size: binding.size(),
        }
    }

    /// The range, for a bind group. wgpu binds whole words and at least one, so a length that is not
    /// a multiple of four also shows up to four bytes of the same allocation, and never a neighbour.
    pub fn binding_resource(&self) -> wgpu::BindingResource<'_> {
        let size = wgpu::BufferSize::new(self.size.max(1).next_multiple_of(WORD));
        wgpu::BindingResource::Buffer(wgpu::BufferBinding {
            buffer: &self.buffer,
            offset: self.offset,
            size,
        })
    }

    /// The buffer that the range lies in.
    pub fn buffer(&self) -> &wgpu::Buffer {
        &self.buffer
    }

    /// Where the range starts.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The bytes that were asked for.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Names the buffer, for caches of bind groups. Bind the memory again for each encoder, even
    /// where its bind group is cached.
    pub fn page_id(&self) -> PageId {
        self.page
    }
}
