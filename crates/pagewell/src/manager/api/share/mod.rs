//! Allocations that another process opens.

mod wire;

use alloc::format;
use alloc::vec::Vec;
use core::fmt;
use std::io;
use std::os::unix::net::UnixStream;

use self::wire::{BATCH, Header};
use super::{Binding, Handle, MemoryManagement};
use crate::backing::{ADOPTED, SharedFrame};
use crate::error::Error;
use crate::manager::shared::Shared;
use crate::request::{Placement, Request};
use crate::storage::{ComputeStorage, MemoryKind, StorageError};
use crate::sync::Arc;

/// Keeps an allocation alive and in place for other processes, and keeps a sleep from releasing it.
/// Drop the `Share` only once those processes have finished their work on the memory and dropped
/// their handles.
#[must_use = "dropping it lets the memory be reused"]
pub struct Share<S: ComputeStorage> {
    /// The frames behind the allocation. It is empty if the allocation lies in a plain page or has
    /// no bytes. This field is dropped before `binding`, which keeps the frames alive until then.
    frames: Vec<SharedFrame>,
    binding: Binding<S>,
    shared: Arc<Shared<S>>,
    /// Where the bytes start in the page, or in the first frame.
    offset: u64,
}

fn broken(error: io::Error) -> Error {
    StorageError::Failed(format!("the shared allocation did not get through its socket: {error}"))
        .into()
}

impl<S: ComputeStorage> MemoryManagement<S> {
    /// Makes a [shareable](Request::shareable) allocation ready to be sent to other processes. They
    /// can reach only this allocation, and never any other memory of the manager.
    ///
    /// This call does not synchronise anything. Have the other processes wait for the allocation's
    /// stream before they touch the memory, because earlier work there may still be using it.
    ///
    /// ```
    /// # use pagewell::{MemoryManagement, Preset, Request, storage::SimStorage};
    /// # let device = SimStorage::new();
    /// # let memory = MemoryManagement::new(device.clone(), Preset::Auto)?;
    /// # let their_memory = MemoryManagement::new(device, Preset::Auto)?;
    /// # let (socket, their_socket) = std::os::unix::net::UnixStream::pair().unwrap();
    /// let weights = memory.reserve_with(Request::new(64 << 20).shareable())?;
    /// let share = memory.share(&weights)?;
    /// share.send(&socket)?;
    ///
    /// // In the other process. SAFETY: `share` outlives the handle.
    /// let opened = unsafe { their_memory.open_shared(&their_socket, 0) }?;
    /// assert_eq!(opened.len(), 64 << 20);
    /// # Ok::<(), pagewell::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::InvalidState`] for memory that is not shareable.
    /// [`Error::ForeignHandle`] and [`Error::Asleep`] for a wrong call.
    pub fn share(&self, handle: &Handle<S>) -> Result<Share<S>, Error> {
        let pool = self.pool_of(handle)?;
        let placement = self.shared().lock().pools.specs()[pool].placement;
        if placement != Placement::Shareable && !handle.is_empty() {
            return Err(Error::InvalidState(
                "this allocation lies among others, which sharing it would show; reserve it with `Request::shareable` (`alloc_shareable` for a `CudaBuffer`, and the option `shareable` in C)",
            ));
        }
        self.share_with_neighbours(handle)
    }

    /// Like [`share`](Self::share), for an allocation that need not be shareable. The other process
    /// gets the whole of each page or frame that the allocation lies in. For as long as it keeps
    /// those open, it can read and write every allocation in them, including later ones. PyTorch
    /// shares its tensors in this way.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidState`] for memory that was adopted or opened. Host memory that is not shareable
    /// fails when it is sent.
    pub fn share_with_neighbours(&self, handle: &Handle<S>) -> Result<Share<S>, Error> {
        if self.pool_of(handle)? == ADOPTED && !handle.is_empty() {
            return Err(Error::InvalidState(
                "only memory that this manager reserved can be shared",
            ));
        }
        let binding = handle.bind();
        let mut central = self.shared().lock();
        central.sleep.check_awake()?;
        let (frames, offset) = central
            .device
            .share_frames(binding.page_id(), binding.offset(), binding.size())
            .unwrap_or((Vec::new(), binding.offset()));
        Ok(Share { frames, binding, shared: self.shared().clone(), offset })
    }

