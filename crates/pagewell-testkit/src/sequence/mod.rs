//! A device, a configuration and operations: what the shadow model runs.

pub(crate) mod decode;
pub(crate) mod device;
pub(crate) mod op;

use std::fmt;
use std::str::FromStr;

use pagewell::storage::StorageError;
use pagewell::{MemoryConfiguration, MemoryManagement};

use self::decode::{HEADER, WORD};
use self::device::{DEVICES, Device};
use self::op::Op;
use crate::failure::Failure;
use crate::faulty::Fault;

/// Operations on a manager over a simulated device, which run against the shadow model.
///
/// A [`Search`](crate::Search) or a fuzzer makes a sequence from random bytes. A sequence can also
/// be parsed from text, and `Display` prints that text. A failure quotes its sequence as Rust code
/// that can be pasted into a test. The project's docs/testing.md lists the operations.
///
/// ```
/// use pagewell_testkit::Sequence;
///
/// let sequence: Sequence = r#"
///     device tight
///     config preset = "virtual"
///     reserve size=30000000 stream=1
///     use item=0 stream=2
///     drop item=0
///     reserve size=40000000
/// "#
/// .parse()?;
/// assert_eq!(sequence.run()?.allocations, 2);
/// # Ok::<(), pagewell_testkit::Failure>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Sequence {
    pub(crate) device: Device,
    pub(crate) config: MemoryConfiguration,
    /// If true, the counters are read only at the end. Reading them makes the manager take a census
    /// of its streams, which could hide a bug.
    pub(crate) quiet: bool,
    pub(crate) ops: Vec<Op>,
}

impl Sequence {
    /// Makes a sequence from any bytes. The first sixteen choose the device and the configuration,
    /// and each further six make one operation.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self::decode(bytes, &DEVICES)
    }

    pub(crate) fn decode(bytes: &[u8], devices: &[Device]) -> Self {
        let (given, words) = bytes.split_at(bytes.len().min(HEADER));
        let mut header = [0; HEADER];
        header[..given.len()].copy_from_slice(given);
        let (device, mix) = (devices[usize::from(header[0]) % devices.len()], header[1]);
        let op = |word: &[u8; WORD]| decode::op(&device, decode::Mix(mix), *word);
        let ops = words.as_chunks().0.iter().map(op).collect();
        Self { device, config: decode::config(&device, &header[2..]), quiet: mix >= 128, ops }
    }

    /// Like [`from_bytes`](Self::from_bytes), but under `config`. The bytes choose among the
    /// devices that support `config`, and it is an error if there is none.
    pub fn from_bytes_with(bytes: &[u8], config: &MemoryConfiguration) -> Result<Self, Failure> {
        Ok(Self::decode(bytes, &devices_for(config)?).config(config.clone()))
    }

    /// Replaces the configuration. A custom pool needs this, since text cannot register its
    /// factory.
    pub fn config(self, config: impl Into<MemoryConfiguration>) -> Self {
        Self { config: config.into(), ..self }
    }
}

/// A fault that lets `calls` calls through and fails the next. If bit 0 of `kind` is set, all later
/// calls fail too. If bit 1 is set, the error is `OutOfMemory`.
pub(crate) fn fault(calls: u64, kind: u64) -> Fault {
    let fault = if kind & 1 == 0 { Fault::after(calls) } else { Fault::after(calls).for_good() };
    if kind & 2 == 0 { fault } else { fault.error(StorageError::OutOfMemory) }
}

/// The devices on which a manager can be made from `config`.
pub(crate) fn devices_for(config: &MemoryConfiguration) -> Result<Vec<Device>, Failure> {
    let start = |device: &Device| MemoryManagement::new(device.open(), config.clone()).map(drop);
    let suits = |device: &Device| device.addresses.is_none() && start(device).is_ok();
    let devices: Vec<Device> = DEVICES.into_iter().filter(suits).collect();
    if devices.is_empty() {
        start(&DEVICES[0])?;
    }
    Ok(devices)
}

impl fmt::Display for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "device {}", self.device.name)?;
        for line in self.config.to_toml().lines().filter(|line| !line.is_empty()) {
            writeln!(f, "config {line}")?;
        }
        if self.quiet {
            writeln!(f, "quiet")?;
        }
        self.ops.iter().try_for_each(|op| writeln!(f, "{op}"))
    }
}

/// Prints a Rust expression for the sequence.
impl fmt::Debug for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "r#\"\n{self}\"#.parse::<pagewell_testkit::Sequence>().unwrap()")
    }
}

impl FromStr for Sequence {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self, Failure> {
        let (mut sequence, mut toml) = (Self::from_bytes(&[]), String::new());
        for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
            match line.split_once(' ').unwrap_or((line, "")) {
                ("device", name) => {
                    let device = DEVICES.into_iter().find(|device| device.name == name.trim());
                    let unknown = || Failure::new(format_args!("there is no device {name:?}"));
                    sequence.device = device.ok_or_else(unknown)?;
                }
                ("config", rest) => toml.extend([rest, "\n"]),
                ("quiet", "") => sequence.quiet = true,
                _ => sequence.ops.push(line.parse()?),
            }
        }
        Ok(sequence.config(MemoryConfiguration::from_toml(&toml).map_err(Failure::new)?))
    }
}
