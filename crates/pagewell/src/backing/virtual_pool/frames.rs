//! The frames of a virtual pool, sorted by home, which is a frame's permanent address.

use alloc::vec::Vec;
use core::ops::Range;

use crate::backing::idle::Cached;
use crate::backing::mapping_table::FrameKey;
use crate::pool::Hole;

pub(super) struct Frame {
    pub(super) home: u64,
    pub(super) size: u64,
    pub(super) key: FrameKey,
    /// An upper bound on the tick of the last free in this frame, as of the last `note_use`.
    pub(super) freed_at: u64,
    pub(super) marked: bool,
    pub(super) preallocated: bool,
}

impl Frame {
    pub(super) fn end(&self) -> u64 {
        self.home + self.size
    }
}

#[derive(Default)]
pub(super) struct Frames {
    /// Sorted by home. It includes frames that have departed, until they are released.
    all: Vec<Frame>,
    preallocated: usize,
}

impl Frames {
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(super) fn slice(&self, indices: Range<usize>) -> &[Frame] {
        &self.all[indices]
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Frame> {
        self.all.iter()
    }

    /// Adds frames that lie side by side.
    pub(super) fn insert(&mut self, run: Vec<Frame>) {
        let at = self.all.partition_point(|frame| frame.home < run[0].home);
        self.preallocated += run.iter().filter(|frame| frame.preallocated).count();
        self.all.splice(at..at, run);
    }

    /// The frame that `home` lies in.
    pub(super) fn at(&self, home: u64) -> &Frame {
        &self.all[self.all.partition_point(|frame| frame.end() <= home)]
    }

    /// The frames that `pieces` have a byte in, piece by piece.
    pub(super) fn behind(&self, pieces: &[Hole]) -> impl Iterator<Item = &Frame> {
        pieces.iter().flat_map(|piece| self.slice(self.touching(piece.offset, piece.end())))
    }

    pub(super) fn remove(&mut self, home: u64) -> Frame {
        let frame = self.all.remove(self.touching(home, home + 1).start);
        self.preallocated -= usize::from(frame.preallocated);
        frame
    }

    /// The indices of the frames that lie wholly within `start..end`.
    pub(super) fn within(&self, start: u64, end: u64) -> Range<usize> {
        let first = self.all.partition_point(|frame| frame.home < start);
        first..first + self.all[first..].partition_point(|frame| frame.end() <= end)
    }

    /// The indices of the frames that have a byte in `start..end`.
    pub(super) fn touching(&self, start: u64, end: u64) -> Range<usize> {
        self.all.partition_point(|frame| frame.end() <= start)
            ..self.all.partition_point(|frame| frame.home < end)
    }

    /// Counts the frames that lie wholly within `runs`.
    pub(super) fn count_within(&self, runs: &[Hole]) -> Cached {
        let mut count = Cached::default();
        for frames in runs.iter().map(|run| self.slice(self.within(run.offset, run.end()))) {
            count.bytes += frames.last().map_or(0, |last| last.end() - frames[0].home);
            count.pages += frames.len() as u64;
            let candidates = frames.iter().take_while(|_| self.preallocated > 0);
            for frame in candidates.filter(|frame| frame.preallocated) {
                count.bytes -= frame.size;
                count.pages -= 1;
                count.preallocated_bytes += frame.size;
            }
        }
        count
    }

    /// Notes a free, at `tick`, of bytes in `start..end`.
    pub(super) fn note_use(&mut self, start: u64, end: u64, tick: u64) {
        let touched = self.touching(start, end);
        for frame in &mut self.all[touched] {
            frame.freed_at = frame.freed_at.max(tick);
            frame.marked = false;
        }
    }

    /// Marks the frames that lie wholly within `runs`, and no others.
    pub(super) fn mark_only(&mut self, runs: &[Hole]) {
        self.all.iter_mut().for_each(|frame| frame.marked = false);
        for run in runs {
            let idle = self.within(run.offset, run.end());
            self.all[idle].iter_mut().for_each(|frame| frame.marked = true);
        }
    }
}
