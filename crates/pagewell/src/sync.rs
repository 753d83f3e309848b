//! The locks and atomics of the crate. Under `--cfg loom` they are loom's, so that the models
//! check the shipped code.
//!
//! [`ShortLock`] guards a few dozen instructions and is never held across a storage call.
//! [`LongLock`] may be, so with `std` it sleeps. Neither is poisoned by a panic.

pub(crate) use alloc::sync::{Arc, Weak};
pub(crate) use core::sync::atomic::Ordering;
#[cfg(not(loom))]
pub(crate) use core::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
#[cfg(loom)]
pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

#[cfg(feature = "std")]
mod sleeping {
    #[cfg(loom)]
    use loom::sync as imp;
    #[cfg(not(loom))]
    use std::sync as imp;

    pub(crate) type LongGuard<'a, T> = imp::MutexGuard<'a, T>;

    #[derive(Debug)]
    pub(crate) struct LongLock<T>(imp::Mutex<T>);

    impl<T> LongLock<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(imp::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> LongGuard<'_, T> {
            self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
        }

        pub(crate) fn try_lock(&self) -> Option<LongGuard<'_, T>> {
            match self.0.try_lock() {
                Err(std::sync::TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
                outcome => outcome.ok(),
            }
        }
    }
}
#[cfg(feature = "std")]
pub(crate) use sleeping::{LongGuard, LongLock};

#[cfg(not(feature = "std"))]
pub(crate) use self::{ShortGuard as LongGuard, ShortLock as LongLock};
#[cfg(loom)]
pub(crate) use sleeping::{LongGuard as ShortGuard, LongLock as ShortLock};

#[cfg(all(feature = "std", not(loom)))]
type Relax = spin::relax::Yield;
#[cfg(not(feature = "std"))]
type Relax = spin::relax::Spin;
#[cfg(not(loom))]
pub(crate) type ShortLock<T> = spin::mutex::SpinMutex<T, Relax>;
#[cfg(not(loom))]
pub(crate) type ShortGuard<'a, T> = spin::mutex::SpinMutexGuard<'a, T, Relax>;

/// Runs a user's code, and gives `None` if it panicked. Without `std` a panic cannot be caught.
pub(crate) fn contain<T>(call: impl FnOnce() -> T) -> Option<T> {
    #[cfg(feature = "std")]
    return std::panic::catch_unwind(core::panic::AssertUnwindSafe(call)).ok();
    #[cfg(not(feature = "std"))]
    Some(call())
}
