//! What a pooled buffer does when work is about to use it.

use std::io::Write;
use std::ptr;
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::sys::{self, CUstream};
use cudarc::driver::{CudaStream, LaunchArgs};
use pagewell::{Error, Handle, StreamId};

use super::Tracked;
use super::branches::Branches;
use crate::captures::ContextHandle;
use crate::driver::{enter, lift};
use crate::graph::Launches;
use crate::sync::lock;
use crate::{CudaStorage, PoolStream};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
}

/// How one use of a buffer is ordered against the buffer's other uses, and against the next owner
/// of its memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Order {
    /// cudarc's events order the use, so it must go through cudarc's slice.
    Events,
    /// Nothing more is needed.
    Settled,
    /// The host must wait for the stream, because the pool has no other way to track its work.
    HostWait,
}

/// The memory of a pooled buffer.
///
/// The order of the fields is their drop order, and it matters. `tracked` goes first, so that the
/// buffer's own stream waits for the events before it can reuse the memory. `handle` goes before
/// `home` and `users`, so that the memory is freed while its streams are still registered.
pub(super) struct Pooled {
    tracked: OnceLock<Arc<Tracked>>,
    pub(super) handle: Handle<CudaStorage>,
    pub(super) home: PoolStream,
    users: Mutex<Users>,
    /// Makes `tracked`, for the buffer's type of element.
    track: unsafe fn(&PoolStream, u64, usize) -> Tracked,
    address: u64,
    len: usize,
}

#[derive(Default)]
struct Users {
    streams: Vec<PoolStream>,
    graphs: Vec<(Arc<Launches>, Access)>,
    branches: Branches,
    /// The other contexts that may be copying from the buffer.
    peers: Vec<ContextHandle>,
}

impl Pooled {
    pub(super) fn new<T>(
        home: PoolStream,
        handle: Handle<CudaStorage>,
        address: u64,
        len: usize,
    ) -> Self {
        let (tracked, users) = Default::default();
        Self { tracked, handle, home, users, track: Tracked::new::<T>, address, len }
    }

    pub(super) fn has_events(&self) -> bool {
        self.home.context().is_managing_stream_synchronization()
    }

    /// The slice and its events, made at the first call.
    pub(super) fn tracked(&self) -> &Arc<Tracked> {
        // SAFETY: only the buffer uses the slice, and the buffer keeps the memory.
        self.tracked
            .get_or_init(|| Arc::new(unsafe { (self.track)(&self.home, self.address, self.len) }))
    }

    /// Like `tracked`, with an error in place of cudarc's panic.
    pub(super) fn try_track(&self) -> Result<&Arc<Tracked>, Error> {
        if self.tracked.get().is_none() {
            lift("tracking a buffer", self.home.context().bind_to_thread())?;
        }
        Ok(self.tracked())
    }

    /// Keeps the memory from reuse until `other` has finished the work that is queued on it when
    /// the buffer is dropped.
    pub(super) fn hold_for(&self, other: &PoolStream) -> Result<(), Error> {
        self.handle.use_on(other.id())?;
        let streams = &mut lock(&self.users).streams;
        let new =
            other.id() != self.home.id() && !streams.iter().any(|known| known.id() == other.id());
        streams.extend(new.then(|| other.clone()));
        Ok(())
    }

    /// Makes `stream` wait for the buffer's own stream.
    ///
    /// It does nothing if the two streams differ in which capture they are in, because a wait
    /// cannot cross the boundary of a capture. A captured stream has already finished its earlier
    /// work.
    pub(super) fn join_home(&self, stream: &CudaStream) -> Result<(), Error> {
        let capture = |stream: &CudaStream| {
            // SAFETY: the stream is alive, and one of another context is in no capture of the pool's.
            unsafe { self.home.pool().captures_of(stream.cu_stream()) }.first().map(Arc::as_ptr)
        };
        if capture(stream) != capture(self.home.stream()) {
            return Ok(());
        }
        Ok(lift("ordering two streams", stream.join(&self.home.reachable()))?)
    }

