//! Cases 1 to 11: placement and arithmetic.

use pagewell::pool::Classes;
use pagewell::{
    ComputeStorage, Error, MemoryConfiguration, MemoryKind, MemoryManagement, PoolConfiguration,
    Preset, Request,
};

use super::{Bench, MIB, held, place, reserve_many};
use crate::failure::{Checked, ensure};

pub(super) fn reserved_follows_live<S: ComputeStorage>(bench: &Bench<'_, S>) -> Checked {
    for sizes in [&[bench.at_most(700)][..], &[bench.at_most(4096), 2 * MIB]] {
        let memory = bench.manager()?;
        let handles: Result<Vec<_>, _> = sizes.iter().map(|&size| memory.reserve(size)).collect();
        let (_handles, live) = (handles?, sizes.iter().sum::<u64>());
        ensure!(held(&memory) <= live + live / 10, "{} bytes held for {live}", held(&memory));
    }
    Ok(())
}

pub(super) fn small_managers_stay_small<S: ComputeStorage>(bench: &Bench<'_, S>) -> Checked {
    let storage = bench.storage();
    let mut kept = Vec::new();
    for _ in 0..12 {
        let memory = MemoryManagement::new(storage.clone(), bench.config())?;
        kept.push((memory.reserve(4096)?, memory));
    }
    ensure!(storage.bytes_reserved() < 50 * MIB, "they hold {} bytes", storage.bytes_reserved());
    Ok(())
}

pub(super) fn keepers_pin_no_large_pages<S: ComputeStorage>(bench: &Bench<'_, S>) -> Checked {
    let (memory, large) = (bench.manager()?, bench.at_most(200));
    let mut kept = Vec::new();
    for _ in 0..20 {
        drop(memory.reserve(large)?);
        kept.push(memory.reserve(6 * MIB)?);
    }
    let peak = memory.storage().state().peak_bytes;
    ensure!(peak < 3 * large, "{peak} bytes were held");
    Ok(())
}

pub(super) fn small_request_spares_large_page<S: ComputeStorage>(bench: &Bench<'_, S>) -> Checked {
    let (memory, large) = (bench.manager()?, bench.at_most(8192));
    drop(memory.reserve(large)?);
    let _both = (memory.reserve(1024)?, memory.reserve(large)?);
    ensure!(held(&memory) < large + large / 2, "{} bytes held for {large}", held(&memory));
    Ok(())
}

pub(super) fn exact_hole_is_used<S: ComputeStorage>(bench: &Bench<'_, S>) -> Checked {
    let memory = bench.manager()?;
    let mut handles = reserve_many(&memory, 3, 1000)?;
    let (hole, before) = (place(&handles[1]), memory.usage().total);
    handles.remove(1);
    handles.push(memory.reserve(1000)?);
    ensure!(place(&handles[2]) == hole, "the hole was passed over");
    let after = memory.usage().total;
    let taken: u64 = handles.iter().map(|handle| handle.alloc_len()).sum();
    ensure!(
        (after.bytes_in_use, after.bytes_padding) == (3000, taken - 3000)
            && (after.bytes_reserved, after.bytes_in_holes())
                == (before.bytes_reserved, before.bytes_in_holes()),
        "the accounts went from {before:?} to {after:?}"
    );
    Ok(())
}

pub(super) fn huge_request_is_served<S: ComputeStorage>(bench: &Bench<'_, S>) -> Checked {
    let (memory, size) = (bench.manager()?, bench.at_most(21 << 10));
    let handle = memory.reserve(size)?;
    ensure!(handle.bind().size() == size && held(&memory) >= size, "the buffer is short");
    bench.stamp(&memory, &handle)?;
    bench.check_stamp(&handle)
}

