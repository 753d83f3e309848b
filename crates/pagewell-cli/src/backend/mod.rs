//! The devices that the program can replay on.

use anyhow::Result;
use clap::ValueEnum;
use pagewell::storage::Limits;
use pagewell::{ComputeStorage, Error, MemoryConfiguration, MemoryKind};
use pagewell_trace::{Device, HostDevice, Outcome, Replay, SimDevice};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Backend {
    /// A simulated 80 GiB device with every ability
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
    fn replay(&mut self, replay: Replay<'_>, config: MemoryConfiguration)
    -> Result<Outcome, Error>;
}

impl<D: Device> Opened for D {
    fn limits(&mut self) -> Result<Limits, Error> {
        Ok(self.storage()?.limits(MemoryKind::DEFAULT)?)
    }

    fn replay(
        &mut self,
        replay: Replay<'_>,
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
            Self::Wgpu | Self::Cuda => {
                anyhow::bail!("this program was built without the {} backend", self.name())
            }
        })
    }
}
