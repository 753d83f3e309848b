//! A device, and the few commands that the tests record.

use std::sync::{LazyLock, Mutex};

use pagewell::{MemoryConfiguration, Preset};
use pagewell_wgpu::{
    EncoderScope, Staging, WgpuHandle, WgpuMemory, WgpuStorage, memory_hints, wgpu,
};

pub const MIB: u64 = 1 << 20;
pub const PRESETS: [Preset; 5] =
    [Preset::Auto, Preset::Sliced, Preset::Exclusive, Preset::SizeClass, Preset::Direct];

static INSTANCE: LazyLock<wgpu::Instance> = LazyLock::new(wgpu::Instance::default);

pub fn storage() -> WgpuStorage {
    open(memory_hints())
}

pub fn open(memory_hints: wgpu::MemoryHints) -> WgpuStorage {
    // One at a time, since drivers are not all ready for many devices to be opened at once.
    static OPENING: Mutex<()> = Mutex::new(());
    let _turn = OPENING.lock();
    let adapter = pollster::block_on(INSTANCE.request_adapter(&Default::default()))
        .expect("an adapter; on Debian, install mesa-vulkan-drivers");
    let descriptor = wgpu::DeviceDescriptor { memory_hints, ..Default::default() };
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor)).unwrap();
    WgpuStorage::new(&device, &queue)
}

pub struct Gpu {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub memory: WgpuMemory,
    pub staging: Staging,
}

impl Gpu {
    pub fn new(config: impl Into<MemoryConfiguration>) -> Self {
        let storage = storage();
        let (device, queue) = (storage.device().clone(), storage.queue().clone());
        Self {
            device,
            queue,
            staging: Staging::new(&storage, 64 * MIB).unwrap(),
            memory: WgpuMemory::new(storage, config).unwrap(),
        }
    }

    pub fn encoder(&self) -> (wgpu::CommandEncoder, EncoderScope) {
        let encoder = self.device.create_command_encoder(&Default::default());
        let scope = EncoderScope::new(&encoder);
        (encoder, scope)
    }

    pub fn filled(&self, size: u64, byte: u8) -> WgpuHandle {
        let handle = self.memory.reserve(size).unwrap();
        self.memory.write(&handle, 0, &vec![byte; size as usize]).unwrap();
        handle
    }

    pub fn bytes(&self, handle: &WgpuHandle) -> Vec<u8> {
        let mut bytes = vec![0; handle.len() as usize];
        self.staging.read(handle, 0, &mut bytes).unwrap();
        bytes
    }

    /// The validation error that `calls` raise.
    pub fn error_of(&self, calls: impl FnOnce()) -> Option<String> {
        let scope = self.device.push_error_scope(wgpu::ErrorFilter::Validation);
        calls();
        pollster::block_on(scope.pop()).map(|error| error.to_string())
    }

    pub fn finish(&self) {
        self.device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
    }

    pub fn pipeline(&self, source: &str) -> wgpu::ComputePipeline {
        self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &self.device.create_shader_module(wgpu::ShaderModuleDescriptor {
                label: None,
                source: wgpu::ShaderSource::Wgsl(source.into()),
            }),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        })
    }

    /// Records one invocation of a shader's `main` over the resources.
    pub fn dispatch(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        source: &str,
        resources: &[wgpu::BindingResource<'_>],
    ) {
        let pipeline = self.pipeline(source);
        let entries: Vec<_> = (0..)
            .zip(resources)
            .map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource: resource.clone() })
            .collect();
        let group = self.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &entries,
        });
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&pipeline);
        pass.set_bind_group(0, &group, &[]);
        pass.dispatch_workgroups(1, 1, 1);
    }
}
