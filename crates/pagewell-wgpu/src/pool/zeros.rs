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
use crate::storage::device::WgpuStorage;

const OWED: u8 = 0;
/// A thread is submitting the zeroing.
const CLAIMED: u8 = 1;
const PAID: u8 = 2;

/// Whether an allocation still has to be zeroed. Clones share the answer.
#[derive(Clone, Debug, Default)]
pub(super) struct Debt(Arc<AtomicU8>);

impl Debt {
    pub(super) fn is_paid(&self) -> bool {
        self.0.load(Ordering::Acquire) == PAID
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
            if claimed.is_empty() {
                return Ok(());
            }
            let outcome = storage
                .submit(|encoder| claimed.iter().try_for_each(|it| it.place.clear(encoder)))
                .unwrap_or_else(|error| Err(error.into()));
            let state = if outcome.is_ok() { PAID } else { OWED };
            claimed.iter().for_each(|buffer| _ = buffer.debt.advance(CLAIMED, state));
            outcome
        })
    }

    /// Cancels the zeroing of an allocation that is about to be written whole.
    pub(super) fn forgive(&self, debt: &Debt) {
        if !debt.is_paid() && !debt.advance(OWED, PAID) {
            // Another thread is submitting the zeroing, and the write has to come after that.
            self.in_turn(|| debt.advance(OWED, PAID));
        }
    }
}
