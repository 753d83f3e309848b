//! The state that a `WgpuPool` and its encoders share.

use pagewell::storage::StorageError;
use pagewell::{Error, Request};

use super::buffer::Buffer;
use super::cache::Cache;
use super::constants::Rings;
use super::repeats::Repeats;
use super::zeros::Zeroer;
use crate::aliases::{WgpuHandle, WgpuMemory};
use crate::staging::checks;
use crate::storage::device::WgpuStorage;
use crate::storage::transfer::WORD;

#[derive(Debug)]
pub(super) struct Shared {
    pub(super) cache: Cache,
    pub(super) repeats: Repeats,
    pub(super) rings: Rings,
    pub(super) zeroer: Zeroer,
    pub(super) memory: WgpuMemory,
}

impl Shared {
    pub(super) fn new(memory: WgpuMemory) -> Self {
        Self {
            cache: Cache::new(&memory),
            repeats: Repeats::new(&memory),
            rings: Rings::default(),
            zeroer: Zeroer::default(),
            memory,
        }
    }

    pub(super) fn storage(&self) -> &WgpuStorage {
        self.memory.storage()
    }

    pub(super) fn reserve(&self, request: Request<'_>) -> Result<WgpuHandle, Error> {
        self.cache.evict_released();
        // The check mode holds freed memory back, so a step cannot get the same buffers again.
        if self.memory.is_checking() {
            return self.memory.reserve_with(request);
        }
        self.repeats.reserve(&self.memory, request)
    }

    /// Runs wgpu calls that validate the caller's commands, and returns their error.
    pub(super) fn validate<T>(&self, calls: impl FnOnce() -> T) -> Result<T, Error> {
        self.storage().catch(calls).map_err(|error| match error {
            StorageError::Failed(why) => Error::InvalidCommand(why),
            other => other.into(),
        })
    }

    pub(super) fn check_owner(&self, buffer: &Buffer) -> Result<(), Error> {
        self.memory.owns(&buffer.handle).then_some(()).ok_or(Error::ForeignHandle)
    }

    /// Checks that the queue may reach `buffer` ahead of every encoder that is still open.
    pub(super) fn check_reachable(&self, buffer: &Buffer) -> Result<(), Error> {
        self.check_owner(buffer)?;
        if buffer.handle.is_temporary() {
            return Err(Error::InvalidState(
                "this is a temporary of an encoder that is not yet submitted, and earlier commands may use its bytes for something else; use `Encoder::write`, or submit first",
            ));
        }
        Ok(())
    }

    /// Submits the zeroing of `buffer`, if it is still due.
    pub(super) fn zero(&self, buffer: &Buffer) -> Result<(), Error> {
        let _in_place = buffer.handle.bind();
        self.zeroer.zero(self.storage(), buffer.unzeroed().as_slice())
    }

    pub(super) fn write(&self, buffer: &Buffer, data: &[u8]) -> Result<(), Error> {
        self.check_reachable(buffer)?;
        let target = buffer.slice(..data.len() as u64)?;
        if data.is_empty() {
            return Ok(());
        }
        checks::upload(&target.handle, target.start, data)?;
        match &target.zeros {
            Some(debt) if target.is_whole() => {
                self.zeroer.overwrite(debt, || self.write_words(&target, data))
            }
            _ => self.zero(&target).and_then(|()| self.write_words(&target, data)),
        }
    }

    fn write_words(&self, target: &Buffer, data: &[u8]) -> Result<(), Error> {
        let binding = target.handle.bind();
        let (page, offset) = (binding.resource(), binding.offset() + target.start);
        // Only the end of an allocation can be part of a word, and the rest of that word is padding.
        let (words, rest) = data.split_at(data.len() / WORD as usize * WORD as usize);
        self.storage().write_bytes(page, offset, words)?;
        if !rest.is_empty() {
            let mut last = [0; WORD as usize];
            last[..rest.len()].copy_from_slice(rest);
            self.storage().write_bytes(page, offset + words.len() as u64, &last)?;
        }
        Ok(())
    }
}
