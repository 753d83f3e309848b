//! The record of one allocation, at an address that never changes, so that a handle is one pointer.
//!
//! Only two types point to a slot, [`Allocation`] and [`Hold`], and each counts as a *claim* on it.
//! A slot is freed only when its last claim is dropped, so no code outside this file can reach a
//! freed slot. A lane outlives the claims on its slots: see `LaneState::close`.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::cell::{Cell, UnsafeCell};
use core::ops::Deref;
use core::ptr::NonNull;

use super::hooks::AfterDrop;
use super::lane::Lane;
use super::state::LaneState;
use crate::pool::Block;
use crate::sync::{AtomicU32, Ordering};

/// The units of `Slot::claims`. All the owners of a slot together add `OWNED`, and each hold adds
/// `HOLD`.
const OWNED: u32 = 1;
const HOLD: u32 = 2;

/// The lane has `Users` for the slot.
pub(super) const HAS_USERS: u8 = 1;
/// The address was exported, so the block never moves.
pub(super) const PINNED: u8 = 1 << 1;
/// Compaction is copying the block. Any use clears the flag, which cancels the move.
pub(super) const MOVING: u8 = 1 << 2;
/// The allocation covers a whole page, and was not placed by a pool.
pub(super) const WHOLE: u8 = 1 << 3;
/// The block has margins, so the allocation starts after the one in front.
pub(super) const MARGINS: u8 = 1 << 4;
/// The check mode watches the block, and is the only one that may free it.
pub(super) const CHECKED: u8 = 1 << 5;
/// The block counts towards `Holds::withheld`.
pub(super) const WITHHELD: u8 = 1 << 6;
/// Despite `MARGINS`, the allocation starts where its page does.
pub(super) const AT_START: u8 = 1 << 7;

/// What the lane knows of an allocation.
#[derive(Clone, Copy, Debug)]
pub(super) struct Record {
    pub(super) block: Block,
    pub(super) label: u16,
    pub(super) pool: u16,
    pub(super) flags: u8,
    pub(super) align_bits: u8,
}

/// One cache line. Only the holder of the lane's lock may touch `record` and `claims`.
#[repr(C, align(64))]
pub(crate) struct Slot<R> {
    lane: NonNull<Lane<R>>,
    /// The allocation's id. In a spare slot it holds the address of the next spare slot instead.
    id: Cell<u64>,
    len: Cell<u64>,
    record: UnsafeCell<Record>,
    /// Zero while the slot is spare.
    claims: Cell<u32>,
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
        // SAFETY: `record` and `claims` are behind the lane's lock, `owners` is atomic, and `id` and
        // `len` change only while no other thread has a claim.
        // The public types that hold a claim add the storage's bounds.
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
        // Only leaked handles can raise the count this far. Pin it there, so that it cannot
        // overflow; the memory is then leaked too.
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
        // A sole owner cannot race with a clone, so it skips the atomic decrement.
        if self.is_unique() || self.owners.fetch_sub(1, Ordering::AcqRel) == 1 {
            // SAFETY: the last owner's claim ends here, once.
            unsafe { end_claim(self.0, OWNED) };
        }
    }
}

impl<R> Drop for Hold<R> {
    fn drop(&mut self) {
        // SAFETY: this hold ends here, once.
        unsafe { end_claim(self.0, HOLD) };
    }
}

