//! Pooled buffers for uploads and read-back.

pub(crate) mod checks;
mod lease;
mod lender;
mod read_back;

use std::sync::Arc;

use pagewell::config::Period;
use pagewell::pool::Classes;
use pagewell::{Error, MemoryConfiguration, MemoryUsage, PoolConfiguration, Preset};
use wgpu::CommandEncoder;

use self::lease::{Lease, Term};
use self::lender::{DOWNLOAD, Lender, UPLOAD};
pub use self::read_back::ReadBack;
use crate::aliases::{WgpuHandle, WgpuMemory};
use crate::scope::EncoderScope;
use crate::storage::device::WgpuStorage;
use crate::storage::transfer::{WORD, words};
use crate::version;

/// The largest piece that a transfer is cut into.
const PIECE: u64 = 16 << 20;
/// A program reads far less often than it reserves, so unused snapshot buffers are swept sooner
/// than other memory is.
const SNAPSHOT_CLEANUP: Period = Period::Reserves(1024);

/// Moves bytes to and from the GPU through pooled staging buffers. The buffers never total more
/// than the limit given to [`new`](Self::new), and do not count against the limit of your own
/// manager.
///
/// | | in an encoder of yours | blocking | async |
/// |---|---|---|---|
/// | to the GPU | [`upload`](Self::upload) | [`write`](Self::write) | [`write_async`](Self::write_async) |
/// | from it | [`read_back`](Self::read_back) | [`read`](Self::read) | [`read_async`](Self::read_async) |
///
/// The blocking and async calls split the data into pieces and submit a copy for each, so the data
/// may be larger than the limit. On native, the async calls make progress only while something
/// polls the device.
///
/// An upload must start at a multiple of four bytes. It must end at a multiple of four bytes, or at
/// the end of the allocation. On native, dropping the last clone of a `Staging` waits for the
/// transfers that have been submitted.
///
/// ```no_run
/// # fn run(memory: pagewell_wgpu::WgpuMemory) -> Result<(), pagewell::Error> {
/// let staging = pagewell_wgpu::Staging::new(memory.storage(), 64 << 20)?;
/// let (weights, mut first) = (memory.reserve(200 << 20)?, [0; 4]);
/// staging.write(&weights, 0, &vec![7; 200 << 20])?;
/// staging.read(&weights, 0, &mut first)?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Staging {
    lender: Lender,
    piece: u64,
    _settle: Arc<SettleOnDrop>,
}

/// Waits for the device when the last `Staging` is dropped, to break a cycle of references. The
/// device owns its pending callbacks, the callbacks own the buffers in flight, and the buffers keep
/// the device alive. None of them is freed until the callbacks have run.
#[derive(Debug)]
struct SettleOnDrop(WgpuMemory);

impl Drop for SettleOnDrop {
    fn drop(&mut self) {
        if self.0.totals().number_allocs > 0 {
            let _ = self.0.storage().wait();
        }
    }
}

impl Staging {
    /// Makes an empty pool that will hold at most `limit` bytes.
    pub fn new(storage: &WgpuStorage, limit: u64) -> Result<Self, Error> {
        let pool =
            PoolConfiguration::size_class().classes(Classes::Steps(4)).smallest(limit.min(256));
        // The headroom is generous because reuse matters more here than a small footprint, which
        // the limit bounds anyway.
        let config = MemoryConfiguration::new().limit(limit).pool(pool.headroom(4.0));
        let memory = WgpuMemory::new(storage.clone(), config.check(false))?;
        let piece =
            1 << (limit / 4).min(memory.largest_request(UPLOAD)?).clamp(WORD, PIECE).ilog2();
        Ok(Self::on(memory, piece))
    }

    /// Makes a pool for [`snapshot`](Self::snapshot), with no limit.
    pub(crate) fn for_snapshots(storage: &WgpuStorage) -> Result<Self, Error> {
        let config = MemoryConfiguration::from(Preset::Exclusive).cleanup(SNAPSHOT_CLEANUP);
        Ok(Self::on(WgpuMemory::new(storage.clone(), config.check(false))?, PIECE))
    }