    /// Records that a kernel takes the buffer as an argument.
    pub(super) fn note_argument(&self, launch: &LaunchArgs<'_>, access: Access) -> Order {
        if !self.has_events() && !self.home.pool().has_captures() {
            self.await_peers(access);
            return Order::Settled;
        }
        let stream = stream_of(launch).unwrap_or(self.home.stream().cu_stream());
        // SAFETY: the launch borrows its stream. A kernel of another context cannot use the buffer's events,
        // and cudarc says so.
        unsafe { self.note(stream, access) }
    }

    /// Records that a copy or a library call uses the buffer on `stream`.
    pub(super) fn note_call(&self, stream: &CudaStream, access: Access) -> Order {
        let is_home = self.home.is(stream);
        if is_home && access == Access::Read {
            self.note_peer();
        }
        let in_context = stream.context() == self.home.context();
        // SAFETY: the stream is alive, and is one of the pool's context.
        if in_context && (unsafe { self.note(stream.cu_stream(), access) }) == Order::Events {
            return Order::Events;
        } else if is_home {
            return Order::Settled;
        }
        let follow = |events: &Arc<Tracked>| {
            // SAFETY: the stream is alive, and its context is current.
            enter(stream.context()).and_then(|_entered| unsafe {
                self.follow_graphs(stream.cu_stream(), events, access);
                events.precede(stream.cu_stream())
            })
        };
        let followed = self.tracked.get().filter(|_| !in_context).map_or(Ok(()), follow);
        if followed.is_err() || self.join_home(stream).is_err() {
            stream.context().record_err(self.home.context().synchronize());
        }
        let pool = self.home.pool();
        // SAFETY: as above.
        let is_captured = in_context && !unsafe { pool.captures_of(stream.cu_stream()) }.is_empty();
        let is_held = pool.registered(stream).is_some_and(|other| self.hold_for(&other).is_ok());
        if is_held || is_captured { Order::Settled } else { Order::HostWait }
    }

    /// # Safety
    ///
    /// `stream` is a live stream of the pool's context.
    pub(super) unsafe fn note(&self, stream: CUstream, access: Access) -> Order {
        let pool = self.home.pool();
        self.await_peers(access);
        // cudarc's read event covers only the latest read, so it can miss a reader on another
        // stream. Holding the memory for each stream makes the pool's fences cover every reader.
        if !self.home.has_handle(stream)
            && let Some(other) = pool.registered_as(stream)
            && self.has_events()
        {
            let _ = self.hold_for(&other);
        }
        // SAFETY: the caller's promise is the same.
        let captures = unsafe { pool.captures_of(stream) };
        captures.iter().for_each(|capture| self.link(capture, access));
        if !self.has_events() {
            return Order::Settled;
        }
        // SAFETY: the caller's promise is the same.
        unsafe {
            match captures.first() {
                Some(capture) => lock(&self.users).branches.note(capture, stream, access),
                None => self.follow_graphs(stream, self.tracked(), access),
            }
        }
        if captures.is_empty() { Order::Events } else { Order::Settled }
    }

    /// If the buffer's stream is being captured, counts the work captured on it so far as a write
    /// to the buffer. This is called when the buffer is created and when it is dropped, because
    /// other temporaries of the same capture may use the memory before and after the buffer does.
    pub(super) fn note_turnover(&self) {
        let home = self.home.stream().cu_stream();
        // SAFETY: the stream is alive, and is one of the pool's context.
        unsafe {
            if self.has_events()
                && let Some(capture) = self.home.pool().captures_of(home).first()
            {
                lock(&self.users).branches.note(capture, home, Access::Write);
            }
        }
    }

    /// Notes that a graph uses the buffer.
    fn link(&self, graph: &Arc<Launches>, access: Access) {
        // This cannot fail, because a stream that is being captured is registered.
        let _ = self.hold_for(graph.stream());
        if !self.has_events() {
            return;
        }
        if self.tracked.get().is_some() || self.home.capture_origin().is_none() {
            graph.follow(self.tracked());
        }
        let graphs = &mut lock(&self.users).graphs;
        let mut access = access;
        for (other, theirs) in graphs.iter() {
            if Arc::ptr_eq(other, graph) && *theirs == Access::Write {
                access = Access::Write;
            } else if other.stream().id() != graph.stream().id()
                && [access, *theirs].contains(&Access::Write)
            {
                graph.take_turns_with(other);
            }
        }
        graphs.retain(|(other, _)| !Arc::ptr_eq(other, graph) && !other.are_finished());
        graphs.push((graph.clone(), access));
    }

