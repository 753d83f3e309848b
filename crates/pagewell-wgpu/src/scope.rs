//! Binds memory for one encoder.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use pagewell::{Error, GrowableBuffer, Request, Scope, Slice};

use crate::aliases::{WgpuHandle, WgpuMemory};
use crate::binding::WgpuBinding;
use crate::storage::device::WgpuStorage;

/// Stands for one command encoder. Memory that is bound through the scope is not reused elsewhere
/// until the encoder has been submitted or dropped, so encoders can be submitted in any order.
///
/// wgpu reports a submission only once its work is done and the device has been polled. Call
/// [`submitted`](Self::submitted) to free the memory sooner.
///
/// A call that takes both a scope and an encoder fails if the scope was made for another encoder.
/// Every call fails once the encoder is known to be submitted or dropped. The scope cannot detect
/// that you record one of its bindings in another encoder.
///
/// # What `queue.write_buffer` may write
///
/// A `queue.write_buffer` takes effect before every command that is not yet submitted.
///
/// | memory | may it be written that way? |
/// |---|---|
/// | from [`reserve`](pagewell::MemoryManagement::reserve) on the manager | yes. Every encoder that is still open sees the new bytes, so you can record first and write the input just before the submit |
/// | from [`EncoderScope::reserve`], until that encoder is submitted | no, since earlier commands may use the bytes for something else. Use [`Staging::upload`](crate::Staging::upload) |
///
/// [`MemoryManagement::write`](pagewell::MemoryManagement::write) and [`Staging::write`](crate::Staging::write) promise
/// the order of the calls, so they refuse any memory that an open encoder uses.
#[derive(Clone, Debug)]
pub struct EncoderScope {
    scope: Scope,
    /// The `identity` of the encoder that the scope was made for.
    encoder: u64,
}

/// A number that distinguishes `encoder` from every other live encoder.
fn identity(encoder: &wgpu::CommandEncoder) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(encoder)
}

/// Ends the scope when wgpu drops the callback that owns this value. wgpu does so after running the
/// callback, or without running it if the encoder is dropped, so both cases end the scope.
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
        Self { scope, encoder: identity(encoder) }
    }

    fn open(&self) -> Result<&Scope, Error> {
        let ended =
            "the encoder of this scope has been submitted or dropped; make a scope for the new one";
        Some(&self.scope).filter(|scope| scope.is_open()).ok_or(Error::InvalidState(ended))
    }

    pub(crate) fn check_encoder(&self, encoder: &wgpu::CommandEncoder) -> Result<(), Error> {
        self.open()?;
        if identity(encoder) != self.encoder {
            return Err(Error::InvalidState("this scope was made for another encoder"));
        }
        Ok(())
    }

    /// Reserves a temporary for this encoder. It may reuse memory that the encoder's earlier
    /// commands use, because commands run in order. Until the encoder is submitted, no other
    /// encoder can bind the temporary, and `queue.write_buffer` must not write it.
    pub fn reserve<'a>(
        &'a self,
        memory: &WgpuMemory,
        request: impl Into<Request<'a>>,
    ) -> Result<WgpuHandle, Error> {
        memory.reserve_with(request.into().within(self.open()?))
    }

    /// Like [`reserve`](Self::reserve), and records a command in `encoder` that zeroes the memory.
    /// `encoder` must be the encoder of this scope.
    pub fn reserve_zeroed<'a>(
        &'a self,
        memory: &WgpuMemory,
        encoder: &mut wgpu::CommandEncoder,
        request: impl Into<Request<'a>>,
    ) -> Result<WgpuHandle, Error> {
        self.check_encoder(encoder)?;
        let handle = self.reserve(memory, request)?;
        self.bind(&handle)?.clear(encoder).map(|()| handle)
    }

    /// Binds an allocation for this encoder's commands.
    pub fn bind(&self, handle: &WgpuHandle) -> Result<WgpuBinding, Error> {
        handle.use_in(self.open()?).map(|()| WgpuBinding::new(&handle.bind()))
    }

    /// Binds a sub-range, which must start at a multiple of the device's offset alignment.
    pub fn bind_slice(&self, slice: &Slice<WgpuStorage>) -> Result<WgpuBinding, Error> {
        // Even an empty binding covers one word. An empty slice at the allocation's end would put
        // that word outside the allocation, so every empty slice is bound at the start.
        let binding =
            if slice.is_empty() { slice.handle().slice(..0)?.bind()? } else { slice.bind()? };
        slice.handle().use_in(self.open()?).map(|()| WgpuBinding::new(&binding))
    }

    /// Binds the present length of a growable buffer.
    pub fn bind_growable(
        &self,
        buffer: &GrowableBuffer<WgpuStorage>,
    ) -> Result<WgpuBinding, Error> {
        buffer.use_in(self.open()?).map(|()| WgpuBinding::new(&buffer.bind()))
    }

    /// Says that the encoder's commands have been passed to `queue.submit`. If you call this before
    /// the submit, memory that the commands still need may be reused.
    pub fn submitted(self) {
        self.scope.end();
    }
}
