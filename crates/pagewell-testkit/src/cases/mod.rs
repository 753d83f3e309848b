//! Faults that other pools have shipped, as checks that run on any storage.

mod cleanup;
mod placement;

use std::fmt;
use std::sync::Arc;

use pagewell::storage::Limits;
use pagewell::{
    ComputeStorage, Handle, MemoryConfiguration, MemoryKind, MemoryManagement, PageId, Preset,
};

use crate::bytes::{check_stamp, stamp};
use crate::failure::{Checked, Failure, ensure};
use crate::faulty::FaultyStorage;

const MIB: u64 = 1 << 20;
/// The smallest budget, and the smallest `max_page_size`, with which the cases still test anything.
const LEAST_BUDGET: u64 = 1 << 30;
const LEAST_PAGE: u64 = 128 * MIB;

const EVERY: &[Preset] = Preset::ALL;
const POOLING: &[Preset] = &[Preset::Virtual, Preset::Sliced, Preset::Exclusive, Preset::SizeClass];
const SHARING: &[Preset] = &[Preset::Virtual, Preset::Sliced];
const MANY: &[Preset] = &[Preset::Virtual, Preset::Sliced, Preset::Exclusive];

/// A name, the presets that it applies to, and the check.
type Case<S> = (&'static str, &'static [Preset], fn(&Bench<'_, S>) -> Checked);
type Memory<S> = MemoryManagement<FaultyStorage<S>>;

/// Twenty-one faults that other pools have shipped, checked on a storage under every preset that it
/// can serve. The project's docs/testing.md lists them.
///
/// The storage needs 1 GiB free, and pages of at least 128 MiB. Sizes above its largest page, or
/// above the [budget](Self::budget), are cut down to fit. Only the ends of a buffer are written.
///
/// ```
/// use pagewell::Preset;
/// use pagewell::storage::HostStorage;
/// use pagewell_testkit::CaseSuite;
///
/// let suite = CaseSuite::new(HostStorage::new());
/// assert!(suite.run_case(14, Preset::Sliced)?); // or `suite.run()`, for all of them
/// # Ok::<(), pagewell_testkit::Failure>(())
/// ```
#[must_use]
pub struct CaseSuite<S: ComputeStorage> {
    storage: Arc<S>,
    budget: u64,
    streams: Option<Box<dyn Fn() -> S::Stream>>,
}

impl<S: ComputeStorage> CaseSuite<S> {
    /// The suite for `storage`, with a budget of 1 GiB.
    pub fn new(storage: S) -> Self {
        Self { storage: Arc::new(storage), budget: LEAST_BUDGET, streams: None }
    }

    /// Lets the cases hold about this many bytes. With 42 GiB, every case runs at its full size.
    pub fn budget(self, bytes: u64) -> Self {
        Self { budget: bytes.max(LEAST_BUDGET), ..self }
    }

    /// Says how to get a stream other than the default one, for the cases that can use one.
    pub fn streams(self, make: impl Fn() -> S::Stream + 'static) -> Self {
        Self { streams: Some(Box::new(make)), ..self }
    }

    /// Runs every case under every preset that it applies to, up to the first that fails.
    pub fn run(&self) -> Result<(), Failure> {
        for number in 1..=Self::cases().len() as u32 {
            // `Auto` resolves to one of the other presets, so it needs no run of its own.
            for &preset in Preset::ALL.iter().filter(|&&preset| preset != Preset::Auto) {
                self.run_case(number, preset)?;
            }
        }
        Ok(())
    }

    /// Runs one case, counting from 1. Returns false if it does not apply to the preset, or the
    /// storage cannot serve the preset.
    pub fn run_case(&self, number: u32, preset: Preset) -> Result<bool, Failure> {
        let case = Self::cases().get((number as usize).wrapping_sub(1)).copied();
        let (name, presets, check) =
            case.ok_or_else(|| Failure::new(format_args!("there is no case {number}")))?;
        let limits = self.storage.limits(MemoryKind::DEFAULT)?;
        ensure!(limits.max_page_size >= LEAST_PAGE, "the cases need pages of 128 MiB");
        let preset = preset.resolve(&limits);
        if !preset.is_supported(&limits) || !presets.contains(&preset) {
            return Ok(false);
        }
        check(&Bench { suite: self, preset, limits })
            .map(|()| true)
            .map_err(|why| why.within(format_args!("case {number} ({name}) under `{preset}`")))
    }

    fn cases() -> [Case<S>; 21] {
        use {cleanup as c, placement as p};
        [
            ("reserved follows live", SHARING, p::reserved_follows_live),
            ("small managers stay small", EVERY, p::small_managers_stay_small),
            ("keepers pin no large pages", EVERY, p::keepers_pin_no_large_pages),
            ("a small request spares a large page", EVERY, p::small_request_spares_large_page),
            ("an exact hole is used", POOLING, p::exact_hole_is_used),
            ("a huge request is served", EVERY, p::huge_request_is_served),
            ("one byte over is never short", EVERY, p::one_byte_over_is_never_short),
            ("impossible sizes change nothing", EVERY, p::impossible_sizes_change_nothing),
            ("rounding stops at the largest page", EVERY, p::rounding_stops_at_largest_page),
            ("70,000 allocations are distinct", MANY, p::many_allocations_are_distinct),
            ("tiny sizes keep their length", EVERY, p::tiny_sizes_keep_their_length),
            ("the cache yields to the limit", EVERY, c::cache_yields_to_the_limit),
            ("a refusal is retried", POOLING, c::refusal_is_retried),
            ("trim releases everything", EVERY, c::trim_releases_everything),
            ("periodic passes release idle pages", POOLING, c::passes_release_idle_pages),
            ("a lowered cap takes only the excess", POOLING, c::lowered_cap_takes_the_excess),
            ("a new size gets cached", POOLING, c::new_size_gets_cached),
            ("cleanup keeps live bytes", EVERY, c::cleanup_keeps_live_bytes),
            ("a handle outlives its manager", EVERY, c::handle_outlives_its_manager),
            ("a locked page is left alone", EVERY, c::locked_page_is_left_alone),
            ("a foreign handle is refused", EVERY, c::foreign_handle_is_refused),
        ]
    }
}

impl<S: ComputeStorage> fmt::Debug for CaseSuite<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CaseSuite").field("budget", &self.budget).finish_non_exhaustive()
    }
}

