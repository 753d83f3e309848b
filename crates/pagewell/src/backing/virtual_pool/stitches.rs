//! The stitches that are mapped, and the search for one whose frames are free again.

use alloc::vec::Vec;
use core::cmp::Reverse;

use crate::backing::addresses::Addresses;
use crate::pool::Hole;
use crate::storage::StorageError;
use crate::sync::Arc;

/// A part of a stitch whose frames are contiguous at home as well.
#[derive(Clone, Copy, Debug)]
pub(super) struct Segment {
    pub(super) address: u64,
    pub(super) home: u64,
    pub(super) size: u64,
}

#[derive(Debug)]
pub(super) struct Stitch {
    pub(super) id: u64,
    pub(super) address: u64,
    size: u64,
    /// What is mapped, in address order. A released frame leaves a gap.
    pub(super) segments: Vec<Segment>,
    /// Each allocation in the stitch has a clone.
    pub(super) users: Arc<()>,
    /// The lanes that have had an allocation in it.
    pub(super) lanes: Vec<u32>,
    last_used: u64,
    /// The stitch has been evicted, and waits to be unmapped.
    evicted: bool,
}

impl Stitch {
    fn key(&self) -> Key {
        (self.size, Reverse(self.id))
    }

    /// Looks for `size` contiguous bytes of the stitch whose homes all lie in `holes`. If it finds
    /// them, it returns their address, and fills `pieces` with their home ranges.
    fn find(&self, size: u64, holes: &[Hole], pieces: &mut Vec<Hole>) -> Option<u64> {
        let (mut start, mut end) = (0, 0);
        for segment in &self.segments {
            let first = holes.partition_point(|hole| hole.end() <= segment.home);
            for hole in
                holes[first..].iter().take_while(|hole| hole.offset < segment.home + segment.size)
            {
                let (from, to) =
                    (hole.offset.max(segment.home), hole.end().min(segment.home + segment.size));
                let address = segment.address + (from - segment.home);
                if address != end {
                    pieces.clear();
                    start = address;
                }
                end = (address + (to - from)).min(start + size);
                pieces.push(Hole { node: hole.node, offset: from, size: end - address });
                if end - start == size {
                    // A stitch may map the same frame at its start and at its end. One allocation
                    // must not get the same bytes twice.
                    let twice = matches!(pieces[..], [first, .., last]
                        if first.offset < last.end() && last.offset < first.end());
                    return (!twice).then_some(start);
                }
            }
            if self.address + self.size
                - (if end == segment.address + segment.size {
                    start
                } else {
                    segment.address + segment.size
                })
                < size
            {
                break;
            }
        }
        None
    }
}

/// The boundary between two segments of a stitch. A request that spans no seam could be served at
/// home, so the search for a stitch starts from the seams.
#[derive(Clone, Copy, Debug)]
struct Seam {
    /// The home addresses of the last byte before the seam, and of the first byte after it.
    before: u64,
    after: u64,
    /// For each side of the seam: the bytes of the adjacent segment, and of the whole stitch on
    /// that side.
    below: (u64, u64),
    above: (u64, u64),
    stitch: Key,
}

impl Seam {
    /// An upper bound on the contiguous free bytes around the seam. `below` and `above` are the
    /// free bytes at home on each side.
    fn most_free(&self, below: u64, above: u64) -> u64 {
        let side = |free: u64, (segment, all): (u64, u64)| if free < segment { free } else { all };
        side(below, self.below) + side(above, self.above)
    }
}

/// The size of a stitch, and its id. Among stitches of one size, the newest sorts first.
type Key = (u64, Reverse<u64>);

#[derive(Debug, Default)]
pub(super) struct Stitches {
    /// Sorted by key.
    all: Vec<Stitch>,
    /// Sorted by `before`, and then by `after`.
    seams: Vec<Seam>,
    /// Kept so that a search does not allocate.
    candidates: Vec<Key>,
    addresses: Addresses,
    /// Counts uses. It also gives each new stitch its id.
    clock: u64,
}

impl Stitches {
    /// Sets the addresses for stitches to `start..end`, where `start` is not zero. No stitch may
    /// exist.
    pub(super) fn move_to(&mut self, start: u64, end: u64) {
        self.addresses = Addresses::new(start, end);
    }

    /// How many stitches can be reused, and how many wait to be unmapped.
    pub(super) fn counts(&self) -> (usize, usize) {
        let evicted = self.all.iter().filter(|stitch| stitch.evicted).count();
        (self.all.len() - evicted, evicted)
    }

