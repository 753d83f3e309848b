//! A staging buffer on loan, which goes back to its pool in the state that the next user expects.

use std::sync::{Arc, Mutex, PoisonError};
use std::task::Waker;

use wgpu::{Buffer, MapMode};

use crate::WgpuHandle;

/// Tasks that wait for any staging buffer to come back.
#[derive(Clone, Debug, Default)]
pub(super) struct Returns(Arc<Mutex<Vec<Waker>>>);

impl Returns {
    pub(super) fn wake_on_next(&self, waker: &Waker) {
        let mut wakers = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
    }
}

/// Announces a return when it is dropped. It is the field after the handle, so that comes first.
#[derive(Debug)]
struct Announce(Returns);

impl Drop for Announce {
    fn drop(&mut self) {
        let wakers = std::mem::take(&mut *self.0.0.lock().unwrap_or_else(PoisonError::into_inner));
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
    pub(super) fn new(handle: WgpuHandle, returns: &Returns) -> Self {
        Self { buffer: handle.export().0, _handle: handle, _announce: Announce(returns.clone()) }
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
