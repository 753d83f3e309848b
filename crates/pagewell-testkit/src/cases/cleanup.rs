//! Cases 12 to 21: limits and cleanup.

use std::sync::{Arc, Mutex};

use pagewell::storage::StorageError;
use pagewell::{
    ComputeStorage, Error, Lifetime, MemoryConfiguration, MemoryManagement, PoolConfiguration,
    Preset, Request,
};

use super::{Bench, MIB, creations, held, place, reserve_many};
use crate::bytes::synchronise;
use crate::failure::{Checked, ensure};
use crate::faulty::Fault;

/// A size that has a page, or whole frames, to itself under every preset.
const PAGE: u64 = 4 * MIB;

/// The preset's configuration, adjusted so that a request of `PAGE` bytes has a page to itself. On
/// a storage that states a block size, `sliced` would otherwise put several such requests in one
/// page.
fn paged<S: ComputeStorage>(bench: &Bench<'_, S>) -> MemoryConfiguration {
    if bench.preset == Preset::Sliced && bench.limits.block_size.is_some() {
        return MemoryConfiguration::new().pool(PoolConfiguration::sliced().page_size(PAGE));
    }
    bench.config()
}

pub(super) fn cache_yields_to_the_limit<S: ComputeStorage>(bench: &Bench<'_, S>) -> Checked {
    let memory = bench.manager_with(bench.config().limit(100 * MIB))?;
    let first = Request::new(45 * MIB);
    let mut firsts = vec![first, first.lifetime(Lifetime::Persistent)];
    if let Some(make) = &bench.suite.streams {
        firsts.push(first.on(memory.register_stream(make())?));
    }
    for first in firsts {
        drop(memory.reserve_with(first)?);
        drop(memory.reserve(80 * MIB)?);
    }
    let peak = memory.storage().state().peak_bytes;
    ensure!(peak <= 100 * MIB, "{peak} bytes were held");
    Ok(())
}

pub(super) fn refusal_is_retried<S: ComputeStorage>(bench: &Bench<'_, S>) -> Checked {
    // With this much headroom, the manager releases cached memory only after a refusal.
    let pools = bench.preset.pools(&bench.limits).into_iter().map(|pool| pool.headroom(100.0));
    let config = pools.fold(MemoryConfiguration::new(), MemoryConfiguration::pool);
    let memory = bench.manager_with(config)?;
    let storage = memory.storage();
    drop(memory.reserve_with(Request::new(64 * MIB).lifetime(Lifetime::Persistent))?);

    storage.inject(Fault::after(0).only_creations().error(StorageError::OutOfMemory));
    let _first = memory.reserve(16 * MIB)?;
    ensure!(storage.faults() == 1, "the storage was never asked");

    storage.state().ceiling = 96 * MIB;
    let _second = memory.reserve(48 * MIB)?;
    ensure!(memory.usage().total.bytes_cached <= 32 * MIB, "the cache was kept");
    Ok(())
}

pub(super) fn trim_releases_everything<S: ComputeStorage>(bench: &Bench<'_, S>) -> Checked {
    let memory = bench.manager()?;
    let handle = memory.reserve(bench.at_most(300))?;
    bench.stamp(&memory, &handle)?;
    drop(handle);
    memory.trim()?;
    ensure!(memory.storage().state().objects == 0, "{} bytes are held", held(&memory));
    Ok(())
}

pub(super) fn passes_release_idle_pages<S: ComputeStorage>(bench: &Bench<'_, S>) -> Checked {
    let memory = bench.manager_with(paged(bench))?;
    drop(reserve_many(&memory, 100, PAGE)?);
    let created = creations(&memory);
    for _ in 0..1000 {
        (0..1000).try_for_each(|_| memory.reserve(PAGE).map(drop))?;
        synchronise(memory.storage())?;
        match memory.usage().activity.cleanup_passes {
            0 | 1 => ensure!(held(&memory) >= 100 * PAGE, "pages went before the second pass"),
            _ => break,
        }
    }
    ensure!(held(&memory) == PAGE, "{} bytes are held", held(&memory));
    ensure!(creations(&memory) == created, "the page in use was released too");
    Ok(())
}

pub(super) fn lowered_cap_takes_the_excess<S: ComputeStorage>(bench: &Bench<'_, S>) -> Checked {
    let memory = bench.manager_with(paged(bench))?;
    let released = Arc::new(Mutex::new(Vec::new()));
    let observer = released.clone();
    memory.on_release(move |page| observer.lock().expect("nothing panics under it").push(page));
    let mut handles = reserve_many(&memory, 100, PAGE)?;
    let (oldest, _) = place(&handles.remove(37));
    drop(handles);
    let cap = held(&memory) - MIB;
    memory.set_max_cached(Some(cap))?;
    ensure!((cap - PAGE..=cap).contains(&held(&memory)), "{} bytes are held", held(&memory));
    // A virtual pool's frames have no ids.
    let released = released.lock().expect("nothing panics under it").clone();
    ensure!(
        bench.preset == Preset::Virtual || released == [oldest],
        "{released:?} went, and the oldest was {oldest:?}"
    );
    Ok(())
}

