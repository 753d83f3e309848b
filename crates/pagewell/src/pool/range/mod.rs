//! The virtual pool's placement: one index of one address range, which all lanes share behind a short lock.
//!
//! Every byte of the range is in a block, or in a hole on one of these shelves:
//!
//! | shelf | holds |
//! |---|---|
//! | a lane's own | what the lane has freed, with the tick of the free. Only that lane may use it at once |
//! | finished | free memory that no work touches. Any lane may use it |
//! | vacant | addresses with no frame behind them |
//!
//! Each shelf has two halves, one for large requests and one for [small](small) ones. Holes merge
//! only within a half. Adjacent holes on different shelves form a [run](runs), which a miss can use
//! as if it were one hole. Free bytes in [host memory](host) are on no shelf.
//!
//! This module deals only in addresses. The pool's backing, in `backing/virtual_pool`, maps frames
//! behind them, and knows which frame lies where.

mod ages;
mod handle;
mod host;
mod runs;
mod small;
mod stitched;
#[cfg(test)]
mod tests;
mod vacancies;

use alloc::collections::VecDeque;
use alloc::string::String;
use alloc::vec::Vec;

use self::ages::Ages;
pub(crate) use self::handle::{RangeHandle, SharedRange};
use self::host::HostFrames;
pub(crate) use self::runs::{Part, Reach};
use self::stitched::{STITCHED, StitchedBlocks};
use super::bins::{Bins, NONE};
use super::index::{Hole, RangeIndex, Stamped};
use super::{Block, ensure};

const VACANT: u32 = 0;
const FINISHED: u32 = 2;
/// The bit of a shelf's number that selects the half for small requests.
const SMALL: u32 = 1;

fn shelf_of(lane: u32) -> u32 {
    4 + 2 * lane
}

fn lane_of(shelf: u32) -> Option<u32> {
    (shelf / 2).checked_sub(2)
}

/// What the range knows of a lane.
#[derive(Clone, Copy, Debug)]
struct Member {
    /// The shelf that the lane's requests search first: its own or, during a capture, `FINISHED`.
    source: u32,
    /// The tick of its latest free.
    last_free: u64,
    /// The tick up to which the lane's holes have been moved to the finished shelf, if that is
    /// known.
    settled: Option<u64>,
    is_in_rota: bool,
}

#[derive(Debug)]
pub(crate) struct Range {
    index: RangeIndex<Stamped>,
    /// The lowest node, and the size of the range. They are zero while the range is closed.
    first_node: u32,
    size: u64,
    /// The size of frame that the pool starts with, and by which it grows.
    usual_frame: u64,
    /// The size of a *zone*, an aligned stretch of addresses whose edges no frame crosses. It
    /// starts as `usual_frame`, and doubles once the pool has frames of twice that size.
    zone: u64,
    /// The bytes that have frames behind them, and the part of those that is free.
    mapped: u64,
    free: u64,
    /// By lane.
    members: Vec<Member>,
    /// A round-robin queue of the lanes whose own shelves may have holes. Misses poll the lanes'
    /// fences in this order.
    rota: VecDeque<u32>,
    stitched: StitchedBlocks,
    host: HostFrames,
    ages: Ages,
    /// By node: the number of the last search for runs that visited it, so that a search lists no
    /// run twice.
    visits: Vec<u64>,
    searches: u64,
}

impl Range {
    /// A closed range, whose frames will be multiples of `granule`.
    pub(crate) fn new(granule: u64, usual_frame: u64) -> Self {
        let shelves = (0..shelf_of(0)).map(|_| Bins::new()).collect();
        Self {
            index: RangeIndex::new(Stamped { shelves, ticks: Vec::new() }),
            first_node: NONE,
            size: 0,
            usual_frame,
            zone: usual_frame,
            mapped: 0,
            free: 0,
            members: Vec::new(),
            rota: VecDeque::new(),
            stitched: StitchedBlocks::default(),
            host: HostFrames::default(),
            ages: Ages::new(granule),
            visits: Vec::new(),
            searches: 0,
        }
    }

    /// Gives a lane its shelf, unless it has one.
    pub(crate) fn admit(&mut self, lane: u32) {
        for lane in self.members.len() as u32..=lane {
            let source = shelf_of(lane);
            self.members.push(Member { source, last_free: 0, settled: None, is_in_rota: false });
            self.index.shelves_mut().shelves.extend([Bins::new(), Bins::new()]);
        }
        self.rota.reserve(self.members.len() - self.rota.len());
    }

    /// Keeps a lane away from its own holes, as during a capture, or lets it use them again.
    pub(crate) fn withhold(&mut self, lane: u32, withholds: bool) {
        self.members[lane as usize].source = if withholds { FINISHED } else { shelf_of(lane) };
    }

    /// Finds a block for a lane, in memory that needs no wait and no storage call.
    #[inline(always)]
    fn reserve(&mut self, lane: u32, size: u64) -> Option<Block> {
        let source = self.members[lane as usize].source;
        let block = if self.is_small(size) {
            let hole = self.index.find(source | SMALL, size);
            let hole = hole.or_else(|| self.find_for_small(source, size))?;
            self.index.take_top(hole, size)
        } else {
            let hole =
                self.index.find(source, size).or_else(|| self.find_finished(source, size))?;
            match self.start_of_next_zone(hole, size) {
                Some(offset) => self.index.take_at(hole, offset, size),
                None => self.index.take(hole, size),
            }
        };
        self.free -= size;
        self.assign(block.token, lane, size);
        Some(Block { page: 0, ..block })
    }