    fn on(memory: WgpuMemory, piece: u64) -> Self {
        let _settle = Arc::new(SettleOnDrop(memory.clone()));
        Self { lender: Lender::new(memory), piece, _settle }
    }

    /// Submits one copy of `len` bytes at `offset` of `source`, whatever encoders are open.
    pub(crate) fn snapshot(
        &self,
        source: &WgpuHandle,
        offset: u64,
        len: u64,
    ) -> Result<ReadBack, Error> {
        checks::download(source, offset, len)?;
        let lease = self.lender.lease(DOWNLOAD, words(offset, len).1, Term::Callers)?;
        self.submit_download(lease, source, offset, len)
    }

    /// The counters of the staging memory.
    pub fn usage(&self) -> MemoryUsage {
        self.lender.memory.usage()
    }

    /// Releases the staging buffers that are not in use.
    pub fn trim(&self) -> Result<(), Error> {
        self.lender.memory.trim()
    }

    fn storage(&self) -> &WgpuStorage {
        self.lender.memory.storage()
    }

    /// Records an upload of `data` to `offset` of `target`, in order with the other commands of
    /// `encoder`, whose scope is `scope`.
    ///
    /// The staging memory is in use until the encoder's work is done. If unsubmitted encoders have
    /// used up the limit, it fails with `OutOfMemory` and records nothing: submit them first.
    pub fn upload(
        &self,
        encoder: &mut CommandEncoder,
        scope: &EncoderScope,
        target: &WgpuHandle,
        offset: u64,
        data: &[u8],
    ) -> Result<(), Error> {
        scope.check_encoder(encoder)?;
        checks::upload(target, offset, data)?;
        let leases = data
            .chunks(self.piece as usize)
            .map(|piece| self.lender.lease(UPLOAD, piece.len() as u64, Term::Callers));
        let leases = leases.collect::<Result<Vec<_>, _>>()?;
        let binding = scope.bind(target)?;
        for ((offset, piece), lease) in self.pieces(binding.offset() + offset, data).zip(leases) {
            self.record_upload(encoder, lease, binding.buffer(), offset, piece)?;
        }
        Ok(())
    }

    /// Uploads `data` to `offset` of `target`, after all that has been submitted. It blocks only
    /// while the staging memory is full.
    pub fn write(&self, target: &WgpuHandle, offset: u64, data: &[u8]) -> Result<(), Error> {
        checks::upload(target, offset, data)?;
        checks::submitted(self.storage(), target)?;
        self.pieces(offset, data).try_for_each(|(offset, piece)| {
            self.submit_upload(
                self.lender.lease(UPLOAD, piece.len() as u64, Term::Brief)?,
                target,
                offset,
                piece,
            )
        })
    }

    /// Like [`write`](Self::write), and awaits room where that would block.
    pub async fn write_async(
        &self,
        target: &WgpuHandle,
        offset: u64,
        data: &[u8],
    ) -> Result<(), Error> {
        checks::upload(target, offset, data)?;
        checks::submitted_async(self.storage(), target).await?;
        for (offset, piece) in self.pieces(offset, data) {
            self.submit_upload(
                self.lender.lease_async(UPLOAD, piece.len() as u64, Term::Brief).await?,
                target,
                offset,
                piece,
            )?;
        }
        Ok(())
    }

    /// Records a copy of `len` bytes at `offset` of `source`, in order with the other commands of
    /// `encoder`, whose scope is `scope`. The copy uses one staging buffer, so `len` must fit in
    /// the limit.
    pub fn read_back(
        &self,
        encoder: &mut CommandEncoder,
        scope: &EncoderScope,
        source: &WgpuHandle,
        offset: u64,
        len: u64,
    ) -> Result<ReadBack, Error> {
        scope.check_encoder(encoder)?;
        checks::download(source, offset, len)?;
        let lease = self.lender.lease(DOWNLOAD, words(offset, len).1, Term::Callers)?;
        let binding = scope.bind(source)?;
        Ok(self.record_download(encoder, lease, binding.buffer(), binding.offset() + offset, len))
    }

