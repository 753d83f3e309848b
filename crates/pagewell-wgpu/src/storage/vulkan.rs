//! What only Vulkan offers: the device's memory budget, and buffers outside wgpu's blocks.

use ash::vk;
use wgpu::{Buffer, BufferDescriptor, BufferUsages, Device, hal};

/// The usages for which a buffer needs nothing from wgpu but its Vulkan flags.
const PLAIN: [(BufferUsages, vk::BufferUsageFlags); 4] = [
    (BufferUsages::STORAGE, vk::BufferUsageFlags::STORAGE_BUFFER),
    (BufferUsages::UNIFORM, vk::BufferUsageFlags::UNIFORM_BUFFER),
    (BufferUsages::COPY_SRC, vk::BufferUsageFlags::TRANSFER_SRC),
    (BufferUsages::COPY_DST, vk::BufferUsageFlags::TRANSFER_DST),
];

/// The heap that buffers lie in, unless they are mappable.
#[derive(Debug)]
pub(super) struct Heap {
    index: usize,
    memory_type: u32,
    pub(super) capacity: u64,
    tells_budget: bool,
    /// How many driver allocations the device allows in all.
    pub(super) most_allocations: usize,
}

fn raw(device: &Device) -> Option<impl std::ops::Deref<Target = hal::vulkan::Device>> {
    // SAFETY: this module never destroys the device, nor any object that wgpu owns.
    unsafe { device.as_hal::<hal::api::Vulkan>() }
}

impl Heap {
    /// Returns `None` unless the device is on Vulkan.
    pub(super) fn of(device: &Device) -> Option<Self> {
        let device = raw(device)?;
        let (instance, adapter) = (device.shared_instance(), device.raw_physical_device());
        // SAFETY: the adapter belongs to the instance, and the device keeps both alive.
        let (memory, properties) = unsafe {
            let instance = instance.raw_instance();
            let memory = instance.get_physical_device_memory_properties(adapter);
            (memory, instance.get_physical_device_properties(adapter))
        };
        let (memory_type, found) = (0..)
            .zip(memory.memory_types_as_slice())
            .find(|(_, it)| it.property_flags.contains(vk::MemoryPropertyFlags::DEVICE_LOCAL))?;
        let index = found.heap_index as usize;
        let version = instance.instance_api_version().min(properties.api_version);
        Some(Self {
            index,
            memory_type,
            capacity: memory.memory_heaps[index].size,
            tells_budget: version >= vk::API_VERSION_1_1
                && device.enabled_device_extensions().contains(&ash::ext::memory_budget::NAME),
            most_allocations: properties.limits.max_memory_allocation_count as usize,
        })
    }

    /// The bytes that this process can still have, given what all programs hold.
    pub(super) fn free_memory(&self, device: &Device) -> Option<u64> {
        let device = raw(device).filter(|_| self.tells_budget)?;
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut memory = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
        // SAFETY: the call is in Vulkan 1.1, and the extension of the chained struct is enabled.
        unsafe {
            let instance = device.shared_instance().raw_instance();
            instance
                .get_physical_device_memory_properties2(device.raw_physical_device(), &mut memory);
        }
        Some(budget.heap_budget[self.index].saturating_sub(budget.heap_usage[self.index]))
    }

    /// Creates a buffer with a driver allocation of its own, which wgpu frees along with the
    /// buffer. wgpu does not zero it. Returns `None` if the buffer must be left to wgpu. That
    /// includes every failure, since wgpu may still have a gap for it, and otherwise reports why.
    pub(super) fn create_buffer(
        &self,
        device: &Device,
        descriptor: &BufferDescriptor<'_>,
    ) -> Option<Buffer> {
        let (mut usage, mut rest) = (vk::BufferUsageFlags::empty(), descriptor.usage);
        for (ours, theirs) in PLAIN.into_iter().filter(|(flag, _)| descriptor.usage.contains(*flag))
        {
            usage |= theirs;
            rest = rest.difference(ours);
        }
        // Without `COPY_DST`, nobody could zero the buffer.
        let is_plain = rest.is_empty() && descriptor.usage.contains(BufferUsages::COPY_DST);
        let info = vk::BufferCreateInfo::default().size(descriptor.size).usage(usage);
        let buffer = self.allocate(raw(device).filter(|_| is_plain)?.raw_device(), &info).ok()?;
        // SAFETY: the buffer was made on this device, with the size and the usage of `descriptor`.
        // Its bytes are arbitrary, as in a reused page, but Vulkan defines reading them, and never
        // lets them be another process's. Whoever promises zeros asks `starts_zeroed`.
        Some(unsafe { device.create_buffer_from_hal::<hal::api::Vulkan>(buffer, descriptor) })
    }

    fn allocate(
        &self,
        device: &ash::Device,
        info: &vk::BufferCreateInfo<'_>,
    ) -> Result<hal::vulkan::Buffer, vk::Result> {
        // SAFETY: both objects are new, the memory meets the buffer's requirements, and each object
        // is either destroyed here or given to wgpu, which becomes its only owner.
        unsafe {
            let buffer = device.create_buffer(info, None)?;
            let needs = device.get_buffer_memory_requirements(buffer);
            let request = vk::MemoryAllocateInfo::default()
                .allocation_size(needs.size)
                .memory_type_index(self.memory_type);
            let memory = match needs.memory_type_bits & 1 << self.memory_type {
                0 => Err(vk::Result::ERROR_FEATURE_NOT_PRESENT),
                _ => device.allocate_memory(&request, None),
            };
            let bound = memory.and_then(|memory| {
                let outcome = device.bind_buffer_memory(buffer, memory, 0);
                outcome.map(|()| memory).inspect_err(|_| device.free_memory(memory, None))
            });
            let memory = bound.inspect_err(|_| device.destroy_buffer(buffer, None))?;
            Ok(hal::vulkan::Buffer::from_raw_managed(buffer, memory, 0, needs.size))
        }
    }
}