pub(super) fn new_size_gets_cached<S: ComputeStorage>(bench: &Bench<'_, S>) -> Checked {
    let memory = bench.manager_with(paged(bench).max_cached(16 * PAGE))?;
    drop(reserve_many(&memory, 16, PAGE)?);
    drop(memory.reserve(6 * PAGE)?);
    let created = creations(&memory);
    (0..10).try_for_each(|_| memory.reserve(6 * PAGE).map(drop))?;
    ensure!(creations(&memory) == created, "the new size is created every time");
    ensure!(memory.usage().total.bytes_cached <= 16 * PAGE, "the cap was passed");
    Ok(())
}

pub(super) fn cleanup_keeps_live_bytes<S: ComputeStorage>(bench: &Bench<'_, S>) -> Checked {
    let memory = bench.manager_with(paged(bench))?;
    let mut handles = reserve_many(&memory, 5, PAGE)?;
    handles.iter().try_for_each(|handle| bench.stamp(&memory, handle))?;
    handles.drain(..2);
    for _ in 0..2 {
        memory.cleanup();
        synchronise(memory.storage())?;
    }
    ensure!(held(&memory) == 3 * PAGE, "{} bytes are held", held(&memory));
    handles.iter().try_for_each(|handle| bench.check_stamp(handle))
}

pub(super) fn handle_outlives_its_manager<S: ComputeStorage>(bench: &Bench<'_, S>) -> Checked {
    let storage = bench.storage();
    let memory = MemoryManagement::new(storage.clone(), paged(bench))?;
    let handle = reserve_many(&memory, 4, PAGE)?.swap_remove(2);
    bench.stamp(&memory, &handle)?;
    drop(memory);
    ensure!(
        storage.bytes_reserved() == PAGE,
        "{} bytes are held for one page",
        storage.bytes_reserved()
    );
    bench.check_stamp(&handle.clone())?;
    drop(handle);
    ensure!(storage.state().objects == 0, "{} bytes are held at the end", storage.bytes_reserved());
    Ok(())
}

pub(super) fn locked_page_is_left_alone<S: ComputeStorage>(bench: &Bench<'_, S>) -> Checked {
    // A pool may take pages from either end of its free list. Trying both orders ensures that the
    // locked page is once the first candidate.
    for locked in [0, 1] {
        let memory = bench.manager_with(paged(bench))?;
        let handles = reserve_many(&memory, 2, PAGE)?;
        let places = [place(&handles[0]), place(&handles[1])];
        let mut lock = memory.lock();
        lock.add(&handles[locked])?;
        drop(handles);
        let next = place(&memory.reserve(PAGE)?);
        ensure!(next != places[locked], "the locked page was handed out");
        ensure!(
            bench.preset == Preset::Direct || next == places[1 - locked],
            "the unlocked page was passed over"
        );
        (0..3).for_each(|_| memory.cleanup());
        memory.trim()?;
        ensure!(held(&memory) == PAGE, "{} bytes are held for the locked page", held(&memory));
        drop(lock);
        memory.trim()?;
        ensure!(held(&memory) == 0, "the page stays after its lock has gone");
    }
    Ok(())
}

pub(super) fn foreign_handle_is_refused<S: ComputeStorage>(bench: &Bench<'_, S>) -> Checked {
    let (mine, theirs) = (bench.manager()?, bench.manager()?);
    let (own, foreign) = (mine.reserve(256)?, theirs.reserve(256)?);
    ensure!(mine.owns(&own) && !mine.owns(&foreign), "`owns` is wrong");
    let outcomes = [
        mine.write(&foreign, 0, &[0; 4]),
        mine.read(&foreign, 0, &mut [0; 4]),
        mine.lock().add(&foreign),
    ];
    ensure!(outcomes.iter().all(|o| *o == Err(Error::ForeignHandle)), "it gave {outcomes:?}");
    if let Some(make) = &bench.suite.streams {
        let (_same_index, stream) =
            (mine.register_stream(make())?, theirs.register_stream(make())?);
        let outcomes =
            [own.use_on(stream), mine.reserve_with(Request::new(1).on(stream)).map(drop)];
        ensure!(outcomes.iter().all(|o| *o == Err(Error::UnknownStream)), "it gave {outcomes:?}");
    }
    Ok(())
}
