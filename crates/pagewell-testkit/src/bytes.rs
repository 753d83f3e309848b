//! Real bytes on any storage: patterns to write, and waiting for the device.

use std::time::{Duration, Instant};

use pagewell::storage::StorageError;
use pagewell::{ComputeStorage, Handle, MemoryManagement};

use crate::failure::{Checked, ensure};

/// How long a fence may take to pass on a device that has next to no work.
const PATIENCE: Duration = Duration::from_secs(20);
/// The bytes that are stamped at each end of an allocation.
const STAMP: u64 = 4096;

/// Scrambles a number (the SplitMix64 generator).
pub(crate) fn mix(seed: u64) -> u64 {
    let mut x = seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// `len` pseudo-random bytes. They differ for each seed and do not repeat, so a read from the wrong
/// allocation or the wrong offset is noticed.
pub(crate) fn pattern(seed: u64, len: u64) -> Vec<u8> {
    let base = mix(seed);
    (0..).flat_map(|word| mix(base.wrapping_add(word)).to_le_bytes()).take(len as usize).collect()
}

/// Waits for a fence, by polling where the storage must not block.
pub(crate) fn await_fence<S: ComputeStorage>(storage: &S, fence: &S::Fence) -> Checked {
    match storage.wait_fence(fence) {
        Err(StorageError::Unsupported(_)) => poll_until_passed(storage, fence),
        waited => Ok(waited?),
    }
}

pub(crate) fn poll_until_passed<S: ComputeStorage>(storage: &S, fence: &S::Fence) -> Checked {
    let start = Instant::now();
    while !storage.poll_fence(fence)? {
        ensure!(start.elapsed() < PATIENCE, "a fence did not pass in {PATIENCE:?} of polling");
        storage.progress();
        std::thread::yield_now();
    }
    Ok(())
}

/// Waits for all work on the default stream.
pub(crate) fn synchronise<S: ComputeStorage>(storage: &S) -> Checked {
    await_fence(storage, &storage.record_fence(&storage.default_stream())?)
}

/// The offset and bytes of the stamp at each end of `len` bytes, in whole words.
fn stamps(len: u64, seed: u64) -> impl Iterator<Item = (u64, Vec<u8>)> {
    let end = len / 4 * 4;
    let head = STAMP.min(end);
    let tail = STAMP.min(end - head);
    [(0, pattern(seed, head)), (end - tail, pattern(!seed, tail))]
        .into_iter()
        .filter(|(_, bytes)| !bytes.is_empty())
}

/// Writes a pattern at both ends of an allocation.
pub(crate) fn stamp<S: ComputeStorage>(
    memory: &MemoryManagement<S>,
    handle: &Handle<S>,
    seed: u64,
) -> Checked {
    Ok(stamps(handle.len(), seed).try_for_each(|(at, bytes)| memory.write(handle, at, &bytes))?)
}

/// Checks what [`stamp`] wrote. It reads through the storage, so it works after the manager is
/// dropped.
pub(crate) fn check_stamp<S: ComputeStorage>(
    storage: &S,
    handle: &Handle<S>,
    seed: u64,
) -> Checked {
    let binding = handle.bind();
    for (at, expected) in stamps(handle.len(), seed) {
        let mut found = vec![0; expected.len()];
        let stream = storage.default_stream();
        // SAFETY: the bytes lie in the binding.
        unsafe { storage.read(&stream, binding.resource(), binding.offset() + at, &mut found) }?;
        ensure!(
            found == expected,
            "an allocation of {} bytes lost its bytes at {at}",
            handle.len()
        );
    }
    Ok(())
}