    /// Orders a use on `stream` against each graph that also uses the buffer, if either of them
    /// writes. The use comes after the graph's latest launch, and before its next one.
    ///
    /// # Safety
    ///
    /// `stream` is live.
    unsafe fn follow_graphs(&self, stream: CUstream, events: &Arc<Tracked>, access: Access) {
        let (graphs, context) = (&mut lock(&self.users).graphs, self.home.context());
        graphs.retain(|(graph, _)| !graph.are_finished());
        for (graph, theirs) in graphs.iter() {
            if !graph.stream().has_handle(stream) && [access, *theirs].contains(&Access::Write) {
                // SAFETY: the caller vouches for the stream.
                if enter(context).and_then(|_entered| unsafe { graph.precede(stream) }).is_err() {
                    context.record_err(context.synchronize());
                }
                graph.follow(events);
            }
        }
    }

    /// Records that cudarc's slice has been lent out. The buffer will not see the uses of that
    /// slice, so this orders them against the buffer's graphs in advance.
    pub(super) fn note_loan(&self) {
        let home = self.home.stream().cu_stream();
        // SAFETY: the stream is alive, and is one of the pool's context.
        for capture in unsafe { self.home.pool().captures_of(home) } {
            self.link(&capture, Access::Read);
        }
        let (events, graphs) = (self.tracked(), &lock(&self.users).graphs);
        graphs.iter().for_each(|(graph, _)| graph.follow(events));
        let mut writers = graphs.iter().filter(|(_, theirs)| *theirs == Access::Write).peekable();
        if writers.peek().is_some() && self.home.capture_origin().is_none() {
            let (stream, context) = (self.home.reachable(), self.home.context());
            // SAFETY: the stream is alive, and its context is current.
            let covered = enter(context).and_then(|_entered| unsafe {
                writers.try_for_each(|(graph, _)| graph.precede(stream.cu_stream()))?;
                events.record_write(stream.cu_stream())
            });
            if covered.is_err() {
                context.record_err(context.synchronize());
            }
        }
    }

    /// Detects a copy to another context, and remembers that context.
    ///
    /// For such a copy, cudarc passes the source buffer's own stream, and not the stream that does
    /// the copying. The only sign of the copy is that the other context is current.
    fn note_peer(&self) {
        let mut current = ptr::null_mut();
        // SAFETY: the pointer is to a local, which a failure leaves null.
        let _ = unsafe { sys::cuCtxGetCurrent(&mut current) };
        if !current.is_null() && current != self.home.context().cu_ctx() {
            let (peers, peer) = (&mut lock(&self.users).peers, ContextHandle::of(current));
            peers.retain(|&known| known != peer);
            peers.push(peer);
        }
    }

    /// Before a write, waits for the contexts that may be copying from the buffer.
    fn await_peers(&self, access: Access) {
        if access == Access::Write {
            lock(&self.users).peers.retain(|peer| !peer.finish_work());
        }
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        self.note_turnover();
        let peers = std::mem::take(&mut lock(&self.users).peers);
        if !peers.is_empty() {
            self.home
                .pool()
                .drop_after_all_work(peers.into_iter().map(|peer| (peer, self.handle.clone())));
        }
        // The buffer belongs to another thread's per-thread stream, so work that this thread queued
        // through the same handle went to this thread's stream. The legacy stream covers both.
        if !self.home.is(self.home.stream()) {
            let _ = self.handle.use_on(StreamId::DEFAULT);
        }
    }
}

/// Finds the stream of a launch. cudarc keeps that field private, so this parses it from the start
/// of the `Debug` output.
fn stream_of(launch: &LaunchArgs<'_>) -> Option<CUstream> {
    // Formatting stops once this array is full, so the rest of the launch is never formatted.
    let mut text = [0; 96];
    let _ = write!(&mut text[..], "{launch:?}");
    let (_, rest) = text.utf8_chunks().next()?.valid().split_once("cu_stream: 0x")?;
    usize::from_str_radix(rest.split_once(',')?.0, 16).ok().map(ptr::with_exposed_provenance_mut)
}
