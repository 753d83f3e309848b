//! Runs: adjacent holes that lie on different shelves. A miss searches for runs, takes parts of
//! them, and gives the parts back if it cannot use them.

use alloc::vec::Vec;

use super::{FINISHED, Range, SMALL, VACANT, lane_of, shelf_of};
use crate::pool::index::Shelves;
use crate::pool::{Block, Hole};

/// These three bound a search for runs, so that its cost grows with the request and not with the
/// pool.
///
/// The search starts from the `SEEDS` largest holes of each shelf. It goes on to smaller holes only
/// until it has found `BYTES_PER_BYTE` times the bytes of the request. It needs that margin because
/// a stitch cannot use frames that are partly in use. It looks at the shelves of at most
/// `SEARCHED_LANES` other lanes.
const SEEDS: usize = 8;
const BYTES_PER_BYTE: u64 = 4;
const SEARCHED_LANES: usize = 64;

/// How many of a lane's largest holes a hit tries to extend with adjacent finished memory.
const WIDENED: usize = 4;

/// Which holes a search for runs may use, beside the asking lane's own and the finished ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reach {
    /// The holes of other lanes, for whose work the asking lane would have to wait.
    pub(crate) takes_busy: bool,
    /// Memory has been refused, so every hole counts, however long the search takes.
    pub(crate) is_thorough: bool,
    /// The rest of a zone that small blocks have claimed. Unless the miss must avoid growing, that is kept for
    /// more small requests.
    pub(crate) takes_claimed: bool,
}

/// Bytes that have been taken from one hole, and are in no block yet.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Part {
    pub(crate) range: Hole,
    pub(super) shelf: u32,
    pub(super) tick: u64,
}

impl Part {
    /// The lane that freed it and the tick of that free, unless it is finished.
    pub(crate) fn freed(&self) -> Option<(u32, u64)> {
        Some((lane_of(self.shelf)?, self.tick))
    }
}

impl Range {
    pub(super) fn has_holes(&self, lane: u32) -> bool {
        let shelves = &self.index.shelves().shelves[shelf_of(lane) as usize..][..2];
        shelves.iter().any(|bins| !bins.is_empty())
    }

    /// The next lane in the rota that has holes which `asker` cannot use yet, with the tick of that
    /// lane's latest free.
    pub(crate) fn next_donor(&mut self, asker: u32) -> Option<(u32, u64)> {
        let source = self.members[asker as usize].source;
        for _ in 0..self.rota.len() {
            let lane = self.rota.pop_front()?;
            self.members[lane as usize].is_in_rota = false;
            if self.has_holes(lane) {
                self.join_rota(lane);
                if shelf_of(lane) != source {
                    return Some((lane, self.last_free(lane)));
                }
            }
        }
        None
    }

    /// Moves the holes that a lane had freed by the tick `done` to the finished shelf. Returns true if there
    /// were any.
    pub(crate) fn settle(&mut self, lane: u32, done: u64) -> bool {
        let member = &mut self.members[lane as usize];
        if member.settled.replace(done) == Some(done) && member.last_free > done {
            return false;
        }
        let shelves = [shelf_of(lane), shelf_of(lane) | SMALL].into_iter();
        let holes = shelves.flat_map(|shelf| self.index.holes_from_largest(shelf));
        let finished: Vec<Hole> = holes.filter(|hole| self.tick(hole.node) <= done).collect();
        for hole in &finished {
            let shelf = FINISHED | self.index.shelf(hole.node) & SMALL;
            self.index.take(hole.node, hole.size);
            self.put(hole.node, shelf, 0);
        }
        !finished.is_empty()
    }

    /// Finds a hole for a large request in finished memory, after the shelf `source` had none.
    ///
    /// It first tries to extend one of the largest holes of `source` with the finished memory
    /// beside it, which keeps the lane's memory contiguous. Otherwise it takes any finished hole
    /// that fits.
    #[inline(never)]
    pub(super) fn find_finished(&mut self, source: u32, size: u64) -> Option<u32> {
        if self.index.shelves().bins(FINISHED).is_empty() || !self.index.has_spares() {
            return None;
        }
        let finished = |node: u32| {
            let is_finished = self.index.is_hole(node) && self.index.shelf(node) == FINISHED;
            Hole {
                size: if is_finished { self.index.range(node).size } else { 0 },
                ..self.index.range(node)
            }
        };
        let with_sides = |hole: Hole| (hole, self.index.neighbours(hole.node).map(finished));
        let mut own = self.index.holes_from_largest(source).take(WIDENED).map(with_sides);
        let Some((hole, [below, above])) =
            own.find(|(hole, [below, above])| below.size + hole.size + above.size >= size)
        else {
            drop(own);
            return self.index.find(FINISHED, size);
        };
        drop(own);
        let lacking = size.saturating_sub(hole.size);
        let (down, mut node) = (below.size.min(lacking), hole.node);
        if lacking > down {
            node = self.reshelve(Hole { size: lacking - down, ..above }, source);
        }
        if down > 0 {
            node = self.reshelve(Hole { offset: hole.offset - down, size: down, ..below }, source);
        }
        Some(node)
    }

    /// Whether a node is a hole that `lane` may use.
    pub(super) fn is_within(&self, node: u32, lane: u32, reach: Reach) -> bool {
        let shelf = self.index.shelf(node) & !SMALL;
        self.is_free(node)
            && (reach.takes_busy
                || shelf == FINISHED
                || shelf == self.members[lane as usize].source)
    }

