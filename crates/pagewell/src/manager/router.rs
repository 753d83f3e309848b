//! Picks a request's pool, by its kind, lifetime and size. It is read with no lock.

use alloc::boxed::Box;
use core::hint::select_unpredictable;
use core::sync::atomic::{AtomicUsize, Ordering};

use spin::Once;

use crate::backing::Spec;
use crate::error::Error;
use crate::request::{Lifetime, Placement, Request};
use crate::size::align_up;
use crate::storage::MemoryKind;
use crate::stream::Ask;

const MAX_ALIGNMENT: u64 = 1 << 32;
const BUCKETS: usize = 512;

/// The pools of one kind, lifetime and placement. Their numbers are consecutive, in order of size.
#[derive(Debug)]
pub(super) struct Route {
    key: Key,
    first: usize,
    /// The number of the second pool, or of its fallback while requests are diverted there.
    second: AtomicUsize,
    /// The fallback, once there is one.
    pub(super) fallback: Once<usize>,
    /// The virtual pool that was added for spills, if the route had none.
    pub(super) for_spills: Once<usize>,
    /// The `up_to` of the first two pools, and of all.
    splits: [u64; 2],
    up_to: Box<[u64]>,
    alignment: u64,
    /// A larger request cannot fit in any page.
    largest: u64,
    /// The storage resets the page of each allocation, so none takes the fast path.
    pub(super) resets_pages: bool,
    /// Only a request smaller than this may take the fast path.
    plain_below: u64,
    next: Once<Box<Route>>,
}

impl Route {
    /// The last of `pools` has no `up_to`.
    pub(super) fn new(pools: &[Spec]) -> Self {
        let first = &pools[0];
        let largest = pools.iter().map(|spec| spec.largest(None)).fold(0, u64::max);
        Self {
            key: (first.kind, first.lifetime, first.placement),
            first: first.number,
            second: AtomicUsize::new(first.number + 1),
            fallback: Once::new(),
            for_spills: Once::new(),
            splits: [first.up_to, pools.get(1).unwrap_or(first).up_to],
            up_to: pools.iter().map(|spec| spec.up_to).collect(),
            alignment: first.limits.alignment,
            largest,
            plain_below: if first.limits.resets_pages { 0 } else { largest + 1 },
            resets_pages: first.limits.resets_pages,
            next: Once::new(),
        }
    }

    /// The pools that requests go to now, in order of size.
    pub(super) fn pools(&self) -> impl Iterator<Item = usize> {
        let second = self.second.load(Ordering::Relaxed);
        (0..self.up_to.len()).map(move |at| if at == 1 { second } else { self.first + at })
    }

    /// Every pool that the route has used, including the fallback and the pool that it replaces.
    pub(super) fn all_pools(&self) -> impl Iterator<Item = usize> {
        let added = self.fallback.get().into_iter().chain(self.for_spills.get());
        (self.first..self.first + self.up_to.len()).chain(added.copied())
    }

    /// Sends the second pool's requests to `pool` from now on.
    pub(super) fn divert(&self, pool: usize) {
        self.second.store(pool, Ordering::Relaxed);
    }

    #[inline(always)]
    fn pool_for(&self, size: u64) -> usize {
        if size > self.splits[1] {
            return self.first + self.up_to.partition_point(|&up_to| up_to < size);
        }
        // A branch on the size is often mispredicted.
        select_unpredictable(size > self.splits[0], self.second.load(Ordering::Relaxed), self.first)
    }

    /// Routes a request whose alignment is a power of two, unless it is too large for any page.
    pub(super) fn ask<'a>(&self, request: &'a Request<'a>) -> Option<Ask<'a>> {
        let padded = request.size.max(1).checked_add(self.padding(request))?;
        let size = (padded <= self.largest).then(|| align_up(padded, self.alignment))?;
        Some(Ask { request, lane: request.stream.lane, pool: self.pool_for(padded), size })
    }

    /// The room that a request needs in order to be aligned further than the storage aligns it.
    fn padding(&self, request: &Request<'_>) -> u64 {
        request.align.saturating_sub(self.alignment)
    }

    /// The largest request like `request` that an empty manager could serve.
    pub(super) fn largest_like(
        &self,
        request: &Request<'_>,
        specs: &[Spec],
        limit: Option<u64>,
    ) -> u64 {
        let (mut above, mut largest) = (0, 0);
        for spec in self.pools().map(|pool| &specs[pool]) {
            let most = spec.largest(limit).min(spec.up_to);
            largest = if most > above { most } else { largest };
            above = spec.up_to;
        }
        largest.saturating_sub(self.padding(request))
    }
}

