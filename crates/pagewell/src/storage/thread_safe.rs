//! Lets generic code learn that a storage can be used from any thread.

use core::fmt;
use core::marker::PhantomData;

use super::ComputeStorage;

/// Proof that a storage and all its types are `Send` and `Sync`: see [`ComputeStorage::thread_safe`].
pub struct ThreadSafe<S>(PhantomData<fn(S) -> S>);

impl<S> ThreadSafe<S>
where
    S: ComputeStorage + Send + Sync,
    S::Page: Send + Sync,
    S::Resource: Send + Sync,
    S::Stream: Send + Sync,
    S::Fence: Send + Sync,
{
    /// Makes the proof. This compiles only for a storage that is thread-safe.
    #[expect(clippy::new_without_default, reason = "a proof has no default value")]
    pub const fn new() -> Self {
        Self(PhantomData)
    }
}

impl<S> ThreadSafe<S> {
    /// The proof for a generic storage that wraps this one.
    ///
    /// # Safety
    ///
    /// `W` and all its types are `Send` and `Sync` whenever those of `S` are.
    pub const unsafe fn for_wrapper<W>(self) -> ThreadSafe<W> {
        ThreadSafe(PhantomData)
    }
}

impl<S> fmt::Debug for ThreadSafe<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ThreadSafe")
    }
}
