//! Hands out staging buffers, and waits for them to come back when the limit is reached.

use std::future::poll_fn;
use std::task::Poll;

use pagewell::{Error, MemoryKind, Request};
use wgpu::BufferUsages;

use super::lease::{Lease, Returns, Term};
use crate::aliases::WgpuMemory;
use crate::storage::kinds::kind;

pub(super) const UPLOAD: MemoryKind = kind(BufferUsages::MAP_WRITE.union(BufferUsages::COPY_SRC));
pub(super) const DOWNLOAD: MemoryKind = kind(BufferUsages::MAP_READ.union(BufferUsages::COPY_DST));

#[derive(Clone, Debug)]
pub(super) struct Lender {
    pub(super) memory: WgpuMemory,
    returns: Returns,
}

fn request(kind: MemoryKind, size: u64) -> Request<'static> {
    let label = if kind == UPLOAD {
        "staged uploads, until their encoders are submitted and done"
    } else {
        "read-backs, until they are read"
    };
    Request::new(size).kind(kind).label(label)
}

impl Lender {
    pub(super) fn new(memory: WgpuMemory) -> Self {
        Self { memory, returns: Returns::default() }
    }

    /// Reserves a staging buffer. At the limit, it waits and retries for as long as buffers keep
    /// coming back. It fails once every buffer waits for the caller to submit an encoder or take a
    /// result.
    pub(super) fn lease(&self, kind: MemoryKind, size: u64, term: Term) -> Result<Lease, Error> {
        loop {
            let seen = self.returns.count();
            match self.memory.reserve_with(request(kind, size)) {
                Err(Error::OutOfMemory(_))
                    if self.memory.storage().wait().is_ok() && self.returns.await_one(seen) => {}
                outcome => return Ok(Lease::new(outcome?, &self.returns, term)),
            }
        }
    }

    pub(super) async fn lease_async(
        &self,
        kind: MemoryKind,
        size: u64,
        term: Term,
    ) -> Result<Lease, Error> {
        poll_fn(|context| {
            self.returns.wake_on_next(context.waker());
            match self.memory.try_reserve(request(kind, size)) {
                Err(Error::OutOfMemory(report)) if report.bytes_pending > 0 => {
                    let waker = context.waker().clone();
                    self.memory.storage().queue().on_submitted_work_done(move || waker.wake());
                    Poll::Pending
                }
                Err(Error::OutOfMemory(report)) if report.number_allocs > 0 => Poll::Pending,
                outcome => {
                    Poll::Ready(outcome.map(|handle| Lease::new(handle, &self.returns, term)))
                }
            }
        })
        .await
    }
}