    /// The run that contains the hole `seed`: all adjacent nodes for which `belongs` is true. The
    /// result names the run's lowest node, and `visit` is called with each of them.
    pub(super) fn run_around(
        &self,
        seed: u32,
        belongs: impl Fn(u32) -> bool,
        mut visit: impl FnMut(u32),
    ) -> Hole {
        let mut first = seed;
        while let [below, _] = self.index.neighbours(first)
            && belongs(below)
        {
            first = below;
        }
        let holes = self.index.nodes_from(first).take_while(|hole| belongs(hole.node));
        let size = holes.inspect(|hole| visit(hole.node)).map(|hole| hole.size).sum();
        Hole { size, ..self.index.range(first) }
    }

    /// Replaces `runs` with the largest runs that `lane` may use for a request of `size`, in address order.
    pub(crate) fn find_runs(&mut self, lane: u32, size: u64, reach: Reach, runs: &mut Vec<Hole>) {
        let source = self.members[lane as usize].source;
        let others = self.rota.iter().filter(|_| reach.takes_busy).map(|&lane| shelf_of(lane));
        let others = others.take(if reach.is_thorough { usize::MAX } else { SEARCHED_LANES });
        let mut visits = core::mem::take(&mut self.visits);
        visits.resize(self.index.shelves().ticks.len(), 0);
        self.searches += 1;
        runs.clear();
        let mut bytes = 0;
        let spares_zones = !self.is_small(size) && !reach.takes_claimed;
        let is_spared = |node| spares_zones && self.is_rest_of_zone(node);
        for shelf in [source, FINISHED].into_iter().chain(others).flat_map(|it| [it, it | SMALL]) {
            for (count, seed) in self.index.holes_from_largest(shelf).enumerate() {
                let has_enough =
                    bytes >= size.saturating_mul(BYTES_PER_BYTE) || seed.size < self.ages.granule();
                if count >= SEEDS && has_enough && !reach.is_thorough {
                    break;
                }
                if visits[seed.node as usize] != self.searches && !is_spared(seed.node) {
                    let belongs = |node| self.is_within(node, lane, reach) && !is_spared(node);
                    let visit = |node: u32| visits[node as usize] = self.searches;
                    runs.push(self.run_around(seed.node, belongs, visit));
                    bytes += seed.size;
                }
            }
        }
        self.visits = visits;
        runs.sort_unstable_by_key(|run| run.offset);
    }

    /// Every run of the holes of all lanes that could hold a frame, in address order.
    pub(crate) fn all_runs(&self) -> Vec<Hole> {
        let lanes = self.rota.iter().map(|&lane| shelf_of(lane));
        let shelves = lanes.chain([FINISHED]).flat_map(|shelf| [shelf, shelf | SMALL]);
        let holes = shelves.flat_map(|shelf| self.index.holes_from_largest(shelf));
        let firsts = holes.filter(|hole| !self.is_free(self.index.neighbours(hole.node)[0]));
        let runs = firsts.map(|hole| self.run_around(hole.node, |node| self.is_free(node), |_| ()));
        let mut runs: Vec<Hole> = runs.filter(|run| run.size >= self.ages.granule()).collect();
        runs.sort_unstable_by_key(|run| run.offset);
        runs
    }

    /// The parts of holes that `piece` covers. `piece.node` must be a hole of the same run that
    /// starts at or below the piece. If another thread has changed the run since it was found, the
    /// parts may cover less than the piece.
    pub(crate) fn parts_of(&self, piece: Hole) -> impl Iterator<Item = Part> {
        let is_known =
            self.is_free(piece.node) && self.index.range(piece.node).offset <= piece.offset;
        let holes = self.index.nodes_from(piece.node).take_while(move |hole| {
            is_known && self.is_free(hole.node) && hole.offset < piece.end()
        });
        holes.filter(move |hole| hole.end() > piece.offset).map(move |hole| {
            let offset = hole.offset.max(piece.offset);
            let range = Hole { offset, size: hole.end().min(piece.end()) - offset, ..hole };
            Part { range, shelf: self.index.shelf(hole.node), tick: self.tick(hole.node) }
        })
    }

    /// Takes all of `pieces` from their holes, or nothing if any is no longer free. The parts come in address
    /// order.
    pub(crate) fn take(&mut self, pieces: &[Hole]) -> Option<Vec<Part>> {
        let mut parts: Vec<Part> = pieces.iter().flat_map(|piece| self.parts_of(*piece)).collect();
        let bytes: u64 = parts.iter().map(|part| part.range.size).sum();
        if bytes < pieces.iter().map(|piece| piece.size).sum() {
            return None;
        }
        parts.sort_unstable_by_key(|part| part.range.offset);
        // A split leaves the node with the lower part. Taking the highest part first therefore
        // keeps the nodes of the remaining parts valid.
        for Part { range, .. } in parts.iter_mut().rev() {
            range.node = self.index.take_at(range.node, range.offset, range.size).token;
            self.index.set_shelf(range.node, VACANT);
        }
        self.free -= bytes;
        Some(parts)
    }

    /// Puts parts back where they were taken from.
    pub(crate) fn give_back(&mut self, parts: &[Part]) {
        for part in parts {
            self.shelve(part.range.node, part.shelf, part.tick);
            self.note_old_hole(part.shelf);
        }
    }

    /// Makes a block for `lane` of each of `pieces`, from the `parts` that were taken for them.
    pub(crate) fn make_blocks(&mut self, lane: u32, pieces: &[Hole], parts: &[Part]) -> Vec<Block> {
        let size = pieces.iter().map(|piece| piece.size).sum();
        let block = |piece: &Hole| {
            let node = parts[parts.partition_point(|it| it.range.offset < piece.offset)].range.node;
            while self.index.range(node).size < piece.size {
                self.index.join_used(node);
            }
            self.assign(node, lane, size);
            Block::new(0, piece.offset, piece.size).with_token(node)
        };
        pieces.iter().map(block).collect()
    }
}
