//! Decides when memory is free.
//!
//! After its last handle, an allocation may still be held:
//!
//! | by | until |
//! |---|---|
//! | a binding | it is dropped |
//! | a scope: an encoder or a graph | the scope ends; meanwhile the scope itself may reuse it |
//! | another stream | a fence on that stream has passed |
//!
//! They are resolved in that order. A page that a `MemoryLock` names is held in its `Instance`.

use alloc::vec::Vec;

use hashbrown::HashMap;

use super::slot::{MOVING, PINNED, RETURNED, SlotRef, TIED, UNOWNED};
use super::{Ask, LaneState, PageEntry};
use crate::error::Error;
use crate::pool::Block;
use crate::request::Request;
use crate::scope::ScopeState;
use crate::storage::ComputeStorage;
use crate::sync::Arc;

/// What, beside its own stream, uses an allocation.
#[derive(Debug, Default)]
struct Ties {
    /// Lanes.
    streams: Vec<u32>,
    scopes: Vec<Arc<ScopeState>>,
    /// The first of `scopes` is the one that the allocation was made in.
    born_in_scope: bool,
    /// A graph used it, and a graph may be launched on any stream.
    all_streams: bool,
}

impl Ties {
    fn drop_ended_scopes(&mut self) {
        self.born_in_scope &= self.scopes.first().is_some_and(|scope| scope.is_open());
        self.scopes.retain(|scope| {
            let open = scope.is_open();
            self.all_streams |= !open && scope.graph;
            open
        });
    }
}

/// The returned allocations that wait for one scope.
struct Lot<S: ComputeStorage> {
    scope: Arc<ScopeState>,
    /// Those that the scope may reuse, sorted by pool and block size.
    reusable: Vec<((usize, u64), SlotRef<S>)>,
    others: Vec<SlotRef<S>>,
}

/// What a lane hands to the central state, which can record fences.
pub(crate) enum Outgoing<S: ComputeStorage> {
    /// Free once these lanes, or with `None` all lanes, have done the work that they have now.
    Block { slot: SlotRef<S>, streams: Option<Vec<u32>> },
    /// To be released once its own lane has passed its `freed_at`.
    Page { pool: usize, page: PageEntry<S> },
}

pub(crate) struct Holds<S: ComputeStorage> {
    /// By allocation id.
    ties: HashMap<u64, Ties>,
    /// Emptied entries, kept for their vectors.
    spare_ties: Vec<Ties>,
    lots: Vec<Lot<S>>,
    pub(crate) outbox: Vec<Outgoing<S>>,
    /// The graph that the stream is capturing.
    pub(crate) capture: Option<Arc<ScopeState>>,
}

impl<S: ComputeStorage> Default for Holds<S> {
    fn default() -> Self {
        Self {
            ties: HashMap::new(),
            spare_ties: Vec::new(),
            lots: Vec::new(),
            outbox: Vec::new(),
            capture: None,
        }
    }
}

impl<S: ComputeStorage> Holds<S> {
    /// Whether anything waits for an encoder, whose end polling the device may reveal.
    pub(crate) fn awaits_encoders(&self) -> bool {
        self.lots.iter().any(|lot| !lot.scope.graph)
    }

    pub(crate) fn other_streams(&self, slot: SlotRef<S>) -> Vec<u32> {
        self.ties.get(&slot.id()).map(|ties| ties.streams.clone()).unwrap_or_default()
    }

    /// The lanes to fence, beside its own, before a slot's memory is safe; `None` for all.
    pub(crate) fn streams_to_fence(&self, slot: SlotRef<S>) -> Option<Vec<u32>> {
        let all = self
            .ties
            .get(&slot.id())
            .is_some_and(|ties| ties.all_streams || ties.scopes.iter().any(|scope| scope.graph));
        (!all).then(|| self.other_streams(slot))
    }

    /// Whether a scope that is still open uses the slot.
    pub(crate) fn in_open_scope(&self, slot: SlotRef<S>) -> bool {
        self.ties
            .get(&slot.id())
            .is_some_and(|ties| ties.scopes.iter().any(|scope| scope.is_open()))
    }

    /// The same, for scopes other than graphs.
    pub(crate) fn in_open_encoder(&self, slot: SlotRef<S>) -> bool {
        self.ties
            .get(&slot.id())
            .is_some_and(|ties| ties.scopes.iter().any(|scope| scope.is_open() && !scope.graph))
    }

    fn untie(&mut self, slot: SlotRef<S>) {
        if let Some(mut ties) = self.ties.remove(&slot.id()) {
            ties.streams.clear();
            ties.scopes.clear();
            self.spare_ties.push(Ties { born_in_scope: false, all_streams: false, ..ties });
        }
    }
}

impl<S: ComputeStorage> LaneState<S> {
    fn ties(&mut self, slot: SlotRef<S>) -> &mut Ties {
        let data = self.slots.data(slot);
        data.flags = (data.flags | TIED) & !MOVING;
        self.holds
            .ties
            .entry(slot.id())
            .or_insert_with(|| self.holds.spare_ties.pop().unwrap_or_default())
    }

    pub(super) fn tie_at_birth(&mut self, slot: SlotRef<S>, request: &Request<'_>) {
        if let Some(scope) = self.scope_of(request).cloned() {
            let ties = self.ties(slot);
            ties.scopes.push(scope);
            ties.born_in_scope = true;
        }
    }

    fn scope_of<'a>(&'a self, request: &Request<'a>) -> Option<&'a Arc<ScopeState>> {
        self.holds.capture.as_ref().or(request.scope.map(|scope| scope.state()))
    }