    /// Assigns a used node to a lane, which decides the shelf that it goes on when it is freed.
    /// `size` is the size of the whole request, of which the node may be one piece.
    #[inline(always)]
    fn assign(&mut self, node: u32, lane: u32, size: u64) {
        self.index.set_shelf(node, shelf_of(lane) | u32::from(self.is_small(size)));
    }

    #[inline(always)]
    fn free(&mut self, lane: u32, block: &Block, tick: u64) {
        self.members[lane as usize].last_free = tick;
        self.join_rota(lane);
        if block.token & STITCHED == 0 {
            self.free_node(block.token, tick);
        } else {
            self.free_stitched(block.token, tick);
        }
    }

    /// Undoes a `reserve`. During a capture the block can only have come from the finished shelf,
    /// so it goes back there.
    fn put_back(&mut self, lane: u32, block: &Block, tick: u64) {
        if self.members[lane as usize].source == FINISHED {
            self.shelve(block.token, FINISHED | self.index.shelf(block.token) & SMALL, 0);
        } else {
            self.free(lane, block, tick);
        }
    }

    /// Notes that a shelf has gained a hole with an old tick, which may have passed already. The
    /// next `settle` of its lane must not be skipped.
    fn note_old_hole(&mut self, shelf: u32) {
        if let Some(lane) = lane_of(shelf) {
            self.members[lane as usize].settled = None;
            self.join_rota(lane);
        }
    }

    #[inline(always)]
    fn join_rota(&mut self, lane: u32) {
        if !core::mem::replace(&mut self.members[lane as usize].is_in_rota, true) {
            self.rota.push_back(lane);
        }
    }

    #[inline(always)]
    fn free_node(&mut self, node: u32, tick: u64) {
        self.ages.note_free(self.index.range(node), tick);
        self.shelve(node, self.index.shelf(node), tick);
    }

    /// Makes a hole of a used node that has frames behind it.
    #[inline(always)]
    fn shelve(&mut self, node: u32, shelf: u32, tick: u64) {
        if self.host.is_empty() {
            self.shelve_on_device(node, shelf, tick);
        } else {
            self.shelve_around_host_frames(node, shelf, tick);
        }
    }

    #[inline(always)]
    fn shelve_on_device(&mut self, node: u32, shelf: u32, tick: u64) {
        self.free += self.index.range(node).size;
        let hole = self.put(node, shelf, tick);
        if shelf & SMALL != 0 {
            self.give_back_zones(hole);
        }
    }

    /// Puts a used node on a shelf, and returns the hole that it is part of.
    #[inline(always)]
    fn put(&mut self, node: u32, shelf: u32, tick: u64) -> u32 {
        self.index.set_shelf(node, shelf);
        self.index.shelves_mut().ticks[node as usize] = tick;
        self.index.free(node)
    }

    fn tick(&self, node: u32) -> u64 {
        self.index.shelves().ticks[node as usize]
    }

    /// Whether a node is a hole with frames behind it.
    fn is_free(&self, node: u32) -> bool {
        self.index.is_hole(node) && self.index.shelf(node) >= FINISHED
    }

    /// The tick of a lane's latest free.
    pub(crate) fn last_free(&self, lane: u32) -> u64 {
        self.members[lane as usize].last_free
    }

    /// The bytes of all holes.
    pub(crate) fn free_bytes(&self) -> u64 {
        self.free
    }

    pub(crate) fn splits_and_merges(&self) -> (u64, u64) {
        self.index.splits_and_merges()
    }

    /// Reports, and forgets, the start, end and tick of the frees since the last call.
    pub(crate) fn drain_ages(&mut self, report: impl FnMut(u64, u64, u64)) {
        self.ages.drain(report);
    }

    /// Lists the mapped stretches of the range for a snapshot, each with the lane that owns it.
    /// Finished memory has no owner, and is listed as part of the stretch below it.
    pub(crate) fn spans(&self) -> Vec<(Hole, u32)> {
        let mut spans: Vec<(Hole, u32)> = Vec::new();
        for node in self.index.nodes_from(self.first_node) {
            let shelf = self.index.shelf(node.node);
            match (spans.last_mut(), lane_of(shelf)) {
                _ if shelf < FINISHED => {}
                (Some((span, owner)), lane)
                    if span.end() == node.offset && lane.is_none_or(|lane| lane == *owner) =>
                {
                    span.size += node.size
                }
                (_, lane) => spans.push((node, lane.unwrap_or(0))),
            }
        }
        spans
    }

    pub(crate) fn validate(&self) -> Result<(), String> {
        let holes = self.index.holes_of_page(self.first_node);
        let free: u64 = holes.filter(|hole| self.is_free(hole.node)).map(|hole| hole.size).sum();
        ensure!(free == self.free, "{free} bytes are in holes, and {} counted", self.free);
        let mut holes = self.index.holes_of_page(self.first_node);
        ensure!(!holes.any(|hole| self.shelves_host_memory(hole)), "a hit could get host memory");
        for (lane, member) in (0..).zip(&self.members) {
            ensure!(member.is_in_rota || !self.has_holes(lane), "lane {lane} is never polled");
        }
        self.index.validate([(self.first_node, self.size)].into_iter())
    }
}
