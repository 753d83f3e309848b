//! Keeps a dropped manager's shared state alive in a scope that outlives it, so that the scope's
//! memory is released when the scope ends.

use core::mem::ManuallyDrop;

use crate::storage::ComputeStorage;
use crate::stream::ManagerHooks;
use crate::sync::Arc;

/// A scope can end on any thread, but a storage need not be thread-safe. If this is dropped on a
/// thread that may not use the storage, the shared state is leaked.
pub(super) struct Survivor {
    manager: ManuallyDrop<Arc<dyn ManagerHooks>>,
    any_thread: bool,
    #[cfg(feature = "std")]
    thread: std::thread::ThreadId,
}

// SAFETY: only the drop touches the manager, and it first checks that this thread may.
unsafe impl Send for Survivor {}

impl Survivor {
    /// `manager` must be a manager over the storage type `S`.
    pub(super) fn new<S: ComputeStorage>(manager: Arc<dyn ManagerHooks>) -> Self {
        Self {
            manager: ManuallyDrop::new(manager),
            any_thread: S::thread_safe().is_some(),
            #[cfg(feature = "std")]
            thread: std::thread::current().id(),
        }
    }
}

impl Drop for Survivor {
    fn drop(&mut self) {
        #[cfg(feature = "std")]
        let same_thread = self.thread == std::thread::current().id();
        #[cfg(not(feature = "std"))]
        let same_thread = false;
        if self.any_thread || same_thread {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::take(&mut self.manager) }.service();
        }
    }
}
