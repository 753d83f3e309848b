//! Which pools exist, and the largest request that each can serve.

use alloc::vec::Vec;

use super::Central;
use super::arena::Arena;
use super::cleanup::Schedule;
use crate::config::{Period, Strategy};
use crate::error::Error;
use crate::manager::lane::{Ask, Gauge, Instance, Level, Route};
use crate::request::{Lifetime, Request};
use crate::storage::{ComputeStorage, Limits, MemoryKind, StorageError};

/// The pool that holds memory of the caller's.
pub(crate) const ADOPTED: usize = 0;
/// The pool that holds mapped growable buffers.
pub(crate) const GROWABLE: usize = 1;

const MAX_POOLS: usize = 1024;
/// No size above this is ever computed with, so sums and roundings cannot overflow.
const MAX_SIZE: u64 = 1 << 56;
const MAX_ALIGNMENT: u64 = 1 << 32;

/// One pool for one kind and lifetime, over all streams.
pub(super) struct Spec<S: ComputeStorage> {
    /// The index of its configuration; `None` for `ADOPTED` and `GROWABLE`.
    pub(super) plan: Option<usize>,
    pub(super) strategy: Strategy,
    pub(super) kind: MemoryKind,
    pub(super) lifetime: Lifetime,
    pub(super) limits: Limits,
    pub(super) up_to: u64,
    pub(super) headroom: f64,
    pub(super) arena: Option<Arena<S>>,
    pub(super) schedule: Schedule,
    pub(super) reserved: u64,
    pub(super) peak_reserved: u64,
    pub(super) leaving: u64,
    /// The lanes' gauges at the last sample, added up.
    pub(super) interval: Gauge,
    pub(super) peak: Level,
}

impl<S: ComputeStorage> Spec<S> {
    fn new(
        strategy: Strategy,
        kind: MemoryKind,
        lifetime: Lifetime,
        limits: Limits,
        schedule: Schedule,
    ) -> Self {
        Self {
            plan: None,
            headroom: strategy.headroom(),
            strategy,
            kind,
            lifetime,
            limits,
            up_to: u64::MAX,
            arena: None,
            schedule,
            reserved: 0,
            peak_reserved: 0,
            leaving: 0,
            interval: Gauge::default(),
            peak: Level::default(),
        }
    }

    pub(super) fn is_virtual(&self) -> bool {
        matches!(self.strategy, Strategy::Virtual { .. })
    }

    /// The largest page, or run of frames, that could exist under `limit`.
    pub(super) fn largest(&self, limit: Option<u64>) -> u64 {
        let (page, unit) = match self.limits.granularity.filter(|_| self.is_virtual()) {
            Some(granularity) => (Arena::<S>::span(&self.limits), granularity),
            None => (self.limits.max_page_size, self.limits.alignment),
        };
        [limit, self.limits.capacity].into_iter().flatten().fold(page.min(MAX_SIZE), u64::min)
            / unit
            * unit
    }

    pub(super) fn instance(&self) -> Result<Instance<S>, Error> {
        Ok(Instance::new(self.strategy.build(&self.limits)?, self.up_to, self.limits.alignment))
    }
}

impl<S: ComputeStorage> Central<S> {
    pub(crate) fn limits_of(storage: &S, kind: MemoryKind) -> Result<Limits, Error> {
        let invalid = || {
            StorageError::Failed("it states an alignment or granularity that is not a power of two, or no room for a page".into())
        };
        Ok(Some(storage.limits(kind)?).filter(Limits::is_valid).ok_or_else(invalid)?)
    }

    /// Adds the pools that no request is routed to.
    pub(crate) fn add_fixed_pools(&mut self, limits: Limits) {
        for _ in [ADOPTED, GROWABLE] {
            let schedule = self.schedule(Period::Never);
            self.specs.push(Spec::new(
                Strategy::Direct,
                MemoryKind::DEFAULT,
                Lifetime::Transient,
                limits,
                schedule,
            ));
        }
    }

    /// Finds the route for a kind and lifetime. On first use, makes its pools on every lane.
    pub(crate) fn route(&mut self, kind: MemoryKind, lifetime: Lifetime) -> Result<Route, Error> {
        if let Some(route) =
            self.routes.iter().find(|route| route.kind == kind && route.lifetime == lifetime)
        {
            return Ok(*route);
        }
        if self.specs.len() > MAX_POOLS {
            return Err(Error::InvalidState("too many kinds of memory are in use"));
        }
        let limits = Self::limits_of(&self.storage, kind)?;
        let mut specs: Vec<Spec<S>> = Vec::new();
        for (at, plan) in
            self.plans.iter().enumerate().filter(|(_, plan)| plan.serves(kind, lifetime))
        {
            if specs.last().is_none_or(|last| last.up_to < plan.up_to) {
                let spec = Spec::new(
                    plan.strategy.adapt(&limits),
                    kind,
                    lifetime,
                    limits,
                    self.schedule(plan.period),
                );
                specs.push(Spec {
                    plan: Some(at),
                    up_to: plan.up_to,
                    headroom: plan.headroom.unwrap_or(spec.headroom),
                    ..spec
                });
            }
        }
        let instances = self
            .lanes
            .iter()
            .map(|_| specs.iter().map(Spec::instance).collect::<Result<Vec<_>, _>>());
        let instances = instances.collect::<Result<Vec<_>, _>>()?;
        let largest = specs.iter().map(|spec| spec.largest(None)).fold(0, u64::max);
        let route = Route {
            kind,
            lifetime,
            first: self.specs.len(),
            split: specs[0].up_to,
            alignment: limits.alignment,
            largest,
        };
        for (lane, instances) in self.lanes.iter().zip(instances) {
            let mut state = lane.lock();
            state.pools.extend(instances);
            state.routes.push(route);
        }
        self.specs.extend(specs);
        self.routes.push(route);
        self.deal_allowances();
        self.deal_visits();
        Ok(route)
    }

    /// The largest request on a route that an empty manager could serve.
    pub(crate) fn largest_request(&self, route: &Route) -> u64 {
        let mut above = 0;
        let mut largest = 0;
        for spec in self.specs[route.first..]
            .iter()
            .take_while(|spec| (spec.kind, spec.lifetime) == (route.kind, route.lifetime))
        {
            let most = spec.largest(self.limit).min(spec.up_to);
            largest = if most > above { most } else { largest };
            above = spec.up_to;
        }
        largest
    }

    pub(crate) fn check_alignment(request: &Request<'_>) -> Result<(), Error> {
        let valid = request.align.is_power_of_two() && request.align <= MAX_ALIGNMENT;
        if valid { Ok(()) } else { Err(Error::InvalidAlignment { align: request.align }) }
    }

    /// Routes a request, or says that it can never fit.
    pub(crate) fn ask<'a>(&mut self, request: &'a Request<'a>) -> Result<Ask<'a>, Error> {
        let route = self.route(request.kind, request.lifetime)?;
        let ask = self.lanes[request.stream.lane as usize].lock().ask(request);
        ask.filter(|ask| ask.size <= self.specs[ask.pool].largest(self.limit)).ok_or_else(|| {
            let largest = self
                .largest_request(&route)
                .saturating_sub(request.align.saturating_sub(route.alignment));
            Error::TooLarge { requested: request.size, largest }
        })
    }
}