/// What one case runs on.
struct Bench<'a, S: ComputeStorage> {
    suite: &'a CaseSuite<S>,
    preset: Preset,
    limits: Limits,
}

impl<S: ComputeStorage> Bench<'_, S> {
    /// A new wrapper of the suite's storage, whose counts start at zero.
    fn storage(&self) -> FaultyStorage<S> {
        FaultyStorage::sharing(self.suite.storage.clone())
    }

    fn config(&self) -> MemoryConfiguration {
        self.preset.into()
    }

    fn manager(&self) -> Checked<Memory<S>> {
        self.manager_with(self.config())
    }

    fn manager_with(&self, config: MemoryConfiguration) -> Checked<Memory<S>> {
        Ok(MemoryManagement::new(self.storage(), config)?)
    }

    /// `mebibytes` in bytes, reduced if need be to fit the largest page and half the budget.
    fn at_most(&self, mebibytes: u64) -> u64 {
        let largest = self.limits.max_page_size.min(self.suite.budget / 2);
        mebibytes.min(largest / (2 * MIB) * 2) * MIB
    }

    fn stamp(&self, memory: &Memory<S>, handle: &Handle<FaultyStorage<S>>) -> Checked {
        if self.limits.can_access { stamp(memory, handle, handle.id()) } else { Ok(()) }
    }

    fn check_stamp(&self, handle: &Handle<FaultyStorage<S>>) -> Checked {
        if self.limits.can_access {
            check_stamp(&self.storage(), handle, handle.id())
        } else {
            Ok(())
        }
    }
}

fn held<S: ComputeStorage>(memory: &Memory<S>) -> u64 {
    memory.storage().bytes_reserved()
}

fn creations<S: ComputeStorage>(memory: &Memory<S>) -> u64 {
    memory.storage().state().creations
}

fn place<S: ComputeStorage>(handle: &Handle<S>) -> (PageId, u64) {
    let binding = handle.bind();
    (binding.page_id(), binding.offset())
}

fn reserve_many<S: ComputeStorage>(
    memory: &MemoryManagement<S>,
    count: usize,
    size: u64,
) -> Checked<Vec<Handle<S>>> {
    (0..count).map(|_| Ok(memory.reserve(size)?)).collect()
}
