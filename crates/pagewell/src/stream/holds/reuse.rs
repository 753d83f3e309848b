//! Lets a scope reuse the blocks that wait only for it.
//!
//! A request within the scope may use both those blocks and the holes of the stream's pool, and
//! gets whichever fits more tightly. If neither fits, it can take a *run* of adjacent blocks and
//! holes.

use super::Holds;
use super::scope_pool::ScopePool;
use crate::pool::Block;
use crate::scope::ScopeState;
use crate::stream::ask::Ask;
use crate::stream::slot::CHECKED;
use crate::stream::stock::Stock;
use crate::sync::Arc;

/// Locates a [`ScopePool`]: an index into `Holds::scopes`, and one into that scope's `reusable`.
type Position = (usize, usize);

impl Holds {
    /// Adds a pending block to a scope's pool, joined with its neighbours there.
    pub(super) fn give_to_scope<R>(
        &mut self,
        stock: &mut Stock<R>,
        scope: usize,
        pool: usize,
        mut key: u32,
    ) {
        let instance = stock.instance_mut(pool);
        let reusable = &mut self.scopes[scope].reusable;
        let at = reusable.iter().position(|(number, _)| *number == pool).unwrap_or_else(|| {
            let spare = self.spare_pools.iter().position(|(number, _)| *number == pool);
            let new = || (pool, ScopePool::new(instance.pool.nested()));
            reusable.push(spare.map_or_else(new, |at| self.spare_pools.swap_remove(at)));
            reusable.len() - 1
        });
        let [below, above] = reusable[at].1.neighbours(self.pending[key].record.block);
        for neighbour in [below, above].into_iter().flatten() {
            let [lower, upper] =
                if Some(neighbour) == below { [neighbour, key] } else { [key, neighbour] };
            let block = |key: u32| self.pending[key].record.block;
            let Some(joined) = instance.pool.join(block(lower), block(upper)) else { continue };
            self.scopes[scope].reusable[at]
                .1
                .remove(neighbour, self.pending[neighbour].record.block);
            self.remove_pending(upper);
            self.pending[lower].record.block = joined;
            // Two blocks became one, so the page has one user fewer. It cannot become idle here.
            instance.leave(joined.page, 0);
            key = lower;
        }
        self.scopes[scope].reusable[at].1.add(key, self.pending[key].record.block);
    }

    /// Lets a new graph of a pool reuse the temporaries that the earlier graphs could not, such as
    /// those that several streams used. That is safe because graphs of one pool never run at the
    /// same time.
    pub(super) fn offer_to_next_graph<R>(
        &mut self,
        stock: &mut Stock<R>,
        graphs: &Arc<ScopeState>,
    ) {
        let Some(scope) = self.position_of(graphs) else { return };
        for key in core::mem::take(&mut self.scopes[scope].others) {
            let pending = &self.pending[key];
            let (pool, page) = (usize::from(pending.record.pool), pending.record.block.page);
            if pending.users.is_graph_temporary()
                && pending.record.flags & CHECKED == 0
                && !stock.instance_mut(pool).pages()[page].single_use
            {
                self.give_to_scope(stock, scope, pool, key);
            } else {
                self.scopes[scope].others.push(key);
            }
        }
    }

    /// Finds the `ScopePool` for the request's scope and pool, if the scope is open and has one.
    fn scope_pool_of(&self, ask: &Ask<'_>) -> Option<Position> {
        let open = self.scope_of(ask.request).filter(|scope| scope.is_open())?;
        let scope = self.position_of(open.owner())?;
        let pools = &self.scopes[scope].reusable;
        Some((scope, pools.iter().position(|(pool, _)| *pool == ask.pool)?))
    }

    fn scope_pool(&mut self, (scope, pool): Position) -> &mut ScopePool {
        &mut self.scopes[scope].reusable[pool].1
    }

    /// Takes the best-fitting block of the request's scope, unless the stream's pool has a hole
    /// that fits better. The returned block is already counted as a user of its page.
    pub(in crate::stream) fn take_from_scope<R>(
        &mut self,
        stock: &mut Stock<R>,
        ask: &Ask<'_>,
    ) -> Option<Block> {
        let at = self.scope_pool_of(ask)?;
        let (key, size) = self.scope_pool(at).choose(ask.size)?;
        let (block, instance) = (self.pending[key].record.block, stock.instance(ask.pool)?);
        let room = instance.pool.with_holes(block).size;
        let suits = !instance.pages()[block.page].is_locked()
            && !instance.pool.is_oversized(block.page, room, ask.size)
            && !instance.pool.has_tighter_hole(block, ask.size);
        suits.then(|| self.cut(stock, at, ask.pool, key, size))
    }

    /// Like `take_from_scope`, but takes from the shortest run that is long enough. It takes time
    /// in proportion to the number of the scope's blocks. A run that is a whole page, and much
    /// larger than the request, is used only if `oversized` is set.
    pub(in crate::stream) fn take_run<R>(
        &mut self,
        stock: &mut Stock<R>,
        ask: &Ask<'_>,
        oversized: bool,
    ) -> Option<Block> {
        let at @ (scope, pool) = self.scope_pool_of(ask)?;
        let instance = stock.instance(ask.pool).filter(|instance| instance.pool.can_widen())?;
        let blocks = &self.scopes[scope].reusable[pool].1;
        let span = |key: u32| instance.pool.with_holes(self.pending[key].record.block);
        let runs = blocks.keys().filter_map(|first| {
            let start = span(first);
            let is_first = blocks.neighbours(start)[0].is_none();
            let spans = core::iter::successors(is_first.then_some(start), |&last| {
                blocks.neighbours(last)[1].map(span)
            });
            let size = spans.last().map(|last| last.offset + last.size - start.offset)?;
            let suits = size >= ask.size
                && !instance.pages()[start.page].is_locked()
                && (oversized || !instance.pool.is_oversized(start.page, size, ask.size));
            suits.then_some((size, first))
        });
        let (_, key) = runs.min()?;
        while let block = self.pending[key].record.block
            && block.size < ask.size
        {
            self.scope_pool(at).remove(key, block);
            let instance = stock.instance_mut(ask.pool);
            let wider = instance.pool.widen(block, ask.size);
            instance.pending += wider.size - block.size;
            self.pending[key].record.block = wider;
            // The first block of a run keeps its key when the next is joined to it.
            self.give_to_scope(stock, scope, ask.pool, key);
        }
        Some(self.cut(stock, at, ask.pool, key, ask.size))
    }

    /// Takes the first `size` bytes of a scope's block, or all of it if the pool cannot split it.
    fn cut<R>(
        &mut self,
        stock: &mut Stock<R>,
        at: Position,
        pool: usize,
        key: u32,
        size: u64,
    ) -> Block {
        let mut block = self.pending[key].record.block;
        self.scope_pool(at).remove(key, block);
        let instance = stock.instance_mut(pool);
        match (size < block.size).then(|| instance.pool.split(block, size)).flatten() {
            Some((lower, rest)) => {
                instance.enter(block.page);
                self.scope_pool(at).add(key, rest);
                block = lower;
                self.pending[key].record.block = rest;
            }
            None => _ = self.remove_pending(key),
        }
        stock.instance_mut(pool).pending -= block.size;
        block
    }
}