    /// Finds `size` free bytes in the smallest stitch that has them, and returns its position and
    /// their address. See `Stitch::find`.
    pub(super) fn find(
        &mut self,
        size: u64,
        holes: &[Hole],
        pieces: &mut Vec<Hole>,
    ) -> Option<(usize, u64)> {
        let free_from = |home: u64| {
            let hole = holes.get(holes.partition_point(|hole| hole.end() <= home));
            hole.filter(|hole| hole.offset <= home).map(|hole| hole.end() - home)
        };
        self.candidates.clear();
        let mut seams = &self.seams[..];
        for hole in holes {
            seams = &seams[seams.partition_point(|seam| seam.before < hole.offset)..];
            let within = &seams[..seams.iter().take_while(|seam| seam.before < hole.end()).count()];
            for alike in within.chunk_by(|a, b| a.after == b.after) {
                let Some(above) = free_from(alike[0].after) else { continue };
                let roomy =
                    |seam: &&Seam| seam.most_free(seam.before + 1 - hole.offset, above) >= size;
                self.candidates.extend(alike.iter().filter(roomy).map(|seam| seam.stitch));
            }
        }
        self.candidates.sort_unstable();
        self.candidates.dedup();
        self.candidates.iter().find_map(|key| {
            let at = self.all.binary_search_by_key(key, Stitch::key).ok()?;
            Some((at, self.all[at].find(size, holes, pieces)?))
        })
    }

    /// Records what the stitch at position `at` maps. `homes` has the home and size of each
    /// segment.
    pub(super) fn set_segments(&mut self, at: usize, homes: impl Iterator<Item = (u64, u64)>) {
        let stitch = &mut self.all[at];
        let mut address = stitch.address;
        for (home, size) in homes {
            if let Some(last) = stitch.segments.last() {
                let (before, offset) = (last.home + last.size - 1, address - stitch.address);
                let (below, above) = ((last.size, offset), (size, stitch.size - offset));
                let at =
                    self.seams.partition_point(|seam| (seam.before, seam.after) < (before, home));
                self.seams
                    .insert(at, Seam { before, after: home, below, above, stitch: stitch.key() });
            }
            stitch.segments.push(Segment { address, home, size });
            address += size;
        }
    }

    /// Notes that `lane` gets an allocation in the stitch at position `at`. Returns the reference
    /// that the allocation holds to keep the stitch from being evicted.
    pub(super) fn use_at(&mut self, at: usize, lane: u32) -> Arc<()> {
        self.clock += 1;
        let stitch = &mut self.all[at];
        stitch.last_used = self.clock;
        if let Err(place) = stitch.lanes.binary_search(&lane) {
            stitch.lanes.insert(place, lane);
        }
        stitch.users.clone()
    }

    /// Takes the addresses for a stitch that maps nothing yet, and returns its position.
    pub(super) fn add(&mut self, size: u64) -> Option<(usize, &mut Stitch)> {
        let address = self.addresses.take(size)?;
        self.clock += 1;
        let at = self.all.partition_point(|stitch| stitch.size < size);
        let stitch = Stitch {
            id: self.clock,
            address,
            size,
            segments: Vec::new(),
            users: Arc::new(()),
            lanes: Vec::new(),
            last_used: self.clock,
            evicted: false,
        };
        self.all.insert(at, stitch);
        Some((at, &mut self.all[at]))
    }

    pub(super) fn get(&mut self, id: u64) -> Option<&mut Stitch> {
        self.all.iter_mut().find(|stitch| stitch.id == id)
    }

    /// Takes the least recently used stitch that holds no allocation out of use.
    pub(super) fn evict(&mut self) -> Option<&Stitch> {
        let unused = self.all.iter_mut().filter_map(|stitch| {
            (!stitch.evicted && Arc::get_mut(&mut stitch.users).is_some()).then_some(stitch)
        });
        let stitch = unused.min_by_key(|stitch| stitch.last_used)?;
        stitch.evicted = true;
        self.seams.retain(|seam| seam.stitch != stitch.key());
        Some(stitch)
    }

    /// Forgets the stitches that map nothing.
    pub(super) fn drop_empty(&mut self) {
        for stitch in self.all.extract_if(.., |stitch| stitch.segments.is_empty()) {
            self.addresses.give_back(stitch.address, stitch.size);
        }
    }

    /// Takes the frame at `home` out of every stitch, calling `unmap` with each of its addresses.
    pub(super) fn cut(
        &mut self,
        home: u64,
        size: u64,
        mut unmap: impl FnMut(u64) -> Result<(), StorageError>,
    ) -> Result<(), StorageError> {
        let frame = home..home + size;
        self.seams.retain(|seam| !frame.contains(&seam.before) && !frame.contains(&seam.after));
        let outcome = self.all.iter_mut().try_for_each(|stitch| {
            while let Some(at) = stitch
                .segments
                .iter()
                .position(|segment| (segment.home..segment.home + segment.size).contains(&home))
            {
                let segment = stitch.segments[at];
                let skip = home - segment.home;
                unmap(segment.address + skip)?;
                let upper = Segment {
                    address: segment.address + skip + size,
                    home: home + size,
                    size: segment.size - skip - size,
                };
                stitch.segments.splice(
                    at..=at,
                    [Segment { size: skip, ..segment }, upper]
                        .into_iter()
                        .filter(|segment| segment.size > 0),
                );
            }
            Ok(())
        });
        self.drop_empty();
        outcome
    }
}
