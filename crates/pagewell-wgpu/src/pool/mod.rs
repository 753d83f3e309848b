//! `WgpuPool`, which has all that a runtime needs for its buffers.
//!
//! Each file uses only the files that are listed below it.
//!
//! ```text
//! encoder     records commands
//! binder      holds an encoder's buffers, and finds its bind groups
//! shared      what the pool and its encoders share
//! conflicts   bindings that one dispatch cannot have together
//! bind_group  layouts, and what a dispatch binds
//! buffer      the buffer type
//! repeats     the same buffers for a step that repeats
//! cache       wgpu's bind groups
//! constants   the ring of per-dispatch constants
//! zeros       zeroing at the first use
//! recording   wgpu's encoder and pass
//! poller      the thread behind awaited reads
//! ```

pub(crate) mod bind_group;
mod binder;
pub(crate) mod buffer;
mod cache;
mod conflicts;
mod constants;
pub(crate) mod encoder;
#[cfg(not(target_family = "wasm"))]
mod poller;
mod recording;
mod repeats;
mod shared;
mod zeros;

use std::sync::Arc;

use pagewell::{Error, MemoryConfiguration, Request};

use self::bind_group::Layout;
use self::buffer::Buffer;
use self::encoder::Encoder;
use self::shared::Shared;
use self::zeros::Debt;
use crate::aliases::{WgpuHandle, WgpuMemory};
use crate::staging::{ReadBack, Staging};
use crate::storage::device::WgpuStorage;
use crate::storage::transfer::BATCH;

/// The buffers, bind groups and constants of one device. It is cheap to clone, and any thread can
/// use it. [The crate's front page](crate) has an example.
///
/// Like `Queue::submit`, any call may run the callbacks that you have given wgpu.
#[derive(Clone, Debug)]
pub struct WgpuPool {
    shared: Arc<Shared>,
    /// The mappable buffers for reads. They lie in the host's memory, so the limit leaves them out.
    reads: Staging,
    #[cfg(not(target_family = "wasm"))]
    poller: Arc<std::sync::OnceLock<poller::Poller>>,
}

impl WgpuPool {
    /// Makes a pool, from a [`Preset`](pagewell::Preset) or a [`MemoryConfiguration`].
    pub fn new(
        device: &wgpu::Device,
        queue: &wgpu::Queue,
        config: impl Into<MemoryConfiguration>,
    ) -> Result<Self, Error> {
        let storage = WgpuStorage::new(device, queue);
        Ok(Self {
            reads: Staging::for_snapshots(&storage)?,
            shared: Arc::new(Shared::new(WgpuMemory::new(storage, config)?)),
            #[cfg(not(target_family = "wasm"))]
            poller: Arc::default(),
        })
    }