    /// Returns true if the stream is new to the slot.
    pub(crate) fn tie_to_stream(&mut self, slot: SlotRef<S>, lane: u32) -> bool {
        let streams = &mut self.ties(slot).streams;
        let new = !streams.contains(&lane);
        streams.extend(new.then_some(lane));
        new
    }

    pub(crate) fn tie_to_scope(
        &mut self,
        slot: SlotRef<S>,
        scope: &Arc<ScopeState>,
    ) -> Result<(), Error> {
        let ties = self.ties(slot);
        ties.drop_ended_scopes();
        if ties.scopes.iter().any(|known| Arc::ptr_eq(known, scope)) {
            return Ok(());
        }
        if ties.born_in_scope && !ties.scopes[0].graph && !scope.graph {
            return Err(Error::InvalidState(
                "this is a temporary of another encoder that is not yet submitted; reserve memory that encoders share from the manager",
            ));
        }
        ties.scopes.push(scope.clone());
        Ok(())
    }

    /// Notes a use on the slot's own stream: it cancels a move, and joins a capture.
    pub(crate) fn touch(&mut self, slot: SlotRef<S>) {
        self.slots.data(slot).flags &= !MOVING;
        if let Some(graph) = self.holds.capture.clone() {
            // A graph is never refused.
            let _ = self.tie_to_scope(slot, &graph);
        }
    }

    /// Whether nothing but handles and its own stream refer to the slot.
    pub(crate) fn is_movable(&mut self, slot: SlotRef<S>) -> bool {
        let data = *self.slots.data(slot);
        let loose = self.holds.ties.get_mut(&slot.id()).is_none_or(|ties| {
            ties.drop_ended_scopes();
            ties.streams.is_empty() && ties.scopes.is_empty() && !ties.all_streams
        });
        loose && data.holds == 0 && data.flags & (UNOWNED | PINNED | MOVING) == 0
    }

    /// Called when a slot's last handle or binding may have gone. Returns true if both have, and
    /// then the slot is no longer the caller's.
    pub(crate) fn return_if_unused(&mut self, slot: SlotRef<S>) -> bool {
        let data = *self.slots.data(slot);
        if data.holds != 0 || data.flags & UNOWNED == 0 {
            return false;
        }
        self.touch(slot);
        self.count_out(slot, &data);
        self.slots.data(slot).flags |= RETURNED;
        self.pools[usize::from(data.pool)].pending += data.block.size;
        self.resolve(slot);
        true
    }

    /// Sends a returned slot to the next thing that it must wait for.
    fn resolve(&mut self, slot: SlotRef<S>) {
        let data = *self.slots.data(slot);
        let Some(ties) = self.holds.ties.get_mut(&slot.id()) else {
            return self.free_returned(slot);
        };
        ties.drop_ended_scopes();
        let elsewhere = ties.all_streams || !ties.streams.is_empty();
        if let Some(scope) = ties.scopes.last() {
            // A graph runs again and again, so it must not overwrite what was there before it.
            let reusable =
                ties.scopes.len() == 1 && !elsewhere && (ties.born_in_scope || !scope.graph);
            let lots = &mut self.holds.lots;
            let at =
                lots.iter().position(|lot| Arc::ptr_eq(&lot.scope, scope)).unwrap_or_else(|| {
                    lots.push(Lot {
                        scope: scope.clone(),
                        reusable: Vec::new(),
                        others: Vec::new(),
                    });
                    lots.len() - 1
                });
            let (lot, key) = (&mut lots[at], (usize::from(data.pool), data.block.size));
            if reusable && !self.pools[key.0].pages[data.block.page].single_use {
                lot.reusable
                    .insert(lot.reusable.partition_point(|(other, _)| *other <= key), (key, slot));
            } else {
                lot.others.push(slot);
            }
        } else if elsewhere {
            let streams = self.holds.streams_to_fence(slot);
            self.holds.outbox.push(Outgoing::Block { slot, streams });
        } else {
            self.free_returned(slot);
        }
    }

    /// Frees a returned slot that waits for nothing more.
    pub(crate) fn free_returned(&mut self, slot: SlotRef<S>) {
        let (pool, block) = self.retire_slot(slot);
        self.free_block(pool, block);
    }

    fn retire_slot(&mut self, slot: SlotRef<S>) -> (usize, Block) {
        let data = *self.slots.data(slot);
        self.holds.untie(slot);
        self.slots.give_back(slot);
        self.pools[usize::from(data.pool)].pending -= data.block.size;
        (data.pool.into(), data.block)
    }

    /// Moves on what waited for scopes that have ended.
    pub(crate) fn reap_scopes(&mut self) {
        while let Some(at) = self.holds.lots.iter().position(|lot| !lot.scope.is_open()) {
            let lot = self.holds.lots.remove(at);
            lot.reusable
                .into_iter()
                .map(|(_, slot)| slot)
                .chain(lot.others)
                .for_each(|slot| self.resolve(slot));
        }
    }

    /// A block, of at most twice the size asked, that waits only for the request's own scope. It
    /// still counts as a user of its page.
    pub(super) fn take_parked(&mut self, ask: &Ask<'_>) -> Option<Block> {
        let scope = self.scope_of(ask.request).filter(|scope| scope.is_open())?;
        let lot = self.holds.lots.iter().position(|lot| Arc::ptr_eq(&lot.scope, scope))?;
        let reusable = &self.holds.lots[lot].reusable;
        let at = reusable.partition_point(|(key, _)| *key < (ask.pool, ask.size));
        let &(_, slot) = reusable
            .get(at)
            .filter(|((pool, size), _)| *pool == ask.pool && size / 2 <= ask.size)?;
        if self.pools[ask.pool].pages[self.slots.data(slot).block.page].locked {
            return None;
        }
        self.holds.lots[lot].reusable.remove(at);
        Some(self.retire_slot(slot).1)
    }
}
