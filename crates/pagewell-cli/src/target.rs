//! The device that a command is about, and the budget on it.

use std::io::{self, Write};

use anyhow::{Context, Result};
use pagewell::storage::{Limits, Sharing, SimStorage};
use pagewell::{ByteSize, ComputeStorage, MemoryConfiguration, MemoryKind, Preset};
use pagewell_trace::{SimDevice, Trace};

use crate::backend::{Backend, Opened};

/// A simulation takes time in proportion to the memory that it hands out.
const LARGEST_SIMULATED: u64 = 4 << 40;

#[derive(Debug, clap::Args)]
pub struct Target {
    /// The device; `report` and `tune` simulate one with its limits
    #[arg(long, value_enum, default_value_t)]
    pub backend: Backend,
    /// The most memory to hold, such as 6GiB or 80%
    #[arg(long, value_name = "SIZE")]
    limit: Option<Limit>,
}

impl Target {
    /// Applies `--limit`.
    pub fn limited(&self, config: MemoryConfiguration) -> MemoryConfiguration {
        match self.limit {
            Some(Limit::Bytes(bytes)) => config.limit(bytes),
            Some(Limit::Percent(percent)) => config.limit_percent(percent),
            None => config,
        }
    }

    /// Opens the device that `traces` are replayed on.
    pub fn open<'a>(&self, traces: impl IntoIterator<Item = &'a Trace>) -> Result<Box<dyn Opened>> {
        if self.backend != Backend::Sim {
            return self.backend.open();
        }
        let usual = Backend::Sim.open()?.limits()?.capacity.unwrap_or(0);
        let held = traces.into_iter().filter_map(Trace::least_device_bytes).max().unwrap_or(0);
        let size = match self.limit {
            Some(Limit::Bytes(limit)) if limit > usual => limit,
            // Twice that leaves room for a strategy which needs more than PyTorch did.
            _ if held > usual => held.saturating_mul(2),
            _ => return self.backend.open(),
        };
        let size = size.min(LARGEST_SIMULATED);
        writeln!(io::stderr(), "note: simulating a device of {}", ByteSize(size))?;
        let limits = SimStorage::with_size(size).limits(MemoryKind::DEFAULT)?;
        Ok(Box::new(SimDevice::with_limits(limits)))
    }

    /// The limits for a simulation. They are the device's own if this machine has the device.
    /// Otherwise they are typical of that backend, with no bound on capacity.
    pub fn limits<'a>(&self, traces: impl IntoIterator<Item = &'a Trace>) -> Result<Limits> {
        let error = match self.open(traces) {
            Ok(mut device) => return Ok(device.limits()?),
            Err(error) => error,
        };
        let usual = Limits::new(256, 1 << 40).with_copy().with_access();
        let usual = match self.backend {
            Backend::Cuda => usual.with_mapping(2 << 20).with_host_frames(),
            Backend::Wgpu => usual
                .with_sharing(Sharing::Restricted)
                .with_block_size(16 << 20)
                .with_deferred_release()
                .with_stable_placement(),
            _ => return Err(error),
        };
        let name = self.backend.name();
        writeln!(io::stderr(), "note: simulating a usual {name} device, because {error:#}")?;
        Ok(usual)
    }
}

/// The preset that is the same as `auto`. That is `auto` itself where it has settings of its own.
pub fn auto(limits: &Limits) -> Preset {
    let resolved = Preset::Auto.resolve(limits);
    let is_same = resolved.pools(limits) == Preset::Auto.pools(limits);
    if is_same { resolved } else { Preset::Auto }
}

/// The preset that was asked for, or all the different ones that the storage can serve.
pub fn presets(asked: Option<Preset>, limits: &Limits) -> Vec<Preset> {
    let named = |preset| if preset == Preset::Auto { auto(limits) } else { preset };
    let served = |&preset: &Preset| named(preset) == preset && preset.is_supported(limits);
    match asked {
        Some(preset) => vec![named(preset)],
        None => Preset::ALL.iter().copied().filter(served).collect(),
    }
}

#[derive(Clone, Copy, Debug)]
enum Limit {
    Bytes(u64),
    Percent(f64),
}

impl std::str::FromStr for Limit {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.trim().strip_suffix('%') {
            Some(percent) => Self::Percent(
                (percent.trim().parse().ok())
                    .filter(|percent| (0.0..=100.0).contains(percent))
                    .context("a percentage must be from 0% to 100%")?,
            ),
            None => Self::Bytes(text.parse::<ByteSize>()?.0),
        })
    }
}
