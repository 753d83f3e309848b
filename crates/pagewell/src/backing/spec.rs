//! The settings of one pool, and the sizes and prices that follow from them.

use crate::config::{PoolPlan, Strategy};
use crate::error::Error;
use crate::request::{Lifetime, Placement, Request};
use crate::storage::{Limits, MemoryKind, Sharing};
use crate::stream::Instance;

/// The pool that holds memory of the caller's, or of another process.
pub(crate) const ADOPTED: usize = 0;

/// The pool that holds mapped growable buffers.
pub(crate) const GROWABLE: usize = 1;

/// The largest size that the manager computes with, so that sums and roundings cannot overflow.
const MAX_SIZE: u64 = 1 << 56;

/// The usual size of a frame, in granules. Large frames need fewer storage calls, but waste more
/// when partly used. Eight granules, 16 MiB on CUDA, keep both costs near one percent in a pool of
/// a few gibibytes.
const GRANULES_PER_FRAME: u64 = 8;

/// The settings of one pool, for one kind and lifetime.
#[derive(Clone, Debug)]
pub(crate) struct Spec {
    pub(crate) number: usize,
    /// The index of its configuration; `None` for `ADOPTED` and `GROWABLE`.
    pub(crate) plan: Option<usize>,
    pub(crate) strategy: Strategy,
    pub(crate) kind: MemoryKind,
    pub(crate) lifetime: Lifetime,
    pub(crate) placement: Placement,
    pub(crate) limits: Limits,
    pub(crate) up_to: u64,
    /// The pool is virtual only because `auto` chose that, so a sliced pool may replace it if the
    /// storage refuses to map.
    pub(crate) may_fall_back: bool,
    /// For such a replacement, the number of the virtual pool that it stands in for.
    pub(crate) stands_in_for: Option<usize>,
    /// These two are as in its [`PoolPlan`](crate::config::PoolPlan).
    pub(crate) waits_to_save_memory: bool,
    pub(crate) maps_pages: bool,
    /// The configuration's `spill` if the pool's requests can have host memory, and otherwise zero.
    pub(crate) spill: u64,
}

impl Spec {
    /// A pool of the default kind and lifetime, with no configuration and no `up_to`.
    pub(crate) fn new(number: usize, strategy: Strategy, limits: Limits) -> Self {
        Self {
            number,
            plan: None,
            strategy,
            kind: MemoryKind::DEFAULT,
            lifetime: Lifetime::Transient,
            placement: Placement::Pooled,
            limits,
            up_to: u64::MAX,
            may_fall_back: false,
            stands_in_for: None,
            waits_to_save_memory: true,
            maps_pages: false,
            spill: 0,
        }
    }

    /// The settings of the pool that `plan`, the configuration with the index `at`, gives for the
    /// kind, lifetime and placement of `request`.
    pub(crate) fn planned(
        number: usize,
        (at, plan): (usize, &PoolPlan),
        request: &Request<'_>,
        mut limits: Limits,
        spill: u64,
    ) -> Self {
        let Request { kind, lifetime, placement, .. } = *request;
        let strategy = match placement {
            Placement::Pooled => plan.strategy.adapt(&limits),
            _ => {
                limits.sharing = Sharing::Never;
                Strategy::Direct
            }
        };
        Self {
            plan: Some(at),
            kind,
            lifetime,
            placement,
            up_to: plan.up_to,
            may_fall_back: plan.is_auto && matches!(strategy, Strategy::Virtual { .. }),
            waits_to_save_memory: plan.waits_to_save_memory,
            maps_pages: plan.maps_pages || placement == Placement::Shareable,
            spill: if limits.can_spill() { spill.min(MAX_SIZE) } else { 0 },
            ..Self::new(number, strategy, limits)
        }
    }

    /// The sliced pool, with the number `number`, that can stand in for this one.
    pub(crate) fn fallback(&self, number: usize) -> Self {
        Self {
            number,
            strategy: Strategy::Sliced { page_size: None },
            may_fall_back: false,
            stands_in_for: Some(self.number),
            maps_pages: false,
            ..self.clone()
        }
    }

    /// The virtual pool, with the number `number`, in which the requests of this pool of pages spill.
    pub(crate) fn for_spills(&self, number: usize) -> Self {
        Self {
            number,
            strategy: Strategy::Virtual { page_size: None },
            up_to: u64::MAX,
            may_fall_back: false,
            stands_in_for: None,
            ..self.clone()
        }
    }

    pub(crate) fn is_virtual(&self) -> bool {
        matches!(self.strategy, Strategy::Virtual { .. })
    }

    pub(crate) fn name(&self) -> &str {
        match self.number {
            ADOPTED => "adopted",
            GROWABLE => "growable",
            _ => self.strategy.name(),
        }
    }

    /// The largest request that could be served under `limit`, with host memory if need be.
    pub(crate) fn largest(&self, limit: Option<u64>) -> u64 {
        self.largest_with(limit, self.spill)
    }

    /// The largest page, or run of frames, that could exist on the device under `limit`.
    pub(crate) fn largest_page(&self, limit: Option<u64>) -> u64 {
        self.largest_with(limit, 0)
    }

    fn largest_with(&self, limit: Option<u64>, spill: u64) -> u64 {
        let (page, unit) = match (&self.strategy, self.limits.granularity) {
            (Strategy::Virtual { .. }, Some(unit)) => (self.span(), unit),
            _ => (self.limits.max_page_size, self.limits.alignment),
        };
        let on_device = limit.into_iter().chain(self.limits.capacity).fold(MAX_SIZE, u64::min);
        page.min(on_device + spill).min(MAX_SIZE) & !(unit - 1)
    }

    /// The most that the pool can hold.
    pub(super) fn span(&self) -> u64 {
        self.limits.capacity.unwrap_or(1 << 38).saturating_add(self.spill).min(1 << 44)
    }

    /// The unit in which frames are made.
    pub(super) fn granule(&self) -> u64 {
        self.limits.granularity.unwrap_or(self.limits.alignment)
    }

    /// The usual size of a frame.
    pub(super) fn frame_size(&self) -> u64 {
        let most = (self.limits.max_page_size.min(1 << 40) / self.granule()).max(1);
        let granules = match self.strategy {
            Strategy::Virtual { page_size: Some(size) } => (size / self.granule()).clamp(1, most),
            _ => 1 << GRANULES_PER_FRAME.min(most).ilog2(),
        };
        granules * self.granule()
    }

    /// The nanoseconds of storage calls that it takes to add `bytes` to the pool and release them
    /// later.
    pub(crate) fn price(&self, bytes: u64) -> u64 {
        let costs = self.limits.costs;
        let frames = (bytes as f64 / self.frame_size() as f64).max(1.0);
        match self.strategy {
            Strategy::Virtual { .. } => {
                (costs.frame.saturating_add(costs.map) as f64 * frames) as u64
            }
            _ => costs.page,
        }
    }

    /// An instance of a pool of pages. For a custom pool this calls its factory, so no lock may be held.
    pub(crate) fn new_instance<R>(&self) -> Result<Instance<R>, Error> {
        let mut pool = self.strategy.build(&self.limits, self.up_to)?;
        if self.limits.stable_placement {
            pool.make_stable();
        }
        Ok(Instance::new(pool, self.limits.alignment))
    }
}
