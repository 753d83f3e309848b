//! What a simulated page holds: a tag for each range, in place of bytes.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use crate::sync::Arc;

#[derive(Clone, Debug)]
pub(super) enum Source {
    Tag(u64),
    Bytes(Arc<[u8]>),
}

/// The bytes `skip..skip + len` of one write. A tag alone would not reveal that a range has been
/// shifted or shuffled, but `skip` does.
#[derive(Clone, Debug)]
pub(super) struct Piece {
    pub(super) source: Source,
    pub(super) skip: u64,
    pub(super) len: u64,
}

impl Piece {
    pub(super) fn part(&self, from: u64, len: u64) -> Self {
        Self { source: self.source.clone(), skip: self.skip + from, len }
    }
}

/// Disjoint pieces, by offset.
#[derive(Debug, Default)]
pub(super) struct Contents(BTreeMap<u64, Piece>);

impl Contents {
    /// The written parts of `start..end`, in order, with their offsets.
    pub(super) fn get(&self, start: u64, end: u64) -> Vec<(u64, Piece)> {
        let first = self.0.range(..=start).next_back().map_or(start, |(at, _)| *at);
        let clip = |(&at, piece): (&u64, &Piece)| {
            let (from, to) = (at.max(start), end.min(at + piece.len));
            (from < to).then(|| (from, piece.part(from - at, to - from)))
        };
        self.0.range(first..end).filter_map(clip).collect()
    }

    pub(super) fn erase(&mut self, start: u64, end: u64) {
        while let Some((&at, piece)) =
            self.0.range(..end).next_back().filter(|(at, piece)| *at + piece.len > start)
        {
            let piece = piece.clone();
            self.0.remove(&at);
            if at + piece.len > end {
                self.0.insert(end, piece.part(end - at, at + piece.len - end));
            }
            if at < start {
                self.0.insert(at, piece.part(0, start - at));
            }
        }
    }

    pub(super) fn put(&mut self, at: u64, piece: Piece) {
        self.erase(at, at + piece.len);
        self.0.insert(at, piece);
    }
}
