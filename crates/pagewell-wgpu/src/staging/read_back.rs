//! Bytes on their way back from the GPU.

use std::ops::Range;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use pagewell::Error;

use super::lease::{Lease, Mapped, PATIENCE, PAUSE};
use crate::lock::lock;
use crate::storage::device::WgpuStorage;
use crate::version;

#[derive(Debug, Default)]
enum Stage {
    #[default]
    Waiting,
    Mapped(Mapped),
    /// The encoder was dropped, or the result has been taken.
    Gone,
    Failed,
}

#[derive(Debug, Default)]
struct Shared {
    stage: Stage,
    waker: Option<Waker>,
}

/// The callback's side of the shared state. If it is dropped without having sent a stage, the
/// encoder was dropped without a submit.
struct Sender(Arc<Mutex<Shared>>);

impl Sender {
    fn send(self, stage: Stage) {
        lock(&self.0).stage = stage;
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        let mut shared = lock(&self.0);
        if matches!(shared.stage, Stage::Waiting) {
            shared.stage = Stage::Gone;
        }
        let waker = shared.waker.take();
        drop(shared);
        waker.into_iter().for_each(Waker::wake);
    }
}

/// The result of [`Staging::read_back`](super::Staging::read_back): await it, or [`wait`](Self::wait)
/// for it, once the encoder has been submitted. On native, the future makes progress only while
/// something polls the device. Until it is read or dropped, it holds its staging memory.
#[derive(Debug)]
#[must_use]
pub struct ReadBack {
    storage: WgpuStorage,
    shared: Arc<Mutex<Shared>>,
    /// The wanted bytes of the staging buffer.
    range: Range<usize>,
}

impl ReadBack {
    pub(super) fn after(
        encoder: &wgpu::CommandEncoder,
        storage: &WgpuStorage,
        lease: Lease,
        range: Range<usize>,
    ) -> Self {
        let shared = Arc::<Mutex<Shared>>::default();
        let (sender, buffer) = (Sender(shared.clone()), lease.buffer.clone());
        let done = move |result: Result<(), _>| {
            sender.send(result.map_or(Stage::Failed, |()| Stage::Mapped(Mapped(lease))))
        };
        encoder.map_buffer_on_submit(&buffer, wgpu::MapMode::Read, .., done);
        Self { storage: storage.clone(), shared, range }
    }

    /// Blocks until the bytes are there. It fails if the encoder has not been submitted, and in a
    /// browser.
    pub fn wait(self) -> Result<Vec<u8>, Error> {
        self.settle(PATIENCE)?;
        self.take(<[u8]>::to_vec)
    }

    /// Waits for a copy that is known to be submitted, and lends the mapped bytes to `read`. The
    /// callback is sure to run, so the wait has no time limit.
    pub(crate) fn wait_submitted<T>(self, read: impl FnOnce(&[u8]) -> T) -> Result<T, Error> {
        self.settle(Duration::MAX)?;
        self.take(read)
    }

    /// Waits for the device, and then up to `patience` for the mapping callback. Another thread's
    /// poll may have taken the callback and not run it yet.
    fn settle(&self, patience: Duration) -> Result<(), Error> {
        let waiting = || matches!(lock(&self.shared).stage, Stage::Waiting);
        if !waiting() {
            return Ok(());
        }
        self.storage.wait()?;
        let start = Instant::now();
        while waiting() && start.elapsed() < patience {
            self.storage.check_alive()?;
            std::thread::sleep(PAUSE);
        }
        Ok(())
    }

    fn take<T>(&self, read: impl FnOnce(&[u8]) -> T) -> Result<T, Error> {
        let stage = std::mem::replace(&mut lock(&self.shared).stage, Stage::Gone);
        match stage {
            Stage::Mapped(mapped) => {
                let view = version::mapped(&mapped.0.buffer)
                    .map_err(|error| self.storage.explain(error))?;
                Ok(read(&view[self.range.clone()]))
            }
            Stage::Waiting => {
                Err(Error::InvalidState("the encoder of this read-back has not been submitted"))
            }
            Stage::Gone => Err(Error::InvalidState(
                "the encoder of this read-back was dropped without being submitted",
            )),
            Stage::Failed => {
                Err(self.storage.explain("the read-back buffer could not be mapped").into())
            }
        }
    }
}

impl Future for ReadBack {
    type Output = Result<Vec<u8>, Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut shared = lock(&self.shared);
        if matches!(shared.stage, Stage::Waiting) {
            shared.waker = Some(context.waker().clone());
            return Poll::Pending;
        }
        drop(shared);
        Poll::Ready(self.take(<[u8]>::to_vec))
    }
}
