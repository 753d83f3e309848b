//! The record of one allocation, at an address that never changes, so that a handle is one pointer.
//!
//! The unsafe code here rests on three rules, which the rest of the manager
//! keeps:
//!
//! 1. A [`SlotRef`] is used only from [`Slots::take`] until [`Slots::give_back`].
//! 2. It is passed only to the `Slots` that made it, which is the one in [`SlotRef::lane`].
//! 3. A lane outlives its slots that are in use (see `LaneState::keep_alive`).

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::cell::Cell;
use core::cell::UnsafeCell;
use core::ptr::NonNull;

use super::Lane;
use crate::pool::Block;
use crate::storage::ComputeStorage;
use crate::sync::{AtomicU32, Ordering};

/// The slot is in use.
pub(crate) const TAKEN: u8 = 1;
/// No handle is left, though a binding may be.
pub(crate) const UNOWNED: u8 = 1 << 1;
/// No binding is left either: the block waits only for the device or a scope.
pub(crate) const RETURNED: u8 = 1 << 2;
/// The lane has `Ties` for the slot.
pub(crate) const TIED: u8 = 1 << 3;
/// The address was exported, so the block never moves.
pub(crate) const PINNED: u8 = 1 << 4;
/// Compaction is copying the block. Any use clears the flag, which cancels the move.
pub(crate) const MOVING: u8 = 1 << 5;

/// What only the holder of the lane's lock may touch.
#[derive(Clone, Copy, Debug)]
#[repr(C, packed(4))]
pub(crate) struct SlotData {
    pub(crate) block: Block,
    /// Bindings that are alive.
    pub(crate) holds: u32,
    pub(crate) label: u16,
    pub(crate) pool: u16,
    pub(crate) flags: u8,
    pub(crate) align_bits: u8,
}

const BLANK: SlotData =
    SlotData { block: Block::new(0, 0, 0), holds: 0, label: 0, pool: 0, flags: 0, align_bits: 0 };

/// One cache line, which is why `owners` lies where `data` would be padded.
#[repr(C, align(64))]
struct Slot<S: ComputeStorage> {
    lane: NonNull<Lane<S>>,
    /// While the slot is spare: the address of the next spare one.
    id: Cell<u64>,
    len: Cell<u64>,
    data: UnsafeCell<SlotData>,
    owners: AtomicU32,
}

pub(crate) struct SlotRef<S: ComputeStorage>(NonNull<Slot<S>>);

impl<S: ComputeStorage> Clone for SlotRef<S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S: ComputeStorage> Copy for SlotRef<S> {}

// SAFETY: `data` is behind the lane's lock, `owners` is atomic, and `id` and `len` are written only
// under that lock while no other thread can hold a handle to read them. The public types that hold a
// `SlotRef` add the storage's own bounds.
unsafe impl<S: ComputeStorage> Send for SlotRef<S> {}
// SAFETY: as above.
unsafe impl<S: ComputeStorage> Sync for SlotRef<S> {}

impl<S: ComputeStorage> SlotRef<S> {
    #[inline]
    fn slot(&self) -> &Slot<S> {
        // SAFETY: by rules 1 and 3 the slot exists; all that changes in it is in cells.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub(crate) fn lane(&self) -> &Lane<S> {
        // SAFETY: by rule 3.
        unsafe { self.slot().lane.as_ref() }
    }

    #[inline]
    pub(crate) fn id(self) -> u64 {
        self.slot().id.get()
    }

    #[inline]
    pub(crate) fn len(self) -> u64 {
        self.slot().len.get()
    }

    #[inline]
    pub(crate) fn add_owner(self) {
        // A count that gets this far was leaked, and stays here: the memory leaks with it.
        const STUCK: u32 = 3 << 30;
        if self.slot().owners.fetch_add(1, Ordering::Relaxed) >= 1 << 31 {
            self.slot().owners.store(STUCK, Ordering::Relaxed);
        }
    }

    #[inline]
    pub(crate) fn has_one_owner(self) -> bool {
        self.slot().owners.load(Ordering::Acquire) == 1
    }

