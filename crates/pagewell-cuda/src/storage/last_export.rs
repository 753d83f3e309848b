//! Keeps open the descriptor of the frame that this process exported last.
//!
//! When no exported descriptor is open, the driver takes about 0.6 ms to make one, and as long again
//! to close it. While another is open, both together take about 0.05 ms.
//!
//! A descriptor keeps its frame's memory on the device. So it is closed when that frame is released,
//! and in a forked child.

use std::ffi::c_int;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, Once};

use cudarc::driver::sys::CUmemGenericAllocationHandle as Frame;

use crate::sync::lock;

static KEPT: Mutex<Option<(Frame, OwnedFd)>> = Mutex::new(None);

/// Keeps a copy of `descriptor`, in place of the one that was kept before.
pub(super) fn keep(frame: Frame, descriptor: &OwnedFd) {
    type Hook = Option<extern "C" fn()>;
    unsafe extern "C" {
        safe fn pthread_atfork(before: Hook, in_parent: Hook, in_child: Hook) -> c_int;
    }
    extern "C" fn close_in_child() {
        if let Ok(mut kept) = KEPT.try_lock() {
            *kept = None;
        }
    }
    static HOOKED: Once = Once::new();
    HOOKED.call_once(|| _ = pthread_atfork(None, None, Some(close_in_child)));
    if let Ok(copy) = descriptor.try_clone() {
        let _closed_after_the_unlock = lock(&KEPT).replace((frame, copy));
    }
}

/// Closes the descriptor, if it is that of `frame`.
pub(super) fn forget(frame: Frame) {
    let _closed_after_the_unlock = lock(&KEPT).take_if(|(kept, _)| *kept == frame);
}

#[cfg(test)]
mod tests {
    use std::io::{self, Read};
    use std::os::unix::net::UnixStream;
    use std::os::unix::process::CommandExt;
    use std::process::Command;
    use std::time::Duration;

    use super::*;

    /// Keeps one end of a new socket, and returns the other.
    fn keep_a_socket(frame: Frame) -> UnixStream {
        let (near, far) = UnixStream::pair().unwrap();
        keep(frame, &far.into());
        near
    }

    fn closes_within(milliseconds: u64, mut near: &UnixStream) -> bool {
        near.set_read_timeout(Some(Duration::from_millis(milliseconds))).unwrap();
        near.read(&mut [0]).is_ok_and(|bytes| bytes == 0)
    }

    #[test]
    fn only_the_last_descriptor_stays_open_until_its_frame_goes_and_not_in_a_child() {
        let (first, second) = (keep_a_socket(1), keep_a_socket(2));
        forget(1);
        assert!(closes_within(10_000, &first));

        let has_none = || match KEPT.try_lock() {
            Ok(kept) if kept.is_none() => Ok(()),
            _ => Err(io::ErrorKind::Other.into()),
        };
        // SAFETY: the closure neither allocates nor waits for a lock.
        let child = unsafe { Command::new("true").pre_exec(has_none).status() };
        assert!(child.unwrap().success());
        assert!(!closes_within(1, &second));

        forget(2);
        assert!(closes_within(10_000, &second));
    }
}
