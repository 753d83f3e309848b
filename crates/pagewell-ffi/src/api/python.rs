//! The functions that only the Python package calls. The package ships with this library, so they
//! are in no public header.
//!
//! None of them calls back into Python, where an exception from a signal's handler would be lost.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::slice;
use std::sync::Mutex;

use pagewell::MemoryConfiguration;
use pagewell_cuda::raw::RawPool;

use super::arguments::{store, text, with};
use super::inspect::cap;
use crate::failure::{Failure, PAGEWELL_INVALID_CONFIG, Status, barrier};
use crate::manager::{LimitOf, Manager, with_memory};
use crate::python::{INTERPRETER, Interpreter, labels, lines};
use crate::sync::lock;

#[unsafe(no_mangle)]
unsafe extern "C" fn pagewell_internal_introduce_python(interpreter: &Interpreter) -> Status {
    barrier(|| Ok(_ = INTERPRETER.set(*interpreter)))
}

/// Lets the check mode name lines of Python. `package` is the folder whose lines it skips.
#[unsafe(no_mangle)]
unsafe extern "C" fn pagewell_internal_introduce_frames(
    frames: &lines::Frames,
    package: *const c_char,
) -> Status {
    // SAFETY: see the module; the package never passes null.
    let package = unsafe { CStr::from_ptr(package) }.to_string_lossy();
    barrier(|| {
        lines::introduce(*frames, &package);
        Ok(())
    })
}

/// How the package gives a configuration.
#[repr(u32)]
#[expect(dead_code, reason = "the package names them by number")]
enum ConfigForm {
    Toml,
    Json,
    Path,
}

/// Configures the shared pools. The `install` of both PyTorch and CuPy may call it, so a later call
/// is accepted if it repeats the settings of the first.
/// It stores the settings as TOML, for `pagewell_free_text`.
#[unsafe(no_mangle)]
unsafe extern "C" fn pagewell_internal_configure(
    form: ConfigForm,
    config: *const c_char,
    out: &mut *mut c_char,
) -> Status {
    static APPLIED: Mutex<Option<String>> = Mutex::new(None);
    barrier(|| {
        // SAFETY: see the module; the package never passes null.
        let (bytes, text) = unsafe {
            (CStr::from_ptr(config).to_bytes(), text(config).map(Option::unwrap_or_default))
        };
        let config = match form {
            ConfigForm::Toml => MemoryConfiguration::from_toml(text?)?,
            ConfigForm::Json => serde_json::from_str(text?)
                .map_err(|error| Failure(PAGEWELL_INVALID_CONFIG, error.to_string()))?,
            // SAFETY: the package has encoded the path as the system does.
            ConfigForm::Path => MemoryConfiguration::from_file(unsafe {
                OsStr::from_encoded_bytes_unchecked(bytes)
            })?,
        };
        let (settings, mut applied) = (config.to_toml(), lock(&APPLIED));
        match &*applied {
            None => RawPool::configure_all_shared(config)?,
            Some(first) if *first == settings => {}
            Some(_) => {
                let why = "pagewell already has another configuration, and the pools are shared";
                return Err(Failure(PAGEWELL_INVALID_CONFIG, why.into()));
            }
        }
        // TOML writes a nul as an escape.
        *out = CString::new(&*settings).unwrap_or_default().into_raw();
        *applied = Some(settings);
        Ok(())
    })
}

/// Gives `label` to the allocations that are made without options in a `contextvars.Context`, until
/// `pagewell_internal_leave_label` is called with `key`.
#[unsafe(no_mangle)]
unsafe extern "C" fn pagewell_internal_enter_label(
    key: usize,
    context: usize,
    label: *const c_char,
) -> Status {
    barrier(|| {
        // SAFETY: see the module.
        labels::enter(key, context, unsafe { text(label) }?.unwrap_or_default());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn pagewell_internal_leave_label(key: usize) -> Status {
    barrier(|| {
        labels::leave(key);
        Ok(())
    })
}

/// Returns a test of whether a label is one of `labels`.
///
/// # Safety
///
/// `labels` is an array of `count` strings, which outlives the result.
unsafe fn is_among(labels: *const *const c_char, count: usize) -> impl Fn(Option<&str>) -> bool {
    // SAFETY: the caller's promise.
    let labels: Vec<_> = unsafe {
        slice::from_raw_parts(labels, count)
            .iter()
            .map(|&it| CStr::from_ptr(it).to_bytes())
            .collect()
    };
    move |label| label.is_some_and(|label| labels.contains(&label.as_bytes()))
}

/// Like `pagewell_sleep`, and keeps the contents of every allocation whose label is not in
/// `discard`.
#[unsafe(no_mangle)]
unsafe extern "C" fn pagewell_internal_sleep(
    manager: *mut Manager,
    discard: *const *const c_char,
    count: usize,
) -> Status {
    // SAFETY: see the module; the package passes an array of that length, and its caller makes the promise.
    unsafe {
        let is_discarded = is_among(discard, count);
        with(manager, |manager| manager.sleep(|_, label| !is_discarded(label)))
    }
}

/// Like `pagewell_offload`, for the allocations whose label is in `labels`.
#[unsafe(no_mangle)]
unsafe extern "C" fn pagewell_internal_offload(
    manager: *mut Manager,
    labels: *const *const c_char,
    count: usize,
    moved: &mut u64,
) -> Status {
    // SAFETY: as above.
    unsafe {
        let is_chosen = is_among(labels, count);
        with(manager, |manager| manager.offload(|_, label| is_chosen(label)).map(|it| *moved = it))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pagewell_internal_set_limit(
    manager: *mut Manager,
    of: LimitOf,
    bytes: u64,
) -> Status {
    // SAFETY: see the module.
    unsafe { with(manager, |manager| manager.set_limit(of, cap(bytes))) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pagewell_internal_is_checking(
    manager: *mut Manager,
    out: *mut bool,
) -> Status {
    let ask = |manager: &Manager| Ok(with_memory!(manager, memory => memory.is_checking()));
    // SAFETY: see the module.
    unsafe { with(manager, |manager| store(out, || ask(manager))) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pagewell_internal_open_to_all_peers(manager: *mut Manager) -> Status {
    let open = |cuda: &RawPool| Ok(cuda.open_mappings_to_all_peers()?);
    // SAFETY: see the module.
    unsafe { with(manager, |manager| manager.as_cuda().map_or(Ok(()), open)) }
}
