//! Serves a request from a pool other than its own. That happens in two cases:
//!
//! - The storage declares that it can map, and then refuses to. `auto` falls back to a sliced pool,
//!   and tries mapping again whenever that pool would have to grow.
//! - A request is about to fail. It may then take a hole in any pool of its route.

use super::{Miss, Progress, Reclaim, Step, Stepped, Urgency};
use crate::backing::Refusal;
use crate::error::Error;
use crate::manager::shared::Locked;
use crate::storage::{ComputeStorage, StorageError};
use crate::stream::Ask;

impl Miss<'_> {
    /// Serves the request from the free memory of `pool` or, if `may_grow` is set, by growing that
    /// pool. The host may wait for another lane's memory only if `may_grow` is not set.
    fn serve_from<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
        pool: usize,
        may_grow: bool,
    ) -> Result<Option<Progress<S::Resource>>, Refusal> {
        let largest = central.pools.specs()[pool].largest(central.device.budget.limit());
        if self.ask.size > largest || central.add_instance(self.ask.lane, pool).is_err() {
            return Ok(None);
        }
        let (ask, may_wait) = (Ask { pool, ..self.ask }, self.may_wait && !may_grow);
        let mut other = Miss::new(ask, self.urgency, may_wait, Reclaim::default());
        other.waits = self.waits;
        let steps =
            [Miss::use_free_memory, Miss::use_busy_memory, Miss::rearrange, Miss::add_memory];
        // The second round has no growth. It places the request after a growth, by a stitch if need
        // be.
        for steps in [&steps[..3 + usize::from(may_grow)], &steps[..3]] {
            for step in steps {
                match step(&mut other, central)? {
                    Step::Served(allocation) => {
                        self.has_grown |= other.has_grown;
                        return Ok(Some(Progress::Served(allocation)));
                    }
                    Step::Changed => break,
                    Step::Waits(wait) => {
                        self.waits += 1;
                        return Ok(Some(Progress::Waits(wait)));
                    }
                    Step::Passed => {}
                }
            }
        }
        Ok(None)
    }

    /// Falls back to a sliced pool after the virtual pool's `refusal`, if the configuration allows
    /// that. A failure to map causes the fallback at once. A lack of memory does so only if the
    /// request has been refused before.
    pub(super) fn try_plain_pages<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
        refusal: Refusal,
    ) -> Result<Progress<S::Resource>, Refusal> {
        let cause = match &refusal {
            _ if !central.pools.specs()[self.ask.pool].may_fall_back => return Err(refusal),
            Refusal::Fatal(Error::Storage(
                cause @ (StorageError::Failed(_) | StorageError::Unsupported(_)),
            )) => cause.clone(),
            Refusal::Storage if self.is_refused() => {
                StorageError::Failed("it had room for plain pages, and none for mapped ones".into())
            }
            _ => return Err(refusal),
        };
        let Some(route) = central.shared.router.route(self.ask.request) else {
            return Err(refusal);
        };
        let pool = *route.fallback.call_once(|| {
            let spec = central.pools.specs()[self.ask.pool].fallback(central.pools.specs().len());
            central.add_pool(spec);
            central.pools.specs().len() - 1
        });
        let served = self.serve_from(central, pool, true)?.ok_or(refusal)?;
        event!(central.device, "auto goes on without mapping: {cause}");
        route.divert(pool);
        central.mapping_refusal.get_or_insert(cause);
        Ok(served)
    }

    /// If the request's pool is a fallback, tries the virtual pool that it replaced. On success,
    /// later requests go to the virtual pool again.
    pub(super) fn try_mapping_again<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
    ) -> Stepped<S> {
        let mapping = central.pools.specs()[self.ask.pool].stands_in_for;
        let Some((pool, route)) = mapping.zip(central.shared.router.route(self.ask.request)) else {
            return Ok(Step::Passed);
        };
        let Ok(Some(Progress::Served(allocation))) = self.serve_from(central, pool, true) else {
            return Ok(Step::Passed);
        };
        route.divert(pool);
        if !central.shared.router.is_any_diverted() {
            central.mapping_refusal = None;
        }
        Ok(Step::Served(allocation))
    }

    /// The last resort, once the cache has been released: looks for a hole in the route's other
    /// pools, whose partly used pages could not be released.
    pub(super) fn try_other_pools<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
        refusal: Refusal,
    ) -> Result<Progress<S::Resource>, Refusal> {
        let route = central.shared.router.route(self.ask.request);
        let is_due = self.urgency == Urgency::Refused && self.reclaim.has_trimmed();
        let route = route.filter(|_| is_due && !matches!(refusal, Refusal::Fatal(_)));
        let own = self.ask.pool;
        let mut others =
            route.into_iter().flat_map(|route| route.all_pools()).filter(|&it| it != own);
        others.find_map(|pool| self.serve_from(central, pool, false).ok()?).ok_or(refusal)
    }
}
