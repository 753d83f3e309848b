//! The memory that one lane has: its instance of each pool, and the clock that orders its frees.

mod withheld;

use alloc::vec::Vec;

use self::withheld::Withheld;
use super::gauge::Level;
use super::instance::{Instance, PageEntry};
use super::slot::{AT_START, MARGINS, Record};
use crate::pool::Block;
use crate::request::Margins;
use crate::storage::PageId;

/// An allocation's lifetime, measured in ids: its own id, and the id of the lane's latest
/// allocation at the time of its drop.
pub(crate) type Life = (u64, u64);

/// Freed memory that needs a fence. A lane cannot record fences, so it hands these to the manager
/// through its outbox.
pub(crate) enum Outgoing<R> {
    /// A pending block, which is free once `lanes` have finished the work that they have now.
    /// `None` means all lanes.
    Block { pool: usize, key: u32, lanes: Option<Vec<u32>>, life: Life },
    /// An evicted page, to be released once its lane has passed the page's `freed_at`.
    Page { pool: usize, page: PageEntry<R> },
}

/// Where an allocation's bytes start.
pub(crate) struct Place<R> {
    pub(crate) resource: R,
    pub(crate) page: PageId,
    pub(crate) offset: u64,
}

pub(crate) struct Stock<R> {
    /// By pool. An instance is made at the stream's first request to its pool.
    pools: Vec<Option<Instance<R>>>,
    /// Rises with every free. A fence recorded at tick `t` covers the frees up to `t`.
    tick: u64,
    /// All work up to this tick is known to be done. If it equals `tick`, `skip_to` raises both.
    settled_at: u64,
    /// The free memory that is kept from a capture. It is `Some` while the stream is capturing.
    withheld: Option<Withheld>,
    outbox: Vec<Outgoing<R>>,
}

impl<R> Stock<R> {
    pub(super) fn new() -> Self {
        Self { pools: Vec::new(), tick: 0, settled_at: 0, withheld: None, outbox: Vec::new() }
    }

    pub(crate) fn instance(&self, pool: usize) -> Option<&Instance<R>> {
        self.pools.get(pool)?.as_ref()
    }

    #[inline(always)]
    pub(crate) fn instance_mut(&mut self, pool: usize) -> &mut Instance<R> {
        self.pools[pool].as_mut().expect("the lane has used the pool")
    }

    pub(crate) fn instances(&self) -> impl Iterator<Item = (usize, &Instance<R>)> {
        self.pools
            .iter()
            .enumerate()
            .filter_map(|(pool, instance)| Some((pool, instance.as_ref()?)))
    }

    pub(crate) fn add_instance(&mut self, pool: usize, instance: Instance<R>) {
        self.pools.resize_with(self.pools.len().max(pool + 1), || None);
        self.pools[pool] = Some(instance);
    }

    #[inline(always)]
    pub(super) fn find_instance(&mut self, pool: usize) -> Option<&mut Instance<R>> {
        self.pools.get_mut(pool)?.as_mut()
    }

    pub(super) fn instances_mut(&mut self) -> impl Iterator<Item = (usize, &mut Instance<R>)> {
        let pools = self.pools.iter_mut().enumerate();
        pools.filter_map(|(pool, instance)| Some((pool, instance.as_mut()?)))
    }

    /// The page that a record's block lies in.
    pub(super) fn page_of(&self, record: &Record) -> &PageEntry<R> {
        let instance = self.instance(record.pool.into()).expect("the lane has used the pool");
        &instance.pages()[record.block.page]
    }

    /// Where a block's bytes start: the block's start, aligned as was asked, and after any margin.
    pub(super) fn place_of(&self, record: &Record) -> Place<R>
    where
        R: Clone,
    {
        let page = self.page_of(record);
        let address = u64::from(page.address);
        let start = address + page.start + record.block.offset;
        let offset = start.next_multiple_of(1 << record.align_bits) - address;
        let has_front = record.flags & (MARGINS | AT_START) == MARGINS;
        let front = if has_front { self.margins_of(record).front } else { 0 };
        Place { resource: page.resource.clone(), page: page.id, offset: offset + front }
    }

