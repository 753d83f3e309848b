//! The last resort of a request under `spill`: a virtual pool serves it, with host memory for what the
//! device lacks.

use super::{Miss, Progress, Reclaim, Step, Stepped};
use crate::backing::Refusal;
use crate::error::Error;
use crate::manager::router::Route;
use crate::manager::shared::Locked;
use crate::storage::{ComputeStorage, StorageError};
use crate::stream::Ask;

fn lacks_addresses<S: ComputeStorage>(step: &Stepped<S>) -> bool {
    matches!(step, Err(Refusal::Fatal(Error::Storage(StorageError::Unsupported(_)))))
}

impl Miss<'_> {
    pub(super) fn try_host_memory<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
        refusal: Refusal,
    ) -> Result<Progress<S::Resource>, Refusal> {
        let is_due = self.reclaim.is_spilling() && !matches!(refusal, Refusal::Fatal(_));
        let route = central.shared.router.route(self.ask.request).filter(|_| is_due);
        let Some(route) = route else { return Err(refusal) };
        let specs = central.pools.specs();
        let mut pools = [self.ask.pool].into_iter().chain(route.all_pools());
        let existing = pools.find(|&pool| specs[pool].is_virtual());
        // The virtual pool of `auto` needs a long range of addresses, and a pool that only spills can
        // do with a short one. If that is refused too, the request is out of memory.
        let may_fall_back = existing.is_some_and(|pool| specs[pool].may_fall_back);
        let falls_back = |step: &Stepped<S>| may_fall_back && lacks_addresses::<S>(step);
        let step = match existing.map(|pool| self.spill_in(central, pool)) {
            Some(step) if !falls_back(&step) => step,
            _ => self.spill_in_added_pool(central, route),
        };
        match step {
            step if falls_back(&step) => Err(refusal),
            Ok(Step::Served(allocation)) => Ok(Progress::Served(allocation)),
            Err(fatal @ Refusal::Fatal(_)) => Err(fatal),
            _ => Err(refusal),
        }
    }

    /// Spills in a virtual pool that the route has for nothing else, and adds that pool on first use.
    fn spill_in_added_pool<S: ComputeStorage>(
        &self,
        central: &mut Locked<'_, S>,
        route: &Route,
    ) -> Stepped<S> {
        let pool = *route.for_spills.call_once(|| {
            let number = central.pools.specs().len();
            let spec = central.pools.specs()[self.ask.pool].for_spills(number);
            central.add_pool(spec);
            number
        });
        self.spill_in(central, pool)
    }

    fn spill_in<S: ComputeStorage>(&self, central: &mut Locked<'_, S>, pool: usize) -> Stepped<S> {
        central.add_instance(self.ask.lane, pool).map_err(Refusal::Fatal)?;
        let mut miss = Miss::new(Ask { pool, ..self.ask }, self.urgency, false, Reclaim::default());
        let step = miss.serve_with_host_memory(central);
        central.backing(pool).0.withdraw_host_memory();
        central.send_departures();
        step
    }

    /// It never drops the central lock, so no other miss can take what has been offered. A hit still
    /// can, or another lane's memory may prove unusable, and the second try makes up for that. The
    /// third needs no stitch.
    fn serve_with_host_memory<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
    ) -> Stepped<S> {
        for in_one_piece in [false, false, true] {
            let takes_busy = self.takes_busy(central);
            let (backing, device, _) = central.backing(self.ask.pool);
            backing.offer_host_memory(device, &self.ask, self.reach(takes_busy), in_one_piece)?;
            let step = match self.reuse(central, takes_busy)? {
                Step::Passed => self.rearrange(central),
                step => Ok(step),
            };
            if let Ok(Step::Served(_)) = step {
                let device = &mut central.device;
                device.activity.spills += 1;
                if device.activity.spills == 1 {
                    device.notices.first_spill = Some(self.ask.request.size);
                }
            }
            if let Ok(Step::Served(_)) | Err(Refusal::Fatal(_)) = step {
                return step;
            }
        }
        Ok(Step::Passed)
    }
}
