//! Past the ceiling, a miss grows only when nothing can be released or waited for.

use pagewell::{MemoryConfiguration, PoolUsage};

use super::state::Model;
use super::waits::is_auto;
use crate::failure::{Checked, ensure};

/// The documented ceiling: this many times the live peak, plus the margin.
const DEFAULT_FACTOR: f64 = 1.45;
const MARGIN: u64 = 64 << 20;

/// The highest multiple of the live peak that `config` allows any pool.
pub(super) fn factor(config: &MemoryConfiguration) -> f64 {
    let toml = config.to_toml();
    let values = |key: &'static str| {
        let texts = toml.lines().filter_map(move |line| line.strip_prefix(key));
        texts.map(|text| text.parse().unwrap_or(f64::INFINITY))
    };
    let ceiling = values("ceiling = ").next().unwrap_or(DEFAULT_FACTOR);
    values("headroom = ").fold(ceiling, f64::max)
}

/// Of the pools that wait, only those of `auto` have that, and only by default.
pub(super) fn is_per_stream(config: &MemoryConfiguration) -> bool {
    is_auto(config) && !config.to_toml().contains("ceiling = ")
}

impl Model {
    /// Checks that a `reserve` grew past the ceiling only as a last resort. Call it only for a
    /// request that may wait. `held_before` is the bytes that the storage held before the request,
    /// and `block` is the size of the block that the request got.
    pub(super) fn check_ceiling(&mut self, held_before: u64, block: u64) -> Checked {
        let Some(memory) = &self.memory else { return Ok(()) };
        let held = self.storage.bytes_reserved();
        if held <= held_before || self.recording.is_some() || self.storage.faults() > 0 {
            return Ok(());
        }
        // The manager counts the request at its block's size.
        let peak = self
            .peak_live
            .saturating_add(block.saturating_sub(self.allocations.last().map_or(0, |it| it.len)));
        let streams = if self.ceiling_is_per_stream { self.registered + 1 } else { 1 };
        let factor = self.ceiling * f64::from(streams);
        let ceiling = ((peak as f64 * factor) as u64).saturating_add(MARGIN);
        if held <= ceiling {
            return Ok(());
        }
        self.reach.past_ceiling += 1;
        let usage = memory.usage();
        // A virtual pool grows by whole frames, and by up to half a frame more to save a stitch.
        let rounding =
            |pool: &PoolUsage| u64::from(pool.name == "virtual") * 2 * self.ledger.largest_frame();
        ensure!(
            usage.pools.iter().all(|pool| pool.usage.bytes_cached <= rounding(pool))
                && (self.has_batches() || usage.total.bytes_pending == 0),
            "it grew past a ceiling of {ceiling} bytes, with memory to release or wait for\n{usage}"
        );
        Ok(())
    }
}
