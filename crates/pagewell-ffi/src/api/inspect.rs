//! Usage, limits, trimming and recording.

use std::ffi::{CString, c_char};

use pagewell::{ComputeStorage, MemoryKind, Recorder};

use super::arguments::{store, text, with};
use crate::failure::{Failure, PAGEWELL_INTERNAL_ERROR, PAGEWELL_IO_ERROR, Status};
use crate::manager::{LimitOf, Manager, with_memory};

/// No limit, or no cap.
pub const PAGEWELL_UNLIMITED: u64 = 0xffff_ffff_ffff_ffff;

/// A manager's counters. Later releases may add fields at the end.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Live allocations.
    pub number_allocs: u64,
    /// Bytes that live allocations asked for.
    pub bytes_in_use: u64,
    /// Bytes that live allocations take beyond what they asked for.
    pub bytes_padding: u64,
    /// Bytes held from the device.
    pub bytes_reserved: u64,
    /// Bytes of wholly free pages.
    pub bytes_cached: u64,
    /// Freed bytes that wait for the device or for a graph.
    pub bytes_pending: u64,
    /// The peak of `number_allocs`.
    pub peak_number_allocs: u64,
    /// The peak of `bytes_in_use`.
    pub peak_bytes_in_use: u64,
    /// The peak of `bytes_reserved`.
    pub peak_bytes_reserved: u64,
    /// Requests served from what the pool had.
    pub hits: u64,
    /// Requests that the pool could not serve from what it had.
    pub misses: u64,
    /// The limit, or `PAGEWELL_UNLIMITED`.
    pub limit: u64,
    /// The size of the device, or `PAGEWELL_UNLIMITED` if it is not known.
    pub capacity: u64,
    /// Bytes that a sleep has given back to the device, and that the wake will take again.
    pub bytes_asleep: u64,
    /// Bytes that allocations have in host memory, because they spilled or were offloaded.
    pub bytes_spilled: u64,
    /// The most host memory that has been mapped for those reasons.
    pub peak_bytes_spilled: u64,
}

/// Reads the counters. Pass `sizeof(pagewell_usage)` as `size`; fields that this library does not know
/// are set to zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_get_usage(
    manager: *mut Manager,
    out: *mut Usage,
    size: usize,
) -> Status {
    let read = |manager: &Manager| {
        let (total, limit, limits) = with_memory!(manager, memory => (memory.totals(), memory.limit(), memory.storage().limits(MemoryKind::DEFAULT)?));
        let usage = Usage {
            number_allocs: total.number_allocs,
            bytes_in_use: total.bytes_in_use,
            bytes_padding: total.bytes_padding,
            bytes_reserved: total.bytes_reserved,
            bytes_cached: total.bytes_cached,
            bytes_pending: total.bytes_pending,
            peak_number_allocs: total.peak_number_allocs,
            peak_bytes_in_use: total.peak_bytes_in_use,
            peak_bytes_reserved: total.peak_bytes_reserved,
            hits: total.hits,
            misses: total.misses,
            limit: limit.unwrap_or(PAGEWELL_UNLIMITED),
            capacity: limits.capacity.unwrap_or(PAGEWELL_UNLIMITED),
            bytes_asleep: total.bytes_asleep,
            bytes_spilled: total.bytes_spilled,
            peak_bytes_spilled: total.peak_bytes_spilled,
        };
        // SAFETY: see the module: unless it is null, which `store` refuses, `out` has `size` bytes.
        unsafe {
            store(out.cast(), || Ok(()))?;
            out.cast::<u8>().write_bytes(0, size);
            out.cast::<u8>().copy_from((&raw const usage).cast(), size.min(size_of::<Usage>()));
        }
        Ok(())
    };
    // SAFETY: see the module.
    unsafe { with(manager, read) }
}

/// # Safety
///
/// See the module.
unsafe fn store_text(
    manager: *mut Manager,
    out: *mut *mut c_char,
    make: impl FnOnce(&Manager) -> Option<String>,
) -> Status {
    let unwritable = || Failure(PAGEWELL_INTERNAL_ERROR, "the text could not be made".into());
    // SAFETY: the caller's promise is the same.
    unsafe {
        with(manager, |manager| {
            store(out, || {
                make(manager)
                    .and_then(|text| CString::new(text).ok())
                    .map(CString::into_raw)
                    .ok_or_else(unwritable)
            })
        })
    }
}