    /// Returns true for the last owner, who cannot be racing with a clone and so need not count.
    #[inline]
    pub(crate) fn remove_owner(self) -> bool {
        self.has_one_owner() || self.slot().owners.fetch_sub(1, Ordering::AcqRel) == 1
    }
}

/// The slots of one lane.
pub(crate) struct Slots<S: ComputeStorage> {
    /// Each from `Box::leak`, and freed in `drop`.
    chunks: Vec<NonNull<[Slot<S>]>>,
    spare: *mut Slot<S>,
}

// SAFETY: `Slots` owns its chunks, which hold plain data and a pointer to the lane.
unsafe impl<S: ComputeStorage> Send for Slots<S> {}

impl<S: ComputeStorage> Slots<S> {
    pub(crate) fn new() -> Self {
        Self { chunks: Vec::new(), spare: core::ptr::null_mut() }
    }

    #[inline]
    pub(crate) fn has_spare(&self) -> bool {
        !self.spare.is_null()
    }

    /// Makes sure of a spare slot. `lane` is the lane that holds `self`.
    pub(crate) fn prepare(&mut self, lane: &Lane<S>) {
        if self.has_spare() {
            return;
        }
        let blank = |_| Slot {
            lane: lane.into(),
            id: Cell::new(0),
            len: Cell::new(0),
            owners: AtomicU32::new(0),
            data: UnsafeCell::new(BLANK),
        };
        let chunk: Box<[Slot<S>]> = (0..16usize << self.chunks.len().min(6)).map(blank).collect();
        let chunk = NonNull::from(Box::leak(chunk));
        self.chunks.push(chunk);
        Self::slots_of(chunk).rev().for_each(|slot| self.give_back(slot));
    }

    fn slots_of(chunk: NonNull<[Slot<S>]>) -> impl DoubleEndedIterator<Item = SlotRef<S>> {
        // SAFETY: `at` is within the chunk.
        (0..chunk.len()).map(move |at| SlotRef(unsafe { chunk.cast().add(at) }))
    }

    /// Takes the spare slot, which must exist, for one owner.
    #[inline]
    pub(crate) fn take(&mut self, id: u64, len: u64, data: SlotData) -> SlotRef<S> {
        let taken = SlotRef(NonNull::new(self.spare).expect("a slot is spare"));
        let slot = taken.slot();
        self.spare = core::ptr::with_exposed_provenance_mut(slot.id.replace(id) as usize);
        slot.len.set(len);
        slot.owners.store(1, Ordering::Relaxed);
        *self.data(taken) = data;
        taken
    }

    #[inline]
    pub(crate) fn give_back(&mut self, slot: SlotRef<S>) {
        self.data(slot).flags = 0;
        slot.slot().id.set(self.spare.expose_provenance() as u64);
        self.spare = slot.0.as_ptr();
    }

    #[inline]
    pub(crate) fn data(&mut self, slot: SlotRef<S>) -> &mut SlotData {
        // SAFETY: by rule 2 the slot is ours, and `&mut self` is the only way to its data.
        unsafe { &mut *slot.slot().data.get() }
    }

    /// Changes the length of a slot whose one handle the caller has borrowed mutably.
    pub(crate) fn set_len(&mut self, slot: SlotRef<S>, len: u64) {
        slot.slot().len.set(len);
    }

    /// The slots in use, in the order of their ids.
    pub(crate) fn taken(&mut self) -> Vec<(SlotRef<S>, SlotData)> {
        let all = self.chunks.clone().into_iter().flat_map(Self::slots_of);
        let mut taken: Vec<_> = all
            .map(|slot| (slot, *self.data(slot)))
            .filter(|(_, data)| data.flags & TAKEN != 0)
            .collect();
        taken.sort_unstable_by_key(|(slot, _)| slot.id());
        taken
    }
}

impl<S: ComputeStorage> Drop for Slots<S> {
    fn drop(&mut self) {
        for chunk in &self.chunks {
            // SAFETY: the chunk came from `Box::leak`, and by rule 3 no handle points into it.
            drop(unsafe { Box::from_raw(chunk.as_ptr()) });
        }
    }
}
