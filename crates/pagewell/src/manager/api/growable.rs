//! A buffer whose length changes.

use alloc::string::String;
use core::fmt;

use super::{Binding, Handle, MemoryManagement};
use crate::backing::{GROWABLE, Refusal};
use crate::error::Error;
use crate::manager::central::{Central, limits_of};
use crate::manager::reclaim::Reclaim;
use crate::manager::router::check_alignment;
use crate::manager::wait::Wait;
use crate::request::{Request, StreamId};
use crate::scope::Scope;
use crate::storage::{ComputeStorage, CopyRange, StorageError};

/// A buffer, such as a key-value cache, that keeps its contents while it grows and shrinks up to a
/// maximum length.
///
/// Where the storage can map pages, the buffer's address never changes, and only its present length
/// takes memory. Otherwise a resize may copy the buffer to a new place. That also happens under
/// `auto` if the storage refuses to reserve the address range.
/// [`grows_in_place`](Self::grows_in_place) tells which case applies. The buffer keeps its manager
/// alive.
///
/// ```
/// # use pagewell::{MemoryManagement, Preset, Request, storage::SimStorage};
/// # let memory = MemoryManagement::new(SimStorage::new(), Preset::Auto)?;
/// let mut cache = memory.reserve_growable(Request::new(40 << 30).label("kv"))?;
/// cache.resize(10 << 20)?;
/// assert_eq!(memory.usage().total.bytes_reserved, 10 << 20);
/// # Ok::<(), pagewell::Error>(())
/// ```
pub struct GrowableBuffer<S: ComputeStorage> {
    handle: Handle<S>,
    len: u64,
    /// The request that made the buffer, whose size is the maximum length. The label is kept in
    /// `label`, because a request only borrows it.
    request: Request<'static>,
    label: Option<String>,
    /// The buffer's key in the `Growable` backing, or `None` if the buffer grows by copying.
    key: Option<u32>,
    memory: MemoryManagement<S>,
}

impl<S: ComputeStorage> MemoryManagement<S> {
    /// Makes an empty [`GrowableBuffer`], whose maximum length is the size of `request`. The storage
    /// must be able to map or to copy.
    pub fn reserve_growable<'a>(
        &self,
        request: impl Into<Request<'a>>,
    ) -> Result<GrowableBuffer<S>, Error> {
        // A resize copies whole multiples of the alignment, and so would overwrite a margin.
        let request = request.into().unchecked();
        check_alignment(&request)?;
        let limits = limits_of(self.storage(), request.kind)?;
        let unscoped = Request { scope: None, ..request };
        let (is_auto, refused) = {
            let central = self.shared().lock();
            (central.plans[0].is_auto, central.mapping_refusal.is_some())
        };
        let (empty, mut key) = (Request { size: 0, ..unscoped }, None);
        let mapped = (limits.granularity.is_some() && !(refused && limits.can_copy)).then(|| {
            self.reserve_whole(GROWABLE, &empty, |central| {
                let page = central.pools.growable.add(&mut central.device, &unscoped, &limits)?;
                key = Some(page.ticket);
                Ok(page)
            })
        });
        let handle = match mapped {
            Some(Err(Error::Storage(_))) if is_auto && limits.can_copy => {
                self.reserve_with(empty)?
            }
            Some(outcome) => outcome?,
            None if limits.can_copy => self.reserve_with(empty)?,
            None => {
                let lacks = "mapping or copying, one of which a growable buffer needs";
                return Err(StorageError::Unsupported(lacks).into());
            }
        };
        let plain = Request { label: None, scope: None, ..request };
        Ok(GrowableBuffer {
            handle,
            len: 0,
            request: plain,
            label: request.label.map(String::from),
            key,
            memory: self.clone(),
        })
    }
}

impl<S: ComputeStorage> GrowableBuffer<S> {
    /// The handle of a buffer that grows in place. Its block is all that is mapped.
    #[cfg(feature = "std")]
    pub(super) fn into_mapped(self) -> Option<Handle<S>> {
        self.key.map(|_| self.handle)
    }

    /// The present length.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether the present length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The most that it can grow to.
    pub fn max_len(&self) -> u64 {
        self.request.size
    }

    /// True if its address never changes; false if a resize may copy it.
    pub fn grows_in_place(&self) -> bool {
        self.key.is_some()
    }

    /// Binds the present length.
    pub fn bind(&self) -> Binding<S> {
        Binding::new(&self.handle.allocation, 0, self.len)
    }

    /// See [`Handle::use_on`]. If a resize copies the buffer, the copy runs on the buffer's own
    /// stream. So before a resize, make that stream wait for the writes of other streams.
    pub fn use_on(&self, stream: StreamId) -> Result<(), Error> {
        self.handle.use_on(stream)
    }

    /// See [`Handle::use_in`].
    pub fn use_in(&self, scope: &Scope) -> Result<(), Error> {
        self.handle.use_in(scope)
    }

    /// See [`MemoryManagement::write`].
    pub fn write(&self, offset: u64, data: &[u8]) -> Result<(), Error> {
        Error::check_bounds(offset..offset.saturating_add(data.len() as u64), self.len)?;
        self.memory.write(&self.handle, offset, data)
    }

    /// See [`MemoryManagement::read`].
    pub fn read(&self, offset: u64, data: &mut [u8]) -> Result<(), Error> {
        Error::check_bounds(offset..offset.saturating_add(data.len() as u64), self.len)?;
        self.memory.read(&self.handle, offset, data)
    }