    fn pool_of(&self, handle: &Handle<S>) -> Result<usize, Error> {
        let pool = || handle.allocation.lane().lock_untracked().pool_of(&handle.allocation);
        self.owns(handle).then(pool).ok_or(Error::ForeignHandle)
    }

    /// Opens the allocation that another process [sends](Share::send) on `socket`, blocking until
    /// it arrives. `request` gives the handle's stream and label; its size is ignored. The bytes do
    /// not count towards the limit or the counters. Dropping the last handle waits for the work
    /// that uses the memory, and then closes it.
    ///
    /// # Safety
    ///
    /// The sender is a manager over the same type of storage. It keeps its [`Share`] until the handle has
    /// been dropped and its work is done.
    ///
    /// # Errors
    ///
    /// [`Error::Storage`] if the socket fails or delivers something that is not a shared
    /// allocation, or if the storage cannot open the memory. Do not use the socket after an error.
    pub unsafe fn open_shared<'a>(
        &self,
        socket: &UnixStream,
        request: impl Into<Request<'a>>,
    ) -> Result<Handle<S>, Error> {
        let header = Header::receive(socket).map_err(broken)?;
        let request =
            Request { size: header.len, align: 1, kind: MemoryKind::DEFAULT, ..request.into() };
        if header.parts == 0 {
            return self.reserve_with(request);
        }
        let mut pages = Vec::new();
        // SAFETY: the caller's promise is the same.
        let opened = unsafe { self.import(socket, header, &mut pages) }.and_then(|()| {
            self.reserve_whole(ADOPTED, &request, |central| {
                let (adopted, device) = (&mut central.pools.adopted, &mut central.device);
                let page = match pages.pop_if(|_| !header.in_frames) {
                    Some((_, page)) => Ok(adopted.add_page(device, page)),
                    None => adopted.add_frames(device, &mut pages),
                };
                central.send_departures();
                let mut page = page?;
                page.start = header.offset;
                Ok(page)
            })
        });
        pages.into_iter().for_each(|(_, page)| self.storage().release(page));
        opened
    }

    /// Receives and opens the parts, and adds each to `pages` with its size.
    ///
    /// # Safety
    ///
    /// As for `open_shared`.
    unsafe fn import(
        &self,
        socket: &UnixStream,
        header: Header,
        pages: &mut Vec<(u64, S::Page)>,
    ) -> Result<(), Error> {
        let (storage, mut bytes) = (self.storage(), 0);
        while let count @ 1.. = BATCH.min(header.parts - pages.len()) {
            for (size, token) in wire::receive_parts(socket, count).map_err(broken)? {
                let import = if header.in_frames { S::import_frame } else { S::import_page };
                // SAFETY: the caller vouches for the sender.
                pages.push((size, unsafe { import(storage, token, size) }?));
                bytes += size;
            }
        }
        Error::check_bounds(header.offset..header.offset + header.len, bytes).map(drop)
    }
}

impl<S: ComputeStorage> Share<S> {
    /// Sends the allocation to the process that calls
    /// [`open_shared`](MemoryManagement::open_shared) on the other end of `socket`. This may block
    /// until that process reads. One `Share` can be sent to many processes.
    ///
    /// # Errors
    ///
    /// [`Error::Storage`] if the storage cannot share this memory, or the socket fails. Close the socket
    /// then, so that the other process does not wait.
    pub fn send(&self, socket: &UnixStream) -> Result<(), Error> {
        let (offset, len, in_frames) = (self.offset, self.binding.size(), !self.frames.is_empty());
        let parts = self.frames.len().max(usize::from(len > 0));
        let page = (len > 0 && !in_frames)
            .then(|| self.shared.storage.export_page(self.binding.resource()));
        let page = page.transpose()?.map(|token| [(offset + len, token)]);
        Header { parts, in_frames, offset, len }.send(socket).map_err(broken)?;
        page.map_or(Ok(()), |page| wire::send_parts(socket, &page)).map_err(broken)?;
        for frames in self.frames.chunks(BATCH) {
            let export = |frame: &SharedFrame| {
                Ok((frame.size, self.shared.lock().device.export_frame(frame)?))
            };
            let parts = frames.iter().map(export).collect::<Result<Vec<_>, Error>>()?;
            wire::send_parts(socket, &parts).map_err(broken)?;
        }
        Ok(())
    }
}

impl<S: ComputeStorage> fmt::Debug for Share<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Share").field("binding", &self.binding).finish_non_exhaustive()
    }
}
