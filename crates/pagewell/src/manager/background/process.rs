//! Pauses all idle threads for a `fork`, and for good when the process ends.
//!
//! A lock that such a thread held at a `fork` would stay locked in the child. And at the end of the
//! process, the device's driver may be shut down while a thread is calling it.

use core::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use core::time::Duration;
use std::thread;

const NAP: Duration = Duration::from_millis(1);

/// The threads that are at work, and the forks and exits that keep any more from starting.
static WORKING: AtomicUsize = AtomicUsize::new(0);
static PAUSES: AtomicUsize = AtomicUsize::new(0);

/// While one lives, a `fork` and the end of the process wait.
pub(super) struct Working(());

impl Working {
    pub(super) fn begin() -> Self {
        loop {
            WORKING.fetch_add(1, SeqCst);
            let working = Self(());
            if PAUSES.load(SeqCst) == 0 {
                return working;
            }
            drop(working);
            thread::sleep(NAP);
        }
    }
}

impl Drop for Working {
    fn drop(&mut self) {
        WORKING.fetch_sub(1, SeqCst);
    }
}

#[cfg(any(unix, windows))]
pub(super) fn install_hooks() {
    use core::ffi::c_int;

    /// The longest wait. A thread may be in a callback that waits for the thread which forks.
    const MOST_NAPS: u32 = 2_000;

    extern "C" fn pause() {
        PAUSES.fetch_add(1, SeqCst);
        (0..MOST_NAPS).take_while(|_| WORKING.load(SeqCst) > 0).for_each(|_| thread::sleep(NAP));
    }
    #[cfg(unix)]
    extern "C" fn resume_in_parent() {
        PAUSES.fetch_sub(1, SeqCst);
    }
    #[cfg(unix)]
    extern "C" fn resume_in_child() {
        WORKING.store(0, SeqCst);
        PAUSES.store(0, SeqCst);
    }
    type Hook = extern "C" fn();
    unsafe extern "C" {
        safe fn atexit(function: Hook) -> c_int;
        #[cfg(unix)]
        safe fn pthread_atfork(before: Hook, in_parent: Hook, in_child: Hook) -> c_int;
    }

    static INSTALLED: std::sync::Once = std::sync::Once::new();
    INSTALLED.call_once(|| {
        atexit(pause);
        // Hooks that are installed later run earlier. The host storage's takes a lock that a thread
        // may need in order to finish its work, so `pause` must come first.
        #[cfg(all(target_os = "linux", target_pointer_width = "64"))]
        crate::storage::install_fork_hooks();
        #[cfg(unix)]
        pthread_atfork(pause, resume_in_parent, resume_in_child);
        #[cfg(target_os = "linux")]
        stay_loaded();
    });
}

#[cfg(not(any(unix, windows)))]
pub(super) fn install_hooks() {}

/// If this code is in a shared library, keeps `dlclose` from unloading it under the threads.
#[cfg(target_os = "linux")]
fn stay_loaded() {
    // SAFETY: the pointers are to a static and a local, and `RTLD_NOLOAD` loads and runs nothing.
    unsafe {
        let mut library: libc::Dl_info = core::mem::zeroed();
        if libc::dladdr((&raw const WORKING).cast(), &mut library) != 0 {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            libc::dlopen(library.dli_fname, flags);
        }
    }
}
