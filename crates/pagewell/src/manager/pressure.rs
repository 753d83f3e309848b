//! Keeps a reserve that is made inside a pressure callback from calling the callbacks recursively.

use alloc::vec::Vec;

/// Marks the thread, or without `std` the whole program, as being inside the pressure callbacks of
/// one manager. The callbacks of other managers can still run, for example when a callback moves
/// data into a second manager.
pub(super) struct InCallback(usize);

/// Calls `change` with the addresses of the managers whose callbacks are running.
#[cfg(feature = "std")]
fn with_running<T>(change: impl FnOnce(&mut Vec<usize>) -> T) -> Option<T> {
    std::thread_local!(static RUNNING: core::cell::RefCell<Vec<usize>> = const { core::cell::RefCell::new(Vec::new()) });
    RUNNING.try_with(|running| change(&mut running.borrow_mut())).ok()
}

#[cfg(not(feature = "std"))]
fn with_running<T>(change: impl FnOnce(&mut Vec<usize>) -> T) -> Option<T> {
    static RUNNING: crate::sync::ShortLock<Vec<usize>> = crate::sync::ShortLock::new(Vec::new());
    Some(change(&mut RUNNING.lock()))
}

impl InCallback {
    /// Returns `None` if the callbacks of `manager` are already running.
    pub(super) fn enter<T>(manager: &T) -> Option<Self> {
        let address = core::ptr::from_ref(manager).addr();
        let enter =
            |running: &mut Vec<usize>| (!running.contains(&address)).then(|| running.push(address));
        with_running(enter).flatten().map(|()| Self(address))
    }
}

impl Drop for InCallback {
    fn drop(&mut self) {
        with_running(|running| running.retain(|&address| address != self.0));
    }
}
