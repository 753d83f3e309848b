//! Frames that cross between processes.

use alloc::vec::Vec;

use crate::backing::device::Device;
use crate::backing::mapping_table::FrameKey;
use crate::backing::spec::ADOPTED;
use crate::storage::{ComputeStorage, MemoryKind, PageId, PageToken, StorageError};
use crate::sync::Arc;

/// A frame that another process may use. While this value lives, the frame does not move.
pub(crate) struct SharedFrame {
    key: FrameKey,
    pub(crate) size: u64,
    _sharer: Arc<()>,
}

impl<S: ComputeStorage> Device<S> {
    /// Shares the frames behind `len` bytes at `start` of a range. Returns them with the offset of
    /// `start` in the first frame, or `None` if `page` is a plain page.
    pub(crate) fn share_frames(
        &mut self,
        page: PageId,
        start: u64,
        len: u64,
    ) -> Option<(Vec<SharedFrame>, u64)> {
        let found: Vec<_> = self.mappings.behind(page, start, start + len).collect();
        let offset = start - found.first()?.0;
        Some((found.into_iter().map(|(_, key)| self.share_frame(key)).collect(), offset))
    }

    fn share_frame(&mut self, key: FrameKey) -> SharedFrame {
        let frame = &mut self.mappings.frames[key.0];
        SharedFrame {
            key,
            size: frame.size,
            _sharer: frame.sharers.get_or_insert_default().clone(),
        }
    }

    pub(crate) fn export_frame(&self, frame: &SharedFrame) -> Result<PageToken, StorageError> {
        self.storage.export_frame(self.mappings.frames[frame.key.0].holder().1)
    }

    /// Maps a frame of another process at `offset`, outside the budget. On failure it is released.
    pub(in crate::backing) fn map_imported(
        &mut self,
        (range, offset): (PageId, u64),
        size: u64,
        page: S::Page,
    ) -> Result<SharedFrame, StorageError> {
        let key = self.mappings.add_frame(Some(page), ADOPTED, MemoryKind::DEFAULT, size);
        let frame = self.share_frame(key);
        self.map(range, offset, &[key]).inspect_err(|_| self.close_imported(&frame)).map(|()| frame)
    }

    /// Lets go of a frame of another process, which is mapped nowhere.
    pub(in crate::backing) fn close_imported(&mut self, frame: &SharedFrame) {
        let page = self.mappings.frames.remove(frame.key.0).page;
        page.into_iter().for_each(|page| self.storage.release(page));
    }
}
