//! What every `ComputeStorage` must do.

mod optional;

use std::fmt;
use std::sync::Arc;

use pagewell::storage::{CopyRange, Limits, StorageError};
use pagewell::{ComputeStorage, MemoryKind, MemoryManagement, Preset, Request};

use crate::bytes::{await_fence, check_stamp, mix, pattern, poll_until_passed, stamp, synchronise};
use crate::failure::{Checked, Failure, ensure};
use crate::faulty::FaultyStorage;

/// A device is filled to the brim only if it states a capacity of at most this.
const SMALL_DEVICE: u64 = 256 << 20;

/// The conformance suite for a [`ComputeStorage`].
///
/// The suite checks the limits, pages, fences and each ability that the limits declare, and then
/// runs every preset that the storage can serve. It also checks sleep, peers and sharing, unless
/// the storage answers `Unsupported`. It needs a few tens of MiB, and reads and writes only whole
/// 4-byte words. If the device states a capacity of at most 256 MiB, the suite fills it, to check
/// that the storage refuses properly and that released memory can be used again.
///
/// ```
/// use pagewell::storage::HostStorage;
/// use pagewell_testkit::StorageSuite;
///
/// StorageSuite::new(HostStorage::new()).run()?;
/// # Ok::<(), pagewell_testkit::Failure>(())
/// ```
#[must_use]
pub struct StorageSuite<S: ComputeStorage> {
    storage: Arc<S>,
    kind: MemoryKind,
    second: Option<S::Stream>,
}

impl<S: ComputeStorage> StorageSuite<S> {
    /// The suite for the default kind of memory of `storage`.
    pub fn new(storage: S) -> Self {
        Self { storage: Arc::new(storage), kind: MemoryKind::DEFAULT, second: None }
    }

    /// Tests another kind of memory.
    pub fn kind(self, kind: MemoryKind) -> Self {
        Self { kind, ..self }
    }

    /// Gives a stream other than the default one, to check that fences order work between the two.
    pub fn second_stream(self, stream: S::Stream) -> Self {
        Self { second: Some(stream), ..self }
    }

    /// Runs the checks, up to the first that fails.
    pub fn run(&self) -> Result<(), Failure> {
        let limits = self.storage.limits(self.kind)?;
        let (access, mapping) = (limits.can_access, limits.granularity.is_some());
        let small = limits.capacity.is_some_and(|capacity| capacity <= SMALL_DEVICE);
        type Check<S> = fn(&StorageSuite<S>, &Limits) -> Checked;
        let checks: [(&str, bool, Check<S>); 13] = [
            ("limits", true, Self::limits),
            ("fences", true, Self::fences),
            ("pages", true, Self::pages),
            ("partial access", access, Self::partial_access),
            ("order between streams", access, Self::order_between_streams),
            ("copies", limits.can_copy, Self::copies),
            ("mapping", mapping, Self::mapping),
            ("capacity", small, Self::capacity),
            ("under a manager", true, Self::under_a_manager),
            ("sleep", mapping && access && limits.can_copy, Self::sleep),
            ("host frames", access && self.kind == MemoryKind::DEFAULT, Self::host_frames),
            ("peers", true, Self::peers),
            ("sharing", access && self.kind == MemoryKind::DEFAULT, Self::sharing),
        ];
        let mut due = checks.into_iter().filter(|(_, applies, _)| *applies);
        due.try_for_each(|(name, _, check)| check(self, &limits).map_err(|why| why.within(name)))
    }

    fn limits(&self, limits: &Limits) -> Checked {
        let Limits { alignment, max_page_size, .. } = *limits;
        let granularity = limits.granularity.unwrap_or(alignment);
        ensure!(alignment.is_power_of_two(), "the alignment, {alignment}, is no power of two");
        ensure!(
            granularity.is_power_of_two() && granularity >= alignment,
            "the granularity, {granularity}, is no power of two at or above the alignment"
        );
        ensure!(max_page_size >= granularity, "no page fits in {max_page_size} bytes");
        ensure!(self.storage.limits(self.kind)? == *limits, "they change from call to call");
        Ok(())
    }

    fn fences(&self, _: &Limits) -> Checked {
        let (storage, stream) = (&*self.storage, self.storage.default_stream());
        let fences = [(); 3].map(|()| storage.record_fence(&stream));
        let fences = fences.into_iter().collect::<Result<Vec<_>, _>>()?;
        await_fence(storage, &fences[2])?;
        for fence in fences.iter().rev().chain(&fences) {
            ensure!(
                storage.poll_fence(fence)?,
                "a fence has not passed after a wait that covers it"
            );
        }
        await_fence(storage, &fences[0])?;
        poll_until_passed(storage, &storage.record_fence(&stream)?)
    }

