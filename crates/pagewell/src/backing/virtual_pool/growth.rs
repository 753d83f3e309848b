//! Adds frames to the arena: chooses their size and place, creates them and maps them.

use alloc::vec::Vec;

use super::arena::Arena;
use super::frames::Frame;
use crate::backing::device::{Device, Refusal};
use crate::backing::idle::Idle;
use crate::backing::mapping_table::Place;
use crate::backing::offer::{Growth, Means};
use crate::config::Strategy;
use crate::pool::{Hole, Reach};
use crate::storage::{ComputeStorage, StorageError};
use crate::stream::Ask;

/// The size of the address range, in multiples of `span`, the most memory that the pool can hold.
/// The homes take two spans, one for large requests and one for small. The rest of `WHOLE` is for
/// stitches. Offloaded frames keep their homes while the device fills up again, so a pool that can
/// have host frames gets more.
const HOMES: u64 = 2;
const HOMES_WITH_HOST_FRAMES: u64 = 8;
const WHOLE: u64 = 16;

/// A pool gets frames of twice the usual size only once it is large enough for this many of them.
///
/// A storage call costs the same for a frame of any size, so large frames save time, but a partly
/// used frame wastes the rest. Frames never grow past twice the usual size, because a long-lived
/// block would then pin much more memory than it does in PyTorch's allocator.
const FRAMES_IN_POOL: u64 = 64;
/// When memory is short, the unused part of a frame can make a later request fail. So a new frame
/// is no larger than the remaining room divided by `FRAMES_IN_ROOM`, or the request divided by
/// `FRAMES_IN_REQUEST`, whichever is more.
const FRAMES_IN_ROOM: u64 = 1024;
const FRAMES_IN_REQUEST: u64 = 128;

const NO_ADDRESSES: StorageError =
    StorageError::Unsupported("an address range as large as a virtual pool needs");

const NO_REACH: Reach = Reach { takes_busy: false, is_thorough: false, takes_claimed: false };

impl<S: ComputeStorage> Arena<S> {
    /// A growth of `bytes` that is for no particular request, as in a preallocation.
    pub(super) fn exact_growth(&self, bytes: u64) -> Growth {
        let bytes = bytes.next_multiple_of(self.spec.granule());
        let (largest_frame, place) = (self.spec.frame_size(), Place::Device);
        Growth { bytes, request: u64::MAX, vacancy: bytes, largest_frame, place }
    }

    /// The size of the largest frame to create for a request of `size`. See `FRAMES_IN_POOL` and
    /// `FRAMES_IN_ROOM`.
    fn largest_frame(&self, device: &Device<S>, size: u64) -> u64 {
        let (granule, usual) = (self.spec.granule(), self.spec.frame_size());
        let pool = device.budget.account(self.spec.number).reserved + size;
        // A device that does not report its free memory may be nearly full, so it gets no large
        // frames.
        let most = if device.tells_room() { 2 * usual } else { usual };
        // A frame is at most half the request, so that the hole which the request leaves when it is
        // freed contains a whole frame for small requests to claim.
        let wanted = (size / 2)
            .min(pool / FRAMES_IN_POOL)
            .min(self.spec.limits.max_page_size)
            .clamp(usual, most);
        let affordable = (device.room() / FRAMES_IN_ROOM).max(size / FRAMES_IN_REQUEST);
        granule << (wanted.min(affordable) / granule).max(1).ilog2()
    }

    /// Plans the growth for a request. Except with `Means::GrowWhole`, it returns `None` if the
    /// free frames are enough for a stitch.
    pub(super) fn plan_growth(
        &mut self,
        device: &Device<S>,
        ask: &Ask<'_>,
        means: Means,
        reach: Reach,
    ) -> Option<Growth> {
        let (granule, usual) = (self.spec.granule(), self.spec.frame_size());
        let is_fixed = matches!(self.spec.strategy, Strategy::Virtual { page_size: Some(_) });
        let largest_frame = if is_fixed { usual } else { self.largest_frame(device, ask.size) };
        let missing = match means {
            Means::GrowWhole => None,
            _ => {
                self.find_runs(ask, reach);
                Some(self.frames.plan(ask.size, &self.runs).err()?)
            }
        };

        let mut range = self.range.lock();
        let rounds = means != Means::GrowExact && (is_fixed || range.grows_by_frames());
        let unit = if rounds { largest_frame.min(usual) } else { granule };
        let mut growth = |vacancy: u64, extends: bool| {
            let site = range.site(ask.lane, ask.size, vacancy, reach);
            let site = site.filter(|site| site.room() >= vacancy);
            let lacking =
                vacancy.saturating_sub(site.filter(|_| extends).map_or(0, |it| it.beside));
            let bytes = site.map_or(vacancy.next_multiple_of(granule), |site| {
                site.addresses(lacking.max(1), unit).size
            });
            Growth { bytes, request: ask.size, vacancy, largest_frame, place: Place::Device }
        };
        let whole = growth(ask.size, true);
        let Some(least) = missing.map(|missing| growth(missing, false)) else { return Some(whole) };
        // A stitch has to map every frame of the request. To avoid that, it is worth growing by up
        // to one frame more, so that the request fits in a single hole.
        let worth = if means == Means::GrowExact { 0 } else { largest_frame };
        Some(if whole.bytes <= (least.bytes + worth).min(device.room().max(least.bytes)) {
            whole
        } else {
            least
        })
    }

