//! Counts of events. To add one, give it a field here and raise it in `Device::activity` where the
//! event happens, under the central lock: usage, snapshots and their JSON then carry it.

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
    /// Pages that those passes gave up.
    pub pages_swept: u64,
    /// Times that a refusal made the manager gather memory and try again.
    pub reclaims: u64,
    /// Stitches mapped.
    pub stitches: u64,
    /// Requests served from a stitch that was still mapped.
    pub stitches_reused: u64,
    /// Free ranges split.
    pub splits: u64,
    /// Free ranges merged.
    pub merges: u64,
}
