//! The devices that the program can replay on.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "wgpu")]
mod wgpu;

use anyhow::Result;
use clap::ValueEnum;
use pagewell::storage::Limits;
use pagewell::{ComputeStorage, Error, MemoryConfiguration, MemoryKind};
use pagewell_trace::{Device, HostDevice, Outcome, Replay, SimDevice};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Backend {
    /// A simulated device with every ability: 80 GiB, or more if the limit or a file of PyTorch's needs it
    #[default]
    Sim,
    /// This machine's memory
    Host,
    /// The best adapter that wgpu finds
    Wgpu,
    /// The first NVIDIA GPU
    Cuda,
}

/// A [`Device`] of any type.
pub trait Opened {
    fn limits(&mut self) -> Result<Limits, Error>;
    fn replay(
        &mut self,
        replay: &Replay<'_>,
        config: MemoryConfiguration,
    ) -> Result<Outcome, Error>;
}

impl<D: Device> Opened for D {
    fn limits(&mut self) -> Result<Limits, Error> {
        Ok(self.storage()?.limits(MemoryKind::DEFAULT)?)
    }

    fn replay(
        &mut self,
        replay: &Replay<'_>,
        config: MemoryConfiguration,
    ) -> Result<Outcome, Error> {
        replay.run(self, config)
    }
}

impl Backend {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sim => "sim",
            Self::Host => "host",
            Self::Wgpu => "wgpu",
            Self::Cuda => "cuda",
        }
    }

    pub fn open(self) -> Result<Box<dyn Opened>> {
        Ok(match self {
            Self::Sim => Box::new(SimDevice::new()),
            Self::Host => Box::new(HostDevice::new()),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => Box::new(wgpu::WgpuDevice::open()?),
            #[cfg(feature = "cuda")]
            Self::Cuda => Box::new(cuda::CudaDevice::open()?),
            #[cfg(not(all(feature = "wgpu", feature = "cuda")))]
            _ => {
                anyhow::bail!("this program was built without the {} backend", self.name())
            }
        })
    }
}

#[cfg(all(test, any(feature = "wgpu", feature = "cuda")))]
mod tests {
    use pagewell::{MemoryManagement, Preset};
    use pagewell_trace::{Counted, Device};

    pub fn sees_one_changed_byte(device: &mut impl Device) {
        let memory =
            MemoryManagement::new(Counted::new(device.storage().unwrap()), Preset::Auto).unwrap();
        let handle = memory.reserve(3_000_003).unwrap();
        for (tag, at) in (0..).zip([0, 1_234_567, 3_000_002]) {
            device.fill(0, &handle.bind(), tag).unwrap();
            device.check(0, 0, &handle.bind(), tag).unwrap();
            assert_eq!(device.failed_checks().unwrap(), tag);
            let mut byte = [0];
            memory.read(&handle, at, &mut byte).unwrap();
            memory.write(&handle, at, &[!byte[0]]).unwrap();
            device.check(0, 0, &handle.bind(), tag).unwrap();
            assert_eq!(device.failed_checks().unwrap(), tag + 1);
        }
    }
}
