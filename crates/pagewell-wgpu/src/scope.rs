//! Binds memory for one encoder.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use pagewell::{Error, GrowableBuffer, Request, Scope, Slice};

use crate::aliases::{WgpuHandle, WgpuMemory};
use crate::binding::WgpuBinding;
use crate::storage::device::WgpuStorage;

/// Stands for one command encoder. What is bound through it is held until the encoder has been
/// submitted or dropped, so encoders can be submitted in any order.
///
/// wgpu tells of a submission only once its work is done and the device has been polled. Call
/// [`submitted`](Self::submitted) to free the memory sooner.
///
/// A call that is also given an encoder fails unless it is this one, and every call fails once the
/// encoder is known to be submitted or dropped. A binding that is recorded in another encoder cannot
/// be seen.
#[derive(Clone, Debug)]
pub struct EncoderScope {
    scope: Scope,
    /// Its `identity`.
    encoder: u64,
}

/// Tells an encoder from the others that exist.
fn identity(encoder: &wgpu::CommandEncoder) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(encoder)
}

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

    /// Reserves a temporary, which may be memory that this encoder's earlier commands use. Until the
    /// encoder is submitted, no other encoder can bind it, and `queue.write_buffer` must not write it.
    pub fn reserve<'a>(
        &'a self,
        memory: &WgpuMemory,
        request: impl Into<Request<'a>>,
    ) -> Result<WgpuHandle, Error> {
        memory.reserve_with(request.into().within(self.open()?))
    }

    /// Like [`reserve`](Self::reserve), and records in `encoder`, which is this scope's, a command that
    /// zeroes the memory.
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
        // The word that an empty binding shows must lie in the allocation, even at its very end.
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

    /// Says that the encoder's commands have been passed to `queue.submit`. Calling it earlier
    /// would let their memory be reused under them.
    pub fn submitted(self) {
        self.scope.end();
    }
}
