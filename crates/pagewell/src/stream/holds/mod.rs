//! Decides when memory is free.
//!
//! Once its last handle and binding are dropped, an allocation stays *pending* for as long as any
//! of these holds it:
//!
//! | by | until |
//! |---|---|
//! | a scope: an encoder or a graph | the scope ends; meanwhile the scope itself may reuse it |
//! | a pool of graphs, for what their captures reserve | its last graph ends; meanwhile each may reuse it |
//! | another stream | a fence on that stream has passed |
//! | the check mode | its own stream has finished with it too, and the mode lets it go |
//!
//! A block waits for its scopes first, and then for other streams. The pages of a `MemoryLock` are
//! held elsewhere, in their `Instance`.

mod reuse;
mod scope_pool;
mod users;

use alloc::vec::Vec;

use hashbrown::HashMap;

use self::scope_pool::ScopePool;
use self::users::{ScopeUse, Users};
use super::hooks::Freed;
use super::slot::{CHECKED, HAS_USERS, Listed, MOVING, PINNED, Record, WHOLE, WITHHELD};
use super::stock::{Outgoing, Stock};
use crate::error::Error;
use crate::request::Request;
use crate::scope::ScopeState;
use crate::slab::Slab;
use crate::sync::Arc;

#[derive(Clone, Debug)]
pub(super) struct Pending {
    pub(super) id: u64,
    pub(super) len: u64,
    pub(super) record: Record,
    users: Users,
}

impl Pending {
    pub(super) fn other_lanes(&self) -> Vec<u32> {
        self.users.lanes.clone()
    }

    pub(super) fn waits_for_scope(&self) -> bool {
        !self.users.scopes.is_empty()
    }

    /// Whether a scope may have merged this block with adjacent dropped blocks.
    pub(super) fn may_be_joined(&self) -> bool {
        self.users.is_graph_temporary() || self.users.scopes.iter().any(|used| !used.scope.graph)
    }
}

/// The pending blocks that wait for one scope, by their keys.
struct ScopeBlocks {
    scope: Arc<ScopeState>,
    /// The blocks that the scope may reuse, in one `ScopePool` for each pool number.
    reusable: Vec<(usize, ScopePool)>,
    others: Vec<u32>,
}

#[derive(Default)]
pub(crate) struct Holds {
    /// The streams and scopes that use each live allocation, by its id.
    users: HashMap<u64, Users>,
    pending: Slab<Pending>,
    scopes: Vec<ScopeBlocks>,
    /// The value of `scope::ends()` when all of `scopes` were last seen to be open.
    all_open_at: Option<usize>,
    /// Emptied values, kept so that the next ones do not allocate.
    spare_users: Vec<Users>,
    spare_pools: Vec<(usize, ScopePool)>,
    /// The graph that the stream is capturing.
    capture: Option<Arc<ScopeState>>,
    /// Set in the check mode: the most bytes to keep from the scopes that could reuse them.
    most_withheld: Option<u64>,
    withheld: u64,
}

impl Holds {
    #[cfg(feature = "std")]
    pub(super) fn start_checking(&mut self, most_withheld: u64) {
        self.most_withheld = Some(most_withheld);
    }

    /// Whether a freed block must wait for its own stream. In the check mode all pooled memory does,
    /// because the next allocation there is poisoned from outside the stream.
    fn waits_for_own_stream(&self, record: &Record) -> bool {
        self.most_withheld.is_some() && record.flags & (WHOLE | CHECKED) != WHOLE
    }

    /// Keeps a checked block from its scope if there is room, and otherwise ends the checking.
    fn withhold(&mut self, record: &mut Record) {
        if Some(self.withheld + record.block.size) <= self.most_withheld {
            self.withheld += record.block.size;
            record.flags |= WITHHELD;
        } else {
            record.flags &= !CHECKED;
        }
    }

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

/// The uses of live allocations, each of which is given by its id and its record.
impl Holds {
    fn users(&mut self, id: u64, record: &mut Record) -> &mut Users {
        record.flags = (record.flags | HAS_USERS) & !MOVING;
        self.users.entry(id).or_insert_with(|| self.spare_users.pop().unwrap_or_default())
    }

    pub(super) fn join_scope_at_birth(
        &mut self,
        id: u64,
        record: &mut Record,
        request: &Request<'_>,
    ) {
        if let Some(scope) = self.scope_of(request) {
            let birth = ScopeUse { scope: scope.owner().clone(), born_in: Some(scope.number) };
            self.users(id, record).scopes.push(birth);
        }
    }

