//! What a replay needs of a device beside its storage, and the two devices that need no GPU.

use pagewell::storage::{HostStorage, SimStorage, SimStream, StorageError};
use pagewell::{Binding, ComputeStorage};

use super::Counted;

/// A device that traces can be replayed on. Streams are named by their number in the trace.
pub trait Device {
    /// Its storage.
    type Storage: ComputeStorage;

    /// A storage for a new replay, which also starts the count of failed checks again.
    fn storage(&mut self) -> Result<Self::Storage, StorageError>;

    /// The stream with this number, which is not zero; `None` if the device has only one.
    fn stream(
        &mut self,
        number: u16,
    ) -> Result<Option<<Self::Storage as ComputeStorage>::Stream>, StorageError>;

    /// Called before a stream's first row in each step. The traced program has work there now.
    fn start_work(&mut self, stream: u16) {
        let _ = stream;
    }

    /// The bytes that the device really holds, if that can exceed the size of its pages and the
    /// device can report it.
    fn bytes_held(&mut self) -> Option<u64> {
        None
    }

    /// Completes all work so far.
    fn finish(&mut self) -> Result<(), StorageError>;

    /// Queues on `stream` a write, over every byte of `binding`, of a pattern that depends on `tag`.
    fn fill(
        &mut self,
        stream: u16,
        binding: &Binding<Counted<Self::Storage>>,
        tag: u64,
    ) -> Result<(), StorageError>;

    /// Queues on `stream` a check of what `fill` wrote. The check runs after the work queued so far
    /// on the stream `after`.
    fn check(
        &mut self,
        stream: u16,
        after: u16,
        binding: &Binding<Counted<Self::Storage>>,
        tag: u64,
    ) -> Result<(), StorageError>;

    /// How many checks have failed, once all work is complete.
    fn failed_checks(&mut self) -> Result<u64, StorageError>;
}

/// The simulated device. A violation of its rules counts as a failed check.
#[derive(Debug, Default)]
pub struct SimDevice {
    limits: Option<pagewell::storage::Limits>,
    storage: SimStorage,
    failed: u64,
}

impl SimDevice {
    /// The default: 80 GiB, with every optional ability.
    pub fn new() -> Self {
        Self::default()
    }

    /// A simulation of a device with these limits.
    pub fn with_limits(limits: pagewell::storage::Limits) -> Self {
        Self { limits: Some(limits), ..Self::default() }
    }
}

impl Device for SimDevice {
    type Storage = SimStorage;

    fn storage(&mut self) -> Result<SimStorage, StorageError> {
        (self.storage, self.failed) =
            (self.limits.map(SimStorage::with_limits).unwrap_or_default(), 0);
        Ok(self.storage.clone())
    }

    fn stream(&mut self, number: u16) -> Result<Option<SimStream>, StorageError> {
        Ok(Some(SimStream::new(number)))
    }

    fn start_work(&mut self, stream: u16) {
        self.storage.keep_busy(SimStream::new(stream));
    }

    fn finish(&mut self) -> Result<(), StorageError> {
        self.storage.step();
        Ok(())
    }

    fn fill(
        &mut self,
        stream: u16,
        binding: &Binding<Counted<SimStorage>>,
        tag: u64,
    ) -> Result<(), StorageError> {
        self.storage.launch(SimStream::new(stream), binding);
        self.storage.fill(binding, tag);
        Ok(())
    }

    fn check(
        &mut self,
        stream: u16,
        after: u16,
        binding: &Binding<Counted<SimStorage>>,
        tag: u64,
    ) -> Result<(), StorageError> {
        if stream != after {
            self.storage.wait_on_device(
                &SimStream::new(stream),
                &self.storage.record_fence(&SimStream::new(after))?,
            )?;
        }
        self.storage.launch(SimStream::new(stream), binding);
        self.failed += u64::from(!self.storage.holds(binding, tag));
        Ok(())
    }

    fn failed_checks(&mut self) -> Result<u64, StorageError> {
        Ok(self.failed + self.storage.violations().len() as u64)
    }
}

/// Host memory, with real bytes.
#[derive(Debug, Default)]
pub struct HostDevice {
    storage: HostStorage,
    failed: u64,
}

/// Bytes are written and compared in pieces of this size.
const PIECE: u64 = 64 << 10;

impl HostDevice {
    /// The machine's memory.
    pub fn new() -> Self {
        Self::default()
    }

    /// Calls `visit` with the offset and the pattern of each piece of a binding.
    fn pieces(
        binding: &Binding<Counted<HostStorage>>,
        tag: u64,
        mut visit: impl FnMut(u64, &[u8]) -> Result<(), StorageError>,
    ) -> Result<(), StorageError> {
        let mut pattern = vec![0; binding.size().min(PIECE).next_multiple_of(8) as usize];
        (0..binding.size()).step_by(PIECE as usize).try_for_each(|start| {
            let seed = tag.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(start);
            for (word, at) in pattern.as_chunks_mut().0.iter_mut().zip(0..) {
                *word = seed.wrapping_add(at).to_le_bytes();
            }
            visit(
                binding.offset() + start,
                &pattern[..(binding.size() - start).min(PIECE) as usize],
            )
        })
    }
}

impl Device for HostDevice {
    type Storage = HostStorage;

    fn storage(&mut self) -> Result<HostStorage, StorageError> {
        *self = Self::new();
        Ok(self.storage.clone())
    }

    fn stream(&mut self, _: u16) -> Result<Option<()>, StorageError> {
        Ok(Some(()))
    }

    fn finish(&mut self) -> Result<(), StorageError> {
        Ok(())
    }

    fn fill(
        &mut self,
        _: u16,
        binding: &Binding<Counted<HostStorage>>,
        tag: u64,
    ) -> Result<(), StorageError> {
        Self::pieces(binding, tag, |offset, pattern| {
            // SAFETY: the bytes lie in the binding, and the write is done on return.
            unsafe { self.storage.write(&(), binding.resource(), offset, pattern) }
        })
    }

    fn check(
        &mut self,
        _: u16,
        _: u16,
        binding: &Binding<Counted<HostStorage>>,
        tag: u64,
    ) -> Result<(), StorageError> {
        let (mut found, mut intact) = (vec![0; binding.size().min(PIECE) as usize], true);
        Self::pieces(binding, tag, |offset, pattern| {
            // SAFETY: the bytes lie in the binding.
            unsafe {
                self.storage.read(&(), binding.resource(), offset, &mut found[..pattern.len()])
            }?;
            intact &= found[..pattern.len()] == *pattern;
            Ok(())
        })?;
        self.failed += u64::from(!intact);
        Ok(())
    }

    fn failed_checks(&mut self) -> Result<u64, StorageError> {
        Ok(self.failed)
    }
}