/// Ends a claim and, if it was the last, gives the slot back.
///
/// # Safety
///
/// The caller has that claim on `slot`, and does not use it again.
#[inline(always)]
unsafe fn end_claim<R>(slot: NonNull<Slot<R>>, claim: u32) {
    let after: Option<AfterDrop> = {
        // SAFETY: the claim keeps the slot and its lane until the lock is taken. From then on
        // `after` keeps the lane, if nothing else does.
        let claimed = unsafe { slot.as_ref() };
        let mut state = claimed.lane().lock();
        claimed.claims.set(claimed.claims.get() - claim);
        if claimed.claims.get() != 0 {
            return;
        }
        let (id, len) = (claimed.id(), claimed.len());
        state.slots.push_spare(slot);
        // SAFETY: the lane is locked, and `unclaimed` takes no slot, so nothing writes the record.
        LaneState::unclaimed(&mut state, id, len, unsafe { &*claimed.record.get() })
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
            record: UnsafeCell::new(record),
            claims: Cell::new(0),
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

    /// The record of the slot that `take` will give, if one is spare.
    #[inline(always)]
    pub(super) fn next_record(&mut self) -> Option<&mut Record> {
        // SAFETY: a spare slot is ours, and `&mut self` is the only way to its record.
        unsafe { Some(&mut *self.spare.as_ref()?.record.get()) }
    }

    /// Takes the spare slot, whose record has been filled in, for one owner.
    #[inline(always)]
    pub(super) fn take(&mut self, id: u64, len: u64) -> Allocation<R> {
        let taken = Allocation(NonNull::new(self.spare).expect("a slot is spare"));
        self.spare = core::ptr::with_exposed_provenance_mut(taken.id.replace(id) as usize);
        taken.len.set(len);
        taken.owners.store(1, Ordering::Relaxed);
        taken.claims.set(OWNED);
        taken
    }

    /// Checks that `slot` belongs to this lane, and so is guarded by its lock, and returns it.
    #[inline]
    fn own<'a>(&self, slot: &'a Slot<R>) -> &'a Slot<R> {
        assert!(core::ptr::eq(slot.lane.as_ptr(), self.lane), "the slot is of this lane");
        slot
    }

    #[inline]
    pub(super) fn record(&mut self, slot: &Slot<R>) -> &mut Record {
        // SAFETY: the slot is ours, and `&mut self` is the only way to its record.
        unsafe { &mut *self.own(slot).record.get() }
    }

    pub(super) fn is_held(&self, slot: &Slot<R>) -> bool {
        self.own(slot).claims.get() >= HOLD
    }

    pub(super) fn hold(&self, slot: &Slot<R>) -> Hold<R> {
        let claims = self.own(slot).claims.get().checked_add(HOLD);
        slot.claims.set(claims.expect("fewer than 2^31 bindings of one allocation are alive"));
        Hold(slot.into())
    }

    /// Changes the length of an allocation that has one owner. Holds read the length only under the
    /// lane's lock, so they cannot race with this.
    pub(super) fn set_len(&mut self, allocation: &mut Allocation<R>, len: u64) {
        assert!(allocation.is_unique(), "no other owner can be reading the length");
        self.own(allocation).len.set(len);
    }

    fn get(&self, chunk: usize, at: usize) -> Option<&Slot<R>> {
        // SAFETY: the chunk lives as long as `self`, and what changes in it is in cells.
        unsafe { self.chunks.get(chunk)?.as_ref() }.get(at).filter(|slot| slot.claims.get() != 0)
    }

    /// The slots in use, in the order of their ids.
    pub(super) fn list(&self) -> Vec<Listed> {
        let places = |chunk: usize| (0..self.chunks[chunk].len()).map(move |at| (chunk, at));
        let listed = |(chunk, at)| {
            let slot = self.get(chunk, at)?;
            // SAFETY: `&self` keeps out every writer.
            let record = unsafe { *slot.record.get() };
            let (id, len, only_owned) = (slot.id(), slot.len(), slot.claims.get() == OWNED);
            Some(Listed { id, len, record, only_owned, chunk, at })
        };
        let mut all: Vec<_> = (0..self.chunks.len()).flat_map(places).filter_map(listed).collect();
        all.sort_unstable_by_key(|listed| listed.id);
        all
    }

    /// Calls `visit` with the length and the record of each slot in use. It is far cheaper than `list`.
    pub(super) fn visit(&self, mut visit: impl FnMut(u64, &Record)) {
        for chunk in 0..self.chunks.len() {
            for slot in (0..self.chunks[chunk].len()).filter_map(|at| self.get(chunk, at)) {
                // SAFETY: `&self` keeps out every writer.
                visit(slot.len(), unsafe { &*slot.record.get() });
            }
        }
    }

    /// Holds an allocation that was listed, if it is still live.
    pub(super) fn hold_listed(&self, listed: &Listed) -> Option<Hold<R>> {
        let slot = self.get(listed.chunk, listed.at).filter(|slot| slot.id() == listed.id);
        slot.map(|slot| self.hold(slot))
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
