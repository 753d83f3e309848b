//! Where a call was made.

use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use std::backtrace::Backtrace;

use crate::check::LOCATOR;
use crate::request::{Checking, Request};

/// The most calls that are shown for one site.
const CALLS: usize = 8;

/// The functions that lie between the user's code and the check mode, by the start of their names.
const OURS: [&str; 11] = [
    "pagewell::",
    "pagewell_candle::",
    "pagewell_cubecl::",
    "pagewell_cuda::",
    "pagewell_ffi::",
    "pagewell_wgpu::",
    "pagewell_wgpu_",
    "alloc::",
    "core::",
    "hashbrown::",
    "std::",
];

/// A call stack. A native one is turned into text only when it is reported, because that is slow.
pub(in crate::manager) enum Site {
    Native(Backtrace),
    Interpreted(String),
}

impl Site {
    pub(in crate::manager) fn here() -> Self {
        let interpreted = LOCATOR.get().and_then(|locate| locate());
        interpreted.map_or_else(|| Self::Native(Backtrace::force_capture()), Self::Interpreted)
    }

    /// Where `request` was made. An unchecked one may come from within another allocator's lock, where
    /// waiting for the interpreter could deadlock.
    pub(in crate::manager) fn of(request: &Request<'_>) -> Self {
        match request.checking {
            Checking::Refused => Self::Native(Backtrace::force_capture()),
            _ => Self::here(),
        }
    }

    /// A line for each of the user's calls, innermost first.
    pub(super) fn text(&self) -> String {
        match self {
            Self::Native(stack) => calls_of_user(&stack.to_string()),
            Self::Interpreted(text) => text.clone(),
        }
    }
}

fn is_ours(function: &str, file: Option<&str>) -> bool {
    let is_c_function = function.starts_with("pagewell_") && !function.contains("::");
    let path = function.trim_start_matches(['<', '&']).trim_start_matches("dyn ");
    is_c_function
        || OURS.iter().any(|start| path.starts_with(start))
        || file.is_some_and(|file| file.starts_with("/rustc/"))
}

/// Shortens a printed `Backtrace`, in which a call is `N: function`, and then `at file` if known.
fn calls_of_user(stack: &str) -> String {
    let mut lines = stack.lines().map(str::trim).peekable();
    let calls = core::iter::from_fn(|| {
        let line = lines.next()?;
        let function = line.split_once(": ").map_or(line, |(_, function)| function);
        Some((function, lines.next_if(|it| it.starts_with("at ")).map(|it| &it[3..])))
    });
    let calls =
        calls.take_while(|(function, _)| !function.contains("__rust_begin_short_backtrace"));
    let shown = calls.filter(|&(function, file)| !is_ours(function, file)).take(CALLS);
    let line = |(function, file): (&str, Option<&str>)| match file {
        Some(file) => format!("{file}, in {function}"),
        None => function.into(),
    };
    shown.map(line).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_users_calls_are_shown() {
        let stack = "   0: pagewell::manager::check::sites::Site::here
             at ./src/sites.rs:3:1
   1: <pagewell_cuda::CudaBuffer<T> as core::ops::drop::Drop>::drop
   2: pagewell_free
   3: pagewell_demo::step
             at ./src/main.rs:7:5
   4: <F as core::ops::function::FnOnce<A>>::call_once
             at /rustc/0000/library/core/src/ops/function.rs:250:5
   5: run
   6: std::sys::backtrace::__rust_begin_short_backtrace
   7: main";
        assert_eq!(calls_of_user(stack), "./src/main.rs:7:5, in pagewell_demo::step\nrun");
    }
}
