//! A staging buffer on loan, which goes back to its pool in the state that the next user expects.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

use pagewell::Error;
use wgpu::{Buffer, MapMode};

use crate::WgpuHandle;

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
    /// Brief leases that are out, or are being reserved.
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

    /// Tries to make a lease. It also gives the count of returns before the attempt.
    pub(super) fn attempt(
        &self,
        term: Term,
        reserve: impl FnOnce() -> Result<WgpuHandle, Error>,
    ) -> (u64, Result<Lease, Error>) {
        let brief = u64::from(term == Term::Brief);
        let mut loans = self.lock();
        loans.brief += brief;
        let seen = loans.returned;
        drop(loans);
        let lease = reserve().inspect_err(|_| self.lock().brief -= brief).map(|handle| Lease {
            buffer: handle.export().0,
            _handle: handle,
            _announce: Announce { returns: self.clone(), brief },
        });
        (seen, lease)
    }

    /// Whether a buffer has come back since the count was `seen`, or one is sure to.
    pub(super) fn worth_retrying(&self, seen: u64) -> bool {
        let loans = self.lock();
        loans.returned != seen || loans.brief > 0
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
        (loans.brief, loans.returned) = (loans.brief - self.brief, loans.returned + 1);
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
