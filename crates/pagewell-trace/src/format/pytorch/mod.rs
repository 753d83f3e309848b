//! Reads PyTorch's two kinds of file: memory snapshots, and the profiler's traces.

pub(super) mod profiler;
mod recording;
pub(super) mod snapshot;

use std::collections::BTreeSet;

use super::{TraceError, TraceErrorKind};

/// Picks the device that was asked for. If none was, it picks the only `active` device or, if no
/// device is active, the only one that is `present`.
fn pick_device(
    present: &BTreeSet<u64>,
    active: &BTreeSet<u64>,
    asked: Option<u32>,
) -> Result<u64, TraceError> {
    let names = present.iter().take(32).map(u64::to_string).collect::<Vec<_>>().join(", ");
    let likely = if active.is_empty() { present } else { active };
    let cause = match asked.map(u64::from) {
        Some(device) if present.contains(&device) || present.is_empty() => return Ok(device),
        None if likely.len() <= 1 => return Ok(likely.first().copied().unwrap_or(0)),
        Some(device) => format!("the file has nothing for device {device}, only for {names}"),
        None => format!("the file holds devices {names}, and one must be picked"),
    };
    Err(TraceError::new(TraceErrorKind::Device, cause))
}
