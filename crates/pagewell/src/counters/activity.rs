//! Counts of events. To add one, add a field to [`Activity`], and increment it in
//! `Device::activity` where the event happens, under the central lock. It then appears in usage,
//! snapshots and their JSON.

use serde::{Deserialize, Serialize};

/// How often the manager has done each thing that costs more than a hit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Activity {
    /// Pages created.
    pub pages_created: u64,
    /// Pages released.
    pub pages_released: u64,
    /// Times that free pages moved from one stream to another.
    pub transfers: u64,
    /// Times that the host waited for the device.
    pub host_waits: u64,
    /// Times that a stream was made to wait for another.
    pub device_waits: u64,
    /// Cleanup passes.
    pub cleanup_passes: u64,
    /// Pages that cleanup passes evicted.
    pub pages_swept: u64,
    /// Requests that were refused by the limit or the storage, and so made the manager reclaim
    /// memory.
    pub reclaims: u64,
    /// Stitches mapped. A stitch maps scattered free frames of a virtual pool side by side, to
    /// serve a request that no single hole fits.
    pub stitches: u64,
    /// Requests served from a stitch that was still mapped.
    pub stitches_reused: u64,
    /// Requests that got host memory, because they would have failed otherwise.
    pub spills: u64,
    /// Free ranges split.
    pub splits: u64,
    /// Free ranges merged.
    pub merges: u64,
}
