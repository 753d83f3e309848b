//! The functions of CPython that the library calls.

use std::ffi::c_void;
use std::sync::OnceLock;

/// Pointers to CPython's functions, and the layout of a thread's state. The package supplies both.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Interpreter {
    /// `PyGILState_GetThisThreadState`, `PyEval_SaveThread` and `PyEval_RestoreThread`.
    this_thread: unsafe extern "C" fn() -> *const usize,
    release_lock: unsafe extern "C" fn() -> *mut c_void,
    take_lock: unsafe extern "C" fn(*mut c_void),
    /// The index of the word in a thread's state that points to its `contextvars.Context`.
    context_word: usize,
}

pub(crate) static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();

impl Interpreter {
    /// The address of the `contextvars.Context` that this thread runs in. Each asyncio task has its
    /// own. Reading the pointer does not need the GIL, since only this thread changes it.
    pub(super) fn context(&self) -> Option<usize> {
        // SAFETY: the package vouches for the function and the word, and a thread's state outlives its calls.
        unsafe {
            let state = (self.this_thread)();
            (!state.is_null()).then(|| state.add(self.context_word).read())
        }
    }

    /// Lets other Python threads run during `work`.
    ///
    /// # Safety
    ///
    /// This thread holds the interpreter's lock.
    pub(crate) unsafe fn unlocked(&self, work: impl FnOnce()) {
        // SAFETY: the caller's promise is the same.
        let state = unsafe { (self.release_lock)() };
        work();
        // SAFETY: the state is this thread's.
        unsafe { (self.take_lock)(state) };
    }
}
