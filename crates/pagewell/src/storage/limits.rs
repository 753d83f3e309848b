//! The limits, abilities and costs that a storage declares.

use super::kind_names::KindNames;

/// Whether allocations may share a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sharing {
    /// Allocations may share a page without restriction.
    Free,
    /// Allocations may share a page only if the runtime takes care, so `auto` gives each its own
    /// page. On wgpu, for example, one buffer cannot be bound read-only and writable at once.
    Restricted,
    /// Allocations never share a page, whatever the configuration says. On wgpu, for example,
    /// mapping locks a whole buffer.
    Never,
}

/// The time that a storage's calls take on the host, in nanoseconds.
///
/// Give measured times, because the manager compares them with a fixed threshold. When calls that a
/// larger cache would avoid take more than a microsecond for each allocation, it keeps more memory
/// cached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Costs {
    /// Creating a page, and releasing it later.
    pub page: u64,
    /// Creating a frame, and releasing it later.
    pub frame: u64,
    /// Mapping a frame, and unmapping it later.
    pub map: u64,
    /// Recording a fence and polling it, in order to pass memory from one stream to another.
    pub fence: u64,
}

impl Costs {
    /// The costs of the CUDA driver on an H100, which are the default.
    pub const CUDA: Self = Self { page: 200_000, frame: 25_000, map: 50_000, fence: 6_000 };
}

/// The limits and abilities of a storage, for one kind of memory.
///
/// ```
/// use pagewell::storage::Limits;
///
/// let limits = Limits::new(256, 1 << 30).with_capacity(8 << 30).with_copy();
/// assert_eq!(limits.granularity, None);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Limits {
    /// A power of two. Every page, allocation and bound sub-range starts at a multiple of it.
    pub alignment: u64,
    /// The largest page that can be created.
    pub max_page_size: u64,
    /// The size of the device, if it is known.
    pub capacity: Option<u64>,
    /// The size of a device that can hand out more than it has, by paging to the host. Percentages
    /// refer to it, but no request is refused because of it.
    pub nominal_capacity: Option<u64>,
    /// Whether allocations may share a page.
    pub sharing: Sharing,
    /// If the storage can map pages, the unit of mapping: a power of two that the size and offset
    /// of every frame are multiples of.
    pub granularity: Option<u64>,
    /// If the storage cuts small pages out of larger blocks of its own, the size of those blocks.
    /// Such a storage holds more memory than the manager counts, which the presets allow for.
    pub block_size: Option<u64>,
    /// Whether a page may be released while submitted work still uses it, because the storage
    /// itself keeps the memory until that work is done. The manager relies on this only where it
    /// cannot wait.
    pub defers_release: bool,
    /// Whether releasing a page blocks until all the device's work is done, as `cuMemFree` does. Releasing
    /// a frame never blocks.
    pub release_blocks: bool,
    /// Whether one fence can cover the work of every stream, registered or not.
    pub can_fence_device: bool,
    /// Whether a page has a state, such as being mapped, that the storage resets for each allocation.
    pub resets_pages: bool,
    /// Whether the storage can copy between pages.
    pub can_copy: bool,
    /// Whether the storage can read and write bytes.
    pub can_access: bool,
    /// Whether a frame can lie in host memory. It has an effect only if the storage can map and copy.
    pub has_host_frames: bool,
    /// Whether a custom pool may place allocations in this memory. If not, the manager uses a
    /// built-in pool instead.
    pub custom_pools: bool,
    /// What its calls cost.
    pub costs: Costs,
    /// Whether a sequence of requests that repeats should get the same places each time, even
    /// though finding them takes longer.
    pub stable_placement: bool,
    pub(crate) kind_names: KindNames,
}

impl Limits {
    /// The limits of a storage with no optional ability and no known capacity.
    pub const fn new(alignment: u64, max_page_size: u64) -> Self {
        Self {
            alignment,
            max_page_size,
            capacity: None,
            nominal_capacity: None,
            sharing: Sharing::Free,
            granularity: None,
            block_size: None,
            defers_release: false,
            release_blocks: false,
            can_fence_device: false,
            resets_pages: false,
            can_copy: false,
            can_access: false,
            has_host_frames: false,
            custom_pools: true,
            costs: Costs::CUDA,
            stable_placement: false,
            kind_names: KindNames { flags: &[], default: 0 },
        }
    }

