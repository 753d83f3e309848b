//! Shares allocations between processes, over a socket that the caller continues to own.

use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};

use pagewell::{ComputeStorage, Handle, MemoryManagement, Request, Share};

use crate::failure::{Failure, Result};
use crate::manager::{Backend, Manager};
use crate::sync::lock;
use pagewell_cuda::raw::RawStream;

/// # Safety
///
/// `socket` is negative, or stays open while the result is used.
unsafe fn borrow(socket: i32) -> Result<ManuallyDrop<UnixStream>> {
    if socket < 0 {
        return Err(Failure::argument(format!("{socket} is not a file descriptor")));
    }
    // SAFETY: the caller vouches for it, and it is never closed here.
    Ok(ManuallyDrop::new(unsafe { UnixStream::from_raw_fd(socket) }))
}

pub(crate) fn shareable(request: Request<'_>) -> Result<Request<'_>> {
    Ok(request.shareable())
}

/// Returns the number of the share. Unless `with_neighbours`, the allocation must be shareable.
///
/// # Safety
///
/// `socket` is negative, or open.
pub(crate) unsafe fn send(
    manager: &Manager,
    address: u64,
    socket: i32,
    with_neighbours: bool,
) -> Result<u64> {
    static LAST: AtomicU64 = AtomicU64::new(0);
    fn sent<S: ComputeStorage>(
        memory: &MemoryManagement<S>,
        handle: &Handle<S>,
        socket: &UnixStream,
        with_neighbours: bool,
    ) -> Result<Box<Share<S>>> {
        let share = if with_neighbours {
            memory.share_with_neighbours(handle)
        } else {
            memory.share(handle)
        }?;
        Ok(share.send(socket).map(|()| Box::new(share))?)
    }
    // SAFETY: the caller's promise is the same.
    let socket = unsafe { borrow(socket) }?;
    let share: Box<dyn Send> = match &manager.backend {
        Backend::Host(host) => {
            sent(&host.memory, &host.handle(address)?, &socket, with_neighbours)?
        }
        Backend::Cuda(cuda) => {
            sent(cuda.memory(), &cuda.handle(address)?, &socket, with_neighbours)?
        }
    };
    let number = LAST.fetch_add(1, Ordering::Relaxed) + 1;
    lock(&manager.shares).insert(number, share);
    Ok(number)
}

pub(crate) fn end(manager: &Manager, share: u64) -> Result<()> {
    let ended = lock(&manager.shares).remove(&share);
    ended
        .map(drop)
        .ok_or_else(|| Failure::argument(format!("{share} is not a share of this manager")))
}

/// Returns the address and the size.
///
/// # Safety
///
/// `socket` is negative or open, `stream` is live, and the sender keeps its share until the free.
pub(crate) unsafe fn open(manager: &Manager, socket: i32, stream: RawStream) -> Result<(u64, u64)> {
    // SAFETY: the caller's promises are the same.
    unsafe {
        let socket = borrow(socket)?;
        Ok(match &manager.backend {
            Backend::Host(host) => host.insert_foreign(host.memory.open_shared(&socket, 0)?, ()),
            Backend::Cuda(cuda) => cuda.insert(stream, |memory, stream| {
                Ok(memory.open_shared(&socket, Request::new(0).on(stream))?)
            }),
        }?)
    }
}