    /// Gives a lane new frames.
    pub(super) fn add_frames(
        &mut self,
        device: &mut Device<S>,
        lane: u32,
        mut growth: Growth,
        preallocated: bool,
    ) -> Result<(), Refusal> {
        event!(device, "miss: {} bytes of frames", growth.bytes);
        if growth.bytes > device.allowed_in(growth.place) {
            return Err(Refusal::Limit);
        }
        let (mut outcome, mut added) = (self.open(device).map_err(Refusal::from), Vec::new());
        while outcome.is_ok() && growth.bytes > 0 {
            outcome = self.fill_vacancy(device, lane, growth, preallocated).map(|homes| {
                growth.bytes -= homes.size;
                growth.vacancy = growth.bytes;
                added.push(homes.offset..homes.end());
            });
        }
        if outcome.is_err() && !added.is_empty() && !preallocated && growth.place == Place::Device {
            // A partial growth cannot serve the request, and would leave the device full, so undo
            // it.
            let is_added = |idle: &Idle| added.iter().any(|homes| homes.contains(&idle.key));
            let frames = self.oldest_frames(u64::MAX, &is_added);
            self.evict_frames(device, &frames);
        }
        self.close_if_empty(device);
        outcome
    }

    /// Adds as much of a growth as one vacancy has room for, and returns the homes of that part.
    fn fill_vacancy(
        &mut self,
        device: &mut Device<S>,
        lane: u32,
        growth: Growth,
        preallocated: bool,
    ) -> Result<Hole, Refusal> {
        let site = self.range.lock().site(lane, growth.request, growth.vacancy, NO_REACH);
        let (site, id) = site.zip(self.addresses).ok_or(Refusal::Storage)?;
        let homes: Hole = site.addresses(growth.bytes, 1);
        let frames = device.acquire_frames(
            &self.spec,
            (homes.offset, homes.end()),
            growth.largest_frame,
            growth.place,
        )?;
        let keys: Vec<_> = frames.iter().map(|(_, key)| *key).collect();
        if let Err(error) = device.map(id, homes.offset, &keys) {
            keys.into_iter().for_each(|key| device.release_frame(key));
            return Err(error.into());
        }
        let (mut end, mut range) = (homes.offset, self.range.lock());
        let frame = |(size, key)| {
            end += size;
            Frame { home: end - size, size, key, freed_at: 0, marked: false, preallocated }
        };
        let frames: Vec<Frame> = frames.into_iter().map(frame).collect();
        for frame in frames.iter().filter(|_| growth.place != Place::Device) {
            range.add_host_frame(frame.home, frame.size);
        }
        range.note_frame_size(growth.largest_frame);
        range.fill(homes, lane, growth.request);
        drop(range);
        self.frames.insert(frames);
        self.admit(device, lane);
        Ok(homes)
    }

    /// Reserves the address range, halving its size until the storage accepts it. A pool that can
    /// fall back to plain pages does not accept a range so small that addresses could run out
    /// before memory does.
    fn open(&mut self, device: &mut Device<S>) -> Result<(), StorageError> {
        if self.addresses.is_some() {
            return Ok(());
        }
        let granule = self.spec.granule();
        let span = self.spec.span().next_multiple_of(granule);
        let mut size = WHOLE * span;
        let least = if self.spec.may_fall_back { 2 * HOMES * span } else { 32 * granule };
        let id = loop {
            match device.reserve_range(self.spec.kind, size) {
                Err(StorageError::OutOfMemory | StorageError::Failed(_)) if size / 2 >= least => {
                    size = (size / 2).next_multiple_of(granule)
                }
                // Report this as `Unsupported`, because freeing memory would not provide addresses.
                Err(StorageError::OutOfMemory) => return Err(NO_ADDRESSES),
                outcome => break outcome?,
            }
        };
        let homes = if self.spec.limits.can_spill() { HOMES_WITH_HOST_FRAMES } else { HOMES };
        let homes = (homes * span).min((size / 2).next_multiple_of(granule));
        self.addresses = Some(id);
        self.range.lock().open(homes);
        self.stitches.move_to(homes, size);
        Ok(())
    }
}
