//! Decides when memory is free.
//!
//! After its last handle and binding, an allocation is *pending* while it is held:
//!
//! | by | until |
//! |---|---|
//! | a scope: an encoder or a graph | the scope ends; meanwhile the scope itself may reuse it |
//! | a pool of graphs, for what their captures reserve | its last graph ends; meanwhile each may reuse it |
//! | another stream | a fence on that stream has passed |
//!
//! They are resolved in that order. A page that a `MemoryLock` names is held in its `Instance`.

mod contents;
mod reuse;
mod scope_pool;
mod withheld;

use alloc::vec::Vec;

use hashbrown::HashMap;

pub(crate) use self::contents::Contents;
use self::scope_pool::ScopePool;
use self::withheld::Withheld;
use super::instance::PageEntry;
use super::lane::LaneState;
use super::slot::{HAS_USERS, Listed, MOVING, PINNED, Record, Slot};
use crate::error::Error;
use crate::pool::Block;
use crate::request::Request;
use crate::scope::ScopeState;
use crate::slab::Slab;
use crate::sync::Arc;

#[derive(Clone, Debug)]
struct ScopeUse {
    scope: Arc<ScopeState>,
    /// If the allocation was made in the scope or in a graph of its pool: that one's number.
    born_in: Option<u64>,
}

impl ScopeUse {
    fn stands_for(&self, scope: &Arc<ScopeState>) -> bool {
        Arc::ptr_eq(&self.scope, scope)
            || self.born_in == Some(scope.number) && Arc::ptr_eq(&self.scope, scope.owner())
    }
}

/// What, beside its own stream, uses an allocation.
#[derive(Clone, Debug, Default)]
struct Users {
    lanes: Vec<u32>,
    scopes: Vec<ScopeUse>,
    /// A graph used it, and a graph may be launched on any stream.
    all_lanes: bool,
}

impl Users {
    /// Another thread may end a scope at any time, so each is asked once.
    fn drop_ended_scopes(&mut self) {
        self.scopes.retain(|used| {
            let open = used.scope.is_open();
            self.all_lanes |= !open && used.scope.graph;
            open
        });
    }

    fn add_scope(&mut self, scope: &Arc<ScopeState>) -> Result<(), Error> {
        self.drop_ended_scopes();
        if self.scopes.iter().any(|used| used.stands_for(scope)) {
            return Ok(());
        }
        let is_encoders = |used: &ScopeUse| used.born_in.is_some() && !used.scope.graph;
        if !scope.graph && self.scopes.iter().any(is_encoders) {
            return Err(Error::InvalidState(
                "this is a temporary of another encoder that is not yet submitted; reserve memory that encoders share from the manager",
            ));
        }
        self.scopes.push(ScopeUse { scope: scope.clone(), born_in: None });
        Ok(())
    }

    /// Whether it was made in a capture, and no other graph or encoder uses it.
    fn is_graph_temporary(&self) -> bool {
        matches!(&self.scopes[..], [used] if used.scope.graph && used.born_in.is_some())
    }
}

#[derive(Clone, Debug)]
struct Pending {
    id: u64,
    len: u64,
    record: Record,
    users: Users,
}

/// The pending blocks that wait for one scope, by their keys.
struct ScopeBlocks {
    scope: Arc<ScopeState>,
    /// Those that the scope may reuse, with the number of their pool.
    reusable: Vec<(usize, ScopePool)>,
    others: Vec<u32>,
}

/// The id of an allocation, and the id of its lane's latest allocation when it was dropped.
pub(crate) type Life = (u64, u64);

/// What a lane hands to the manager, which can record fences.
pub(crate) enum Outgoing<R> {
    /// A pending block, which is free once these lanes, or with `None` all lanes, have done the work
    /// that they have now.
    Block { pool: usize, key: u32, lanes: Option<Vec<u32>>, life: Life },
    /// To be released once its own lane has passed its `freed_at`.
    Page { pool: usize, page: PageEntry<R> },
}

/// A live or pending allocation, for reports.
pub(crate) struct Entry {
    pub(crate) id: u64,
    pub(crate) len: u64,
    pub(crate) pool: usize,
    pub(crate) block: Block,
    #[cfg_attr(not(feature = "std"), expect(dead_code))]
    pub(crate) align: u64,
    pub(crate) label: Option<Arc<str>>,
    pub(crate) other_lanes: Vec<u32>,
    pub(crate) pending: bool,
}

