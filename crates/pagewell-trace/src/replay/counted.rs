//! Counts the calls that reach a storage, so that no figure depends on the manager's own counters.

use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll};

use pagewell::storage::{CopyRange, Inspector, Limits, StorageError};
use pagewell::{ComputeStorage, MemoryKind};

/// What a [`Counted`] storage has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Bytes of the pages and frames that exist.
    pub bytes_reserved: u64,
    /// Their peak.
    pub peak_bytes_reserved: u64,
    /// Bytes of the frames in host memory, which the figures above leave out.
    pub(crate) bytes_on_host: u64,
    /// Their peak.
    pub(crate) peak_bytes_on_host: u64,
    /// Pages created, released, mapped and unmapped, each counted.
    pub storage_calls: u64,
    /// Waits for a fence.
    pub host_waits: u64,
    /// Waits of a stream for a fence.
    pub device_waits: u64,
}

/// A storage that passes every call on, and keeps [`Counts`].
#[derive(Debug)]
pub struct Counted<S> {
    inner: S,
    counts: Mutex<Counts>,
}

/// A page of a [`Counted`] storage.
#[derive(Debug)]
pub struct CountedPage<P> {
    inner: P,
    /// Zero for an address range.
    size: u64,
    is_on_host: bool,
}

impl<S: ComputeStorage> Counted<S> {
    /// Starts counting at zero.
    pub fn new(inner: S) -> Self {
        Self { inner, counts: Mutex::default() }
    }

    /// The counts so far.
    pub fn counts(&self) -> Counts {
        self.count(|counts| *counts)
    }

    fn count<T>(&self, change: impl FnOnce(&mut Counts) -> T) -> T {
        change(&mut self.counts.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn created(&self, inner: S::Page, size: u64) -> CountedPage<S::Page> {
        self.count(|counts| {
            counts.bytes_reserved += size;
            counts.peak_bytes_reserved = counts.peak_bytes_reserved.max(counts.bytes_reserved);
            counts.storage_calls += 1;
        });
        CountedPage { inner, size, is_on_host: false }
    }
}

impl<S: ComputeStorage> ComputeStorage for Counted<S> {
    type Page = CountedPage<S::Page>;
    type Resource = S::Resource;
    type Stream = S::Stream;
    type Fence = S::Fence;

    fn limits(&self, kind: MemoryKind) -> Result<Limits, StorageError> {
        self.inner.limits(kind)
    }

    fn create(&self, kind: MemoryKind, size: u64) -> Result<Self::Page, StorageError> {
        Ok(self.created(self.inner.create(kind, size)?, size))
    }

    fn release(&self, page: Self::Page) {
        self.count(|counts| {
            *(if page.is_on_host {
                &mut counts.bytes_on_host
            } else {
                &mut counts.bytes_reserved
            }) -= page.size;
            counts.storage_calls += u64::from(page.size > 0);
        });
        self.inner.release(page.inner);
    }

    fn resolve(&self, page: &Self::Page) -> S::Resource {
        self.inner.resolve(&page.inner)
    }

    fn default_stream(&self) -> S::Stream {
        self.inner.default_stream()
    }

    fn record_fence(&self, stream: &S::Stream) -> Result<S::Fence, StorageError> {
        self.inner.record_fence(stream)
    }

    fn free_memory(&self, kind: MemoryKind) -> Option<u64> {
        self.inner.free_memory(kind)
    }

    fn overhead(&self, kind: MemoryKind, reserved: u64, allowed: u64) -> u64 {
        self.inner.overhead(kind, reserved, allowed)
    }

    fn record_device_fence(&self) -> Result<S::Fence, StorageError> {
        self.inner.record_device_fence()
    }

    fn poll_fence(&self, fence: &S::Fence) -> Result<bool, StorageError> {
        self.inner.poll_fence(fence)
    }

    fn wait_fence(&self, fence: &S::Fence) -> Result<(), StorageError> {
        self.count(|counts| counts.host_waits += 1);
        self.inner.wait_fence(fence)
    }

    fn progress(&self) {
        self.inner.progress();
    }

    fn await_fence(
        &self,
        fence: &S::Fence,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), StorageError>> {
        self.inner.await_fence(fence, context)
    }

    fn create_labelled(
        &self,
        kind: MemoryKind,
        size: u64,
        label: &str,
    ) -> Result<Self::Page, StorageError> {
        Ok(self.created(self.inner.create_labelled(kind, size, label)?, size))
    }

    fn reset(&self, resource: &S::Resource) -> Result<(), StorageError> {
        self.inner.reset(resource)
    }

    fn confirm_pages(
        &self,
        calls: &mut dyn FnMut(),
    ) -> impl Future<Output = Result<(), StorageError>> + use<S> {
        self.inner.confirm_pages(calls)
    }

    fn wait_on_device(&self, stream: &S::Stream, fence: &S::Fence) -> Result<(), StorageError> {
        self.count(|counts| counts.device_waits += 1);
        self.inner.wait_on_device(stream, fence)
    }

    fn empty_resource(&self, kind: MemoryKind) -> Option<S::Resource> {
        self.inner.empty_resource(kind)
    }

    fn address(&self, resource: &S::Resource) -> u64 {
        self.inner.address(resource)
    }

    unsafe fn write(
        &self,
        stream: &S::Stream,
        to: &S::Resource,
        offset: u64,
        data: &[u8],
    ) -> Result<(), StorageError> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.inner.write(stream, to, offset, data) }
    }

    unsafe fn read(
        &self,
        stream: &S::Stream,
        from: &S::Resource,
        offset: u64,
        data: &mut [u8],
    ) -> Result<(), StorageError> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.inner.read(stream, from, offset, data) }
    }

    unsafe fn copy(
        &self,
        stream: &S::Stream,
        copies: &[CopyRange<S::Resource>],
    ) -> Result<(), StorageError> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.inner.copy(stream, copies) }
    }

    fn inspector(&self) -> Option<&dyn Inspector<S::Resource, S::Stream>> {
        self.inner.inspector()
    }

    fn reserve_range(&self, kind: MemoryKind, size: u64) -> Result<Self::Page, StorageError> {
        Ok(CountedPage { inner: self.inner.reserve_range(kind, size)?, size: 0, is_on_host: false })
    }

    fn create_frame(&self, kind: MemoryKind, size: u64) -> Result<Self::Page, StorageError> {
        Ok(self.created(self.inner.create_frame(kind, size)?, size))
    }

    fn create_host_frame(&self, size: u64) -> Result<Self::Page, StorageError> {
        let inner = self.inner.create_host_frame(size)?;
        self.count(|counts| {
            counts.bytes_on_host += size;
            counts.peak_bytes_on_host = counts.peak_bytes_on_host.max(counts.bytes_on_host);
            counts.storage_calls += 1;
        });
        Ok(CountedPage { inner, size, is_on_host: true })
    }

    fn map(
        &self,
        range: &Self::Page,
        offset: u64,
        frames: &[&Self::Page],
    ) -> Result<(), StorageError> {
        self.inner.map(
            &range.inner,
            offset,
            &frames.iter().map(|frame| &frame.inner).collect::<Vec<_>>(),
        )?;
        self.count(|counts| counts.storage_calls += frames.len() as u64);
        Ok(())
    }

    fn unmap(&self, range: &Self::Page, offset: u64, size: u64) -> Result<(), StorageError> {
        self.inner.unmap(&range.inner, offset, size)?;
        self.count(|counts| counts.storage_calls += 1);
        Ok(())
    }
}