    /// Fills `data` from `offset` of `source`, after all that has been submitted.
    pub fn read(&self, source: &WgpuHandle, offset: u64, data: &mut [u8]) -> Result<(), Error> {
        checks::download(source, offset, data.len() as u64)?;
        checks::submitted(self.storage(), source)?;
        for (at, piece) in (0..).zip(data.chunks_mut(self.piece as usize)) {
            let (offset, len) = (offset + at * self.piece, piece.len() as u64);
            let lease = self.lender.lease(DOWNLOAD, words(offset, len).1, Term::Brief)?;
            self.submit_download(lease, source, offset, len)?
                .wait_submitted(|bytes| piece.copy_from_slice(bytes))?;
        }
        Ok(())
    }

    /// Like [`read`](Self::read), and never blocks.
    pub async fn read_async(
        &self,
        source: &WgpuHandle,
        offset: u64,
        data: &mut [u8],
    ) -> Result<(), Error> {
        checks::download(source, offset, data.len() as u64)?;
        checks::submitted_async(self.storage(), source).await?;
        for (at, piece) in (0..).zip(data.chunks_mut(self.piece as usize)) {
            let (offset, len) = (offset + at * self.piece, piece.len() as u64);
            let lease =
                self.lender.lease_async(DOWNLOAD, words(offset, len).1, Term::Callers).await?;
            piece.copy_from_slice(&self.submit_download(lease, source, offset, len)?.await?);
        }
        Ok(())
    }

    fn pieces<'a>(
        &self,
        offset: u64,
        data: &'a [u8],
    ) -> impl Iterator<Item = (u64, &'a [u8])> + use<'a> {
        (offset..).step_by(self.piece as usize).zip(data.chunks(self.piece as usize))
    }

    fn record_upload(
        &self,
        encoder: &mut CommandEncoder,
        lease: Lease,
        to: &wgpu::Buffer,
        offset: u64,
        data: &[u8],
    ) -> Result<(), Error> {
        let size = (data.len() as u64).next_multiple_of(WORD);
        self.storage().check_alive()?;
        let mut view = version::mapped_mut(&lease.buffer, size)
            .map_err(|error| self.storage().explain(error))?;
        view.slice(..data.len()).copy_from_slice(data);
        view.slice(data.len()..).fill(0);
        drop(view);
        lease.buffer.unmap();
        encoder.copy_buffer_to_buffer(&lease.buffer, 0, to, offset, size);
        lease.return_after(encoder);
        Ok(())
    }

    fn submit_upload(
        &self,
        lease: Lease,
        target: &WgpuHandle,
        offset: u64,
        data: &[u8],
    ) -> Result<(), Error> {
        let binding = target.bind();
        self.storage().submit(|encoder| {
            self.record_upload(encoder, lease, binding.resource(), binding.offset() + offset, data)
        })?
    }

    fn record_download(
        &self,
        encoder: &mut CommandEncoder,
        lease: Lease,
        from: &wgpu::Buffer,
        offset: u64,
        len: u64,
    ) -> ReadBack {
        let (start, size) = words(offset, len);
        encoder.copy_buffer_to_buffer(from, start, &lease.buffer, 0, size);
        let skip = (offset - start) as usize;
        ReadBack::after(encoder, self.storage(), lease, skip..skip + len as usize)
    }

    fn submit_download(
        &self,
        lease: Lease,
        source: &WgpuHandle,
        offset: u64,
        len: u64,
    ) -> Result<ReadBack, Error> {
        let binding = source.bind();
        Ok(self.storage().submit(|encoder| {
            self.record_download(encoder, lease, binding.resource(), binding.offset() + offset, len)
        })?)
    }
}