/// Gets the counters of each pool as a table for people. Free it with `pagewell_free_text`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_summary(manager: *mut Manager, out: *mut *mut c_char) -> Status {
    // SAFETY: see the module.
    unsafe {
        store_text(manager, out, |manager| {
            Some(with_memory!(manager, memory => memory.usage()).to_string())
        })
    }
}

/// Gets every pool, page and allocation as JSON. Free it with `pagewell_free_text`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_snapshot_json(
    manager: *mut Manager,
    out: *mut *mut c_char,
) -> Status {
    // SAFETY: see the module.
    unsafe {
        store_text(manager, out, |manager| {
            serde_json::to_string(&with_memory!(manager, memory => memory.snapshot())).ok()
        })
    }
}

/// Frees text that this library stored through an `out` argument. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_free_text(text: *mut c_char) {
    if !text.is_null() {
        // SAFETY: it came from `CString::into_raw`.
        drop(unsafe { CString::from_raw(text) });
    }
}

/// Resets every peak to its counter's current value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_reset_peaks(manager: *mut Manager) -> Status {
    let reset = |manager: &Manager| {
        with_memory!(manager, memory => memory.reset_peaks());
        Ok(())
    };
    // SAFETY: see the module.
    unsafe { with(manager, reset) }
}

/// Releases all that can be released, waiting for the device where it must.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_trim(manager: *mut Manager) -> Status {
    // SAFETY: see the module.
    unsafe { with(manager, |manager| Ok(with_memory!(manager, memory => memory.trim())?)) }
}

pub(super) fn cap(bytes: u64) -> Option<u64> {
    (bytes != PAGEWELL_UNLIMITED).then_some(bytes)
}

/// Changes the limit on reserved bytes. Live memory is not touched.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_set_limit(manager: *mut Manager, bytes: u64) -> Status {
    // SAFETY: see the module.
    unsafe { with(manager, |manager| manager.set_limit(LimitOf::Pagewell, cap(bytes))) }
}

/// Changes the cap on cached bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_set_max_cached(manager: *mut Manager, bytes: u64) -> Status {
    // SAFETY: see the module.
    unsafe {
        with(manager, |manager| {
            Ok(with_memory!(manager, memory => memory.set_max_cached(cap(bytes)))?)
        })
    }
}

/// Reads a size as a configuration writes it, such as "1.5GiB".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_parse_size(size: *const c_char, out: *mut u64) -> Status {
    let parse = |size: Option<&str>| {
        size.unwrap_or_default()
            .parse()
            .map(|pagewell::ByteSize(bytes)| bytes)
            .map_err(|error| Failure::argument(error.to_string()))
    };
    // SAFETY: see the module.
    crate::failure::barrier(|| unsafe { store(out, || parse(text(size)?)) })
}

/// Records a CSV trace to the file at `path`, replacing any existing file. The trace starts with
/// the allocations that are already live.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_start_recording(
    manager: *mut Manager,
    path: *const c_char,
) -> Status {
    // SAFETY: see the module.
    unsafe {
        with(manager, |manager| {
            let path = text(path)?.ok_or_else(|| Failure::argument("the path is null"))?;
            let recorder = Recorder::create(path).map_err(|error| {
                Failure(PAGEWELL_IO_ERROR, format!("cannot create {path:?}: {error}"))
            })?;
            with_memory!(manager, memory => memory.start_recording(recorder));
            Ok(())
        })
    }
}

/// Notes in the recording, if there is one, that a step has ended and all device work is complete.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_record_step(manager: *mut Manager) -> Status {
    let step = |manager: &Manager| {
        with_memory!(manager, memory => memory.record_step());
        Ok(())
    };
    // SAFETY: see the module.
    unsafe { with(manager, step) }
}

/// Ends the recording, if there is one. It fails if the recording was cut short. The recording of a
/// shared manager also ends when the program exits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_stop_recording(manager: *mut Manager) -> Status {
    let cut_short =
        |error| Failure(PAGEWELL_IO_ERROR, format!("the recording was cut short: {error}"));
    // SAFETY: see the module.
    unsafe {
        with(manager, |manager| {
            with_memory!(manager, memory => memory.stop_recording()).map_err(cut_short)
        })
    }
}
