//! The record of one allocation, at an address that never changes, so that a handle is one pointer.
//!
//! Only two types point to a slot, [`Allocation`] and [`Hold`], and each counts as a claim on it.
//! The drop of the last claim is the one way in which a slot is given back, so no code outside this
//! file can reach a slot after its free. A lane outlives its claims: see `LaneState::close`.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::cell::{Cell, UnsafeCell};
use core::ops::Deref;
use core::ptr::NonNull;

use super::lane::{AfterDrop, Lane, LaneState};
use crate::pool::Block;
use crate::sync::{AtomicU32, Ordering};

/// The slot is in use.
const TAKEN: u8 = 1;
/// No `Allocation` is left, though a `Hold` may be.
const UNOWNED: u8 = 1 << 1;
/// The lane has `Users` for the slot.
pub(super) const HAS_USERS: u8 = 1 << 2;
/// The address was exported, so the block never moves.
pub(super) const PINNED: u8 = 1 << 3;
/// Compaction is copying the block. Any use clears the flag, which cancels the move.
pub(super) const MOVING: u8 = 1 << 4;

/// What the lane knows of an allocation.
#[derive(Clone, Copy, Debug)]
#[repr(C, packed(2))]
pub(super) struct Record {
    pub(super) block: Block,
    pub(super) label: u16,
    pub(super) pool: u16,
    /// The flags above that are not private.
    pub(super) flags: u8,
    pub(super) align_bits: u8,
}

/// What only the holder of the lane's lock may touch.
#[repr(C, packed(4))]
struct Guarded {
    holds: u32,
    record: Record,
    /// `TAKEN` and `UNOWNED`.
    claims: u8,
}

/// One cache line.
#[repr(C, align(64))]
pub(crate) struct Slot<R> {
    lane: NonNull<Lane<R>>,
    /// While the slot is spare: the address of the next spare one.
    id: Cell<u64>,
    len: Cell<u64>,
    guarded: UnsafeCell<Guarded>,
    owners: AtomicU32,
}

impl<R> Slot<R> {
    #[inline]
    pub(crate) fn lane(&self) -> &Lane<R> {
        // SAFETY: `self` is borrowed from a claim, which the lane outlives.
        unsafe { self.lane.as_ref() }
    }

    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.id.get()
    }

    #[inline]
    pub(crate) fn len(&self) -> u64 {
        self.len.get()
    }
}

/// A share in the ownership of a slot. It must not be dropped while its lane is locked.
pub(crate) struct Allocation<R>(NonNull<Slot<R>>);

/// Keeps a slot's memory alive and in place. It must not be dropped while its lane is locked.
pub(crate) struct Hold<R>(NonNull<Slot<R>>);

macro_rules! claim {
    ($name:ident) => {
        // SAFETY: `guarded` is behind the lane's lock, `owners` is atomic, and `id` and `len` are
        // written only under that lock. The public types that hold a claim add the storage's bounds.
        unsafe impl<R> Send for $name<R> {}
        // SAFETY: as above.
        unsafe impl<R> Sync for $name<R> {}

        impl<R> Deref for $name<R> {
            type Target = Slot<R>;

            #[inline]
            fn deref(&self) -> &Slot<R> {
                // SAFETY: a slot exists while it is claimed; all that changes in it is in cells.
                unsafe { self.0.as_ref() }
            }
        }
    };
}
claim!(Allocation);
claim!(Hold);

impl<R> Allocation<R> {
    #[inline]
    pub(crate) fn is_unique(&self) -> bool {
        self.owners.load(Ordering::Acquire) == 1
    }
}

impl<R> Clone for Allocation<R> {
    #[inline]
    fn clone(&self) -> Self {
        // A count that gets this far was leaked, and stays here: the memory leaks with it.
        const STUCK: u32 = 3 << 30;
        if self.owners.fetch_add(1, Ordering::Relaxed) >= 1 << 31 {
            self.owners.store(STUCK, Ordering::Relaxed);
        }
        Self(self.0)
    }
}

