//! The table of lanes, which is read with no lock.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Index;

use spin::Once;

use super::hooks::ManagerRef;
use super::lane::{ChangeList, Lane};
use super::state::LaneState;
use crate::fences::Point;
use crate::sync::Arc;

pub(crate) const MAX_LANES: usize = 4096;
const CHUNK: usize = 64;

type Chunk<R> = Box<[Once<Arc<Lane<R>>>; CHUNK]>;

/// Lanes are numbered from zero, and stay for as long as the table.
pub(crate) struct Lanes<R> {
    chunks: [Once<Chunk<R>>; MAX_LANES / CHUNK],
    changes: Arc<ChangeList>,
}

impl<R> Lanes<R> {
    pub(crate) fn new() -> Self {
        Self { chunks: [const { Once::new() }; MAX_LANES / CHUNK], changes: Arc::default() }
    }

    #[inline]
    pub(crate) fn get(&self, index: u32) -> Option<&Arc<Lane<R>>> {
        self.chunks.get(index as usize / CHUNK)?.get()?[index as usize % CHUNK].get()
    }

    /// Makes the lane with the next number, which is below `MAX_LANES`.
    pub(crate) fn add(&self, index: u32, manager: ManagerRef) {
        let new_chunk = || Box::new([const { Once::new() }; CHUNK]);
        self.chunks[index as usize / CHUNK].call_once(new_chunk)[index as usize % CHUNK]
            .call_once(|| Lane::new(index, manager, self.changes.clone()));
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Lane<R>> {
        (0..).map_while(|index| self.get(index)).map(|lane| &**lane)
    }

    /// For each of `lanes`, or with `None` for every lane, the point after all its present work.
    pub(crate) fn present_points(&self, lanes: Option<Vec<u32>>) -> Vec<Point> {
        let point = |lane: &Lane<R>| {
            let mut state = lane.lock_untracked();
            let tick = state.stock.tick() + 1;
            state.stock.skip_to(tick);
            Point { lane: lane.index(), tick }
        };
        match lanes {
            Some(lanes) => lanes.into_iter().map(|lane| point(&self[lane])).collect(),
            None => self.iter().map(point).collect(),
        }
    }

    #[inline]
    pub(crate) fn have_changed(&self) -> bool {
        !self.changes.is_empty()
    }

    /// Visits each lane that has changed since the last call, under its lock.
    pub(super) fn drain_changed(&self, mut visit: impl FnMut(u32, &mut LaneState<R>)) {
        let mut next = self.changes.take();
        while let Some(index) = next {
            next = self[index].visit_changed(|state| visit(index, state));
        }
    }
}

impl<R> Index<u32> for Lanes<R> {
    type Output = Arc<Lane<R>>;

    #[inline]
    fn index(&self, index: u32) -> &Arc<Lane<R>> {
        self.get(index).expect("the lane exists")
    }
}
