//! Replay on the first NVIDIA GPU, with a kernel to fill and check.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use pagewell::Binding;
use pagewell::storage::StorageError;
use pagewell_cuda::cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, DevicePtr, DriverError, result, sys,
};
use pagewell_cuda::{CudaStorage, Stream};
use pagewell_trace::{Counted, Device};

const KERNEL: &str = concat!(include_str!("verify.ptx"), "\0");
const THREADS: u32 = 256;
const MAX_BLOCKS: u64 = 8192;

pub struct CudaDevice {
    context: Arc<CudaContext>,
    streams: BTreeMap<u16, Arc<CudaStream>>,
    kernel: sys::CUfunction,
    /// See the kernel.
    flag: CudaSlice<u64>,
}

fn failed(error: DriverError) -> StorageError {
    StorageError::Failed(error.to_string())
}

impl CudaDevice {
    pub fn open() -> Result<Self> {
        let context = pagewell_cuda::context(0)?;
        context.bind_to_thread()?;
        // SAFETY: the text is PTX with a final nul, and the module is never unloaded.
        let kernel = unsafe {
            result::module::get_function(
                result::module::load_data(KERNEL.as_ptr().cast())?,
                c"verify".into(),
            )?
        };
        let flag = context.default_stream().alloc_zeros(2)?;
        Ok(Self { streams: BTreeMap::from([(0, context.default_stream())]), context, kernel, flag })
    }

    fn launch(
        &self,
        stream: u16,
        binding: &Binding<Counted<CudaStorage>>,
        tag: u64,
        check: bool,
    ) -> Result<(), StorageError> {
        let seed = (tag + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let flag = self.flag.device_ptr(self.flag.stream()).0;
        let mut values = [
            binding.resource().address() + binding.offset(),
            binding.size(),
            seed,
            check.into(),
            flag,
        ];
        let mut arguments = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
        let blocks = binding.size().div_ceil(u64::from(THREADS) * 8).clamp(1, MAX_BLOCKS) as u32;
        // SAFETY: the kernel takes these five words, and touches only the binding's bytes and the flag.
        unsafe {
            result::launch_kernel(
                self.kernel,
                (blocks, 1, 1),
                (THREADS, 1, 1),
                0,
                self.streams[&stream].cu_stream(),
                &mut arguments,
            )
        }
        .map_err(failed)
    }
}

impl Device for CudaDevice {
    type Storage = CudaStorage;

    fn storage(&mut self) -> Result<CudaStorage, StorageError> {
        self.context.default_stream().memset_zeros(&mut self.flag).map_err(failed)?;
        self.finish()?;
        CudaStorage::new(&self.context).map_err(|error| StorageError::Failed(error.to_string()))
    }

    fn stream(&mut self, number: u16) -> Result<Option<Stream>, StorageError> {
        let stream = self.context.new_stream().map_err(failed)?;
        self.streams.insert(number, stream.clone());
        Ok(Some(stream.into()))
    }

    fn finish(&mut self) -> Result<(), StorageError> {
        self.context.synchronize().map_err(failed)
    }

    fn fill(
        &mut self,
        stream: u16,
        binding: &Binding<Counted<CudaStorage>>,
        tag: u64,
    ) -> Result<(), StorageError> {
        self.launch(stream, binding, tag, false)
    }

    fn check(
        &mut self,
        stream: u16,
        after: u16,
        binding: &Binding<Counted<CudaStorage>>,
        tag: u64,
    ) -> Result<(), StorageError> {
        if stream != after {
            self.streams[&stream].join(&self.streams[&after]).map_err(failed)?;
        }
        self.launch(stream, binding, tag, true)
    }

    fn failed_checks(&mut self) -> Result<u64, StorageError> {
        Ok(self.flag.stream().clone_dtoh(&self.flag).map_err(failed)?[1])
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_kernel_sees_one_changed_byte() {
        match super::CudaDevice::open() {
            Ok(mut device) => crate::backend::tests::sees_one_changed_byte(&mut device),
            Err(error) => {
                assert!(std::env::var_os("PAGEWELL_REQUIRE_GPU").is_none(), "{error}");
                let _ = std::io::Write::write_all(
                    &mut std::io::stderr(),
                    b"skipped: needs an NVIDIA GPU\n",
                );
            }
        }
    }
}