/// A hash table of routes that only grows, beside the route for the default kind and lifetime.
#[derive(Debug)]
pub(super) struct Router {
    default: Route,
    /// Each is the first link of a list.
    buckets: Box<[Once<Box<Route>>; BUCKETS]>,
}

/// What tells routes apart.
type Key = (MemoryKind, Lifetime, Placement);

impl Router {
    pub(super) fn new(default: Route) -> Self {
        Self { default, buckets: Box::new([const { Once::new() }; BUCKETS]) }
    }

    #[inline(always)]
    fn bucket(&self, (kind, lifetime, placement): Key) -> &Once<Box<Route>> {
        let bits = u64::from(kind.bits()) << 8 | (lifetime as u64) << 4 | placement as u64;
        // Multiplying by the golden ratio spreads numbers that are close together.
        let hash = bits.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - BUCKETS.ilog2());
        &self.buckets[hash as usize]
    }

    #[inline(always)]
    pub(super) fn route(&self, request: &Request<'_>) -> Option<&Route> {
        let key = (request.kind, request.lifetime, request.placement);
        if key == self.default.key {
            return Some(&self.default);
        }
        let mut route = self.bucket(key).get()?;
        while route.key != key {
            route = route.next.get()?;
        }
        Some(route)
    }

    fn routes(&self) -> impl Iterator<Item = &Route> {
        let lists =
            self.buckets.iter().flat_map(|it| core::iter::successors(it.get(), |it| it.next.get()));
        lists.map(|route| &**route).chain([&self.default])
    }

    pub(super) fn is_any_diverted(&self) -> bool {
        self.routes().any(|route| route.second.load(Ordering::Relaxed) != route.first + 1)
    }

    #[cfg(feature = "std")]
    pub(super) fn kind_and_lifetime(&self, pool: usize) -> Option<(MemoryKind, Lifetime)> {
        let mut routes = core::iter::once(&self.default).chain(self.routes());
        let (kind, lifetime, _) = routes.find(|route| route.all_pools().any(|it| it == pool))?.key;
        Some((kind, lifetime))
    }

    /// Adds a route. Only one thread may do so at a time.
    pub(super) fn add(&self, route: Route) -> &Route {
        let mut link = self.bucket(route.key);
        while let Some(earlier) = link.get() {
            link = &earlier.next;
        }
        link.call_once(|| Box::new(route))
    }

    /// The pool and the rounded size of a request that needs no alignment of its own.
    #[inline(always)]
    pub(super) fn plain(&self, request: &Request<'_>) -> Option<(usize, u64)> {
        let route = self.route(request)?;
        let plain = request.size < route.plain_below
            && request.align <= route.alignment
            && request.align.is_power_of_two();
        plain
            .then(|| (route.pool_for(request.size), align_up(request.size.max(1), route.alignment)))
    }
}

pub(super) fn check_alignment(request: &Request<'_>) -> Result<(), Error> {
    let valid = request.align.is_power_of_two() && request.align <= MAX_ALIGNMENT;
    if valid { Ok(()) } else { Err(Error::InvalidAlignment { align: request.align }) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Strategy;
    use crate::storage::Limits;

    fn route(first: usize, lifetime: Lifetime, up_to: [u64; 3]) -> Route {
        Route::new(&core::array::from_fn::<_, 3, _>(|at| Spec {
            lifetime,
            up_to: up_to[at],
            ..Spec::new(first + at, Strategy::Direct, Limits::new(16, 4096))
        }))
    }

    #[test]
    fn a_request_goes_to_the_first_pool_of_its_lifetime_that_admits_its_size() {
        let router = Router::new(route(2, Lifetime::Transient, [100, 200, u64::MAX]));
        let routed = [0, 100, 101, 201, 4097].map(|size| router.plain(&Request::new(size)));
        assert_eq!(routed, [Some((2, 16)), Some((2, 112)), Some((3, 112)), Some((4, 208)), None]);
        let persistent = Request::new(1).lifetime(Lifetime::Persistent);
        assert_eq!(router.plain(&persistent), None);
        router.add(route(5, Lifetime::Persistent, [100, 200, u64::MAX]));
        assert_eq!(router.plain(&persistent), Some((5, 16)));
    }

    #[test]
    fn room_to_align_counts_towards_the_size() {
        let request = Request::new(90).align(64);
        let ask = route(2, Lifetime::Transient, [100, 200, u64::MAX]).ask(&request).unwrap();
        assert_eq!((ask.pool, ask.size), (3, 144));
    }
}