impl<R> Drop for Allocation<R> {
    #[inline]
    fn drop(&mut self) {
        // The last owner cannot be racing with a clone, and so need not count.
        if self.is_unique() || self.owners.fetch_sub(1, Ordering::AcqRel) == 1 {
            // SAFETY: the last owner's claim ends here, once.
            unsafe { end_claim(self.0, |guarded| guarded.claims |= UNOWNED) };
        }
    }
}

impl<R> Drop for Hold<R> {
    fn drop(&mut self) {
        // SAFETY: this hold ends here, once.
        unsafe { end_claim(self.0, |guarded| guarded.holds -= 1) };
    }
}

/// Counts a claim out with `uncount` and, if it was the last, gives the slot back.
///
/// # Safety
///
/// The caller has that claim on `slot`, and does not use it again.
#[inline(always)]
unsafe fn end_claim<R>(slot: NonNull<Slot<R>>, uncount: impl FnOnce(&mut Guarded)) {
    let after: Option<AfterDrop> = {
        // SAFETY: the claim keeps the slot and its lane until the lock is taken. From then on
        // `after` keeps the lane, if nothing else does.
        let claimed = unsafe { slot.as_ref() };
        let mut state = claimed.lane().lock();
        // SAFETY: the slot's lane is locked.
        let guarded = unsafe { &mut *claimed.guarded.get() };
        uncount(guarded);
        if guarded.holds != 0 || guarded.claims & UNOWNED == 0 {
            return;
        }
        guarded.claims = 0;
        let (id, len, record) = (claimed.id(), claimed.len(), guarded.record);
        state.slots.push_spare(slot);
        LaneState::unclaimed(&mut state, id, len, record)
    };
    if let Some(after) = after {
        after.run();
    }
}

/// A live allocation, as it was when it was listed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Listed {
    pub(super) id: u64,
    pub(super) len: u64,
    pub(super) record: Record,
    /// It has an owner and no hold.
    pub(super) only_owned: bool,
    chunk: usize,
    at: usize,
}

/// The slots of one lane.
pub(super) struct Slots<R> {
    /// Each from `Box::leak`, and freed in `drop`.
    chunks: Vec<NonNull<[Slot<R>]>>,
    spare: *mut Slot<R>,
    /// The lane that holds `self`, once there is a slot.
    lane: *const Lane<R>,
}

// SAFETY: `Slots` owns its chunks, which hold plain data and a pointer to the lane.
unsafe impl<R> Send for Slots<R> {}

impl<R> Slots<R> {
    pub(super) fn new() -> Self {
        Self { chunks: Vec::new(), spare: core::ptr::null_mut(), lane: core::ptr::null() }
    }

    #[inline]
    pub(super) fn has_spare(&self) -> bool {
        !self.spare.is_null()
    }

    /// Makes sure of a spare slot.
    ///
    /// # Safety
    ///
    /// `lane` holds `self`, and never moves.
    pub(super) unsafe fn prepare(&mut self, lane: &Lane<R>) {
        if self.has_spare() {
            return;
        }
        self.lane = lane;
        let record =
            Record { block: Block::new(0, 0, 0), label: 0, pool: 0, flags: 0, align_bits: 0 };
        let blank = |_| Slot {
            lane: lane.into(),
            id: Cell::new(0),
            len: Cell::new(0),
            owners: AtomicU32::new(0),
            guarded: UnsafeCell::new(Guarded { holds: 0, record, claims: 0 }),
        };
        let chunk: Box<[Slot<R>]> = (0..16usize << self.chunks.len().min(6)).map(blank).collect();
        let chunk = NonNull::from(Box::leak(chunk));
        self.chunks.push(chunk);
        // SAFETY: `at` is within the chunk.
        (0..chunk.len()).rev().for_each(|at| self.push_spare(unsafe { chunk.cast().add(at) }));
    }

    #[inline]
    fn push_spare(&mut self, slot: NonNull<Slot<R>>) {
        // SAFETY: callers pass a slot of ours that has no claim.
        unsafe { slot.as_ref() }.id.set(self.spare.expose_provenance() as u64);
        self.spare = slot.as_ptr();
    }

