//! The check mode.

use std::ffi::{CString, c_char, c_void};
use std::io::Write;
use std::ptr;

use pagewell::check::{self, Fault};

use super::arguments::{store, with};
use crate::failure::Status;
use crate::manager::{Manager, with_memory};

/// Something wrote past the end of an allocation.
pub const PAGEWELL_OVERRUN: i32 = 1;
/// Something wrote before the start of an allocation.
pub const PAGEWELL_UNDERRUN: i32 = 2;
/// Something wrote to an allocation after it was freed.
pub const PAGEWELL_WRITE_AFTER_FREE: i32 = 3;
/// Allocations were never freed.
pub const PAGEWELL_LEAK: i32 = 4;
/// Allocations were freed, but a graph that was never destroyed holds them.
pub const PAGEWELL_HELD_BY_GRAPH: i32 = 5;

/// One fault, or the leaks of one place. Later releases may add fields at the end, and other faults.
#[repr(C)]
#[derive(Debug)]
pub struct Finding {
    /// `PAGEWELL_OVERRUN`, or one of the constants after it.
    pub fault: i32,
    /// The first byte that was wrongly written, from the start of the allocation. Zero for a leak.
    pub offset: i64,
    /// The bytes of the allocation, or of all the leaked ones.
    pub size: u64,
    /// How many allocations the finding is about.
    pub number_allocs: u64,
    /// The label, or null.
    pub label: *const c_char,
    /// Where the allocation was made: a line for each call, innermost first.
    pub made_at: *const c_char,
    /// Where it was freed, or null.
    pub freed_at: *const c_char,
    /// The whole report, for people.
    pub text: *const c_char,
}

fn with_c_finding(found: &check::Finding, call: impl FnOnce(&Finding)) {
    let whole = found.to_string();
    let texts = [found.label.as_ref(), Some(&found.made_at), found.freed_at.as_ref(), Some(&whole)];
    let texts = texts.map(|text| CString::new(text?.as_str()).ok());
    let [label, made_at, freed_at, text] =
        texts.each_ref().map(|text| text.as_ref().map_or(ptr::null(), |text| text.as_ptr()));
    let fault = match found.fault {
        Fault::Overrun => PAGEWELL_OVERRUN,
        Fault::Underrun => PAGEWELL_UNDERRUN,
        Fault::WriteAfterFree => PAGEWELL_WRITE_AFTER_FREE,
        Fault::Leak => PAGEWELL_LEAK,
        Fault::HeldByScope => PAGEWELL_HELD_BY_GRAPH,
        _ => 0,
    };
    let (offset, size, number_allocs) =
        (found.offset.unwrap_or(0), found.size, found.number_allocs);
    call(&Finding { fault, offset, size, number_allocs, label, made_at, freed_at, text });
}

/// In the check mode, waits for the device, and examines every margin and all the freed memory that is
/// held back. It stores the number of faults found since the manager was made, which is zero if the mode
/// is off. `check = true` in the configuration turns the mode on, and so does `PAGEWELL_CHECK=1`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_check(manager: *mut Manager, out: *mut u64) -> Status {
    // SAFETY: see the module.
    unsafe {
        with(manager, |manager| store(out, || Ok(with_memory!(manager, memory => memory.check())?)))
    }
}

/// Has `callback` get each finding of the check mode, with `user`, in place of standard error. Null sends
/// them there again. It may run on any thread, inside any call, and at the end of the process. The finding
/// and its texts last until it returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_on_finding(
    manager: *mut Manager,
    callback: Option<unsafe extern "C" fn(finding: *const Finding, user: *mut c_void)>,
    user: *mut c_void,
) -> Status {
    let user = user.expose_provenance();
    let listen = move |found: &check::Finding| match callback {
        // SAFETY: the caller vouches for the function and its argument.
        Some(callback) => with_c_finding(found, |it| unsafe {
            callback(it, ptr::with_exposed_provenance_mut(user))
        }),
        None => _ = writeln!(std::io::stderr(), "pagewell: {found}"),
    };
    let set = |manager: &Manager| {
        with_memory!(manager, memory => memory.on_finding(listen));
        Ok(())
    };
    // SAFETY: see the module.
    unsafe { with(manager, set) }
}
