//! Gives up wholly free pages, oldest first, whatever their pool.

use alloc::vec::Vec;

use super::Central;
use crate::storage::ComputeStorage;

/// A wholly free page or frame.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Idle {
    pub(crate) lane: usize,
    pub(crate) pool: usize,
    /// A page's key, or a frame's home.
    pub(crate) key: u64,
    pub(crate) size: u64,
    pub(crate) freed_at: u64,
    /// It has been free since the last cleanup pass.
    pub(crate) marked: bool,
    pub(crate) preallocated: bool,
}

impl<S: ComputeStorage> Central<S> {
    /// Shows `visit` the idle pages of one instance, until it returns false. Pages come oldest
    /// first. Frames come in no order, and their ages and marks are as of the last `read_wear`.
    pub(super) fn visit_idle(
        &mut self,
        lane: usize,
        pool: usize,
        mut visit: impl FnMut(Idle) -> bool,
    ) {
        let mut state = self.lanes[lane].lock();
        let instance = &mut state.pools[pool];
        if let (Some(arena), Some(range)) =
            (&mut self.specs[pool].arena, instance.pool.as_virtual())
        {
            let runs: Vec<_> = arena.free_runs(range).collect();
            for frame in runs.into_iter().flat_map(|run| &arena.frames[run]) {
                let (key, size, freed_at) = (frame.home, frame.size, frame.freed_at);
                visit(Idle {
                    lane,
                    pool,
                    key,
                    size,
                    freed_at,
                    marked: frame.marked,
                    preallocated: frame.preallocated,
                });
            }
            return;
        }
        let _ = instance.idle().all(|(key, page)| {
            let (size, freed_at) = (page.size, page.freed_at);
            visit(Idle {
                lane,
                pool,
                key: key.into(),
                size,
                freed_at,
                marked: freed_at <= instance.mark,
                preallocated: page.preallocated,
            })
        });
    }

    /// The oldest idle pages that `admit` lets through, as many as make up `wanted` bytes.
    pub(crate) fn oldest_idle(&mut self, wanted: u64, admit: impl Fn(&Idle) -> bool) -> Vec<Idle> {
        let mut found = Vec::new();
        for pool in 0..self.specs.len() {
            for lane in 0..self.lanes.len() {
                let mut bytes = 0;
                self.visit_idle(lane, pool, |idle| {
                    if admit(&idle) {
                        bytes += idle.size;
                        found.push(idle);
                    }
                    bytes < wanted
                });
            }
            if found.last().is_some_and(|idle| idle.pool == pool) && self.read_wear(pool) {
                found.retain(|idle| idle.pool != pool);
                for lane in 0..self.lanes.len() {
                    self.visit_idle(lane, pool, |idle| {
                        found.extend(Some(idle).filter(&admit));
                        true
                    });
                }
            }
        }
        // Of frames freed together the highest goes first, which keeps the rest side by side.
        found.sort_by_key(|idle| (idle.freed_at, core::cmp::Reverse(idle.key)));
        let mut bytes = 0;
        found.retain(|idle| {
            let short = bytes < wanted;
            bytes += idle.size;
            short
        });
        found
    }

    /// Takes pages from their pools, to be released once the device is done with them. One that
    /// has been used since it was listed is skipped. Returns the number given up.
    pub(crate) fn give_up(&mut self, mut pages: Vec<Idle>) -> u64 {
        pages.sort_by_key(|idle| (idle.pool, idle.lane));
        let mut count = 0;
        for batch in pages.chunk_by(|a, b| (a.pool, a.lane) == (b.pool, b.lane)) {
            let Idle { lane, pool, .. } = batch[0];
            if self.specs[pool].is_virtual() {
                count += self.retire_frames(lane, pool, batch);
                continue;
            }
            for idle in batch {
                let mut state = self.lanes[lane].lock();
                let instance = &mut state.pools[pool];
                if instance
                    .pages
                    .get(idle.key as u32)
                    .is_some_and(|page| page.users == 0 && page.freed_at == idle.freed_at)
                {
                    let page = instance.remove_page(idle.key as u32);
                    drop(state);
                    self.retire_page(lane, pool, page);
                    count += 1;
                }
            }
        }
        count
    }

    /// Gives up the cached pages of one instance.
    pub(crate) fn give_up_cached(&mut self, lane: usize, pool: usize) {
        let cached = |idle: &Idle| (idle.lane, idle.pool) == (lane, pool) && !idle.preallocated;
        let pages = self.oldest_idle(u64::MAX, cached);
        self.give_up(pages);
    }

    /// Gives up every idle page, and every stitch that nothing uses.
    pub(crate) fn give_up_all(&mut self) {
        let pages = self.oldest_idle(u64::MAX, |_| true);
        self.give_up(pages);
        for pool in 0..self.specs.len() {
            while self.evict_stitch(pool) {}
        }
    }

    /// The cached pages that `pool` should give up before it grows, oldest first.
    pub(crate) fn sheddable(&mut self, pool: usize, wanted: u64) -> Vec<Idle> {
        // A virtual pool that must grow has already counted on all its free frames.
        let own_frames = self.specs[pool].is_virtual().then_some(pool);
        self.oldest_idle(wanted, |idle| !idle.preallocated && Some(idle.pool) != own_frames)
    }
}
