//! Finds the handle behind a raw address.

use std::sync::{Mutex, MutexGuard};

use hashbrown::HashMap;
use pagewell::{ComputeStorage, Handle, MemoryManagement, Request};

use crate::raw_error::{RawError, Result};
use crate::sync::lock;

const SHARDS: usize = 16;

/// An allocation, and what its backend keeps with it.
type Entry<S, T> = (Handle<S>, T);

/// The live allocations of a manager, by address.
#[expect(missing_debug_implementations, reason = "it would list every allocation")]
pub struct Addresses<S: ComputeStorage, T> {
    shards: [Mutex<HashMap<u64, Entry<S, T>>>; SHARDS],
    /// The manager that they come from.
    pub memory: MemoryManagement<S>,
}

impl<S: ComputeStorage, T> Drop for Addresses<S, T> {
    /// The map frees what is left in it, so the manager would not see those leaks by itself.
    fn drop(&mut self) {
        self.memory.report_leaks();
    }
}

impl<S: ComputeStorage, T> Addresses<S, T> {
    /// An empty map.
    pub fn new(memory: MemoryManagement<S>) -> Self {
        Self { shards: Default::default(), memory }
    }

    fn shard(&self, address: u64) -> MutexGuard<'_, HashMap<u64, Entry<S, T>>> {
        lock(&self.shards[(address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize % SHARDS])
    }

    /// Reserves memory that never moves, and returns its address.
    pub fn alloc(&self, request: Request<'_>, extra: T) -> Result<u64> {
        let mut handle = self.memory.reserve_with(request)?;
        // When there is no room, a zero-byte request gets no block, and so no unique address. The
        // map needs one, so ask for one byte instead.
        if handle.alloc_len() == 0 {
            handle = self.memory.reserve_with(request.size(1))?;
        }
        let address = self.address_of(&handle);
        self.shard(address).insert(address, (handle, extra));
        Ok(address)
    }

    fn address_of(&self, handle: &Handle<S>) -> u64 {
        let (resource, offset) = handle.export();
        self.memory.storage().address(&resource) + offset
    }

    /// Adds memory of another process, and returns its address and size.
    pub fn insert_foreign(&self, handle: Handle<S>, extra: T) -> Result<(u64, u64)> {
        let (address, len) = (self.address_of(&handle), handle.len());
        let mut shard = self.shard(address);
        // The driver gives the same address each time a page is opened, so the map could not tell
        // the two allocations apart.
        if shard.contains_key(&address) {
            return Err(pagewell::Error::InvalidState(
                "this process already has that allocation open",
            )
            .into());
        }
        shard.insert(address, (handle, extra));
        Ok((address, len))
    }

    /// A clone of the handle at an address.
    pub fn handle(&self, address: u64) -> Result<Handle<S>> {
        self.shard(address)
            .get(&address)
            .map(|(handle, _)| handle.clone())
            .ok_or(RawError::UnknownAddress(address))
    }

    pub(crate) fn addresses_by_id(&self) -> HashMap<u64, (u64, u64)> {
        let mut found = HashMap::new();
        for shard in &self.shards {
            found.extend(
                lock(shard)
                    .iter()
                    .map(|(address, (handle, _))| (handle.id(), (*address, handle.alloc_len()))),
            );
        }
        found
    }

    /// Whether a live allocation starts at `address`.
    pub fn contains(&self, address: u64) -> bool {
        self.shard(address).contains_key(&address)
    }

    /// Takes an allocation out, for the caller to drop.
    pub fn remove(&self, address: u64) -> Result<Entry<S, T>> {
        self.shard(address).remove(&address).ok_or(RawError::UnknownAddress(address))
    }

    /// Runs `call` on the allocation at `address`, with its shard locked.
    pub fn with<R>(
        &self,
        address: u64,
        call: impl FnOnce(&Handle<S>, &mut T) -> Result<R>,
    ) -> Result<R> {
        self.shard(address).get_mut(&address).map_or_else(
            || Err(RawError::UnknownAddress(address)),
            |(handle, extra)| call(handle, extra),
        )
    }
}