    /// Changes the length, and keeps the contents up to the shorter of the old and new lengths. On
    /// failure nothing changes.
    ///
    /// A resize that unmaps or copies is refused while the buffer is bound or in an open scope.
    pub fn resize(&mut self, len: u64) -> Result<(), Error> {
        Error::check_bounds(..len, self.max_len())?;
        match self.key {
            Some(key) => self.remap(key, len)?,
            None if len > self.handle.len() || len < self.handle.len() / 4 => {
                self.reallocate(len)?
            }
            None => {}
        }
        self.len = len;
        Ok(())
    }

    fn check_unheld(&self) -> Result<(), Error> {
        let slot = &self.handle.allocation;
        let held = slot.lane().lock_untracked().is_held(slot);
        if held || self.handle.is_in_open_scope() {
            return Err(Error::InvalidState(
                "the buffer cannot shrink or move while a binding, an unsubmitted encoder or a graph holds it",
            ));
        }
        Ok(())
    }

    fn remap(&mut self, key: u32, len: u64) -> Result<(), Error> {
        if len < self.len {
            self.check_unheld()?;
        }
        let (allocation, shared) = (&mut self.handle.allocation, self.memory.shared());
        let (lane, id) = (&shared.lanes[allocation.lane().index()], allocation.id());
        let mut central = shared.lock();
        central.service();
        let lacks = central.pools.growable.lacks(key, len);
        let growth = central.pools.growable.growth(key, len);
        if growth > 0 {
            central.device.survey(self.request.kind);
            let at = central.situation(GROWABLE, lacks, growth);
            let could_fit = lacks <= at.most.saturating_sub(at.live);
            let has_evicted = could_fit && central.make_room(GROWABLE, &at).is_some();
            let at = central.situation(GROWABLE, lacks, growth);
            if has_evicted
                && central.unexamined.is_none()
                && central.plans[0].waits_to_save_memory
                && !central.footprint.is_within_target(&at)
            {
                central.wait(Wait::Room, true)?;
            }
        }
        let resize = |central: &mut Central<S>, exact| {
            central.sleep.check_awake().map_err(Refusal::Fatal)?;
            let users = || {
                let others = lane.lock_untracked().holds.lanes_to_fence(id);
                shared.lanes.present_points(
                    others.map(|others| [others, alloc::vec![lane.index()]].concat()),
                )
            };
            let resized =
                central.pools.growable.resize(&mut central.device, (key, len, exact), users);
            central.send_departures();
            resized
        };
        let request = Request { size: lacks, ..self.request };
        let resized = Reclaim::retry(&mut central, &request, |central, refused| {
            match resize(central, false) {
                Err(Refusal::Limit | Refusal::Storage) if refused => resize(central, true),
                outcome => outcome,
            }
        });
        if growth > 0 && resized.is_ok() {
            central.note_growth(GROWABLE);
        }
        let resized = resized.map(|size| lane.lock().resize_whole(allocation, len, size));
        central.restore_caps();
        drop(central);
        #[cfg(feature = "std")]
        if resized.is_ok() {
            shared.record(|recorder| recorder.free(id));
            shared.record_alloc(allocation);
        }
        resized
    }

    fn reallocate(&mut self, len: u64) -> Result<(), Error> {
        self.check_unheld()?;
        let reserve = |size| {
            let request = Request { size, label: self.label.as_deref(), ..self.request };
            match self.memory.reserve_with(request) {
                // The default stream takes the place of a retired one, as it does for `write`.
                Err(Error::UnknownStream) => {
                    self.memory.reserve_with(request.on(StreamId::DEFAULT))
                }
                outcome => outcome,
            }
        };
        // Grow by at least half, so that a series of small resizes copies each byte only a few
        // times.
        let roomy =
            if len > self.len { len.max(self.len + self.len / 2).min(self.max_len()) } else { len };
        let handle =
            reserve(roomy).or_else(|error| if roomy > len { reserve(len) } else { Err(error) })?;
        let kept = self
            .len
            .min(len)
            .next_multiple_of(self.memory.storage().limits(self.request.kind)?.alignment);
        if kept > 0 {
            let (from, to) = (self.handle.bind(), handle.bind());
            let copy = CopyRange::new(
                (from.resource().clone(), from.offset()),
                (to.resource().clone(), to.offset()),
                kept,
            );
            self.memory.submit(&[&self.handle, &handle], |storage, stream| {
                // SAFETY: both ends are bound, and their stream is fenced before they are released.
                unsafe { storage.copy(stream, &[copy]) }
            })?;
        }
        // Assume that the streams which used the old allocation will use the new one too.
        let (own, lanes) = (
            handle.allocation.lane(),
            self.handle.allocation.lane().lock_untracked().holds.other_lanes(self.handle.id()),
        );
        let mut state = own.lock_untracked();
        for lane in lanes.into_iter().filter(|&lane| lane != own.index()) {
            state.use_on(&handle.allocation, lane);
        }
        drop(state);
        self.handle = handle;
        Ok(())
    }
}

impl<S: ComputeStorage> fmt::Debug for GrowableBuffer<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GrowableBuffer")
            .field("len", &self.len)
            .field("max_len", &self.max_len())
            .finish()
    }
}
