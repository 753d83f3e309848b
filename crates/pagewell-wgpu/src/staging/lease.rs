//! A lease is a staging buffer in use. The buffer returns to its pool in the state that the next
//! user expects: mapped for an upload, and unmapped for a read-back.

use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;
use std::time::{Duration, Instant};

use wgpu::{Buffer, MapMode};

use crate::aliases::WgpuHandle;
use crate::lock::lock;

/// How long to wait for a callback once the device is idle. Another thread's poll may have taken
/// the callback and not run it yet.
pub(super) const PATIENCE: Duration = Duration::from_millis(100);
/// The same wait, while a brief lease is out. The callback of a brief lease is sure to run, so the
/// wait is longer. It is still bounded, because that callback may be queued behind another callback
/// that is itself the waiting caller.
const BRIEF_PATIENCE: Duration = Duration::from_secs(10);
pub(super) const PAUSE: Duration = Duration::from_micros(100);

/// What a lease waits for before it comes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Term {
    /// Only the device, which has yet to finish the copy.
    Brief,
    /// The device and the caller, who has yet to submit an encoder or take a result.
    Callers,
}

/// Counts the staging buffers that come back, and wakes the tasks that are waiting for one.
#[derive(Clone, Debug, Default)]
pub(super) struct Returns(Arc<Mutex<Loans>>);

#[derive(Debug, Default)]
struct Loans {
    wakers: Vec<Waker>,
    /// Brief leases that are out.
    brief: u64,
    returned: u64,
}

impl Returns {
    fn lock(&self) -> MutexGuard<'_, Loans> {
        lock(&self.0)
    }

    pub(super) fn wake_on_next(&self, waker: &Waker) {
        let wakers = &mut self.lock().wakers;
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
    }

    /// How many buffers have come back so far.
    pub(super) fn count(&self) -> u64 {
        self.lock().returned
    }

    /// Waits a while for `count` to differ from `seen`, and returns whether it does. Call it once
    /// the device is idle. The wait is for another thread, whose poll may have taken the callbacks
    /// that return buffers and not run them yet.
    pub(super) fn await_one(&self, seen: u64) -> bool {
        let start = Instant::now();
        loop {
            let loans = self.lock();
            let patience = if loans.brief > 0 { BRIEF_PATIENCE } else { PATIENCE };
            if loans.returned != seen || start.elapsed() > patience {
                return loans.returned != seen;
            }
            drop(loans);
            std::thread::sleep(PAUSE);
        }
    }
}

/// Announces the return of a buffer when it is dropped. In `Lease` this field comes after the
/// handle, so the buffer is already back in the pool when the waiters wake.
#[derive(Debug)]
struct Announce {
    returns: Returns,
    brief: u64,
}

impl Drop for Announce {
    fn drop(&mut self) {
        let mut loans = self.returns.lock();
        loans.brief -= self.brief;
        loans.returned += 1;
        let wakers = std::mem::take(&mut loans.wakers);
        drop(loans);
        wakers.into_iter().for_each(Waker::wake);
    }
}

#[derive(Debug)]
pub(super) struct Lease {
    pub(super) buffer: Buffer,
    _handle: WgpuHandle,
    _announce: Announce,
}

impl Lease {
    pub(super) fn new(handle: WgpuHandle, returns: &Returns, term: Term) -> Self {
        let brief = u64::from(term == Term::Brief);
        returns.lock().brief += brief;
        let _announce = Announce { returns: returns.clone(), brief };
        Self { buffer: handle.export().0, _handle: handle, _announce }
    }

    /// Gives an upload buffer back to the pool once it is mapped again. It is mapped after the
    /// encoder's work is done, or after the encoder has been dropped without a submit.
    pub(super) fn return_after(self, encoder: &wgpu::CommandEncoder) {
        let buffer = self.buffer.clone();
        let mut unmapped = MapOnDrop(Some(self));
        encoder.map_buffer_on_submit(&buffer, MapMode::Write, .., move |_| unmapped.disarm());
    }
}

/// Maps the buffer and then ends the lease, if the encoder is dropped and so never runs its callback.
struct MapOnDrop(Option<Lease>);

impl MapOnDrop {
    fn disarm(&mut self) {
        self.0 = None;
    }
}

impl Drop for MapOnDrop {
    fn drop(&mut self) {
        if let Some(lease) = self.0.take() {
            lease.buffer.clone().map_async(MapMode::Write, .., move |_| drop(lease));
        }
    }
}

/// A read-back buffer that is mapped, and is unmapped before it goes back.
#[derive(Debug)]
pub(super) struct Mapped(pub(super) Lease);

impl Drop for Mapped {
    fn drop(&mut self) {
        self.0.buffer.unmap();
    }
}
