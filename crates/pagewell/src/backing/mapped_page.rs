//! A page that is one frame in an address range of its own. Unlike a plain page it can sleep, and
//! releasing it never waits for the device.

use super::device::{Device, Refusal};
use super::mapping_table::FrameKey;
use super::spec::Spec;
use crate::request::Placement;
use crate::storage::{ComputeStorage, PageId, StorageError};

#[derive(Clone, Copy)]
pub(super) struct MappedPage {
    pub(super) range: PageId,
    frame: FrameKey,
}

impl MappedPage {
    /// Returns `None` if the caller must create a plain page instead: either `size` is not a
    /// multiple of the granularity, or the storage refuses to map.
    pub(super) fn create<S: ComputeStorage>(
        device: &mut Device<S>,
        spec: &Spec,
        size: u64,
    ) -> Result<Option<Self>, Refusal> {
        if !spec.limits.granularity.is_some_and(|granule| size.is_multiple_of(granule)) {
            return Ok(None);
        }
        let shareable = spec.placement == Placement::Shareable;
        let frame = match device.acquire_frame(spec.number, spec.kind, size, shareable) {
            Ok(frame) => frame,
            // If the device is lost, creating a plain page will say so.
            Err(Refusal::Fatal(_)) => return Ok(None),
            Err(refusal) => return Err(refusal),
        };
        let range = device.reserve_range(spec.kind, size).ok();
        if let Some(range) = range {
            if device.map(range, 0, &[frame]).is_ok() {
                return Ok(Some(Self { range, frame }));
            }
            device.release_range(range);
        }
        device.release_frame(frame);
        Ok(None)
    }

    /// Unmaps and releases the page. After a failure it can be called again.
    pub(super) fn release<S: ComputeStorage>(
        self,
        device: &mut Device<S>,
    ) -> Result<(), StorageError> {
        device.unmap(self.range, 0)?;
        device.release_frame(self.frame);
        device.release_range(self.range);
        Ok(())
    }
}