pub(super) struct Holds<R> {
    /// Of live allocations, by id.
    users: HashMap<u64, Users>,
    pending: Slab<Pending>,
    scopes: Vec<ScopeBlocks>,
    /// The count of all ends of scopes, when each of those was last seen to be open.
    all_open_at: Option<usize>,
    /// Emptied values, kept so that the next ones do not allocate.
    spare_users: Vec<Users>,
    spare_pools: Vec<(usize, ScopePool)>,
    pub(super) outbox: Vec<Outgoing<R>>,
    /// The graph that the stream is capturing.
    pub(super) capture: Option<Arc<ScopeState>>,
    pub(super) withheld: Withheld,
}

impl<R> Default for Holds<R> {
    fn default() -> Self {
        Self {
            users: HashMap::new(),
            pending: Slab::default(),
            scopes: Vec::new(),
            all_open_at: None,
            spare_users: Vec::new(),
            spare_pools: Vec::new(),
            outbox: Vec::new(),
            capture: None,
            withheld: Withheld::default(),
        }
    }
}

impl<R> Holds<R> {
    pub(super) fn waits_for_scopes(&self) -> bool {
        !self.scopes.is_empty()
    }

    fn scope_of<'a>(&'a self, request: &Request<'a>) -> Option<&'a Arc<ScopeState>> {
        self.capture.as_ref().or(request.scope.map(|scope| scope.state()))
    }

    fn position_of(&self, scope: &Arc<ScopeState>) -> Option<usize> {
        self.scopes.iter().rposition(|blocks| Arc::ptr_eq(&blocks.scope, scope))
    }

    fn remove_pending(&mut self, key: u32) -> Record {
        let Pending { record, mut users, .. } = self.pending.remove(key);
        users.lanes.clear();
        users.scopes.clear();
        self.spare_users.push(Users { all_lanes: false, ..users });
        record
    }
}

/// The uses of live allocations.
impl<R> LaneState<R> {
    fn users(&mut self, slot: &Slot<R>) -> &mut Users {
        let record = self.slots.record(slot);
        record.flags = (record.flags | HAS_USERS) & !MOVING;
        let spare = || self.holds.spare_users.pop().unwrap_or_default();
        self.holds.users.entry(slot.id()).or_insert_with(spare)
    }

    pub(super) fn join_scope_at_birth(&mut self, slot: &Slot<R>, request: &Request<'_>) {
        if let Some(scope) = self.holds.scope_of(request) {
            let birth = ScopeUse { scope: scope.owner().clone(), born_in: Some(scope.number) };
            self.users(slot).scopes.push(birth);
        }
    }

    /// Notes a use on another lane. Returns true if it is the first there.
    pub(crate) fn use_on(&mut self, slot: &Slot<R>, lane: u32) -> bool {
        let lanes = &mut self.users(slot).lanes;
        let new = !lanes.contains(&lane);
        lanes.extend(new.then_some(lane));
        new
    }

    pub(crate) fn use_in(&mut self, slot: &Slot<R>, scope: &Arc<ScopeState>) -> Result<(), Error> {
        self.users(slot).add_scope(scope)
    }

    /// Notes a use on the slot's own stream: it cancels a move, and joins a capture.
    pub(crate) fn touch(&mut self, slot: &Slot<R>) {
        self.slots.record(slot).flags &= !MOVING;
        if let Some(graph) = self.holds.capture.clone() {
            // A graph is never refused.
            let _ = self.use_in(slot, &graph);
        }
    }

    /// Has the page of an allocation that nothing has used leave its pool as soon as both are free.
    pub(crate) fn condemn_page(&mut self, slot: &Slot<R>) {
        self.holds.users.remove(&slot.id());
        let record = *self.slots.record(slot);
        self.instance_mut(record.pool.into()).make_single_use(record.block.page);
    }

    pub(crate) fn other_lanes(&self, id: u64) -> Vec<u32> {
        self.holds.users.get(&id).map(|users| users.lanes.clone()).unwrap_or_default()
    }

