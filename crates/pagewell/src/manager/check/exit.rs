//! The report at the end of the process, for the managers that are never dropped.

use crate::manager::shared::Shared;
use crate::storage::ComputeStorage;
use crate::sync::Arc;

/// Has the check mode report on a manager when the process ends, if the mode is on. The process can end
/// on any thread, so the storage must be thread-safe.
pub(in crate::manager) fn report_at_exit<S: ComputeStorage>(shared: &Arc<Shared<S>>) {
    if shared.checker.is_some() && S::thread_safe().is_some() {
        // SAFETY: the storage is thread-safe.
        #[cfg(any(unix, windows))]
        unsafe {
            hook::add(Arc::<Shared<S>>::downgrade(shared))
        };
    }
}

#[cfg(any(unix, windows))]
mod hook {
    use alloc::vec::Vec;
    use core::ffi::c_int;
    use core::time::Duration;
    use std::sync::{Mutex, OnceLock, PoisonError, mpsc};
    use std::{process, thread};

    use crate::stream::ManagerHooks;
    use crate::sync::Weak;

    /// The longest that the end of the process is held up. Another thread may never release a lock, and
    /// a stream may never finish.
    const PATIENCE: Duration = Duration::from_secs(10);

    struct Manager(Weak<dyn ManagerHooks>);

    // SAFETY: `add` gets only managers whose storage is thread-safe.
    unsafe impl Send for Manager {}

    static MANAGERS: Mutex<Vec<Manager>> = Mutex::new(Vec::new());
    /// The process that made the first of them. A forked child must not report on its copies.
    static OWNER: OnceLock<u32> = OnceLock::new();

    /// # Safety
    ///
    /// The manager's storage is thread-safe.
    pub(super) unsafe fn add(manager: Weak<dyn ManagerHooks>) {
        unsafe extern "C" {
            safe fn atexit(function: extern "C" fn()) -> c_int;
        }
        let mut managers = MANAGERS.lock().unwrap_or_else(PoisonError::into_inner);
        managers.retain(|Manager(manager)| manager.strong_count() > 0);
        managers.push(Manager(manager));
        OWNER.get_or_init(|| {
            atexit(report);
            process::id()
        });
    }

    /// The work runs on a new thread, because this one has already lost its thread-local values.
    extern "C" fn report() {
        if OWNER.get() != Some(&process::id()) {
            return;
        }
        let (done, ended) = mpsc::channel::<()>();
        let _ = thread::Builder::new().spawn(move || {
            let managers =
                core::mem::take(&mut *MANAGERS.lock().unwrap_or_else(PoisonError::into_inner));
            managers.iter().filter_map(|it| it.0.upgrade()).for_each(|it| it.check_at_exit());
            drop(done);
        });
        let _ = ended.recv_timeout(PATIENCE);
    }
}
