//! The holes of all lanes, seen as one address range.
//!
//! It is a copy, which lanes bring up to date with their changes alone. Holes of different lanes
//! that lie side by side make a *run*.

use alloc::vec::Vec;

use super::frames::Frames;
use crate::backing::Cached;
use crate::fences::Point;
use crate::pool::{Hole, HoleChange};

/// A hole, or part of one, and the point after which no work touches it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Piece {
    pub(super) hole: Hole,
    pub(super) freed: Point,
}

#[derive(Debug, Default)]
pub(super) struct FreeMap {
    /// In address order.
    pieces: Vec<Piece>,
    /// The frames that lie wholly within runs.
    idle: Cached,
}

impl FreeMap {
    pub(super) fn idle(&self) -> Cached {
        self.idle
    }

    /// Applies the changes of a lane whose last free was at `freed`.
    pub(super) fn apply(&mut self, changes: &[HoleChange], freed: Point, frames: &Frames) {
        for change in changes {
            if let HoleChange::Gone { offset } = *change {
                let at = self.position(offset);
                self.recount(at, frames, u64::wrapping_sub);
                self.pieces.remove(at);
            }
        }
        for change in changes {
            match *change {
                HoleChange::New(hole) => {
                    let at = self.position(hole.offset);
                    self.pieces.insert(at, Piece { hole, freed });
                    self.recount(at, frames, u64::wrapping_add);
                }
                HoleChange::Same { offset } => {
                    let at = self.position(offset);
                    self.pieces[at].freed = freed;
                }
                HoleChange::Gone { .. } => {}
            }
        }
    }

    /// The index of the first piece that ends after `offset`.
    fn position(&self, offset: u64) -> usize {
        self.pieces.partition_point(|piece| piece.hole.end() <= offset)
    }

    /// Adds or subtracts the idle frames that the piece at `at` has a part in.
    fn recount(&mut self, at: usize, frames: &Frames, apply: fn(u64, u64) -> u64) {
        let hole = self.pieces[at].hole;
        let (first, last) = (frames.at(hole.offset), frames.at(hole.end() - 1));
        let (mut start, mut end) = (hole.offset, hole.end());
        for lower in self.pieces[..at].iter().rev() {
            if start <= first.home || lower.hole.end() != start {
                break;
            }
            start = lower.hole.offset;
        }
        for upper in &self.pieces[at + 1..] {
            if end >= last.end() || upper.hole.offset != end {
                break;
            }
            end = upper.hole.end();
        }
        if end - start < first.size.min(last.size) && first.end() >= last.home {
            return;
        }
        let count = frames.count_within(start.max(first.home), end.min(last.end()));
        self.idle = Cached {
            bytes: apply(self.idle.bytes, count.bytes),
            pages: apply(self.idle.pages, count.pages),
            preallocated_bytes: apply(self.idle.preallocated_bytes, count.preallocated_bytes),
        };
    }

    /// Replaces `runs` with the runs of the pieces that are `usable`, in address order.
    pub(super) fn runs(&self, usable: impl Fn(Point) -> bool, runs: &mut Vec<Hole>) {
        runs.clear();
        for piece in self.pieces.iter().filter(|piece| usable(piece.freed)) {
            match runs.last_mut().filter(|run| run.end() == piece.hole.offset) {
                Some(run) => run.size += piece.hole.size,
                None => runs.push(piece.hole),
            }
        }
    }

    /// The parts of pieces that lie in `range`, in address order.
    pub(super) fn parts(&self, range: Hole) -> impl Iterator<Item = Piece> {
        let pieces = self.pieces[self.position(range.offset)..].iter();
        pieces.take_while(move |piece| piece.hole.offset < range.end()).map(move |piece| {
            let offset = piece.hole.offset.max(range.offset);
            let size = piece.hole.end().min(range.end()) - offset;
            Piece { hole: Hole { offset, size, ..piece.hole }, ..*piece }
        })
    }
}

/// Adds a point to a list that has the latest point of each lane.
pub(super) fn add_point(points: &mut Vec<Point>, point: Point) {
    match points.iter_mut().find(|known| known.lane == point.lane) {
        Some(known) => known.tick = known.tick.max(point.tick),
        None => points.push(point),
    }
}