    /// The lanes to fence, beside its own, before an allocation's memory is safe; `None` for all.
    pub(crate) fn lanes_to_fence(&self, id: u64) -> Option<Vec<u32>> {
        let in_graph =
            |users: &Users| users.all_lanes || users.scopes.iter().any(|used| used.scope.graph);
        (!self.holds.users.get(&id).is_some_and(in_graph)).then(|| self.other_lanes(id))
    }

    /// The scopes that use an allocation, and are still open.
    pub(crate) fn open_scopes(&self, id: u64) -> impl Iterator<Item = &ScopeState> {
        let scopes = self.holds.users.get(&id).into_iter().flat_map(|users| &users.scopes);
        scopes.map(|used| &*used.scope).filter(|scope| scope.is_open())
    }

    /// Whether nothing but handles and its own stream refer to an allocation.
    pub(super) fn is_movable(&mut self, listed: &Listed) -> bool {
        let unused = self.holds.users.get_mut(&listed.id).is_none_or(|users| {
            users.drop_ended_scopes();
            users.lanes.is_empty() && users.scopes.is_empty() && !users.all_lanes
        });
        unused && listed.only_owned && listed.record.flags & (PINNED | MOVING) == 0
    }

    pub(crate) fn capture(&self) -> Option<&Arc<ScopeState>> {
        self.holds.capture.as_ref()
    }

    /// Has the stream join a capture, unless it is in one.
    pub(crate) fn join_capture(&mut self, graph: &Arc<ScopeState>) {
        if self.holds.capture.is_none() {
            if !self.is_settled() {
                self.withhold_free_memory();
            }
            self.offer_to_next_graph(graph.owner());
            self.holds.capture = Some(graph.clone());
            self.refresh();
        }
    }

    pub(crate) fn leave_capture(&mut self) {
        self.holds.capture = None;
        self.return_withheld_memory();
        self.refresh();
    }
}

/// The way from the last drop to the pool.
impl<R> LaneState<R> {
    /// Frees an allocation that has no claim left, or makes it pending.
    pub(super) fn free_when_unused(&mut self, id: u64, len: u64, record: Record) {
        if record.flags & HAS_USERS == 0 && self.holds.capture.is_none() {
            return self.free_block(record.pool.into(), record.block);
        }
        let users = self.holds.users.remove(&id).or_else(|| self.holds.spare_users.pop());
        let mut users = users.unwrap_or_default();
        if let Some(graph) = &self.holds.capture {
            // A graph is never refused.
            let _ = users.add_scope(graph);
        }
        self.instance_mut(record.pool.into()).pending += record.block.size;
        let key = self.holds.pending.insert(Pending { id, len, record, users });
        self.resolve(key);
    }

    /// Sends a pending block to the next thing that it must wait for.
    fn resolve(&mut self, key: u32) {
        let latest = self.latest_id();
        let Pending { id, record, users, .. } = &mut self.holds.pending[key];
        let (pool, page) = (usize::from(record.pool), record.block.page);
        users.drop_ended_scopes();
        let elsewhere = users.all_lanes || !users.lanes.is_empty();
        if let Some(ScopeUse { scope, born_in }) = users.scopes.last().cloned() {
            // A graph runs again and again, so it must not overwrite what was there before it.
            let reusable =
                users.scopes.len() == 1 && !elsewhere && (born_in.is_some() || !scope.graph);
            let at = self.holds.position_of(&scope).unwrap_or_else(|| {
                let blocks = ScopeBlocks { scope, reusable: Vec::new(), others: Vec::new() };
                self.holds.scopes.push(blocks);
                self.holds.scopes.len() - 1
            });
            if reusable && !self.instance_mut(pool).pages()[page].single_use {
                self.give_to_scope(at, pool, key);
            } else {
                self.holds.scopes[at].others.push(key);
            }
        } else if elsewhere {
            let lanes = (!users.all_lanes).then(|| users.lanes.clone());
            self.holds.outbox.push(Outgoing::Block { pool, key, lanes, life: (*id, latest) });
        } else {
            self.free_pending(key);
        }
    }

