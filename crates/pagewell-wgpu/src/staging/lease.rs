//! A staging buffer on loan, which goes back to its pool in the state that the next user expects.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use wgpu::{Buffer, MapMode};

use crate::aliases::WgpuHandle;

/// How long another thread is given to run a callback that it may have taken...
pub(super) const PATIENCE: Duration = Duration::from_millis(100);
/// ...and one that is sure to come, unless it is queued behind the very caller.
const BRIEF_PATIENCE: Duration = Duration::from_secs(10);
pub(super) const PAUSE: Duration = Duration::from_micros(100);

/// What a lease waits for before it comes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Term {
    /// Only the device.
    Brief,
    /// Also the caller, who has yet to submit an encoder or take a result.
    Callers,
}

/// Tells those who wait for a staging buffer when one may have come back.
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
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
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

    /// Whether a buffer has come back since the count was `seen`, or does so soon. The device is done,
    /// but another thread's poll may have taken the callbacks and not yet have run them.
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

/// Announces a return when it is dropped. It is the field after the handle, so that comes first.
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

    /// Returns an upload buffer once it is mapped again: after the encoder's work, or after the
    /// encoder has been dropped.
    pub(super) fn return_after(self, encoder: &wgpu::CommandEncoder) {
        let buffer = self.buffer.clone();
        let mut unmapped = MapOnDrop(Some(self));
        encoder.map_buffer_on_submit(&buffer, MapMode::Write, .., move |_| unmapped.disarm());
    }
}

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
