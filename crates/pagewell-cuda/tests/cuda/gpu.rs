//! The GPU, one test at a time, and the kernels that the tests launch.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use pagewell::{Handle, MemoryConfiguration, MemoryManagement};
use pagewell_cuda::cudarc::driver::{
    CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg,
};
use pagewell_cuda::cudarc::nvrtc::compile_ptx;
use pagewell_cuda::{CudaBuffer, CudaPool, CudaStorage};

pub const MIB: u64 = 1 << 20;

/// Waits `delay` milliseconds, and then copies words or, with no source, writes `value`.
const KERNEL: &str = r#"
extern "C" __global__ void work(unsigned* to, const unsigned* from, unsigned long long words, unsigned value, unsigned delay) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < delay * 1000000ull);
    for (unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x; i < words; i += gridDim.x * blockDim.x)
        to[i] = from ? from[i] : value;
}"#;
pub const GRID: LaunchConfig =
    LaunchConfig { grid_dim: (32, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };

pub struct Gpu {
    pub context: Arc<CudaContext>,
    pub kernel: CudaFunction,
    _turn: MutexGuard<'static, ()>,
}

/// The GPU, or a return from the test.
macro_rules! gpu {
    () => {
        match crate::gpu::Gpu::take() {
            Some(gpu) => gpu,
            None => return,
        }
    };
}

pub fn address(handle: &Handle<CudaStorage>) -> u64 {
    let binding = handle.bind();
    binding.resource().address() + binding.offset()
}

pub fn load_kernel(context: &Arc<CudaContext>) -> CudaFunction {
    context.load_module(compile_ptx(KERNEL).unwrap()).unwrap().load_function("work").unwrap()
}

const SECOND_PROCESS: &str = "PAGEWELL_SECOND_PROCESS";

pub fn is_second_process() -> bool {
    std::env::var_os(SECOND_PROCESS).is_some()
}

/// Runs the present test again, in a process of its own.
pub fn second_process() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
    command.env(SECOND_PROCESS, "1").stdout(Stdio::null());
    command
}

impl Gpu {
    pub fn take() -> Option<Self> {
        static TURN: Mutex<()> = Mutex::new(());
        static LOADED: OnceLock<(Arc<CudaContext>, CudaFunction)> = OnceLock::new();
        if let Err(error) = pagewell_cuda::context(0) {
            assert!(std::env::var_os("PAGEWELL_REQUIRE_GPU").is_none(), "{error}");
            // The test harness would hide `eprintln!`.
            let _ = writeln!(
                std::io::stderr(),
                "skipped {}: needs an NVIDIA GPU",
                std::thread::current().name().unwrap_or("a test")
            );
            return None;
        }
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let (context, kernel) = LOADED.get_or_init(|| {
            let context = pagewell_cuda::context(0).unwrap();
            let kernel = load_kernel(&context);
            (context, kernel)
        });
        context.synchronize().unwrap();
        Some(Self { context: context.clone(), kernel: kernel.clone(), _turn })
    }

    pub fn memory(&self, config: impl Into<MemoryConfiguration>) -> MemoryManagement<CudaStorage> {
        MemoryManagement::new(CudaStorage::new(&self.context).unwrap(), config).unwrap()
    }

    pub fn pool(&self, config: impl Into<MemoryConfiguration>) -> CudaPool {
        CudaPool::new(&self.context, config).unwrap()
    }

    pub fn stream(&self) -> Arc<CudaStream> {
        self.context.new_stream().unwrap()
    }

    pub fn free_bytes(&self) -> u64 {
        self.context.mem_get_info().unwrap().0 as u64
    }

    pub fn fill(&self, stream: &CudaStream, to: u64, bytes: u64, value: u32, delay: u32) {
        launch(&self.kernel, stream, (to, 0), bytes, value, delay);
    }

    pub fn copy(&self, stream: &CudaStream, to: u64, from: u64, bytes: u64, delay: u32) {
        launch(&self.kernel, stream, (to, from), bytes, 0, delay);
    }

    /// Like `copy` or, with no source, `fill`, with the buffers themselves as the kernel's arguments.
    pub fn work(
        &self,
        stream: &CudaStream,
        to: &mut CudaBuffer<u32>,
        from: Option<&CudaBuffer<u32>>,
        value: u32,
        delay: u32,
    ) {
        let (words, mut launch) = (to.len() as u64, stream.launch_builder(&self.kernel));
        assert!(from.is_none_or(|from| from.len() >= to.len()));
        match from {
            Some(from) => launch.arg(to).arg(from),
            None => launch.arg(to).arg(&0u64),
        };
        // SAFETY: the arguments match the kernel's.
        unsafe { launch.arg(&words).arg(&value).arg(&delay).launch(GRID) }.unwrap();
    }

    /// Whether, once all work is done, every word of an allocation is `value`.
    pub fn holds(
        &self,
        memory: &MemoryManagement<CudaStorage>,
        handle: &Handle<CudaStorage>,
        value: u32,
    ) -> bool {
        self.context.synchronize().unwrap();
        let mut bytes = vec![0; handle.len() as usize];
        memory.read(handle, 0, &mut bytes).unwrap();
        bytes == value.to_le_bytes().repeat(bytes.len() / 4)
    }
}

pub fn launch(
    kernel: &CudaFunction,
    stream: &CudaStream,
    (to, from): (u64, u64),
    bytes: u64,
    value: u32,
    delay: u32,
) {
    // SAFETY: the arguments match the kernel's, and the tests pass ranges that they have reserved.
    unsafe {
        stream
            .launch_builder(kernel)
            .arg(&to)
            .arg(&from)
            .arg(&(bytes / 4))
            .arg(&value)
            .arg(&delay)
            .launch(GRID)
    }
    .unwrap();
}