    /// Takes the spare slot, which must exist, for one owner.
    #[inline]
    pub(super) fn take(&mut self, id: u64, len: u64, record: Record) -> Allocation<R> {
        let taken = Allocation(NonNull::new(self.spare).expect("a slot is spare"));
        self.spare = core::ptr::with_exposed_provenance_mut(taken.id.replace(id) as usize);
        taken.len.set(len);
        taken.owners.store(1, Ordering::Relaxed);
        // SAFETY: the slot is ours, and `&mut self` is the only way to what it guards.
        unsafe { *taken.guarded.get() = Guarded { holds: 0, record, claims: TAKEN } };
        taken
    }

    #[inline]
    fn guarded(&mut self, slot: &Slot<R>) -> &mut Guarded {
        assert!(core::ptr::eq(slot.lane.as_ptr(), self.lane), "the slot is of this lane");
        // SAFETY: the slot is ours, and `&mut self` is the only way to what it guards.
        unsafe { &mut *slot.guarded.get() }
    }

    #[inline]
    pub(super) fn record(&mut self, slot: &Slot<R>) -> &mut Record {
        &mut self.guarded(slot).record
    }

    pub(super) fn is_held(&mut self, slot: &Slot<R>) -> bool {
        self.guarded(slot).holds > 0
    }

    pub(super) fn hold(&mut self, slot: &Slot<R>) -> Hold<R> {
        let guarded = self.guarded(slot);
        let holds = guarded.holds.checked_add(1);
        guarded.holds = holds.expect("fewer than 2^32 bindings of one allocation are alive");
        Hold(slot.into())
    }

    /// Changes the length of an allocation. With one owner, only the lane could be reading it.
    pub(super) fn set_len(&mut self, allocation: &mut Allocation<R>, len: u64) {
        assert!(self.guarded(allocation).claims == TAKEN && allocation.is_unique());
        allocation.len.set(len);
    }

    fn get(&self, chunk: usize, at: usize) -> Option<(&Slot<R>, &Guarded)> {
        // SAFETY: the chunk lives as long as `self`, and what changes in it is in cells.
        let slot = unsafe { self.chunks.get(chunk)?.as_ref() }.get(at)?;
        // SAFETY: `&self` keeps out every writer.
        let guarded = unsafe { &*slot.guarded.get() };
        (guarded.claims & TAKEN != 0).then_some((slot, guarded))
    }

    /// The slots in use, in the order of their ids.
    pub(super) fn list(&self) -> Vec<Listed> {
        let places = |chunk: usize| (0..self.chunks[chunk].len()).map(move |at| (chunk, at));
        let listed = |(chunk, at)| {
            let (slot, guarded) = self.get(chunk, at)?;
            let only_owned = guarded.holds == 0 && guarded.claims == TAKEN;
            let (id, len, record) = (slot.id(), slot.len(), guarded.record);
            Some(Listed { id, len, record, only_owned, chunk, at })
        };
        let mut all: Vec<_> = (0..self.chunks.len()).flat_map(places).filter_map(listed).collect();
        all.sort_unstable_by_key(|listed| listed.id);
        all
    }

    /// Holds an allocation that was listed, if it is still live.
    pub(super) fn hold_listed(&mut self, listed: &Listed) -> Option<Hold<R>> {
        let slot = self.get(listed.chunk, listed.at).filter(|(slot, _)| slot.id() == listed.id);
        let slot = NonNull::from(slot?.0);
        // SAFETY: the slot is in use, and stays so while `self` is borrowed.
        Some(self.hold(unsafe { slot.as_ref() }))
    }
}

impl<R> Drop for Slots<R> {
    fn drop(&mut self) {
        for chunk in &self.chunks {
            // SAFETY: the chunk came from `Box::leak`, and no claim outlives the lane.
            drop(unsafe { Box::from_raw(chunk.as_ptr()) });
        }
    }
}
