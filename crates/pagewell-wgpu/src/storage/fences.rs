//! Fences on the queue, and waiting for submitted work.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use pagewell::storage::StorageError;

use super::device::{IN_BROWSER, WgpuStorage};
use crate::version;

/// The fence of [`WgpuStorage`].
#[derive(Debug)]
pub struct WgpuFence(pub(super) Arc<AtomicBool>);

impl WgpuStorage {
    /// Blocks until all submitted work is done, and its callbacks have run.
    pub(crate) fn wait(&self) -> Result<(), StorageError> {
        if IN_BROWSER {
            return Err(StorageError::Unsupported("waiting in a browser"));
        }
        self.check_alive()?;
        version::poll(self.device(), true).map_err(|error| self.explain(error))
    }

    /// Awaits all submitted work.
    pub(crate) async fn wait_async(&self) -> Result<(), StorageError> {
        let fence = self.new_fence();
        std::future::poll_fn(|context| self.poll_passed(&fence, context)).await
    }

    pub(super) fn poll(&self) {
        if self.shared.lost.get().is_none() && version::poll(self.device(), false).is_err() {
            let _ = self.check_alive();
        }
    }

    pub(super) fn new_fence(&self) -> WgpuFence {
        let passed = Arc::new(AtomicBool::new(false));
        let flag = passed.clone();
        self.queue().on_submitted_work_done(move || flag.store(true, Ordering::Release));
        WgpuFence(passed)
    }

    pub(super) fn has_passed(&self, fence: &WgpuFence) -> Result<bool, StorageError> {
        self.check_not_known_lost().map(|()| fence.0.load(Ordering::Acquire))
    }

    pub(super) fn block_until_passed(&self, fence: &WgpuFence) -> Result<(), StorageError> {
        if !self.has_passed(fence)? {
            self.wait()?;
            // The work is done, so set the flag here. Another thread's poll may have taken the
            // fence's callback and not run it yet.
            fence.0.store(true, Ordering::Release);
        }
        Ok(())
    }

    /// Blocks until `fence` has passed. A plain wait would also wait for all later work and leave
    /// the device idle, so this polls for a while first.
    pub(super) fn await_briefly(&self, fence: &WgpuFence) -> Result<(), StorageError> {
        const PAUSE: Duration = Duration::from_micros(50);
        const POLLS: u32 = 1000;
        for _ in 0..POLLS {
            self.poll();
            if self.has_passed(fence)? {
                break;
            }
            std::thread::sleep(PAUSE);
        }
        self.block_until_passed(fence)
    }

    pub(super) fn poll_passed(
        &self,
        fence: &WgpuFence,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), StorageError>> {
        self.poll();
        if self.has_passed(fence)? {
            return Poll::Ready(Ok(()));
        }
        let waker = context.waker().clone();
        if IN_BROWSER {
            self.queue().on_submitted_work_done(move || waker.wake());
        } else {
            // On native, a callback runs only when something polls the device. So wake the task at
            // once, and let its next call poll the device.
            waker.wake();
        }
        Poll::Pending
    }
}
