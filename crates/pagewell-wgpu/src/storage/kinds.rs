//! Kinds of memory, as sets of usage flags.

use pagewell::MemoryKind;
use pagewell::storage::StorageError;
use wgpu::BufferUsages;

use super::device::WgpuStorage;
use crate::version::usage_bits;

pub(super) const MAPPABLE: BufferUsages = BufferUsages::MAP_READ.union(BufferUsages::MAP_WRITE);
pub(crate) const COPYABLE: BufferUsages = BufferUsages::COPY_SRC.union(BufferUsages::COPY_DST);
pub(super) const DEFAULT_USAGE: BufferUsages = BufferUsages::STORAGE.union(COPYABLE);

/// WebGPU's usage flags, by which a configuration can name a kind.
pub(super) const FLAG_NAMES: [(&str, u32); 10] = [
    ("STORAGE", usage_bits(BufferUsages::STORAGE)),
    ("UNIFORM", usage_bits(BufferUsages::UNIFORM)),
    ("VERTEX", usage_bits(BufferUsages::VERTEX)),
    ("INDEX", usage_bits(BufferUsages::INDEX)),
    ("INDIRECT", usage_bits(BufferUsages::INDIRECT)),
    ("QUERY_RESOLVE", usage_bits(BufferUsages::QUERY_RESOLVE)),
    ("MAP_READ", usage_bits(BufferUsages::MAP_READ)),
    ("MAP_WRITE", usage_bits(BufferUsages::MAP_WRITE)),
    ("COPY_SRC", usage_bits(BufferUsages::COPY_SRC)),
    ("COPY_DST", usage_bits(BufferUsages::COPY_DST)),
];

/// The kind of memory whose buffers have these usage flags. For `STORAGE | COPY_SRC | COPY_DST` it
/// is the default kind. Any other kind's number has WebGPU's flags in the low 16 bits, and wgpu's
/// own above them.
pub const fn kind(usage: BufferUsages) -> MemoryKind {
    let bits = usage_bits(usage);
    if bits == usage_bits(DEFAULT_USAGE) { MemoryKind::DEFAULT } else { MemoryKind::new(bits) }
}

pub(super) fn is_mappable(kind: MemoryKind) -> bool {
    kind.bits() & usage_bits(MAPPABLE) != 0
}

fn usage_of(wanted: MemoryKind) -> Option<BufferUsages> {
    let flags = BufferUsages::all().iter().filter(|&flag| usage_bits(flag) & wanted.bits() != 0);
    Some(flags.fold(BufferUsages::empty(), BufferUsages::union))
        .filter(|&usage| usage_bits(usage) == wanted.bits())
}

impl WgpuStorage {
    pub(super) fn usage(&self, kind: MemoryKind) -> Result<BufferUsages, StorageError> {
        let usage = if kind == MemoryKind::DEFAULT { Some(DEFAULT_USAGE) } else { usage_of(kind) };
        let usage = usage.filter(|usage| !usage.is_empty()).ok_or_else(|| {
            StorageError::Failed(format!("kind {} is not a set of usage flags", kind.bits()))
        })?;
        let staging = [
            BufferUsages::MAP_READ | BufferUsages::COPY_DST,
            BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC,
        ];
        let allowed = staging.iter().any(|flags| flags.contains(usage))
            || self.device().features().contains(wgpu::Features::MAPPABLE_PRIMARY_BUFFERS);
        if usage.intersects(MAPPABLE) && !allowed {
            return Err(StorageError::Failed(format!(
                "{usage:?}: MAP_READ goes only with COPY_DST, and MAP_WRITE only with COPY_SRC"
            )));
        }
        Ok(usage)
    }
}
