//! `WgpuStorage` as the manager sees it: the implementation of `ComputeStorage`.

use std::task::{Context, Poll};

use pagewell::storage::{CopyRange, Inspector, Limits, Sharing, StorageError};
use pagewell::{ComputeStorage, MemoryKind};
use wgpu::{Buffer, BufferUsages, ErrorFilter};

use super::device::{IN_BROWSER, LABEL, WgpuStorage};
use super::fences::WgpuFence;
use super::hints::BLOCK;
use super::kinds::{COPYABLE, DEFAULT_USAGE, FLAG_NAMES, MAPPABLE, is_mappable};
use crate::lock::lock;
use crate::outcome::contain;
use crate::version::usage_bits;

/// A page of [`WgpuStorage`]. Its resource is the buffer.
#[derive(Debug)]
pub struct WgpuPage(Buffer);

impl ComputeStorage for WgpuStorage {
    type Page = WgpuPage;
    type Resource = Buffer;
    type Stream = ();
    type Fence = WgpuFence;

    fn limits(&self, kind: MemoryKind) -> Result<Limits, StorageError> {
        let (usage, device) = (self.usage(kind)?, self.device_limits());
        let needs = [
            (BufferUsages::STORAGE, device.min_storage_buffer_offset_alignment),
            (BufferUsages::UNIFORM, device.min_uniform_buffer_offset_alignment),
            (BufferUsages::QUERY_RESOLVE, wgpu::QUERY_RESOLVE_BUFFER_ALIGNMENT as u32),
        ];
        let alignment = needs
            .iter()
            .filter(|(flag, _)| usage.contains(*flag))
            .map(|(_, alignment)| u64::from(*alignment))
            .fold(wgpu::MAP_ALIGNMENT, u64::max);
        let limits = Limits::new(alignment, device.max_buffer_size)
            .with_block_size(BLOCK)
            .with_deferred_release()
            .with_stable_placement()
            .with_kind_names(&FLAG_NAMES, usage_bits(DEFAULT_USAGE));
        let limits = match &self.shared.heap {
            Some(heap) if !usage.intersects(MAPPABLE) => {
                limits.with_nominal_capacity(heap.capacity)
            }
            _ => limits,
        };
        Ok(if usage & MAPPABLE == BufferUsages::MAP_READ {
            limits.with_reset()
        } else if usage.intersects(MAPPABLE) {
            limits.with_sharing(Sharing::Never)
        } else if usage.contains(COPYABLE) {
            limits.with_sharing(Sharing::Restricted).with_copy().with_access()
        } else {
            limits.with_sharing(Sharing::Restricted)
        })
    }

    fn create(&self, kind: MemoryKind, size: u64) -> Result<WgpuPage, StorageError> {
        self.create_page(self.usage(kind)?, size, None).map(WgpuPage)
    }

    fn create_labelled(
        &self,
        kind: MemoryKind,
        size: u64,
        label: &str,
    ) -> Result<WgpuPage, StorageError> {
        self.create_page(self.usage(kind)?, size, Some(label)).map(WgpuPage)
    }

    fn free_memory(&self, kind: MemoryKind) -> Option<u64> {
        self.shared.heap.as_ref().filter(|_| !is_mappable(kind))?.free_memory(self.device())
    }

    fn overhead(&self, kind: MemoryKind, reserved: u64, allowed: u64) -> u64 {
        if is_mappable(kind) {
            return 0;
        }
        let outside = lock(&self.shared.outside).bytes;
        self.shared.blocks.overhead(self.device(), reserved, outside, allowed)
    }

    fn confirm_pages(
        &self,
        calls: &mut dyn FnMut(),
    ) -> impl Future<Output = Result<(), StorageError>> + use<> {
        let scope = IN_BROWSER.then(|| self.device().push_error_scope(ErrorFilter::OutOfMemory));
        calls();
        let answer = scope.map(wgpu::ErrorScopeGuard::pop);
        async move {
            let Some(answer) = answer else { return Ok(()) };
            answer.await.map_or(Ok(()), |_| Err(StorageError::OutOfMemory))
        }
    }

    fn reset(&self, buffer: &Buffer) -> Result<(), StorageError> {
        // Older versions of wgpu report an error for unmapping a buffer that is not mapped. That
        // error is harmless, so only a panic counts as a failure.
        match self.catch(|| contain(|| buffer.unmap())) {
            Ok(Err(_)) => Err(StorageError::Failed(
                "a mapped view of a dropped allocation is still alive".into(),
            )),
            _ => Ok(()),
        }
    }

    fn release(&self, page: WgpuPage) {
        self.release_page(page.0);
    }

    fn resolve(&self, page: &WgpuPage) -> Buffer {
        page.0.clone()
    }

    /// wgpu binds at least one word, so an empty allocation needs a buffer of its own.
    fn empty_resource(&self, kind: MemoryKind) -> Option<Buffer> {
        self.create_buffer(self.usage(kind).ok()?, wgpu::MAP_ALIGNMENT, LABEL).ok()
    }

    fn default_stream(&self) {}

    fn record_fence(&self, (): &()) -> Result<WgpuFence, StorageError> {
        Ok(self.new_fence())
    }

    fn poll_fence(&self, fence: &WgpuFence) -> Result<bool, StorageError> {
        self.has_passed(fence)
    }

    fn wait_fence(&self, fence: &WgpuFence) -> Result<(), StorageError> {
        self.block_until_passed(fence)
    }

    fn await_fence(
        &self,
        fence: &WgpuFence,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), StorageError>> {
        self.poll_passed(fence, context)
    }

    #[cfg(not(target_family = "wasm"))]
    fn thread_safe() -> Option<pagewell::storage::ThreadSafe<Self>> {
        Some(pagewell::storage::ThreadSafe::new())
    }

    /// A browser cannot wait for the bytes that it would have to examine.
    fn inspector(&self) -> Option<&dyn Inspector<Buffer, ()>> {
        (!IN_BROWSER).then_some(self)
    }

    fn progress(&self) {
        self.poll();
    }

    unsafe fn write(
        &self,
        (): &(),
        to: &Buffer,
        offset: u64,
        data: &[u8],
    ) -> Result<(), StorageError> {
        self.write_bytes(to, offset, data)
    }

    unsafe fn read(
        &self,
        (): &(),
        from: &Buffer,
        offset: u64,
        data: &mut [u8],
    ) -> Result<(), StorageError> {
        self.read_bytes(from, offset, data)
    }

    unsafe fn copy(&self, (): &(), copies: &[CopyRange<Buffer>]) -> Result<(), StorageError> {
        self.copy_ranges(copies)
    }
}