    pub(super) fn use_on(&mut self, id: u64, record: &mut Record, lane: u32) -> bool {
        let lanes = &mut self.users(id, record).lanes;
        let new = !lanes.contains(&lane);
        lanes.extend(new.then_some(lane));
        new
    }

    pub(super) fn use_in(
        &mut self,
        id: u64,
        record: &mut Record,
        scope: &Arc<ScopeState>,
    ) -> Result<(), Error> {
        self.users(id, record).add_scope(scope)
    }

    pub(super) fn touch(&mut self, id: u64, record: &mut Record) {
        record.flags &= !MOVING;
        if let Some(graph) = self.capture.clone() {
            // `use_in` can fail only for an encoder, never for a graph.
            let _ = self.use_in(id, record, &graph);
        }
    }

    pub(super) fn forget_users(&mut self, id: u64) {
        self.users.remove(&id);
    }

    pub(crate) fn other_lanes(&self, id: u64) -> Vec<u32> {
        self.users.get(&id).map(|users| users.lanes.clone()).unwrap_or_default()
    }

    /// The other lanes whose work must finish before an allocation's memory is safe to reuse.
    /// `None` means all lanes.
    pub(crate) fn lanes_to_fence(&self, id: u64) -> Option<Vec<u32>> {
        let in_graph =
            |users: &Users| users.all_lanes || users.scopes.iter().any(|used| used.scope.graph);
        (!self.users.get(&id).is_some_and(in_graph)).then(|| self.other_lanes(id))
    }

    /// The scopes that use an allocation, and are still open.
    pub(crate) fn open_scopes(&self, id: u64) -> impl Iterator<Item = &ScopeState> {
        let scopes = self.users.get(&id).into_iter().flat_map(|users| &users.scopes);
        scopes.map(|used| &*used.scope).filter(|scope| scope.is_open())
    }

    /// Whether an allocation was reserved within a scope that is still open.
    pub(crate) fn is_temporary(&self, id: u64) -> bool {
        let mut scopes = self.users.get(&id).into_iter().flat_map(|users| &users.scopes);
        scopes.any(|used| used.born_in.is_some() && used.scope.is_open())
    }

    /// Whether compaction may move an allocation: it is not bound, pinned or already moving, and no
    /// scope or other stream uses it.
    pub(super) fn is_movable(&mut self, listed: &Listed) -> bool {
        let unused = self.users.get_mut(&listed.id).is_none_or(|users| {
            users.drop_ended_scopes();
            users.lanes.is_empty() && users.scopes.is_empty() && !users.all_lanes
        });
        unused && listed.only_owned && listed.record.flags & (PINNED | MOVING) == 0
    }

    pub(crate) fn capture(&self) -> Option<&Arc<ScopeState>> {
        self.capture.as_ref()
    }

    pub(super) fn join_capture<R>(&mut self, stock: &mut Stock<R>, graph: &Arc<ScopeState>) {
        if self.capture.is_none() {
            stock.begin_capture();
            self.offer_to_next_graph(stock, graph.owner());
            self.capture = Some(graph.clone());
        }
    }

    pub(super) fn leave_capture<R>(&mut self, stock: &mut Stock<R>) {
        self.capture = None;
        stock.end_capture();
    }
}

/// The path of a block from its last drop back to its pool. In these methods, `latest` is the id of
/// the lane's latest allocation.
impl Holds {
    /// Frees an allocation that has no claim left, or makes it pending.
    pub(super) fn free_when_unused<R>(
        &mut self,
        stock: &mut Stock<R>,
        (id, len): (u64, u64),
        mut record: Record,
        latest: u64,
    ) -> Freed {
        let is_plain = record.flags & HAS_USERS == 0 && self.capture.is_none();
        if is_plain && !self.waits_for_own_stream(&record) {
            stock.free_block(record.pool.into(), record.block);
            return Freed::Unchecked;
        }
        let users = self.users.remove(&id).or_else(|| self.spare_users.pop());
        let mut users = users.unwrap_or_default();
        if let Some(graph) = &self.capture {
            // `add_scope` can fail only for an encoder, never for a graph.
            let _ = users.add_scope(graph);
        }
        // Whoever has locked the page may go on using the block.
        if record.flags & CHECKED != 0 && stock.page_of(&record).is_locked() {
            record.flags &= !CHECKED;
        }
        if record.flags & CHECKED != 0 && users.scopes.iter().any(|used| used.scope.is_open()) {
            self.withhold(&mut record);
        }
        stock.instance_mut(record.pool.into()).pending += record.block.size;
        let key = self.pending.insert(Pending { id, len, record, users });
        self.resolve(stock, key, latest);
        match (record.flags & CHECKED != 0, is_plain) {
            (false, _) => Freed::Unchecked,
            (true, true) => Freed::Plain,
            (true, false) => Freed::InUse,
        }
    }

