//! Moves free pages from one stream to another.

use alloc::vec::Vec;

use super::Central;
use super::timeline::Point;
use crate::manager::lane::Ask;
use crate::manager::lane::slot::SlotRef;
use crate::storage::ComputeStorage;

/// How many of a lane's idle pages are looked at.
const SEARCH: usize = 512;
/// Streams that take turns at least this many reserves long go on sharing for good. Shorter turns
/// that repeat are given memory of their own, since each turn costs a fence.
const TURN: u64 = 64;

/// How much a borrower is prepared to pay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// Only from streams that have finished with the memory.
    Finished,
    /// Also from busy streams, behind a wait on the device.
    Busy,
    /// Also from streams that other threads are reserving on right now.
    Any,
}

#[derive(Debug, Default)]
pub(super) struct Lending {
    /// The lane's reserves when another thread was last caught using it. Taking pages from such a
    /// lane would only make it take them back.
    contended_at: Option<u64>,
    /// The lane's reserves when it last recorded a fence in order to borrow.
    borrowed_at: Option<u64>,
}

impl<S: ComputeStorage> Central<S> {
    /// Gets free pages for a request from other lanes. Returns the allocation if a page served it;
    /// frames are only added to the lane.
    pub(crate) fn borrow(
        &mut self,
        ask: &Ask<'_>,
        urgency: Urgency,
        mut lacks: u64,
    ) -> Option<SlotRef<S>> {
        if let Some(range) = self.lanes[ask.lane].lock().pools[ask.pool].pool.as_virtual() {
            range.lent = false;
        }
        let need = self.need(ask);
        let is_virtual = self.specs[ask.pool].is_virtual();
        let mut offers: Vec<Offer> = (0..self.lanes.len())
            .filter(|&lane| lane != ask.lane)
            .filter_map(|lane| self.offer(lane, ask, need.largest, urgency))
            .collect();
        offers.sort_by_key(|offer| offer.size);
        let new_fence = offers
            .iter()
            .any(|offer| self.timelines[offer.point.lane].lacks_fence(offer.point.tick));
        if urgency == Urgency::Finished && new_fence && self.turns_are_short(ask) {
            self.grant(ask.size, need.size);
            return None;
        }
        for offer in offers {
            let lender = offer.point.lane;
            let finished = self.passed(offer.point);
            if urgency != Urgency::Any && self.is_contended(lender, offer.reserves) {
                continue;
            }
            let covered = match (finished, urgency) {
                (true, _) => Some(self.timelines[lender].done),
                (false, Urgency::Finished) => None,
                (false, _) => self.follow(ask.lane, offer.point),
            };
            let Some(covered) = covered else { continue };
            // Whoever takes the memory next must wait for the wait.
            let busy_until = (!finished).then(|| self.point(ask.lane).tick);
            if is_virtual {
                lacks = lacks.saturating_sub(self.move_frames(ask, lender, covered, busy_until));
                if lacks == 0 {
                    break;
                }
                continue;
            }
            let mut state = self.lanes[lender].lock();
            let instance = &mut state.pools[ask.pool];
            if instance.pages.get(offer.key).is_some_and(|page| {
                page.users == 0 && page.size == offer.size && page.freed_at <= covered
            }) {
                let page = instance.remove_page(offer.key);
                drop(state);
                self.activity.transfers += 1;
                return self.serve_from(ask, page, busy_until);
            }
        }
        None
    }

    fn offer(
        &mut self,
        lane: usize,
        ask: &Ask<'_>,
        largest: u64,
        urgency: Urgency,
    ) -> Option<Offer> {
        let mut state = self.lanes[lane].lock();
        let (reserves, missing) = (state.reserves, state.missing > 0);
        let lending = &mut self.timelines[lane].lending;
        lending.contended_at =
            (missing || lending.contended_at.is_some_and(|at| at != reserves)).then_some(reserves);
        if lending.contended_at.is_some() && urgency != Urgency::Any {
            return None;
        }
        let instance = &mut state.pools[ask.pool];
        let (key, size, tick) = if let Some(pool) = instance.pool.as_virtual() {
            let arena = self.specs[ask.pool].arena.as_mut()?;
            arena.free_runs(pool).next()?;
            (0, 0, pool.now)
        } else {
            let fits = instance.idle().take(SEARCH).filter(|(_, page)| {
                page.size >= ask.size && (page.size <= largest || page.preallocated)
            });
            fits.map(|(key, page)| (key, page.size, page.freed_at))
                .min_by_key(|&(_, size, _)| size)?
        };
        Some(Offer { point: Point { lane, tick }, key, size, reserves })
    }

    /// Whether the lane has been reserved on since its offer, which only another thread can do.
    fn is_contended(&mut self, lane: usize, reserves: u64) -> bool {
        let state = self.lanes[lane].lock();
        let contended = state.reserves != reserves || state.missing > 0;
        self.timelines[lane].lending.contended_at = contended.then_some(state.reserves);
        contended
    }

    fn turns_are_short(&mut self, ask: &Ask<'_>) -> bool {
        let reserves = self.lanes[ask.lane].lock().reserves;
        let last = self.timelines[ask.lane].lending.borrowed_at.replace(reserves);
        last.is_some_and(|last| reserves - last < TURN)
            && self.governor.repeats(ask.size | 1, self.gauge.now.bytes, self.reserves)
    }
}

/// The best that one lane has for a request.
struct Offer {
    /// When the memory was freed.
    point: Point,
    key: u32,
    size: u64,
    reserves: u64,
}
