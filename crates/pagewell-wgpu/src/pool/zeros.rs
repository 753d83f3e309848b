//! Zeroes a buffer just before its first use, as wgpu does.
//!
//! Putting it off saves a submit for each buffer, and a buffer that is first written whole is never
//! zeroed at all. The zeroing cannot be recorded in the first encoder that uses the buffer, because
//! another encoder may be submitted before that one.

use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use pagewell::Error;

use crate::binding::WgpuBinding;
use crate::lock::lock;
use crate::storage::device::{IN_BROWSER, WgpuStorage};

const OWED: u8 = 0;
/// A thread is submitting the zeroing, or a write in its place.
const CLAIMED: u8 = 1;
const PAID: u8 = 2;

/// Whether an allocation still has to be zeroed. Clones share the answer.
#[derive(Clone, Debug, Default)]
pub(super) struct Debt(Arc<AtomicU8>);

impl Debt {
    pub(super) fn is_paid(&self) -> bool {
        self.0.load(Ordering::Acquire) == PAID
    }

    /// Ends a claim.
    fn settle(&self, is_paid: bool) {
        self.0.store(if is_paid { PAID } else { OWED }, Ordering::Release);
    }

    fn advance(&self, from: u8, to: u8) -> bool {
        self.0.compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }
}

/// An allocation that may still have to be zeroed. Its user keeps the memory in place.
#[derive(Debug)]
pub(super) struct Unzeroed {
    pub(super) debt: Debt,
    pub(super) place: WgpuBinding,
}

/// Lets one thread at a time zero buffers. Without that, a second thread could submit a kernel
/// ahead of the zeroing that the first has claimed, and the kernel's results would be wiped.
#[derive(Debug, Default)]
pub(super) struct Zeroer {
    turn: Mutex<()>,
    holder: Mutex<Option<ThreadId>>,
}

struct EndTurn<'a>(&'a Zeroer);

impl Drop for EndTurn<'_> {
    fn drop(&mut self) {
        *lock(&self.0.holder) = None;
    }
}

impl Zeroer {
    /// A submit may run the caller's callbacks, and they may use the pool. The zeroing is in the
    /// queue by then, so the thread that has the turn goes straight on.
    fn in_turn<T>(&self, work: impl FnOnce() -> T) -> T {
        let me = Some(thread::current().id());
        if *lock(&self.holder) == me {
            return work();
        }
        let _turn = lock(&self.turn);
        *lock(&self.holder) = me;
        let _end = EndTurn(self);
        work()
    }

    /// Returns once the zeroing of all of `buffers` has been submitted.
    pub(super) fn zero(&self, storage: &WgpuStorage, buffers: &[Unzeroed]) -> Result<(), Error> {
        if buffers.iter().all(|buffer| buffer.debt.is_paid()) {
            return Ok(());
        }
        self.in_turn(|| {
            let claimed: Vec<_> =
                buffers.iter().filter(|buffer| buffer.debt.advance(OWED, CLAIMED)).collect();
            // In a browser a buffer may have failed unnoticed, and would cancel a whole submit.
            let together = if IN_BROWSER { 1 } else { claimed.len().max(1) };
            let outcome = claimed.chunks(together).try_for_each(|buffers| {
                storage
                    .submit(|encoder| buffers.iter().try_for_each(|it| it.place.clear(encoder)))?
            });
            claimed.iter().for_each(|buffer| buffer.debt.settle(outcome.is_ok()));
            outcome
        })
    }

    /// Runs `write`, which covers a whole allocation, in place of its zeroing.
    pub(super) fn overwrite(
        &self,
        debt: &Debt,
        write: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        if debt.is_paid() {
            return write();
        }
        self.in_turn(|| {
            let is_claimed = debt.advance(OWED, CLAIMED);
            let outcome = write();
            if is_claimed {
                debt.settle(outcome.is_ok());
            }
            outcome
        })
    }
}
