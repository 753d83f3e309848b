//! The table of frames, by home.

use alloc::vec::Vec;
use core::ops::Range;

use crate::backing::Cached;
use crate::backing::addresses::Addresses;
use crate::backing::mappings::FrameKey;

/// So many frames are passed one by one in less time than a binary search takes.
const NEAR: usize = 16;

pub(super) struct Frame {
    pub(super) home: u64,
    pub(super) size: u64,
    pub(super) key: FrameKey,
    /// No earlier than the last free of any of its bytes, as of the last `note_use`.
    pub(super) freed_at: u64,
    pub(super) marked: bool,
    pub(super) preallocated: bool,
}

impl Frame {
    pub(super) fn end(&self) -> u64 {
        self.home + self.size
    }
}

pub(super) struct Frames {
    /// Sorted by home. It includes frames that have departed, until they are released.
    all: Vec<Frame>,
    vacant: Addresses,
    preallocated: usize,
}

impl Frames {
    /// An empty table, with homes below `end`.
    pub(super) fn new(end: u64) -> Self {
        Self { all: Vec::new(), vacant: Addresses::new(0, end), preallocated: 0 }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    pub(super) fn slice(&self, indices: Range<usize>) -> &[Frame] {
        &self.all[indices]
    }

    /// The start and end of the lowest vacant homes that have room for `size`.
    pub(super) fn vacant_homes(&self, size: u64) -> Option<(u64, u64)> {
        self.vacant.first_fit(size)
    }

    /// Adds frames that lie side by side at the lowest vacant homes that have room for them.
    pub(super) fn insert(&mut self, run: Vec<Frame>) {
        let home = self.vacant.take(run.iter().map(|frame| frame.size).sum());
        let at = self.all.partition_point(|frame| Some(frame.home) < home);
        self.preallocated += run.iter().filter(|frame| frame.preallocated).count();
        self.all.splice(at..at, run);
    }

    /// The frame that `home` lies in.
    pub(super) fn at(&self, home: u64) -> &Frame {
        &self.all[self.all.partition_point(|frame| frame.end() <= home)]
    }

    /// The index of the frame that `home` lies in, which is `from` or later, and most likely near.
    pub(super) fn seek(&self, from: usize, home: u64) -> usize {
        let is_below = |frame: &Frame| frame.end() <= home;
        let near = self.all[from..].iter().take(NEAR).position(|frame| !is_below(frame));
        from + near.unwrap_or_else(|| self.all[from..].partition_point(is_below))
    }

    pub(super) fn remove(&mut self, home: u64) -> Frame {
        let frame = self.all.remove(self.touching(home, home + 1).start);
        self.vacant.give_back(frame.home, frame.size);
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

    /// The whole frames of `start..end`, all of which is mapped.
    pub(super) fn count_within(&self, start: u64, end: u64) -> Cached {
        let run = self.slice(self.within(start, end));
        let bytes = run.last().map_or(0, |last| last.end() - run[0].home);
        let mut count = Cached { bytes, pages: run.len() as u64, preallocated_bytes: 0 };
        for frame in run.iter().take_while(|_| self.preallocated > 0).filter(|it| it.preallocated) {
            (count.bytes, count.pages) = (count.bytes - frame.size, count.pages - 1);
            count.preallocated_bytes += frame.size;
        }
        count
    }

    /// Notes a free, at `tick`, of bytes in `start..end`.
    pub(super) fn note_use(&mut self, start: u64, end: u64, tick: u64) {
        let touched = self.touching(start, end);
        for frame in &mut self.all[touched] {
            (frame.freed_at, frame.marked) = (frame.freed_at.max(tick), false);
        }
    }

    pub(super) fn mark_only(&mut self, indices: &[Range<usize>]) {
        self.all.iter_mut().for_each(|frame| frame.marked = false);
        indices.iter().cloned().flatten().for_each(|at| self.all[at].marked = true);
    }
}