    /// Takes a buffer of zeros. `request` is a size in bytes, or a [`Request`] that also has a label
    /// or [other usage flags](crate::kind) than `STORAGE | COPY_SRC | COPY_DST`.
    ///
    /// The zeroing is put off until the first use, and is skipped if that is a
    /// [`write`](Self::write) of the whole buffer.
    ///
    /// # Errors
    ///
    /// As for [`reserve_with`](pagewell::MemoryManagement::reserve_with).
    pub fn buffer<'a>(&self, request: impl Into<Request<'a>>) -> Result<Buffer, Error> {
        self.zeroed(self.shared.reserve(request.into())?)
    }

    /// Like [`buffer`](Self::buffer), and awaits the device where that would block. In a browser,
    /// only this form learns that the device had no room.
    pub async fn buffer_async<'a>(&self, request: impl Into<Request<'a>>) -> Result<Buffer, Error> {
        self.shared.cache.evict_released();
        self.zeroed(self.memory().reserve_async(request).await?)
    }

    fn zeroed(&self, handle: WgpuHandle) -> Result<Buffer, Error> {
        let buffer = Buffer::new(handle, Some(Debt::default()));
        self.shared.check_reachable(&buffer)?;
        buffer.whole_place().check_clearable().map(|()| buffer)
    }

    /// Like [`buffer`](Self::buffer), but the contents are undefined. It is for a buffer that a
    /// kernel writes before anything reads it.
    pub fn uninitialised<'a>(&self, request: impl Into<Request<'a>>) -> Result<Buffer, Error> {
        Ok(Buffer::new(self.shared.reserve(request.into())?, None))
    }

    /// Writes `data` to the start of `buffer`; take a [slice](Buffer::slice) to write elsewhere.
    ///
    /// Like `Queue::write_buffer`, the write comes after all that has been submitted, and before
    /// all that has not. So you can record an encoder ahead of time, and write its input just
    /// before you submit it. The call may wait for the device while more than 16 MiB of earlier
    /// writes are on their way. More than 8 MiB are written in pieces, and what another thread
    /// submits meanwhile may run between them.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if `data` is too long, and [`Error::Misaligned`] if it would cover
    /// part of a four-byte word other than the buffer's last. [`Error::InvalidState`] for a
    /// [temporary](Encoder::temporary) whose encoder is not yet submitted.
    pub fn write(&self, buffer: &Buffer, data: &[u8]) -> Result<(), Error> {
        self.shared.write(buffer, data)
    }

    /// Waits for all that has been submitted, and returns the contents of `buffer`. A browser
    /// cannot wait, so use [`read_async`](Self::read_async) there. More than 8 MiB are read in pieces,
    /// and what another thread submits meanwhile may run between them.
    pub fn read(&self, buffer: &Buffer) -> Result<Vec<u8>, Error> {
        self.shared.check_reachable(buffer)?;
        let mut bytes = Vec::with_capacity(buffer.len() as usize);
        for start in (0..buffer.len()).step_by(BATCH as usize) {
            let piece = buffer.slice(start..buffer.len().min(start + BATCH))?;
            self.snapshot(&piece)?.wait_submitted(|piece| bytes.extend_from_slice(piece))?;
        }
        Ok(bytes)
    }

    /// Like [`read`](Self::read), but never blocks. The result is the contents as of this call,
    /// whatever is submitted before you await it.
    ///
    /// You need not poll the device. On native, the first call starts a thread that does.
    pub fn read_async(
        &self,
        buffer: &Buffer,
    ) -> impl Future<Output = Result<Vec<u8>, Error>> + use<> {
        let read = self.snapshot(buffer).and_then(|read| self.poll_until_done().map(|()| read));
        async move { read?.await }
    }

    fn snapshot(&self, buffer: &Buffer) -> Result<ReadBack, Error> {
        self.shared.check_reachable(buffer)?;
        self.shared.zero(buffer)?;
        self.reads.snapshot(&buffer.handle, buffer.start, buffer.len())
    }

    /// A browser polls the device by itself.
    fn poll_until_done(&self) -> Result<(), Error> {
        #[cfg(not(target_family = "wasm"))]
        {
            let storage = self.shared.storage();
            if !self.poller.get_or_init(|| poller::Poller::start(storage.clone())).poll_until_done()
            {
                storage.wait()?;
            }
        }
        Ok(())
    }

    /// Creates a bind group layout. Set `has_dynamic_offset` on the uniforms that will get
    /// [constants](crate::BindGroup::constants), so that one cached bind group serves all their
    /// values.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidCommand`] if wgpu refuses the entries.
    pub fn layout(&self, entries: &[wgpu::BindGroupLayoutEntry]) -> Result<Layout, Error> {
        let descriptor = wgpu::BindGroupLayoutDescriptor { label: None, entries };
        let create = || self.shared.storage().device().create_bind_group_layout(&descriptor);
        Ok(Layout::describe(self.shared.validate(create)?, entries.into()))
    }

    /// Starts an encoder.
    pub fn encoder(&self) -> Encoder {
        Encoder::new(self.shared.clone())
    }

    /// Submits the commands of `encoders`, in order.
    ///
    /// # Errors
    ///
    /// As for [`Encoder::finish`]. None of the commands then runs.
    pub fn submit(&self, encoders: impl IntoIterator<Item = Encoder>) -> Result<(), Error> {
        self.shared.cache.evict_released();
        let submitted = Encoder::submit(&self.shared, encoders.into_iter().collect());
        self.shared.storage().check_not_known_lost()?;
        submitted
    }

    /// Gives back all the memory that no buffer or encoder uses, and empties the cache of bind
    /// groups.
    pub fn trim(&self) -> Result<(), Error> {
        self.shared.cache.clear();
        self.shared.rings.forget();
        self.reads.trim()?;
        self.memory().trim()
    }

    /// The manager, for its counters, its limit, snapshots and traces.
    pub fn memory(&self) -> &WgpuMemory {
        &self.shared.memory
    }

    /// How many of wgpu's bind groups the pool has created so far. In a workload that repeats, the
    /// number stops growing.
    pub fn bind_groups_created(&self) -> u64 {
        self.shared.cache.groups().created
    }

    /// How many of wgpu's bind groups are in the cache now.
    pub fn bind_groups_cached(&self) -> usize {
        self.shared.cache.groups().len()
    }
}