    fn pages(&self, limits: &Limits) -> Checked {
        let sizes = [1, 1, 768, 768, 65_540, 1 << 20].map(|size| fit(limits, size));
        let pages = self.create(&sizes)?;
        let resources: Vec<_> = pages.iter().map(|page| self.storage.resolve(page)).collect();
        let mut extents: Vec<(u64, u64)> =
            resources.iter().map(|resource| self.storage.address(resource)).zip(sizes).collect();
        extents.retain(|&(address, _)| address != 0);
        extents.sort_unstable();
        for &(address, _) in &extents {
            ensure!(address % limits.alignment == 0, "a page at {address:#x} is misaligned");
        }
        ensure!(
            extents.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0),
            "the addresses of two pages overlap"
        );
        if limits.can_access {
            let contents = |at: usize| pattern(at as u64, sizes[at]);
            (0..sizes.len()).try_for_each(|at| self.write(&resources[at], 0, &contents(at)))?;
            for (at, page) in pages.iter().enumerate() {
                self.expect(&self.storage.resolve(page), 0, &contents(at))?;
            }
        }
        self.release(pages)
    }

    fn partial_access(&self, limits: &Limits) -> Checked {
        let size = fit(limits, 8192);
        let pages = self.create(&[size])?;
        let page = self.storage.resolve(&pages[0]);
        let mut expected = pattern(0, size);
        self.write(&page, 0, &expected)?;
        let parts = [(0, 4), (4, 12), (252, 8), (1000, 3100), (size - 4, 4), (size, 0), (0, 0)];
        for (seed, (offset, len)) in (1..).zip(parts).filter(|(_, (at, len))| at + len <= size) {
            let part = pattern(seed, len);
            self.write(&page, offset, &part)?;
            self.expect(&page, offset, &part)?;
            expected[offset as usize..][..part.len()].copy_from_slice(&part);
            self.expect(&page, 0, &expected)?;
        }
        self.release(pages)
    }

    fn order_between_streams(&self, limits: &Limits) -> Checked {
        let Some(second) = &self.second else { return Ok(()) };
        let (storage, size) = (&*self.storage, fit(limits, 4 << 20));
        let pages = self.create(&[size])?;
        let page = storage.resolve(&pages[0]);
        for on_device in [false, true] {
            let expected = pattern(on_device.into(), size);
            // SAFETY: as in `write`.
            unsafe { storage.write(second, &page, 0, &expected) }?;
            let fence = storage.record_fence(second)?;
            match on_device.then(|| storage.wait_on_device(&storage.default_stream(), &fence)) {
                None | Some(Err(StorageError::Unsupported(_))) => await_fence(storage, &fence)?,
                Some(waited) => waited?,
            }
            self.expect(&page, 0, &expected).map_err(|why| why.within("behind a fence"))?;
        }
        self.release(pages)
    }

    fn copies(&self, limits: &Limits) -> Checked {
        let unit = limits.alignment.max(4);
        let size = 8 * unit;
        let pages = self.create(&[size, size])?;
        let resources = [0, 1].map(|at| self.storage.resolve(&pages[at]));
        let mut expected = [pattern(0, size), pattern(1, size)];
        if limits.can_access {
            (0..2).try_for_each(|at| self.write(&resources[at], 0, &expected[at]))?;
        }
        // Each copy is `((source page, offset), (target page, offset), size)`. Offsets and sizes
        // are multiples of `unit`.
        let plan = [((0, 1), (1, 0), 2), ((1, 7), (0, 7), 1), ((0, 0), (0, 4), 2)];
        let copies = plan.map(|(from, to, count): ((usize, u64), (usize, u64), u64)| {
            let bytes = &expected[from.0][(from.1 * unit) as usize..][..(count * unit) as usize];
            let bytes = bytes.to_vec();
            expected[to.0][(to.1 * unit) as usize..][..bytes.len()].copy_from_slice(&bytes);
            let end = |(page, offset): (usize, u64)| (resources[page].clone(), offset * unit);
            CopyRange::new(end(from), end(to), count * unit)
        });
        // SAFETY: as in `write`.
        unsafe { self.storage.copy(&self.storage.default_stream(), &copies) }?;
        if limits.can_access {
            (0..2).try_for_each(|at| self.expect(&resources[at], 0, &expected[at]))?;
        }
        self.release(pages)
    }

    fn mapping(&self, limits: &Limits) -> Checked {
        let (storage, unit) = (&*self.storage, limits.granularity.unwrap_or(limits.alignment));
        let large = if limits.max_page_size / 2 >= unit { 2 * unit } else { unit };
        let range = storage.reserve_range(self.kind, 16 * unit)?;
        let (a, b) =
            (storage.create_frame(self.kind, unit)?, storage.create_frame(self.kind, large)?);
        let resource = storage.resolve(&range);
        ensure!(storage.address(&resource) % limits.alignment == 0, "the range is misaligned");
        let (of_a, of_b) = (pattern(0, unit), pattern(1, large));
        let expect = |offset: u64, parts: [&[u8]; 2], what: &str| match limits.can_access {
            true => self.expect(&resource, offset, &parts.concat()).map_err(|why| why.within(what)),
            false => Ok(()),
        };

        storage.map(&range, unit, &[&a, &b])?;
        if limits.can_access {
            self.write(&resource, unit, &[&of_a[..], &of_b].concat())?;
        }
        storage.map(&range, 8 * unit, &[&b, &a])?;
        expect(8 * unit, [&of_b, &of_a], "at a second address")?;

        synchronise(storage)?;
        storage.unmap(&range, unit, unit)?;
        storage.unmap(&range, 2 * unit, large)?;
        expect(8 * unit, [&of_b, &of_a], "after the first address was unmapped")?;
        storage.map(&range, unit, &[&b, &a])?;
        expect(unit, [&of_b, &of_a], "at an address that was mapped before")?;

        synchronise(storage)?;
        for start in [unit, 8 * unit] {
            storage.unmap(&range, start + large, unit)?;
            storage.unmap(&range, start, large)?;
        }
        self.release(vec![a, b, range])
    }

    fn capacity(&self, limits: &Limits) -> Checked {
        let capacity = limits.capacity.unwrap_or(0);
        let size = fit(limits, capacity / 8);
        let fill = || -> Checked<usize> {
            let mut pages = Vec::new();
            loop {
                match self.storage.create(self.kind, size) {
                    Ok(page) => pages.push(page),
                    Err(StorageError::OutOfMemory) => break,
                    Err(other) => {
                        let why = format!("a full device must say `OutOfMemory`, not: {other}");
                        return Err(Failure::new(why));
                    }
                }
                ensure!(pages.len() as u64 * size <= capacity, "it holds more than its capacity");
            }
            let count = pages.len();
            self.release(pages).map(|()| count)
        };
        let (first, second) = (fill()?, fill()?);
        ensure!(first > 0 && second >= first, "released pages leak: {first} fit, then {second}");
        Ok(())
    }

    fn under_a_manager(&self, limits: &Limits) -> Checked {
        let default = self.storage.limits(MemoryKind::DEFAULT)?;
        let mut presets = Preset::ALL.iter().filter(|preset| preset.is_supported(&default));
        presets.try_for_each(|&preset| self.churn(limits, preset).map_err(|why| why.within(preset)))
    }

    /// Keeps replacing a few allocations of mixed sizes, checking the bytes of each.
    fn churn(&self, limits: &Limits, preset: Preset) -> Checked {
        let storage = FaultyStorage::sharing(self.storage.clone());
        let memory = MemoryManagement::new(storage.clone(), preset)?;
        let largest = (6 << 20).min(memory.largest_request(self.kind)? / 16).max(1);
        let mut live = Vec::new();
        for seed in 0..48 {
            let size = (mix(seed) % largest) >> (seed % 3 * 6);
            let handle = memory.reserve_with(Request::new(size).kind(self.kind))?;
            if limits.can_access {
                stamp(&memory, &handle, seed)?;
            }
            live.push((handle, seed));
            if live.len() > 6 {
                let (handle, seed) = live.swap_remove(mix(!seed) as usize % live.len());
                if limits.can_access {
                    check_stamp(&storage, &handle, seed)?;
                }
            }
        }
        drop(live);
        synchronise(&storage)?;
        drop(memory);
        ensure!(
            storage.state().objects == 0,
            "{} bytes are held at the end",
            storage.bytes_reserved()
        );
        Ok(())
    }

    fn create(&self, sizes: &[u64]) -> Checked<Vec<S::Page>> {
        sizes.iter().map(|&size| Ok(self.storage.create(self.kind, size)?)).collect()
    }

    fn release(&self, pages: Vec<S::Page>) -> Checked {
        synchronise(&*self.storage)?;
        pages.into_iter().for_each(|page| self.storage.release(page));
        Ok(())
    }

    fn write(&self, to: &S::Resource, offset: u64, data: &[u8]) -> Checked {
        // SAFETY: the suite owns its pages, and waits for their work before it releases them.
        Ok(unsafe { self.storage.write(&self.storage.default_stream(), to, offset, data) }?)
    }

    fn expect(&self, from: &S::Resource, offset: u64, expected: &[u8]) -> Checked {
        let mut found = vec![0; expected.len()];
        // SAFETY: as in `write`.
        unsafe { self.storage.read(&self.storage.default_stream(), from, offset, &mut found) }?;
        if found == expected {
            return Ok(());
        }
        let at = found.iter().zip(expected).take_while(|(a, b)| a == b).count();
        Err(Failure::new(format_args!(
            "byte {at} of {} at offset {offset} reads {:#04x}, and should read {:#04x}",
            expected.len(),
            found[at],
            expected[at]
        )))
    }
}

/// The nearest size that a page can have, in whole words.
fn fit(limits: &Limits, size: u64) -> u64 {
    let unit = limits.alignment.max(4);
    size.next_multiple_of(unit).min(limits.max_page_size / unit * unit).max(unit)
}

impl<S: ComputeStorage> fmt::Debug for StorageSuite<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StorageSuite").field("kind", &self.kind).finish_non_exhaustive()
    }
}
