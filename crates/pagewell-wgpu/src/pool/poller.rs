//! A thread that polls the device, so that an awaited read finishes on native.

use std::sync::mpsc::{Sender, channel};
use std::thread::{self, JoinHandle};

use crate::storage::device::WgpuStorage;

#[derive(Debug)]
pub(super) struct Poller(Option<(Sender<()>, JoinHandle<()>)>);

impl Poller {
    pub(super) fn start(storage: WgpuStorage) -> Self {
        let (sender, requests) = channel();
        // If the device is lost, wgpu fails each read itself.
        let work = move || requests.iter().for_each(|()| _ = storage.wait());
        let thread = thread::Builder::new().name("pagewell reads".into()).spawn(work);
        Self(thread.ok().map(|thread| (sender, thread)))
    }

    /// Has the thread poll until all that is submitted so far is done. Returns false if there is no
    /// such thread.
    pub(super) fn poll_until_done(&self) -> bool {
        self.0.as_ref().is_some_and(|(sender, _)| sender.send(()).is_ok())
    }
}

impl Drop for Poller {
    /// Waits for the thread, so that it is not still in the driver when the program exits.
    fn drop(&mut self) {
        let Some((sender, thread)) = self.0.take() else { return };
        drop(sender);
        if thread.thread().id() != thread::current().id() {
            let _ = thread.join();
        }
    }
}
