//! Tells the check mode which line of Python a call comes from.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::{Arc, Mutex, OnceLock};

use crate::sync::lock;

type Object = *mut c_void;

/// Pointers to CPython's functions, in the order of `_FUNCTIONS` in the package's `_check.py`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Frames {
    is_initialized: unsafe extern "C" fn() -> c_int,
    this_thread: unsafe extern "C" fn() -> *mut c_void,
    take_lock: unsafe extern "C" fn() -> c_int,
    release_lock: unsafe extern "C" fn(c_int),
    fetch_error: unsafe extern "C" fn(*mut Object, *mut Object, *mut Object),
    restore_error: unsafe extern "C" fn(Object, Object, Object),
    frame_of_thread: unsafe extern "C" fn(*mut c_void) -> Object,
    caller_of: unsafe extern "C" fn(Object) -> Object,
    code_of: unsafe extern "C" fn(Object) -> Object,
    line_of: unsafe extern "C" fn(Object) -> c_int,
    attribute: unsafe extern "C" fn(Object, *const c_char) -> Object,
    text_of: unsafe extern "C" fn(Object) -> *const c_char,
    keep: unsafe extern "C" fn(Object),
    release: unsafe extern "C" fn(Object),
}

/// The functions, and the folder of our own package.
static PYTHON: OnceLock<(Frames, String)> = OnceLock::new();

/// What is known of a code object.
struct Function {
    file: String,
    name: String,
    is_ours: bool,
    is_users: bool,
}

/// By the address of the code object, which is kept alive for good. Asking Python again for every
/// frame of every call would take longer than a small operation does.
static FUNCTIONS: Mutex<BTreeMap<usize, Arc<Function>>> = Mutex::new(BTreeMap::new());
/// A program that compiles new code without end must not fill the memory with it.
const MOST_FUNCTIONS: usize = 1 << 16;

pub(crate) fn introduce(frames: Frames, package: &str) {
    let _ = PYTHON.set((frames, package.into()));
    pagewell::check::locate_with(locate);
}

fn is_library(file: &str) -> bool {
    ["site-packages", "dist-packages"].iter().any(|folder| file.contains(folder))
}

impl Frames {
    /// # Safety
    ///
    /// This thread holds the interpreter's lock, and `code` is a code object.
    unsafe fn text(&self, code: Object, name: &CStr) -> String {
        // SAFETY: the caller's promise is the same, and the text is copied before its object goes.
        unsafe {
            let object = (self.attribute)(code, name.as_ptr());
            let text = if object.is_null() { ptr::null() } else { (self.text_of)(object) };
            let copy =
                (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned());
            (self.release)(object);
            copy.unwrap_or_else(|| "?".into())
        }
    }

    /// # Safety
    ///
    /// As for `text`.
    unsafe fn function(&self, code: Object, package: &str) -> Arc<Function> {
        if let Some(known) = lock(&FUNCTIONS).get(&code.addr()) {
            return known.clone();
        }
        // SAFETY: the caller's promise is the same.
        let [file, name] = [c"co_filename", c"co_name"].map(|it| unsafe { self.text(code, it) });
        let is_ours = file.starts_with(package);
        let is_users = !is_ours && !is_library(&file);
        let function = Arc::new(Function { file, name, is_ours, is_users });
        let mut known = lock(&FUNCTIONS);
        if known.len() < MOST_FUNCTIONS && known.insert(code.addr(), function.clone()).is_none() {
            // SAFETY: as above.
            unsafe { (self.keep)(code) };
        }
        function
    }

    /// The innermost call outside our package and, if that is in a library, the innermost of the user's.
    ///
    /// # Safety
    ///
    /// This thread holds the interpreter's lock, and `thread` is its state.
    unsafe fn lines(&self, thread: *mut c_void, package: &str) -> Vec<String> {
        let mut lines = Vec::new();
        // SAFETY: the caller's promise is the same, and each new reference is released once.
        unsafe {
            let mut frame = (self.frame_of_thread)(thread);
            while !frame.is_null() {
                let code = (self.code_of)(frame);
                let Function { ref file, ref name, is_ours, is_users } =
                    *self.function(code, package);
                if is_users || !is_ours && lines.is_empty() {
                    lines.push(format!("{file}:{}, in {name}", (self.line_of)(frame)));
                }
                let caller = if is_users { ptr::null_mut() } else { (self.caller_of)(frame) };
                (self.release)(code);
                (self.release)(std::mem::replace(&mut frame, caller));
            }
        }
        lines
    }
}

/// Like PyTorch's own record of allocations, it takes the interpreter's lock, which an operation has
/// usually given up. An exception that is on its way is kept.
fn locate() -> Option<String> {
    let (python, package) = PYTHON.get()?;
    // SAFETY: the package vouches for the functions, and the lock is held where they need it.
    unsafe {
        if (python.is_initialized)() == 0 {
            return Some("the end of the interpreter".into());
        }
        let thread = ptr::NonNull::new((python.this_thread)())?.as_ptr();
        let (lock, [mut kind, mut value, mut trace]) = ((python.take_lock)(), [ptr::null_mut(); 3]);
        (python.fetch_error)(&mut kind, &mut value, &mut trace);
        let lines = python.lines(thread, package);
        (python.restore_error)(kind, value, trace);
        (python.release_lock)(lock);
        let nowhere = "a thread that runs no Python code, such as that of a backward pass";
        Some(if lines.is_empty() { nowhere.into() } else { lines.join("\n") })
    }
}