    /// Frees a pending block that waits for nothing more.
    pub(crate) fn free_pending(&mut self, key: u32) {
        let record = self.holds.remove_pending(key);
        self.instance_mut(record.pool.into()).pending -= record.block.size;
        self.free_block(record.pool.into(), record.block);
    }

    /// Whether anything waits for a scope that has ended.
    pub(crate) fn has_ended_scopes(&mut self) -> bool {
        if self.holds.scopes.is_empty() {
            return false;
        }
        let ends = Some(crate::scope::ends());
        let any = ends != self.holds.all_open_at
            && self.holds.scopes.iter().any(|it| !it.scope.is_open());
        self.holds.all_open_at = ends.filter(|_| !any);
        any
    }

    /// The scopes that dropped allocations wait for, or that live ones may come to wait for.
    pub(crate) fn scopes_in_use(&self) -> impl Iterator<Item = &Arc<ScopeState>> {
        let pending = self.holds.pending.iter().map(|(_, pending)| &pending.users);
        pending
            .chain(self.holds.users.values())
            .flat_map(|users| &users.scopes)
            .map(|used| &used.scope)
    }

    /// What the backing knows the page of a pending block by.
    pub(crate) fn ticket_of_pending(&mut self, key: u32) -> u32 {
        let record = self.holds.pending[key].record;
        self.instance_mut(record.pool.into()).pages()[record.block.page].ticket
    }

    /// Whether anything waits for an encoder, whose end polling the device may reveal.
    pub(crate) fn awaits_encoders(&self) -> bool {
        self.holds.scopes.iter().any(|blocks| !blocks.scope.graph)
    }

    /// Moves on what waited for scopes that have ended.
    pub(crate) fn reap_scopes(&mut self) {
        while let Some(at) = self.holds.scopes.iter().position(|blocks| !blocks.scope.is_open()) {
            let ScopeBlocks { mut reusable, mut others, .. } = self.holds.scopes.remove(at);
            for (_, pool) in &mut reusable {
                others.extend(pool.drain(|key| self.holds.pending[key].record.block));
            }
            self.holds.spare_pools.append(&mut reusable);
            others.into_iter().for_each(|key| self.resolve(key));
        }
    }

    pub(crate) fn has_outgoing(&self) -> bool {
        !self.holds.outbox.is_empty()
    }

    pub(crate) fn take_outbox(&mut self) -> Vec<Outgoing<R>> {
        core::mem::take(&mut self.holds.outbox)
    }

    /// The pools and sizes of the pages in the outbox.
    pub(crate) fn outgoing_pages(&self) -> impl Iterator<Item = (usize, u64)> {
        self.holds.outbox.iter().filter_map(|outgoing| match outgoing {
            Outgoing::Page { pool, page } => Some((*pool, page.size)),
            Outgoing::Block { .. } => None,
        })
    }
}

/// Views for reports.
impl<R> LaneState<R> {
    fn entry(&self, id: u64, len: u64, record: Record, pending: Option<&Users>) -> Entry {
        Entry {
            id,
            len,
            pool: record.pool.into(),
            block: record.block,
            align: 1 << record.align_bits,
            label: self.labels.text(record.label),
            other_lanes: pending.map_or_else(|| self.other_lanes(id), |users| users.lanes.clone()),
            pending: pending.is_some(),
        }
    }

    #[cfg(feature = "std")]
    pub(crate) fn entry_of(&mut self, slot: &Slot<R>) -> Entry {
        let record = *self.slots.record(slot);
        self.entry(slot.id(), slot.len(), record, None)
    }

    /// The live allocations in the order of their ids, and then the pending ones.
    pub(crate) fn entries(&self) -> Vec<Entry> {
        let live =
            self.slots.list().into_iter().map(|it| self.entry(it.id, it.len, it.record, None));
        let pending = self.holds.pending.iter();
        live.chain(pending.map(|(_, it)| self.entry(it.id, it.len, it.record, Some(&it.users))))
            .collect()
    }

    /// The text, live allocations and live bytes of each label that has any.
    pub(crate) fn labels(&self) -> impl Iterator<Item = (&str, u64, u64)> {
        let used = self.labels.entries.iter().filter(|label| label.count > 0);
        used.map(|label| (&*label.text, label.count, label.bytes))
    }
}