    /// The margins that a record has in the check mode.
    pub(super) fn margins_of(&self, record: &Record) -> Margins {
        let instance = self.instance(record.pool.into()).expect("the lane has used the pool");
        Margins::new(1 << record.align_bits, instance.alignment)
    }

    /// The bytes of the lane's idle pages that are not preallocated.
    pub(crate) fn cached(&self) -> u64 {
        self.instances().map(|(_, instance)| instance.cached()).sum()
    }
}

/// The way back to the pools.
impl<R> Stock<R> {
    /// The plain free of a live block, outside any capture. Returns true if its page has gone to the outbox.
    #[inline(always)]
    pub(super) fn free_live(&mut self, pool: usize, block: &Block, level: Level) -> bool {
        let tick = self.next_tick();
        self.free_at(tick, pool, block, level)
    }

    #[inline(always)]
    fn free_at(&mut self, tick: u64, pool: usize, block: &Block, level: Level) -> bool {
        let instance = self.instance_mut(pool);
        instance.gauge.remove(level);
        instance.pool.free(block, tick);
        let leaves = instance.leave(block.page, tick);
        if leaves {
            self.expel(pool, block.page);
        }
        leaves
    }

    /// Gives a block back to its pool, for this stream to reuse at once or after its capture.
    pub(super) fn free_block(&mut self, pool: usize, block: Block) {
        match &mut self.withheld {
            Some(withheld) => withheld.add(pool, block),
            None => _ = self.free_live(pool, &block, Level::default()),
        }
    }

    /// Takes back a block that was lent, once no work touches it. The tick stays as it is, so a
    /// request that has waited for this lane can borrow the block again with no new wait.
    pub(crate) fn end_loan(&mut self, pool: usize, block: Block) {
        self.instance_mut(pool).end_loan(block);
        match &mut self.withheld {
            Some(withheld) => withheld.add(pool, block),
            None => _ = self.free_at(self.tick, pool, &block, Level::default()),
        }
    }

    pub(super) fn unlock_page(&mut self, pool: usize, key: u32) {
        let tick = self.next_tick();
        self.instance_mut(pool).unlock_page(key);
        if self.instance_mut(pool).leave(key, tick) {
            self.expel(pool, key);
        }
    }

    #[cold]
    fn expel(&mut self, pool: usize, key: u32) {
        let page = self.instance_mut(pool).remove_page(key);
        self.send(Outgoing::Page { pool, page });
    }

    pub(super) fn send(&mut self, outgoing: Outgoing<R>) {
        self.outbox.push(outgoing);
    }

    pub(crate) fn has_outgoing(&self) -> bool {
        !self.outbox.is_empty()
    }

    pub(crate) fn take_outbox(&mut self) -> Vec<Outgoing<R>> {
        core::mem::take(&mut self.outbox)
    }

    /// The pools and sizes of the pages in the outbox.
    pub(crate) fn outgoing_pages(&self) -> impl Iterator<Item = (usize, u64)> {
        self.outbox.iter().filter_map(|outgoing| match outgoing {
            Outgoing::Page { pool, page } => Some((*pool, page.size)),
            Outgoing::Block { .. } => None,
        })
    }
}

/// The clock.
impl<R> Stock<R> {
    pub(crate) fn tick(&self) -> u64 {
        self.tick
    }

    /// Raises the tick, and returns it. No existing fence covers the new tick.
    #[inline(always)]
    pub(crate) fn next_tick(&mut self) -> u64 {
        self.tick += 1;
        self.tick
    }

    /// Raises the tick, although nothing is freed.
    pub(crate) fn skip_to(&mut self, tick: u64) {
        if self.is_settled() {
            self.settled_at = tick;
        }
        self.tick = tick;
    }

    /// Notes that all the work before `tick` is done.
    pub(crate) fn settle(&mut self, tick: u64) {
        self.settled_at = self.settled_at.max(tick);
    }

    /// Whether it is known that no work touches the lane's free memory.
    pub(super) fn is_settled(&self) -> bool {
        self.settled_at == self.tick
    }
}