pub(super) fn one_byte_over_is_never_short<S: ComputeStorage>(bench: &Bench<'_, S>) -> Checked {
    const EDGE: u64 = 8 * MIB;
    let narrow = bench.storage();
    narrow.state().max_page_size = EDGE;
    let memory = MemoryManagement::new(narrow, bench.config())?;
    match memory.reserve(EDGE + 1) {
        Err(Error::TooLarge { largest: EDGE, .. }) => {}
        served => ensure!(served?.alloc_len() <= held(&memory) && held(&memory) > EDGE, "short"),
    }
    let pool = match bench.preset {
        Preset::SizeClass => PoolConfiguration::size_class().largest(EDGE),
        Preset::Sliced => PoolConfiguration::sliced().page_size(EDGE),
        Preset::Virtual => PoolConfiguration::virtual_range().page_size(EDGE),
        _ => return Ok(()),
    };
    let memory = bench.manager_with(MemoryConfiguration::new().pool(pool))?;
    drop(memory.reserve(EDGE)?);
    let handle = memory.reserve(EDGE + 1)?;
    ensure!(handle.alloc_len() > EDGE && held(&memory) > EDGE, "the buffer is short");
    bench.stamp(&memory, &handle)?;
    bench.check_stamp(&handle)
}

pub(super) fn impossible_sizes_change_nothing<S: ComputeStorage>(bench: &Bench<'_, S>) -> Checked {
    let memory = bench.manager()?;
    let _live = memory.reserve(4096)?;
    let (before, largest) = (memory.usage(), memory.largest_request(MemoryKind::DEFAULT)?);
    for size in [u64::MAX - 9, (1 << 63) + 1, u64::MAX, largest + 1] {
        for align in [1, 1 << 20] {
            let outcome = memory.reserve_with(Request::new(size).align(align));
            ensure!(
                matches!(outcome, Err(Error::TooLarge { requested, .. }) if requested == size),
                "{size} bytes gave {outcome:?}"
            );
        }
    }
    ensure!(memory.usage() == before, "the counters changed");
    Ok(())
}

pub(super) fn rounding_stops_at_largest_page<S: ComputeStorage>(bench: &Bench<'_, S>) -> Checked {
    let unit = (1 << bench.at_most(1024).ilog2()) / 1024;
    let powers = PoolConfiguration::size_class().classes(Classes::PowerOfTwo);
    let config = match bench.preset {
        Preset::SizeClass => MemoryConfiguration::new().pool(powers),
        _ => bench.config(),
    };
    let storage = bench.storage();
    storage.state().max_page_size = 768 * unit;
    let memory = MemoryManagement::new(storage, config)?;
    for size in [600 * unit, 768 * unit - 1] {
        ensure!(memory.reserve(size)?.alloc_len() >= size, "the buffer is short");
    }
    Ok(())
}

pub(super) fn many_allocations_are_distinct<S: ComputeStorage>(bench: &Bench<'_, S>) -> Checked {
    let memory = bench.manager()?;
    let handles = reserve_many(&memory, 70_000, 512)?;
    let mut places: Vec<_> = handles.iter().map(place).collect();
    places.sort_unstable();
    let apart = |pair: &[(_, u64)]| pair[0].0 != pair[1].0 || pair[0].1 + 512 <= pair[1].1;
    ensure!(places.windows(2).all(apart), "two allocations overlap");
    let mut ids: Vec<_> = handles.iter().map(|handle| handle.id()).collect();
    ids.sort_unstable();
    ids.dedup();
    ensure!(ids.len() == handles.len(), "two allocations have one id");
    Ok(())
}

pub(super) fn tiny_sizes_keep_their_length<S: ComputeStorage>(bench: &Bench<'_, S>) -> Checked {
    let memory = bench.manager()?;
    let mut kept = Vec::new();
    for size in [0, 1, 3, 0] {
        let handle = memory.reserve(size)?;
        ensure!(
            handle.len() == size && handle.bind().size() == size,
            "{size} bytes changed length"
        );
        let beyond = memory.read(&handle, 0, &mut [0; 4]);
        ensure!(
            matches!(beyond, Err(Error::OutOfBounds { .. })) && handle.slice(..=size).is_err(),
            "{size} bytes show their neighbour"
        );
        ensure!(kept.iter().all(|other| place(other) != place(&handle)), "two share a place");
        kept.push(handle);
    }
    Ok(())
}