    /// Queues a pending block for the next thing that holds it: a scope, or else other streams. If
    /// nothing holds it, the block is freed.
    fn resolve<R>(&mut self, stock: &mut Stock<R>, key: u32, latest: u64) {
        let waits_for_own_stream = self.waits_for_own_stream(&self.pending[key].record);
        let Pending { id, record, users, .. } = &mut self.pending[key];
        let (pool, page) = (usize::from(record.pool), record.block.page);
        users.drop_ended_scopes();
        let elsewhere = users.all_lanes || !users.lanes.is_empty();
        if let Some(ScopeUse { scope, born_in }) = users.scopes.last().cloned() {
            // A graph may reuse only the blocks that were reserved in its capture. It runs many
            // times, so reusing an older block would overwrite an input of the next run.
            let reusable = users.scopes.len() == 1
                && !elsewhere
                && (born_in.is_some() || !scope.graph)
                && record.flags & CHECKED == 0;
            let at = self.position_of(&scope).unwrap_or_else(|| {
                let blocks = ScopeBlocks { scope, reusable: Vec::new(), others: Vec::new() };
                self.scopes.push(blocks);
                self.scopes.len() - 1
            });
            if reusable && !stock.instance_mut(pool).pages()[page].single_use {
                self.give_to_scope(stock, at, pool, key);
            } else {
                self.scopes[at].others.push(key);
            }
        } else if elsewhere || waits_for_own_stream {
            if record.flags & WITHHELD != 0 {
                self.withheld -= record.block.size;
            }
            let lanes = (!users.all_lanes).then(|| users.lanes.clone());
            stock.send(Outgoing::Block { pool, key, lanes, life: (*id, latest) });
        } else {
            self.free_pending(stock, key);
        }
    }

    /// Frees a pending block that waits for nothing more.
    pub(super) fn free_pending<R>(&mut self, stock: &mut Stock<R>, key: u32) {
        let record = self.remove_pending(key);
        stock.instance_mut(record.pool.into()).pending -= record.block.size;
        stock.free_block(record.pool.into(), record.block);
    }

    /// Whether anything waits for a scope that has ended.
    pub(crate) fn has_ended_scopes(&mut self) -> bool {
        if self.scopes.is_empty() {
            return false;
        }
        let ends = Some(crate::scope::ends());
        let any = ends != self.all_open_at && self.scopes.iter().any(|it| !it.scope.is_open());
        self.all_open_at = ends.filter(|_| !any);
        any
    }

    /// The scopes that dropped allocations wait for, or that live ones may come to wait for.
    pub(crate) fn scopes_in_use(&self) -> impl Iterator<Item = &Arc<ScopeState>> {
        let pending = self.pending.iter().map(|(_, pending)| &pending.users);
        pending.chain(self.users.values()).flat_map(|users| &users.scopes).map(|used| &used.scope)
    }

    pub(super) fn pending(&self) -> &Slab<Pending> {
        &self.pending
    }

    /// Whether any block waits for an encoder. Polling the device may show that the encoder has
    /// ended.
    pub(crate) fn awaits_encoders(&self) -> bool {
        self.scopes.iter().any(|blocks| !blocks.scope.graph)
    }

    /// Takes the blocks of the scopes that have ended, and frees each or queues it for its next
    /// hold.
    pub(super) fn reap_scopes<R>(&mut self, stock: &mut Stock<R>, latest: u64) {
        while let Some(at) = self.scopes.iter().position(|blocks| !blocks.scope.is_open()) {
            let ScopeBlocks { mut reusable, mut others, .. } = self.scopes.remove(at);
            for (_, pool) in &mut reusable {
                others.extend(pool.drain(|key| self.pending[key].record.block));
            }
            self.spare_pools.append(&mut reusable);
            others.into_iter().for_each(|key| self.resolve(stock, key, latest));
        }
    }
}