    /// States the size of the device.
    pub const fn with_capacity(self, capacity: u64) -> Self {
        Self { capacity: Some(capacity), ..self }
    }

    /// States the size of a device whose driver may hand out more than that.
    pub const fn with_nominal_capacity(self, capacity: u64) -> Self {
        Self { nominal_capacity: Some(capacity), ..self }
    }

    /// States whether allocations may share a page.
    pub const fn with_sharing(self, sharing: Sharing) -> Self {
        Self { sharing, ..self }
    }

    /// Declares `reserve_range`, `create_frame`, `map` and `unmap`.
    pub const fn with_mapping(self, granularity: u64) -> Self {
        Self { granularity: Some(granularity), ..self }
    }

    /// States that smaller pages are cut from blocks of this size.
    pub const fn with_block_size(self, bytes: u64) -> Self {
        Self { block_size: Some(bytes), ..self }
    }

    /// States that a page may be released while submitted work still uses it.
    pub const fn with_deferred_release(self) -> Self {
        Self { defers_release: true, ..self }
    }

    /// States that releasing a page blocks until all the device's work is done.
    pub const fn with_blocking_release(self) -> Self {
        Self { release_blocks: true, ..self }
    }

    /// Declares `record_device_fence`.
    pub const fn with_device_fence(self) -> Self {
        Self { can_fence_device: true, ..self }
    }

    /// Declares `reset`, and that allocations never share a page.
    pub const fn with_reset(self) -> Self {
        Self { resets_pages: true, sharing: Sharing::Never, ..self }
    }

    /// Declares `copy`.
    pub const fn with_copy(self) -> Self {
        Self { can_copy: true, ..self }
    }

    /// Declares `read` and `write`.
    pub const fn with_access(self) -> Self {
        Self { can_access: true, ..self }
    }

    /// Declares `create_host_frame`.
    pub const fn with_host_frames(self) -> Self {
        Self { has_host_frames: true, ..self }
    }

    /// Forbids custom pools. Use this for memory that the host accesses through Rust references. A
    /// custom pool is safe code that could return overlapping blocks, and the manager does not
    /// catch every overlap.
    pub const fn without_custom_pools(self) -> Self {
        Self { custom_pools: false, ..self }
    }

    /// States what the storage's calls cost.
    pub const fn with_costs(self, costs: Costs) -> Self {
        Self { costs, ..self }
    }

    /// States that runtimes cache objects which name a page and an offset, such as bind groups.
    /// Among equally good places a pool then picks the first, and not the one freed last, so a step
    /// that repeats gets the same memory again.
    pub const fn with_stable_placement(self) -> Self {
        Self { stable_placement: true, ..self }
    }

    /// Names the bits of the storage's kinds, so that configurations and tables can write a kind
    /// as `STORAGE | COPY_SRC`. `default` is the bits that [`MemoryKind::DEFAULT`] stands for.
    ///
    /// [`MemoryKind::DEFAULT`]: super::MemoryKind::DEFAULT
    pub const fn with_kind_names(
        self,
        flags: &'static [(&'static str, u32)],
        default: u32,
    ) -> Self {
        Self { kind_names: KindNames { flags, default }, ..self }
    }

    /// Whether a virtual pool can have frames in host memory, and move them to and from the device.
    pub(crate) fn can_spill(&self) -> bool {
        self.has_host_frames
            && self.can_copy
            && self.granularity.is_some()
            && self.sharing == Sharing::Free
    }

    pub(crate) fn is_valid(&self) -> bool {
        let granularity = self.granularity.unwrap_or(self.alignment);
        self.alignment.is_power_of_two()
            && granularity.is_power_of_two()
            && (self.alignment..=1 << 32).contains(&granularity)
            && self.max_page_size >= self.alignment
    }
}
