//! Chooses the frames that a sleep, a wake, an offload or a restore moves, and the bytes to copy.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;

use crate::backing::device::{Device, Refusal};
use crate::backing::mapping_table::{FrameKey, Place, scratch_pieces};
use crate::error::Error;
use crate::storage::{ComputeStorage, PageId};

/// Frames are copied in groups of about this many bytes, so that the driver's calls for one group
/// overlap with the copies of the next.
const GROUP_BYTES: u64 = 256 << 20;

/// A page or an address range, an offset in it, and a size.
type Stretch = (PageId, u64, u64);

impl<S: ComputeStorage> Device<S> {
    /// The parts of frames that `stretches` lie in: each frame's key, with a start and an end in it.
    fn parts(&self, stretches: impl Iterator<Item = Stretch>) -> Vec<(u32, u64, u64)> {
        let table = &self.mappings;
        let parts = stretches.flat_map(|(range, start, size)| {
            table.behind(range, start, start + size).map(move |(at, key)| {
                (key.0, start.saturating_sub(at), (start + size - at).min(table.frames[key.0].size))
            })
        });
        parts.collect()
    }

    /// A sleep moves every frame that is on the device and not shared. Returns the bytes of `kept`
    /// that lie in such frames.
    pub(crate) fn plan_sleep(&mut self, kept: impl Iterator<Item = Stretch>) -> u64 {
        let (mut parts, table) = (self.parts(kept), &mut self.mappings);
        for frame in table.frames.values_mut() {
            frame.moves = frame.place == Place::Device && !frame.is_shared();
        }
        parts.retain(|(key, ..)| table.frames[*key].moves);
        parts.sort_unstable();
        for &(key, start, end) in &parts {
            let kept = &mut table.frames[key].kept;
            match kept.last_mut().filter(|(at, size)| at + size == start) {
                Some((_, size)) => *size += end - start,
                None => kept.push((start, end - start)),
            }
        }
        parts.iter().map(|(_, start, end)| end - start).sum()
    }

    pub(crate) fn plan_wake(&mut self) {
        self.mappings.frames.values_mut().for_each(|it| it.moves = it.place == Place::Asleep);
    }

    /// An offload moves the frames in which some of `chosen` lies, and none of `others`. Returns their
    /// bytes.
    pub(crate) fn plan_offload(
        &mut self,
        chosen: impl Iterator<Item = Stretch>,
        others: impl Iterator<Item = Stretch>,
    ) -> u64 {
        let keys = |parts: Vec<(u32, u64, u64)>| -> BTreeSet<u32> {
            parts.into_iter().map(|(key, ..)| key).collect()
        };
        let (chosen, others, mut bytes) = (keys(self.parts(chosen)), keys(self.parts(others)), 0);
        for &key in chosen.difference(&others) {
            let frame = &mut self.mappings.frames[key];
            if frame.place == Place::Device && !frame.is_shared() {
                (frame.moves, frame.kept) = (true, alloc::vec![(0, frame.size)]);
                bytes += frame.size;
            }
        }
        bytes
    }

    /// A restore moves as many frames from the host as the device has room for, and this takes that
    /// room. Spilled frames come first, since nobody chose them for the host. Returns their bytes.
    pub(crate) fn plan_restore(&mut self) -> Result<u64, Error> {
        let mut keys = self.mappings.keys(|frame| frame.place.is_host() && !frame.is_shared());
        keys.sort_by_key(|key| self.mappings.frames[key.0].place);
        let mut bytes = 0;
        for key in keys {
            let frame = &self.mappings.frames[key.0];
            let (pool, kind, size) = (frame.pool, frame.kind, frame.size);
            let page = match self.acquire(pool, kind, size, |it| it.create_frame(kind, size)) {
                Ok(page) => page,
                Err(Refusal::Limit | Refusal::Storage) => continue,
                Err(Refusal::Fatal(error)) => return Err(error),
            };
            let frame = &mut self.mappings.frames[key.0];
            (frame.page, frame.moves, frame.kept) = (Some(page), true, alloc::vec![(0, size)]);
            frame.host.iter_mut().try_for_each(|host| host.open_window(&*self.storage))?;
            bytes += size;
        }
        Ok(bytes)
    }

    /// Gives spare host memory to the moving frames that have bytes to keep. Returns those that are
    /// left without, each with its size.
    pub(crate) fn hand_out_spares(&mut self, must_map: bool) -> Vec<(FrameKey, u64)> {
        let table = &mut self.mappings;
        let mut lacking = Vec::new();
        for key in table.keys(|frame| frame.moves && !frame.kept.is_empty()) {
            let frame = &mut table.frames[key.0];
            let at = (table.spares.iter()).rposition(|spare| {
                spare.size == frame.size
                    && spare.window.is_some()
                    && (spare.frame.is_some() || !must_map)
            });
            frame.host = at.map(|at| table.spares.swap_remove(at));
            lacking.extend(at.is_none().then_some((key, frame.size)));
        }
        lacking
    }

    /// The sizes of the pieces of scratch memory that the discarded frames need, and that do not exist.
    pub(crate) fn lacking_scratch(&mut self, granule: u64) -> BTreeSet<u64> {
        let table = &mut self.mappings;
        table.granule = granule;
        let discarded = table.frames.iter().filter(|(_, it)| it.moves && it.kept.is_empty());
        let sizes = discarded.flat_map(|(_, frame)| scratch_pieces(frame.size, granule));
        sizes.filter(|size| !table.scratch.contains_key(size)).collect()
    }

    /// The frames that move. Returns those with bytes to copy, in groups of about `GROUP_BYTES`, and
    /// then the rest.
    pub(crate) fn movers(&self) -> (Vec<Vec<FrameKey>>, Vec<FrameKey>) {
        let (mut groups, mut rest, mut room) = (Vec::<Vec<FrameKey>>::new(), Vec::new(), 0u64);
        for key in self.mappings.keys(|frame| frame.moves) {
            let bytes: u64 = self.mappings.frames[key.0].kept.iter().map(|(_, size)| size).sum();
            match groups.last_mut() {
                _ if bytes == 0 => rest.push(key),
                Some(group) if room > 0 => group.push(key),
                _ => {
                    groups.push(alloc::vec![key]);
                    room = GROUP_BYTES;
                }
            }
            room = room.saturating_sub(bytes);
        }
        (groups, rest)
    }

    /// Ends a plan, once every frame that is not asleep is where it stays.
    pub(crate) fn forget_plan(&mut self) {
        let table = &mut self.mappings;
        for frame in table.frames.values_mut().filter(|frame| frame.place != Place::Asleep) {
            (frame.moves, frame.kept) = (false, Vec::new());
            table.spares.extend(frame.host.take_if(|_| frame.place == Place::Device));
        }
    }
}
